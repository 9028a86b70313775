"""Answers to "has this model changed?". Each function gives a value to compare with an earlier one.

| Function | Changes with | Used to |
|---|---|---|
| `python_attributes`, `derived_constants` | What a trace holds as constants | Trace again |
| `stock_layers` | All that a model computes, apart from its weights | Share traces between models |
| `layer_options` | What a layer's weights mean | Refuse a checkpoint |
| `weights_digest`, `weights_checksum` | The weights | Keep cached features; tell exports apart |
"""

from __future__ import annotations

import hashlib
import json
import zlib
from collections.abc import Hashable, Iterable

import keras
import numpy as np
import tensorflow as tf

from tfrnnpolicy._internal import framework

# Entries of a layer's config that do not change what its weights mean.
_INCIDENTAL_OPTIONS = ("name", "seed", "trainable")
_INCIDENTAL_ATTRIBUTES = ("name", "stop_training")

# A layer's class name, and its options. Lists and dicts are JSON, and any other object is None.
LayerOptions = tuple[str, dict[str, int | float | str | None]]


def python_attributes(layer: keras.layers.Layer) -> tuple[tuple[str, Hashable], ...]:
    """The layer's public attributes that are numbers, text or None, and its activation, with their names."""
    return tuple(
        (name, value)
        for name, value in vars(layer).items()
        if not name.startswith("_") and name not in _INCIDENTAL_ATTRIBUTES
        if isinstance(value, int | float | str | None) or name == "activation"
    )


def derived_constants(layers: Iterable[keras.layers.Layer]) -> tuple[bytes, ...]:
    """The tensors that layers have derived from their weights, such as a `Normalization`'s mean."""
    attributes = (value for layer in layers for value in vars(layer).values())
    return tuple(value.numpy().tobytes() for value in attributes if isinstance(value, tf.Tensor))


def is_stock(instance: object) -> bool:
    """Whether Keras or this package wrote the class, and no method of the instance has been replaced."""
    kind = type(instance)
    replaced = {name for name, value in vars(instance).items() if callable(value) and hasattr(kind, name)}
    # Keras itself wraps `build`.
    return kind.__module__.startswith(("keras.", "tfrnnpolicy.")) and replaced <= {"build"}


def stock_layers(model: keras.layers.Layer) -> Hashable | None:
    """The classes and attributes of a model's layers; None unless those say all that the model computes."""
    layers = framework.sublayers(model)
    if not all(map(is_stock, layers)) or any(w.regularizer or w.constraint for w in model.weights):
        return None
    return tuple((*_class_and_methods(type(layer)), *python_attributes(layer)) for layer in layers)


def layer_options(layer: keras.layers.Layer) -> list[LayerOptions]:
    """The class and the options of a layer, and of each layer inside it."""

    def options(part: keras.layers.Layer) -> dict[str, int | float | str | None]:
        try:
            config = part.get_config()
        except NotImplementedError:
            return {}
        config = {name: value for name, value in config.items() if name not in _INCIDENTAL_OPTIONS}
        scalars = {name: x if isinstance(x, int | float | str) else None for name, x in config.items()}
        # Under names of their own, since earlier checkpoints hold None for them.
        nests = {
            f"{name} (listed)": json.dumps(value)
            for name, value in config.items()
            if isinstance(value, list | tuple | dict) and _is_plain(value)
        }
        return scalars | nests

    return [(type(part).__name__, options(part)) for part in framework.sublayers(layer)]


def weights_digest(weights: Iterable[keras.Variable]) -> bytes:
    """A SHA-256 of the weights' values. Their order does not count, since freezing a layer changes it."""
    digests = sorted(hashlib.sha256(weight.numpy().tobytes()).digest() for weight in weights)
    return hashlib.sha256(b"".join(digests)).digest()


def weights_checksum(weights: Iterable[keras.Variable], start: int = 0) -> int:
    """A CRC-32 of the weights' values, in order."""
    checksum = start
    for weight in weights:
        checksum = zlib.crc32(np.asarray(weight.numpy()).tobytes(), checksum)
    return checksum


def _is_plain(value: object) -> bool:
    """Whether a config's entry holds only numbers and text, and no layer, whose name would be incidental."""
    if isinstance(value, dict):
        return "class_name" not in value and all(map(_is_plain, value.items()))
    return (
        all(map(_is_plain, value))
        if isinstance(value, list | tuple)
        else isinstance(value, int | float | str | None)
    )


def _class_and_methods(kind: type) -> list[Hashable]:
    """A class, and the functions that this package defines for it. Patching the class changes them."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("tfrnnpolicy.")]
    return [kind, *(value for base in ours for value in vars(base).values() if callable(value))]
