"""The workloads, in terms that every trainer here can import."""

import functools
import resource
import time
from collections.abc import Callable
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import popgym  # noqa: F401  (registers the envs)

DISCRETE, CONTINUOUS = "popgym-PositionOnlyCartPoleEasy-v0", "popgym-PositionOnlyPendulumEasy-v0"


class Frames(gym.Env):
    """Stacks of four frames that cost nothing to make."""

    observation_space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    action_space = gym.spaces.Discrete(4)
    frames = np.random.default_rng(0).integers(256, size=(16, 4, 84, 84), dtype=np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = int(self.np_random.integers(100))
        return self.frames[0], {}

    def step(self, action):
        self.time += 1
        return self.frames[self.time % 16], float(action == 1), self.time == 200, False, {}


def breakout() -> gym.Env:
    import ale_py

    gym.register_envs(ale_py)
    env = gym.make("ALE/Breakout-v5", frameskip=1)
    return gym.wrappers.FrameStackObservation(gym.wrappers.AtariPreprocessing(env), 4)


class Workload(NamedTuple):
    """PPO with one LSTM for actor and critic. The sizes count envs, steps of each, passes and steps."""

    env: str | Callable[[], gym.Env]
    envs: int = 16
    rollout: int = 128
    passes: int = 4
    minibatch: int = 512
    units: int = 64
    pixels: bool = False
    native: bool = False  # whether the envs are one vector env over arrays


WORKLOADS = {
    "python": Workload(DISCRETE),
    "lstm_256": Workload(DISCRETE, units=256),
    "continuous": Workload(CONTINUOUS),
    "arrays": Workload("CartPole-v1", 256, 64, 2, 4096, native=True),
    "frames": Workload(Frames, 8, 32, 4, 128, pixels=True),
    "breakout": Workload(breakout, 8, 32, 4, 128, pixels=True),
}
# Cloning: 32 sequences of 64 steps, each of 4 observations and one of 2 actions.
CLONING = (32, 64, 4, 2)
# Timed in each turn: rollouts of PPO, and updates of cloning.
TURN_ROLLOUTS, TURN_UPDATES = 3, 40


def throughput(work: Workload, start: float, marks: list[float]) -> dict:
    """Env steps a second after the first rollout, from the time at which each rollout's updates ended."""
    rate = work.envs * work.rollout * (len(marks) - 1) / (marks[-1] - marks[0])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {"steps_per_second": rate, "first_rollout_seconds": marks[0] - start, "peak_mb": peak}


def cloning_rate(run_updates) -> dict:
    """Sequence steps a second of `run_updates()`, which makes a turn's updates."""
    start = time.perf_counter()
    run_updates()
    return {"steps_per_second": TURN_UPDATES * CLONING[0] * CLONING[1] / (time.perf_counter() - start)}


@functools.cache
def cloning_data() -> tuple[np.ndarray, np.ndarray]:
    size, steps, features, _ = CLONING
    observations = np.random.default_rng(0).normal(size=(TURN_UPDATES * size, steps, features))
    return observations.astype("float32"), (observations[..., 0] > 0).astype("int64")


def hidden_velocity_cartpole() -> gym.Env:
    env = gym.make("CartPole-v1")
    space = gym.spaces.Box(env.observation_space.low[::2], env.observation_space.high[::2])
    return gym.wrappers.TransformObservation(env, lambda observation: observation[::2], space)


class Goal(NamedTuple):
    """A mean return over some greedy episodes, which are played every so many env steps, up to a budget."""

    env: str | Callable[[], gym.Env]
    mean_return: float
    episodes: int
    every: int
    budget: int


GOALS = {
    "cartpole": Goal(hidden_velocity_cartpole, 475, 20, 10_000, 200_000),
    "hopper": Goal("Hopper-v5", 2000, 5, 15_000, 300_000),
}
MOST_SECONDS = 300  # for a peer to reach a goal
