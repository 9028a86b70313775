"""Proximal policy optimisation (Schulman et al. 2017) over sequences."""

from __future__ import annotations

import math

import keras
import numpy as np
import tensorflow as tf

from tfrnnpolicy import losses, returns
from tfrnnpolicy.cores import Transformer
from tfrnnpolicy.distributions import ActionDistribution
from tfrnnpolicy.toolkit import (
    Arrays,
    Batch,
    Gradients,
    Losses,
    Muon,
    Number,
    OnPolicyLearner,
    Policy,
    Setting,
    Unrolled,
)

# Once every episode goes equally well, advantages are only the critic's noise. Blown up to unit size, they
# would walk a solved policy away from its solution. This is in units where returns are about 1.
_LEAST_DEVIATION = 0.1
_ADAM_RATE, _MUON_RATE, _TRANSFORMER_RATE = 1e-3, 5e-3, 2.5e-3
# The default bonus rises as the entropy falls below this share of its greatest, and is full after the ramp.
_SETTLING, _RAMP = 0.55, 0.1
_LEAST_BONUS, _MOST_BONUS = 0.003, 0.1


@keras.saving.register_keras_serializable("tfrnnpolicy")
class PPO(OnPolicyLearner):
    """On-policy learning from envs.

    Args:
        policy: The policy to train.
        discount: The discount per step.
        gae_lambda: The trace of generalised advantage estimation.
        clip: How far the probability ratio may move from 1.
        entropy_weight: The weight of the entropy bonus. By default 0.003, and up to 0.1 while discrete
            choices are settling; both fall to 0 over each call to `fit`.
        barrier_weight: The weight of `-mean(log p)` over the allowed discrete choices. Unlike the entropy
            bonus, it brings back a choice that has become very unlikely.
        value_weight: The weight of the value loss.
        target_kl: A rollout's updates stop once a batch's KL passes 1.5 times this. None never stops.
        scale_rewards: Whether to divide rewards by the running deviation of the discounted return.
        warmup_rollouts: If the policy was trained before, by `BC` say, only its value learns for this many
            rollouts, and the learning rate then rises over twice as many, so that it keeps what it knows.
        learning_rate: If given, the optimiser is Adam. By default a new policy of built-in layers gets
            `Muon`, at a rate that suits its core and width, and any other Adam at 0.001.
        rollout_length: As in `OnPolicyLearner`, like the remaining arguments.
    """

    batch_fields = ("log_prob", "advantages", "value_targets")
    _optimizer_choices = (keras.optimizers.Adam, Muon)

    discount = Setting.number(0, 1)
    gae_lambda = Setting.number(0, 1)
    clip = Setting.number(0)
    entropy_weight = Setting.number(0, optional=True)
    barrier_weight = Setting.number(0)
    value_weight = Setting.number(0)
    target_kl = Setting.number(0, optional=True)
    scale_rewards = Setting.flag()
    warmup_rollouts = Setting.whole("rollouts", 0)

    def __init__(
        self,
        policy: Policy,
        *,
        rollout_length: int = 128,
        update_epochs: int = 3,
        overlap: bool = False,
        discount: Number = 0.98,
        gae_lambda: Number = 0.85,
        clip: Number = 0.2,
        entropy_weight: Number | None = None,
        barrier_weight: Number = 0.001,
        value_weight: Number = 1.0,
        target_kl: Number | None = 0.05,
        scale_rewards: bool = True,
        warmup_rollouts: int = 4,
        learning_rate: Number | None = None,
        learning_rate_schedule: str = "linear",
        max_gradient_norm: Number | None = 0.5,
        name: str | None = None,
    ):
        super().__init__(
            policy,
            rollout_length=rollout_length,
            update_epochs=update_epochs,
            overlap=overlap,
            learning_rate=_ADAM_RATE if learning_rate is None else learning_rate,
            learning_rate_schedule=learning_rate_schedule,
            max_gradient_norm=max_gradient_norm,
            name=name,
        )
        self.discount = discount
        self.gae_lambda = gae_lambda
        self.clip = clip
        self.entropy_weight = entropy_weight
        self.barrier_weight = barrier_weight
        self.value_weight = value_weight
        self.target_kl = target_kl
        self.scale_rewards = scale_rewards
        self.warmup_rollouts = warmup_rollouts
        self._warmup_left = self.add_weight(shape=(), initializer="zeros", dtype="int64", trainable=False)
        if learning_rate is None and policy.network.is_built_in and not policy.is_trained:
            self._optimizer_class = Muon
            rate = _TRANSFORMER_RATE if isinstance(policy.core, Transformer) else _MUON_RATE
            self.learning_rate = rate * math.sqrt(64 / max(getattr(policy.core, "units", 64), 64))
            self.compile()

    def chosen_settings(self) -> str:
        entropy = (
            ", and the entropy's weight follows how far the policy has settled"
            if self.entropy_weight is None
            else ""
        )
        optimizer = type(self.optimizer).__name__
        return f"The optimiser is {optimizer} at a rate of {self.learning_rate:.2g}{entropy}."

    def process_rollout(self, rollout: Arrays) -> Arrays:
        self._count_down_warmup()
        rewards = self.scaled_rewards(rollout, self.discount) if self.scale_rewards else rollout["rewards"]
        ended = rollout["terminated"] | rollout["truncated"]
        advantages = returns.generalized_advantages(
            rewards,
            rollout["value"],
            rollout["next_value"],
            ended,
            self.discount,
            self.gae_lambda,
            rollout["mask"],
        )
        least_deviation = _LEAST_DEVIATION if self.scale_rewards else 0.0
        return {
            "advantages": self.standardized(advantages, rollout["mask"], least_deviation),
            "value_targets": advantages + rollout["value"],
            "remaining": np.full(advantages.shape, 1 - self.progress),
        }

    def compute_losses(self, batch: Batch, outputs: Unrolled) -> Losses:
        distribution = outputs.distribution.given(batch["actions"])
        entropy = distribution.entropy()
        # With `overlap` an older policy acted. The ratio is then clipped around the one that these updates
        # began with, and weighted by how much likelier that makes the action (Hilton et al. 2022).
        proximal = batch.get("proximal_log_prob", batch["log_prob"])
        advantages = batch["advantages"] * losses.importance_weights(proximal - batch["log_prob"])
        log_ratio = tf.where(batch["loss_mask"], distribution.score(batch["actions"]) - proximal, 0.0)
        return (
            Losses()
            .add("policy_loss", losses.clipped_surrogate(log_ratio, advantages, self.clip))
            .add("value_loss", losses.squared_error(outputs.value, batch["value_targets"]), self.value_weight)
            .add("entropy", entropy, -self._entropy_weight(batch, distribution, entropy))
            .add("barrier", losses.log_barrier(distribution), self.barrier_weight)
            .add("kl", losses.approximate_kl(log_ratio), 0)
            .add("clip_fraction", tf.abs(tf.math.expm1(log_ratio)) > self.clip, 0)
        )

    def should_stop(self, logs: dict[str, tf.Tensor]) -> tf.Tensor | bool:
        return self.target_kl is not None and "kl" in logs and logs["kl"] > 1.5 * self.target_kl

    # The warm-up: while more than two thirds of it are left, the actor waits; then the rate rises.

    def apply_gradients(self, gradients: Gradients) -> dict[str, tf.Tensor]:
        actor_learns = tf.convert_to_tensor(self._warmup_left) <= 2 * self.warmup_rollouts
        actor = {id(variable) for variable in self.policy.network.actor_variables}
        held_back = [
            [(g * tf.cast(actor_learns, g.dtype) if id(v) in actor else g, v) for g, v in group]
            for group in gradients
        ]
        return super().apply_gradients(held_back)

    def learning_rate_factor(self, progress: float) -> float:
        left, rising = int(self._warmup_left.numpy()), 2 * self.warmup_rollouts
        return super().learning_rate_factor(progress) * (1 if left > rising else 1 - left / (rising + 1))

    def _entropy_weight(
        self, batch: Batch, distribution: ActionDistribution, entropy: tf.Tensor
    ) -> tf.Tensor:
        """A large bonus drowns the first weak signal; a small one lets choices settle before the memory."""
        if self.entropy_weight is not None:
            return self.entropy_weight
        mask = batch["loss_mask"]
        greatest = losses.masked_mean(losses.greatest_entropy(distribution), mask)
        share = tf.stop_gradient(losses.masked_mean(entropy, mask)) / tf.maximum(greatest, 1e-6)
        remaining = losses.masked_mean(batch["remaining"], mask) if "remaining" in batch else 1.0
        settled = tf.where(greatest > 0, tf.clip_by_value((_SETTLING * remaining - share) / _RAMP, 0, 1), 0.0)
        return remaining * (_LEAST_BONUS + settled * (_MOST_BONUS - _LEAST_BONUS))

    def _count_down_warmup(self) -> None:
        if not self.env_steps and self.policy.is_trained:
            self._warmup_left.assign(3 * self.warmup_rollouts)
        elif self._warmup_left.numpy():
            self._warmup_left.assign_sub(1)
