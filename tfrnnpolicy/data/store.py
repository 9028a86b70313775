"""How checked episodes are held in memory: flat arrays of steps, and where each episode begins."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from tfrnnpolicy._internal import trees
from tfrnnpolicy.data.batch import Steps
from tfrnnpolicy.data.log import marked
from tfrnnpolicy.spaces.spec import action_spec, describe, difference, leaves, observation_spec


@dataclasses.dataclass(frozen=True, eq=False)
class Store:
    """E episodes of N steps in all.

    Attributes:
        steps: `[N, ...]`: `observations`, `actions`, `rewards`, `terminated`, `truncated` and, where actions
            are masked, `action_mask`. A flag is set on each episode's last step and on no other.
        offsets: `[E + 1]`; episode `i` is the steps from `offsets[i]` up to `offsets[i + 1]`.
        has_final: `[E]`, whether the observation after the episode's last step is known.
        finals: `[has_final.sum(), ...]`: those `observations`, and their `action_mask` where steps have one.
    """

    steps: Steps
    offsets: np.ndarray
    has_final: np.ndarray
    finals: Steps
    observation_space: spaces.Space[Any]
    action_space: spaces.Space[Any]

    @property
    def lengths(self) -> np.ndarray:
        """Steps in each episode, `[E]`."""
        return np.diff(self.offsets)

    @property
    def terminated(self) -> np.ndarray:
        """Whether each episode reached a terminal state, `[E]`."""
        return self.steps["terminated"][self.offsets[1:] - 1]

    def returns(self) -> np.ndarray:
        """The undiscounted sum of each episode's rewards, `[E]`."""
        return np.add.reduceat(self.steps["rewards"], self.offsets[:-1], dtype=np.float64)

    def select(self, episodes: np.ndarray) -> Store:
        """The given episodes, in that order. A run of neighbours shares this store's memory."""
        all_lengths = self.lengths
        lengths, gaps = all_lengths[episodes], np.diff(episodes)
        offsets = offsets_of(lengths)
        rows: Any
        if (gaps == 1).all():
            rows = slice(self.offsets[episodes[0]], self.offsets[episodes[-1] + 1])
        elif (gaps > 0).all():
            rows = np.repeat(marked(len(all_lengths), episodes), all_lengths)
        else:
            rows = np.repeat(self.offsets[episodes] - offsets[:-1], lengths) + np.arange(offsets[-1])
        has_final = self.has_final[episodes]
        finals = trees.take(self.finals, (np.cumsum(self.has_final) - 1)[episodes[has_final]])
        return dataclasses.replace(
            self, steps=trees.take(self.steps, rows), offsets=offsets, has_final=has_final, finals=finals
        )


def offsets_of(lengths: Any) -> np.ndarray:
    """Where runs of these lengths begin, and then where the last one ends."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def join(stores: Sequence[Store], names: Sequence[str]) -> Store:
    """One store with the episodes of all. `names` says what to call each in an error."""
    first = stores[0]
    action_space = first.action_space
    for store, name in zip(stores[1:], names[1:]):
        _check_alike(first, names[0], store, name)
        action_space = _hull(action_space, store.action_space)
    if len(stores) == 1:
        return first
    return Store(
        steps=trees.concatenate([store.steps for store in stores]),
        offsets=offsets_of(np.concatenate([store.lengths for store in stores])),
        has_final=np.concatenate([store.has_final for store in stores]),
        finals=trees.concatenate([store.finals for store in stores]),
        observation_space=first.observation_space,
        action_space=action_space,
    )


def _check_alike(first: Store, first_name: str, other: Store, name: str) -> None:
    observations = observation_spec(first.observation_space), observation_spec(other.observation_space)
    actions = action_spec(first.action_space), action_spec(other.action_space)
    # The order of an action's parts is the order of its mask.
    orders = [[leaf.name for leaf in leaves(spec)] for spec in actions]
    for ours, theirs in (observations, actions):
        if difference(ours, theirs) or (ours is actions[0] and orders[0] != orders[1]):
            raise ValueError(
                f"Cannot join episodes: the {ours.name} is {describe(ours)} in {first_name} and "
                f"{describe(theirs)} in {name}. Load both with the same `{ours.name}_space=`."
            )
    if ("action_mask" in first.steps) != ("action_mask" in other.steps):
        raise ValueError(
            f"Cannot join episodes: only one of {first_name} and {name} has action masks. "
            "Give masks for both or for neither."
        )


def _hull(ours: Any, theirs: Any) -> spaces.Space[Any]:
    """The least space that holds two that differ in their bounds at most, as inferred ones do."""
    if isinstance(ours, spaces.Dict):
        return spaces.Dict([(key, _hull(part, theirs[key])) for key, part in ours.spaces.items()])
    if isinstance(ours, spaces.Tuple):
        return spaces.Tuple([_hull(*pair) for pair in zip(ours.spaces, theirs.spaces)])
    if isinstance(ours, spaces.Box):
        low, high = (
            np.asarray(np.minimum(ours.low, theirs.low)),
            np.asarray(np.maximum(ours.high, theirs.high)),
        )
        return spaces.Box(low, high, dtype=low.dtype.type)
    return ours
