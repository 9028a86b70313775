"""The encoder for each kind of space. All map raw and standardised steps `[N, ...]` to features `[N, F]`."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfrnnpolicy import tensors
from tfrnnpolicy.encoders.normalizer import channel_axis
from tfrnnpolicy.spaces import trees
from tfrnnpolicy.spaces.spec import Group, Items, Leaf, Spec, leaves
from tfrnnpolicy.spaces.trees import Padded, Tree
from tfrnnpolicy.tensors import Tensor

_MAX_ONE_HOT = 1024


@dataclasses.dataclass(frozen=True)
class Style:
    """The choices that all layers of a policy share."""

    units: int
    activation: str
    set_pooling: str

    def dense(self, units: int | None = None) -> keras.layers.Dense:
        """A hidden layer."""
        initializer = keras.initializers.Orthogonal(2**0.5)
        return keras.layers.Dense(units or self.units, self.activation, kernel_initializer=initializer)


class Encoder(keras.layers.Layer):
    def __init__(self) -> None:
        super().__init__()

    def encode(self, raw: Tree, scaled: Tree) -> Tensor:
        raise NotImplementedError


def encoder_for(spec: Spec, style: Style, custom: Mapping[str, Any]) -> Encoder:
    """The encoder of a space. `custom` holds users' layers, by the name of the node that each replaces."""
    encoder: Encoder
    if spec.name in custom:
        encoder = UserEncoder(custom[spec.name])
    elif isinstance(spec, Group):
        encoder = GroupEncoder(spec, style, custom)
    elif isinstance(spec, Items):
        encoder = SetEncoder(spec, style, custom)
    elif spec.discrete:
        encoder = ChoiceEncoder(spec, style)
    else:
        encoder = VectorEncoder(spec) if channel_axis(spec) is None else ImageEncoder(spec, style)
    encoder.built = True
    return encoder


def one_hot(leaf: Leaf, values: Tensor) -> Tensor:
    """Discrete values `[N, *shape]` as `[N, total choices]`."""
    flat = tf.reshape(values, [-1, leaf.size])
    entries = np.repeat(np.arange(leaf.size, dtype="int32"), leaf.choices)
    choices = np.concatenate([np.arange(n) + low for n, low in zip(leaf.choices, leaf.low.reshape(-1))])
    spread = flat if leaf.size == 1 else tf.gather(flat, entries, axis=1)
    return tf.cast(tf.equal(spread, choices.astype("int32")), tf.float32)


def action_features(leaf: Leaf, values: Tensor) -> Tensor:
    """One part of an action, `[N, *shape]`, as features: one-hot, or scaled to [-1, 1] if bounded."""
    if leaf.discrete:
        return one_hot(leaf, values)
    bounded = (leaf.low > -1e30) & (leaf.high < 1e30) & (leaf.low < leaf.high)
    low, high = (np.where(bounded, bound, np.float32(end)) for bound, end in ((leaf.low, -1), (leaf.high, 1)))
    return tf.reshape((values - (low + high) / 2) * (2 / (high - low)), [-1, leaf.size])


class UserEncoder(Encoder):
    """A user's layer. It sees raw steps, never in training mode: dropout would part acting from training."""

    def __init__(self, layer: keras.layers.Layer):
        super().__init__()
        self.layer = layer

    def encode(self, raw: Tree, scaled: Tree) -> Tensor:
        features = self.layer(raw, training=False)
        shape = features.shape if tf.is_tensor(features) else tf.TensorShape([])
        steps = trees.flatten(raw)[0].shape[:1]
        if not (shape.rank and shape[:1].is_compatible_with(steps) and shape[1:].is_fully_defined()):
            raise ValueError(
                f"`encoder` {self.layer.name!r} returned {features!r:.200}: expected one tensor "
                "[N, features], with a row for each step and a fixed width. Pool over a list's items."
            )
        return tf.reshape(tf.cast(features, tf.float32), [-1, features.shape[1:].num_elements()])


class VectorEncoder(Encoder):
    def __init__(self, leaf: Leaf):
        super().__init__()
        self.size = leaf.size

    def encode(self, raw: Tree, scaled: Tree) -> Tensor:
        return tf.reshape(scaled, [-1, self.size])


