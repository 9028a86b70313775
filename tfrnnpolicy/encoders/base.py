"""What every encoder is, and the choices that all layers of a policy share."""

from __future__ import annotations

import dataclasses

import keras

from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy._internal.trees import Tree

MESSAGE_ROUNDS = 3


@dataclasses.dataclass(frozen=True)
class Style:
    """The options of `Policy` that reach all of its layers."""

    units: int
    activation: str
    set_pooling: str
    convolve_frames: bool
    item_attention: int = 0
    message_rounds: int = MESSAGE_ROUNDS

    def dense(self, units: int | None = None) -> keras.layers.Dense:
        """A hidden layer."""
        initializer = keras.initializers.Orthogonal(2**0.5)
        return keras.layers.Dense(units or self.units, self.activation, kernel_initializer=initializer)


class Encoder(keras.layers.Layer):
    """Maps single steps of one space to features."""

    def __init__(self) -> None:
        super().__init__()

    def encode(self, raw: Tree, scaled: Tree, real: Tensor) -> Tensor:
        """Features `[N, F]`.

        Args:
            raw: Gated steps `[N, ...]`.
            scaled: The same, standardised.
            real: `[N]`, false on padding; or None when acting, where no loss is found.
        """
        raise NotImplementedError
