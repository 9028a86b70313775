"""Plain envs as a batch, which costs far less than a `SyncVectorEnv` does."""

from __future__ import annotations

from typing import Any

import numpy as np

from tfrnnpolicy._internal import trees
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy.envs.batch import Timestep
from tfrnnpolicy.envs.group import Ended, Simulators, Turn, Wanted, mask_in
from tfrnnpolicy.envs.gymnasium_batch import GymnasiumBatch
from tfrnnpolicy.spaces import dense


class PlainBatch(GymnasiumBatch):
    """Converts what envs give in the same way, whichever process they are in.

    Args:
        simulators: The envs.
        owned: Whether `close` closes them.
    """

    can_idle = False

    def __init__(self, simulators: Simulators, *, owned: bool):
        found = simulators.describe()
        super().__init__(found.rows, found.observation_space, found.action_space)
        self.env_id = found.env_id
        self.time_limit = found.time_limit
        self.reward_threshold = found.reward_threshold
        self.agents = found.agents
        self.rows_per_env = found.rows_per_env
        self.critic_keys = found.critic_keys
        self.simulators = simulators
        self.owned = owned

    def send(self, actions: Tree) -> None:
        super().send(actions)
        self.simulators.send(dense.to_samples(self._action, actions))

    def receive(self) -> Timestep:
        observations, rewards, masks, ended, _, _ = self.simulators.receive()
        paid = self._dense_rewards(rewards)
        step = Timestep(None, self._nowhere, self._everywhere, paid, self._nowhere, self._nowhere)
        if ended:
            self._add_finals(step, ended)
        step.observations = self._dense_observations(observations)
        step.action_mask = self._dense_masks(masks, step.mask)
        return step

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        return self.simulators.call(name, args, kwargs)

    def set_attr(self, name: str, value: Any) -> None:
        self.simulators.set_attr(name, value)

    def close(self) -> None:
        super().close()
        # A function may hand out one simulator again and again, and another batch may still be using it.
        if self.owned and not self._borrowed:
            self.simulators.close()

    def _add_finals(self, step: Timestep, ended: list[Ended]) -> None:
        rows, terminated, truncated, observations, masks, infos = map(list, zip(*ended))
        step.terminated, step.truncated = np.zeros((2, self.num_envs), bool)
        step.terminated[rows] = terminated
        step.truncated[rows] = truncated
        step.is_first = step.terminated | step.truncated
        step.final_observations = self._dense_finals(observations, rows, step.terminated)
        step.final_action_mask = self._dense_masks(masks, None, rows)
        step.final_info = self._dense_info(infos)

    def _start(self, seed: int | None) -> tuple[list[Any], list[Any]]:
        observations, masks, have_method, self._acts_first = map(list, zip(*self.simulators.start(seed)))
        self._find_masks(any(mask is not None for mask in masks), lambda: have_method)
        source = self.mask_source if self._wants_masks else None
        self.simulators.want(Wanted(source, self._mask_key, self._info_keys))
        if source == "method":
            masks = self.call("action_masks")
        elif source == "observation":
            masks = [mask_in(observation, self._mask_key) for observation in observations]
        return observations, masks

    def _simulators(self) -> list[object]:
        return self.simulators.identities()


class GameBatch(PlainBatch):
    """Games, with a row for each agent. Only the rows that act are converted; the others repeat those."""

    can_idle = can_wait = True

    def reset(self, seed: int | None) -> Timestep:
        self._claim()
        self._steps = 0
        observations, masks = self._start(seed)
        acting = np.array(self._acts_first)
        step = Timestep(None, acting, acting, np.zeros(self.num_envs), self._nowhere, self._nowhere)
        return self._showing(step, observations, masks)

    def receive(self) -> Timestep:
        observations, rewards, masks, ended, turns, _ = self.simulators.receive()
        coming = np.array(turns, np.int8)
        paid = self._dense_rewards(rewards)
        step = Timestep(None, self._nowhere, coming != Turn.WAITS, paid, self._nowhere, self._nowhere)
        if ended:
            self._add_finals(step, ended)
        step.is_first = coming == Turn.BEGINS
        return self._showing(step, observations, masks)

    def _showing(self, step: Timestep, observations: list[Any], masks: list[Any]) -> Timestep:
        rows = np.flatnonzero(step.mask).tolist()
        spread = slice(None) if len(rows) == self.num_envs else trees.spreading(step.mask)
        if not rows:
            rows, observations, masks = [0], [dense.default_member(self._observation)], [None]
        step.observations = trees.take(
            self._dense_observations([observations[i] for i in rows], rows), spread
        )
        if self._wants_masks:
            step.action_mask = trees.take(
                self._dense_masks([masks[i] for i in rows], step.mask, rows), spread
            )
        return step
