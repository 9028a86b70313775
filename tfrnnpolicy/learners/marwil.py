"""Monotonic advantage re-weighted imitation learning (Wang et al. 2018)."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfrnnpolicy import checks
from tfrnnpolicy.data.steps import Batch
from tfrnnpolicy.learners import losses
from tfrnnpolicy.learners.base import Learner
from tfrnnpolicy.learners.losses import Losses
from tfrnnpolicy.learners.returns import discounted_returns
from tfrnnpolicy.policy import Policy
from tfrnnpolicy.tensors import Tensor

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
        value_weight: The weight of the value loss.
        learning_rate: Of the default optimiser.
        learning_rate_schedule: "linear", "cosine" or "constant", over each call to `fit`.
        max_gradient_norm: Gradients are clipped to this global norm. None does not clip.
        name: The model's name.
    """

    _logged = ("loss", "policy_loss", "value_loss")
    _fields = ("rewards", "terminated", "truncated")
    _lookahead = 1

    def __init__(
        self,
        policy: Policy,
        *,
        beta: float = 1.0,
        max_weight: float = 20.0,
        discount: float = 0.99,
        value_weight: float = 1.0,
        learning_rate: float = 3e-3,
        learning_rate_schedule: str = "cosine",
        max_gradient_norm: float | None = 1.0,
        name: str | None = None,
    ):
        super().__init__(
            policy,
            name,
            beta=checks.within("beta", beta, 0),
            max_weight=checks.within("max_weight", max_weight, 1),
            discount=checks.within("discount", discount, 0, 1),
            value_weight=checks.within("value_weight", value_weight, 0),
            learning_rate=learning_rate,
            learning_rate_schedule=learning_rate_schedule,
            max_gradient_norm=max_gradient_norm,
        )
        self._mean_square_advantage = self.add_weight(shape=(), initializer="ones", trainable=False)
        # Steps, episode ends and the sum of |reward| in the data, which give the size of a return.
        self._totals = self.add_weight(shape=(3,), initializer="zeros", trainable=False)
        self.compile()

    def _survey(self, steps: Mapping[str, Any], real: np.ndarray, normalize: bool) -> None:
        super()._survey(steps, real, normalize)
        if not self.optimizer.iterations.numpy():
            ends = ((steps["terminated"] | steps["truncated"]) & real).sum()
            self._totals.assign_add(
                np.array([real.sum(), ends, np.abs(steps["rewards"]).sum(where=real)], "float32")
            )

    def _loss_terms(self, batch: Batch, controls: Mapping[str, Tensor]) -> Losses:
        settings, out = self._settings, self._unroll(self.policy._network, batch)
        # Returns are brought to about 1, or the value loss would drown the policy's in a shared memory.
        steps, ends, paid = tf.unstack(tf.convert_to_tensor(self._totals))
        scale = tf.where(
            paid > 0, tf.maximum(tf.maximum(ends, 1), steps * (1 - settings["discount"])) / paid, 1.0
        )
        scaled = {**batch, "rewards": batch["rewards"] * scale}
        returns = discounted_returns(scaled, tf.stop_gradient(out.value), settings["discount"])
        advantages = (returns - out.value) * tf.math.rsqrt(self._mean_square_advantage + 1e-8)
        weights = losses.advantage_weights(advantages, settings["beta"], settings["max_weight"])
        policy_loss = weights * losses.cloning(out.distribution, batch["actions"], batch["loss_mask"])
        value_loss = losses.squared_error(out.value, returns)
        terms = (policy_loss + settings["value_weight"] * value_loss, policy_loss, value_loss)
        return Losses(dict(zip(self._logged, terms)), batch["loss_mask"])

    def _after_update(self, means: Mapping[str, Tensor], healthy: Tensor) -> None:
        share = 1 / tf.minimum(tf.cast(self.optimizer.iterations, tf.float32), _AVERAGED_UPDATES)
        change = share * (2 * means["value_loss"] - self._mean_square_advantage)
        self._mean_square_advantage.assign_add(tf.where(healthy, change, 0.0))
