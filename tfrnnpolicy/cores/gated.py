"""LSTM and GRU, with the weights and the results of Keras' own layers."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfrnnpolicy._internal import checks, tensors
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy.cores.base import Core
from tfrnnpolicy.cores.scan import State, recur, time_major

_NARROW_INPUTS = 16


class _Stack(Core):
    """Layers of one gated cell. Each has a kernel, a recurrent kernel and a bias, in that order."""

    _gates: int
    _state_parts: int

    def __init__(self, units: int = 64, num_layers: int = 1, **kwargs: Any):
        super().__init__(**kwargs)
        self.units = checks.whole("units", units, "features")
        self.num_layers = checks.whole("num_layers", num_layers, "layers")

    def build(self, input_shape: Any) -> None:
        width, bias = self._gates * self.units, self._initial_bias()
        self.kernels, self.recurrent_kernels, self.biases = [], [], []
        for layer in range(self.num_layers):
            inputs = self.units if layer else input_shape[-1]
            self.kernels.append(self.add_weight(shape=(inputs, width), initializer="glorot_uniform"))
            self.recurrent_kernels.append(
                self.add_weight(shape=(self.units, width), initializer="orthogonal")
            )
            self.biases.append(
                self.add_weight(shape=bias.shape, initializer=keras.initializers.Constant(bias))
            )

    def initial_state(self, batch_size: Any) -> tuple[tuple[Tensor, ...], ...]:
        return ((tf.zeros([batch_size, self.units]),) * self._state_parts,) * self.num_layers

    def call(self, inputs: Tensor, state: Any, is_first: Tensor, mask: Tensor) -> tuple[Tensor, Any]:
        values, is_first, mask = time_major(inputs), time_major(is_first), time_major(mask)
        final = []
        for layer in range(self.num_layers):
            values, kernel = self._for_loop(values, layer)
            states = recur(self._cell, values, state[layer], is_first, mask, kernel)
            values = states[0]
            final.append(tuple(part[-1] for part in states))
        return time_major(values), tuple(final)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "units": self.units, "num_layers": self.num_layers}

    def _for_loop(self, values: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        """The `inputs` and the `kernel` of `recur`, from a layer's values `[T, B, D]`."""
        projected = self._add_bias(tensors.merge_axes(values) @ self.kernels[layer], self.biases[layer])
        return tensors.split_axis(projected, tensors.shape(values)[:2]), self.recurrent_kernels[layer]

    def _initial_bias(self) -> np.ndarray:
        raise NotImplementedError

    def _add_bias(self, projected: Tensor, bias: Tensor) -> Tensor:
        raise NotImplementedError

    def _cell(self, inputs: Tensor, recurrent: Tensor, state: State) -> State:
        raise NotImplementedError


@keras.saving.register_keras_serializable("tfrnnpolicy")
class LSTM(_Stack):
    """`num_layers` LSTM layers of `units` each. A layer's state is its output and its cell."""

    _gates, _state_parts = 4, 2

    def _initial_bias(self) -> np.ndarray:
        return np.repeat(np.array([0, 1, 0, 0], "float32"), self.units)  # the forget gate starts open

    def _add_bias(self, projected: Tensor, bias: Tensor) -> Tensor:
        return projected + bias

    def _for_loop(self, values: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        steps, _, width = tensors.shape(values)
        if tensors.is_one(steps) or width > _NARROW_INPUTS:
            return super()._for_loop(values, layer)
        # Projecting so few numbers in the loop costs less than storing every step's gates twice does.
        kernel = tf.concat([self.recurrent_kernels[layer], self.kernels[layer], self.biases[layer][None]], 0)
        return tf.concat([values, tf.ones_like(values[..., :1])], -1), kernel

    def _cell(self, inputs: Tensor, recurrent: Tensor, state: State) -> State:
        # One tanh serves all gates, as sigmoid(x) = (1 + tanh(x / 2)) / 2. XLA does not vectorise a
        # function of a slice, so this is twice as fast as four calls.
        scale = np.repeat(np.array([0.5, 0.5, 1, 0.5], "float32"), self.units)
        total = recurrent if inputs is None else inputs + recurrent
        gates = tf.tanh(total * scale) * scale + (1 - scale)
        write, forget, candidate, read = tf.split(gates, 4, -1)
        cell = forget * state[1] + write * candidate
        return [read * tf.tanh(cell), cell]


@keras.saving.register_keras_serializable("tfrnnpolicy")
class GRU(_Stack):
    """GRU layers, with the reset gate applied after the matmul.

    Args:
        units: The width of each layer.
        num_layers: The number of layers.
        horizon: The units start out keeping things for between 2 steps and this many, as in the chrono
            initialisation of Tallec and Ollivier 2018. At 2, they start as Keras' own layer does.
    """

    _gates, _state_parts = 3, 1

    def __init__(self, units: int = 64, num_layers: int = 1, horizon: int = 2, **kwargs: Any):
        super().__init__(units, num_layers, **kwargs)
        self.horizon = checks.whole("horizon", horizon, "time steps", 2)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "horizon": self.horizon}

    def _initial_bias(self) -> np.ndarray:
        lifetimes = np.geomspace(2, self.horizon, self.units)
        bias = np.zeros((2, 3 * self.units), "float32")
        bias[0, : self.units] = np.log(lifetimes - 1)  # the keep gate is then 1 - 1 / lifetime
        return bias

    def _add_bias(self, projected: Tensor, bias: Tensor) -> Tensor:
        # The candidate's recurrent bias sits inside the reset gate, so it rides along as a fourth block.
        outer, inner = tf.split(bias[1], [2 * self.units, self.units])
        projected += bias[0] + tensors.resize(outer, 0, 3 * self.units)
        return tf.concat([projected, tf.zeros_like(projected[:, : self.units]) + inner], -1)

    def _cell(self, inputs: Tensor, recurrent: Tensor, state: State) -> State:
        keep, reset, candidate, inner_bias = tf.split(inputs, 4, -1)
        recurrent_keep, recurrent_reset, recurrent_candidate = tf.split(recurrent, 3, -1)
        keep, reset = tf.sigmoid(keep + recurrent_keep), tf.sigmoid(reset + recurrent_reset)
        return [
            keep * state[0] + (1 - keep) * tf.tanh(candidate + reset * (recurrent_candidate + inner_bias))
        ]
