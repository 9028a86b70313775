"""Plain envs as a batch, which costs far less than a `SyncVectorEnv` does."""

from __future__ import annotations

from typing import Any

import numpy as np

from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy.envs.batch import Timestep
from tfrnnpolicy.envs.group import Ended, Simulators, Wanted, mask_in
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
        rows, observation_space, action_space, self.env_id, self.time_limit = simulators.describe()
        super().__init__(rows, observation_space, action_space)
        self.simulators = simulators
        self.owned = owned

    def send(self, actions: Tree) -> None:
        super().send(actions)
        self.simulators.send(dense.to_samples(self._action, actions))

    def receive(self) -> Timestep:
        observations, rewards, masks, ended = self.simulators.receive()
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
        observations, masks, have_method = map(list, zip(*self.simulators.start(seed)))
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
