"""Running statistics, and the observation normaliser that lives inside a policy."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfrnnpolicy.spaces import trees
from tfrnnpolicy.spaces.interface import REWARD, Interface
from tfrnnpolicy.spaces.spec import Leaf, Spec, leaves
from tfrnnpolicy.tensors import Tensor

# Sums an array over the workers of a cluster.
Total = Callable[[np.ndarray], np.ndarray]

_CLIP = 10.0
_ROWS_AT_ONCE = 1 << 16


class Moments(keras.layers.Layer):
    """The mean and variance of everything passed to `update` so far."""

    def __init__(self, shape: tuple[int, ...] = ()):
        super().__init__(autocast=False)
        self.count = self.add_weight(shape=(), initializer="zeros", dtype="float64", trainable=False)
        self.mean = self.add_weight(shape=shape, initializer="zeros", trainable=False)
        self.variance = self.add_weight(shape=shape, initializer="ones", trainable=False)
        self.built = True

    def update(self, values: np.ndarray, total: Total = np.asarray) -> None:
        """Takes in `values`, `[N, *shape]`."""
        # TensorFlow's own variables, since Keras' wrappers cost more than the sums do.
        variables = [weight.value for weight in (self.count, self.mean, self.variance)]
        count, mean, variance = (np.asarray(variable.numpy(), "float64") for variable in variables)
        # Sums about the old mean add up across workers and chunks, and stay accurate in float64.
        sums = np.zeros((3, *mean.shape))
        for start in range(0, len(values), _ROWS_AT_ONCE):
            offsets = values[start : start + _ROWS_AT_ONCE].astype("float64") - mean
            sums += [np.full(mean.shape, len(offsets)), offsets.sum(0), np.square(offsets).sum(0)]
        added, first, second = total(sums)
        if not added.any():
            return
        shift = first / (count + added)
        variance = (count * variance + second) / (count + added) - shift**2
        updated = (count + added.flat[0], mean + shift, np.clip(variance, 0, np.finfo("float32").max))
        for variable, value in zip(variables, updated):
            variable.assign(np.asarray(value, variable.dtype.as_numpy_dtype), read_value=False)

    def standardize(self, values: Tensor) -> Tensor:
        return tf.clip_by_value((values - self.mean) * tf.math.rsqrt(self.variance + 1e-8), -_CLIP, _CLIP)


def channel_axis(leaf: Leaf) -> int | None:
    """For a Box of rank 3, which is taken for an image, its axis of channels: the last, or else the first."""
    if leaf.discrete or len(leaf.shape) != 3:
        return None
    return 0 if leaf.shape[0] <= 4 < leaf.shape[2] else 2


class Normalizer(keras.layers.Layer):
    """Standardises each Box of the observation, and the previous reward. Images are treated per channel."""

    def __init__(self, interface: Interface, enabled: bool):
        super().__init__(name="normalizer")
        self.interface, self.enabled = interface, enabled
        boxes = [leaf for leaf in leaves(interface.observation) if enabled and not leaf.discrete]
        boxes += [REWARD] * interface.previous_reward
        self.leaf_names = [leaf.name for leaf in boxes]
        self.moments = [Moments(_statistics_shape(leaf)) for leaf in boxes]
        self.built = True

    @property
    def is_fresh(self) -> bool:
        """Whether it has seen nothing yet."""
        return not any(moments.count.numpy() for moments in self.moments)

    def scale(self, spec: Spec, value: Any) -> Any:
        """A dense value with its Boxes standardised."""

        def scale_leaf(leaf: Leaf, array: Tensor) -> Tensor:
            moments = self._of(leaf)
            if moments is not None:
                return moments.standardize(array)
            return array / 255 if leaf.dtype == np.uint8 else array

        return trees.map_leaves(scale_leaf, spec, value)

    def update(self, steps: Mapping[str, Any], real: np.ndarray, total: Total = np.asarray) -> None:
        """Takes in the NumPy `observations` and `rewards` of `steps`, where `real` is true."""
        found = [*trees.real_leaves(self.interface.observation, steps["observations"], real)]
        for leaf, array, counted in [*found, (REWARD, steps["rewards"], real)]:
            moments = self._of(leaf)
            if moments is None:
                continue
            values = array.reshape(-1, *leaf.shape) if counted.all() else array[counted]
            axis = channel_axis(leaf)
            if axis is not None:
                values = np.moveaxis(values, axis + 1, -1).reshape(-1, *moments.mean.shape)
            moments.update(values, total)

    def _of(self, leaf: Leaf) -> Moments | None:
        return self.moments[self.leaf_names.index(leaf.name)] if leaf.name in self.leaf_names else None


def _statistics_shape(leaf: Leaf) -> tuple[int, ...]:
    axis = channel_axis(leaf)
    return leaf.shape if axis is None else tuple(n if i == axis else 1 for i, n in enumerate(leaf.shape))
