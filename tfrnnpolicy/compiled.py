"""Calling a traced function with as little overhead as TensorFlow allows."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context, execute
from tensorflow.python.framework.ops import EagerTensor

from tfrnnpolicy.spaces import trees
from tfrnnpolicy.spaces.trees import Tree

Mode = Literal["auto", "xla", "graph", "eager"]

_STAGED_BYTES = 1 << 16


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
        key = (*argument, *[array.dtype if self.signature else _kind(array) for array in arrays])
        if trace := self.traces.get(key):
            return trace(arrays)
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
        call = direct_call(traced.get_concrete_function(*trees.flatten(specs)), layout[-1])
        # Only XLA is sure never to return one of its inputs, which the next call would overwrite.
        return call if self.signature or self.mode == "graph" else _Staged(call, trees.flatten(argument))


def _kind(array: Any) -> tuple[Any, Any]:
    if type(array) is EagerTensor:
        return array._shape_tuple(), array._datatype_enum()
    return array.shape, array.dtype


class _Staged(threading.local):
    """Passes small NumPy inputs through tensors that share their memory. Making a tensor is slow."""

    def __init__(self, call: Callable[[list[Any]], Tree], arrays: list[Any]):
        self.call = call
        small = [
            i for i, x in enumerate(arrays) if isinstance(x, np.ndarray) and 0 < x.nbytes <= _STAGED_BYTES
        ]
        self.slots = [(index, *_shared(arrays[index])) for index in small]

    def __call__(self, arrays: list[Any]) -> Tree:
        for index, buffer, tensor in self.slots:
            buffer[...] = arrays[index]
            arrays[index] = tensor
        return self.call(arrays)


def _shared(like: np.ndarray) -> tuple[np.ndarray, Any]:
    """An array and a tensor over the same memory, aligned as XLA needs it."""
    memory = np.zeros(like.nbytes + 64, np.uint8)
    start = -memory.ctypes.data % 64
    array = memory[start : start + like.nbytes].view(like.dtype).reshape(like.shape)
    return array, tf.experimental.dlpack.from_dlpack(array.__dlpack__())


def direct_call(concrete: Any, layout: Tree) -> Callable[[list[Any]], Tree]:
    """Runs a concrete function on flat arrays of exactly its dtypes, and packs its outputs like `layout`.

    It goes through TensorFlow's internals, which saves about two thirds of an acting step.
    """
    runtime, name, count = context.context(), concrete.name.decode(), len(concrete.outputs)
    captured = concrete.captured_inputs
    # Options configure the graph optimiser, which XLA does not use, and cost a fifth of a small call.
    is_xla = concrete.function_def.attr["_XlaMustCompile"].b
    options = () if is_xla else sum(runtime.function_call_options.as_attrs().items(), ())
    is_flat = (
        type(layout) is tuple
        and len(layout) == count
        and not any(isinstance(x, dict | tuple) for x in layout)
    )

    # The default argument keeps the function alive, which is otherwise known to the runtime only by name.
    def call(arrays: list[Any], _: Any = concrete) -> Tree:
        inputs = [x if type(x) is EagerTensor else EagerTensor(x, runtime.device_name) for x in arrays]
        outputs = execute.quick_execute(name, count, inputs + captured, options, runtime)
        return tuple(outputs) if is_flat else trees.unflatten(layout, outputs)

    return call
