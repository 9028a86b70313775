"""Plain envs, stepped one after another, which costs far less than a `SyncVectorEnv` does."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from tfrnnpolicy.envs.batch import Timestep
from tfrnnpolicy.envs.gymnasium_batch import GymnasiumBatch, check_step_result, reset_result
from tfrnnpolicy.spaces import dense
from tfrnnpolicy.spaces.spec import MASK_KEY


class SerialBatch(GymnasiumBatch):
    """A batch over a list of envs.

    Args:
        envs: Of equal spaces.
        owned: Whether `close` closes them.
    """

    can_idle = False

    def __init__(self, envs: list[gym.Env[Any, Any]], *, owned: bool):
        super().__init__(len(envs), envs[0].observation_space, envs[0].action_space)
        self.envs = envs
        self.owned = owned
        self.env_id = getattr(envs[0].spec, "id", None)
        self.time_limit = getattr(envs[0].spec, "max_episode_steps", None)

    def receive(self) -> Timestep:
        actions = dense.to_samples(self._action, self._actions)
        if self._share_a_buffer:
            results = [copy.deepcopy(env.step(action)) for env, action in zip(self.envs, actions)]
        else:
            results = [env.step(action) for env, action in zip(self.envs, actions)]
        if self._steps == 1:
            for result in results:
                check_step_result(result)
        observations, rewards, terminated, truncated, infos = map(list, zip(*results))
        found = list(map(self._mask, range(self.num_envs), observations, infos)) if self._wants_masks else []
        paid = self._dense_rewards(rewards)
        step = Timestep(None, self._nowhere, self._everywhere, paid, self._nowhere, self._nowhere)
        if any(terminated) or any(truncated):
            step.terminated = np.array(list(map(bool, terminated)))
            step.truncated = np.array(list(map(bool, truncated)))
            step.is_first = step.terminated | step.truncated
            self._restart_ended(step, observations, found, infos)
        step.observations = self._dense_observations(observations)
        step.action_mask = self._dense_masks(found, self._everywhere)
        return step

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        found = [env.get_wrapper_attr(name) for env in self.envs]
        return [one(*args, **kwargs) if callable(one) else one for one in found]

    def set_attr(self, name: str, value: Any) -> None:
        for env in self.envs:
            env.get_wrapper_attr(name)  # raises for a mistyped name, which would be set and never read
            env.set_wrapper_attr(name, value)

    def close(self) -> None:
        super().close()
        # A function may hand out one simulator again and again, and another batch may still be using it.
        for env in self.envs if self.owned and not self._borrowed else []:
            env.close()

    def _restart_ended(
        self, step: Timestep, observations: list[Any], found: list[Any], infos: list[Any]
    ) -> None:
        """Keeps what the ended episodes showed last, and puts the next ones' starts in its place."""
        ended = np.flatnonzero(step.is_first).tolist()
        # Converted before the reset, since some envs reuse one buffer for every observation.
        step.final_observations = self._dense_finals([observations[i] for i in ended], ended, step.terminated)
        step.final_info = self._dense_info([infos[i] for i in ended])
        if self._wants_masks:
            step.final_action_mask = self._dense_masks([found[i] for i in ended], None, ended)
        for index in ended:
            start = self.envs[index].reset()
            observations[index], info = copy.deepcopy(start) if self._share_a_buffer else start
            if self._wants_masks:
                found[index] = self._mask(index, observations[index], info)

    def _start(self, seed: int | None) -> tuple[list[Any], list[Any]]:
        given, observations, infos = [], [], []
        for index, env in enumerate(self.envs):
            observation, info = reset_result(env.reset(seed=None if seed is None else seed + index))
            given.append(observation)
            observations.append(copy.deepcopy(observation))
            infos.append({MASK_KEY: copy.deepcopy(info[MASK_KEY])} if MASK_KEY in info else {})
        self._share_a_buffer = len(given) > 1 and given[0] is given[1] and not np.isscalar(given[0])
        self._find_masks(any(infos), lambda: [env.has_wrapper_attr("action_masks") for env in self.envs])
        if self.mask_source == "method":
            self._mask_methods = [env.get_wrapper_attr("action_masks") for env in self.envs]
        found = map(self._mask, range(self.num_envs), observations, infos)
        return observations, list(found) if self._wants_masks else []

    def _simulators(self) -> list[object]:
        return [env.unwrapped for env in self.envs]

    def _mask(self, index: int, observation: Any, info: Mapping[str, Any]) -> Any:
        if self.mask_source == "method":
            return self._mask_methods[index]()
        if self.mask_source == "observation":
            return observation.get(self._mask_key) if isinstance(observation, Mapping) else None
        return info.get(MASK_KEY)
