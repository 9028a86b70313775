"""Implicit Q-learning (Kostrikov et al. 2022) with a recurrent critic, for any kind of action."""

from __future__ import annotations

import keras
import tensorflow as tf

from tfrnnpolicy import losses, returns
from tfrnnpolicy.algorithms import improvement
from tfrnnpolicy.toolkit import (
    Batch,
    Critic,
    Losses,
    Muon,
    Number,
    OffPolicyLearner,
    Policy,
    Setting,
    Unrolled,
)

_DEFAULT_RATE = 4e-3


@keras.saving.register_keras_serializable("tfrnnpolicy")
class IQL(OffPolicyLearner):
    """Learns from logs what their better actions are worth, without valuing any action that they lack.

    Args:
        policy: The policy to train. Its value learns the critic's.
        expectile: How far above the logged actions' mean Q the value lies: 0.5 is the mean, and 1 the best.
        beta: Each logged action is cloned with the weight `exp(beta * advantage / typical advantage)`.
        max_weight: The bound on that weight.
        q_weight: The weight of raising Q at the greedy action's continuous parts, which takes them further
            than cloning can (Park et al. 2024). 0 is the paper's IQL.
        q_margin: How far it is raised above the logged action's, in deviations of that lead within a
            sequence.
        n_step: Rewards summed before bootstrapping.
        learning_rate: Of `Muon`; by default 0.004.
        discount: As in `OffPolicyLearner`, like the remaining arguments.
    """

    learns_from = ("logs",)
    plays_greedily = True
    reads_previous_action = True
    default_updates = 2000
    cuts_long_episodes = True

    expectile = Setting.number(0.5, 1)
    beta = Setting.number(0)
    max_weight = Setting.number(1)
    q_weight = Setting.number(0)
    q_margin = Setting.number(0)
    n_step = Setting.whole("time steps", fixed=True)

    def __init__(
        self,
        policy: Policy,
        *,
        expectile: Number = 0.8,
        beta: Number = improvement.BETA,
        max_weight: Number = improvement.MAX_WEIGHT,
        q_weight: Number = improvement.Q_WEIGHT,
        q_margin: Number = improvement.Q_MARGIN,
        n_step: int = 2,
        discount: Number = 0.97,
        target_rate: Number = 0.05,
        learning_rate: Number | None = None,
        learning_rate_schedule: str = "cosine",
        max_gradient_norm: Number | None = 10.0,
        name: str | None = None,
    ):
        super().__init__(
            policy,
            discount=discount,
            target_rate=target_rate,
            learning_rate=_DEFAULT_RATE if learning_rate is None else learning_rate,
            learning_rate_schedule=learning_rate_schedule,
            max_gradient_norm=max_gradient_norm,
            name=name,
        )
        self.expectile = expectile
        self.beta = beta
        self.max_weight = max_weight
        self.q_weight = q_weight
        self.q_margin = q_margin
        self.n_step = self.lookahead = n_step
        self.critic = Critic(policy, sees_actions=True)
        self.target_critic = Critic(policy, sees_actions=True)
        self.add_target(self.target_critic, self.critic)
        self.value_head = self.critic.new_value_head()
        self._internals.default_rate = _DEFAULT_RATE if learning_rate is None else None
        self.compile()

    def default_optimizer(self, learning_rate: float) -> keras.optimizers.Optimizer:
        return Muon(learning_rate, epsilon=1e-6)

    def compute_losses(self, batch: Batch, outputs: Unrolled) -> Losses:
        network, policy, mask = self.policy.network, outputs.distribution, batch["loss_mask"]

        # The value is an upper expectile of the logged actions' Q, and Q is the reward plus the next value.
        seen, lagging = self.critic.features(batch), self.target_critic.features(batch)
        value = self.value_head.value(seen)
        logged_q = tf.stop_gradient(self.target_critic.values(lagging, batch["actions"]).q)
        scaled = {**batch, "rewards": batch["rewards"] * self.reward_scale}
        targets = returns.n_step_returns(scaled, value, self.discount, self.n_step)
        q_loss = losses.squared_error(self.critic.values(seen, batch["actions"]).q, targets)
        value_loss = losses.expectile(value, logged_q, self.expectile)

        cloning, typical = improvement.weighted_cloning(
            policy, batch, logged_q - value, self.beta, self.max_weight
        )
        lead = self.target_critic.values(lagging, policy.mode()).q - logged_q
        shortfall = improvement.shortfall(lead, mask, self.q_margin) / typical

        critic_variables = [*self.critic.trainable_variables, *self.value_head.trainable_variables]
        return (
            Losses()
            .add("policy_loss", cloning + self.q_weight * shortfall, variables=network.actor_variables)
            .add("critic_loss", q_loss + value_loss, variables=critic_variables)
            .add(
                "value_loss",
                losses.squared_error(outputs.value, value),
                variables=network.value_variables,
                in_loss=False,
            )
            .add("q", logged_q / self.reward_scale, 0)
        )
