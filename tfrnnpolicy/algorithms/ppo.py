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
# would walk a solved policy away from its solution. This is in units where returns deviate by about 1.
_LEAST_DEVIATION = 0.02
_SHORTEST_HORIZON, _USUAL_HORIZON, _LONGEST_HORIZON = 50, 200, 1000  # time steps
_TRACES_IN_HORIZON = 20
_SHORTEST_TRACE, _USUAL_TRACE = 4, 10  # time steps
_ENTROPY_FLOOR = 0.5  # of the greatest entropy, at the start of a run
_FLOOR_WEIGHT = 0.1
# For `cost_limit`. The excess is a share of the limit, and these numbers change the price's logarithm.
_PRICE_RATE, _PRICE_RESPONSE, _PRICE_RANGE, _MOST_EXCESS = 0.05, 0.3, 5.0, 2.0
_WEIGHT_OUTSIDE_FIT = 0.003  # In `train_on_batch`, there is no run over which a floor could fall.


def _horizon(learner: PPO) -> float:
    """The time steps to look ahead: the usual number, moved into the range of the episodes' lengths.

    Looking past an episode's end only adds noise. If every episode is longer, rewards may come that late.
    If episodes can end early, a longer horizon teaches a walker to stand still for fear of falling.
    """
    shortest, longest = learner._reward_statistics.length_range  # noqa: SLF001
    fitted = min(max(_USUAL_HORIZON, shortest), longest)
    return min(max(fitted, _SHORTEST_HORIZON), _LONGEST_HORIZON)


def _automatic_discount(learner: PPO) -> float:
    return 1 - 1 / _horizon(learner)


def _trace(learner: PPO) -> float:
    """The time steps of real rewards in a value target.

    A late reward should travel back in a few rollouts. Continuous actions, such as a valve's, often act late.
    """
    is_continuous = learner.policy.network.interface.has_continuous_action
    return max(_horizon(learner) / _TRACES_IN_HORIZON, _USUAL_TRACE if is_continuous else _SHORTEST_TRACE)


def _automatic_lambda(learner: PPO) -> float:
    """The advantages' trace stays short, since each reward in it adds noise to the actor's gradient."""
    return 1 - 1 / min(_trace(learner), _USUAL_TRACE)


def _automatic_value_weight(learner: PPO) -> float:
    """In fine-tuning, the critic must not reshape the layers that it shares with a trained actor."""
    return 0.1 if learner._internals.fine_tuning.is_on else 1.0  # noqa: SLF001


def _default_learning_rate(policy: Policy) -> float:
    if policy.is_trained:
        return 5e-4
    if not policy.network.is_built_in:
        return 1e-3  # Its weights may already know something.
    rate = 2.5e-3 if isinstance(policy.core, Transformer) else 5e-3
    return rate * math.sqrt(64 / max(getattr(policy.core, "units", 64), 64))


