"""A wrapper that makes an env partially observed."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np


class HideObservations(gym.ObservationWrapper[Any, Any, Any], gym.utils.RecordConstructorArgs):
    """Removes the entries `indices` from the last axis of a Box observation."""

    def __init__(self, env: gym.Env[Any, Any], indices: Sequence[int]):
        gym.utils.RecordConstructorArgs.__init__(self, indices=indices)
        gym.ObservationWrapper.__init__(self, env)
        space = env.observation_space
        if not isinstance(space, gym.spaces.Box) or not space.shape:
            raise ValueError(f"`env` observes {space}: expected a Box with at least one axis.")
        size = space.shape[-1]
        if not all(isinstance(index, numbers.Integral) and -size <= int(index) < size for index in indices):
            raise ValueError(
                f"`indices`: expected whole numbers from {-size} to {size - 1}, got {indices!r}."
            )
        self._kept = np.delete(np.arange(size), list(indices))
        if not self._kept.size:
            raise ValueError(f"`indices` hides all {size} entries: leave at least one.")
        self.observation_space = gym.spaces.Box(
            self.observation(space.low), self.observation(space.high), dtype=space.low.dtype.type
        )

    def observation(self, observation: Any) -> np.ndarray:
        return np.asarray(observation).take(self._kept, axis=-1)
