"""Soft actor-critic (Haarnoja et al. 2018) with recurrent critics, for any kind of action."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

from tfrnnpolicy import losses, returns
from tfrnnpolicy.algorithms import improvement
from tfrnnpolicy.distributions import ActionDistribution, Categorical, parts_of
from tfrnnpolicy.toolkit import (
    Arrays,
    Batch,
    Critic,
    Gradients,
    Losses,
    Muon,
    Number,
    OffPolicyLearner,
    Policy,
    Setting,
    Unrolled,
)

# The default target for a discrete part, as a share of the entropy of choosing evenly among legal actions.
_DISCRETE_ENTROPY_SHARE = 0.3
_CONTINUOUS_ENTROPY = -0.5  # the same for each continuous entry, in nats on a range of 2
_DEFAULT_TEMPERATURE, _DEFAULT_RATE = 0.1, 4e-3
# In fine-tuning: the temperature at the start, and the updates for which the actor waits and then speeds up.
_GENTLE_TEMPERATURE, _WAITING_UPDATES, _RISING_UPDATES = 0.002, 1000, 100_000


def _automatic_discount(learner: SAC) -> float:
    """A long horizon takes more updates to learn than a log can bear without being learned by heart."""
    return 0.99 if learner._internals.is_on_envs else 0.97  # noqa: SLF001


class _Critic(Critic):
    """Stored files know SAC's critics by this name."""