@keras.saving.register_keras_serializable("tfrnnpolicy")
class PPO(OnPolicyLearner):
    """On-policy learning from envs.

    If every env earns the same reward for a whole episode, no action is better than another. Once the policy
    has done worse than that, as when a pole no longer falls, updates pause until the next failure. Otherwise
    the policy has yet to find a reward, and is paid for unusual observations until it does.

    Args:
        policy: The policy to train.
        discount: The discount per step. By default the horizon `1 / (1 - discount)` is 200 steps, but no less
            than the shortest episode so far and no more than the longest. It stays between 50 and 1,000.
        gae_lambda: The trace `1 / (1 - gae_lambda)` of advantages and value targets. By default it is a
            twentieth of the default horizon, and at least 4 steps, or 10 for continuous actions. Only the
            value targets then use more than 10.
        clip: How far the probability ratio may move from 1.
        entropy_weight: The weight of a constant entropy bonus. By default there is a floor instead: the
            entropy of discrete choices is kept above half its maximum, falling to 0 over each call to `fit`.
        barrier_weight: The weight of `-mean(log p)` over the allowed discrete choices. Unlike the entropy
            bonus, it brings back a choice that has become very unlikely.
        value_weight: The weight of the value loss; by default 1, and 0.1 for a policy that came trained.
        target_kl: A rollout's updates stop once a batch's KL passes 1.5 times this. None never stops.
        scale_rewards: Whether to shift and scale the rewards so that values have mean 0 and deviation 1.
        warmup_rollouts: If the policy was trained before, by `BC` say, only its value learns for this many
            rollouts, and the learning rate then rises over twice as many, so that it keeps what it knows.
        cost_limit: Keeps the mean sum of `info["cost"]` over an episode under this. Costs are subtracted from
            the rewards, at a price that rises while the limit is broken and falls while it is kept.
        learning_rate: Of `Muon`. By default 0.005; half that for a Transformer, less for a core of over 64
            units, 0.001 with images or layers of your own, and 0.0005 for a policy that is trained already.
        rollout_length: As in `OnPolicyLearner`, like the remaining arguments.
    """

    batch_fields = ("log_prob", "advantages", "value_targets")

    discount = Setting.number(0, 1, automatic=_automatic_discount)
    gae_lambda = Setting.number(0, 1, automatic=_automatic_lambda)
    clip = Setting.number(0)
    entropy_weight = Setting.number(0, optional=True)
    barrier_weight = Setting.number(0)
    value_weight = Setting.number(0, automatic=_automatic_value_weight)
    target_kl = Setting.number(0, optional=True)
    scale_rewards = Setting.flag()
    warmup_rollouts = Setting.whole("rollouts", 0)
    cost_limit = Setting.number(0, optional=True)

    def __init__(
        self,
        policy: Policy,
        *,
        rollout_length: int = 128,
        update_epochs: int = 3,
        noise_horizon: int = 1,
        overlap: bool = False,
        discount: Number | None = None,
        gae_lambda: Number | None = None,
        clip: Number = 0.2,
        entropy_weight: Number | None = None,
        barrier_weight: Number = 0.001,
        value_weight: Number | None = None,
        target_kl: Number | None = 0.05,
        scale_rewards: bool = True,
        warmup_rollouts: int = 4,
        cost_limit: Number | None = None,
        learning_rate: Number | None = None,
        learning_rate_schedule: str = "linear",
        max_gradient_norm: Number | None = 0.5,
        name: str | None = None,
    ):
        super().__init__(
            policy,
            rollout_length=rollout_length,
            update_epochs=update_epochs,
            noise_horizon=noise_horizon,
            overlap=overlap,
            learning_rate=0.0 if learning_rate is None else learning_rate,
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
        self.center_rewards = True
        self.warmup_rollouts = warmup_rollouts
        self.cost_limit = cost_limit
        self._warmup_left = self.add_weight(shape=(), initializer="zeros", dtype="int64", trainable=False)
        if learning_rate is None:
            self.learning_rate = self._internals.default_rate = _default_learning_rate(policy)

    @property
    def _reads_costs(self) -> bool:
        return self.cost_limit is not None

    def default_optimizer(self, learning_rate: float) -> keras.optimizers.Optimizer:
        return Muon(learning_rate, epsilon=1e-6)

    def chosen_settings(self) -> str:
        return f"Optimiser: {type(self.optimizer).__name__}, learning rate {self.learning_rate:.2g}."

    def process_rollout(self, rollout: Arrays) -> Arrays:
        self._count_down_warmup()
        if self.cost_limit is not None:
            if "costs" not in rollout:
                raise ValueError(
                    "`cost_limit` was set during a `fit` that reads no costs. Set it before `fit`."
                )
            rollout = {
                **rollout,
                "rewards": rollout["rewards"] - self._cost_price(rollout) * rollout["costs"],
            }
        rewards = self.scaled_rewards(rollout, self.discount) if self.scale_rewards else rollout["rewards"]
        self._watch_for_steady_rewards(rewards, rollout["mask"])
        if self._steady_rewards.seeks_novelty:
            rewards = math.sqrt(1 - self.discount) * self._steady_rewards.novelty(rollout)
        advantages = value_errors = self._advantages(rewards, rollout, self.gae_lambda)
        if self._internals.settings.is_automatic("gae_lambda") and _trace(self) > _USUAL_TRACE:
            value_errors = self._advantages(rewards, rollout, 1 - 1 / _trace(self))
        least_deviation = _LEAST_DEVIATION if self.scale_rewards else 0.0
        mean, deviation = self._mean_and_deviation(advantages, rollout["mask"])
        deviation = max(deviation, least_deviation) or 1.0
        return {
            "advantages": (advantages - mean) / deviation,
            "advantage_deviation": np.full(advantages.shape, deviation),
            "value_targets": value_errors + rollout["value"],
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
        # The advantages were divided by their deviation. Dividing the value loss too keeps the two gradients
        # of one size, however small the critic's errors become.
        value_error = losses.squared_error(outputs.value, batch["value_targets"])
        value_loss = value_error / tf.where(batch["loss_mask"], batch.get("advantage_deviation", 1.0), 1.0)
        return (
            Losses()
            .add("policy_loss", losses.clipped_surrogate(log_ratio, advantages, self.clip))
            .add("value_loss", value_loss, self.value_weight)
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
        if self._steady_rewards.pauses:
            return 0.0
        left, rising = int(self._warmup_left.numpy()), 2 * self.warmup_rollouts
        return super().learning_rate_factor(progress) * (1 if left > rising else 1 - left / (rising + 1))

    def _get_ready(self) -> None:
        """The policy may have been trained or loaded since the constructor chose the default rate."""
        super()._get_ready()
        internals, is_new = self._internals, not (self.env_steps or self.optimizer.iterations.numpy())
        if is_new and internals.has_default_optimizer and self.learning_rate == internals.default_rate:
            self.learning_rate = internals.default_rate = _default_learning_rate(self.policy)

    def _advantages(self, rewards: np.ndarray, rollout: Arrays, trace: float) -> np.ndarray:
        ended = rollout["terminated"] | rollout["truncated"]
        return returns.generalized_advantages(
            rewards, rollout["value"], rollout["next_value"], ended, self.discount, trace, rollout["mask"]
        )

    def _entropy_weight(
        self, batch: Batch, distribution: ActionDistribution, entropy: tf.Tensor
    ) -> tf.Tensor:
        """The weight that was given, or else a weight that is 0 while the entropy is above its floor.

        A constant bonus would drown the first weak signal. With none, choices would settle before the memory
        is learned.
        """
        if self.entropy_weight is not None:
            return self.entropy_weight
        if "remaining" not in batch:
            return _WEIGHT_OUTSIDE_FIT
        greatest = losses.greatest_entropy(distribution)
        remaining = losses.masked_mean(batch["remaining"], batch["loss_mask"])
        floor = _ENTROPY_FLOOR * remaining * greatest
        is_below = losses.masked_mean(entropy - floor, batch["loss_mask"]) < 0
        has_choices = losses.masked_mean(greatest, batch["loss_mask"]) > 0
        return tf.where(is_below & has_choices, _FLOOR_WEIGHT * remaining, 0.0)

    def _cost_price(self, rollout: Arrays) -> float:
        """The Lagrange multiplier, steered by the excess and by its sum (Stooke et al. 2020)."""
        state, real = self._reward_statistics.cost_price, rollout["mask"]
        first_price, log_change = state.numpy().tolist()
        cost, deviation = self._mean_and_deviation(rollout["costs"], real)
        if not first_price and cost > 0:  # The first costs are priced like a typical reward.
            typical_cost = (cost**2 + deviation**2) / cost
            first_price = (
                math.hypot(*self._mean_and_deviation(rollout["rewards"], real)) or 1.0
            ) / typical_cost
        if not first_price:
            return 0.0
        episode_cost = cost * min(
            self._reward_statistics.episode_length, max(self.env_steps, real.size) / len(real)
        )
        excess = episode_cost / self.cost_limit - 1 if self.cost_limit else float(cost > 0)
        excess = float(np.clip(excess, -1, _MOST_EXCESS))
        log_change = float(np.clip(log_change + _PRICE_RATE * excess, -_PRICE_RANGE, _PRICE_RANGE))
        state.assign(np.array([first_price, log_change], np.float32))
        return first_price * math.exp(log_change + _PRICE_RESPONSE * excess)

    def _watch_for_steady_rewards(self, rewards: np.ndarray, mask: np.ndarray) -> None:
        """Only centered rewards show whether the policy has done worse."""
        if self.scale_rewards and self.center_rewards:
            mean, deviation = self._mean_and_deviation(rewards, mask)
            self._steady_rewards.add_rollout(
                mean, deviation, mask.shape[1], self._reward_statistics.episode_length
            )
        else:
            self._steady_rewards.restart()

    def _count_down_warmup(self) -> None:
        if not self.env_steps and self._internals.fine_tuning.is_on:
            self._warmup_left.assign(3 * self.warmup_rollouts)
            self._steady_rewards.protect_policy()
        elif self._warmup_left.numpy():
            self._warmup_left.assign_sub(1)
