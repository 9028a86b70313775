"""Logs and loose observations as the checked steps that a policy takes its statistics from."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfrnnpolicy._internal import trees
from tfrnnpolicy._internal.wording import errors_in, warn
from tfrnnpolicy.data.store import Store, offsets_of
from tfrnnpolicy.encoders.normalizer import RealSteps
from tfrnnpolicy.logs.columns import marked
from tfrnnpolicy.logs.episodes import Episodes, store_of
from tfrnnpolicy.logs.joining import aligned
from tfrnnpolicy.network import inputs
from tfrnnpolicy.network.action_limits import too_fast
from tfrnnpolicy.network.network import Network
from tfrnnpolicy.network.user_batches import check_actions
from tfrnnpolicy.spaces import dense, masks
from tfrnnpolicy.spaces.fitting import check_fits
from tfrnnpolicy.spaces.interface import REWARD, Interface


def checked_store(interface: Interface, episodes: Episodes, what: str) -> Store:
    """The arrays of episodes that a policy can learn from. `what` names them in an error."""
    if not isinstance(episodes, Episodes):
        raise TypeError(f"{what}: expected Episodes, got {episodes!r:.80}. Load a log with `Episodes.load`.")
    with errors_in(what):
        store = aligned(store_of(episodes), interface.names, "in the policy")
    check_fits(interface, store.observation_space, store.action_space, what, acts=False)
    if interface.masked and episodes.masked and store.mask_shapes != interface.mask_shapes:
        raise ValueError(
            f"The masks of {what} have the tables {store.mask_shapes}, and the policy's "
            f"{interface.mask_shapes}. Build the policy with `from_episodes` and `heads.Conditional`."
        )
    is_unchecked = interface.masked and not episodes.masked
    if is_unchecked:
        store = _with_masks_from_observations(interface, store, what)

    offsets, first = offsets_of(store.lengths), 0

    def where(row: int) -> str:
        episode = np.searchsorted(offsets, first + row, side="right") - 1
        return f"episode {episode}, step {first + row - offsets[episode]} of {what}"

    for steps, real in all_steps(
        store, ["actions", "action_mask", *(["observations"] if interface.lists_pointed_at else [])]
    ):
        check_actions(interface, steps, real, where)
        if is_unchecked or interface.mask_by:
            interface.check_choices(steps, real, where)
            interface.check_allowed(steps, real, where)
        first += len(real)
    return store


def warn_of_fast_actions(interface: Interface, store: Store) -> None:
    """Says how many logged actions break `max_action_change`, and what becomes of those."""
    if not interface.max_action_change:
        return
    is_first, count, first = marked(store.num_steps, offsets_of(store.lengths)[:-1]), 0, 0
    for steps, real in all_steps(store, ["actions"]):
        count += too_fast(interface, steps, is_first[first : first + len(real)]).sum()
        first += len(real)
    if count:
        warn(
            f"{count / store.num_steps:.1%} of the logged actions change by more than `max_action_change`. "
            "They are learned as targets, towards which the policy moves as fast as it may, so it can do "
            "worse than the log. Judge it with `trp.estimate_return`."
        )


def _with_masks_from_observations(interface: Interface, store: Store, what: str) -> Store:
    if not interface.mask_in_observation or interface.mask_key not in store.steps["observations"]:
        raise ValueError(
            f"The policy's actions are masked, but {what} holds no `action_mask`. Log the masks too."
        )
    steps, finals = (
        {
            **part,
            "action_mask": masks.dense_mask(interface.action, part["observations"][interface.mask_key], 1),
        }
        for part in (store.steps, store.finals)
    )
    return dataclasses.replace(store, steps=steps, finals=finals)


def all_steps(store: Store, fields: Collection[str] | None = None) -> Iterator[RealSteps]:
    """A store's steps, in pieces that take little memory."""
    for steps in store.chunks(fields):
        yield steps, np.ones(len(trees.flatten(steps)[0]), bool)


def named(interface: Interface, x: Any) -> dict[str, Any]:
    """`x` if it is a dict of `observations` and their companions; else such a dict around it."""
    is_named = isinstance(x, Mapping) and "observations" in x
    if is_named and "observations" in getattr(interface.observation, "children", ()):
        is_named = isinstance(x["observations"], Mapping) and "observations" in x["observations"]
    return dict(x) if is_named else {"observations": x}


def real_steps(net: Network, data: Any) -> Iterator[RealSteps]:
    """What `Policy.adapt` takes, in checked pieces."""
    if isinstance(data, Episodes):
        yield from all_steps(checked_store(net.interface, data, "`data`"))
    elif not isinstance(data, tf.data.Dataset):
        yield _checked(net, named(net.interface, data))
    elif data.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise ValueError("`data` never ends. Pass a part of it, with `dataset.take`.")
    else:
        for batch in data:
            is_tuple_space = not getattr(net.interface.observation, "is_dict", True)
            x, y, _ = (batch, None, None) if is_tuple_space else keras.utils.unpack_x_y_sample_weight(batch)
            yield _checked(net, {"actions": y, **named(net.interface, x)})


def _checked(net: Network, given: dict[str, Any]) -> RealSteps:
    interface = net.interface
    ragged_lengths: list[Any] = []
    try:
        rank, observations = (
            2,
            inputs.to_dense(interface.observation, given["observations"], 2, ragged_lengths),
        )
    except (ValueError, TypeError) as sequence_error:
        try:
            rank, observations = 1, inputs.to_dense(interface.observation, given["observations"], 1)
        except (ValueError, TypeError):
            raise ValueError(
                f"`data`: expected Episodes, or observations [N, ...] or [N, T, ...]. {sequence_error}"
            ) from None
    steps = {"observations": observations}
    for name, spec in (("actions", interface.action), ("rewards", REWARD)):
        if given.get(name) is not None:
            steps[name] = inputs.to_dense(spec, given[name], rank, [])
    steps = trees.map_tree(np.asarray, steps)
    shape = trees.flatten(steps["observations"])[0].shape[:rank]
    if rank == 2:
        like = tf.zeros(shape, tf.bool)
        mask = given.get("loss_mask", given.get("mask"))
        seq_lens = given.get("seq_lens") if mask is None else None
        real = np.asarray(inputs.real_steps(net.gate, observations, like, seq_lens, mask, ragged_lengths))
    else:
        real = np.ones(shape, bool)
    if not real.any():
        raise ValueError("`data` holds no real step: expected at least one.")
    for name, spec in (
        ("observations", interface.observation),
        ("actions", interface.action),
        ("rewards", REWARD),
    ):
        if name in steps and (name != "actions" or interface.pointer is None):
            dense.check_values(spec, steps[name], real, lambda *index: f"index {list(index)} of `data`")
    return steps, real
