"""The encoder for any space, and those of dicts, tuples and lists, which hold others."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import keras
import tensorflow as tf

from tfrnnpolicy._internal import tensors, trees
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy._internal.trees import Padded, Tree
from tfrnnpolicy.encoders.arrays import ChoiceEncoder, VectorEncoder
from tfrnnpolicy.encoders.base import Encoder, Style
from tfrnnpolicy.encoders.images import ImageEncoder, picture_axes
from tfrnnpolicy.encoders.relations import Links, MessageRound, SelfAttention
from tfrnnpolicy.encoders.user import UserEncoder
from tfrnnpolicy.spaces.spec import Graph, Group, Items, OneOf, Spec, leaves

# Users' layers, by the name of the node that each encodes.
Custom = Mapping[str, keras.layers.Layer]


class EncodedItems(NamedTuple):
    """The items of N lists, or the nodes of N graphs."""

    features: Tensor  # [N, width, units]
    present: Tensor  # [N, width], which slots hold an item


def encoder_for(spec: Spec, style: Style, custom: Custom) -> Encoder:
    """The encoder of a space."""
    encoder: Encoder
    if spec.name in custom:
        encoder = UserEncoder(custom[spec.name], spec.name)
    elif isinstance(spec, Items | Graph):
        encoder = SetEncoder(spec, style, custom)
    elif isinstance(spec, OneOf):
        encoder = OneOfEncoder(spec, style, custom)
    elif isinstance(spec, Group):
        encoder = GroupEncoder(spec, style, custom)
    elif spec.discrete:
        encoder = ChoiceEncoder(spec, style)
    elif axes := picture_axes(spec, style.convolve_frames):
        encoder = ImageEncoder(spec, axes, style)
    else:
        encoder = VectorEncoder(spec)
    encoder.built = True
    return encoder


class GroupEncoder(Encoder):
    """The features of each part, side by side in the order of their keys."""

    def __init__(self, group: Group, style: Style, custom: Custom):
        super().__init__()
        self.part_keys = sorted(key for key, child in group.children.items() if leaves(child))
        self.parts = [encoder_for(group.children[key], style, custom) for key in self.part_keys]

    def encode(self, raw: Tree, scaled: Tree, real: Tensor) -> Tensor:
        features = [part.encode(raw[key], scaled[key], real) for key, part in zip(self.part_keys, self.parts)]
        return tf.concat(features, -1)


class OneOfEncoder(GroupEncoder):
    """The index, and the features of the alternative that it names. Those of the others are zeros."""

    def encode(self, raw: Tree, scaled: Tree, real: Tensor) -> Tensor:
        features = []
        for key, part in zip(self.part_keys, self.parts):
            held = tf.ones_like(raw["index"], tf.bool) if key == "index" else raw["index"] == int(key)
            found = part.encode(raw[key], scaled[key], None if real is None else real & held)
            features.append(tensors.where(held, found, 0))
        return tf.concat(features, -1)


class ItemEncoder(keras.layers.Layer):
    """Encodes each item of a list, and then lets them attend to each other if the style says so."""

    def __init__(self, items: Items, style: Style, custom: Custom, *, attends: bool = True):
        super().__init__()
        self.element = encoder_for(items.element, style, custom)
        self.hidden = style.dense()
        self.attention = [SelfAttention(style) for _ in range(style.item_attention if attends else 0)]
        self.built = True

    def encode(self, raw: Padded, scaled: Padded, real: Tensor) -> EncodedItems:
        leading = tensors.shape(trees.flatten(raw.values)[0])[:2]
        present = tf.range(leading[1]) < tf.expand_dims(raw.lengths, -1)
        real_items = None if real is None else tf.reshape(present & tf.expand_dims(real, -1), [-1])
        raw_items, scaled_items = trees.map_tree(tensors.merge_axes, (raw.values, scaled.values))
        features = self.element.encode(raw_items, scaled_items, real_items)
        features = tensors.split_axis(self.hidden(features), leading)
        for layer in self.attention:
            features = layer.attend(features, present)
        return EncodedItems(features, present)


class NodeEncoder(keras.layers.Layer):
    """Encodes each node of a graph, and then passes messages along the edges."""

    def __init__(self, graph: Graph, style: Style, custom: Custom):
        super().__init__()
        lists = {key: part for key, part in graph.children.items() if isinstance(part, Items)}
        self.nodes = ItemEncoder(lists["nodes"], style, custom)
        self.edges = ItemEncoder(lists["edges"], style, custom, attends=False) if "edges" in lists else None
        self.rounds = [
            MessageRound(style, has_features=self.edges is not None) for _ in range(style.message_rounds)
        ]
        self.built = True

    def encode(self, raw: Tree, scaled: Tree, real: Tensor) -> EncodedItems:
        features, present = self.nodes.encode(raw["nodes"], scaled["nodes"], real)
        edges = None if self.edges is None else self.edges.encode(raw["edges"], scaled["edges"], real)[0]
        links = Links(raw["edge_links"], tensors.shape(present), edges)
        nodes = tensors.merge_axes(features)
        for layer in self.rounds:
            nodes = layer.pass_on(nodes, links)
        return EncodedItems(tensors.split_axis(nodes, tensors.shape(present)), present)


def items_encoder_for(spec: Items | Graph, style: Style, custom: Custom) -> ItemEncoder | NodeEncoder:
    """What encodes each thing that can be pooled or pointed at."""
    if isinstance(spec, Graph):
        return NodeEncoder(spec, style, custom)
    # A list's items have the list's name, but a layer under that name is for the list as a whole.
    return ItemEncoder(spec, style, {name: layer for name, layer in custom.items() if name != spec.name})


class SetEncoder(Encoder):
    """Pools items or nodes in any order: the mean, the maximum or an attention-weighted mean, the count."""

    def __init__(self, items: Items | Graph, style: Style, custom: Custom):
        super().__init__()
        self.key = items.name
        self.items = items_encoder_for(items, style, custom)
        self.attention = keras.layers.Dense(style.units) if style.set_pooling == "attention" else None

    def encode(self, raw: Tree, scaled: Tree, real: Tensor) -> Tensor:
        """`scaled` may be what `self.items` has already made of them."""
        features, present = (
            scaled if isinstance(scaled, EncodedItems) else self.items.encode(raw, scaled, real)
        )
        listed = raw["nodes"] if isinstance(raw, dict) else raw
        count = tf.expand_dims(tf.cast(listed.lengths, tf.float32), -1)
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
