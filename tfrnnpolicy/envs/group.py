"""Plain envs that are stepped one after another, in this process or in a worker.

Nothing is converted here.
"""

from __future__ import annotations

import copy
import enum
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import gymnasium as gym
import numpy as np

from tfrnnpolicy.envs.gymnasium_batch import check_step_result, reset_result
from tfrnnpolicy.spaces.spec import MASK_KEY


class Description(NamedTuple):
    """What is known of some envs before they are reset. `EnvBatch` describes each field."""

    rows: int
    observation_space: gym.Space[Any]
    action_space: gym.Space[Any]
    env_id: str | None
    time_limit: int | None
    agents: tuple[str, ...] = ()
    rows_per_env: int = 1
    critic_keys: tuple[str, ...] = ()
    reward_threshold: float | None = None


class Wanted(NamedTuple):
    """What steps report beside observations and rewards. `mask_source` is None for no masks."""

    mask_source: str | None = None
    mask_key: str = MASK_KEY
    info_keys: Sequence[str] = ()


class Started(NamedTuple):
    """An env's first observation, the mask in its info if any, and whether it has `action_masks()`."""

    observation: Any
    info_mask: Any
    has_mask_method: bool
    acts: bool = True  # an agent may have to wait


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


class Stepped(NamedTuple):
    """An entry for each row in all but `ended`. `masks` is empty unless wanted, and only games fill the rest.

    `game_over` is true in all the rows of a game that has ended, and been reset.
    """

    observations: list[Any]
    rewards: list[Any]
    masks: list[Any]
    ended: list[Ended]
    turns: list[Turn]
    game_over: list[bool]


class Simulators(Protocol):
    """An `EnvGroup` or an `AgentGroup`, or several in worker processes."""

    def describe(self) -> Description: ...
    def identities(self) -> list[object]: ...
    def start(self, seed: int | None) -> list[Started]: ...
    def want(self, wanted: Wanted) -> None: ...
    def send(self, actions: Sequence[Any]) -> None: ...
    def receive(self) -> Stepped: ...
    def call(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]: ...
    def set_attr(self, name: str, value: Any) -> None: ...
    def close(self) -> None: ...


class EnvGroup:
    """Envs of equal spaces, each of which is reset within the step that ends its episode."""

    def __init__(self, envs: list[gym.Env[Any, Any]]):
        self.envs = envs
        self._wanted = Wanted()

    def describe(self) -> Description:
        first = self.envs[0]
        env_id = getattr(first.spec, "id", None)
        time_limit = getattr(first.spec, "max_episode_steps", None)
        threshold = getattr(first.spec, "reward_threshold", None)
        spaces = first.observation_space, first.action_space
        return Description(len(self.envs), *spaces, env_id, time_limit, reward_threshold=threshold)

    def identities(self) -> list[object]:
        """The envs without their wrappers."""
        return [env.unwrapped for env in self.envs]

    def start(self, seed: int | None) -> list[Started]:
        given, started = [], []
        for row, env in enumerate(self.envs):
            observation, info = reset_result(env.reset(seed=None if seed is None else seed + row))
            given.append(observation)
            shown = copy.deepcopy((observation, info.get(MASK_KEY)))
            started.append(Started(*shown, env.has_wrapper_attr("action_masks")))
        self._share_a_buffer = len(given) > 1 and given[0] is given[1] and not np.isscalar(given[0])
        self._has_stepped = False
        return started

    def want(self, wanted: Wanted) -> None:
        self._wanted = wanted
        if wanted.mask_source == "method":
            self._mask_methods = [env.get_wrapper_attr("action_masks") for env in self.envs]

    def send(self, actions: Sequence[Any]) -> None:
        self._actions = actions

    def receive(self) -> Stepped:
        if self._share_a_buffer:
            results = [copy.deepcopy(env.step(action)) for env, action in zip(self.envs, self._actions)]
        else:
            results = [env.step(action) for env, action in zip(self.envs, self._actions)]
        if not self._has_stepped:
            self._has_stepped = True
            for result in results:
                check_step_result(result)
        observations, rewards, terminated, truncated, infos = map(list, zip(*results))
        rows = range(len(results))
        masks = list(map(self._mask, rows, observations, infos)) if self._wanted.mask_source else []
        step = Stepped(observations, rewards, masks, [], [], [])
        if any(terminated) or any(truncated):
            for row in rows:
                if terminated[row] or truncated[row]:
                    self._restart(step, row, bool(terminated[row]), bool(truncated[row]), infos[row])
        return step

    def call(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        found = [env.get_wrapper_attr(name) for env in self.envs]
        return [one(*args, **kwargs) if callable(one) else one for one in found]

    def set_attr(self, name: str, value: Any) -> None:
        for env in self.envs:
            env.get_wrapper_attr(name)  # raises for a mistyped name, which would be set and never read
            env.set_wrapper_attr(name, value)

    def close(self) -> None:
        for env in self.envs:
            env.close()

    def _restart(self, step: Stepped, row: int, terminated: bool, truncated: bool, info: Any) -> None:
        """Keeps what an ended episode showed last, and puts the next one's start in its place."""
        mask = step.masks[row] if step.masks else None
        # Copied before the reset, since some envs reuse one buffer for every observation.
        observation, mask = copy.deepcopy(step.observations[row]), copy.deepcopy(mask)
        kept = {key: copy.deepcopy(info.get(key)) for key in self._wanted.info_keys}
        step.ended.append(Ended(row, terminated, truncated, observation, mask, kept))
        start = self.envs[row].reset()
        step.observations[row], info = copy.deepcopy(start) if self._share_a_buffer else start
        if step.masks:
            step.masks[row] = self._mask(row, step.observations[row], info)

    def _mask(self, row: int, observation: Any, info: Mapping[str, Any]) -> Any:
        if self._wanted.mask_source == "method":
            return self._mask_methods[row]()
        if self._wanted.mask_source == "observation":
            return mask_in(observation, self._wanted.mask_key)
        return info.get(MASK_KEY)


def mask_in(observation: Any, key: str) -> Any:
    return observation.get(key) if isinstance(observation, Mapping) else None