@keras.saving.register_keras_serializable("tfrnnpolicy")
class SAC(OffPolicyLearner):
    """Off-policy learning of a stochastic policy, from envs, logs or both.

    On logs, its actor improves on the logged actions as IQL's does. In an env, a policy that is already
    trained starts gently: it explores little, waits for its critics, and then learns ever faster.

    Args:
        policy: The policy to train. Its value learns the soft value.
        discount: The discount per step; by default 0.99 in envs, and 0.97 on logs.
        temperature: The reward that a nat of entropy is worth; where that starts, if it is tuned. By default
            a tenth of a typical reward. Setting it restarts the tuning there.
        tune_temperature: Whether to tune it towards `target_entropy`, where `behavior_weight` is 0.
        target_entropy: In nats per step. By default -0.5 for each continuous entry (on a range of 2), and 30%
            of the maximum for each discrete one.
        behavior_weight: The weight of cloning the data's better actions, against raising Q a little above
            theirs. At 0, its default in envs, the actor maximises Q without bound, which diverges on logs.
        learning_rate: Of `Muon`; by default 0.004.
        updates_per_step: As in `OffPolicyLearner`, like the remaining arguments. In an env, `batch_size`
            defaults to 16.
    """

    cuts_long_episodes = True
    default_updates = 2000
    _default_sizes: ClassVar[Mapping[str, int]] = {"sequence_length": 32, "batch_size": 16, "burn_in": 8}

    discount = Setting.number(0, 1, automatic=_automatic_discount)
    temperature = Setting(Setting.number(1e-12, optional=True).check)
    tune_temperature = Setting.flag()
    target_entropy = Setting.number(optional=True)

    def __init__(
        self,
        policy: Policy,
        *,
        updates_per_step: Number = 1 / 3,
        replay_capacity: int = 200_000,
        warmup_steps: int = 1000,
        discount: Number | None = None,
        target_rate: Number = 0.02,
        temperature: float | None = None,
        tune_temperature: bool = True,
        target_entropy: Number | None = None,
        behavior_weight: Number | None = None,
        scale_rewards: bool = True,
        priority_exponent: Number = 0.0,
        importance_exponent: Number = 0.6,
        checkpoint_replay: bool = False,
        noise_horizon: int = 1,
        overlap: bool = False,
        learning_rate: Number | None = None,
        learning_rate_schedule: str = "linear",
        max_gradient_norm: Number | None = 10.0,
        name: str | None = None,
    ):
        super().__init__(
            policy,
            updates_per_step=updates_per_step,
            replay_capacity=replay_capacity,
            warmup_steps=warmup_steps,
            target_rate=target_rate,
            behavior_weight=behavior_weight,
            scale_rewards=scale_rewards,
            priority_exponent=priority_exponent,
            importance_exponent=importance_exponent,
            checkpoint_replay=checkpoint_replay,
            noise_horizon=noise_horizon,
            overlap=overlap,
            learning_rate=_DEFAULT_RATE if learning_rate is None else learning_rate,
            learning_rate_schedule=learning_rate_schedule,
            max_gradient_norm=max_gradient_norm,
            name=name,
        )
        self.discount = discount
        self._log_temperature = self.add_weight(shape=(), initializer="zeros")
        self.temperature = temperature
        self.tune_temperature = tune_temperature
        self.target_entropy = target_entropy
        self.q_networks = [_Critic(policy, number) for number in range(2)]
        self.target_networks = [_Critic(policy, number) for number in range(2)]
        for target, critic in zip(self.target_networks, self.q_networks):
            self.add_target(target, critic)
        # Refuses now, and not after the warm-up, a distribution without differentiable samples.
        example = policy.network.unroll(policy.network.gate.padding_batch(1, 1))
        _propose(example.distribution, tf.fill([1, 1, policy.network.noise_size], 0.5))
        self._internals.default_rate = _DEFAULT_RATE if learning_rate is None else None
        self.compile()

    def default_optimizer(self, learning_rate: float) -> keras.optimizers.Optimizer:
        return Muon(learning_rate, epsilon=1e-6)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "temperature":
            self._log_temperature.assign(np.log(self.temperature or _DEFAULT_TEMPERATURE))

    def observe(self, steps: Arrays, real: np.ndarray) -> None:  # type: ignore[override]
        super().observe(steps, real)
        if (
            self.temperature is None
            and not self.env_steps
            and self.envs is not None
            and self.policy.is_trained
        ):
            self._log_temperature.assign(np.log(_GENTLE_TEMPERATURE))

    def prepare_batch(self, arrays: Arrays, rng: np.random.Generator) -> Arrays:
        # Drawn for real steps alone, so that the amount of padding does not change it.
        real, size = arrays["mask"], self.policy.network.noise_size
        noise = np.full((*real.shape, size), 0.5, np.float32)
        noise[real] = rng.random((real.sum(), size), np.float32)
        return {**super().prepare_batch(arrays, rng), "noise": noise}

    def compute_losses(self, batch: Batch, outputs: Unrolled) -> Losses:
        network, policy, mask = self.policy.network, outputs.distribution, batch["loss_mask"]
        temperature = tf.stop_gradient(tf.exp(self._log_temperature))
        if self.temperature is not None:
            temperature *= self.reward_scale  # it was given in the rewards' own units
        proposed, entropy, default_entropy = _propose(policy, tf.maximum(batch["noise"], 2.0**-25))
        # Counted in the actions' own units, or the choice of those would pay for staying alive.
        bonus = temperature * (entropy - network.log_action_size())

        # The critics learn the reward, and the targets' soft value of the next step.
        lagging = [target.values(target.features(batch), proposed) for target in self.target_networks]
        soft_value = tf.stop_gradient(Critic.expected_minimum(lagging, policy) + bonus)
        scaled = {**batch, "rewards": batch["rewards"] * self.reward_scale}
        targets = returns.n_step_returns(scaled, soft_value, self.discount, 1)
        critics = [(critic, critic.features(batch)) for critic in self.q_networks]
        estimates = [critic.values(seen, batch["actions"]).q for critic, seen in critics]
        critic_loss = batch.get("weights", 1.0) * sum(losses.squared_error(q, targets) for q in estimates)

        # The actor maximises the soft value. On logs it only improves on their actions, as IQL's does.
        q = Critic.expected_minimum([critic.values(seen, proposed) for critic, seen in critics], policy)
        logged_q = tf.stop_gradient(tf.minimum(*estimates))
        clones = tf.convert_to_tensor(self.cloning_weight) > 0
        actor_loss = -(q + bonus)
        if self._may_clone:
            cloning, typical = improvement.weighted_cloning(
                policy, batch, logged_q - q, improvement.BETA, improvement.MAX_WEIGHT
            )
            greedy = tf.nest.flatten(policy.mode())
            lead = tf.minimum(*(critic.values(seen, greedy).q for critic, seen in critics)) - logged_q
            shortfall = improvement.shortfall(lead, mask, improvement.Q_MARGIN) / typical
            actor_loss = tf.where(
                clones, self.cloning_weight * cloning + improvement.Q_WEIGHT * shortfall, actor_loss
            )

        wanted = (
            default_entropy + network.log_action_size()
            if self.target_entropy is None
            else self.target_entropy
        )
        temperature_loss = self._log_temperature * tf.stop_gradient(entropy - wanted)
        tunes = tf.cast(~clones & self.tune_temperature, tf.float32)

        critic_variables = [variable for critic in self.q_networks for variable in critic.trainable_variables]
        value_loss = losses.squared_error(outputs.value, soft_value)
        terms = (
            Losses()
            .add("actor_loss", actor_loss, variables=network.actor_variables)
            .add("critic_loss", critic_loss, variables=critic_variables)
            .add(
                "temperature_loss", temperature_loss, tunes, variables=[self._log_temperature], in_loss=False
            )
            .add("value_loss", value_loss, variables=network.value_variables, in_loss=False)
            .add("entropy", entropy, 0)
            .add("temperature", temperature / self.reward_scale + tf.zeros_like(entropy), 0)
        )
        terms.priorities = losses.sequence_priorities(estimates[0] - targets, mask, 0.9)
        return terms

    def apply_gradients(self, gradients: Gradients) -> dict[str, tf.Tensor]:
        """A policy that came trained waits for its critics, and then learns at a share of the full rate."""
        fine_tuning = self._internals.fine_tuning
        with tf.init_scope():
            is_gentle = self.envs is not None and fine_tuning.is_on
        if not is_gentle:
            return super().apply_gradients(gradients)
        updates = tf.cast(self.optimizer.iterations, tf.float32) - tf.cast(
            fine_tuning.first_update, tf.float32
        )
        share = tf.clip_by_value((updates - _WAITING_UPDATES) / _RISING_UPDATES, 0.0, 1.0)
        held = [*self.policy.network.actor_variables, self._log_temperature]
        before = [tf.identity(variable) for variable in held]
        logs = super().apply_gradients(gradients)
        for variable, value in zip(held, before):
            variable.assign(value + share * (variable - value))
        return logs

    @property
    def _may_clone(self) -> bool:
        """False where `cloning_weight` is sure to be 0, so that a trace can leave those terms out."""
        return self.behavior_weight is not None or not self._internals.is_on_envs


def _propose(policy: ActionDistribution, noise: tf.Tensor) -> tuple[list[tf.Tensor], tf.Tensor, tf.Tensor]:
    """A sample of each part of the action; the entropy, `[B, T]`; and the entropy's default target."""
    parts = parts_of(policy)
    samples = []
    entropy = wanted = 0.0
    for part, share in zip(parts, tf.split(noise, [part.noise_size() for part in parts], -1)):
        if isinstance(part, Categorical):
            samples.append(part.from_noise(share))
            entropy += part.entropy()
            choices = tf.reduce_sum(tf.cast(part.allowed(), tf.float32), -1)
            wanted += _DISCRETE_ENTROPY_SHARE * part.sum_event(tf.math.log(choices))
        else:
            sample, log_density = part.smooth_sample(share)
            samples.append(sample)
            entropy -= log_density
            wanted += _CONTINUOUS_ENTROPY * part.event_shape.num_elements()
    return samples, entropy, wanted
