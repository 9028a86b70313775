"""Losses as pure functions. Each gives a number for every step, `[B, T]`; `masked_mean` reduces them all."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tfrnnpolicy import tensors
from tfrnnpolicy.distributions import ActionDistribution, Categorical
from tfrnnpolicy.distributions.joint import parts_of
from tfrnnpolicy.tensors import Tensor


class Losses(NamedTuple):
    """What a learner makes of a batch."""

    terms: dict[str, Tensor]  # everything that is minimised or logged, each [B, T]
    mask: Tensor  # the steps that count, [B, T]
    priorities: Tensor = None  # for a prioritised replay, [B]


def clipped_surrogate(log_ratio: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """`-min(r * A, clip(r, 1 - clip, 1 + clip) * A)`, where `r = exp(log_ratio)`."""
    ratio = tf.exp(log_ratio)
    return -tf.minimum(ratio * advantages, tf.clip_by_value(ratio, 1 - clip, 1 + clip) * advantages)


def approximate_kl(log_ratio: Tensor) -> Tensor:
    """`r - 1 - log(r)`: never negative, and on average the KL from the policy that acted."""
    return tf.math.expm1(log_ratio) - log_ratio


def squared_error(predictions: Tensor, targets: Tensor) -> Tensor:
    """`(prediction - target)**2 / 2`. No gradient reaches the targets."""
    return 0.5 * tf.square(predictions - tf.stop_gradient(targets))


def advantage_weights(advantages: Tensor, beta: float, limit: float) -> Tensor:
    """`min(exp(beta * A), limit)`, without overflow and without a gradient."""
    return tf.stop_gradient(tf.exp(tf.minimum(beta * advantages, tf.math.log(limit))))


def weighted_scores(scores: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
    """The sum of `score * weight` over every choice of every discrete part, each `[B, T, ..., n]`."""
    products = [score * tf.cast(weight, tf.float32) for score, weight in zip(scores, weights)]
    return sum(tf.reduce_sum(product, list(range(2, len(product.shape)))) for product in products)


def uniform_probs(part: Categorical) -> Tensor:
    """Equal probabilities for the allowed choices, `[B, T, ..., n]`."""
    allowed = tf.cast(part._allowed(), tf.float32)
    return allowed / tf.reduce_sum(allowed, -1, keepdims=True)


def log_barrier(distribution: ActionDistribution) -> Tensor:
    """`-mean(log p[allowed])`, summed over the action's discrete parts (Agarwal et al. 2021).

    Its pull on a logit does not fade as that choice becomes unlikely, as the entropy's does.
    """
    parts = [part for part in parts_of(distribution) if isinstance(part, Categorical)]
    return -weighted_scores([part._log_probs() for part in parts], [uniform_probs(part) for part in parts])


def duelling_q(value: Tensor, parts: Sequence[Categorical], actions: Sequence[Tensor]) -> Tensor:
    """`Q = V + A[action] - mean(A[allowed])`, summed over the action's parts. `A` is the logits."""
    weights = [tf.cast(part._chosen(a), tf.float32) - uniform_probs(part) for part, a in zip(parts, actions)]
    return value + weighted_scores([part.logits for part in parts], weights)


def epsilon_greedy(part: Categorical, epsilon: Tensor) -> Categorical:
    """The best allowed choice, or with probability `epsilon`, `[B]`, any allowed one."""
    epsilon = tf.reshape(epsilon, [-1] + [1] * (len(part.logits.shape) - 1))
    probs = (1 - epsilon) * tf.cast(part._chosen(part._mode()), tf.float32) + epsilon * uniform_probs(part)
    return Categorical(tf.math.log(tf.maximum(probs, 1e-30)), probs > 0, part.start, part.event_ndims)


def sequence_priorities(errors: Tensor, mask: Tensor, mix: float) -> Tensor:
    """`mix * max |error| + (1 - mix) * mean |error|` over each row's counted steps, `[B]`."""
    sizes = tensors.where(mask, tf.abs(errors), 0)
    mean = tf.reduce_sum(sizes, 1) / tf.maximum(tf.reduce_sum(tf.cast(mask, tf.float32), 1), 1)
    return mix * tf.reduce_max(sizes, 1) + (1 - mix) * mean


def cloning(distribution: ActionDistribution, actions: Any, mask: Tensor) -> Tensor:
    """`-log_prob(action)`, and 0 outside `mask`, where a stand-in action may be a forbidden one."""
    return tf.where(mask, -distribution._score(actions), 0.0)
