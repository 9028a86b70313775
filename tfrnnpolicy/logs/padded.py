"""From padded arrays `[episodes, T, ...]` to a log."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from tfrnnpolicy._internal import trees
from tfrnnpolicy.logs.columns import Column, marked
from tfrnnpolicy.logs.log import EndMarks, Finals, Log


def unpadded(log: Log, seq_lens: ArrayLike) -> Log:
    """The real steps of a log whose columns are padded. What fills the padding is never read."""
    lengths, shape = np.asarray(seq_lens), np.shape(log.rewards)[:2]
    is_whole = lengths.dtype.kind in "iuf" and (lengths == np.rint(lengths)).all()
    if (
        len(shape) < 2
        or lengths.shape != shape[:1]
        or not is_whole
        or lengths.min() < 0
        or lengths.max() > shape[1]
    ):
        raise ValueError(
            f"`seq_lens` is {lengths!s:.80}, and `rewards` has shape {list(np.shape(log.rewards))}: expected "
            "rewards [episodes, T], and for each episode a whole number of steps from 0 to T."
        )
    lengths = lengths.astype(np.int64)
    rows, times = np.nonzero(np.arange(shape[1]) < lengths[:, None])
    filled, last = np.flatnonzero(lengths), np.cumsum(lengths)[lengths > 0] - 1

    def real(name: str, column: Column) -> Column:
        def steps(array: np.ndarray) -> np.ndarray:
            if name in ("terminated", "truncated") and array.shape == shape[:1]:
                return marked(len(rows), last) * array[rows]
            has_final = name == "observations" and array.shape[:2] == (shape[0], shape[1] + 1)
            if array.shape[:2] != shape and not has_final:
                raise ValueError(
                    f"`{name}` has shape {list(array.shape)}: expected the leading axes {list(shape)}."
                )
            return array[rows, times]

        return trees.map_tree(steps, trees.map_tree(np.asarray, column))

    columns = {name: real(name, column) for name, column in log.per_step().items()}
    terminated, truncated = columns.pop("terminated"), columns.pop("truncated")
    finals = None
    observations = trees.map_tree(np.asarray, log.observations)
    if all(array.shape[1] > shape[1] for array in trees.flatten(observations)):
        finals = Finals(last, trees.take(observations, (filled, lengths[filled])))
    return Log(
        **columns,
        marks=EndMarks(terminated, truncated, marked(len(rows), last), has_ids=True),
        finals=finals,
        where=lambda step: f"episode {rows[step]}, row {times[step]}",
    )
