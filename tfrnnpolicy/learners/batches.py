"""Preparing NumPy batches for an update: checking a user's own, and setting burn-in apart."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from tfrnnpolicy import inputs
from tfrnnpolicy.data.steps import SEEN, Batch
from tfrnnpolicy.masking import Gate
from tfrnnpolicy.spaces import dense, masks, trees
from tfrnnpolicy.spaces.interface import FLAG, REWARD, Interface

_FLAGS = ("terminated", "truncated", "loss_mask")
_PER_SEQUENCE = ("state", "seq_lens")


def checked_batch(gate: Gate, given: Any, fields: Collection[str]) -> Batch:
    """A user's batch `[B, T, ...]` in dense NumPy form, with `fields` and the policy's inputs checked."""
    needed = ["observations", "actions", *(name for name in fields if name != "truncated")]
    if not isinstance(given, Mapping) or any(name not in given for name in needed):
        found = f"the keys {list(given)}" if isinstance(given, Mapping) else f"a {type(given).__name__}"
        raise ValueError(
            f"A batch must be a dict with {needed}, and `seq_lens` or `mask` if it is padded; got {found}. "
            "`Episodes.to_dataset` makes such batches."
        )
    interface, seen = gate.interface, {name: given.get(name) for name in SEEN}
    seq_lens = given.get("seq_lens") if given.get("mask") is None else None
    batch = inputs.sequences(gate, seen, seq_lens, given.get("mask"), given.get("loss_mask"))
    batch["actions"] = inputs.to_dense(interface.action, given["actions"], 2, [])
    for name in (*fields, "loss_mask"):
        leaf = dataclasses.replace(FLAG if name in _FLAGS else REWARD, name=name)
        default = batch["mask"] if name == "loss_mask" else np.zeros(batch["mask"].shape, bool)
        batch[name] = inputs.to_dense(leaf, given.get(name, default), 2, [])
    batch = trees.map_tree(np.asarray, batch)
    real = batch["mask"]
    for name in ("actions", *fields, "loss_mask"):
        if any(array.shape[:2] != real.shape for array in trees.flatten(batch[name])):
            raise ValueError(f"`{name}`: expected the leading axes {list(real.shape)} of the observations.")
        if name != "actions":
            dense.check_values(dataclasses.replace(REWARD, name=name), batch[name], real, _where)
        if name in _FLAGS:
            batch[name] = (batch[name] != 0) & real
    check_actions(interface, batch, real if interface.pointer is None else batch["loss_mask"], _where)
    if interface.masked:
        masks.check_allowed(
            interface.action, batch["actions"], batch["action_mask"], batch["loss_mask"], _where
        )
    return trees.rebucket(batch, 2)


def check_actions(interface: Interface, steps: Batch, real: np.ndarray, where: Callable[..., str]) -> None:
    """Refuses an action outside the policy's space, or a pointer outside its list, where `real` is true."""
    actions = steps["actions"]
    if interface.pointer is None:
        dense.check_values(interface.action, actions, real, where, bounds=True)
        return
    outside = real & ((actions < 0) | (actions >= interface.pointed(steps["observations"]).lengths))
    if outside.any():
        raise ValueError(
            f"The action at {where(*np.argwhere(outside)[0])} points outside its list: expected the index of "
            f"an item, got {actions[outside][0]}."
        )


def _where(row: int, step: int) -> str:
    return f"row {row}, step {step} of the batch"


def shuffled_rows(count: int, batch_size: int, passes: int, rng: np.random.Generator) -> np.ndarray:
    """`[updates, batch_size]`: each pass takes all `count` sequences once, and -1 fills its last batch."""
    rows = np.full((passes, count + -count % batch_size), -1)
    rows[:, :count] = [rng.permutation(count) for _ in range(passes)]
    return rows.reshape(-1, batch_size)


class Shapes:
    """Pads batches of changing sizes to a few shapes, since each new shape is compiled anew."""

    def __init__(self) -> None:
        self.known: list[tuple[int, int]] = []

    def fit(self, batch: Batch) -> Batch:
        rows, steps = batch["mask"].shape
        holding = [(b, t) for b, t in self.known if b >= rows and steps <= t <= 2 * max(steps, 8)]
        if not holding:
            holding = [(rows, trees.bucket(steps) if self.known else steps)]
            self.known += holding
        rows, steps = min(holding)

        def grow(name: str) -> Any:
            leading = (rows,) if name in _PER_SEQUENCE else (rows, steps)
            return trees.map_tree(lambda x: trees.grow(x, (*leading, *x.shape[len(leading) :])), batch[name])

        return {name: grow(name) for name in batch}


def split_burn_in(batch: Batch, burn_in: int | None = None) -> Batch:
    """Moves the steps before each row's first loss step into a batch of their own, `batch["burn_in"]`.

    Args:
        batch: `[B, T, ...]`.
        burn_in: The most such steps that a row can have, if the batch was cut with room for that many.
    """
    if burn_in == 0:
        return batch
    counts, (rows, steps) = batch["loss_mask"].argmax(1)[:, None], batch["mask"].shape
    if burn_in is None and not counts.any():
        return batch
    width = min(trees.bucket(int(counts.max())), steps) if burn_in is None else burn_in
    earlier = trees.take({name: batch[name] for name in SEEN if name in batch}, np.s_[:, :width])
    earlier["mask"] = batch["mask"][:, :width] & (np.arange(width) < counts)
    # A rollout's rows can have holes, and so start their loss steps late; they are cut at the same place.
    counts = np.minimum(counts, width)
    columns = counts + np.arange(steps - (burn_in or 0))
    index = np.arange(rows)[:, None] * steps + np.minimum(columns, steps - 1)

    def shift(array: np.ndarray) -> np.ndarray:
        return array.reshape(rows * steps, *array.shape[2:]).take(index, axis=0)

    later = {name: x if name in _PER_SEQUENCE else trees.map_tree(shift, x) for name, x in batch.items()}
    return {
        **later,
        **{name: later[name] & (columns < steps) for name in ("mask", "loss_mask")},
        "burn_in": earlier,
    }
