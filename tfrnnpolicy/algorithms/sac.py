"""Soft actor-critic (Haarnoja et al. 2018) with recurrent critics, for any kind of action."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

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
_DEFAULT_TEMPERATURE = 0.1
# A run in an env makes far more updates. At the rate for logs, its weights would grow until learning stalls.
_DEFAULT_RATE, _RATE_ON_LOGS = 1.5e-3, 4e-3
_GENTLE_TEMPERATURE = 0.002  # at the start of fine-tuning
_WARMUPS_TO_FULL_RATE = 100

# `Critic.values` after each step's history in one batch.
_QFunction = Callable[[Any], Any]


def _automatic_discount(learner: SAC) -> float:
    """A long horizon takes more updates to learn than a log can bear without being learned by heart."""
    return 0.99 if _is_on_envs(learner) else 0.95


def _automatic_target_rate(learner: SAC) -> float:
    return 0.02 if _is_on_envs(learner) else 0.05


def _is_on_envs(learner: SAC) -> bool:
    return learner._internals.is_on_envs  # noqa: SLF001


class _Objective(NamedTuple):
    """The value of each step, from which the critics bootstrap, and the actor's loss; both `[B, T]`."""

    value: tf.Tensor
    actor_loss: tf.Tensor


class _Critic(Critic):
    """Stored files know SAC's critics by this name."""

    _adds_actions = True


