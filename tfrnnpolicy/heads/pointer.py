"""Picking one item of an observed list."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from tfrnnpolicy._internal import tensors
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy.distributions import Categorical
from tfrnnpolicy.heads.base import Features, Head, HeadSpec, small_output, through


@keras.saving.register_keras_serializable("tfrnnpolicy")
class Pointer(Head):
    """Scores each item of a list by its content, so that the policy carries over to longer lists.

    Args:
        key: The key of a `Sequence` in the observation, or "" if that is the whole observation.
    """

    def __init__(self, key: str, **kwargs: Any):
        super().__init__(**kwargs)
        self.pointer = key

    def create(self, spec: HeadSpec) -> None:
        self.hidden = spec.hidden_layers()
        self.query = keras.layers.Dense(2 * spec.style.units, kernel_initializer="orthogonal")
        self.key = keras.layers.Dense(spec.style.units, kernel_initializer="orthogonal")
        self.output_layer = small_output(1, use_bias=False)

    def distribution(self, features: Features, action_mask: Tensor) -> Categorical:
        slots = tensors.shape(features.present)
        keys = tensors.split_axis(self.key(tensors.merge_axes(features.items)), slots)
        query = self.query(through(self.hidden, features.flat))
        # The query both shifts and scales each key, so that it can ask for "the item that matches".
        shift, gain = tf.split(tf.expand_dims(query, 1), 2, -1)
        scores = self.output_layer(tensors.merge_axes(tf.nn.relu(keys * (1 + gain) + shift)))
        shape = [*features.leading, slots[1]]
        allowed = tf.reshape(features.present, shape)
        if action_mask is not None:
            allowed &= tensors.resize(tf.cast(action_mask, tf.float32), 2, slots[1]) > 0
        return Categorical(tf.reshape(scores, shape), allowed)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "key": self.pointer}
