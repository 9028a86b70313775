"""What batches of Gymnasium envs share: turning what those give into dense arrays of our own."""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from tfrnnpolicy._internal import trees
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy.envs.batch import EnvBatch, Timestep, name_of_row
from tfrnnpolicy.spaces import dense, mask_tables, masks
from tfrnnpolicy.spaces.interface import Interface
from tfrnnpolicy.spaces.spec import MASK_KEY, Spec, action_spec, holds_mask, observation_spec

# The batch that last reset each simulator, by the simulator's id.
_USERS: weakref.WeakValueDictionary[int, GymnasiumBatch] = weakref.WeakValueDictionary()


class GymnasiumBatch(EnvBatch):
    """A subclass defines `_start` and `receive`, with the conversions here."""

    def __init__(self, num_envs: int, observation_space: gym.Space[Any], action_space: gym.Space[Any]):
        self.num_envs = num_envs
        self.observation_space = observation_space
        self.action_space = action_space
        self.closed = False
        self._interface: Interface | None = None
        self._info_keys: Sequence[str] = ()
        self._mask_key = MASK_KEY
        self._steps = 0
        self._borrowed = False
        self._early_observations: list[Any] | None = []
        self._nowhere = _constant(np.zeros(num_envs, bool))
        self._everywhere = _constant(np.ones(num_envs, bool))

    def prepare(self, interface: Interface, info_keys: Sequence[str]) -> None:
        self._interface = interface
        self._observation = interface.observation
        self._action = action_spec(self.action_space, interface.mask_shapes)
        self._mask_key = interface.mask_key
        self._info_keys = info_keys

    def reset(self, seed: int | None) -> Timestep:
        self._claim()
        self._steps = 0
        observations, found = self._start(seed)
        return Timestep(
            self._dense_observations(observations),
            is_first=self._everywhere,
            mask=self._everywhere,
            rewards=np.zeros(self.num_envs),
            terminated=self._nowhere,
            truncated=self._nowhere,
            action_mask=self._dense_masks(found, self._everywhere),
        )

    def send(self, actions: Tree) -> None:
        self._actions = actions
        self._steps += 1

    def gives_masks(self) -> bool:
        self._claim()
        found = self._start(None)[1]
        if self.mask_source is not None:
            self.mask_shapes = mask_tables.shapes_in(
                self._action, next(one for one in found if one is not None)
            )
        return self.mask_source is not None

    def close(self) -> None:
        self.closed = True

    def _start(self, seed: int | None) -> tuple[Any, Any]:
        """Resets the envs and sets `mask_source`. Gives their observations, and masks for `_dense_masks`."""
        raise NotImplementedError

    def _simulators(self) -> list[object]:
        """The envs without their wrappers."""
        raise NotImplementedError

    @functools.cached_property
    def _observation(self) -> Spec:
        return observation_spec(self.observation_space)

    @functools.cached_property
    def _action(self) -> Spec:
        return action_spec(self.action_space)

    def _claim(self) -> None:
        """Tells any other batch around the same simulators that its episodes are gone."""
        self.disturbed = False
        for simulator in self._simulators():
            other = _USERS.get(id(simulator))
            if other is None or other is self or other.closed:
                _USERS[id(simulator)] = self
            else:
                other.disturbed = self._borrowed = True

    def _find_masks(self, in_info: bool, have_method: Callable[[], Sequence[bool]]) -> None:
        if holds_mask(self.observation_space, self._mask_key):
            self.mask_source = "observation"
        elif in_info:
            self.mask_source = "info"
        elif not any(methods := list(have_method())):
            self.mask_source = None
        elif all(methods):
            self.mask_source = "method"
        else:
            raise ValueError(
                f"`action_masks()` is missing at {self._where(methods.index(False))}: expected it in every "
                "env or in none."
            )

    @property
    def _wants_masks(self) -> bool:
        return self.mask_source is not None and (self._interface is None or self._interface.masked)

    def _dense_observations(self, rows: list[Any], envs: Sequence[int] | None = None) -> Tree:
        """One observation for each env, or for each of `envs`, as a dense value that shares no memory."""
        observations = self._converted(functools.partial(dense.from_samples, self._observation), rows, envs)
        if self._early_observations is not None:
            self._watch_precision(rows)
        return observations

    def _dense_finals(self, rows: list[Any], envs: Sequence[int], terminated: np.ndarray) -> Tree:
        """Nothing looks past a terminal step, so an env need not give an observation there."""
        if any(row is None for row in rows):
            blank = dense.default_member(self._observation)
            rows = [blank if row is None and terminated[env] else row for row, env in zip(rows, envs)]
        return self._dense_observations(rows, envs)

    def _dense_masks(
        self, found: Any, needed: np.ndarray | None, envs: Sequence[int] | None = None
    ) -> np.ndarray | None:
        """Masks `[N, choices]`, from an array or from a list with None where an env gave none.

        A missing mask allows everything, unless its row is `needed`.
        """
        if not self._wants_masks:
            return None
        if isinstance(found, np.ndarray):
            return np.array(self._flat_masks(found))
        for row in [row for row, mask in enumerate(found) if mask is None]:
            env = row if envs is None else envs[row]
            if needed is not None and needed[env]:
                raise ValueError(
                    f"`{MASK_KEY}` is missing at {self._where(env)}: expected a mask with every "
                    "observation that is acted on, from `reset` as from `step`."
                )
            found = [*found[:row], np.ones(sum(masks.choices(self._action)), bool), *found[row + 1 :]]
        return self._converted(self._flat_masks, found, envs)

    def _flat_masks(self, found: Any) -> np.ndarray:
        points = self._interface is not None and self._interface.pointer is not None
        return flat_masks(self._action, found, may_be_short=points)

    def _dense_rewards(self, rewards: Any) -> np.ndarray:
        """Float64 `[N]`."""
        try:
            paid = np.array(rewards)
            if paid.dtype.kind in "biuf":
                return paid.reshape(self.num_envs).astype(np.float64, copy=False)
        except ValueError:
            pass  # the search below names the env
        for env, reward in enumerate(rewards):
            if np.size(reward) != 1 or np.asarray(reward).dtype.kind not in "biuf":
                raise ValueError(f"`reward` is {reward!r:.60} at {self._where(env)}: expected one number.")
        return np.array([np.asarray(reward).item() for reward in rewards], np.float64)

    def _dense_info(self, infos: Sequence[Mapping[str, Any]]) -> dict[str, np.ndarray]:
        """The asked keys of the last infos of some episodes."""
        found = {}
        for key in self._info_keys:
            values = [np.nan if info.get(key) is None else info[key] for info in infos]
            for value in values:
                if np.size(value) != 1 or np.asarray(value).dtype.kind not in "biuf":
                    raise ValueError(
                        f"`info_keys` names {key!r}, which is {value!r:.60}: expected one number."
                    )
            found[key] = np.array([np.asarray(value).item() for value in values], np.float64)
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
            dense.from_samples(self._observation, self._early_observations)
            self._early_observations = None

    def _where(self, env: int) -> str:
        return f"{name_of_row(self, env)}, step {self._steps}"


