"""What this package's own batches share: a converter, and knowing who else steps the same simulators."""

from __future__ import annotations

import abc
import weakref
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy.envs.converter import Converter
from tfrnnpolicy.envs.env_batch import COST_SUM, EnvBatch, name_of_row
from tfrnnpolicy.envs.raw import Extras
from tfrnnpolicy.spaces import mask_tables
from tfrnnpolicy.spaces.interface import Interface

# The batch that last reset each simulator, by the simulator's id.
_USERS: weakref.WeakValueDictionary[int, BuiltInBatch] = weakref.WeakValueDictionary()


class BuiltInBatch(EnvBatch):
    """A batch whose timesteps are already in our dtypes, and share no memory with the envs."""

    def __init__(self, num_envs: int, observation_space: gym.Space[Any], action_space: gym.Space[Any]):
        self.num_envs = num_envs
        self.observation_space = observation_space
        self.action_space = action_space
        self.closed = False
        self._extras = Extras()
        self._convert = Converter(observation_space, action_space, self._where)
        self._steps = 0
        self._is_borrowed = False
        self._nowhere = _constant(np.zeros(num_envs, bool))
        self._everywhere = _constant(np.ones(num_envs, bool))

    def prepare(self, interface: Interface, info_keys: Sequence[str]) -> None:
        self._extras = Extras(interface.masked, interface.mask_key, info_keys, COST_SUM in info_keys)
        if interface is not self._convert.interface:
            self._convert = Converter(self.observation_space, self.action_space, self._where, interface)

    def gives_masks(self) -> bool:
        self._claim_simulators()
        masks = self._first_masks()
        if self.mask_source is not None:
            first = next(mask for mask in masks if mask is not None)
            self.mask_shapes = mask_tables.shapes_in(self._convert.action, first)
        return self.mask_source is not None

    def close(self) -> None:
        self.closed = True

    @abc.abstractmethod
    def _first_masks(self) -> Any:
        """Resets the envs and sets `mask_source`. Gives each env's mask, as the env gave it."""

    @abc.abstractmethod
    def _simulators(self) -> list[object]:
        """The envs without their wrappers."""

    def _dense_masks(self, masks: Any, needed: np.ndarray | None, envs: Sequence[int] | None = None) -> Tree:
        """`Converter.masks`, or None if the envs give none or the policy takes none."""
        is_masked = self.mask_source is not None and self._extras.masks
        return self._convert.masks(masks, needed, envs) if is_masked else None

    def _claim_simulators(self) -> None:
        """Before a reset: tells any other batch around the same simulators that its episodes are gone."""
        self.disturbed = False
        self._steps = 0
        for simulator in self._simulators():
            other = _USERS.get(id(simulator))
            if other is None or other is self or other.closed:
                _USERS[id(simulator)] = self
            else:
                other.disturbed = self._is_borrowed = True

    def _where(self, env: int) -> str:
        return f"{name_of_row(self, env)}, step {self._steps}"


def _constant(array: np.ndarray) -> np.ndarray:
    array.flags.writeable = False
    return array
