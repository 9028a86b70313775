"""Behaviour cloning: maximum likelihood of the logged actions."""

from __future__ import annotations

import keras

from tfrnnpolicy import losses
from tfrnnpolicy.toolkit import Batch, Learner, Losses, Unrolled


@keras.saving.register_keras_serializable("tfrnnpolicy")
class BC(Learner):
    """Learns to act as the logs did. Its loss is the negative log-probability of each logged action.

    It takes the arguments of `Learner`, and leaves the policy's value as it is.
    """

    def compute_losses(self, batch: Batch, outputs: Unrolled) -> Losses:
        return Losses().add(
            "loss", losses.cloning(outputs.distribution, batch["actions"], batch["loss_mask"])
        )
