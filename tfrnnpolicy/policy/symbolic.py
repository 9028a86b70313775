"""A policy as a layer of a functional Keras model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import keras
import tensorflow as tf

from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy.policy.supervised import Supervised, prediction


class SymbolicOutputs(NamedTuple):
    """What a policy gives for Keras' symbolic tensors, which cannot hold a distribution."""

    action: Tree  # [B, T, ...], greedy
    prediction: Tree  # [B, T, ...]: each choice's probability, or the greedy continuous action
    value: Tensor  # [B, T]
    features: Tensor  # [B, T, F]
    state: Tensor  # [B, S]


@keras.saving.register_keras_serializable("tfrnnpolicy")
class PolicyLayer(keras.layers.Layer):
    """Maps a dict of `unroll`'s arguments to a dict of the fields of `SymbolicOutputs`."""

    def __init__(self, policy: Supervised, **kwargs: Any):
        super().__init__(**kwargs)
        self.policy = policy
        self.supports_masking = True
        self.built = True

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: Mapping[str, Tree], mask: Tree = None) -> dict[str, Tree]:
        given = dict(inputs)
        if "mask" not in given and "seq_lens" not in given:
            given["mask"] = _observations_mask(mask)
        outputs = self.policy.unroll_episodes(given)
        return {
            "action": outputs.distribution.mode(),
            "prediction": prediction(outputs.distribution),
            "value": outputs.value,
            "features": outputs.features,
            "state": outputs.state,
        }

    def compute_mask(self, inputs: Mapping[str, Tree], previous_mask: Tree) -> dict[str, Tree] | None:
        mask = inputs.get("mask", _observations_mask(previous_mask))
        if mask is None:
            return None
        like_action = self.policy.network.gate.padding_action()
        per_part = keras.tree.map_structure(lambda _: mask, like_action)
        return {"action": per_part, "prediction": per_part, "value": mask, "features": mask, "state": None}

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "policy": keras.saving.serialize_keras_object(self.policy)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**{**config, "policy": keras.saving.deserialize_keras_object(config["policy"])})


def _observations_mask(masks: Tree) -> Tensor:
    found = keras.tree.flatten((masks or {}).get("observations"))
    return next((mask for mask in found if mask is not None and len(mask.shape) == 2), None)
