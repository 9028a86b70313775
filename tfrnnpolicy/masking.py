"""The one gate that every input passes, and the one mean that reduces every loss."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfrnnpolicy import tensors
from tfrnnpolicy.spaces import dense, trees
from tfrnnpolicy.spaces.interface import Interface
from tfrnnpolicy.spaces.spec import Group, Items, Spec, leaves
from tfrnnpolicy.spaces.trees import Padded, Tree
from tfrnnpolicy.tensors import Tensor


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean of `values`, `[B, T]`, over the steps where `mask`, `[B, T]`, is true; 0 if there are none."""
    values, mask = tf.convert_to_tensor(values), tf.cast(mask, tf.bool)
    if not values.shape.is_compatible_with(mask.shape):
        raise ValueError(
            f"`values` has shape {values.shape} and `mask` {mask.shape}: expected one value for each step. "
            "Reduce any other axes first."
        )
    count = tf.reduce_sum(tf.cast(mask, values.dtype))
    return tf.reduce_sum(tf.where(mask, values, tf.zeros((), values.dtype))) / tf.maximum(count, 1)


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
        self.interface, self.given = interface, padding_observation is not None
        padding = interface.padding(padding_observation)
        # A closure, so that Keras does not track and rewrap the nest of constants.
        self.padding = lambda: padding

    def __call__(self, batch: Mapping[str, Any], spec: Spec | None = None) -> dict[str, Any]:
        # Keras would convert and inspect every leaf, and attach masks that user layers then warn about.
        return self.call(batch, spec)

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
        action = dense.default_sample(interface.action)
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
                clean[name] = tensors.where(real, value, 0)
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
            {key: _fill(child, value[key], real, padding[key], slots) for key, child in spec.children.items()}
        )
    if not isinstance(spec, Items):
        dtype = "int32" if spec.discrete else "float32"
        return choose(tf.cast(value, dtype), padding.astype(dtype))
    axis = len(real.shape)
    # Wide enough for the padding list, and never zero wide, which reductions and exports cannot take.
    given = tensors.shape(trees.flatten(value.values)[0])[axis]
    width = tensors.maximum(given, max(int(padding.lengths.max()), 1))
    values = trees.map_tree(lambda array: tensors.resize(array, axis, width), value.values)
    inside = tf.range(width) < tf.expand_dims(tensors.where(real, value.lengths, 0), -1)
    values = _fill(spec.element, values, inside, padding.values, (*slots, tf.range(width)))
    return Padded(values, choose(value.lengths, padding.lengths))
