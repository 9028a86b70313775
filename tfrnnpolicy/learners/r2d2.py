"""Recurrent replay distributed DQN (Kapturowski et al. 2019), on one machine."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfrnnpolicy import checks, network
from tfrnnpolicy.data.steps import Batch
from tfrnnpolicy.distributions import ActionDistribution, Categorical, Joint
from tfrnnpolicy.distributions.joint import parts_of
from tfrnnpolicy.learners import losses, returns
from tfrnnpolicy.learners.losses import Losses
from tfrnnpolicy.learners.off_policy import OffPolicy
from tfrnnpolicy.policy import Policy
from tfrnnpolicy.spaces.spec import leaves
from tfrnnpolicy.tensors import Tensor


def explore(distribution: ActionDistribution, inputs: Mapping[str, Any]) -> Any:
    """Epsilon-greedy among the allowed actions, with `inputs["epsilon"]`, `[B]`."""

    def mix(part: Categorical) -> Categorical:
        return losses.epsilon_greedy(part, inputs["epsilon"])

    mixed = Joint(distribution._each(mix)) if isinstance(distribution, Joint) else mix(distribution)
    return network.sample(mixed, inputs)


@keras.saving.register_keras_serializable("tfrnnpolicy")
class R2D2(OffPolicy):
    """Double, duelling, n-step Q-learning over sequences, for discrete actions, from envs, logs or both.

    The policy's logits are the advantages and its value the duelling value, so its greedy action is the
    best Q. The parts of a composite action add their advantages. On an env, `fit` defaults to 8 envs and 32
    sequences of 32 steps, with 8 steps of burn-in.

    Args:
        policy: The policy to train. Use it greedily: its logits are not log-probabilities.
        updates_per_step: Updates for each env step.
        replay_capacity: In env steps.
        warmup_steps: Env steps of random legal actions, `prefill` included, before updates begin.
        discount: The discount per step.
        n_step: Rewards summed before bootstrapping.
        target_rate: The share of the way that the target network moves in each update.
        epsilon: Env `i` of `N` explores with probability `epsilon ** (1 + epsilon_spread * i / (N - 1))`.
        epsilon_spread: See `epsilon`.
        rescale_values: Whether Q is learned through `sign(x) * (sqrt(|x| + 1) - 1) + 0.001 * x`.
        stored_state: Whether burn-in starts from the state that the policy had when it acted, or a fresh one.
        behavior_weight: The weight of the conservative penalty `logsumexp(Q) - Q[action]`. By default 1 on
            logs and 0 on an env.
        priority_exponent: 0 samples evenly; 1 in proportion to each sequence's error.
        priority_mix: The share of the maximum in that error; the rest is the mean.
        importance_exponent: How fully importance weights make up for uneven sampling.
        checkpoint_replay: Whether checkpoints hold the replay. Without it, a resumed run warms up again.
        learning_rate: Of the default optimiser.
        learning_rate_schedule: "linear", "cosine" or "constant", over each call to `fit`.
        max_gradient_norm: Gradients are clipped to this global norm. None does not clip.
        name: The model's name.
    """

    _logged = ("loss", "td_error", "q")
    _choose = staticmethod(explore)

    def __init__(
        self,
        policy: Policy,
        *,
        updates_per_step: float = 0.03125,
        replay_capacity: int = 200_000,
        warmup_steps: int = 1000,
        discount: float = 0.99,
        n_step: int = 5,
        target_rate: float = 0.02,
        epsilon: float = 0.4,
        epsilon_spread: float = 4.0,
        rescale_values: bool = True,
        stored_state: bool = True,
        behavior_weight: float | None = None,
        priority_exponent: float = 0.9,
        priority_mix: float = 0.9,
        importance_exponent: float = 0.6,
        checkpoint_replay: bool = False,
        learning_rate: float = 1e-3,
        learning_rate_schedule: str = "linear",
        max_gradient_norm: float | None = 10.0,
        name: str | None = None,
    ):
        settings = {key: value for key, value in locals().items() if key not in ("self", "__class__")}
        for key in ("epsilon", "priority_mix"):
            checks.within(key, settings[key], 0, 1)
        checks.within("epsilon_spread", epsilon_spread, 0)
        super().__init__(**settings)
        for leaf in leaves(policy._interface.action):
            if not leaf.discrete:
                raise ValueError(
                    f"R2D2 needs discrete actions, and `{leaf.name}` is {leaf.space}. Use SAC or PPO."
                )
        self._lookahead = checks.whole("n_step", n_step, "time steps")
        self._stores_states = bool(stored_state)
        self._target = policy._network.copy()
        self._target.trainable = False
        self._start_targets()
        self.compile()

    def _target_pairs(self) -> list[tuple[Any, Any]]:
        return list(zip(self._target.weights, self.policy._network.weights))

    def _exploration(self, num_envs: int, warming_up: bool) -> dict[str, np.ndarray]:
        ladder = self._settings["epsilon"] ** (
            1 + self._settings["epsilon_spread"] * np.linspace(0, 1, num_envs)
        )
        return {"epsilon": np.where(warming_up, 1, ladder).astype(np.float32)}

    def _loss_terms(self, batch: Batch, controls: Mapping[str, Tensor]) -> Losses:
        settings, mask = self._settings, returns.has_target(batch)
        squash, unsquash = (
            (returns.squash, returns.unsquash) if settings["rescale_values"] else (tf.identity,) * 2
        )
        out, lagging = self._unroll(self.policy._network, batch), self._unroll(self._target, batch)
        parts = parts_of(out.distribution)
        # Double Q-learning: this network picks the best allowed action, and the target network values it.
        best = losses.duelling_q(
            lagging.value, parts_of(lagging.distribution), [part._mode() for part in parts]
        )
        targets = squash(returns.n_step_returns(batch, unsquash(best), settings["discount"], self._lookahead))
        q = losses.duelling_q(out.value, parts, tf.nest.flatten(batch["actions"]))
        loss = batch.get("weights", 1.0) * losses.squared_error(q, targets)
        loss += controls["behavior_weight"] * losses.cloning(out.distribution, batch["actions"], mask)
        terms = {"loss": loss, "td_error": tf.abs(q - targets), "q": unsquash(q)}
        return Losses(terms, mask, losses.sequence_priorities(q - targets, mask, settings["priority_mix"]))
