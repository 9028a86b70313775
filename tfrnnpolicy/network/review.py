"""What a user's layers do that training cannot honour, found before it starts."""

from __future__ import annotations

from collections.abc import Iterator

import keras
import numpy as np
import tensorflow as tf

from tfrnnpolicy._internal import trees
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy._internal.wording import warn
from tfrnnpolicy.network.network import Network, greedy
from tfrnnpolicy.spaces.probes import random_inputs

_STRENGTHS = ("rate", "dropout", "recurrent_dropout", "stddev")


def warn_of_troubles(net: Network) -> None:
    """Warns of each thing in the users' layers that will not work as it does in plain Keras."""
    for trouble in _troubles(net):
        warn(trouble)


def _troubles(net: Network) -> Iterator[str]:
    for layer in net.user_layers():
        name = f"The layer {layer.name!r} ({type(layer).__name__})"
        if isinstance(layer, keras.layers.BatchNormalization) and _is_unset(layer.moving_mean):
            yield (
                f"{name} has no statistics, and will get none: acting and training must compute the same, so "
                "encoders never run in training mode. Use LayerNormalization, or a pretrained "
                "BatchNormalization."
            )
        elif isinstance(layer, keras.layers.Normalization) and _is_unadapted(layer):
            yield f"{name} has no statistics, and passes its inputs on as they are. Call its `adapt` first."
        elif _is_random_in_training(layer):
            yield (
                f"{name} adds no noise here: acting and training must compute the same, so layers never run "
                "in training mode. Remove it, and regularise with `kernel_regularizer` or AdamW."
            )
    if net.user_layers():
        yield from _tried_out(net)


def _is_unset(mean: keras.Variable) -> bool:
    return not np.any(mean.numpy())


def _is_unadapted(layer: keras.layers.Normalization) -> bool:
    return not np.any(layer.mean) and bool(np.all(layer.variance == 1))


def _is_random_in_training(layer: keras.layers.Layer) -> bool:
    is_keras_own = type(layer).__module__.startswith("keras")
    strengths = [getattr(layer, name, 0) for name in _STRENGTHS]
    is_noisy = any(isinstance(strength, float) and strength > 0 for strength in strengths)
    return is_keras_own and (is_noisy or type(layer).__name__.startswith("Rand"))


def _tried_out(net: Network) -> Iterator[str]:
    """A step's result must depend on that step's inputs and on nothing else."""
    inputs = random_inputs(net.interface, np.random.default_rng(0), rows=3, width=2)
    inputs["state"] = np.asarray(net.initial_state(3))

    def step(rows: slice) -> np.ndarray:
        given: Tree = trees.map_tree(tf.constant, trees.take(inputs, rows))
        decision = net.step(given, greedy)
        return np.append(decision.state[0], decision.value[0])

    frozen = {id(weight): (weight, weight.numpy()) for weight in net.non_trainable_weights}
    try:
        first, again, alone = step(slice(3)), step(slice(3)), step(slice(1))
    except (tf.errors.OpError, ValueError):
        return  # the layer refuses random inputs
    changed = [pair for pair in frozen.values() if not np.array_equal(pair[0].numpy(), pair[1], True)]
    for weight, value in changed:
        weight.assign(value)
    if changed or not np.array_equal(first, again, equal_nan=True):
        yield (
            "One of the policy's own layers is random or keeps a state from call to call, so training will "
            "not see what acting saw. Keep what must be remembered in the state of a core."
        )
    elif not np.allclose(first, alone, rtol=0.02, atol=0.02, equal_nan=True):
        yield (
            "One of the policy's own layers mixes the rows of its input, so that padding and other envs "
            "change a step's result. Make it treat each row by itself."
        )
