"""The units in which a network sees and gives continuous actions."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy._internal.versions import SinceVersion2
from tfrnnpolicy.encoders.arrays import one_hot
from tfrnnpolicy.encoders.statistics import Summary
from tfrnnpolicy.spaces.spec import Leaf, Spec, leaves

# Logged actions whose deviation is below this share of the half-range are too fine to learn on that range.
_NARROW = 0.1


class Units(NamedTuple):
    """For each entry of a Box: the network's number `x` stands for the action `centre + size * x`."""

    centre: Tensor
    size: Tensor
    spans_bounds: Tensor  # whether `centre` and `size` are the middle and the half-range of the bounds


class ActionScale(SinceVersion2):
    """By default an entry's units are those of its bounds, or 1 without them. Logs can set better ones."""

    def __init__(self, action: Spec):
        super().__init__()
        self.boxes = [leaf for leaf in leaves(action) if not leaf.discrete]
        # The logged mean and deviation; a deviation of 0 leaves the default.
        self.means = [self.add_state(np.zeros(leaf.shape)) for leaf in self.boxes]
        self.deviations = [self.add_state(np.zeros(leaf.shape)) for leaf in self.boxes]

    def fit_to(self, leaf: Leaf, logged: Summary) -> None:
        """Takes the logged mean and deviation for the entries that lack bounds, or fill little of them."""
        deviation = np.sqrt(logged.variance)
        bounded, _, half_range = _bounds(leaf)
        narrow = ~bounded | (deviation < _NARROW * half_range)
        index = self.boxes.index(leaf)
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


def _bounds(leaf: Leaf) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Which entries have two bounds, with their middles and half-ranges; 0 and 1 for the others."""
    low = np.where(leaf.bounded, leaf.low, np.float32(-1))
    high = np.where(leaf.bounded, leaf.high, np.float32(1))
    return leaf.bounded, (low + high) / 2, (high - low) / 2
