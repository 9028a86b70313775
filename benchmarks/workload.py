"""The reference workload, in terms that every trainer here can import."""

import functools
import time

import gymnasium as gym
import numpy as np
import popgym  # noqa: F401  (registers the envs)

DISCRETE, CONTINUOUS = "popgym-PositionOnlyCartPoleEasy-v0", "popgym-PositionOnlyPendulumEasy-v0"
ENVS, ROLLOUT, EPOCHS, MINIBATCH = 16, 128, 4, 512
# name: (env, LSTM units)
VARIANTS = {"lstm": (DISCRETE, 64), "lstm_256": (DISCRETE, 256), "continuous": (CONTINUOUS, 64)}
# Cloning: 32 sequences of 64 steps, each of 4 observations and one of 2 actions.
CLONING = (32, 64, 4, 2)
# Timed in each turn: rollouts of PPO, and updates of cloning.
TURN_ROLLOUTS, TURN_UPDATES = 2, 40
GOAL, EVERY, EPISODES = 475, 10_000, 20


def throughput(start: float, marks: list[float]) -> dict:
    """Env steps a second after the first rollout, from the time at which each rollout's updates ended."""
    rate = ENVS * ROLLOUT * (len(marks) - 1) / (marks[-1] - marks[0])
    return {"steps_per_second": rate, "first_rollout_seconds": marks[0] - start}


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
