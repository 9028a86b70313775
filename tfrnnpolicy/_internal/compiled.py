"""Calling a traced function with as little overhead as TensorFlow allows."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Literal, NamedTuple

import numpy as np
import tensorflow as tf

from tfrnnpolicy._internal import compile_cache, devices, framework, sharing, trees
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy._internal.wording import warn

Mode = Literal["auto", "xla", "graph", "eager"]
Argument = dict[str, Tree]

_CONVOLUTIONS = ("Conv", "DepthwiseConv")


class Trace(NamedTuple):
    """A function for one set of shapes, from flat arrays to flat tensors; and a tree like its result."""

    call: framework.FlatCall
    layout: Tree

    def __call__(self, arrays: list[Tensor]) -> Tree:
        return trees.unflatten(self.layout, self.call(arrays))


class Compiled:
    """A function of one dict of dense values, traced once for each set of shapes. It records no gradients.

    Most of the cost of a small `tf.function` call is Python that matches arguments to traces. This class does
    that matching on keys and shapes alone, and hands the runtime its inputs directly.

    Args:
        function: Maps a dict of tensors to a tree of tensors.
        mode: "auto" is XLA, unless XLA refuses an op, or would run convolutions on a CPU, where it is slow.
        device: Where to run, as `devices.of` gives it.
        signature: Maps the argument to a matching tree of `tf.TensorSpec`s, where one trace should serve
            many shapes. By default every shape is fixed.
        trace_key: Gives what `function` depends on, if that is known, so that an earlier trace can serve.
    """

    def __init__(
        self,
        function: Callable[[Argument], Tree],
        mode: Mode = "auto",
        device: str | None = None,
        signature: Callable[[Argument], Tree] | None = None,
        trace_key: Callable[[], sharing.TraceKey | None] = lambda: None,
    ):
        self.function = function
        self.mode = mode
        self.device = device
        self.signature = signature
        self.trace_key = trace_key
        self.traces: dict[Hashable, Trace] = {}

    def __call__(self, argument: Argument) -> Tree:
        if self.device is None:
            return self._run(argument)
        with tf.device(self.device):
            return self._run(argument)

    def _run(self, argument: Argument) -> Tree:
        if self.mode == "eager" or tf.config.functions_run_eagerly():
            return self.function(trees.map_tree(tf.convert_to_tensor, argument))
        arrays, key = flatten_with_key(argument, with_shapes=self.signature is None)
        if known := self.traces.get(key):
            return known(arrays)
        refusal = None
        try:
            trace = self.trace(argument)
            result = trace(arrays)
            compile_cache.seal()
        except tf.errors.OpError as error:
            # XLA refuses while it compiles, and so before anything has changed.
            if self.mode != "auto":
                raise
            refusal = error.message
        if refusal is not None:
            warn(f"Running without XLA, which is slower: {refusal[:300]}")
            self.mode = "graph"
            return self._run(argument)
        self.traces[key] = trace
        return result

    def trace(self, argument: Argument) -> Trace:
        """The function for arguments like this one, from their flat arrays."""
        is_direct = framework.has_direct_calls()
        trace_key = self.trace_key() if is_direct else None
        if trace_key and trace_key.is_distributed():
            trace_key = None
        shapes = (shapes_of(argument), self.mode, self.device)
        traced = sharing.find(trace_key, shapes) if trace_key else None
        if traced is None:
            traced = self._traced(argument, shares=is_direct)
            if trace_key:
                sharing.keep(trace_key, shapes, traced)
        self.mode = traced.mode
        return Trace(framework.flat_call(traced.concrete, traced.name, traced.captured), traced.layout)

    def _traced(self, argument: Argument, *, shares: bool) -> sharing.Traced:
        concrete, layout = self.concrete(argument)
        if self.mode == "auto" and self.is_slow_in_xla(concrete):
            self.mode = "graph"
            concrete, layout = self.concrete(argument)
        name = (
            sharing.name_by_content(concrete) if shares and self.mode != "graph" else concrete.name.decode()
        )
        return sharing.Traced(concrete, name, layout, concrete.captured_inputs, self.mode)

    def concrete(self, argument: Argument) -> tuple[tf.types.experimental.ConcreteFunction, Tree]:
        """The traced function of the argument's flat arrays, and a tree like its result."""
        fixed = trees.map_tree(lambda array: tf.TensorSpec(array.shape, array.dtype), argument)
        specs = self.signature(argument) if self.signature else fixed
        layouts: list[Tree] = []

        def flat_function(*arrays: Tensor) -> list[Tensor]:
            result = self.function(trees.unflatten(specs, arrays))
            layouts.append(trees.map_tree(lambda _: 0, result))
            return trees.flatten(result)

        traced = tf.function(flat_function, autograph=False, jit_compile=self.mode != "graph")
        return traced.get_concrete_function(*trees.flatten(specs)), layouts[-1]

    def is_slow_in_xla(self, concrete: tf.types.experimental.ConcreteFunction) -> bool:
        """On a CPU, XLA's convolutions are several times slower than TensorFlow's, and worse in a loop."""
        return devices.is_host(self.device) and _convolves(concrete)


def shapes_of(argument: Argument) -> Hashable:
    """Equal for arguments that one trace serves."""
    return flatten_with_key(argument)[1]


def flatten_with_key(argument: Argument, *, with_shapes: bool = True) -> tuple[list[Tensor], Hashable]:
    """The argument's arrays, and all that a trace depends on: keys, their order, dtypes and shapes."""
    arrays: list[Tensor] = []
    marks: list[Hashable] = []
    _flatten(argument, arrays, marks, with_shapes=with_shapes)
    return arrays, tuple(marks)


def _flatten(tree: Tree, arrays: list[Tensor], marks: list[Hashable], *, with_shapes: bool) -> None:
    for key, part in tree.items() if isinstance(tree, dict) else enumerate(tree):
        if type(part) is np.ndarray:
            arrays.append(part)
            marks += (key, part.dtype, with_shapes and part.shape)
        elif isinstance(part, (dict, tuple)):
            marks += (key, type(part), len(part))
            _flatten(part, arrays, marks, with_shapes=with_shapes)
        elif part is None:
            marks += (key, None)
        else:
            arrays.append(part)
            dtype, shape = framework.dtype_and_shape(part)
            marks += (key, type(part), dtype, with_shapes and shape)  # type: ignore[arg-type]


def _convolves(concrete: tf.types.experimental.ConcreteFunction) -> bool:
    """Whether the graph, or a loop or a branch inside it, holds a convolution."""
    graph = concrete.graph.as_graph_def()
    bodies = [graph.node, *(function.node_def for function in graph.library.function)]
    return any(node.op.startswith(_CONVOLUTIONS) for body in bodies for node in body)
