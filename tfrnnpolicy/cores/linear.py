"""A gated linear recurrence, whose matmuls all lie outside the time loop."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfrnnpolicy._internal import checks, tensors
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy.cores.base import Core
from tfrnnpolicy.cores.blocks import FeedForward, linear, normalize
from tfrnnpolicy.cores.scan import State, recur, time_major

# Turning is a product over all the steps since a write, so it must be learned more slowly than the rest.
_TURN_GAIN = 0.3


@keras.saving.register_keras_serializable("tfrnnpolicy")
class LinearRecurrent(Core):
    """Residual layers of `h = a * h + b`, where `a` and `b` come from the input alone.

    `h` is complex, as in the LRU and FFM. Half of the channels rotate, which tells how long ago something was
    seen; the input adjusts their angle, so that they can also stop, or run back like a stack. The other half
    stand still, to count and to hold. A gate sets how much each step decays and writes, as in minGRU.

    Args:
        units: The width, and the number of complex channels in each layer.
        num_layers: The number of layers.
        horizon: The slowest channels start out keeping things for about this many steps.
    """

    def __init__(self, units: int = 64, num_layers: int = 1, horizon: int = 256, **kwargs: Any):
        super().__init__(**kwargs)
        self.units = checks.whole("units", units, "features")
        self.num_layers = checks.whole("num_layers", num_layers, "layers")
        self.horizon = checks.whole("horizon", horizon, "time steps", 2)

    def build(self, input_shape: Any) -> None:
        self.embed = linear(self.units)
        # No gate sees the state, so only this can tell a gate that an episode has just begun.
        self.start = self.add_weight(
            shape=(self.units,), initializer=keras.initializers.RandomNormal(stddev=1.0)
        )
        self.blocks = [_Block(self.units, self.horizon) for _ in range(self.num_layers)]

    def initial_state(self, batch_size: Any) -> tuple[State, ...]:
        """Each layer's real and imaginary parts."""
        return ((tf.zeros([batch_size, self.units]),) * 2,) * self.num_layers

    def call(self, inputs: Tensor, state: Any, is_first: Tensor, mask: Tensor) -> tuple[Tensor, Any]:
        is_first, mask = time_major(is_first), time_major(mask)
        values, final = self.embed(tensors.merge_axes(time_major(inputs))), []
        values += tf.reshape(tf.cast(is_first, tf.float32), [-1, 1]) * self.start
        for block, before in zip(self.blocks, state):
            values, after = block.run(values, before, is_first, mask)
            final.append(after)
        return time_major(tensors.split_axis(normalize(values), tensors.shape(mask))), tuple(final)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "units": self.units,
            "num_layers": self.num_layers,
            "horizon": self.horizon,
        }


class _Block(keras.layers.Layer):
    def __init__(self, units: int, horizon: int):
        super().__init__()
        self.units, still = units, units // 2
        rotating = units - still
        lifetimes = np.concatenate([np.geomspace(2, horizon, count) for count in (rotating, still)])
        # The golden ratio spreads the angles evenly over short and long lifetimes alike.
        angles = np.pi * (np.arange(rotating) * 0.618034 % 1)
        self.log_rate = self.add_weight(
            shape=(units,), initializer=keras.initializers.Constant(np.log(2 / lifetimes))
        )
        self.angle = self.add_weight(shape=(rotating,), initializer=keras.initializers.Constant(angles))
        self.turn = keras.layers.Dense(rotating, kernel_initializer="zeros")
        self.gate, self.write, self.read = linear(units), linear(units), linear(units)
        self.feed_forward = FeedForward(units)
        self.built = True

    def run(self, values: Tensor, state: State, is_first: Tensor, mask: Tensor) -> tuple[Tensor, State]:
        """Maps values `[T * B, units]` and a state to their successors."""
        normalized = normalize(values)
        rate = tf.sigmoid(self.gate(normalized)) * tf.exp(self.log_rate)
        decay = tf.exp(-rate)
        # About sqrt(1 - decay**2), which keeps the state's variance the same at every lifetime.
        written = self.write(normalized) * tf.sqrt(2 * rate / (1 + 2 * rate) + 1e-6)
        cos, sin = self._rotation(normalized)
        steps = tf.concat([decay * cos, decay * sin, written], -1)
        states = recur(_rotate_and_add, tensors.split_axis(steps, tensors.shape(mask)), state, is_first, mask)
        values += self.read(normalize(tensors.merge_axes(tf.concat(states, -1))))
        return self.feed_forward(values), tuple(part[-1] for part in states)

    def _rotation(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The cosine and sine of `angle + 2 * arctan(turn)`, which is 0 in the channels that stand still."""
        angle = tensors.resize(self.angle, 0, self.units)
        turn = tensors.resize(_TURN_GAIN * self.turn(values), 1, self.units)
        # In this rational form each step costs a division, and no trigonometry.
        scale = 1 / (1 + tf.square(turn))
        cos, sin = 2 * scale - 1, 2 * scale * turn
        return cos * tf.cos(angle) - sin * tf.sin(angle), cos * tf.sin(angle) + sin * tf.cos(angle)


def _rotate_and_add(step: Tensor, _: None, state: State) -> State:
    cos, sin, written = tf.split(step, 3, -1)
    real, imaginary = state
    return [cos * real - sin * imaginary + written, sin * real + cos * imaginary]
