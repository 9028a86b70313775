"""Where a rollout's steps are written as they are taken."""

from __future__ import annotations

import numpy as np

from tfrnnpolicy._internal import trees
from tfrnnpolicy.data.batch import Arrays, Steps


class RolloutStorage:
    """Arrays `[N, length, ...]`, allocated at the first step."""

    def __init__(self, length: int):
        self.length = length
        self._like: Steps = {}
        self._arrays: list[np.ndarray] = []

    def write(self, time: int, record: Steps) -> None:
        """Stores one step of every env, `[N, ...]`."""
        parts = trees.flatten(record)
        if not self._arrays:
            self._like = record
            self._arrays = [np.zeros((len(x), self.length, *x.shape[1:]), x.dtype) for x in parts]
        for index, (held, part) in enumerate(zip(self._arrays, parts)):
            if held.shape[2:] != part.shape[1:] or held.dtype != part.dtype:  # a list of another width
                widest = tuple(map(max, held.shape[2:], part.shape[1:]))
                held = trees.grow(held, (*held.shape[:2], *widest))
                held = self._arrays[index] = held.astype(np.result_type(held, part), copy=False)
                part = trees.grow(part, (len(part), *widest))
            held[:, time] = part

    def arrays(self) -> Arrays:
        return trees.unflatten(self._like, self._arrays)
