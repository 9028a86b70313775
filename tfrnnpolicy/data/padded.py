"""From padded arrays `[episodes, T, ...]` to a log."""

from __future__ import annotations

import dataclasses

import numpy as np
from numpy.typing import ArrayLike

from tfrnnpolicy._internal import trees
from tfrnnpolicy.data.log import Column, Log, marked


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

    def real(name: str) -> Column:
        def steps(array: np.ndarray) -> np.ndarray:
            if name in ("terminated", "truncated") and array.shape == shape[:1]:
                return marked(len(rows), last) * array[rows]
            if array.shape[:2] != shape and (name, array.shape[:2]) != (
                "observations",
                (shape[0], shape[1] + 1),
            ):
                raise ValueError(
                    f"`{name}` has shape {list(array.shape)}: expected the leading axes {list(shape)}."
                )
            return array[rows, times]

        return trees.map_tree(steps, trees.map_tree(np.asarray, getattr(log, name)))

    names = (
        "observations",
        "actions",
        "rewards",
        "terminated",
        "truncated",
        "action_mask",
        "next_observations",
    )
    result = dataclasses.replace(
        log,
        **{name: real(name) for name in names},
        ends=marked(len(rows), last),
        has_ids=True,
        where=lambda step: f"episode {rows[step]}, row {times[step]}",
    )
    observations = trees.map_tree(np.asarray, log.observations)
    if all(array.shape[1] > shape[1] for array in trees.flatten(observations)):
        result.final_steps, result.final_observations = (
            last,
            trees.take(observations, (filled, lengths[filled])),
        )
    return result