@keras.saving.register_keras_serializable("tfrnnpolicy")
class SAC(OffPolicyLearner):
    """Off-policy learning of a stochastic policy, from envs, logs or both.

    On logs, its critics value the greedy continuous actions, and its actor improves on the logged actions as
    IQL's does. In an env, a policy that is already trained starts gently: it explores little, waits for its
    critics, and then learns ever faster.

    Args:
        policy: The policy to train. Its value learns the soft value.
        discount: The discount per step; by default 0.99 in envs, and 0.95 on logs.
        target_rate: The share of the way that target networks move in each update; by default 0.02 in envs,
            and 0.05 on logs.
        temperature: The reward that a nat of entropy is worth; where that starts, if it is tuned. By default
            a tenth of a typical reward. Setting it restarts the tuning there.
        tune_temperature: Whether to tune it towards `target_entropy`, where `behavior_weight` is 0.
        target_entropy: In nats per step. By default -0.5 for each continuous entry (on a range of 2), and 30%
            of the maximum for each discrete one.
        behavior_weight: The weight of cloning the data's better actions, against raising Q a little above
            theirs. At 0, its default in envs, the actor maximises Q without bound, which diverges on logs.
            During a gentle start it is 1 by default, if all actions are discrete and neither
            `temperature` nor `target_entropy` is given.
        warmup_updates: If the policy was trained before, only the critics learn for this many updates in an
            env. The actor's learning rate then rises from 0 over 100 times as many. Pass 0 where the steps
            are cheap, and the policy may get worse for a while. `warmup_steps` is another thing: the env
            steps that fill the replay buffer before any update.
        learning_rate: Of `Muon`; by default 0.0015, which `fit` raises to 0.004 on logs. Any other rate,
            as from a callback, is used as it is.
        updates_per_step: As in `OffPolicyLearner`, like the remaining arguments. In an env, `batch_size`
            defaults to 16.
    """

    reads_previous_action = True
    cuts_long_episodes = True
    default_updates = 1000
    _default_sizes: ClassVar[Mapping[str, int]] = {"sequence_length": 32, "batch_size": 16, "burn_in": 8}

    discount = Setting.number(0, 1, automatic=_automatic_discount)
    target_rate = Setting.number(0, 1, automatic=_automatic_target_rate)
    temperature = Setting(Setting.number(1e-12, optional=True).check)
    tune_temperature = Setting.flag()
    target_entropy = Setting.number(optional=True)
    warmup_updates = Setting.number(0)

    def __init__(
        self,
        policy: Policy,
        *,
        updates_per_step: Number = 1 / 3,
        replay_capacity: int = 200_000,
        warmup_steps: int | None = None,
        warmup_updates: Number = 1000,
        discount: Number | None = None,
        target_rate: Number | None = None,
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
        self.target_rate = target_rate
        self._log_temperature = self.add_weight(shape=(), initializer="zeros")
        self.temperature = temperature
        self.tune_temperature = tune_temperature
        self.target_entropy = target_entropy
        self.warmup_updates = warmup_updates
        self.q_networks = [_Critic(policy, number) for number in range(2)]
        self.target_networks = [_Critic(policy, number) for number in range(2)]
        for target, critic in zip(self.target_networks, self.q_networks):
            self.add_target(target, critic)
        # Refuses now, and not after the warm-up, a distribution without differentiable samples.
        example = policy.network.unroll(policy.network.gate.padding_batch(1, 1))
        _propose(example.distribution, tf.fill([1, 1, policy.network.noise_size], 0.5))
        self._internals.default_rate = _DEFAULT_RATE if learning_rate is None else None
        self.compile()

    @property
    def cloning_weight(self) -> tf.Tensor:
        if self._clones_at_first:
            return tf.cast(self._share_of_full_rate() < 1, tf.float32)
        return super().cloning_weight

    def default_optimizer(self, learning_rate: float) -> keras.optimizers.Optimizer:
        return Muon(learning_rate, epsilon=1e-6)

    def learning_rate_factor(self, progress: float) -> float:
        is_raised = self._has_default_rate and not _is_on_envs(self)
        return super().learning_rate_factor(progress) * (_RATE_ON_LOGS / _DEFAULT_RATE if is_raised else 1)

    def chosen_settings(self) -> str:
        if not (self._is_fine_tuning and self.warmup_updates):
            return ""
        rising = _WARMUPS_TO_FULL_RATE * self.warmup_updates
        cloning = " Until then it clones the replay buffer's better actions." if self._clones_at_first else ""
        return (
            f"The policy is trained already, so it starts gently. It waits for {self.warmup_updates:,.0f} "
            f"updates, and its learning rate then rises for {rising:,.0f} more.{cloning} "
            "`warmup_updates=0` turns that off."
        )

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "learning_rate":
            self._internals.default_rate = None
        elif name == "temperature":
            self._log_temperature.assign(np.log(self.temperature or _DEFAULT_TEMPERATURE))

    def observe(self, steps: Arrays, real: np.ndarray) -> None:  # type: ignore[override]
        super().observe(steps, real)
        if self.temperature is None and not self.env_steps and self._is_fine_tuning:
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

        critics = [functools.partial(critic.values, critic.features(batch)) for critic in self.q_networks]
        lagging = [
            functools.partial(target.values, target.features(batch)) for target in self.target_networks
        ]

        def soft_objective() -> _Objective:
            value = Critic.expected_minimum([target(proposed) for target in lagging], policy) + bonus
            q = Critic.expected_minimum([critic(proposed) for critic in critics], policy)
            return _Objective(value, -(q + bonus))

        def cloning_objective() -> _Objective:
            return _cloning_objective(policy, batch, lagging, self.cloning_weight)

        clones = tf.convert_to_tensor(self.cloning_weight) > 0
        if self.behavior_weight is None and not self._clones_at_first:  # A trace needs only one objective.
            value, actor_loss = soft_objective() if _is_on_envs(self) else cloning_objective()
        else:
            value, actor_loss = (
                tf.where(clones, *pair) for pair in zip(cloning_objective(), soft_objective())
            )

        # The critics learn the reward, and the value of the next step.
        value = tf.stop_gradient(value)
        scaled = {**batch, "rewards": batch["rewards"] * self.reward_scale}
        targets = returns.n_step_returns(scaled, value, self.discount, 1)
        estimates = [critic(batch["actions"]).q for critic in critics]
        critic_loss = batch.get("weights", 1.0) * sum(losses.squared_error(q, targets) for q in estimates)

        wanted = (
            default_entropy + network.log_action_size()
            if self.target_entropy is None
            else self.target_entropy
        )
        temperature_loss = self._log_temperature * tf.stop_gradient(entropy - wanted)
        tunes = tf.cast(~clones & self.tune_temperature, tf.float32)

        critic_variables = [variable for critic in self.q_networks for variable in critic.trainable_variables]
        value_loss = losses.squared_error(outputs.value, value)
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
        if not self._is_fine_tuning:
            return super().apply_gradients(gradients)
        self._internals.fine_tuning.updates.assign_add(1)
        share = self._share_of_full_rate()
        held = [*self.policy.network.actor_variables, self._log_temperature]
        before = [tf.identity(variable) for variable in held]
        logs = super().apply_gradients(gradients)
        for variable, value in zip(held, before):
            variable.assign(value + share * (variable - value))
        return logs

    def _share_of_full_rate(self) -> tf.Tensor:
        """How far the gentle start has come, from 0 to 1."""
        updates = tf.cast(self._internals.fine_tuning.updates, tf.float32)
        warmup = tf.cast(self.warmup_updates, tf.float32)
        share = tf.clip_by_value((updates / warmup - 1) / _WARMUPS_TO_FULL_RATE, 0.0, 1.0)
        return tf.where(warmup > 0, share, 1.0)

    @property
    def _clones_at_first(self) -> bool:
        """A young critic's small errors would flip discrete choices, however slowly the actor learns."""
        settings = self.behavior_weight, self.temperature, self.target_entropy
        is_discrete = not self.policy.network.interface.has_continuous_action
        return self._is_fine_tuning and is_discrete and all(setting is None for setting in settings)

    @property
    def _has_default_rate(self) -> bool:
        """Whether the learning rate was left out, and has not changed since."""
        return self.learning_rate == self._internals.default_rate and isinstance(self.optimizer, Muon)


def _cloning_objective(
    policy: ActionDistribution, batch: Batch, lagging: Sequence[_QFunction], cloning_weight: tf.Tensor
) -> _Objective:
    """For logs. The critics value the greedy continuous actions, which are those that will be served.

    Samples would stray as far as the log's controllers differ, and their noise would drown the advantages.
    """
    at_greedy = [target(tf.nest.flatten(policy.mode())) for target in lagging]
    logged_q = tf.stop_gradient(tf.minimum(*(target(batch["actions"]).q for target in lagging)))
    lead = tf.minimum(*(opinion.q for opinion in at_greedy)) - logged_q
    cloning, typical = improvement.weighted_cloning(
        policy, batch, -lead, improvement.BETA, improvement.MAX_WEIGHT
    )
    shortfall = improvement.shortfall(lead, batch["loss_mask"], improvement.Q_MARGIN) / typical
    actor_loss = cloning_weight * cloning + improvement.Q_WEIGHT * shortfall
    return _Objective(Critic.expected_minimum(at_greedy, policy), actor_loss)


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
