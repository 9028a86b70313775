"""Layers through which a list's items, or a graph's nodes, hear of each other."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tfrnnpolicy._internal import tensors
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy._internal.trees import Padded
from tfrnnpolicy.cores.blocks import FeedForward, linear, normalize
from tfrnnpolicy.encoders.base import Style


class SelfAttention(keras.layers.Layer):
    """A pre-norm Transformer block without positions, so that the items' order means nothing."""

    def __init__(self, style: Style):
        super().__init__()
        self.heads = math.gcd(style.units, 4)
        self.project, self.mix = linear(3 * style.units), linear(style.units)
        self.feed_forward = FeedForward(style.units)
        self.built = True

    def attend(self, items: Tensor, present: Tensor) -> Tensor:
        """Maps `[N, width, units]` to the same. `present`, `[N, width]`, marks the slots that are heard."""
        count, width, units = tensors.shape(items)
        flat, size = tensors.merge_axes(items), units // self.heads
        queries, keys, contents = (
            tf.transpose(tf.reshape(part, [count, width, self.heads, size]), [0, 2, 1, 3])
            for part in tf.split(self.project(normalize(flat)), 3, -1)
        )
        scores = tf.matmul(queries, keys, transpose_b=True) * size**-0.5
        unheard = tf.reshape(tf.where(present, 0.0, -1e30), [count, 1, 1, width])
        attended = tf.nn.softmax(scores + unheard) @ contents
        flat += self.mix(tf.reshape(tf.transpose(attended, [0, 2, 1, 3]), [-1, units]))
        return tensors.split_axis(self.feed_forward(flat), [count, width])


class Links:
    """The edges of N graphs as those of one, whose nodes are the `N * width` slots.

    Args:
        links: `[N, edges, 2]`, from and to.
        slots: `[N, width]`.
        features: `[N, edges, units]`, or None.
    """

    def __init__(self, links: Padded, slots: Sequence[Any], features: Tensor):
        count, width = slots
        edges = tensors.shape(links.values)[1]
        self.nodes = count * width
        self.real = tf.reshape(tf.range(edges) < tf.expand_dims(links.lengths, -1), [-1])
        # Kept in range, since a served row may be invalid and must not reach into its neighbour.
        within = tf.minimum(tf.maximum(links.values, 0), width - 1)
        ends = within + tf.reshape(tf.range(count) * width, [-1, 1, 1])
        self.sources, self.targets = (tf.reshape(ends[:, :, side], [-1]) for side in range(2))
        self.features = None if features is None else tensors.merge_axes(tensors.resize(features, 1, edges))

    def gathered(self, messages: Tensor, receivers: Tensor) -> Tensor:
        """Each node's mean message, and the logarithm of one more than their count."""
        counted = tensors.where(self.real, tf.concat([messages, tf.ones_like(messages[:, :1])], -1), 0)
        sums = tf.math.unsorted_segment_sum(counted, receivers, self.nodes)
        return tf.concat([sums[:, :-1] / tf.maximum(sums[:, -1:], 1), tf.math.log(1 + sums[:, -1:])], -1)


class MessageRound(keras.layers.Layer):
    """Each node hears from those at the other end of its edges, with other weights for each direction."""

    def __init__(self, style: Style, *, has_features: bool):
        super().__init__()
        width = max(style.units // 2, 1)
        self.send = linear(2 * width)
        self.along = linear(2 * width) if has_features else None
        self.update, self.output_layer = style.dense(), linear(style.units, 0.5)
        self.built = True

    def pass_on(self, nodes: Tensor, links: Links) -> Tensor:
        """Maps `[nodes, units]` to the same, at a cost that is linear in the nodes and in the edges."""
        sent = tf.split(self.send(nodes), 2, -1)
        added = [0.0, 0.0] if self.along is None else tf.split(self.along(links.features), 2, -1)
        ways = ((links.sources, links.targets), (links.targets, links.sources))
        heard = [
            links.gathered(tf.nn.relu(tf.gather(part, senders) + extra), receivers)
            for part, extra, (senders, receivers) in zip(sent, added, ways)
        ]
        return nodes + self.output_layer(self.update(tf.concat([nodes, *heard], -1)))
