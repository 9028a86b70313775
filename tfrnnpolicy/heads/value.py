"""From features to a value."""

from __future__ import annotations

import keras
import tensorflow as tf

from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy.heads.base import Features, HeadSpec, through


class ValueHead(keras.layers.Layer):
    def __init__(self, spec: HeadSpec):
        super().__init__(name="value_head")
        self.hidden = spec.hidden_layers()
        self.output_layer = keras.layers.Dense(1, kernel_initializer="orthogonal")
        self.built = True

    def value(self, features: Features) -> Tensor:
        """`[B, T]`."""
        return tf.reshape(self.output_layer(through(self.hidden, features.flat)), features.leading)
