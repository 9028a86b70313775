"""Shape helpers that keep static sizes static and use only ops that every export format has."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

Tensor = Any


def shape(tensor: Tensor) -> list[Any]:
    """Each axis's size: an int where it is known, else a scalar tensor."""
    sizes = tensor.shape.as_list()
    return [tf.shape(tensor)[axis] if size is None else size for axis, size in enumerate(sizes)]


def is_one(size: Any) -> bool:
    """Whether a size from `shape` is known to be 1."""
    return isinstance(size, int) and size == 1


def where(condition: Tensor, chosen: Tensor, otherwise: Any) -> Tensor:
    """`tf.where` with `condition` over the *leading* axes of `chosen`."""
    return tf.where(expand_like(condition, chosen), chosen, tf.cast(otherwise, chosen.dtype))


def expand_like(tensor: Tensor, other: Tensor) -> Tensor:
    """`tensor` with trailing axes of size 1, up to the rank of `other`."""
    for _ in range(len(other.shape) - len(tensor.shape)):
        tensor = tf.expand_dims(tensor, -1)
    return tensor


def merge_axes(tensor: Tensor) -> Tensor:
    """Merges the first two axes into one."""
    return tf.reshape(tensor, [-1, *shape(tensor)[2:]])


def split_axis(tensor: Tensor, leading: Sequence[Any]) -> Tensor:
    """The inverse of `merge_axes`."""
    return reshape(tensor, [*leading, *shape(tensor)[1:]])


def reshape(tensor: Tensor, sizes: Sequence[Any]) -> Tensor:
    """`tf.reshape`. A single size that is a tensor becomes -1, which spares a served step three ops."""
    known = [size for size in sizes if isinstance(size, int)]
    if len(known) == len(sizes) - 1 and all(size > 0 for size in known):
        sizes = [size if isinstance(size, int) else -1 for size in sizes]
    return tf.reshape(tensor, sizes)


def resize(tensor: Tensor, axis: int, size: Any) -> Tensor:
    """Cuts an axis to `size`, or pads it with zeros."""
    present = shape(tensor)[axis]
    if isinstance(present, int) and isinstance(size, int) and present == size:
        return tensor
    paddings: list[list[Any]] = [[0, 0] for _ in tensor.shape]
    paddings[axis][1] = maximum(size - present, 0)
    return tf.pad(tensor, paddings)[(slice(None),) * (axis % len(tensor.shape)) + (slice(size),)]


def maximum(size: Any, least: int) -> Any:
    """The larger of a size from `shape` and `least`."""
    return max(size, least) if isinstance(size, int) else tf.maximum(size, least)


def as_float(value: Any, expected: Any) -> Tensor:
    """`value` as a float32 tensor that is known to have the shape `expected`."""
    tensor = value if tf.is_tensor(value) and value.dtype == tf.float32 else tf.cast(value, tf.float32)
    return tensor if tf.executing_eagerly() else tf.ensure_shape(tensor, expected)


def read(variable: keras.Variable | Tensor) -> np.ndarray:
    """`variable.numpy()` in half the time, for what is read in every round of updates."""
    return (variable.value.value() if isinstance(variable, keras.Variable) else variable).numpy()
