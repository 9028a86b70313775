"""The passive T-maze (Ni et al. 2023), whose length sets how long a memory must last."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np

from tfrnnpolicy._internal import checks

_MOVES = ((1, 0), (0, 1), (-1, 0), (0, -1))


class TMaze(gym.Env[np.ndarray, Any]):
    """Walk a corridor from x = 0 to the junction at x = `length`, then turn to the side shown at the start.

    The actions are right, up, left and down; a move into a wall stays put. The observation is `(0, goal)`
    at reset, with a goal of 1 or -1, `(0, 0)` elsewhere in the corridor, and `(1, y)` at the junction or in
    an arm. An episode has `length + 1` steps. Step `t <= length` costs `1 / length` if it leaves `x < t`,
    and the last step pays 1 if `y` is the goal.

    Attributes:
        best_return: 1.
        memoryless_return: The best mean return without memory, 0.5.
    """

    best_return = 1.0
    memoryless_return = 0.5

    def __init__(self, length: int = 10):
        self.length = checks.whole("length", length, "cells")
        self.observation_space = gym.spaces.Box(-1, 1, (2,))
        self.action_space = gym.spaces.Discrete(len(_MOVES))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._x = self._y = self._steps = 0
        self._goal = 1 if self.np_random.random() < 0.5 else -1
        return np.array([0, self._goal], np.float32), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if not 0 <= action < len(_MOVES):
            raise ValueError(f"Action {action} is illegal: expected a member of {self.action_space}.")
        right, up = _MOVES[action]
        x, y = self._x + right, self._y + up
        if (y == 0 and 0 <= x <= self.length) or (x == self.length and abs(y) == 1):
            self._x, self._y = x, y
        self._steps += 1
        ended = self._steps > self.length
        pace = -1 / self.length if self._x < self._steps else 0.0
        reward = float(self._y == self._goal) if ended else pace
        return np.array([self._x == self.length, self._y], np.float32), reward, ended, False, {}
