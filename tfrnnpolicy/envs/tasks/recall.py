"""The smallest test of memory: name at the end what was shown at the start."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np

from tfrnnpolicy._internal import checks

_DECOYS = 3


class RecallCue(gym.Env[np.ndarray, Any]):
    """The first step shows a cue, and the last pays 1 for naming it. Other steps pay nothing.

    An observation is `[cues + 1]`: the cue, one-hot at the first step and zero later, then a flag that is 1
    at the last step. Action `i` names cue `i`.

    Args:
        length: Steps in an episode.
        cues: How many cues there are.
        masked: Adds three decoy actions that never pay. At each step `info["action_mask"]` forbids a random
            subset of them, and taking a forbidden one raises.
        continuous: The action is a `Box(-1, 1, (1,))`, which names cue 0 if negative and cue 1 if positive.

    Attributes:
        best_return: 1.
        memoryless_return: The best mean return without memory, `1 / cues`.
    """

    best_return = 1.0

    def __init__(self, length: int = 6, cues: int = 2, masked: bool = False, continuous: bool = False):
        self.length = checks.whole("length", length, "steps", 2)
        self.cues = checks.whole("cues", cues, "cues", 2)
        if continuous and (masked or self.cues != 2):
            raise ValueError(f"`continuous` needs `cues=2` and `masked=False`, got {cues} and {masked}.")
        self.masked, self.continuous = masked, continuous
        self.memoryless_return = 1 / self.cues
        self.observation_space = gym.spaces.Box(0, 1, (self.cues + 1,))
        self._allowed = np.ones(self.cues + (_DECOYS if masked else 0), np.int8)
        if continuous:
            self.action_space = gym.spaces.Box(-1, 1, (1,))
        else:
            self.action_space = gym.spaces.Discrete(len(self._allowed))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._cue, self._steps = int(self.np_random.integers(self.cues)), 0
        return self._observe()

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if self.continuous:
            right = action[0] > 0 if self._cue else action[0] < 0
        elif 0 <= action < len(self._allowed) and self._allowed[action]:
            right = action == self._cue
        else:
            raise ValueError(f"Action {action} is illegal: the action mask is {self._allowed.tolist()}.")
        self._steps += 1
        ended = self._steps == self.length
        observation, info = self._observe()
        return observation, float(ended and right), ended, False, info

    def _observe(self) -> tuple[np.ndarray, dict[str, Any]]:
        observation = np.zeros(self.cues + 1, np.float32)
        observation[self._cue] = self._steps == 0
        observation[-1] = self._steps == self.length - 1
        if not self.masked:
            return observation, {}
        self._allowed[self.cues :] = self.np_random.random(_DECOYS) < 0.5
        return observation, {"action_mask": self._allowed.copy()}
