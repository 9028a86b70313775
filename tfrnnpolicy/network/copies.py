"""Copies of users' layers, for critics and target networks."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import keras
import numpy as np
import tensorflow as tf

from tfrnnpolicy._internal import framework, trees
from tfrnnpolicy._internal.storable import refresh_constants
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy._internal.wording import warn
from tfrnnpolicy.encoders.user import UserEncoder

Layers = TypeVar("Layers", bound=keras.layers.Layer | Mapping[str, keras.layers.Layer] | None)


def clone(layers: Layers) -> Layers:
    """Layers of the same configuration with new weights: of one layer, a dict of them, or None."""
    if isinstance(layers, Mapping):
        return {key: clone(layer) for key, layer in layers.items()}  # type: ignore[return-value]
    if layers is None:
        return layers
    inner = {type(layer).__name__: type(layer) for layer in framework.sublayers(layers)}
    try:
        # While `load_model` runs, Keras makes all copies of a layer one object, but only on that thread.
        with ThreadPoolExecutor(1) as thread:
            config = thread.submit(keras.saving.serialize_keras_object, layers).result()
        # Safe mode guards against files; this config comes from a live layer.
        copy = keras.saving.deserialize_keras_object(
            config, inner | _share_functions(layers, config), safe_mode=False
        )
    except (NotImplementedError, TypeError, ValueError) as error:
        raise ValueError(
            f"A critic needs its own copy of the layer {layers.name!r}, which could not be rebuilt from its "
            f"config. Give it a `get_config` that returns its constructor's arguments. ({error})"
        ) from error
    _copy_constants(layers, copy)  # a lookup cannot even be called without its vocabulary
    if copy.built and layers.built:
        copy_state(layers, copy, trained_too=False)
    return copy


def copy_state(original: keras.layers.Layer, copy: keras.layers.Layer, *, trained_too: bool) -> None:
    """Gives a built copy the original's constants and frozen weights, and if asked all the others too."""
    _copy_constants(original, copy)
    for theirs, ours in paired_weights(original, copy):
        if trained_too or not theirs.trainable:
            ours.assign(theirs)
    refresh_constants(copy)


def copy_trainability(original: keras.layers.Layer, copy: keras.layers.Layer) -> None:
    """Freezes in the copy what is frozen in the original, and nothing else."""
    for theirs, ours in zip(framework.sublayers(original), framework.sublayers(copy)):
        if ours.trainable != theirs.trainable:
            ours.trainable = theirs.trainable
    for theirs, ours in paired_weights(original, copy):
        ours.trainable = theirs.trainable


def check_copy(original: keras.layers.Layer, copy: UserEncoder) -> None:
    """Warns unless a critic's encoder computes what the layer does that it was copied from."""
    if [w.shape for w in _in_order(original)] != [w.shape for w in _in_order(copy.layer)]:
        same = not any(not weight.trainable for weight in original.weights)
    else:
        example = copy.example()
        first, again, ours = (
            trees.map_tree(np.asarray, layer(example, training=False))
            for layer in (original, original, copy.layer)
        )
        is_random = not np.array_equal(first, again, equal_nan=True)
        same = is_random or np.allclose(first, ours, rtol=1e-4, atol=0, equal_nan=True)
    if not same:
        warn(
            f"A critic's copy of the encoder {original.name!r} does not compute what the original does. Keep "
            "all of the layer's state in its weights or its `get_config`, and give it the same inputs in the "
            "critic as in the actor."
        )


def paired_weights(
    original: keras.layers.Layer, copy: keras.layers.Layer
) -> list[tuple[keras.Variable, keras.Variable]]:
    """No pairs if the shapes differ, as they may when the critic sees more keys than the actor."""
    theirs, ours = _in_order(original), _in_order(copy)
    return list(zip(theirs, ours)) if [w.shape for w in theirs] == [w.shape for w in ours] else []


def _share_functions(layer: keras.layers.Layer, config: Tree) -> dict[str, Callable[..., Any]]:
    """Makes `config` name each `Lambda`'s live function: rebuilt, it would lose its globals."""
    lambdas = {part.name: part for part in framework.sublayers(layer) if type(part) is keras.layers.Lambda}
    functions = {}
    waiting = [config]
    while waiting:
        node = waiting.pop()
        if isinstance(node, dict) and "function" in node and node.get("name") in lambdas:
            node["function"] = f"function of {node['name']}"
            functions[node["function"]] = lambdas[node["name"]].function
        elif isinstance(node, dict | list):
            waiting += node.values() if isinstance(node, dict) else node
    return functions


def _in_order(layer: keras.layers.Layer) -> list[keras.Variable]:
    """The weights in an order that does not depend on when they were frozen, as that of `weights` does."""

    def age(weight: keras.Variable) -> tuple[str, int]:
        numbered = re.fullmatch(r"(variable)_?(\d*)", weight.name)
        return (numbered[1], int(numbered[2] or 0)) if numbered else (weight.name, 0)

    seen: dict[int, keras.Variable] = {}
    for part in reversed(framework.sublayers(layer)):
        seen |= {id(weight): weight for weight in sorted(part.weights, key=age) if id(weight) not in seen}
    return list(seen.values())


def _copy_constants(original: keras.layers.Layer, copy: keras.layers.Layer) -> None:
    """State that is neither a weight nor in the config: vocabularies, arrays, and TensorFlow's variables."""
    for theirs, ours in zip(framework.sublayers(original), framework.sublayers(copy)):
        if hasattr(theirs, "get_vocabulary") and theirs.vocabulary_size() > ours.vocabulary_size():
            ours.set_vocabulary(theirs.get_vocabulary())
        for name, value in vars(theirs).items():
            ours_value = vars(ours).get(name)
            if isinstance(value, np.ndarray | tf.Tensor):
                if ours_value is None or np.shape(ours_value) == np.shape(value):
                    setattr(ours, name, value)
            elif isinstance(value, tf.Variable) and isinstance(ours_value, tf.Variable):
                if ours_value.shape == value.shape:
                    ours_value.assign(value)
            elif type(value) is float and type(ours_value) is float:
                setattr(ours, name, value)
