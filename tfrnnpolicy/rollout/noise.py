"""The random numbers from which a collector samples actions."""

from __future__ import annotations

import math

import numpy as np

_erfc = np.vectorize(math.erfc, otypes=[float])
_BELOW_ONE = np.float32(1 - 2.0**-24)


class ActionNoise:
    """Uniform numbers for each step of N envs, which can be correlated over time.

    Independent draws make a random policy dither where it starts. Correlated draws keep it going one way.
    Each draw is uniform either way, so actions follow the policy's distribution.

    Attributes:
        horizon: The time steps over which the last env's draws stay correlated. The first env's are always
            independent, and the horizons between rise geometrically, so that some env suits the task.
    """

    def __init__(self, rng: np.random.Generator):
        self.rng = rng
        self.horizon = 1
        self._normal: np.ndarray | None = None

    def draw(self, shape: tuple[int, ...]) -> np.ndarray:
        """Float32 `[N, noise_size]`, from 0 to just below 1."""
        if self.horizon == 1:
            return self.rng.random(shape, np.float32)
        normal = self.rng.standard_normal(shape)
        if self._normal is not None:
            # From the longest down, so that a single env gets the whole horizon.
            horizons = np.geomspace(self.horizon, 1, shape[0])[::-1, None]
            kept = np.clip(1 - 1 / horizons, 0, 1)
            normal = kept * self._normal + np.sqrt(1 - kept**2) * normal
        self._normal = normal
        return np.minimum((_erfc(-normal / math.sqrt(2)) / 2).astype(np.float32), _BELOW_ONE)
