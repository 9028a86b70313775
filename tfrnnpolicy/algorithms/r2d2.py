"""Recurrent replay distributed DQN (Kapturowski et al. 2019), on one machine."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfrnnpolicy import losses, returns
from tfrnnpolicy.distributions import ActionDistribution, Categorical, Joint, parts_of
from tfrnnpolicy.toolkit import Arrays, Batch, Losses, Number, OffPolicyLearner, Policy, Setting, Unrolled


@keras.saving.register_keras_serializable("tfrnnpolicy")
class R2D2(OffPolicyLearner):
    """Double, duelling, n-step Q-learning over sequences, for discrete actions, from envs, logs or both.

    The policy's logits are the advantages and its value the duelling value, so its greedy action is the
    best Q. The parts of a composite action add their advantages.

    Args:
        policy: The policy to train. Use it greedily: its logits are not log-probabilities.
        n_step: Rewards summed before bootstrapping.
        epsilon: Env `i` of `N` explores with probability `epsilon ** (1 + epsilon_spread * i / (N - 1))`.
        epsilon_spread: See `epsilon`.
        rescale_values: Whether Q is learned through `sign(x) * (sqrt(|x| + 1) - 1) + 0.001 * x`.
        stored_state: Whether burn-in starts from the state that the policy had when it acted, or a fresh one.
        behavior_weight: The weight of the conservative penalty `logsumexp(Q) - Q[action]`.
        priority_mix: The share of the maximum in a sequence's error; the rest is the mean.
        updates_per_step: As in `OffPolicyLearner`, like the remaining arguments.
    """

    plays_greedily = True

    n_step = Setting.whole("time steps", fixed=True)
    epsilon = Setting.number(0, 1)
    epsilon_spread = Setting.number(0)
    rescale_values = Setting.flag(fixed=True)
    stored_state = Setting.flag(fixed=True)
    priority_mix = Setting.number(0, 1)

    def __init__(
        self,
        policy: Policy,
        *,
        updates_per_step: Number = 0.03125,
        replay_capacity: int = 200_000,
        warmup_steps: int = 1000,
        discount: Number = 0.99,
        n_step: int = 5,
        target_rate: Number = 0.02,
        epsilon: Number = 0.4,
        epsilon_spread: Number = 4.0,
        rescale_values: bool = True,
        stored_state: bool = True,
        behavior_weight: Number | None = None,
        scale_rewards: bool = True,
        priority_exponent: Number = 0.9,
        priority_mix: Number = 0.9,
        importance_exponent: Number = 0.6,
        checkpoint_replay: bool = False,
        noise_horizon: int = 1,
        overlap: bool = False,
        learning_rate: Number = 1e-3,
        learning_rate_schedule: str = "linear",
        max_gradient_norm: Number | None = 10.0,
        name: str | None = None,
    ):
        super().__init__(
            policy,
            updates_per_step=updates_per_step,
            replay_capacity=replay_capacity,
            warmup_steps=warmup_steps,
            discount=discount,
            target_rate=target_rate,
            behavior_weight=behavior_weight,
            scale_rewards=scale_rewards,
            priority_exponent=priority_exponent,
            importance_exponent=importance_exponent,
            checkpoint_replay=checkpoint_replay,
            noise_horizon=noise_horizon,
            overlap=overlap,
            learning_rate=learning_rate,
            learning_rate_schedule=learning_rate_schedule,
            max_gradient_norm=max_gradient_norm,
            name=name,
        )
        for part in parts_of(policy.network.example_distribution()):
            if not isinstance(part, Categorical):
                raise ValueError(
                    "R2D2 needs discrete actions under a head that gives a Categorical, and "
                    f"{policy.action_space} gets a {type(part).__name__} from the head "
                    f"`{type(policy.network.action_head).__name__}`. Use PPO, or SAC for continuous actions."
                )
        self.n_step = n_step
        self.lookahead = self.n_step
        self.epsilon = epsilon
        self.epsilon_spread = epsilon_spread
        self.rescale_values = rescale_values
        self.stored_state = stored_state
        self.priority_mix = priority_mix
        self.target_network = policy.network.copy()
        self.add_target(self.target_network, policy.network)

    def chosen_settings(self) -> str:
        if not self._is_fine_tuning:
            return ""
        return (
            "The policy is trained already, but R2D2 has no gentle start: it takes up to "
            f"{self.epsilon:.0%} of its actions at random. On a real plant, lower `epsilon`, or use SAC."
        )

    @staticmethod
    def explore(distribution: ActionDistribution, inputs: Mapping[str, tf.Tensor]) -> Any:
        """Epsilon-greedy among the allowed actions."""
        if isinstance(distribution, Joint):
            mixed = Joint(
                tf.nest.map_structure(lambda p: p.epsilon_greedy(inputs["epsilon"]), distribution.parts)
            )
        else:
            mixed = distribution.epsilon_greedy(inputs["epsilon"])
        return OffPolicyLearner.explore(mixed, inputs)

    def exploration_inputs(self, num_envs: int, warming_up: bool) -> Arrays:
        ladder = self.epsilon ** (1 + self.epsilon_spread * np.linspace(0, 1, num_envs))
        return {"epsilon": np.where(warming_up, 1, ladder).astype(np.float32)}

    def compute_losses(self, batch: Batch, outputs: Unrolled) -> Losses:
        squash = returns.squash if self.rescale_values else tf.identity
        unsquash = returns.unsquash if self.rescale_values else tf.identity
        mask = batch["loss_mask"]

        # Double Q-learning: this network picks the best allowed action, and the target network values it.
        lagging = self.target_network.unroll(batch)
        best = losses.duelling_q(lagging.value, lagging.distribution, outputs.distribution.mode())
        scaled = {**batch, "rewards": batch["rewards"] * self.reward_scale}
        targets = squash(returns.n_step_returns(scaled, unsquash(best), self.discount, self.n_step))

        q = losses.duelling_q(outputs.value, outputs.distribution, batch["actions"])
        terms = (
            Losses()
            .add("td_loss", batch.get("weights", 1.0) * losses.squared_error(q, targets))
            .add(
                "behavior_loss",
                losses.cloning(outputs.distribution, batch["actions"], mask),
                self.cloning_weight,
            )
            .add("td_error", tf.abs(q - targets), 0)
            .add("q", unsquash(q) / self.reward_scale, 0)
        )
        terms.priorities = losses.sequence_priorities(q - targets, mask, self.priority_mix)
        return terms
