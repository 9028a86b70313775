"""The units in which a network sees and gives continuous actions."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy._internal.versions import AddedState
from tfrnnpolicy.encoders.arrays import one_hot
from tfrnnpolicy.encoders.statistics import Summary
from tfrnnpolicy.spaces.spec import Leaf, Spec, leaves

# Logged actions whose deviation is below this share of the half-range are too fine to learn on that range.
_NARROW = 0.1

# `(low, high)` for every Box of the action, or such pairs by the Boxes' keys.
ActionRange = tuple[ArrayLike, ArrayLike] | Mapping[str, tuple[ArrayLike, ArrayLike]]
# The checked form, as JSON: `[low, high]` in each Box's shape, by its key.
ActionRanges = Mapping[str, list]


class Units(NamedTuple):
    """For each entry of a Box: the network's number `x` stands for the action `centre + size * x`."""

    centre: Tensor
    size: Tensor
    spans_bounds: Tensor  # whether `centre` and `size` are the middle and the half-range of the bounds


class ActionScale(AddedState):
    """By default an entry's units are those of its bounds, or 1 without them. A user or a log can set others.

    Args:
        action: The action's space.
        ranges: The user's `action_range`, from `checked_ranges`.
    """

    since_version = 2

    def __init__(self, action: Spec, ranges: ActionRanges):
        super().__init__()
        self.boxes = [leaf for leaf in leaves(action) if not leaf.discrete]
        self.has_range = [_key(leaf) in ranges for leaf in self.boxes]
        units = [_range_units(leaf, ranges.get(_key(leaf))) for leaf in self.boxes]
        # Each entry's centre and size. A size of 0 leaves the default.
        self.means = [self.add_state(centre, np.zeros_like(centre)) for centre, _ in units]
        self.deviations = [self.add_state(size, np.zeros_like(size)) for _, size in units]

    def fit_to(self, leaf: Leaf, logged: Summary) -> None:
        """Takes the logged mean and deviation for the entries that lack bounds, or fill little of them."""
        index = self.boxes.index(leaf)
        if self.has_range[index]:
            return
        deviation = np.sqrt(logged.variance)
        bounded, _, half_range = _bounds(leaf)
        narrow = ~bounded | (deviation < _NARROW * half_range)
        self.means[index].assign(logged.mean.astype("float32"))
        self.deviations[index].assign(np.where(narrow, deviation, 0).astype("float32"))

    def units(self, leaf: Leaf, default_centre: np.ndarray | None = None) -> Units:
        """The units of one Box of the action. `default_centre` is for the entries without two bounds."""
        bounded, middle, half_range = _bounds(leaf)
        if default_centre is not None:
            middle = np.where(bounded, middle, default_centre).astype("float32")
        index = self.boxes.index(leaf)
        mean, deviation = (tf.convert_to_tensor(state[index]) for state in (self.means, self.deviations))
        logged = deviation > 0
        return Units(
            tf.where(logged, mean, middle), tf.where(logged, deviation, half_range), ~logged & bounded
        )

    def features(self, leaf: Leaf, values: Tensor) -> Tensor:
        """One part of an action, `[N, *shape]`, as features `[N, F]`: one-hot, or in its units."""
        if leaf.discrete:
            return one_hot(leaf, values)
        centre, size, _ = self.units(leaf)
        return tf.reshape((values - centre) / size, [-1, leaf.size])


def checked_ranges(action: Spec, given: ActionRange | None) -> ActionRanges:
    """A policy's `action_range`, broadcast to each Box and cut to its bounds."""
    if given is None:
        return {}
    boxes = {_key(leaf): leaf for leaf in leaves(action) if not leaf.discrete}
    if not boxes:
        raise ValueError("`action_range` needs a continuous action, and this one is discrete. Leave it out.")
    pairs = given if isinstance(given, Mapping) else dict.fromkeys(boxes, given)
    ranges = {}
    for key, pair in pairs.items():
        if str(key) not in boxes:
            raise ValueError(
                f"`action_range` names {key!r}: expected one of the action's Boxes, {list(boxes)}. For "
                "all of them, pass `(low, high)`."
            )
        ranges[str(key)] = _checked_range(boxes[str(key)], pair)
    return ranges


def _checked_range(leaf: Leaf, pair: tuple[ArrayLike, ArrayLike]) -> list:
    expected = (
        f"`action_range`: expected `(low, high)`, each a finite number or an array of shape {leaf.shape}, "
        f"with `low` below `high` and overlapping the bounds of `{leaf.name}`; got {pair!r:.120}."
    )
    try:
        low, high = (np.broadcast_to(np.asarray(end, np.float32), leaf.shape) for end in pair)
    except (TypeError, ValueError):
        raise ValueError(expected) from None
    is_finite = np.isfinite(low).all() and np.isfinite(high).all()
    low, high = np.clip(low, leaf.low, leaf.high), np.clip(high, leaf.low, leaf.high)
    if not (is_finite and ((low < high) | (leaf.low == leaf.high)).all()):
        raise ValueError(expected)
    return [low.tolist(), high.tolist()]


def _range_units(leaf: Leaf, pair: list | None) -> tuple[np.ndarray, np.ndarray]:
    """The middle and the half-width of a range; 0 where there is none, or it is the whole of the bounds."""
    if pair is None:
        return np.zeros(leaf.shape), np.zeros(leaf.shape)
    low, high = np.asarray(pair)
    return (low + high) / 2, np.where((low == leaf.low) & (high == leaf.high), 0, (high - low) / 2)


def _key(leaf: Leaf) -> str:
    """The key of a Box, such as "a/b". It is empty if the Box is the whole action."""
    return leaf.name.partition("/")[2]


def _bounds(leaf: Leaf) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Which entries have two bounds, with their middles and half-ranges; 0 and 1 for the others."""
    low = np.where(leaf.bounded, leaf.low, np.float32(-1))
    high = np.where(leaf.bounded, leaf.high, np.float32(1))
    return leaf.bounded, (low + high) / 2, (high - low) / 2
