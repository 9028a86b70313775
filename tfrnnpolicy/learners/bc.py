"""Behaviour cloning: maximum likelihood of the logged actions."""

from __future__ import annotations

from collections.abc import Mapping

import keras

from tfrnnpolicy.data.steps import Batch
from tfrnnpolicy.learners import losses
from tfrnnpolicy.learners.base import Learner
from tfrnnpolicy.learners.losses import Losses
from tfrnnpolicy.policy import Policy
from tfrnnpolicy.tensors import Tensor


@keras.saving.register_keras_serializable("tfrnnpolicy")
class BC(Learner):
    """Learns to act as the logs did. Its loss is the negative log-probability of each logged action.

    Args:
        policy: The policy to train. Its value is left as it is.
        learning_rate: Of the default optimiser.
        learning_rate_schedule: "linear", "cosine" or "constant", over each call to `fit`.
        max_gradient_norm: Gradients are clipped to this global norm. None does not clip.
        name: The model's name.
    """

    def __init__(
        self,
        policy: Policy,
        *,
        learning_rate: float = 3e-3,
        learning_rate_schedule: str = "cosine",
        max_gradient_norm: float | None = 1.0,
        name: str | None = None,
    ):
        super().__init__(
            policy,
            name,
            learning_rate=learning_rate,
            learning_rate_schedule=learning_rate_schedule,
            max_gradient_norm=max_gradient_norm,
        )
        self.compile()

    def _loss_terms(self, batch: Batch, controls: Mapping[str, Tensor]) -> Losses:
        distribution = self._unroll(self.policy._network, batch).distribution
        return Losses(
            {"loss": losses.cloning(distribution, batch["actions"], batch["loss_mask"])}, batch["loss_mask"]
        )
