"""A user's own Keras layer as an encoder."""

from __future__ import annotations

import hashlib
from typing import NamedTuple

import keras
import tensorflow as tf

from tfrnnpolicy._internal import fingerprints, tensors, trees
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy._internal.untracked import Untracked
from tfrnnpolicy.encoders.base import Encoder


def activity_losses(layer: keras.layers.Layer) -> list[Tensor]:
    """What `add_loss` and activity regularisers added in a layer's last call."""
    regularized = sum(weight.regularizer is not None for weight in layer.trainable_weights)
    losses = layer.losses
    return losses[: len(losses) - regularized]


class Encoded(NamedTuple):
    """Stands in for an encoder's scaled input where its features, `[N, F]`, are already known."""

    features: Tensor


class UserEncoder(Encoder):
    """A user's layer. It sees raw steps, never in training mode: dropout would part acting from training.

    Attributes:
        has_activity_losses: Whether the layer adds losses that depend on its inputs. Known once it has run.
    """

    def __init__(self, layer: keras.layers.Layer, key: str):
        super().__init__()
        self.layer = layer
        self.key = key
        self.has_activity_losses = False
        self._first_input: Untracked[Tree] = Untracked(None)
        self._last_graph: Untracked[tf.Graph | None] = Untracked(None)

    def encode(self, raw: Tree, scaled: Tree, real: Tensor) -> Tensor:
        if isinstance(scaled, Encoded):
            return scaled.features
        raw = trees.map_tree(lambda x: tf.cast(x, tf.float32) if x.dtype == tf.uint8 else x, raw)
        if real is None or not self.has_activity_losses:
            features = self._features(raw)
            if self._first_input.value is None:
                self._first_input.value = raw
                self.has_activity_losses = bool(activity_losses(self.layer))
            return features
        # Such a loss may reduce its rows in any way, so padding stays out only if the layer never sees it.
        self._last_graph.value = tf.compat.v1.get_default_graph()
        count = tensors.shape(real)[0]
        rows = tf.where(real | (~tf.reduce_any(real) & (tf.range(count) == 0)))
        features = self._features(trees.map_tree(lambda tensor: tf.gather(tensor, rows[:, 0]), raw))
        return tf.tensor_scatter_nd_update(tf.zeros([count, features.shape[1]]), rows, features)

    def example(self) -> Tree:
        """The input of the layer's first run; empty until then."""
        return {} if self._first_input.value is None else self._first_input.value

    def fingerprint(self) -> str:
        """Equal for copies that are given the same inputs and hold the same weights."""
        # A step may be traced on a snapshot of the weights. A new stateless scope gets past that.
        with tf.init_scope(), keras.StatelessScope(initialize_variables=False):
            shapes = trees.map_tree(lambda tensor: tensor.shape[1:].as_list(), self.example())
            digest = fingerprints.weights_digest(self.layer.weights)
        return f"{self.key} {hashlib.sha256(repr((shapes, digest)).encode()).hexdigest()[:16]}"

    def ran_in_this_graph(self) -> bool:
        """Whether the layer's last call, and so its losses, belong to what is being computed now."""
        return self._last_graph.value is tf.compat.v1.get_default_graph()

    def _features(self, raw: Tree) -> Tensor:
        features = self.layer(raw, training=False)
        shape = features.shape if tf.is_tensor(features) else tf.TensorShape([])
        steps = trees.flatten(raw)[0].shape[:1]
        if not (shape.rank and shape[:1].is_compatible_with(steps) and shape[1:].is_fully_defined()):
            raise ValueError(
                f"`encoder` {self.layer.name!r} returned {features!r:.200}: expected one tensor "
                "[N, features], with a row for each step and a fixed width. Pool over a list's items."
            )
        return tf.reshape(tf.cast(features, tf.float32), [-1, features.shape[1:].num_elements()])
