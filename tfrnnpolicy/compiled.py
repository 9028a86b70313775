"""Calling a traced function with as little overhead as TensorFlow allows."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any, Literal

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework.ops import EagerTensor

from tfrnnpolicy.spaces import trees
from tfrnnpolicy.spaces.trees import Tree

Mode = Literal["auto", "xla", "graph", "eager"]


class Compiled:
    """A function of one dict of dense values, traced once for each set of shapes. It records no gradients.

    Most of the cost of a small `tf.function` call is Python that matches arguments to traces. This class does
    that matching on flat shapes alone, and hands the runtime its inputs directly.

    Args:
        function: Maps a dict of tensors to a tree of tensors.
        mode: "auto" is XLA, unless XLA refuses an op, as it may in a user's layer.
        signature: Maps the argument to a matching tree of `tf.TensorSpec`s, where one trace should serve
            many shapes. By default every shape is fixed.
    """

    def __init__(
        self,
        function: Callable[[Any], Tree],
        mode: Mode = "auto",
        signature: Callable[[Any], Tree] | None = None,
    ):
        self.function, self.mode, self.signature = function, mode, signature
        self.traces: dict[Any, Callable[[list[Any]], Tree]] = {}

    def __call__(self, argument: dict[str, Any]) -> Tree:
        if self.mode == "eager" or tf.config.functions_run_eagerly():
            return self.function(trees.map_tree(tf.convert_to_tensor, argument))
        arrays = trees.flatten(argument)
        # `_shape_tuple` spares building a TensorShape; NumPy arrays have no such method.
        shapes = () if self.signature else [getattr(a, "_shape_tuple", tuple)() or a.shape for a in arrays]
        key = (*argument, *map(tuple, shapes), *[array.dtype for array in arrays])
        if key in self.traces:
            return self.traces[key](arrays)
        try:
            trace = self._trace(argument)
            result = trace(arrays)
        except tf.errors.InvalidArgumentError as error:
            if self.mode != "auto" or "unsupported operations" not in error.message:
                raise
            warnings.warn(f"Running without XLA, which is slower: {error.message[:300]}", stacklevel=2)
            self.mode = "graph"
            return self(argument)
        self.traces[key] = trace
        return result

    def _trace(self, argument: dict[str, Any]) -> Callable[[list[Any]], Tree]:
        fixed = trees.map_tree(lambda array: tf.TensorSpec(array.shape, array.dtype), argument)
        specs = self.signature(argument) if self.signature else fixed
        layout: list[Tree] = []

        def flat_function(*arrays: Any) -> list[Any]:
            result = self.function(trees.unflatten(specs, arrays))
            layout.append(trees.map_tree(lambda _: 0, result))
            return trees.flatten(result)

        traced = tf.function(flat_function, autograph=False, jit_compile=self.mode != "graph")
        return direct_call(traced.get_concrete_function(*trees.flatten(specs)), layout[-1])


def direct_call(concrete: Any, layout: Tree) -> Callable[[list[Any]], Tree]:
    """Runs a concrete function on flat arrays of exactly its dtypes, and packs its outputs like `layout`.

    This is the only place that uses TensorFlow's internals. It saves about two thirds of an acting step.
    """
    runtime, name, count = context.context(), concrete.name, len(concrete.outputs)

    def call(arrays: list[Any]) -> Tree:
        device = runtime.device_name
        inputs = [array if type(array) is EagerTensor else EagerTensor(array, device) for array in arrays]
        return trees.unflatten(layout, runtime.call_function(name, inputs + concrete.captured_inputs, count))

    return call
