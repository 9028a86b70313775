"""`class_weight` in `policy.fit`, as a weight for each step. Keras would take a row's steps for one label."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from gymnasium import spaces

from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy.policy.adapting import named
from tfrnnpolicy.spaces.interface import Interface


def with_target(x: Any, y: Any) -> tuple[Any, Any]:
    """Moves the `actions` of a dict `x` to `y`. Without a `y`, Keras drops the weights."""
    if y is None and isinstance(x, Mapping) and {"observations", "actions"} <= x.keys():
        return {key: part for key, part in x.items() if key != "actions"}, x["actions"]
    return x, y


def as_sample_weights(interface: Interface, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of Keras' `fit`, with `class_weight` turned into weights `[N, T]`."""
    arguments = dict(arguments)
    by_action, x = arguments.pop("class_weight"), arguments["x"]
    _check(interface, by_action, arguments["sample_weight"])

    def weights_of(x: Any, y: Any) -> Tensor:
        actions = named(interface, x)["actions"] if y is None else y
        actions = tf.cast(
            actions.to_tensor() if isinstance(actions, tf.RaggedTensor) else actions, tf.float32
        )
        weights = tf.ones_like(actions)
        for action, weight in by_action.items():
            weights = tf.where(actions == float(action), float(weight), weights)
        return weights

    def weighted(*batch: Any) -> tuple[Any, Any, Tensor]:
        x, y, own_weights = keras.utils.unpack_x_y_sample_weight(batch)
        _check(interface, by_action, own_weights)
        return *with_target(x, y), weights_of(x, y)

    if isinstance(x, tf.data.Dataset):
        return arguments | {"x": x.map(tf.autograph.experimental.do_not_convert(weighted))}
    if isinstance(x, keras.utils.PyDataset) or hasattr(x, "__next__"):
        raise ValueError(
            "`class_weight` needs arrays or a `tf.data.Dataset`. Have this source give weights [B, T] as the "
            "third part of each batch instead."
        )
    weights = np.array(weights_of(x, arguments["y"]))
    if arguments.get("validation_split") and arguments.get("validation_data") is None:
        weights[int(len(weights) * (1 - arguments["validation_split"])) :] = 1  # as in Keras: unweighted
    return arguments | {"sample_weight": weights}


def _check(interface: Interface, by_action: Mapping[int, float], sample_weight: Any) -> None:
    space = interface.action_space
    if not isinstance(space, spaces.Discrete):
        raise ValueError(
            f"`class_weight` needs a Discrete action, got {space}. Pass `sample_weight`, [N, T]."
        )
    if sample_weight is not None:
        raise ValueError("`class_weight` and `sample_weight` cannot be combined. Multiply them into one.")
    if unknown := [action for action in by_action if int(action) not in space]:
        raise ValueError(f"`class_weight` has the keys {unknown}: expected actions of {space}.")
