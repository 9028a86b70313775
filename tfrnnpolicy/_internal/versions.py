"""Format versions of policies and learners, and how the weights of version 1 fit today's layers."""

from __future__ import annotations

from collections.abc import Mapping

import keras
import numpy as np
from numpy.typing import ArrayLike

from tfrnnpolicy._internal import framework

FORMAT_VERSION = 2


class SinceVersion2(keras.layers.Layer):
    """A layer of state that version 1 files lack. Loading one gives it the values that behave as that did.

    A rule that is a weight follows its model through every kind of saving, and into functions traced earlier.
    """

    def __init__(self) -> None:
        super().__init__(autocast=False)
        self._version_1_values: list[np.ndarray] = []
        self.built = True

    def add_state(
        self, value: ArrayLike, in_version_1: ArrayLike | None = None, dtype: str = "float32"
    ) -> keras.Variable:
        """A weight that is not trained. By default it starts as version 1 needs it."""
        start = np.asarray(value, dtype)
        self._version_1_values.append(start if in_version_1 is None else np.asarray(in_version_1, dtype))
        return self.add_weight(start.shape, lambda *_, **__: start, dtype, trainable=False)

    def load_own_variables(self, store: Mapping[str, np.ndarray]) -> None:
        if len(store):
            super().load_own_variables(store)
        else:
            self.behave_as_version_1()

    def behave_as_version_1(self) -> None:
        for weight, value in zip(self.weights, self._version_1_values):
            weight.assign(value)


def version_1_weights(model: keras.layers.Layer) -> list[keras.Variable]:
    """`model.weights` as version 1 listed them."""
    added = {id(weight) for layer in _added_layers(model) for weight in layer.weights}
    return [weight for weight in model.weights if id(weight) not in added]


def behave_as_version_1(model: keras.layers.Layer) -> None:
    for layer in _added_layers(model):
        layer.behave_as_version_1()


def _added_layers(model: keras.layers.Layer) -> list[SinceVersion2]:
    return [layer for layer in framework.sublayers(model) if isinstance(layer, SinceVersion2)]
