"""The served step as one flat graph with its weights built in, from which every format is written."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from tfrnnpolicy._internal import framework
from tfrnnpolicy.export.compact import CompactState
from tfrnnpolicy.export.input_checks import Guard
from tfrnnpolicy.export.signature import COMPACT, Port, Signature
from tfrnnpolicy.export.step import served_step
from tfrnnpolicy.network.network import Network

GraphDef = Any

_NEED_PYTHON = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}
# Notes for XLA, for gradients and for shape inference, none of which a server needs.
_NOTES = ("_XlaMustCompile", "_XlaCompile", "_noinline", "_gradient_op_type", "_output_shapes")


def tensor_spec(port: Port) -> tf.TensorSpec:
    return tf.TensorSpec(port.shape, tf.as_dtype(port.dtype), port.node)


def output_node(signature: Signature, port: Port) -> str:
    return f"{signature.name}/{port.node}"


def freeze(net: Network, signatures: Sequence[Signature], guard: Guard) -> GraphDef:
    """Traces the signatures into one graph, in which they share inputs and weights.

    Its inputs are named by `Port.node`, and its outputs by `output_node`.
    """
    ports = {port.node: port for signature in signatures for port in signature.inputs.ports}
    compact = CompactState(net) if any(signature.name in COMPACT for signature in signatures) else None

    def steps(*arrays: Any) -> list[Any]:
        given, outputs = dict(zip(ports, arrays)), []
        for name, inputs, results in signatures:
            with tf.name_scope("step"):
                values = inputs.unflatten([given[port.node] for port in inputs.ports])
                step = compact.step if compact and name in COMPACT else functools.partial(served_step, net)
                outputs += results.flatten(guard(functools.partial(step, outputs=results.tree), values))
        return outputs

    traced = tf.function(steps, autograph=False).get_concrete_function(*map(tensor_spec, ports.values()))
    frozen = framework.frozen(traced)
    graph = frozen.graph.as_graph_def()
    names = [output_node(signature, port) for signature in signatures for port in signature.outputs.ports]
    for name, tensor in zip(names, frozen.outputs):
        graph.node.add(name=name, op="Identity", input=[tensor.name]).attr[
            "T"
        ].type = tensor.dtype.as_datatype_enum
    _strip(graph)
    graph = _pruned(graph, {*names, *ports})
    for node in nodes(graph):
        if node.op in _NEED_PYTHON:
            raise ValueError(
                f"The policy calls back into Python ({node.op} at {node.name!r}), which no export can hold. "
                "Write that layer in TensorFlow or Keras ops."
            )
    return graph


def nodes(graph: GraphDef) -> Iterator[Any]:
    """Every node, those in the bodies of functions too."""
    yield from graph.node
    for function in graph.library.function:
        yield from function.node_def


def _strip(graph: GraphDef) -> None:
    """Cuts loose what a user's layer runs only for its effect: a failed assert would fail a whole batch."""
    for node in nodes(graph):
        node.input[:] = [name for name in node.input if not name.startswith("^")]
        node.device = ""
        node.ClearField("experimental_debug_info")
        if node.op in ("CheckNumerics", "CheckNumericsV2"):
            node.op = "Identity"
            del node.attr["message"]
    for function in graph.library.function:
        function.control_ret.clear()
        function.signature.ClearField("control_output")
        kept = [node for node in function.node_def if node.op != "Assert"]
        function.ClearField("node_def")
        function.node_def.extend(kept)
    for holder in (*nodes(graph), *graph.library.function):
        for note in set(_NOTES) & set(holder.attr):
            del holder.attr[note]


def _pruned(graph: GraphDef, roots: set[str]) -> GraphDef:
    """The nodes and functions that `roots` depend on."""
    by_name, needed, pending = {node.name: node for node in graph.node}, set(), list(roots)
    while pending:
        name = pending.pop()
        if name not in needed:
            needed.add(name)
            pending += [source.partition(":")[0] for source in by_name[name].input]
    kept = tf.compat.v1.GraphDef(versions=graph.versions, node=[n for n in graph.node if n.name in needed])
    functions, callers = {f.signature.name: f for f in graph.library.function}, list(kept.node)
    while callers:
        node = callers.pop()
        called = [f.name for value in node.attr.values() for f in (value.func, *value.list.func)]
        for name in {node.op, *called} & set(functions):
            kept.library.function.append(functions[name])
            callers += functions.pop(name).node_def
    return kept
