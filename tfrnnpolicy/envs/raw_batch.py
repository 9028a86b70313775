"""Raw envs as an `EnvBatch`, which costs far less than a `SyncVectorEnv` does."""

from __future__ import annotations

from typing import Any

import numpy as np

from tfrnnpolicy._internal import trees
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy.envs.built_in import BuiltInBatch
from tfrnnpolicy.envs.env_batch import Timestep
from tfrnnpolicy.envs.raw import Ended, RawEnvs, RawStep, Turn
from tfrnnpolicy.spaces import dense


class RawBatch(BuiltInBatch):
    """Converts what raw envs give, in the same way whichever process they are in.

    Args:
        raw: The envs.
        owned: Whether `close` closes them.
    """

    def __init__(self, raw: RawEnvs, *, owned: bool):
        found = raw.description
        found.check_agents_are_alike()
        super().__init__(found.rows, found.observation_space, found.action_space)
        self.env_id = found.env_id
        self.env_class = found.env_class
        self.time_limit = found.time_limit
        self.reward_threshold = found.reward_threshold
        self.agents = found.agents
        self.rows_per_env = found.rows_per_env
        self.critic_keys = found.critic_keys
        self.can_idle = self.can_wait = bool(found.agents)
        self.raw = raw
        self.owned = owned

    def reset(self, seed: int | None) -> Timestep:
        self._claim_simulators()
        first = self.raw.reset(seed, self._extras)
        self.mask_source = first.mask_source
        return self._timestep(first, is_first=self._everywhere)

    def send(self, actions: Tree) -> None:
        self._steps += 1
        self.raw.send(dense.to_samples(self._convert.action, actions))

    def receive(self) -> Timestep:
        return self._timestep(self.raw.receive(), is_first=self._nowhere)

    def refresh(self) -> None:
        self.raw.refresh()

    def get_state(self) -> dict[str, Any]:
        return self.raw.get_state()

    def set_state(self, state: dict[str, Any]) -> None:
        self.raw.set_state(state)

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        return self.raw.call(name, args, kwargs)

    def set_attr(self, name: str, value: Any) -> None:
        self.raw.set_attr(name, value)

    def close(self) -> None:
        super().close()
        # A function may hand out one simulator again and again, and another batch may still be using it.
        if self.owned and not self._is_borrowed:
            self.raw.close()

    def _timestep(self, raw: RawStep, is_first: np.ndarray) -> Timestep:
        rewards = self._convert.rewards(raw.rewards, self.num_envs)
        step = Timestep(None, is_first, self._everywhere, rewards, self._nowhere, self._nowhere)
        if raw.costs:
            step.costs = self._convert.costs(raw.costs)
        if raw.ended:
            self._add_finals(step, raw.ended)
        if self.agents:
            self._add_turns(step, raw)
        else:
            step.observations = self._convert.observations(raw.observations)
            step.action_mask = self._dense_masks(raw.masks, step.mask)
        return step

    def _add_finals(self, step: Timestep, ended: list[Ended]) -> None:
        rows, terminated, truncated, observations, masks, infos = map(list, zip(*ended))
        step.terminated, step.truncated = np.zeros((2, self.num_envs), bool)
        step.terminated[rows] = terminated
        step.truncated[rows] = truncated
        step.is_first = step.terminated | step.truncated
        step.final_observations = self._convert.final_observations(observations, rows, step.terminated)
        step.final_action_mask = self._dense_masks(masks, None, rows)
        step.final_info = self._convert.info(infos, self._extras.info_keys)

    def _add_turns(self, step: Timestep, raw: RawStep) -> None:
        """In games, only the rows that act are converted. The others repeat those."""
        turns = np.array(raw.turns, np.int8)
        step.mask, step.is_first = turns != Turn.WAITS, turns == Turn.BEGINS
        rows = np.flatnonzero(step.mask).tolist()
        observations, masks = ([values[row] for row in rows] for values in (raw.observations, raw.masks))
        spread = slice(None) if len(rows) == self.num_envs else trees.spreading(step.mask)
        if not rows:
            rows, observations, masks = [0], [dense.default_member(self._convert.observation)], [None]
        step.observations = trees.take(self._convert.observations(observations, rows), spread)
        step.action_mask = trees.take(self._dense_masks(masks, step.mask, rows), spread)

    def _first_masks(self) -> list[Any]:
        first = self.raw.reset(None, self._extras._replace(masks=True))
        self.mask_source = first.mask_source
        return first.masks

    def _simulators(self) -> list[object]:
        return self.raw.simulators()
