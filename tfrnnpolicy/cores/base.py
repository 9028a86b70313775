"""The contract of a core, and a base class that keeps it for a core defined by one step."""

from __future__ import annotations

from typing import Any, Self

import keras
import tensorflow as tf

from tfrnnpolicy._internal import tensors
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy.cores.scan import scan, time_major


class Core(keras.layers.Layer):
    """A memory. Splitting a sequence anywhere and carrying the state must change no output."""

    def __init__(self, **kwargs: Any):
        super().__init__(**kwargs)
        self.supports_masking = True

    def initial_state(self, batch_size: Any) -> Any:
        """The state at an episode's start: a tensor or a nest of them, `[batch_size, ...]`, of fixed shape.

        It is called before the layer is built, and `batch_size` may be a tensor.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `initial_state(batch_size)`.")

    def call(self, inputs: Tensor, state: Any, is_first: Tensor, mask: Tensor) -> tuple[Tensor, Any]:
        """Runs over a window.

        Args:
            inputs: `[B, T, D]`, finite on every step.
            state: The state before the window.
            is_first: `[B, T]`. Where true, the row's state is reset before the step is consumed.
            mask: `[B, T]`. Where false, the state is kept and the output may be anything finite.

        Returns:
            Outputs `[B, T, H]`, and the state after the window.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `call(inputs, state, is_first, mask)`.")

    def __call__(self, inputs: Tensor, *args: Any, **kwargs: Any) -> Any:
        """`call`; or, given only inputs `[B, T, D]`, the outputs `[B, T, H]` of a Keras RNN layer."""
        if args or "state" in kwargs:
            return super().__call__(inputs, *args, **kwargs)
        return SequenceLayer(self)(inputs, **kwargs)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        # The mask travels in the batch; attached to outputs, it would reach layers that warn about it.
        return None


@keras.saving.register_keras_serializable("tfrnnpolicy")
class SequenceLayer(keras.layers.Layer):
    """A core as an ordinary Keras layer: each row is an episode, and Keras' mask marks its real steps."""

    def __init__(self, core: Core, **kwargs: Any):
        super().__init__(**kwargs)
        self.core = core
        self.supports_masking = True

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        with tf.init_scope():
            self.call(tf.zeros([1, 1, input_shape[-1]]))

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: Tensor, mask: Tensor = None) -> Tensor:
        rows, steps = tensors.shape(inputs)[:2]
        mask = tf.ones([rows, steps], tf.bool) if mask is None else tf.cast(mask, tf.bool)
        is_first = mask & (tf.cumsum(tf.cast(mask, tf.int32), 1) == 1)
        return self.core(tensors.where(mask, inputs, 0), self.core.initial_state(rows), is_first, mask)[0]

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "core": keras.saving.serialize_keras_object(self.core)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**{**config, "core": keras.saving.deserialize_keras_object(config["core"])})


class StepCore(Core):
    """A core that only has to say what one step does. Resets, padding and the time loop are handled here."""

    def step(self, inputs: Tensor, state: Any) -> tuple[Tensor, Any]:
        """Maps inputs `[B, D]` and a state to outputs `[B, H]` and the next state."""
        raise NotImplementedError(f"{type(self).__name__} must define `step(inputs, state)`.")

    def call(self, inputs: Tensor, state: Any, is_first: Tensor, mask: Tensor) -> tuple[Tensor, Any]:
        initial = self.initial_state(tensors.shape(inputs)[0])

        def select(condition: Tensor, chosen: Any, otherwise: Any) -> Any:
            return tf.nest.map_structure(lambda a, b: tensors.where(condition, a, b), chosen, otherwise)

        def advance(state: Any, inputs: Tensor, first: Tensor, real: Tensor) -> tuple[Any, list[Tensor]]:
            outputs, following = self.step(inputs, select(first & real, initial, state))
            return select(real, following, state), [outputs]

        state, (outputs,) = scan(advance, state, [time_major(x) for x in (inputs, is_first, mask)])
        return time_major(outputs), state
