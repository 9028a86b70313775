"""Small pieces that the residual cores share."""

from __future__ import annotations

import keras
import tensorflow as tf

from tfrnnpolicy._internal.tensors import Tensor


def normalize(values: Tensor) -> Tensor:
    """Scales each vector to a root mean square of at most 1. The matmul that follows supplies any gain.

    The offset is large on purpose: near-zero inputs stay small instead of being blown up to unit length.
    """
    return values * tf.math.rsqrt(tf.reduce_mean(tf.square(values), -1, keepdims=True) + 0.1)


def linear(units: int, gain: float = 1.0) -> keras.layers.Dense:
    """A dense layer whose outputs start at `gain` times the size of its inputs."""
    return keras.layers.Dense(units, kernel_initializer=keras.initializers.VarianceScaling(gain**2))


class FeedForward(keras.layers.Layer):
    """A pre-norm residual MLP on `[N, units]`."""

    def __init__(self, units: int):
        super().__init__()
        self.expand, self.contract = linear(2 * units, 2**0.5), linear(units, 0.5)
        self.built = True

    def call(self, values: Tensor) -> Tensor:
        return values + self.contract(tf.nn.relu(self.expand(normalize(values))))
