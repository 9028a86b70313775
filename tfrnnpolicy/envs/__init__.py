"""Batches of envs, and small tasks that need memory, which are registered under `tfrnnpolicy/` on import."""

import gymnasium as gym

from tfrnnpolicy.envs.dead_ends import UnmaskDeadEnds
from tfrnnpolicy.envs.env_batch import EnvBatch, Timestep
from tfrnnpolicy.envs.opening import open_envs
from tfrnnpolicy.envs.pettingzoo.state import WithState
from tfrnnpolicy.envs.tasks.dispatch import Dispatch
from tfrnnpolicy.envs.tasks.hidden import HideObservations
from tfrnnpolicy.envs.tasks.recall import RecallCue
from tfrnnpolicy.envs.tasks.room import HeatedRoom
from tfrnnpolicy.envs.tasks.tmaze import TMaze

__all__ = [
    "Dispatch",
    "EnvBatch",
    "HeatedRoom",
    "HideObservations",
    "RecallCue",
    "TMaze",
    "Timestep",
    "UnmaskDeadEnds",
    "WithState",
    "open_envs",
]


def _register() -> None:
    for task in (Dispatch, HeatedRoom, RecallCue, TMaze):
        gym.register(f"tfrnnpolicy/{task.__name__}-v0", f"{__name__}:{task.__name__}")
    gym.register("tfrnnpolicy/TMaze100-v0", f"{__name__}:TMaze", kwargs={"length": 100})
    for name, velocities in (("CartPole", (1, 3)), ("Pendulum", (2,))):
        original = gym.spec(f"{name}-v1")
        gym.register(
            f"tfrnnpolicy/{name}NoVelocity-v0",
            original.entry_point,
            reward_threshold=original.reward_threshold,
            max_episode_steps=original.max_episode_steps,
            additional_wrappers=(HideObservations.wrapper_spec(indices=velocities),),
        )


_register()
