"""Where a rollout's steps are written as they are taken."""

from __future__ import annotations

import numpy as np

from tfrnnpolicy._internal import lists, trees
from tfrnnpolicy._internal.lists import Packed
from tfrnnpolicy.data.batch import Arrays, Steps


class RolloutStorage:
    """Arrays `[N, length, ...]` and `Packed` lists, allocated at the first step."""

    def __init__(self, length: int, *, has_lists: bool):
        self.length = length
        self._has_lists = has_lists
        self._like: Steps = {}
        self._arrays: list[np.ndarray | Packed] = []

    def write(self, time: int, record: Steps) -> None:
        """Stores one step of every env, `[N, ...]`."""
        record = lists.packed(record) if self._has_lists else record
        parts = trees.flatten(record)
        if not self._arrays:
            self._like = record
            rows = trees.flatten(lists.zeros(record, len(parts[0]) * self.length))
            self._arrays = [flat.reshape(-1, self.length, *flat.shape[1:]) for flat in rows]
        for index, (held, part) in enumerate(zip(self._arrays, parts)):
            if (
                isinstance(held, np.ndarray) and held.dtype != part.dtype
            ):  # a uint8 Box that gave other values
                held = self._arrays[index] = held.astype(np.result_type(held, part), copy=False)
            held[:, time] = part

    def arrays(self) -> Arrays:
        return trees.unflatten(self._like, self._arrays)
