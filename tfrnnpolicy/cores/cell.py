"""A stock Keras RNN cell as a core."""

from __future__ import annotations

from typing import Any, Self

import keras
import tensorflow as tf

from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy.cores.base import StepCore


@keras.saving.register_keras_serializable("tfrnnpolicy")
class CellCore(StepCore):
    """Runs anything that `keras.layers.RNN` can: a layer with `state_size` and `call(inputs, states)`."""

    def __init__(self, cell: keras.layers.Layer, **kwargs: Any):
        super().__init__(**kwargs)
        self.cell = cell

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        """The cell builds itself on its first step."""

    def initial_state(self, batch_size: Any) -> Tree:
        if hasattr(self.cell, "get_initial_state"):
            state = self.cell.get_initial_state(batch_size=batch_size)
        else:
            state = [tf.zeros([batch_size, size]) for size in tf.nest.flatten(self.cell.state_size)]
        return state if isinstance(state, list | tuple) else [state]

    def step(self, inputs: Tensor, state: Tree) -> tuple[Tensor, Tree]:
        outputs, following = self.cell(inputs, state, training=False)
        return outputs, tf.nest.pack_sequence_as(state, tf.nest.flatten(following))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "cell": keras.saving.serialize_keras_object(self.cell)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**{**config, "cell": keras.saving.deserialize_keras_object(config["cell"])})


def as_core(core: keras.layers.Layer | None) -> keras.layers.Layer | None:
    """What a user gave as `core`, as a core."""
    is_layer = isinstance(core, keras.layers.Layer)
    if core is None or (is_layer and hasattr(core, "initial_state")):
        return core
    if is_layer and hasattr(core, "cell"):
        raise TypeError(
            f"`core`: expected a Keras layer that takes one step, got the whole loop, {core!r}. Pass its "
            "`.cell`, such as `keras.layers.LSTMCell(64)`, or subclass `tfrnnpolicy.cores.StepCore`."
        )
    if is_layer and hasattr(core, "state_size"):
        return CellCore(core)
    raise TypeError(
        f"`core`: expected a Keras layer with `initial_state(batch_size)` and `call(inputs, state, "
        f"is_first, mask)`, or an RNN cell, got {core!r}. Subclass `tfrnnpolicy.cores.StepCore`."
    )
