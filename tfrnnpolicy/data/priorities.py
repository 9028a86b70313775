"""Sampling in proportion to priorities that keep changing."""

from __future__ import annotations

from typing import Any

import numpy as np

from tfrnnpolicy._internal import trees

_BLOCK = 64


class Priorities:
    """A growing array of priorities, summed by block: a draw searches the blocks, then within one."""

    def __init__(self) -> None:
        self.values, self._sums = np.zeros(_BLOCK), np.zeros(1)
        self.highest = 1.0

    def set(self, rows: np.ndarray, values: Any) -> None:
        while rows.max(initial=0) >= len(self.values):
            self.values, self._sums = (
                trees.grow(array, (2 * len(array),)) for array in (self.values, self._sums)
            )
        self.values[rows] = values
        self.highest = float(np.max(values, initial=self.highest))
        # Summed afresh, since a running total would drift.
        self._sums[rows // _BLOCK] = self.values.reshape(-1, _BLOCK)[rows // _BLOCK].sum(1)

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """`count` independent draws."""
        totals = np.cumsum(self._sums)
        if not totals[-1] > 0:
            raise ValueError(
                "The replay buffer holds no whole window. Raise `replay_capacity` or `warmup_steps`."
            )
        blocks = np.searchsorted(totals, rng.random(count) * totals[-1], side="right")
        within = np.cumsum(self.values.reshape(-1, _BLOCK)[blocks], 1)
        return blocks * _BLOCK + (within <= rng.random((count, 1)) * within[:, -1:]).sum(1)

    def weights(self, rows: np.ndarray, exponent: float) -> np.ndarray:
        """Importance weights for `rows`, `[..., B]`: `priority ** -exponent`, over each batch's largest."""
        values = self.values[rows]
        return ((values.min(-1, keepdims=True) / values) ** exponent).astype(np.float32)
