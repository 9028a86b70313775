"""The default head: every part of the action is drawn by itself."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfrnnpolicy._internal import framework, tensors
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy.distributions import ActionDistribution, Categorical, DiagonalNormal, Joint, SquashedNormal
from tfrnnpolicy.encoders.action_scale import ActionScale
from tfrnnpolicy.heads.base import Features, Head, HeadSpec, small_output, through
from tfrnnpolicy.spaces import dense
from tfrnnpolicy.spaces.spec import Group, Leaf, leaves

# In an action's own units, standard deviations stay between exp(-5) and exp(2), and start at exp(-0.5).
_LOG_SCALE_LOW = -5.0
_LOG_SCALE_SPAN = 7.0
_LOG_SCALE_START = 0.588


@keras.saving.register_keras_serializable("tfrnnpolicy")
class Independent(Head):
    """A categorical for each discrete entry of the action and a normal for each continuous one.

    Args:
        state_dependent_deviation: Whether the normals' deviations are computed from the features. By default
            they are plain weights: otherwise cloning can explain a log's hard states as noise, and copy only
            the easy ones.
    """

    def __init__(self, *, state_dependent_deviation: bool = False, **kwargs: Any):
        super().__init__(**kwargs)
        self.state_dependent_deviation = bool(state_dependent_deviation)

    def create(self, spec: HeadSpec) -> None:
        self.action = spec.action
        self.hidden = spec.hidden_layers()
        self.output_layer = small_output(sum(map(width, leaves(spec.action))))
        boxes = [leaf for leaf in leaves(spec.action) if not leaf.discrete]
        self.deviations = [self.add_weight(shape=leaf.shape, initializer="zeros") for leaf in boxes]
        self.deviation_layers = []
        if self.state_dependent_deviation:
            if not boxes:
                raise ValueError(
                    f"`state_dependent_deviation` needs a continuous action, got {spec.action_space}. "
                    "Leave it out."
                )
            self.deviation_layers = [small_output(leaf.size, use_bias=False) for leaf in boxes]

    def distribution(self, features: Features, action_mask: Tensor) -> ActionDistribution:
        hidden = through(self.hidden, features.flat)
        parts = leaves(self.action)
        outputs = tensors.split_axis(self.output_layer(hidden), features.leading)
        parameters = dict(zip(parts, tf.split(outputs, list(map(width, parts)), -1)))
        allowed = mask_of_each([leaf for leaf in parts if leaf.discrete], action_mask)
        boxes = [leaf for leaf in parts if not leaf.discrete]

        def part(leaf: Leaf, _: Tree) -> ActionDistribution:
            if leaf.discrete:
                return categorical(leaf, parameters[leaf], allowed.get(leaf), features.leading)
            shape = [*features.leading, *leaf.shape]
            deviation = self.deviations[boxes.index(leaf)]
            if self.state_dependent_deviation:
                deviation = deviation + tf.reshape(self.deviation_layers[boxes.index(leaf)](hidden), shape)
            return normal(leaf, tf.reshape(parameters[leaf], shape), deviation, features.action_scale)

        built = dense.map_leaves(part, self.action, dense.default_sample(self.action))
        return Joint(built) if isinstance(self.action, Group) else built

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "state_dependent_deviation": self.state_dependent_deviation}


def cap_deviations(head: Head, most: float) -> bool:
    """Lowers the standard deviations that a built-in head holds as weights to `most`, in its own units.

    Returns:
        Whether it holds any.
    """
    share = (math.log(most) - _LOG_SCALE_LOW) / _LOG_SCALE_SPAN
    cap = math.log(share / (1 - share)) - _LOG_SCALE_START
    weights = [
        weight
        for layer in framework.sublayers(head)
        if type(layer).__module__.startswith("tfrnnpolicy.")
        for weight in [*getattr(layer, "deviations", ()), getattr(layer, "deviation", None)]
        if weight is not None
    ]
    for weight in weights:
        weight.assign(np.minimum(weight.numpy(), cap))
    return bool(weights)


def width(leaf: Leaf) -> int:
    return int(leaf.choices.sum()) if leaf.discrete else leaf.size


def mask_of_each(discrete: list[Leaf], action_mask: Tensor) -> dict[Leaf, Tensor]:
    if action_mask is None:
        return {}
    ends = np.cumsum([0, *map(width, discrete)]).tolist()
    # Sliced, since LiteRT cannot split booleans.
    return {leaf: action_mask[:, :, a:b] for leaf, (a, b) in zip(discrete, itertools.pairwise(ends))}


def categorical(leaf: Leaf, logits: Tensor, allowed: Tensor, leading: Sequence[Any]) -> Categorical:
    widest = int(leaf.choices.max())
    exists = np.arange(widest) < leaf.choices[:, None]
    if not exists.all():
        # Entries with fewer choices are padded to the widest, and the padding is forbidden.
        columns = (np.cumsum(exists) - 1).astype("int32")
        allowed = tf.ones_like(logits) if allowed is None else tf.cast(allowed, tf.float32)
        allowed = (tf.gather(allowed, columns, axis=len(leading)) > 0) & exists.reshape(-1)
        logits = tf.gather(logits, columns, axis=len(leading))
    shape = [*leading, *leaf.shape, widest]
    mask = None if allowed is None else tf.reshape(allowed, shape)
    return Categorical(tensors.reshape(logits, shape), mask, leaf.low, len(leaf.shape))


def normal(leaf: Leaf, loc: Tensor, deviation: Tensor, action_scale: ActionScale) -> DiagonalNormal:
    has_low, has_high = leaf.low > -1e30, leaf.high < 1e30
    # An entry with one bound starts just inside it, wherever that is.
    start = np.where(has_low & ~has_high, leaf.low + 1, np.where(has_high & ~has_low, leaf.high - 1, 0))
    centre, size, squash = action_scale.units(leaf, start)
    # Where tanh spreads the normal over the bounds, that already gives it its units.
    centre, size = tf.where(squash, 0.0, centre), tf.where(squash, 1.0, size)
    loc = centre + size * loc
    scale = size * tf.exp(_LOG_SCALE_LOW + _LOG_SCALE_SPAN * tf.sigmoid(deviation + _LOG_SCALE_START))
    scale += tf.zeros_like(loc)
    if not (np.isfinite(leaf.low).any() or np.isfinite(leaf.high).any()):
        return DiagonalNormal(loc, scale, len(leaf.shape))
    return SquashedNormal(loc, scale, leaf.low, leaf.high, len(leaf.shape), squash=squash)
