"""Where a rollout's steps are written as they are taken."""

from __future__ import annotations

import numpy as np

from tfrnnpolicy._internal import lists, trees
from tfrnnpolicy._internal.lists import Packed
from tfrnnpolicy.data.batch import Arrays, Steps

_MOST_STACKED = 2**22  # bytes of a rollout


class RolloutStorage:
    """Gathers steps into arrays `[N, length, ...]` and `Packed` lists.

    Small steps are kept and stacked at the end, which is quickest. Large steps and lists are written into
    their places at once, so that they are never held twice.
    """

    def __init__(self, length: int, *, has_lists: bool):
        self.length = length
        self._has_lists = has_lists
        self._is_small = False
        self._records: list[Steps] = []
        self._like: Steps = {}
        self._arrays: list[np.ndarray | Packed] = []

    def write(self, time: int, record: Steps) -> None:
        """Stores one step of every env, `[N, ...]`. Times come in order, from 0."""
        if not time and not self._has_lists:
            self._is_small = self.length * sum(part.nbytes for part in trees.flatten(record)) <= _MOST_STACKED
        if self._is_small:
            self._records.append(record)
        else:
            self._write_in_place(time, record)

    def arrays(self) -> Arrays:
        return trees.stack(self._records, 1) if self._is_small else trees.unflatten(self._like, self._arrays)

    def _write_in_place(self, time: int, record: Steps) -> None:
        record = lists.packed(record) if self._has_lists else record
        parts = trees.flatten(record)
        if not self._arrays:
            self._like = record
            rows = trees.flatten(lists.zeros(record, len(parts[0]) * self.length))
            self._arrays = [flat.reshape(-1, self.length, *flat.shape[1:]) for flat in rows]
        for index, (held, part) in enumerate(zip(self._arrays, parts)):
            # A uint8 Box may give other values.
            if isinstance(held, np.ndarray) and held.dtype != part.dtype:
                held = self._arrays[index] = held.astype(np.result_type(held, part), copy=False)
            held[:, time] = part
