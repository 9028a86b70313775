"""A task that needs memory, action masks and variable-size observations at once."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np

from tfrnnpolicy._internal import checks


class Dispatch(gym.Env[dict[str, Any], Any]):
    """At each step, pick an allowed job of the kind that the first step's cue named.

    Every step brings a new list of `kinds` to `max_jobs` jobs, with an allowed job of each kind among them.
    Action `i` picks job `i`, and raises if that job is absent or not allowed. The last step pays the fraction
    of right picks; earlier steps pay nothing, since a reward would give the cue away. An observation holds:

    - `jobs`, `[count, kinds + 1]`: each job's kind, one-hot, then a size that does not matter;
    - `cue`, `[kinds]`: one-hot at the first step, zero later;
    - `action_mask`, `[max_jobs]`: 1 for the jobs allowed now, which their features do not show.

    Args:
        max_jobs: The longest list.
        kinds: How many kinds of job there are.
        length: Steps in an episode.

    Attributes:
        best_return: 1, for any `max_jobs`.
        memoryless_return: The best mean return without memory: the first pick right, the others by chance.
    """

    best_return = 1.0

    def __init__(self, max_jobs: int = 8, kinds: int = 3, length: int = 8):
        self.kinds = checks.whole("kinds", kinds, "kinds of job", 2)
        self.max_jobs = checks.whole("max_jobs", max_jobs, "jobs", self.kinds)
        self.length = checks.whole("length", length, "steps", 2)
        self.memoryless_return = (1 + (self.length - 1) / self.kinds) / self.length
        self.observation_space = gym.spaces.Dict(
            jobs=gym.spaces.Sequence(gym.spaces.Box(0, 1, (self.kinds + 1,)), stack=True),
            cue=gym.spaces.Box(0, 1, (self.kinds,)),
            action_mask=gym.spaces.MultiBinary(self.max_jobs),
        )
        self.action_space = gym.spaces.Discrete(self.max_jobs)
        self._features = np.eye(self.kinds, self.kinds + 1, dtype=np.float32)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        super().reset(seed=seed)
        self._cue = int(self.np_random.integers(self.kinds))
        self._steps = self._right = 0
        return self._observe(), {}

    def step(self, action: Any) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        if not (0 <= action < self.max_jobs and self._allowed[action]):
            raise ValueError(f"Action {action} is illegal: the action mask is {self._allowed.tolist()}.")
        self._right += int(self._job_kinds[action] == self._cue)
        self._steps += 1
        ended = self._steps == self.length
        return self._observe(), self._right / self.length if ended else 0.0, ended, False, {}

    def _observe(self) -> dict[str, Any]:
        count = self.np_random.integers(self.kinds, self.max_jobs + 1)
        kind, size, free, order = self.np_random.random((4, count), np.float32)
        assured = order.argsort()[: self.kinds]
        self._job_kinds = (kind * self.kinds).astype(np.intp)
        self._job_kinds[assured] = np.arange(self.kinds)
        self._allowed = np.zeros(self.max_jobs, np.int8)
        self._allowed[:count] = free < 0.5
        self._allowed[assured] = 1

        jobs = self._features[self._job_kinds]
        jobs[:, -1] = size
        cue = np.zeros(self.kinds, np.float32)
        cue[self._cue] = self._steps == 0
        return {"jobs": jobs, "cue": cue, "action_mask": self._allowed.copy()}
