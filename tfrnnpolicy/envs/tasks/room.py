"""A heated room, and a plant historian's log of it."""

from __future__ import annotations

import collections
from typing import Any

import gymnasium as gym
import numpy as np

_STEPS_PER_DAY = 288
_SET_POINTS = (18.0, 20.0, 21.0, 22.0)


class HeatedRoom(gym.Env[np.ndarray, np.ndarray]):
    """Keep a room at its set point with a valve, from 0 to 100, in steps of five minutes.

    It shows the room's temperature, the set point and the outside temperature. Hidden are two steps of dead
    time, a slow radiator and the heat of the people inside. A step costs the distance from the set point
    after it, plus 0.002 times the valve.

    Args:
        length: The steps of an episode; by default a day's.
    """

    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,))
    action_space = gym.spaces.Box(0, 100, (1,))

    def __init__(self, length: int = _STEPS_PER_DAY):
        self.length = length

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._room, self._weather, self._phase = self.np_random.uniform([18, 0, 0], [22, 10, 2 * np.pi])
        self._set_point = self.np_random.choice(_SET_POINTS)
        self._radiator, self._people, self._steps = 0.45, 0.0, 0
        self._pipe = collections.deque([0.45, 0.45])
        return self._observation(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        valve, random = min(max(float(np.ravel(action)[0]), 0), 100), self.np_random
        self._pipe.append(valve / 100)
        self._radiator += (self._pipe.popleft() - self._radiator) / 5
        self._people = 0.99 * self._people + random.normal(0, 0.006)
        self._room += 0.7 * self._radiator + self._people + (self._outside() - self._room) / 50
        self._weather += (5 - self._weather) / 1000 + random.normal(0, 0.1)
        reward = -abs(self._room - self._set_point) - 0.002 * valve
        if random.random() < 4 / _STEPS_PER_DAY:
            self._set_point = random.choice(_SET_POINTS)
        self._steps += 1
        return self._observation(), float(reward), False, self._steps == self.length, {}

    @classmethod
    def history(cls, days: int = 100, seed: int = 0) -> dict[str, np.ndarray]:
        """Columns of one unbroken run without rewards, in which four controllers take turns by the day.

        They are a thermostat, an operator who seldom looks, a weak P controller and a noisy PI controller.
        One reading of the room in a thousand is NaN.
        """
        env, random, rows = cls(length=0), np.random.default_rng(seed), []
        seen, _ = env.reset(seed=seed)
        for day in range(days):
            valve = integral = 0.0 if day % 4 == 0 else 45.0
            for _ in range(_STEPS_PER_DAY):
                error = float(seen[1] - seen[0])
                if day % 4 == 0 and abs(error) > 0.5:
                    valve = 100.0 * (error > 0)
                elif day % 4 == 1 and random.random() < 1 / 15:
                    valve = 5 * round(random.normal(45 + 12 * error, 15) / 5)
                elif day % 4 == 2:
                    valve = random.normal(30 + 8 * error, 8)
                elif day % 4 == 3:
                    integral = min(max(integral + error / 2, 0), 100)
                    valve = random.normal(integral + 15 * error, 8)
                valve = round(min(max(valve, 0), 100), 1)
                rows.append([*seen, valve])
                seen = env.step(np.array([valve]))[0]
        room, set_point, outside, valves = np.round(np.array(rows, np.float64).T, 2)
        room[random.random(len(room)) < 0.001] = np.nan
        times = np.datetime64("2025-11-01T00:00:00") + np.arange(len(room)) * np.timedelta64(5, "m")
        return {"timestamp": times, "room": room, "set point": set_point, "outside": outside, "valve": valves}

    def _outside(self) -> float:
        return self._weather + 4 * np.sin(self._phase + 2 * np.pi * self._steps / _STEPS_PER_DAY)

    def _observation(self) -> np.ndarray:
        return np.array(
            [self.np_random.normal(self._room, 0.03), self._set_point, self._outside()], "float32"
        )
