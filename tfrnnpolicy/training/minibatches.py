"""Shaping NumPy sequences for the compiled updates: their order, their burn-in and their lists."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tfrnnpolicy._internal import checks, lists, shapes, trees
from tfrnnpolicy._internal.lists import Packed
from tfrnnpolicy._internal.trees import Padded, Tree
from tfrnnpolicy.data.batch import BURN_IN_STEPS, PER_SEQUENCE, SEEN, Arrays, gather

# Padding up to this many item slots in one call costs little, whatever the lists are like.
_HARMLESS_SLOTS = 1 << 20
_FAR_LONGER = 16
_ROLLOUT_STEPS_PER_UPDATE = 256


@dataclasses.dataclass(frozen=True)
class BatchSizes:
    """The sizes that `fit` was given; None for a default.

    Attributes:
        sequence_length: Time steps.
        batch_size: Sequences.
        burn_in: Time steps.
    """

    sequence_length: int | None = None
    batch_size: int | None = None
    burn_in: int | None = None


def shuffled_rows(count: int, batch_size: int, passes: int, rng: np.random.Generator) -> np.ndarray:
    """`[updates, batch_size]`: each pass takes all `count` sequences once, and -1 fills its last batch."""
    rows = np.full((passes, count + -count % batch_size), -1)
    rows[:, :count] = [rng.permutation(count) for _ in range(passes)]
    return rows.reshape(-1, batch_size)


def padded_to(batch: Arrays, rows: int, steps: int) -> Arrays:
    """The batch with padding up to `[rows, steps, ...]`."""

    def grow(name: str) -> Tree:
        leading = (rows,) if name in PER_SEQUENCE else (rows, steps)
        return trees.map_tree(lambda x: trees.grow(x, (*leading, *x.shape[len(leading) :])), batch[name])

    return {name: grow(name) for name in batch}


def with_previous_action(windows: Arrays, default: Tree) -> Arrays:
    """The windows with `previous_action`. If they lack it, each first step is given the action `default`."""
    if "previous_action" in windows:
        return windows

    def shifted(actions: np.ndarray, first: np.ndarray) -> np.ndarray:
        return np.concatenate([np.full_like(actions[:, :1], first), actions[:, :-1]], 1)

    return {**windows, "previous_action": trees.map_tree(shifted, windows["actions"], default)}


def fields_for_update(windows: Arrays, input_names: list[str]) -> Arrays:
    """The windows without the inputs that no network reads, and with their lists evenly wide."""
    unused = {*SEEN, "seq_lens"}.difference(input_names)
    fields = {name: value for name, value in windows.items() if name not in unused}
    fields["observations"] = shapes.even_widths(fields["observations"], 2)
    return fields


def split_burn_in(batch: Arrays, burn_in: int | None = None) -> Arrays:
    """Moves the steps before each row's first loss step into a batch of their own, `batch["burn_in"]`.

    Args:
        batch: `[B, T, ...]`.
        burn_in: The most such steps that a row can have, if the batch was cut with room for that many.
    """
    if burn_in == 0:
        return batch
    rows, steps = batch["mask"].shape
    batch = dict(batch)
    counts = batch.pop(BURN_IN_STEPS, batch["loss_mask"].argmax(1))[:, None]
    if burn_in is None and not counts.any():
        return batch
    width = min(shapes.bucket(int(counts.max())), steps) if burn_in is None else burn_in
    earlier = trees.take(
        {name: batch[name] for name in (*SEEN, "encoded") if name in batch}, np.s_[:, :width]
    )
    earlier["mask"] = batch["mask"][:, :width] & (np.arange(width) < counts)
    # A rollout's rows can have holes, and so start their loss steps late; they are cut at the same place.
    counts = np.minimum(counts, width)
    columns = counts + np.arange(steps - (burn_in or 0))
    index = np.arange(rows)[:, None] * steps + np.minimum(columns, steps - 1)

    def shift(array: np.ndarray) -> np.ndarray:
        return array.reshape(rows * steps, *array.shape[2:]).take(index, axis=0)

    later = {name: x if name in PER_SEQUENCE else trees.map_tree(shift, x) for name, x in batch.items()}
    return {
        **later,
        **{name: later[name] & (columns < steps) for name in ("mask", "loss_mask")},
        "burn_in": earlier,
    }


class Part(NamedTuple):
    """Some of the windows of a call's updates, with their lists padded.

    Attributes:
        windows: `[W, T, ...]`.
        rows: `[updates, B]`, the windows of each of this part's updates, with -1 for none.
        slots: Booleans in the shape of the whole call's rows: those that this part stands for.
    """

    windows: Arrays
    rows: np.ndarray
    slots: np.ndarray


def split_off_long_lists(windows: Arrays, rows: np.ndarray, *, may_split: bool) -> Iterator[Part]:
    """Pads the `Packed` lists of some updates. A window with a far longer list gets an update of its own.

    Args:
        windows: `[W, T, ...]`.
        rows: `[updates, B]`, the windows of each update, with -1 for none.
        may_split: False where workers must make equally many updates.

    Yields:
        The main part, and then a part for each window that was split off.
    """
    slots = lists.slots(windows["observations"]) * windows["mask"]
    widths = slots.max(1)
    is_long = np.zeros(len(widths), bool)
    if may_split and widths.max() * slots.size > _HARMLESS_SLOTS:
        is_long = widths > _FAR_LONGER * max(np.percentile(slots[windows["mask"]], 90), 1)
        is_long &= widths > _FAR_LONGER * widths[windows["mask"].any(1)].min()
    apart = (rows >= 0) & is_long[rows]
    yield Part(_padded(windows, windows["mask"] & ~is_long[:, None]), np.where(apart, -1, rows), ~apart)
    for window in np.unique(rows[apart]):
        alone = trees.take(windows, [window])
        yield Part(_padded(alone, alone["mask"]), np.zeros((1, 1), int), rows == window)


def _padded(windows: Arrays, wanted: np.ndarray) -> Arrays:
    """With the lists of the steps that are not `wanted` left empty."""

    def pad(part: np.ndarray | Packed) -> np.ndarray | Padded:
        return (
            Packed(part.items, part.lengths * wanted, part.starts).padded()
            if isinstance(part, Packed)
            else part
        )

    return {**windows, "observations": trees.map_tree(pad, windows["observations"])}


class RolloutWindows:
    """Cuts a rollout of `length` steps from each env into sequences.

    Attributes:
        span: The loss steps of each sequence.
        starts: The time steps at which an env's sequences begin, burn-in included.
        count: The sequences of all envs.
        batch_size: The sequences of each update.
    """

    def __init__(self, learner: str, num_envs: int, length: int, sizes: BatchSizes):
        self.length = length
        self.span = length
        if sizes.sequence_length is not None:
            self.span = checks.whole("sequence_length", sizes.sequence_length, "time steps")
        if self.span > length:
            raise ValueError(
                f"`sequence_length` is {self.span}, but sequences are cut from rollouts of {length} steps. "
                f"Pass `{learner}(policy, rollout_length={self.span})`."
            )
        self.burn_in = checks.whole("burn_in", sizes.burn_in or 0, "time steps", 0)
        # Burn-in reaches back to the rollout's start at most, so the first update still sees a ratio of 1.
        loss_starts = np.arange(0, length, self.span)[:, None]
        starts = np.maximum(loss_starts - self.burn_in, 0)
        times = starts + np.arange(self.burn_in + self.span)
        inside = times < np.minimum(loss_starts + self.span, length)
        env_offsets = np.arange(num_envs)[:, None, None] * length
        self.starts: list[int] = starts[:, 0].tolist()
        self._index = (env_offsets + times * inside).reshape(-1, times.shape[1])
        self._inside = np.tile(inside, (num_envs, 1))
        self._learned = np.tile(times >= loss_starts, (num_envs, 1))
        self.count = len(self._index)
        self.batch_size = int(np.clip(_ROLLOUT_STEPS_PER_UPDATE // self.span, min(4, self.count), self.count))
        if sizes.batch_size is not None:
            self.batch_size = checks.whole("batch_size", sizes.batch_size, "sequences")
        if self.batch_size > self.count:
            fitting = min(max(self.batch_size // self.span, 1), self.count)
            raise ValueError(
                f"`batch_size` counts sequences, not steps: it is {self.batch_size}, and a rollout has only "
                f"{self.count} ({num_envs} envs x {length} steps, in sequences of {self.span}). For about "
                f"{self.batch_size} steps an update, pass `batch_size={fitting}`."
            )

    def cut_from(self, rollout: Arrays) -> Arrays:
        if not self.burn_in and self.length % self.span == 0:  # the steps already lie in that order
            windows = trees.map_tree(lambda array: array.reshape(-1, self.span, *array.shape[2:]), rollout)
            return {**windows, "loss_mask": windows["mask"]}
        flat = trees.map_tree(lambda array: array.reshape(-1, *array.shape[2:]), rollout)
        return gather(flat, self._index, self._inside & flat["mask"][self._index], self._learned)