def flat_masks(action: Spec, found: Any, *, may_be_short: bool) -> np.ndarray:
    """Booleans `[N, choices]`. A mask over a list's items `may_be_short`, and forbids what lies beyond."""
    if not may_be_short:
        return masks.dense_mask(action, found, 1)
    mask = masks.dense_mask(action, found, 1, any_width=True)
    size = sum(masks.choices(action))
    masks.check_width(action, (len(mask), max(mask.shape[1], size)), 1)
    return trees.grow(mask, (len(mask), size))


def reset_result(result: Any) -> tuple[Any, Any]:
    """What an env's `reset` gave, if it keeps Gymnasium's API."""
    if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], Mapping | list)):
        raise TypeError(
            f"The env's `reset` returned {result!r:.80}: Gymnasium's API is `observation, info = "
            "env.reset(seed=seed)`. Return `observation, {}`, or wrap an old Gym env with Shimmy."
        )
    return result[0], result[1]


def check_step_result(result: Any) -> None:
    if not (isinstance(result, tuple | list) and len(result) == 5):
        raise TypeError(
            f"The env's `step` returned {result!r:.80}: Gymnasium's API is `observation, reward, terminated, "
            "truncated, info = env.step(action)`. Split `done` into the two flags, or wrap an old Gym env "
            "with Shimmy."
        )


def _constant(array: np.ndarray) -> np.ndarray:
    array.flags.writeable = False
    return array
