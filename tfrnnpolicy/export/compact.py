"""The served step with a Transformer's state as a short string of bytes, for clients across a network.

Nothing is lost but float32's rounding. The string holds the weights' id and then the state's coordinates in
`state_bases`, all as little-endian float32.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, cast

import numpy as np
import tensorflow as tf

from tfrnnpolicy._internal import tensors
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy.cores.transformer import Transformer, state_bases
from tfrnnpolicy.export.signature import NEXT_STATE_BYTES, STATE_BYTES
from tfrnnpolicy.export.step import runs_critic, served_step, weights_id
from tfrnnpolicy.network.network import Network

_FLOAT_BYTES = 4


class _Part(NamedTuple):
    """A stretch of the state that is a number of `vectors`, each in the span of `basis`, `[width, rank]`."""

    vectors: int
    basis: np.ndarray


def has_compact_state(net: Network) -> bool:
    # A subclass may keep anything in its state.
    return type(net.actor.core) is Transformer


class CompactState:
    """Converts between a network's state, float32 `[B, S]`, and strings `[B]`."""

    def __init__(self, net: Network):
        # A critic that does not run has no state to send.
        towers = [net.actor, net.critic] if net.critic is not None and runs_critic(net) else [net.actor]
        cores = [cast(Transformer, tower.core) for tower in towers]
        self._parts = [
            _Part(part.shape.num_elements() // len(basis), basis.astype("float32"))
            for core in cores
            for part, basis in zip(core.initial_state(1), state_bases(core))
        ]
        self._net, self._weights_id = net, float(weights_id(net))
        self._widths = [count * basis.shape[0] for count, basis in self._parts]
        self._ranks = [count * basis.shape[1] for count, basis in self._parts]
        self._length = _FLOAT_BYTES * (1 + sum(self._ranks))
        self._unused = net.state_size - sum(self._widths)

    def step(self, inputs: Mapping[str, Any], outputs: Collection[str]) -> dict[str, Any]:
        """`served_step` for the compact signatures."""
        others = {name: value for name, value in inputs.items() if name != STATE_BYTES}
        found = served_step(self._net, {**others, "state": self.decode(inputs[STATE_BYTES])}, outputs)
        return {**found, NEXT_STATE_BYTES: self.encode(found["next_state"])}

    def encode(self, state: Tensor) -> Tensor:
        columns = tf.split(state, [*self._widths, self._unused], 1)
        coordinates = [_mapped(part, count, basis) for part, (count, basis) in zip(columns, self._parts)]
        floats = tf.concat([tf.zeros_like(state[:, :1]) + self._weights_id, *coordinates], 1)
        # TensorFlow has no inverse of `decode_raw`, so each byte is looked up as a string of one.
        codes = tf.reshape(tf.cast(tf.bitcast(floats, tf.uint8), tf.int32), [-1, self._length])
        letters = tf.gather(tf.constant([bytes([code]) for code in range(256)]), codes)
        return tf.strings.reduce_join(letters, 1)

    def decode(self, strings: Tensor) -> Tensor:
        """A string of the wrong length, or from other weights, gives NaN, so that its row is not valid."""
        floats = tf.io.decode_raw(strings, tf.float32, fixed_length=self._length)
        mark, *columns = tf.split(floats, [1, *self._ranks], 1)
        parts = [_mapped(part, count, basis.T) for part, (count, basis) in zip(columns, self._parts)]
        state = tf.pad(tf.concat(parts, 1), [[0, 0], [0, self._unused]])
        is_ours = tf.equal(tf.strings.length(strings), self._length) & tf.equal(mark[:, 0], self._weights_id)
        return tensors.where(is_ours, state, np.nan)


def _mapped(rows: Tensor, count: int, matrix: np.ndarray) -> Tensor:
    """Multiplies each of the `count` vectors in a row by `matrix`."""
    return tf.reshape(tf.reshape(rows, [-1, matrix.shape[0]]) @ matrix, [-1, count * matrix.shape[1]])
