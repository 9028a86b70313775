"""The losses that Keras layers bring with them: regularisers, and `add_loss`."""

from __future__ import annotations

import keras

from tfrnnpolicy._internal import framework
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy._internal.wording import warn
from tfrnnpolicy.encoders.user import UserEncoder, activity_losses


def layer_losses(learner: keras.Model) -> list[Tensor]:
    """Scalars, after a forward pass: of the trainable weights, and of the encoders on real steps."""
    regularized = [weight for weight in learner.trainable_weights if weight.regularizer is not None]
    losses = [weight.regularizer(weight) for weight in regularized]
    encoders = _encoders_with_losses(learner)
    for encoder in encoders:
        if encoder.trainable and encoder.ran_in_this_graph():
            losses += activity_losses(encoder.layer)
    counted = {id(layer) for encoder in encoders for layer in framework.sublayers(encoder.layer)}
    for layer in framework.sublayers(learner):
        if id(layer) not in counted and framework.has_own_losses(layer):
            warn(
                f"The layer {layer.name!r} has an activity regulariser or calls `add_loss`, and that loss is "
                "left out: outside an encoder, it would count padded steps. Add it in `compute_losses` as "
                "[B, T]."
            )
    return losses


def needs_real_rows(learner: keras.Model) -> bool:
    """Whether some layer is run on the real steps alone, whose number no compiled shape can follow."""
    return bool(_encoders_with_losses(learner))


def _encoders_with_losses(learner: keras.Model) -> list[UserEncoder]:
    layers = framework.sublayers(learner)
    return [layer for layer in layers if isinstance(layer, UserEncoder) and layer.has_activity_losses]
