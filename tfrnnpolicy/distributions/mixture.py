"""A mixture of normals, for a continuous action that has several right answers."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfrnnpolicy._internal import tensors
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy.distributions.base import ActionDistribution, parameter
from tfrnnpolicy.distributions.categorical import Categorical
from tfrnnpolicy.distributions.normal import DiagonalNormal

_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(9)


class NormalMixture(ActionDistribution):
    """One of K normals is drawn, and then the action from it.

    `mode` is the centre of the component at which the mixture is densest, before any squashing. It never lies
    between components, as the mean may. `entropy` is exact for components that lie apart or coincide, and
    finds the overlap of others by quadrature along their diagonals.

    Args:
        logits: Of the components' weights, `[*batch, K]`.
        components: A `DiagonalNormal` or a `SquashedNormal` of batch shape `[*batch, K]`.
    """

    def __init__(self, logits: Any, components: DiagonalNormal, name: str = "NormalMixture"):
        parameters = dict(locals())
        self._logits = parameter(logits)
        self._components = components
        if not components.batch_shape.is_compatible_with(self._logits.shape):
            raise ValueError(
                f"`components` has the batch shape {components.batch_shape}: expected the shape of `logits`, "
                f"{self._logits.shape}."
            )
        super().__init__(tf.float32, parameters, smooth=False, name=name)

    @classmethod
    def _parameter_properties(cls, dtype: Any, num_classes: int | None = None) -> dict[str, Any]:
        return {
            "logits": tfp.util.ParameterProperties(event_ndims=1),
            "components": tfp.util.BatchedComponentProperties(event_ndims=1),
        }

    @property
    def logits(self) -> Tensor:
        return self._logits

    @property
    def components(self) -> DiagonalNormal:
        return self._components

    def layout(self) -> tuple[list[Any], list[Any]]:
        batch, event = self._components.layout()
        return batch[:-1], event

    def noise_size(self) -> int:
        return 1 + self._components.noise_size()

    def score(self, value: Tensor) -> Tensor:
        scores = self._components.score(tf.expand_dims(value, self._axis))
        return _log_sum_exp(self._weights.log_probs() + scores)

    def from_noise(self, noise: Tensor) -> Tensor:
        which, rest = tf.split(noise, [1, self._components.noise_size()], -1)
        samples = self._components.from_noise(tf.expand_dims(rest, -2))
        return self._chosen(self._weights.from_noise(which), samples)

    @property
    def _weights(self) -> Categorical:
        return Categorical(self._logits)

    @property
    def _axis(self) -> int:
        """Of the components, in a value for each."""
        return -1 - self._components.event_ndims

    def _mode(self) -> Tensor:
        densest = tf.argmax(self._log_density(self._flat(self._components.loc)), -1, tf.int32)
        return self._chosen(densest, self._components.mode())

    def _entropy(self) -> Tensor:
        loc, scale = self._flat(self._components.loc), self._flat(self._components.scale)
        nodes, weights = (
            array.astype("float32").reshape(-1, *[1] * len(loc.shape))
            for array in (_NODES, _WEIGHTS / _WEIGHTS.sum())
        )
        own = tf.reduce_sum(-0.5 * nodes**2 - tf.math.log(scale), -1)
        overlap = tf.reduce_sum(weights[..., 0] * (self._log_density(loc + nodes * scale) - own), 0)
        return tf.reduce_sum(self._weights.probs_parameter() * (self._components.entropy() - overlap), -1)

    def _flat(self, values: Tensor) -> Tensor:
        """`[*batch, K, *event]` as `[*batch, K, entries]`."""
        return tensors.reshape(values, [*self._components.layout()[0], self._components.noise_size()])

    def _log_density(self, points: Tensor) -> Tensor:
        """Of the mixture before squashing, less a constant, at `[..., *batch, P, entries]`."""
        loc, scale = (
            tf.expand_dims(self._flat(x), -3) for x in (self._components.loc, self._components.scale)
        )
        each = tf.reduce_sum(
            -0.5 * tf.square((tf.expand_dims(points, -2) - loc) / scale) - tf.math.log(scale), -1
        )
        return _log_sum_exp(each + tf.expand_dims(self._weights.log_probs(), -2))

    def _chosen(self, index: Tensor, values: Tensor) -> Tensor:
        chosen = self._weights.chosen(index)
        for _ in range(self._components.event_ndims):
            chosen = tf.expand_dims(chosen, -1)
        return tf.reduce_sum(tf.where(chosen, values, 0.0), self._axis)


def _log_sum_exp(values: Tensor) -> Tensor:
    # TensorFlow's own uses IsFinite, which LiteRT lacks.
    largest = tf.stop_gradient(tf.reduce_max(values, -1))
    return largest + tf.math.log(tf.reduce_sum(tf.exp(values - tf.expand_dims(largest, -1)), -1))
