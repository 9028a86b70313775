"""Format versions of policies and learners, and how the weights of earlier versions fit today's layers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

import keras
import numpy as np
from numpy.typing import ArrayLike

from tfrnnpolicy._internal import framework

FORMAT_VERSION = 3


class AddedState(keras.layers.Layer):
    """A layer of state that older files lack. Loading such a file sets the values that behave as it did.

    A rule that is a weight follows its model through every kind of saving, and into functions traced earlier.

    Attributes:
        since_version: The first format version that stores this layer.
    """

    since_version: ClassVar[int]

    def __init__(self) -> None:
        super().__init__(autocast=False)
        self._older_values: list[np.ndarray] = []
        self.built = True

    def add_state(
        self, value: ArrayLike, in_older_files: ArrayLike | None = None, dtype: str = "float32"
    ) -> keras.Variable:
        """A weight that is not trained. By default, older files get its starting value too."""
        start = np.asarray(value, dtype)
        self._older_values.append(start if in_older_files is None else np.asarray(in_older_files, dtype))
        return self.add_weight(start.shape, lambda *_, **__: start, dtype, trainable=False)

    def load_own_variables(self, store: Mapping[str, np.ndarray]) -> None:
        if len(store):
            super().load_own_variables(store)
        else:
            self.behave_as_older_file()

    def behave_as_older_file(self) -> None:
        for weight, value in zip(self.weights, self._older_values):
            weight.assign(value)


def weights_in_version(model: keras.layers.Layer, version: int) -> list[keras.Variable]:
    """`model.weights` as that format version listed them."""
    added = {id(weight) for layer in _added_after(model, version) for weight in layer.weights}
    return [weight for weight in model.weights if id(weight) not in added]


def behave_as_version(model: keras.layers.Layer, version: int) -> None:
    """Sets the state that this format version lacks."""
    for layer in _added_after(model, version):
        layer.behave_as_older_file()


def _added_after(model: keras.layers.Layer, version: int) -> list[AddedState]:
    layers = framework.sublayers(model)
    return [layer for layer in layers if isinstance(layer, AddedState) and layer.since_version > version]
