"""Gymnasium envs that are stepped one after another, in this process or in a worker."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from tfrnnpolicy.envs.env_batch import COST_KEY
from tfrnnpolicy.envs.raw import (
    Description,
    Ended,
    Extras,
    RawEnvs,
    RawStep,
    check_step_result,
    close_all,
    find_mask,
    mask_source_of,
    reset_env,
)
from tfrnnpolicy.spaces.spec import MASK_KEY


class PlainEnvs(RawEnvs):
    """Envs of equal spaces, each of which is reset within the step that ends its episode."""

    def __init__(self, envs: list[gym.Env[Any, Any]]):
        self.envs = envs
        first = envs[0]
        self.description = Description(
            len(envs),
            first.observation_space,
            first.action_space,
            env_id=getattr(first.spec, "id", None),
            time_limit=getattr(first.spec, "max_episode_steps", None),
            reward_threshold=getattr(first.spec, "reward_threshold", None),
            env_class=type(first.unwrapped).__name__,
        )

    def simulators(self) -> list[object]:
        return [env.unwrapped for env in self.envs]

    def reset(self, seed: int | None, extras: Extras) -> RawStep:
        given, observations, infos = [], [], []
        for row, env in enumerate(self.envs):
            observation, info = reset_env(env, seed=None if seed is None else seed + row)
            given.append(observation)
            observations.append(copy.deepcopy(observation))
            infos.append({MASK_KEY: copy.deepcopy(info.get(MASK_KEY))})
        self._share_a_buffer = len(given) > 1 and given[0] is given[1] and not np.isscalar(given[0])
        self._has_stepped = False
        self._extras = extras
        self._mask_methods = [
            env.get_wrapper_attr("action_masks") if env.has_wrapper_attr("action_masks") else None
            for env in self.envs
        ]
        self._mask_source = mask_source_of(
            self.description.observation_space,
            extras.mask_key,
            in_info=any(info[MASK_KEY] is not None for info in infos),
            has_method=any(map(callable, self._mask_methods)),
        )
        masks = self._masks(observations, infos)
        return RawStep(observations, [0.0] * len(self.envs), masks, [], [], [], self._mask_source)

    def send(self, actions: Sequence[Any]) -> None:
        self._actions = actions

    def receive(self) -> RawStep:
        if self._share_a_buffer:
            results = [copy.deepcopy(env.step(action)) for env, action in zip(self.envs, self._actions)]
        else:
            results = [env.step(action) for env, action in zip(self.envs, self._actions)]
        if not self._has_stepped:
            self._has_stepped = True
            for result in results:
                check_step_result(result)
        observations, rewards, terminated, truncated, infos = map(list, zip(*results))
        step = RawStep(observations, rewards, self._masks(observations, infos), [], [], [])
        if self._extras.costs:
            step = step._replace(costs=[info.get(COST_KEY) for info in infos])
        if any(terminated) or any(truncated):
            for row in range(len(results)):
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
        close_all(self.envs)

    def _restart(self, step: RawStep, row: int, terminated: bool, truncated: bool, info: Any) -> None:
        """Keeps what an ended episode showed last, and puts the next one's start in its place."""
        mask = step.masks[row] if step.masks else None
        # Copied before the reset, since some envs reuse one buffer for every observation.
        observation, mask = copy.deepcopy(step.observations[row]), copy.deepcopy(mask)
        kept = {key: copy.deepcopy(info.get(key)) for key in self._extras.info_keys}
        step.ended.append(Ended(row, terminated, truncated, observation, mask, kept))
        start = self.envs[row].reset()
        step.observations[row], info = copy.deepcopy(start) if self._share_a_buffer else start
        if step.masks:
            step.masks[row] = self._mask(row, step.observations[row], info)

    def _masks(self, observations: list[Any], infos: list[Any]) -> list[Any]:
        if self._mask_source is None or not self._extras.masks:
            return []
        return list(map(self._mask, range(len(self.envs)), observations, infos))

    def _mask(self, row: int, observation: Any, info: Mapping[str, Any]) -> Any:
        if self._mask_source == "method":
            method = self._mask_methods[row]
            return method() if callable(method) else None
        return find_mask(self._mask_source, self._extras.mask_key, observation, info)
