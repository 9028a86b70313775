"""What to do while every env earns the same reward, so that no action is better than another."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from tfrnnpolicy._internal import tensors
from tfrnnpolicy._internal.versions import AddedState
from tfrnnpolicy.data.batch import Arrays

_ROUNDING = 1e-6


class SteadyRewards(AddedState):
    """Chooses between learning as usual, pausing and seeking novelty.

    Rewards are steady once they have not varied for a whole episode. A policy that has something to lose then
    pauses. One that has yet to find a reward seeks novelty.
    """

    since_version = 3

    def __init__(self) -> None:
        super().__init__()
        self._steps = self.add_state(0, dtype="int64")  # time steps since the rewards last varied
        self._is_steady = self.add_state(0)
        self._has_something_to_lose = self.add_state(0, in_older_files=1)

    @property
    def pauses(self) -> bool:
        return bool(tensors.read(self._is_steady) and tensors.read(self._has_something_to_lose))

    @property
    def seeks_novelty(self) -> bool:
        return bool(tensors.read(self._is_steady) and not tensors.read(self._has_something_to_lose))

    def add_rollout(self, mean: float, deviation: float, length: int, episode_length: float) -> None:
        """Takes in the mean and the deviation of a rollout's centered rewards. Lengths are in time steps."""
        if deviation > _ROUNDING * abs(mean):
            self.restart()
            return
        steps = int(tensors.read(self._steps)) + length
        self._steps.assign(steps)
        self._is_steady.assign(float(steps >= episode_length))
        if steps >= episode_length and mean > _ROUNDING:  # The policy has done worse than this.
            self.protect_policy()

    def restart(self) -> None:
        if tensors.read(self._steps):
            self._steps.assign(0)
            self._is_steady.assign(0.0)

    def protect_policy(self) -> None:
        """From now on, steady rewards pause the updates."""
        self._has_something_to_lose.assign(1.0)

    @staticmethod
    def novelty(rollout: Arrays) -> np.ndarray:
        """`[N, T]`: how far each step's continuous observations lie from the rollout's mean, centered."""
        real = rollout["mask"]
        squares = np.zeros(real.sum())
        for part in tf.nest.flatten(rollout["observations"]):
            if isinstance(part, np.ndarray) and part.dtype.kind == "f":
                values = part[real].reshape(len(squares), -1)
                deviations = values.std(0)
                squares += np.square((values - values.mean(0)) / np.where(deviations, deviations, 1)).mean(1)
        distances = np.zeros(real.shape, np.float32)
        distances[real] = np.sqrt(squares) - np.sqrt(squares).mean()
        return distances
