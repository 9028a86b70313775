"""Shaping NumPy batches for the compiled updates."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tfrnnpolicy._internal import lists, trees
from tfrnnpolicy._internal.lists import Packed
from tfrnnpolicy._internal.trees import Padded, Tree
from tfrnnpolicy.data.batch import PER_SEQUENCE, SEEN, Arrays

# Padding up to this many item slots in one call costs little, whatever the lists are like.
_HARMLESS_SLOTS = 1 << 20
_FAR_LONGER = 16


def shuffled_rows(count: int, batch_size: int, passes: int, rng: np.random.Generator) -> np.ndarray:
    """`[updates, batch_size]`: each pass takes all `count` sequences once, and -1 fills its last batch."""
    rows = np.full((passes, count + -count % batch_size), -1)
    rows[:, :count] = [rng.permutation(count) for _ in range(passes)]
    return rows.reshape(-1, batch_size)


class ShapeBuckets:
    """Pads batches of changing sizes to a few shapes, since each new shape is compiled anew."""

    def __init__(self) -> None:
        self.known: list[tuple[int, int]] = []

    def pad(self, batch: Arrays) -> Arrays:
        rows, steps = batch["mask"].shape
        holding = [(b, t) for b, t in self.known if b >= rows and steps <= t <= 2 * max(steps, 8)]
        if not holding:
            holding = [(rows, trees.bucket(steps) if self.known else steps)]
            self.known += holding
        rows, steps = min(holding)

        def grow(name: str) -> Tree:
            leading = (rows,) if name in PER_SEQUENCE else (rows, steps)
            return trees.map_tree(lambda x: trees.grow(x, (*leading, *x.shape[len(leading) :])), batch[name])

        return {name: grow(name) for name in batch}


def split_burn_in(batch: Arrays, burn_in: int | None = None) -> Arrays:
    """Moves the steps before each row's first loss step into a batch of their own, `batch["burn_in"]`.

    Args:
        batch: `[B, T, ...]`.
        burn_in: The most such steps that a row can have, if the batch was cut with room for that many.
    """
    if burn_in == 0:
        return batch
    rows, steps = batch["mask"].shape
    counts = batch["loss_mask"].argmax(1)[:, None]
    if burn_in is None and not counts.any():
        return batch
    width = min(trees.bucket(int(counts.max())), steps) if burn_in is None else burn_in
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


def apart_from_long_lists(
    windows: Arrays, rows: np.ndarray, *, may_part: bool
) -> Iterator[tuple[Arrays, np.ndarray, np.ndarray]]:
    """Pads the `Packed` lists of some updates. A window with a far longer list gets an update of its own.

    Args:
        windows: `[W, T, ...]`.
        rows: `[updates, B]`, the windows of each update, with -1 for none.
        may_part: False where workers must make equally many updates.

    Yields:
        Padded windows, their rows, and which slots of the given `rows` those stand for.
    """
    slots = lists.slots(windows["observations"]) * windows["mask"]
    widths = slots.max(1)
    is_long = np.zeros(len(widths), bool)
    if may_part and widths.max() * slots.size > _HARMLESS_SLOTS:
        is_long = widths > _FAR_LONGER * max(np.percentile(slots[windows["mask"]], 90), 1)
        is_long &= widths > _FAR_LONGER * widths[windows["mask"].any(1)].min()
    apart = (rows >= 0) & is_long[rows]
    yield _padded(windows, windows["mask"] & ~is_long[:, None]), np.where(apart, -1, rows), ~apart
    for window in np.unique(rows[apart]):
        alone = trees.take(windows, [window])
        yield _padded(alone, alone["mask"]), np.zeros((1, 1), int), rows == window


def _padded(windows: Arrays, wanted: np.ndarray) -> Arrays:
    """With the lists of the steps that are not `wanted` left empty."""

    def pad(part: np.ndarray | Packed) -> np.ndarray | Padded:
        return (
            Packed(part.items, part.lengths * wanted, part.starts).padded()
            if isinstance(part, Packed)
            else part
        )

    return {**windows, "observations": trees.map_tree(pad, windows["observations"])}
