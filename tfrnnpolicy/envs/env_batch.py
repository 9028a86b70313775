"""N envs that are stepped together, over dense arrays."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy.spaces.interface import Interface
from tfrnnpolicy.spaces.spec import MaskShapes

COST_KEY = "cost"
# Among the `info_keys`, it asks for each step's cost, and stands for an episode's sum of them.
COST_SUM = "sum of cost"


@dataclasses.dataclass(slots=True)
class Timestep:
    """What N envs show after a reset or a step. Its arrays must never change afterwards.

    Attributes:
        observations: `[N, ...]` in the space's structure, with `Padded` for lists. Where an episode has just
            ended, the next one's first, or anything if `mask` is false.
        is_first: `[N]`, true where the observation starts an episode.
        mask: `[N]`, false for an env that will ignore its next action, as when that step only resets it.
        rewards: `[N]`, for the actions that were sent; zeros after a reset. A row that waits may be paid too.
        terminated: `[N]`, true where the step reached a terminal state.
        truncated: `[N]`, true where the episode was cut short.
        action_mask: Booleans `[N, choices]`, or None if there are no masks.
        final_observations: `[K, ...]`, the last observations of the K episodes that ended, in the order of
            their envs; None if none did.
        final_action_mask: `[K, choices]`, their masks, or None if unknown.
        final_info: `[K]` numbers from the ended episodes' last `info`, by key; NaN where one lacks the key.
        costs: `[N]`, the step's `info["cost"]`, for `cost_limit`; None if no env gave one.
    """

    observations: Tree
    is_first: np.ndarray
    mask: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    action_mask: np.ndarray | None = None
    final_observations: Tree = None
    final_action_mask: np.ndarray | None = None
    final_info: Mapping[str, np.ndarray] | None = None
    costs: np.ndarray | None = None


class EnvBatch(abc.ABC):
    """N envs that reset themselves. Whatever takes an env takes one of these too.

    A subclass sets the first three attributes, and defines `reset`, `send` and `receive`.

    Attributes:
        num_envs: N. For games it counts rows, of which each agent of each game has one.
        observation_space: Of one env.
        action_space: Of one env.
        can_idle: Whether a `Timestep.mask` is ever false.
        can_wait: Whether it is ever false in the middle of an episode, as while another agent has its turn.
        env_id: The Gymnasium id, if known.
        env_class: The name of the envs' class, if known. Without an id, it tells checkpoints apart.
        time_limit: The most steps in an episode, if known.
        reward_threshold: The return at which the task counts as solved, if the env declares one.
        mask_source: Where the envs put their action masks, once they have been reset; or None.
        mask_shapes: The masks that are tables, as `Policy` takes them, once `gives_masks` has been called.
        critic_keys: Keys of the observation that `Policy.from_env` shows to critics alone.
        agents: If the rows are the agents of games, the name of each row's.
        rows_per_env: How many neighbouring rows belong to one game.
        disturbed: Whether something else has reset these envs since `reset`, so that their episodes are lost.
    """

    num_envs: int
    observation_space: gym.Space[Any]
    action_space: gym.Space[Any]
    can_idle: bool = True
    can_wait: bool = False
    env_id: str | None = None
    env_class: str | None = None
    time_limit: int | None = None
    reward_threshold: float | None = None
    mask_source: str | None = None
    mask_shapes: MaskShapes | None = None
    critic_keys: Sequence[str] = ()
    agents: Sequence[str] = ()
    rows_per_env: int = 1
    disturbed: bool = False

    @abc.abstractmethod
    def reset(self, seed: int | None) -> Timestep:
        """Starts a new episode in every env; env `i` is seeded with `seed + i`."""

    @abc.abstractmethod
    def send(self, actions: Tree) -> None:
        """Starts a step with actions `[N, ...]`: int32 where discrete, else float32."""

    @abc.abstractmethod
    def receive(self) -> Timestep:
        """Finishes that step."""

    def prepare(self, interface: Interface, info_keys: Sequence[str]) -> None:  # noqa: B027
        """Hears, before `reset`, what a policy takes, so as to convert nothing else. Optional."""

    def refresh(self) -> None:  # noqa: B027
        """Is called before each run of steps, at a time when no update is changing weights. Optional."""

    def get_state(self) -> dict[str, Any]:
        """What a checkpoint should hold of it: JSON, in which a NumPy array may stand for any value."""
        return {}

    def set_state(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Takes that back, before `reset`."""

    def gives_masks(self) -> bool:
        """Whether the envs give action masks. It resets them."""
        return self.reset(None).action_mask is not None

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """Calls a method of every env, or reads an attribute, and returns the results."""
        raise NotImplementedError(f"{type(self).__name__} does not define `call`.")

    def set_attr(self, name: str, value: Any) -> None:
        """Sets an attribute of every env, as a curriculum may."""
        raise NotImplementedError(f"{type(self).__name__} does not define `set_attr`.")

    def close(self) -> None:  # noqa: B027
        """Frees what the batch itself made."""


def name_of_row(batch: EnvBatch, row: int) -> str:
    """A row, as errors name it."""
    return f"game {row // batch.rows_per_env}, agent {batch.agents[row]!r}" if batch.agents else f"env {row}"
