"""Turns what envs give into dense arrays of our own, with errors that name the env."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from tfrnnpolicy._internal import trees
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy.spaces import dense, masks
from tfrnnpolicy.spaces.interface import Interface
from tfrnnpolicy.spaces.spec import MASK_KEY, Spec, action_spec, observation_spec


class Converter:
    """Each method takes a value for each env, or for each of `envs`. Its result shares no memory.

    Args:
        observation_space: Of one env, like `action_space`.
        where: Names an env in an error.
        interface: What the policy takes, so that nothing else is converted; or None for everything.
    """

    def __init__(
        self,
        observation_space: gym.Space[Any],
        action_space: gym.Space[Any],
        where: Callable[[int], str],
        interface: Interface | None = None,
    ):
        self.interface = interface
        self._observation_space = observation_space
        self._action_space = action_space
        self._where = where
        self._early_observations: list[Any] | None = []

    @functools.cached_property
    def observation(self) -> Spec:
        return self.interface.observation if self.interface else observation_spec(self._observation_space)

    @functools.cached_property
    def action(self) -> Spec:
        return action_spec(self._action_space, self.interface.mask_shapes if self.interface else None)

    @property
    def is_checking_precision(self) -> bool:
        """Whether it still needs the observations one by one, to look at the first of them together."""
        return self._early_observations is not None

    def observations(self, rows: list[Any], envs: Sequence[int] | None = None) -> Tree:
        """A dense value `[N, ...]`."""
        observations = self._converted(functools.partial(dense.from_samples, self.observation), rows, envs)
        if self._early_observations is not None:
            self._watch_precision(rows)
        return observations

    def final_observations(self, rows: list[Any], envs: Sequence[int], terminated: np.ndarray) -> Tree:
        """Nothing looks past a terminal step, so an env need not give an observation there."""
        if any(row is None for row in rows):
            blank = dense.default_member(self.observation)
            rows = [blank if row is None and terminated[env] else row for row, env in zip(rows, envs)]
        return self.observations(rows, envs)

    def masks(self, found: Any, needed: np.ndarray | None, envs: Sequence[int] | None = None) -> np.ndarray:
        """Masks `[N, choices]`, from an array or from a list with None where an env gave none.

        A missing mask allows everything, unless its row is `needed`.
        """
        if isinstance(found, np.ndarray):
            return np.array(self._flat_masks(found))
        for row in [row for row, mask in enumerate(found) if mask is None]:
            env = row if envs is None else envs[row]
            if needed is not None and needed[env]:
                raise ValueError(
                    f"`{MASK_KEY}` is missing at {self._where(env)}: expected a mask with every "
                    "observation that is acted on, from `reset` as from `step`."
                )
            found = [*found[:row], np.ones(sum(masks.choices(self.action)), bool), *found[row + 1 :]]
        return self._converted(self._flat_masks, found, envs)

    def _flat_masks(self, found: Any) -> np.ndarray:
        points = self.interface is not None and self.interface.mask_width is None
        return flat_masks(self.action, found, may_be_short=points)

    def rewards(self, rewards: Any, count: int) -> np.ndarray:
        """Float64 `[count]`."""
        try:
            paid = np.array(rewards)
            if paid.dtype.kind in "biuf":
                return paid.reshape(count).astype(np.float64, copy=False)
        except ValueError:
            pass  # the search below names the env
        for env, reward in enumerate(rewards):
            if not _is_number(reward):
                remedy = (
                    " To weigh several objectives, wrap the env in `gymnasium.wrappers.TransformReward(env, "
                    "lambda reward: float(np.dot(reward, weights)))`."
                )
                raise ValueError(
                    f"`reward` is {reward!r:.60} at {self._where(env)}: expected one number."
                    + (remedy if np.size(reward) > 1 else "")
                )
        return _as_floats(rewards)

    def costs(self, given: Sequence[Any]) -> np.ndarray | None:
        """Float64 `[N]`, with 0 for an env that gave none; or None if no env did."""
        if all(cost is None for cost in given):
            return None
        costs = [0.0 if cost is None else cost for cost in given]
        for env, cost in enumerate(costs):
            if not _is_number(cost):
                raise ValueError(
                    f"`info['cost']` is {cost!r:.60} at {self._where(env)}: expected one number."
                )
        return _as_floats(costs)

    def info(self, infos: Sequence[Mapping[str, Any]], keys: Sequence[str]) -> dict[str, np.ndarray]:
        """The asked keys of the last infos of some episodes."""
        found = {}
        for key in keys:
            values = [np.nan if info.get(key) is None else info[key] for info in infos]
            for value in values:
                if not _is_number(value):
                    raise ValueError(
                        f"`info_keys` names {key!r}, which is {value!r:.60}: expected one number."
                    )
            found[key] = _as_floats(values)
        return found

    def _converted(
        self, convert: Callable[[list[Any]], Tree], rows: list[Any], envs: Sequence[int] | None
    ) -> Tree:
        """`convert(rows)`, with an error that names the first env at fault."""
        try:
            return convert(rows)
        except (ValueError, TypeError):
            for env, row in zip(range(len(rows)) if envs is None else envs, rows):
                try:
                    convert([row])
                except (ValueError, TypeError) as error:
                    raise type(error)(f"At {self._where(env)}: {error}") from None
            raise

    def _watch_precision(self, rows: list[Any]) -> None:
        """Converts the first observations together: only among many can it be seen what float32 loses."""
        assert self._early_observations is not None
        self._early_observations += copy.deepcopy(rows)
        if len(self._early_observations) >= dense.PRECISION_SAMPLE:
            dense.from_samples(self.observation, self._early_observations)
            self._early_observations = None


def flat_masks(action: Spec, found: Any, *, may_be_short: bool) -> np.ndarray:
    """Booleans `[N, choices]`. A mask over a list's items `may_be_short`, and forbids what lies beyond."""
    if not may_be_short:
        return masks.dense_mask(action, found, 1)
    mask = masks.dense_mask(action, found, 1, any_width=True)
    size = sum(masks.choices(action))
    masks.check_width(action, (len(mask), max(mask.shape[1], size)), 1)
    return trees.grow(mask, (len(mask), size))


def _is_number(value: Any) -> bool:
    return np.size(value) == 1 and np.asarray(value).dtype.kind in "biuf"


def _as_floats(numbers: Sequence[Any]) -> np.ndarray:
    """Float64 `[N]`, from numbers or from arrays of one number."""
    return np.array([np.asarray(number).item() for number in numbers], np.float64)
