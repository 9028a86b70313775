"""Refusing inputs of the wrong shape. Most runtimes take any, and the step would broadcast it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from tfrnnpolicy._internal import tensors, trees
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy._internal.trees import Padded, Tree

Step = Callable[[Mapping[str, Any]], dict[str, Any]]
# Runs a step on its inputs, so that it fails or has no `valid` row unless each has the shape that it should.
# There are two, since the optimiser of each runtime removes the other's checks as needless.
Guard = Callable[[Step, dict[str, Tree]], dict[str, Any]]


def by_comparing(step: Step, inputs: dict[str, Tree]) -> dict[str, Any]:
    """The guard for TensorFlow and ONNX Runtime, which can check the fixed axes themselves."""
    checked, sizes, expected = [], [], []
    for tensor, leading in _with_leading_axes(inputs, [tf.shape(inputs["is_first"])[0]]):
        checked.append(tf.ensure_shape(tensor, tensor.shape))
        sizes.append(tf.shape(tensor)[: len(leading)])
        expected += leading
    outputs = step(trees.unflatten(inputs, checked))
    return {**outputs, "valid": outputs["valid"] & tf.reduce_all(tf.concat(sizes, 0) == tf.stack(expected))}


def by_reshaping(step: Step, inputs: dict[str, Tree]) -> dict[str, Any]:
    """The guard for LiteRT, where a reshape fails on the wrong number of entries."""
    exact = [
        tf.reshape(tensor, [*leading, *tensors.shape(tensor)[len(leading) :]])
        for tensor, leading in _with_leading_axes(inputs, [tf.shape(inputs["is_first"])[0]])
    ]
    return step(trees.unflatten(inputs, exact))


def unguarded(step: Step, inputs: dict[str, Tree]) -> dict[str, Any]:
    """For inputs of constant shapes, which the runtime checks itself."""
    return step(inputs)


def _with_leading_axes(values: Tree, leading: list[Tensor]) -> Iterator[tuple[Tensor, list[Tensor]]]:
    """Each array, with the sizes that it shares with others: the batch's, and the widths of its lists."""
    if isinstance(values, Padded):
        width = tf.shape(trees.flatten(values.values)[0])[len(leading)]
        yield from _with_leading_axes(values.values, [*leading, width])
        yield values.lengths, leading
    elif isinstance(values, dict | tuple):
        for part in values.values() if isinstance(values, dict) else values:
            yield from _with_leading_axes(part, leading)
    else:
        yield values, leading
