"""The tasks that guard the defaults: control, and POPGym's memory puzzles. This file imports no framework."""

import dataclasses
import functools
from collections.abc import Callable, Mapping

import gymnasium as gym
import numpy as np


@dataclasses.dataclass(frozen=True)
class Task:
    """An env and a budget. Options hold only what a hint would tell a user to pass.

    Attributes:
        good: The return from which a run counts as good, and should get no hint.
        published: The best published return after as many steps, with the letter of its source.
    """

    env: str | Callable[[], gym.Env]
    env_steps: int
    good: float
    published: str = ""
    policy_options: Mapping[str, object] = dataclasses.field(default_factory=dict)
    learner_options: Mapping[str, object] = dataclasses.field(default_factory=dict)
    seeds: int = 3


def positions_only(env_id: str, entries: int) -> gym.Env:
    """A MuJoCo env without its velocities, which follow the positions in the observation."""
    space = gym.spaces.Box(-np.inf, np.inf, (entries,), np.float64)
    return gym.wrappers.TransformObservation(gym.make(env_id), lambda seen: seen[:entries], space)


def reactor() -> gym.Env:
    import plants  # here, since it imports tfrnnpolicy

    return plants.Reactor()


INVENTORY = "gym_invmgmt:GymInvMgmt/MultiEchelon-v0"
CONTROL = {
    "Hopper": Task("Hopper-v5", 300_000, 1500, "884 (T)"),
    "HalfCheetah": Task("HalfCheetah-v5", 300_000, 3000, "4,189 (Z)"),
    "HalfCheetah, positions": Task(functools.partial(positions_only, "HalfCheetah-v5", 8), 300_000, 3000),
    "Hopper, positions": Task(functools.partial(positions_only, "Hopper-v5", 5), 300_000, 1200),
    "Swimmer": Task("Swimmer-v5", 300_000, 200, "43 (Z)"),
    "LunarLander": Task("LunarLander-v3", 300_000, 200, "-47 (Z)"),
    "MountainCar": Task("MountainCar-v0", 150_000, -130, "-122 (Z)"),
    "MountainCar, `noise_horizon=30`": Task(
        "MountainCar-v0", 150_000, -130, "-122 (Z)", learner_options={"noise_horizon": 30}
    ),
    "CartPole": Task("CartPole-v1", 100_000, 475, "500 (Z)", seeds=10),
    "Pendulum": Task("Pendulum-v1", 100_000, -250, "-166 (Z)"),
    "Acrobot": Task("Acrobot-v1", 100_000, -100, "-86 (Z)"),
    "Reactor": Task(reactor, 300_000, 80),
    "Inventory": Task(INVENTORY, 100_000, 500),
    "Inventory, `action_range=(0, 100)`": Task(
        INVENTORY, 100_000, 500, policy_options={"action_range": (0, 100)}
    ),
    # No default was tuned on these, so they show what a new task may expect.
    "Walker2d": Task("Walker2d-v5", 300_000, 1500),
    "Ant": Task("Ant-v5", 300_000, 1500),
    "BipedalWalker": Task("BipedalWalker-v3", 300_000, 200),
    "InvertedDoublePendulum": Task("InvertedDoublePendulum-v5", 100_000, 9100),
    "Reacher": Task("Reacher-v5", 100_000, -6),
    "MountainCarContinuous": Task("MountainCarContinuous-v0", 100_000, 90),
    "MountainCarContinuous, `noise_horizon=30`": Task(
        "MountainCarContinuous-v0", 100_000, 90, learner_options={"noise_horizon": 30}
    ),
}

# POPGym's Easy tasks, with the published GRU's score after 15M steps.
PUBLISHED_GRU = {
    "RepeatPrevious": 1.0,
    "RepeatFirst": 1.0,
    "PositionOnlyCartPole": 1.0,
    "NoisyPositionOnlyCartPole": 0.995,
    "PositionOnlyPendulum": 0.913,
    "NoisyPositionOnlyPendulum": 0.894,
    "CountRecall": 0.177,
    "Autoencode": -0.283,
    "HigherLower": 0.529,
    "Concentration": -0.039,
    "MineSweeper": 0.693,
    "MultiarmedBandit": 0.619,
}
MEMORY = {
    name: Task(
        f"popgym:popgym-{name}Easy-v0", 1_499_136, score - 0.1, policy_options={"previous_action": True}
    )
    for name, score in PUBLISHED_GRU.items()
}

SAC = {
    "HalfCheetah": Task("HalfCheetah-v5", 100_000, 3000, "4,961 (Z); 7,872 (M)"),
    "Hopper": Task("Hopper-v5", 100_000, 1500, "897 (Z); 2,249 (M)"),
    "Pendulum": Task("Pendulum-v1", 20_000, -250),
}
R2D2 = {"LunarLander": Task("LunarLander-v3", 300_000, 200)}
PEER_SEEDS = 1  # A run of sb3-contrib takes ten minutes.
PEER = {
    name: dataclasses.replace(CONTROL[name], seeds=PEER_SEEDS) for name in ("CartPole", "Pendulum", "Acrobot")
}

# group: (learner, core, tasks)
GROUPS = {
    "control-lstm": ("ppo", "lstm", CONTROL),
    "memory-lstm": ("ppo", "lstm", MEMORY),
    "control-transformer": ("ppo", "transformer", CONTROL),
    "memory-transformer": ("ppo", "transformer", MEMORY),
    "sac": ("sac", "lstm", SAC),
    "r2d2": ("r2d2", "lstm", R2D2),
    "sb3": ("sb3", "lstm", PEER),
}
# Episodes for each evaluation, and their first seed, far from any that training or tuning has used.
EPISODES, EVALUATION_SEED = 32, 10_000
