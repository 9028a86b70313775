"""How IQL and SAC improve on a log's actions without trusting their critic far from those."""

from __future__ import annotations

import tensorflow as tf

from tfrnnpolicy import losses
from tfrnnpolicy.distributions import ActionDistribution
from tfrnnpolicy.toolkit import Batch

# The defaults of IQL's settings of these names, which SAC uses too.
BETA, MAX_WEIGHT, Q_WEIGHT, Q_MARGIN = 2.0, 20.0, 5.0, 0.35


def weighted_cloning(
    policy: ActionDistribution, batch: Batch, advantages: tf.Tensor, beta: float, max_weight: float
) -> tuple[tf.Tensor, tf.Tensor]:
    """Clones most the actions that were better than others after the same history.

    Returns:
        The loss `[B, T]`, and the deviation of the `advantages`, `[B, T]`, by which those were scaled.
    """
    mask, advantages = batch["loss_mask"], tf.stop_gradient(advantages)
    advantages -= losses.masked_mean(advantages, mask)
    typical = losses.masked_deviation(advantages, mask) + 1e-6
    weights = losses.advantage_weights(advantages / typical, beta, max_weight)
    return weights / losses.masked_mean(weights, mask) * losses.cloning(
        policy, batch["actions"], mask
    ), typical


def shortfall(lead: tf.Tensor, mask: tf.Tensor, margin: float) -> tf.Tensor:
    """By how much the policy's `lead` in Q over each logged action, `[B, T]`, falls short of a margin.

    Q is a guess far from the data, so it is raised no further than that. The margin is in deviations of the
    lead within each sequence. Where the policy already does what a sequence did, as in its own episodes or an
    expert's, that sequence cannot show what another action would do, and its margin vanishes.
    """
    counted = tf.cast(mask, tf.float32)

    def sequence_means(values: tf.Tensor) -> tf.Tensor:
        total = tf.reduce_sum(tf.where(mask, values, 0.0), 1, keepdims=True)
        return total / tf.maximum(tf.reduce_sum(counted, 1, keepdims=True), 1.0)

    fixed = tf.stop_gradient(lead)
    return tf.nn.relu(margin * tf.sqrt(sequence_means(tf.square(fixed - sequence_means(fixed)))) - lead)
