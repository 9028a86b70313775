"""The raw layer: envs that are stepped together and reset themselves. Nothing here is converted or checked.

Plain envs, PettingZoo games, worker processes and matches against an opponent are all `RawEnvs`.
"""

from __future__ import annotations

import abc
import contextlib
import enum
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium as gym

from tfrnnpolicy.spaces.spec import MASK_KEY, holds_mask


class Description(NamedTuple):
    """What is known of some envs before they are reset. `EnvBatch` describes most fields.

    Attributes:
        env_class: The name of the envs' class, under any wrappers.
        agent_spaces: In games, each row's observation space and action space. The first row's are also the
            `observation_space` and the `action_space`.
    """

    rows: int
    observation_space: gym.Space[Any]
    action_space: gym.Space[Any]
    env_id: str | None
    time_limit: int | None
    agents: tuple[str, ...] = ()
    rows_per_env: int = 1
    critic_keys: tuple[str, ...] = ()
    reward_threshold: float | None = None
    env_class: str | None = None
    agent_spaces: tuple[tuple[gym.Space[Any], gym.Space[Any]], ...] = ()

    @staticmethod
    def joined(parts: Sequence[Description]) -> Description:
        """The description of all the parts' rows, one after another."""
        return parts[0]._replace(
            rows=sum(part.rows for part in parts),
            agents=tuple(agent for part in parts for agent in part.agents),
            agent_spaces=tuple(pair for part in parts for pair in part.agent_spaces),
        )

    def check_agents_are_alike(self) -> None:
        """Refuses agents that one policy cannot all play."""
        for agent, pair in zip(self.agents, self.agent_spaces):
            for kind, first, other in zip(("observation", "action"), self.agent_spaces[0], pair):
                if other != first:
                    raise ValueError(
                        f"The agents {self.agents[0]!r} and {agent!r} have different {kind} spaces, {first} "
                        f"and {other}: expected one space, since agents share the policy. Pad them to the "
                        "same space in a wrapper, or train one kind with `Versus(env, opponent, seats)`."
                    )


class Extras(NamedTuple):
    """What steps must report beside observations and rewards."""

    masks: bool = True
    mask_key: str = MASK_KEY
    info_keys: Sequence[str] = ()
    costs: bool = False


class Ended(NamedTuple):
    """What the env in `row` showed last, before it was reset."""

    row: int
    terminated: bool
    truncated: bool
    observation: Any
    mask: Any
    info: Mapping[str, Any]


class Turn(enum.IntEnum):
    """What an agent does next. It `BEGINS` with the first move of its episode."""

    WAITS = 0
    MOVES = 1
    BEGINS = 2


class RawStep(NamedTuple):
    """What envs show after a reset or a step. Each list but `ended` has an entry for each row, or is empty.

    Attributes:
        observations: Where an episode has just ended, the next one's first.
        rewards: Zeros after a reset.
        masks: None for a row that gave none. Empty if no masks were asked for.
        ended: The episodes that this step ended.
        turns: Only games fill it, like `game_over`.
        game_over: True in all the rows of a game that has ended, and been reset.
        mask_source: After a reset, where the envs put their masks, as `mask_source_of` names it.
        costs: If they were asked for, each row's `info["cost"]`, or None.
    """

    observations: list[Any]
    rewards: list[Any]
    masks: list[Any]
    ended: list[Ended]
    turns: list[Turn]
    game_over: list[bool]
    mask_source: str | None = None
    costs: Sequence[Any] = ()


class RawEnvs(abc.ABC):
    """Rows of envs or agents. `EnvBatch` describes the methods, which here take and give plain values."""

    description: Description

    @abc.abstractmethod
    def reset(self, seed: int | None, extras: Extras) -> RawStep: ...

    @abc.abstractmethod
    def send(self, actions: Sequence[Any]) -> None: ...

    @abc.abstractmethod
    def receive(self) -> RawStep: ...

    @abc.abstractmethod
    def call(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]: ...

    @abc.abstractmethod
    def set_attr(self, name: str, value: Any) -> None: ...

    @abc.abstractmethod
    def close(self) -> None: ...

    def simulators(self) -> list[object]:
        """The envs without their wrappers, as far as other code in this process could reach them."""
        return []

    def refresh(self) -> None:  # noqa: B027
        """Lets an opponent read its policy's present weights."""

    def get_state(self) -> dict[str, Any]:
        return {}

    def set_state(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Restores what `get_state` gave."""


def mask_source_of(space: gym.Space[Any], key: str, *, in_info: bool, has_method: bool) -> str | None:
    """Where envs put their action masks: "observation", "info", "method" or None, in that order of choice."""
    if holds_mask(space, key):
        return "observation"
    return "info" if in_info else "method" if has_method else None


def find_mask(source: str | None, key: str, observation: Any, info: Mapping[str, Any]) -> Any:
    """The mask that came with an observation, in the observation or its info; or None."""
    if source == "observation":
        return observation.get(key) if isinstance(observation, Mapping) else None
    return info.get(MASK_KEY)


def reset_env(env: Any, **arguments: Any) -> tuple[Any, Any]:
    """Resets an env that keeps Gymnasium's API, and returns its observation and its info."""
    try:
        result = env.reset(**arguments)
    except TypeError as error:
        if not re.search(r"reset\(\) got an unexpected keyword argument '(seed|options)'", str(error)):
            raise
        raise TypeError(
            f"{error}. Gymnasium's API is `def reset(self, *, seed=None, options=None)`. Begin that method "
            "with `super().reset(seed=seed)`, and end it with `return observation, {}`."
        ) from error
    if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], Mapping | list)):
        raise TypeError(
            f"The env's `reset` returned {result!r:.80}: Gymnasium's API is `observation, info = "
            "env.reset(seed=seed)`. Return `observation, {}`, or wrap an old Gym env with Shimmy."
        )
    return result[0], result[1]


def check_step_result(result: Any) -> None:
    count = len(result) if isinstance(result, tuple | list) else None
    if count == 5:
        return
    remedy = "Split `done` into the two flags, or wrap an old Gym env with Shimmy."
    if count == 6:
        remedy = (
            "If the third value is a cost, move it in a `gymnasium.Wrapper`, whose `step` ends with "
            "`return observation, reward, terminated, truncated, {**info, 'cost': cost}`."
        )
    raise TypeError(
        f"The env's `step` returned {result!r:.80}: Gymnasium's API is `observation, reward, terminated, "
        f"truncated, info = env.step(action)`. {remedy}"
    )


def close_all(envs: Sequence[Any]) -> None:
    """Closes every env, even if one of them raises."""
    with contextlib.ExitStack() as cleanup:
        for env in reversed(envs):
            cleanup.callback(env.close)
