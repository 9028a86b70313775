"""Losses as pure functions. Each gives a number for every step, `[B, T]`; `masked_mean` reduces them all."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from tfrnnpolicy._internal import tensors
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy.distributions import ActionDistribution, Categorical, parts_of

__all__ = [
    "advantage_weights",
    "approximate_kl",
    "clipped_surrogate",
    "cloning",
    "duelling_q",
    "expectile",
    "greatest_entropy",
    "importance_weights",
    "log_barrier",
    "masked_deviation",
    "masked_mean",
    "sequence_priorities",
    "squared_error",
]


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean of `values`, `[B, T]`, over the steps where `mask`, `[B, T]`, is true; 0 if there are none."""
    values, mask = tf.convert_to_tensor(values), tf.cast(mask, tf.bool)
    if not values.shape.is_compatible_with(mask.shape):
        raise ValueError(
            f"`values` has shape {values.shape} and `mask` {mask.shape}: expected one value for each step. "
            "Reduce any other axes first."
        )
    count = tf.reduce_sum(tf.cast(mask, values.dtype))
    return tf.reduce_sum(tf.where(mask, values, tf.zeros((), values.dtype))) / tf.maximum(count, 1)


def masked_deviation(values: Tensor, mask: Tensor) -> Tensor:
    """The standard deviation of `values`, `[B, T]`, where `mask` is true. It has no gradient."""
    values = tf.stop_gradient(values)
    return tf.sqrt(masked_mean(tf.square(values - masked_mean(values, mask)), mask))


def clipped_surrogate(log_ratio: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """`-min(r * A, clip(r, 1 - clip, 1 + clip) * A)`, where `r = exp(log_ratio)`."""
    ratio = tf.exp(log_ratio)
    return -tf.minimum(ratio * advantages, tf.clip_by_value(ratio, 1 - clip, 1 + clip) * advantages)


def importance_weights(log_ratio: Tensor, limit: float = 10.0) -> Tensor:
    """`min(exp(log_ratio), limit)`, without a gradient."""
    return advantage_weights(log_ratio, 1.0, limit)


def approximate_kl(log_ratio: Tensor) -> Tensor:
    """`r - 1 - log(r)`: never negative, and on average the KL from the policy that acted."""
    return tf.math.expm1(log_ratio) - log_ratio


def squared_error(predictions: Tensor, targets: Tensor) -> Tensor:
    """`(prediction - target)**2 / 2`. No gradient reaches the targets."""
    return 0.5 * tf.square(predictions - tf.stop_gradient(targets))


def expectile(predictions: Tensor, targets: Tensor, level: float) -> Tensor:
    """`squared_error`, weighted by `2 * level` where the target is higher and `2 * (1 - level)` elsewhere."""
    return 2 * tf.where(targets > predictions, level, 1 - level) * squared_error(predictions, targets)


def advantage_weights(advantages: Tensor, beta: float, limit: float) -> Tensor:
    """`min(exp(beta * A), limit)`, without overflow and without a gradient."""
    return tf.stop_gradient(tf.exp(tf.minimum(beta * advantages, tf.math.log(limit))))


def log_barrier(distribution: ActionDistribution) -> Tensor:
    """`-mean(log p[allowed])`, summed over the action's discrete parts (Agarwal et al. 2021).

    Its pull on a logit does not fade as that choice becomes unlikely, as the entropy's does.
    """
    parts = [part for part in parts_of(distribution) if isinstance(part, Categorical)]
    if not parts:
        return tf.zeros(distribution.layout()[0])
    return -_weighted_scores([part.log_probs() for part in parts], [part.even_probs() for part in parts])


def greatest_entropy(distribution: ActionDistribution) -> Tensor:
    """The entropy of choosing evenly among the allowed choices, summed over the action's discrete parts."""
    parts = [part for part in parts_of(distribution) if isinstance(part, Categorical)]
    counts = [tf.reduce_sum(tf.cast(part.allowed(), tf.float32), -1) for part in parts]
    return sum(
        (part.sum_event(tf.math.log(n)) for part, n in zip(parts, counts)), tf.zeros(distribution.layout()[0])
    )


def duelling_q(value: Tensor, advantages: ActionDistribution, actions: Tree) -> Tensor:
    """`Q = V + A[action] - mean(A[allowed])`, summed over the action's parts. `A` is each part's logits."""
    parts = parts_of(advantages)
    chosen = [
        tf.cast(part.chosen(action), tf.float32) for part, action in zip(parts, tf.nest.flatten(actions))
    ]
    weights = [one_hot - part.even_probs() for part, one_hot in zip(parts, chosen)]
    return value + _weighted_scores([part.logits for part in parts], weights)


def sequence_priorities(errors: Tensor, mask: Tensor, mix: float) -> Tensor:
    """`mix * max |error| + (1 - mix) * mean |error|` over each row's counted steps, `[B]`."""
    sizes = tensors.where(mask, tf.abs(errors), 0)
    mean = tf.reduce_sum(sizes, 1) / tf.maximum(tf.reduce_sum(tf.cast(mask, tf.float32), 1), 1)
    return mix * tf.reduce_max(sizes, 1) + (1 - mix) * mean


def cloning(distribution: ActionDistribution, actions: Tree, mask: Tensor) -> Tensor:
    """`-log_prob(action)`, and 0 outside `mask`, where a stand-in action may be a forbidden one."""
    return tf.where(mask, -distribution.score(actions), 0.0)


def _weighted_scores(scores: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
    """The sum of `score * weight` over every choice of every discrete part, each `[B, T, ..., n]`."""
    products = [score * tf.cast(weight, tf.float32) for score, weight in zip(scores, weights)]
    return sum(tf.reduce_sum(product, list(range(2, len(product.shape)))) for product in products)