class ChoiceEncoder(Encoder):
    """One-hot, or an embedding where that would be too wide."""

    def __init__(self, leaf: Leaf, style: Style):
        super().__init__()
        self.leaf, total = leaf, int(leaf.choices.sum())
        start = keras.initializers.RandomNormal(stddev=leaf.size**-0.5)
        self.table = (
            self.add_weight(shape=(total, style.units), initializer=start) if total > _MAX_ONE_HOT else None
        )

    def encode(self, raw: Tree, scaled: Tree) -> Tensor:
        if self.table is None:
            return one_hot(self.leaf, raw)
        offsets = np.cumsum(self.leaf.choices) - self.leaf.choices - self.leaf.low.reshape(-1)
        rows = tf.reshape(raw, [-1, self.leaf.size]) + offsets.astype("int32")
        return tf.reduce_sum(tf.gather(tf.convert_to_tensor(self.table), rows), 1)


class ImageEncoder(Encoder):
    """Strided convolutions down to at most 8 x 8; a small grid keeps its resolution."""

    def __init__(self, leaf: Leaf, style: Style):
        super().__init__()
        self.channels_first = channel_axis(leaf) == 0
        side = max(leaf.shape[1:] if self.channels_first else leaf.shape[:2])
        strides = [4] * (side > 48)
        while side / np.prod(strides) > 8:
            strides.append(2)
        self.convolutions = [
            keras.layers.Conv2D(
                32 if index else 16,
                2 * stride,
                stride,
                "same",
                "channels_last",
                activation="relu",
                kernel_initializer="he_normal",
            )
            for index, stride in enumerate(strides or [1])
        ]
        self.output_layer = style.dense()

    def encode(self, raw: Tree, scaled: Tree) -> Tensor:
        values = tf.transpose(scaled, [0, 2, 3, 1]) if self.channels_first else scaled
        for convolution in self.convolutions:
            values = convolution(values)
        return self.output_layer(tf.reshape(values, [-1, values.shape[1:].num_elements()]))


class GroupEncoder(Encoder):
    """The features of each part, side by side in the order of their keys."""

    def __init__(self, group: Group, style: Style, custom: Mapping[str, Any]):
        super().__init__()
        self.part_keys = sorted(key for key, child in group.children.items() if leaves(child))
        self.parts = [encoder_for(group.children[key], style, custom) for key in self.part_keys]

    def encode(self, raw: Tree, scaled: Tree) -> Tensor:
        return tf.concat(
            [part.encode(raw[key], scaled[key]) for key, part in zip(self.part_keys, self.parts)], -1
        )


class ItemEncoder(keras.layers.Layer):
    """Encodes each item of a list by itself."""

    def __init__(self, items: Items, style: Style, custom: Mapping[str, Any]):
        super().__init__()
        self.element = encoder_for(items.element, style, {k: v for k, v in custom.items() if k != items.name})
        self.hidden = style.dense()
        self.built = True

    def encode(self, raw: Padded, scaled: Padded) -> tuple[Tensor, Tensor]:
        """Features `[N, width, units]`, and which slots hold an item, `[N, width]`."""
        leading = tensors.shape(trees.flatten(raw.values)[0])[:2]
        features = self.element.encode(*trees.map_tree(tensors.merge_axes, (raw.values, scaled.values)))
        present = tf.range(leading[1]) < tf.expand_dims(raw.lengths, -1)
        return tensors.split_axis(self.hidden(features), leading), present


class SetEncoder(Encoder):
    """Pools a list whatever its order: the mean, the maximum or an attention-weighted mean, and the count."""

    def __init__(self, items: Items, style: Style, custom: Mapping[str, Any]):
        super().__init__()
        self.items = ItemEncoder(items, style, custom)
        self.attention = keras.layers.Dense(style.units) if style.set_pooling == "attention" else None

    def encode(self, raw: Tree, scaled: Tree) -> Tensor:
        features, present = self.items.encode(raw, scaled)
        count = tf.expand_dims(tf.cast(raw.lengths, tf.float32), -1)
        mean = tf.reduce_sum(tensors.where(present, features, 0), 1) / tf.maximum(count, 1)
        if self.attention is None:
            salient = tf.reduce_max(tensors.where(present, features, -1e30), 1)
        else:
            # Each feature has its own weights over the items.
            scores = tensors.split_axis(self.attention(tensors.merge_axes(features)), tensors.shape(present))
            scores = tensors.where(present, scores, -1e30)
            weights = tf.exp(scores - tf.stop_gradient(tf.reduce_max(scores, 1, keepdims=True)))
            salient = tf.reduce_sum(weights * features, 1) / tf.reduce_sum(weights, 1)
        return tf.concat([mean, tf.where(count > 0, salient, 0.0), tf.math.log(1 + count)], -1)
