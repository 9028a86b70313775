"""The statistics that a policy keeps of its inputs and actions, so that their units do not matter."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping

import keras
import numpy as np
import tensorflow as tf

from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy._internal.versions import AddedState
from tfrnnpolicy.encoders.action_scale import ActionRanges, ActionScale
from tfrnnpolicy.encoders.base import Style
from tfrnnpolicy.encoders.images import picture_axes
from tfrnnpolicy.encoders.seen_ranges import SeenRanges
from tfrnnpolicy.encoders.statistics import Moments, Summary, Total
from tfrnnpolicy.spaces import dense
from tfrnnpolicy.spaces.familiar import Ranges
from tfrnnpolicy.spaces.interface import REWARD, Interface
from tfrnnpolicy.spaces.spec import Leaf, Spec, leaves

# Dense NumPy fields, and booleans over their leading axes that are true on the steps to count.
RealSteps = tuple[Mapping[str, Tree], np.ndarray]

# Standardised values beyond this size grow only with their logarithm.
_LIMIT = 10.0
# Bounds that lie further apart than this seldom say how large the values are.
_TELLING_RANGE = 1000.0
# A value is familiar up to this share of the seen range beyond it, or this many deviations from the mean.
_MARGIN, _FAMILIAR_DEVIATIONS = 0.05, 5.0


class Rules(AddedState):
    """The format version under whose rules a policy scales things."""

    since_version = 2

    def __init__(self) -> None:
        super().__init__()
        self.version = self.add_state(2, in_older_files=1)

    @property
    def are_first(self) -> Tensor:
        return tf.convert_to_tensor(self.version) < 2


class Normalizer(keras.layers.Layer):
    """Standardises each Box of the observation, and the previous reward. Images are treated per channel.

    Attributes:
        action_scale: The units of continuous actions.
        seen: The ranges of the observations so far. They grow even while the other statistics are held.
    """

    def __init__(self, interface: Interface, style: Style, enabled: bool, action_ranges: ActionRanges):
        super().__init__(name="normalizer")
        self.interface = interface
        self.boxes = [leaf for leaf in leaves(interface.observation) if enabled and not leaf.discrete]
        if interface.previous_reward:
            self.boxes.append(REWARD)
        self.moments = [_moments_from_bounds(leaf, style) for leaf in self.boxes]
        self.rules = Rules()
        self.action_scale = ActionScale(interface.action, action_ranges)
        self.seen = SeenRanges(interface.observation)
        self.built = True

    @property
    def is_fresh(self) -> bool:
        """Whether it has seen no observation yet."""
        return not any(moments.count.numpy() for moments in self.moments)

    def scale(self, spec: Spec, value: Tree) -> Tree:
        """A dense value with its Boxes standardised."""
        return dense.map_leaves(self._scale_leaf, spec, value)

    def update(self, steps: Mapping[str, Tree], real: np.ndarray, total: Total = np.asarray) -> None:
        """Takes in the NumPy `observations` and `rewards` of `steps`, where `real` is true."""
        for index, values in self._values(steps, real):
            self.moments[index].update(values, total)

    def adapt(self, data: Iterable[RealSteps], *, observations: bool, actions: bool) -> None:
        """Replaces the statistics of the observations, those of the actions, or both, by those of `data`."""
        boxes = self.action_scale.boxes if actions and not self.rules.are_first else []
        if not (boxes or self.seen.boxes or (observations and self.moments)):
            return
        seen = [Summary.empty(tuple(moments.mean.shape)) for moments in self.moments]
        taken = {leaf: Summary.empty(leaf.shape) for leaf in boxes}
        before = self.seen.ranges()
        for number, (steps, real) in enumerate(data):
            if observations and not number:
                self.seen.forget()
            self.seen.update(steps["observations"], real)
            if observations:
                for index, values in self._values(steps, real):
                    seen[index] = seen[index].including(values)
            if "actions" not in steps:
                continue
            for leaf, array, _ in dense.real_leaves(self.interface.action, steps["actions"], real):
                if leaf in taken:
                    taken[leaf] = taken[leaf].including(_real_rows(leaf, array, real))
        if not observations:
            self.seen.warn_if_far_wider(before)
        for moments, summary in zip(self.moments, seen):
            if summary.count:
                moments.write(summary)
        for leaf, summary in taken.items():
            if summary.count:
                self.action_scale.fit_to(leaf, summary)

    def newly_varying(self, steps: Mapping[str, Tree], real: np.ndarray) -> str | None:
        """The name of a Box that has an entry without any variance so far, which varies in `steps`."""
        for index, values in self._values(steps, real):
            summary = self.moments[index].read()
            is_constant = summary.variance == 0
            if (
                is_constant.any()
                and (is_constant & (Summary.empty(summary.mean.shape).including(values).variance > 0)).any()
            ):
                return self.boxes[index].name
        return None

    def familiar_ranges(self) -> Ranges:
        """The values of each continuous entry that are like those seen in training.

        A policy of format version 1 or 2 has kept no ranges, so its means and deviations stand in.
        """
        seen, ranges = self.seen.ranges(), {}
        acted_on = {leaf.name for leaf in leaves(self.interface.actor_observation)}
        for leaf in self.seen.boxes:
            index = self._index(leaf)
            if leaf in seen:
                low, high = (end.astype(np.float64) for end in seen[leaf])
                margin = _MARGIN * (high - low) + 1e-6 * np.abs(high)
            elif index is not None and (summary := self.moments[index].read()).count:
                low = high = np.broadcast_to(summary.mean, leaf.shape)
                margin = _FAMILIAR_DEVIATIONS * np.sqrt(summary.variance) + 1e-6 * np.abs(high)
            else:
                continue
            if leaf.name in acted_on:
                ranges[leaf.name] = {"low": (low - margin).tolist(), "high": (high + margin).tolist()}
        return ranges

    def _values(self, steps: Mapping[str, Tree], real: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """The number of each Box that has statistics, with its real values, `[N, ...]`."""
        found = list(dense.real_leaves(self.interface.observation, steps["observations"], real))
        if steps.get("rewards") is not None:
            found.append((REWARD, steps["rewards"], real))
        for leaf, array, counted in found:
            if (index := self._index(leaf)) is not None:
                yield index, _real_rows(leaf, array, counted)

    def _index(self, leaf: Leaf) -> int | None:
        return next((i for i, box in enumerate(self.boxes) if box.path == leaf.path), None)

    def _scale_leaf(self, leaf: Leaf, values: Tensor) -> Tensor:
        index = self._index(leaf)
        values = values if leaf.discrete else tf.cast(values, tf.float32)
        if index is None:
            return values / 255 if leaf.dtype == np.uint8 else values
        first_rules = self.rules.are_first
        own = self.moments[index]
        mean, variance = tf.convert_to_tensor(own.mean), tf.convert_to_tensor(own.variance)
        namesake = self.moments[[box.name for box in self.boxes].index(leaf.name)]
        if namesake is not own and namesake.mean.shape == own.mean.shape:
            # Version 1 took the keys "a/b" and "a": {"b"} for one.
            mean = tf.where(first_rules, namesake.mean, mean)
            variance = tf.where(first_rules, namesake.variance, variance)
        variance += tf.where(first_rules, 1e-8, 0.0)
        # Nothing was learned about a feature that never varied, so its first change must not be heard.
        gain = tf.where(variance > 0, tf.math.rsqrt(variance), 0.0)
        standardized = (values - mean) * gain
        clipped = tf.clip_by_value(standardized, -_LIMIT, _LIMIT)
        if leaf.dtype == np.uint8:
            return clipped
        # `limit + log(size / limit)` beyond the limit, in few ops, since each costs a served step a percent.
        slope = tf.where(first_rules, 0.0, 1 / _LIMIT)
        size = tf.clip_by_value(tf.abs(standardized), _LIMIT, 1e30)
        return clipped * (slope * tf.math.log(size) + (1 - slope * math.log(_LIMIT)))


def _moments_from_bounds(leaf: Leaf, style: Style) -> Moments:
    """Until it has seen data, a Box with telling bounds is mapped to [-1, 1], and any other is left alone."""
    pooled = picture_axes(leaf, style.convolve_frames) or ()
    low = leaf.low.astype("float64").min(pooled, keepdims=True)
    high = leaf.high.astype("float64").max(pooled, keepdims=True)
    telling = (low < high) & (high <= low + _TELLING_RANGE) & np.isfinite(low)
    low, high = np.where(telling, low, -1), np.where(telling, high, 1)
    return Moments((low + high) / 2, np.square((high - low) / 2))


def _real_rows(leaf: Leaf, array: np.ndarray, real: np.ndarray) -> np.ndarray:
    return array.reshape(-1, *leaf.shape) if real.all() else array[real]
