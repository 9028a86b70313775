"""From a policy's inputs as a caller gives them to one dict of dense values."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tfrnnpolicy._internal import trees
from tfrnnpolicy.spaces import dense, masks
from tfrnnpolicy.spaces.interface import FLAG, REWARD, Interface


def to_dense(
    interface: Interface, inputs: Mapping[str, Any], rank: int, seq_lens: list[np.ndarray] | None = None
) -> Any:
    """Converts inputs with `rank` leading axes to NumPy. `is_first` may be None, for false."""
    return convert(
        interface, inputs, rank, functools.partial(dense.dense, seq_lens=seq_lens), masks.dense_mask, np
    )


def convert(
    interface: Interface,
    inputs: Mapping[str, Any],
    rank: int,
    to_dense: Callable[..., Any],
    to_mask: Callable[..., Any],
    xp: Any,
) -> dict[str, Any]:
    """`to_dense` for any array library: `xp` is the module that suits the converters."""
    given = dict(inputs)
    if given.get("action_mask") is None and interface.mask_in_observation:
        given["action_mask"] = _pluck(given["observations"], interface.mask_key, rank)
    elif given.get("action_mask") is not None and not interface.masked:
        raise ValueError(
            "`action_mask` was given to a policy that takes none. Build it with `masked_actions=True`."
        )
    first = given.get("is_first")
    given = interface.select({**given, "is_first": False})
    given["observations"] = to_dense(interface.observation, given["observations"], rank)
    if interface.masked:
        given["action_mask"] = to_mask(
            interface.action, given["action_mask"], rank, any_width=interface.pointer is not None
        )
    if interface.takes_previous_action:
        given["previous_action"] = to_dense(interface.action, given["previous_action"], rank)
    if interface.previous_reward:
        given["previous_reward"] = to_dense(REWARD, given["previous_reward"], rank)
    if first is None:
        some = trees.flatten((given["observations"], given.get("action_mask")))[0]
        given["is_first"] = xp.zeros(xp.shape(some)[:rank], bool)
    else:
        given["is_first"] = to_dense(FLAG, first, rank) != 0
    _check_leading_axes(given, rank)
    return given


def _pluck(value: Any, key: str, rank: int) -> Any:
    """`value[key]`, looking through up to `rank` levels of lists. None if the key is absent."""
    if isinstance(value, Mapping):
        return value.get(key)
    return [_pluck(row, key, rank - 1) for row in value] if rank and isinstance(value, list | tuple) else None


def _check_leading_axes(inputs: Mapping[str, Any], rank: int) -> None:
    known: list[int | None] = [None] * rank
    for name in ("observations", *inputs):
        for array in trees.flatten(inputs[name]):
            found = list(array.shape[:rank])
            if any(None not in pair and pair[0] != pair[1] for pair in zip(found, known)):
                raise ValueError(
                    f"`{name}` has leading axes {found}: expected {known}, as in the observations."
                )
            known = [size if size is not None else other for size, other in zip(found, known)]
