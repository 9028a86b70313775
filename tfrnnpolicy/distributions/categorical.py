"""Independent categorical choices with a mask: Discrete, MultiDiscrete and MultiBinary actions."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfrnnpolicy._internal import tensors
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy.distributions.base import ActionDistribution, check_event_ndims, check_shape, parameter, read

# Logits are clipped to this, so that differences between them stay finite.
_HUGE = 1e37


class Categorical(ActionDistribution):
    """One or more categorical choices. A forbidden choice has probability exactly 0, whatever its logit.

    Args:
        logits: `[*batch, *event, n]`.
        mask: Like `logits`, true where a choice is allowed. Where nothing is allowed, as on a final
            observation, the first choice stands in, so that every result stays finite.
        start: The value of each first choice: an int, or `[*event]`.
        event_ndims: The number of event axes: 0 for Discrete, 1 for a flat MultiDiscrete.
    """

    def __init__(
        self, logits: Any, mask: Any = None, start: Any = 0, event_ndims: int = 0, name: str = "Categorical"
    ):
        parameters = dict(locals())
        self._logits = parameter(logits)
        self._mask = mask if mask is None or isinstance(mask, tf.Variable) else tf.cast(mask, tf.bool)
        self._start = tf.cast(start, tf.int32)
        self._event_ndims = check_event_ndims(event_ndims, "logits", self._logits, 1)
        if self._mask is not None and not self._mask.shape.is_compatible_with(self._logits.shape):
            raise ValueError(
                f"`mask` has shape {self._mask.shape}: expected that of `logits`, {self._logits.shape}."
            )
        super().__init__(tf.int32, parameters, smooth=False, name=name)

    @classmethod
    def _parameter_properties(cls, dtype: Any, num_classes: int | None = None) -> dict[str, Any]:
        per_choice = tfp.util.ParameterProperties(event_ndims=lambda self: self.event_ndims + 1)
        return {
            "logits": per_choice,
            "mask": per_choice,
            "start": tfp.util.ParameterProperties(event_ndims=None),
        }

    @property
    def logits(self) -> Tensor:
        """The logits as given, those of forbidden choices too."""
        return self._logits

    @property
    def mask(self) -> Tensor:
        return self._mask

    @property
    def start(self) -> Tensor:
        return self._start

    @property
    def event_ndims(self) -> int:
        return self._event_ndims

    def probs_parameter(self) -> Tensor:
        """The probability of each choice, `[*batch, *event, n]`."""
        return self._or(tf.exp(self.log_probs()), 0.0)

    def logits_parameter(self) -> Tensor:
        """The log-probability of each choice, `[*batch, *event, n]`; -inf where forbidden."""
        return self._or(self.log_probs(), -np.inf)

    def even_probs(self) -> Tensor:
        """Equal probabilities for the allowed choices, `[*batch, *event, n]`."""
        allowed = tf.cast(self.allowed(), tf.float32)
        return allowed / tf.reduce_sum(allowed, -1, keepdims=True)

    def epsilon_greedy(self, epsilon: Tensor) -> Categorical:
        """The mode, or with probability `epsilon` any allowed choice. `epsilon` is `[B]`."""
        epsilon = tf.reshape(epsilon, [-1] + [1] * (len(self._logits.shape) - 1))
        best = tf.cast(self.chosen(self._mode()), tf.float32)
        probs = (1 - epsilon) * best + epsilon * self.even_probs()
        return Categorical(tf.math.log(tf.maximum(probs, 1e-30)), probs > 0, self._start, self._event_ndims)

    def _numbers(self) -> Tensor:
        return tf.range(tensors.shape(self._logits)[-1])

    def allowed(self) -> Tensor:
        """Booleans like `logits`, with at least one true choice."""
        if self._mask is None:
            return tf.ones_like(self._logits, tf.bool)
        mask = read(self._mask, tf.bool)
        nothing = tf.reduce_max(tf.cast(mask, tf.float32), -1, keepdims=True) < 1
        return mask | (nothing & (self._numbers() < 1))

    def _or(self, values: Tensor, forbidden: float) -> Tensor:
        return values if self._mask is None else tf.where(self.allowed(), values, forbidden)

    def log_probs(self) -> Tensor:
        """Like `logits_parameter`, but finite everywhere: 0 where forbidden."""
        logits = self._or(tf.clip_by_value(read(self._logits), -_HUGE, _HUGE), -2 * _HUGE)
        # Not log_softmax, which LiteRT and ONNX Runtime evaluate less precisely or over other axes.
        shifted = logits - tf.stop_gradient(tf.reduce_max(logits, -1, keepdims=True))
        return self._or(shifted - tf.math.log(tf.reduce_sum(tf.exp(shifted), -1, keepdims=True)), 0.0)

    def chosen(self, value: Tensor) -> Tensor:
        """One-hot booleans, `[..., n]`; all false for a value outside the space."""
        index = value - tf.cast(self._start, value.dtype)
        return tf.equal(tf.expand_dims(index, -1), tf.cast(self._numbers(), value.dtype))

    def layout(self) -> tuple[list[Any], list[Any]]:
        sizes = tensors.shape(self._logits)[:-1]
        return sizes[: len(sizes) - self._event_ndims], sizes[len(sizes) - self._event_ndims :]

    def score(self, value: Tensor) -> Tensor:
        chosen = self.chosen(value) if self._mask is None else self.chosen(value) & self.allowed()
        picked = tf.reduce_sum(tf.where(chosen, self.log_probs(), 0.0), -1)
        possible = tf.reduce_sum(tf.cast(chosen, tf.float32), -1) > 0
        return self.sum_event(tf.where(possible, picked, -np.inf))

    def from_noise(self, noise: Tensor) -> Tensor:
        probs = self.probs_parameter()
        reached = (tf.cumsum(probs, -1) > tf.expand_dims(self.as_event(noise), -1)) & (probs > 0)
        # The first choice reached; if rounding leaves none, the likeliest. Never one of probability 0.
        rank = tf.cast(tensors.shape(probs)[-1] + 1 - self._numbers(), tf.float32)
        return self._best(tf.where(reached, rank, probs))

    def _mode(self) -> Tensor:
        return self._best(read(self._logits))

    def _best(self, scores: Tensor) -> Tensor:
        """The allowed choice with the highest score, even if the scores are NaN or -inf."""
        if self._mask is not None:
            scores = self._or(tf.where(scores > -_HUGE, scores, -_HUGE), -2 * _HUGE)
        return tf.argmax(scores, -1, tf.int32) + self._start

    def _entropy(self) -> Tensor:
        return self.sum_event(-tf.reduce_sum(self.probs_parameter() * self.log_probs(), -1))

    def kl_to(self, other: Categorical) -> Tensor:
        ours, theirs = (tensors.shape(one.logits) for one in (self, other))
        check_shape("The second distribution's `logits`", theirs, ours, "those of the first")
        terms = self.probs_parameter() * (self.log_probs() - other.log_probs())
        return self.sum_event(tf.reduce_sum(tf.where(self.allowed() & ~other.allowed(), np.inf, terms), -1))
