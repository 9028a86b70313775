"""Monotonic advantage re-weighted imitation learning (Wang et al. 2018)."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from tfrnnpolicy import losses, returns
from tfrnnpolicy.toolkit import Batch, Learner, Losses, Number, Policy, Setting, Unrolled

_AVERAGED_UPDATES = 100


@keras.saving.register_keras_serializable("tfrnnpolicy")
class MARWIL(Learner):
    """Clones logged actions, each weighted by `exp(beta * advantage / typical advantage)`.

    Returns are summed to the end of each sequence. Where the episode goes on, or was truncated, the value of
    the next observation stands for the rest; if the log lacks that one, the last step's own value does.

    Args:
        policy: The policy to train.
        beta: How much better actions are preferred. 0 is behaviour cloning.
        max_weight: The bound on the exponential weight.
        discount: The discount per step.
        gae_lambda: The trace of the returns. Near 1 the value of a small log comes to know each episode's
            luck by heart, and then finds no action better than another.
        value_weight: The weight of the value loss.
        learning_rate: As in `Learner`, like the remaining arguments.
    """

    batch_fields = ("rewards", "terminated", "truncated")
    lookahead = 1

    beta = Setting.number(0)
    max_weight = Setting.number(1)
    discount = Setting.number(0, 1)
    gae_lambda = Setting.number(0, 1)
    value_weight = Setting.number(0)

    def __init__(
        self,
        policy: Policy,
        *,
        beta: Number = 1.0,
        max_weight: Number = 20.0,
        discount: Number = 0.99,
        gae_lambda: Number = 0.8,
        value_weight: Number = 1.0,
        learning_rate: Number = 3e-3,
        learning_rate_schedule: str = "cosine",
        max_gradient_norm: Number | None = 1.0,
        name: str | None = None,
    ):
        super().__init__(
            policy,
            learning_rate=learning_rate,
            learning_rate_schedule=learning_rate_schedule,
            max_gradient_norm=max_gradient_norm,
            name=name,
        )
        self.beta = beta
        self.max_weight = max_weight
        self.discount = discount
        self.gae_lambda = gae_lambda
        self.value_weight = value_weight
        self._mean_square_advantage = self.add_weight(shape=(), initializer="ones", trainable=False)
        # Steps, episode ends and the sum of |reward| in the data, which give the size of a return.
        self._totals = self.add_weight(shape=(3,), initializer="zeros", trainable=False)

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        # Version 1 had no trace, which is the same as one of 1.
        return super().from_config({"gae_lambda": 1.0, **config}, custom_objects)

    def observe(self, steps: Mapping[str, np.ndarray], real: np.ndarray) -> None:
        if not self.optimizer.iterations.numpy():
            ends = ((steps["terminated"] | steps["truncated"]) & real).sum()
            paid = np.abs(steps["rewards"]).sum(where=real)
            self._totals.assign_add(np.array([real.sum(), ends, paid], "float32"))

    def compute_losses(self, batch: Batch, outputs: Unrolled) -> Losses:
        scaled = {**batch, "rewards": batch["rewards"] * self._reward_scale()}
        targets = returns.discounted_returns(
            scaled, tf.stop_gradient(outputs.value), self.discount, self.gae_lambda
        )
        advantages = (targets - outputs.value) * tf.math.rsqrt(self._mean_square_advantage + 1e-8)
        weights = losses.advantage_weights(advantages, self.beta, self.max_weight)
        cloning = losses.cloning(outputs.distribution, batch["actions"], batch["loss_mask"])
        return (
            Losses()
            .add("policy_loss", weights * cloning)
            .add("value_loss", losses.squared_error(outputs.value, targets), self.value_weight)
        )

    def after_update(self, logs: dict[str, tf.Tensor]) -> None:
        share = 1 / tf.clip_by_value(tf.cast(self.optimizer.iterations, tf.float32), 1, _AVERAGED_UPDATES)
        self._mean_square_advantage.assign_add(share * (2 * logs["value_loss"] - self._mean_square_advantage))

    def _reward_scale(self) -> tf.Tensor:
        """Brings returns to about 1, or the value loss would drown the policy's in a shared memory."""
        steps, ends, paid = tf.unstack(tf.convert_to_tensor(self._totals))
        horizons = tf.maximum(tf.maximum(ends, 1), steps * (1 - self.discount))
        return tf.where(paid > 0, horizons / paid, 1.0)
