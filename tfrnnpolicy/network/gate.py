"""The one gate that every input passes."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfrnnpolicy._internal import tensors, trees
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy._internal.trees import Padded, Tree
from tfrnnpolicy._internal.untracked import Untracked
from tfrnnpolicy.spaces import dense
from tfrnnpolicy.spaces.interface import Interface
from tfrnnpolicy.spaces.padding import padding_step
from tfrnnpolicy.spaces.spec import Group, Items, Spec, leaves


class Gate(keras.layers.Masking):
    """Swaps whatever fills padded steps for harmless values, before any arithmetic can see it.

    Multiplying by a mask afterwards is not enough: NaN times zero is NaN, in gradients too.
    """

    def __init__(
        self, interface: Interface, padding_observation: Any = None, mask_value: float | None = None
    ):
        if not (mask_value is None or isinstance(mask_value, numbers.Real)):
            raise TypeError(f"`mask_value`: expected a number, NaN or None, got {mask_value!r}.")
        super().__init__(
            mask_value=None if mask_value is None else float(mask_value), name="gate", autocast=False
        )
        self.interface = interface
        self.has_given_padding = padding_observation is not None
        self._padding = Untracked(padding_step(interface, padding_observation))

    def __call__(self, batch: Mapping[str, Any], spec: Spec | None = None) -> dict[str, Any]:
        # Keras would convert and inspect every leaf, and attach masks that user layers then warn about.
        return self.call(batch, spec)

    def padding(self) -> dict[str, Tree]:
        """The dense inputs, without leading axes, that padded steps hold."""
        return self._padding.value

    def padding_action(self) -> Tree:
        """The dense action, without leading axes, that padded steps hold."""
        return dense.default_sample(self.interface.action)

    def padding_batch(self, rows: int, steps: int) -> dict[str, Tree]:
        """A gated batch `[rows, steps, ...]` of real steps, all of which hold the padding's values."""
        step = {**self.padding(), "actions": self.padding_action(), "mask": np.ones((), bool)}
        return self(trees.map_tree(lambda x: tf.constant(np.broadcast_to(x, (rows, steps, *x.shape))), step))

    def compute_mask(self, inputs: Tree, mask: Tensor = None) -> Tensor:
        """The real steps of dense observations `[B, T, ...]`: `mask`, else by `mask_value`, else None."""
        if mask is not None or self.mask_value is None or not leaves(self.interface.observation):
            return mask
        return _differs(self.interface.observation, inputs, self.mask_value)

    def call(self, batch: Mapping[str, Any], spec: Spec | None = None) -> dict[str, Any]:
        """Cleans a batch of dense tensors `[B, T, ...]`.

        Args:
            batch: A policy's inputs and `mask`, `[B, T]`. Any further per-step fields are cleaned too.
            spec: The part of the observation to keep; by default all that the policy uses.

        Returns:
            The same fields. Padded steps hold the padding observation, a valid action and zeros elsewhere.
        """
        interface, padding, mask = self.interface, self.padding(), batch["mask"]
        clean = {"mask": mask, "is_first": batch["is_first"] & mask}
        follows = mask & ~clean["is_first"]
        action = self.padding_action()
        for name, value in batch.items():
            if name in clean:
                continue
            if name == "observations":
                clean[name] = _fill(spec or interface.observation, value, mask, padding[name])
            elif name in ("actions", "previous_action"):
                clean[name] = _fill(interface.action, value, mask if name == "actions" else follows, action)
            elif name == "action_mask":
                allowed = True if interface.pointer is not None else padding.get(name, True)
                clean[name] = tensors.where(mask, value, allowed)
            elif name in ("seq_lens", "state"):
                clean[name] = value
            else:
                real = follows if name == "previous_reward" else mask
                clean[name] = trees.map_tree(functools.partial(tensors.where, real, otherwise=0), value)
        return clean


def _differs(spec: Spec, value: Tree, marker: float) -> Tensor:
    """Over the leading axes: whether anything that `value` holds is not `marker`."""
    if isinstance(spec, Group):
        parts = [_differs(child, value[key], marker) for key, child in spec.children.items() if leaves(child)]
        return tf.reduce_any(parts, 0)
    if isinstance(spec, Items):
        slots = _differs(spec.element, value.values, marker)
        return tf.reduce_any(slots & tf.sequence_mask(value.lengths, tensors.shape(slots)[-1]), -1)
    if spec.discrete and not (marker.is_integer() and abs(marker) < 2**31):
        marker = dense.NOT_WHOLE
    value = tf.cast(value, tf.float32)
    same = tf.math.is_nan(value) if np.isnan(marker) else value == float(marker)
    return ~tf.reduce_all(same, list(range(-len(spec.shape), 0)))


def _fill(spec: Spec, value: Tree, real: Tensor, padding: Tree, slots: tuple[Tensor, ...] = ()) -> Tree:
    """`value` where `real`, else `padding`. `slots` numbers the slots of each list that encloses `value`."""

    def choose(array: Tensor, filler: np.ndarray) -> Tensor:
        for axis, indices in enumerate(slots):
            filler = tf.gather(filler, tf.minimum(indices, filler.shape[axis] - 1), axis=axis)
        return tensors.where(real, array, filler)

    if isinstance(spec, Group):
        return spec.pack(
            {
                key: _fill(child, value[key], spec.real_in(key, value, real), padding[key], slots)
                for key, child in spec.children.items()
            }
        )
    if not isinstance(spec, Items):
        dtype = "int32" if spec.discrete else "float32"
        if spec.dtype == np.uint8 and value.dtype == tf.uint8:
            dtype = "uint8"  # pixels stay small until their encoder
        elif spec.dtype == np.uint8:
            # Replays and exports hold whole bytes. The gradient passes, for those who differentiate inputs.
            value = tf.cast(value, dtype)
            value += tf.stop_gradient(tf.round(tf.clip_by_value(value, 0.0, 255.0)) - value)
        return choose(tf.cast(value, dtype), padding.astype(dtype))
    axis = len(real.shape)
    # Wide enough for the padding list, and never zero wide, which reductions and exports cannot take.
    given = tensors.shape(trees.flatten(value.values)[0])[axis]
    width = tensors.maximum(given, max(int(padding.lengths.max()), 1))
    values = trees.map_tree(lambda array: tensors.resize(array, axis, width), value.values)
    inside = tf.range(width) < tf.expand_dims(tensors.where(real, value.lengths, 0), -1)
    values = _fill(spec.element, values, inside, padding.values, (*slots, tf.range(width)))
    return Padded(values, choose(value.lengths, padding.lengths))
