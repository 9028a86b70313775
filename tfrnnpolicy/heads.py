"""From a tower's features to a distribution over actions, and to a value."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfrnnpolicy import tensors
from tfrnnpolicy.distributions import ActionDistribution, Categorical, DiagonalNormal, Joint, SquashedNormal
from tfrnnpolicy.encoders.layers import Style
from tfrnnpolicy.spaces.interface import Interface
from tfrnnpolicy.spaces.spec import Group, Leaf, Spec, leaves
from tfrnnpolicy.tensors import Tensor

# Standard deviations stay between exp(-5) and exp(2), and start at exp(-0.5).
_LOG_SCALE_LOW, _LOG_SCALE_SPAN, _LOG_SCALE_START = -5.0, 7.0, 0.588


class Features(NamedTuple):
    """What a tower makes of `N = B * T` steps."""

    vector: Tensor  # [N, F]
    leading: list[Any]  # [B, T]
    items: Tensor = None  # [N, width, units], the list that a pointer picks from
    present: Tensor = None  # [N, width]


class ValueHead(keras.layers.Layer):
    def __init__(self, style: Style, hidden: list[int]):
        super().__init__(name="value_head")
        self.hidden = [style.dense(units) for units in hidden]
        self.output_layer = keras.layers.Dense(1, kernel_initializer="orthogonal")
        self.built = True

    def value(self, features: Features) -> Tensor:
        """`[B, T]`."""
        return tf.reshape(self.output_layer(_through(self.hidden, features.vector)), features.leading)


class ActionHead(keras.layers.Layer):
    """Gives the parameters of every part of the action from one output layer, or scores a list's items."""

    def __init__(self, interface: Interface, style: Style, hidden: list[int]):
        super().__init__(name="action_head")
        self.interface = interface
        self.hidden = [style.dense(units) for units in hidden]
        # Small outputs, so that training starts from an even policy.
        small = keras.initializers.Orthogonal(0.01)
        if interface.pointer is None:
            self.output_layer = keras.layers.Dense(
                sum(map(_width, leaves(interface.action))), kernel_initializer=small
            )
        else:
            self.query = keras.layers.Dense(2 * style.units, kernel_initializer="orthogonal")
            self.key = keras.layers.Dense(style.units, kernel_initializer="orthogonal")
            self.output_layer = keras.layers.Dense(1, use_bias=False, kernel_initializer=small)
        # Deviations do not depend on the observation. If they did, maximum likelihood would explain the hard
        # states of a log as noise, and clone only the easy ones.
        boxes = [leaf for leaf in leaves(interface.action) if not leaf.discrete]
        self.spreads = [self.add_weight(shape=leaf.shape, initializer="zeros") for leaf in boxes]
        self.built = True

    def distribution(self, features: Features, action_mask: Tensor) -> ActionDistribution:
        """The distribution with batch shape `[B, T]`. `action_mask` is flat, `[B, T, M]`, or None."""
        hidden = _through(self.hidden, features.vector)
        if self.interface.pointer is not None:
            return self._point(hidden, features, action_mask)
        parts = leaves(self.interface.action)
        outputs = tensors.split_axis(self.output_layer(hidden), features.leading)
        parameters = dict(zip(parts, tf.split(outputs, list(map(_width, parts)), -1)))
        discrete = [leaf for leaf in parts if leaf.discrete]
        ends = np.cumsum([0, *map(_width, discrete)]).tolist()
        # Sliced, since LiteRT cannot split booleans.
        runs = [] if action_mask is None else [action_mask[:, :, a:b] for a, b in itertools.pairwise(ends)]
        allowed = dict(zip(discrete, runs))
        spreads = dict(zip([leaf for leaf in parts if not leaf.discrete], self.spreads))

        def build(spec: Spec) -> Any:
            if isinstance(spec, Group):
                return spec.pack({key: build(child) for key, child in spec.children.items()})
            assert isinstance(spec, Leaf)
            if spec.discrete:
                return _categorical(spec, parameters[spec], allowed.get(spec), features.leading)
            return _normal(spec, parameters[spec], spreads[spec], features.leading)

        built = build(self.interface.action)
        return Joint(built) if isinstance(self.interface.action, Group) else built

    def _point(self, hidden: Tensor, features: Features, action_mask: Tensor) -> Categorical:
        slots = tensors.shape(features.present)
        keys = tensors.split_axis(self.key(tensors.merge_axes(features.items)), slots)
        # The query both shifts and scales each key, so that it can ask for "the item that matches".
        shift, gain = tf.split(tf.expand_dims(self.query(hidden), 1), 2, -1)
        scores = self.output_layer(tensors.merge_axes(tf.nn.relu(keys * (1 + gain) + shift)))
        shape = [*features.leading, slots[1]]
        allowed = tf.reshape(features.present, shape)
        if action_mask is not None:
            allowed &= tensors.resize(tf.cast(action_mask, tf.float32), 2, slots[1]) > 0
        return Categorical(tf.reshape(scores, shape), allowed)


def _through(layers: list[Any], values: Tensor) -> Tensor:
    for layer in layers:
        values = layer(values)
    return values


def _width(leaf: Leaf) -> int:
    return int(leaf.choices.sum()) if leaf.discrete else leaf.size


def _categorical(leaf: Leaf, logits: Tensor, allowed: Tensor, leading: list[Any]) -> Categorical:
    widest = int(leaf.choices.max())
    exists = np.arange(widest) < leaf.choices[:, None]
    if not exists.all():
        # Entries with fewer choices are padded to the widest, and the padding is forbidden.
        columns = (np.cumsum(exists) - 1).astype("int32")
        allowed = tf.ones_like(logits) if allowed is None else tf.cast(allowed, tf.float32)
        allowed = (tf.gather(allowed, columns, axis=2) > 0) & exists.reshape(-1)
        logits = tf.gather(logits, columns, axis=2)
    shape = [*leading, *leaf.shape, widest]
    mask = None if allowed is None else tf.reshape(allowed, shape)
    return Categorical(tf.reshape(logits, shape), mask, leaf.low, len(leaf.shape))


def _normal(leaf: Leaf, loc: Tensor, spread: Tensor, leading: list[Any]) -> DiagonalNormal:
    loc = tf.reshape(loc, [*leading, *leaf.shape])
    scale = tf.exp(_LOG_SCALE_LOW + _LOG_SCALE_SPAN * tf.sigmoid(spread + _LOG_SCALE_START)) + tf.zeros_like(
        loc
    )
    has_low, has_high = leaf.low > -1e30, leaf.high < 1e30
    if not (np.isfinite(leaf.low).any() or np.isfinite(leaf.high).any()):
        return DiagonalNormal(loc, scale, len(leaf.shape))
    # An entry with one bound starts just inside it, wherever that is.
    start = np.where(has_low & ~has_high, leaf.low + 1, np.where(has_high & ~has_low, leaf.high - 1, 0))
    return SquashedNormal(loc + start.astype("float32"), scale, leaf.low, leaf.high, len(leaf.shape))
