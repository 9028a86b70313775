"""Shaping NumPy batches for the compiled updates."""

from __future__ import annotations

import numpy as np

from tfrnnpolicy._internal import trees
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy.data.batch import PER_SEQUENCE, SEEN, Arrays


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
