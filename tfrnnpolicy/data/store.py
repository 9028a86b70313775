"""How checked episodes are held: flat arrays of steps, and where each episode lies in them."""

from __future__ import annotations

import dataclasses
import zlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from tfrnnpolicy._internal import lists, trees
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy.data.batch import Steps
from tfrnnpolicy.spaces.names import Names
from tfrnnpolicy.spaces.spec import MaskShapes, action_spec, describe, difference, leaves, observation_spec

_CHUNK_BYTES = 1 << 22

_STEPS_PER_CHECKSUM = 2048


@dataclasses.dataclass(frozen=True, eq=False)
class Store:
    """E episodes. A selection of them shares its arrays, which may be memory-mapped, and so has unused rows.

    Attributes:
        steps: `[N, ...]` with `Packed` lists: `observations`, `actions`, `rewards`, `terminated`, `truncated`
            and, where actions are masked, `action_mask`. A flag is set on each episode's last step only.
        starts: `[E]`, the row of each episode's first step.
        lengths: `[E]`, its steps.
        has_final: `[E]`, whether the observation after the episode's last step is known.
        finals: `[has_final.sum(), ...]`: those `observations`, and their `action_mask` where steps have one.
        is_timed: Whether the episodes are pieces of one process, in order of time.
    """

    steps: Steps
    starts: np.ndarray
    lengths: np.ndarray
    has_final: np.ndarray
    finals: Steps
    observation_space: spaces.Space[Any]
    action_space: spaces.Space[Any]
    names: Names
    is_timed: bool
    mask_shapes: MaskShapes

    @property
    def num_steps(self) -> int:
        return int(self.lengths.sum())

    @property
    def terminated(self) -> np.ndarray:
        """Whether each episode reached a terminal state, `[E]`."""
        return self.steps["terminated"][self.starts + self.lengths - 1]

    def checksum(self) -> int:
        """A CRC-32 of the steps. The order of a dict's keys does not count, since it changes no meaning."""
        checksum = 0
        for steps in self.chunks(size=_STEPS_PER_CHECKSUM):
            for array in _by_sorted_keys(lists.to_stored(steps)):
                checksum = zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, checksum)
        return checksum

    def returns(self) -> np.ndarray:
        """The undiscounted sum of each episode's rewards, `[E]`."""
        rewards = self.in_order(["rewards"])["rewards"]
        return np.add.reduceat(rewards, offsets_of(self.lengths)[:-1], dtype=np.float64)

    def in_order(self, fields: Collection[str] | None = None) -> Steps:
        """The episodes' own steps, end to end. Unless they already lie so, that is a copy."""
        return next(self.chunks(fields, self.num_steps))

    def chunks(self, fields: Collection[str] | None = None, size: int | None = None) -> Iterator[Steps]:
        """The same, `size` steps at a time; by default a few megabytes' worth."""
        steps = {name: part for name, part in self.steps.items() if fields is None or name in fields}
        step_bytes = sum(part.nbytes for part in trees.flatten(steps)) / len(self.steps["rewards"])
        size = size or max(int(_CHUNK_BYTES / (step_bytes + 16)), 1)
        offsets = offsets_of(self.lengths)
        shifts = self.starts - offsets[:-1]
        are_neighbours = (shifts == shifts[0]).all()
        for start in range(0, offsets[-1], size):
            end = min(start + size, offsets[-1])
            if are_neighbours:
                yield trees.take(steps, slice(start + shifts[0], end + shifts[0]))
            else:
                rows = np.arange(start, end)
                yield trees.take(steps, rows + shifts[offsets.searchsorted(rows, "right") - 1])

    def select(self, episodes: np.ndarray) -> Store:
        """The given episodes, in that order."""
        has_final = self.has_final[episodes]
        return dataclasses.replace(
            self,
            starts=self.starts[episodes],
            lengths=self.lengths[episodes],
            has_final=has_final,
            finals=trees.take(self.finals, (np.cumsum(self.has_final) - 1)[episodes[has_final]]),
        )

    def cut(self, places: np.ndarray) -> Store:
        """With an episode starting at each of these steps, counted over all. What it ends is truncated."""
        offsets = offsets_of(self.lengths)
        bounds = np.union1d(offsets, places)
        episode = offsets.searchsorted(bounds[:-1], "right") - 1
        starts, lengths = self.starts[episode] + bounds[:-1] - offsets[episode], np.diff(bounds)
        is_new = ~np.isin(bounds[1:], offsets)
        following = (starts + lengths)[is_new]
        truncated = self.steps["truncated"].copy()
        truncated[following - 1] = True

        seen = trees.take({name: self.steps[name] for name in self.finals}, following)
        has_final = is_new | self.has_final[episode]
        rows = (
            np.where(is_new, self.has_final.sum() + np.cumsum(is_new), np.cumsum(self.has_final)[episode]) - 1
        )
        return dataclasses.replace(
            self,
            steps={**self.steps, "truncated": truncated},
            starts=starts,
            lengths=lengths,
            has_final=has_final,
            finals=trees.take(lists.concatenate([self.finals, seen]), rows[has_final]),
        )


def offsets_of(lengths: Any) -> np.ndarray:
    """Where runs of these lengths begin, and then where the last one ends."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def join(stores: Sequence[Store], sources: Sequence[str], names: Names) -> Store:
    """One store with the episodes of all, which follow `names`.

    `sources` says what to call each in an error.
    """
    first = stores[0]
    action_space = first.action_space
    for store, source in zip(stores[1:], sources[1:]):
        _check_alike(first, sources[0], store, source)
        action_space = _hull(action_space, store.action_space)
    if len(stores) == 1:
        return first
    lengths = np.concatenate([store.lengths for store in stores])
    return Store(
        steps=lists.concatenate([store.in_order() for store in stores]),
        starts=offsets_of(lengths)[:-1],
        lengths=lengths,
        has_final=np.concatenate([store.has_final for store in stores]),
        finals=lists.concatenate([store.finals for store in stores]),
        observation_space=first.observation_space,
        action_space=action_space,
        names=names,
        is_timed=all(store.is_timed for store in stores),
        mask_shapes=first.mask_shapes,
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
    if ("action_mask" in first.steps, first.mask_shapes) != ("action_mask" in other.steps, other.mask_shapes):
        raise ValueError(
            f"Cannot join episodes: only one of {first_name} and {name} has action masks of its shape. "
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


def _by_sorted_keys(tree: Tree) -> list[np.ndarray]:
    if isinstance(tree, dict | tuple):
        parts = [tree[key] for key in sorted(tree)] if isinstance(tree, dict) else tree
        return [array for part in parts for array in _by_sorted_keys(part)]
    return [tree]
