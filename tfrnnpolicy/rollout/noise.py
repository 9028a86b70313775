"""The random numbers from which a collector samples actions."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

_BELOW_ONE = np.float32(1 - 2.0**-24)
_STEPS_AT_ONCE = 64  # Correlated draws are made in blocks, since one step's would cost as much as acting.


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
        self._normal: np.ndarray | None = None  # the latest draw, before it was made uniform
        self._ready: list[np.ndarray] = []  # the next draws, last first
        self._ready_horizon = 1

    def draw(self, shape: tuple[int, ...]) -> np.ndarray:
        """Float32 `[N, noise_size]`, from 0 to just below 1."""
        if self.horizon == 1:
            return self.rng.random(shape, np.float32)
        if not self._ready or self._ready_horizon != self.horizon:
            self._ready, self._ready_horizon = list(self._correlated(shape)[::-1]), self.horizon
        return self._ready.pop()

    def _correlated(self, shape: tuple[int, ...]) -> np.ndarray:
        """The next draws, `[steps, N, noise_size]`."""
        # From the longest down, so that a single env gets the whole horizon.
        horizons = np.geomspace(self.horizon, 1, shape[0])[::-1, None]
        kept = np.clip(1 - 1 / horizons, 0, 1)
        normal = self.rng.standard_normal((_STEPS_AT_ONCE, *shape)) * np.sqrt(1 - kept**2)
        latest = self.rng.standard_normal(shape) if self._normal is None else self._normal
        for step in normal:
            step += kept * latest
            latest = step
        self._normal = latest
        with tf.device("CPU"):
            uniform = tf.math.erfc(-normal / np.sqrt(2)).numpy() / 2
        return np.minimum(uniform.astype(np.float32), _BELOW_ONE)
