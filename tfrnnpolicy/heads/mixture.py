"""A head for demonstrations with several right answers."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfrnnpolicy._internal import checks, tensors
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy.distributions import ActionDistribution, Joint, NormalMixture
from tfrnnpolicy.heads.base import Features, Head, HeadSpec, small_output, through
from tfrnnpolicy.heads.independent import categorical, mask_of_each, normal, width
from tfrnnpolicy.spaces import dense
from tfrnnpolicy.spaces.spec import Group, Leaf, leaves


@keras.saving.register_keras_serializable("tfrnnpolicy")
class Mixture(Head):
    """A mixture of normals for each Box of the action, and as in `Independent` a categorical for the rest.

    Args:
        components: The normals in each mixture.
    """

    def __init__(self, components: int = 5, **kwargs: Any):
        super().__init__(**kwargs)
        self.components = checks.whole("components", components, "normals")

    def create(self, spec: HeadSpec) -> None:
        if all(leaf.discrete for leaf in leaves(spec.action)):
            raise ValueError(
                f"`Mixture` needs a continuous action, got {spec.action_space}, whose categorical can "
                "already have several modes. Leave `action_head` out."
            )
        self.action = spec.action
        self.hidden = spec.hidden_layers()
        self.output_layer = small_output(sum(map(self._width, leaves(spec.action))))

    def distribution(self, features: Features, action_mask: Tensor) -> ActionDistribution:
        parts = leaves(self.action)
        outputs = tensors.split_axis(self.output_layer(through(self.hidden, features.flat)), features.leading)
        parameters = dict(zip(parts, tf.split(outputs, list(map(self._width, parts)), -1)))
        allowed = mask_of_each([leaf for leaf in parts if leaf.discrete], action_mask)

        def part(leaf: Leaf, _: Tree) -> ActionDistribution:
            if leaf.discrete:
                return categorical(leaf, parameters[leaf], allowed.get(leaf), features.leading)
            count, shape = self.components, [*features.leading, self.components, *leaf.shape]
            logits, loc, deviation = tf.split(
                parameters[leaf], [count, count * leaf.size, count * leaf.size], -1
            )
            # Components that started alike would get the same gradients, and stay alike.
            apart = np.linspace(-1, 1, count + 2, dtype="float32")[1:-1].repeat(leaf.size)
            loc, deviation = tf.reshape(loc + apart, shape), tf.reshape(deviation, shape)
            return NormalMixture(logits, normal(leaf, loc, deviation, features.action_scale))

        built = dense.map_leaves(part, self.action, dense.default_sample(self.action))
        return Joint(built) if isinstance(self.action, Group) else built

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "components": self.components}

    def _width(self, leaf: Leaf) -> int:
        return width(leaf) if leaf.discrete else self.components * (1 + 2 * leaf.size)
