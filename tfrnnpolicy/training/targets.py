"""Target networks, which follow the networks that are trained."""

from __future__ import annotations

import keras
import tensorflow as tf

from tfrnnpolicy._internal import framework
from tfrnnpolicy._internal.storable import refresh_constants
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy.encoders.normalizer import Normalizer
from tfrnnpolicy.network import copies

_Pairs = list[tuple[keras.Variable, keras.Variable]]


class Targets:
    """Each weight of a learner's target networks, paired with the weight that it follows."""

    def __init__(self) -> None:
        self.weights: _Pairs = []
        self._statistics: _Pairs = []
        self._layers: list[keras.layers.Layer] = []

    def add(self, target: keras.layers.Layer, source: keras.layers.Layer) -> None:
        pairs = [(ours, theirs) for theirs, ours in copies.paired_weights(source, target)]
        if not pairs:
            raise ValueError(
                f"The target {target.name!r} must be built, with the weights' shapes of its source."
            )
        self.weights += pairs
        self._layers.append(target)
        for ours, theirs in zip(framework.sublayers(target), framework.sublayers(source)):
            if isinstance(ours, Normalizer):
                self._statistics += zip(ours.weights, theirs.weights)

    def move(self, rate: Tensor) -> None:
        """Moves each target this share of the way to its source. It runs in the graph."""
        for target, source in self.weights:
            if source.trainable:
                target.assign_add(tf.cast(rate, target.dtype) * (source - target))

    def catch_up(self) -> None:
        """Makes the targets equal to their sources."""
        for target, source in self.weights:
            target.assign(source)
        for layer in self._layers:
            refresh_constants(layer)

    def share_statistics(self) -> None:
        """Statistics are not learned, and a lagging copy of them would be in the wrong units."""
        for target, source in self._statistics:
            target.value.assign(source.value, read_value=False)
