"""Encoders of flat numbers and of choices."""

from __future__ import annotations

import keras
import numpy as np
import tensorflow as tf

from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy.encoders.base import Encoder, Style
from tfrnnpolicy.spaces.spec import Leaf

_MAX_ONE_HOT = 1024


def one_hot(leaf: Leaf, values: Tensor) -> Tensor:
    """Discrete values `[N, *shape]` as `[N, total choices]`."""
    flat = tf.reshape(values, [-1, leaf.size])
    entries = np.repeat(np.arange(leaf.size, dtype="int32"), leaf.choices)
    choices = np.concatenate([np.arange(n) + low for n, low in zip(leaf.choices, leaf.low.reshape(-1))])
    repeated = flat if leaf.size == 1 else tf.gather(flat, entries, axis=1)
    return tf.cast(tf.equal(repeated, choices.astype("int32")), tf.float32)


class VectorEncoder(Encoder):
    def __init__(self, leaf: Leaf):
        super().__init__()
        self.size = leaf.size

    def encode(self, raw: Tree, scaled: Tree, real: Tensor) -> Tensor:
        return tf.reshape(scaled, [-1, self.size])


class ChoiceEncoder(Encoder):
    """One-hot, or an embedding where that would be too wide."""

    def __init__(self, leaf: Leaf, style: Style):
        super().__init__()
        self.leaf = leaf
        self.table = None
        total = int(leaf.choices.sum())
        start = keras.initializers.RandomNormal(stddev=leaf.size**-0.5)
        if total > _MAX_ONE_HOT:
            self.table = self.add_weight(shape=(total, style.units), initializer=start)

    def encode(self, raw: Tree, scaled: Tree, real: Tensor) -> Tensor:
        if self.table is None:
            return one_hot(self.leaf, raw)
        offsets = np.cumsum(self.leaf.choices) - self.leaf.choices - self.leaf.low.reshape(-1)
        rows = tf.reshape(raw, [-1, self.leaf.size]) + offsets.astype("int32")
        return tf.reduce_sum(tf.gather(tf.convert_to_tensor(self.table), rows), 1)
