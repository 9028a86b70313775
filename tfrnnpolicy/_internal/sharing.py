"""Compilations that serve every model of the same design, so that a sweep neither recompiles nor grows.

XLA keeps each function that it has compiled until the process ends. A traced function takes its variables as
hidden inputs, and so can be run on another model's. There are two levels:

1. A model of stock parts has a `TraceKey`, under which it finds an earlier trace. That saves tracing.
2. Any other model is traced. Its graph runs under a name that is made from the graph's content, so XLA finds
   an earlier compilation of it, in this process or on disk.
"""

from __future__ import annotations

import collections
import copy
import dataclasses
import hashlib
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfrnnpolicy._internal import framework
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy._internal.trees import Tree

_MOST_KEPT = 256
# Attributes that differ between equal graphs, and change no result.
_INCIDENTAL = (
    "_output_shapes",
    "_class",
    "_user_specified_name",
    "_gradient_op_type",
    "_handle_data",
    "backward_function_name",
    "forward_function_name",
)


@dataclasses.dataclass(frozen=True)
class TraceKey:
    """Names a traced function: all functions with an equal `key` compute the same from their `variables`."""

    key: Hashable
    variables: Sequence[keras.Variable | tf.Variable]

    def is_distributed(self) -> bool:
        """Such variables have a handle on each device, so their traces are not shared."""
        return any(isinstance(one, tf.distribute.DistributedValues) for one in self._values())

    def handles(self) -> list[Tensor]:
        return [one.handle for one in self._values()]

    def _values(self) -> list[tf.Variable]:
        return [one.value if isinstance(one, keras.Variable) else one for one in self.variables]


class Traced(NamedTuple):
    """A function, the name to run it by, a tree like its result, its hidden inputs, and its mode."""

    concrete: tf.types.experimental.ConcreteFunction
    name: str
    layout: Tree
    captured: Sequence[Tensor]
    mode: Any


# Here `captured` holds the number of each variable in its `TraceKey`.
_by_key: collections.OrderedDict[Hashable, Traced] = collections.OrderedDict()


def find(trace_key: TraceKey, shapes: Hashable) -> Traced | None:
    """The function that was traced for an equal key, bound to this key's variables; or None."""
    found = _by_key.get(_key(trace_key, shapes))
    if found is None:
        return None
    handles = trace_key.handles()
    return found._replace(captured=[handles[x] if isinstance(x, int) else x for x in found.captured])


def keep(trace_key: TraceKey, shapes: Hashable, traced: Traced) -> None:
    numbers = {id(handle): number for number, handle in enumerate(trace_key.handles())}
    captured = [numbers.get(id(tensor), tensor) for tensor in traced.captured]
    if all(id(tensor) in numbers or tensor.dtype != tf.resource for tensor in traced.captured):
        _by_key[_key(trace_key, shapes)] = traced._replace(captured=captured)
        if len(_by_key) > _MOST_KEPT:
            _by_key.popitem(last=False)


def name_by_content(concrete: tf.types.experimental.ConcreteFunction) -> str:
    """Gives the runtime a copy of the function, and returns its name, which only the very same graph has.

    TensorFlow's own names hold a counter, so they differ between two traces, and between two processes.
    """
    library = {one.signature.name: one for one in concrete.graph.as_graph_def().library.function}
    digests: dict[str, bytes] = {}
    shapes = [tuple(tensor.shape) if tensor.shape.rank is not None else None for tensor in concrete.inputs]
    content = _digest(concrete.function_def, library, digests) + repr(shapes).encode()
    name = f"tfrnnpolicy_{hashlib.sha256(content).hexdigest()[:32]}"
    names = {called: f"{name}_{digest.hex()[:32]}" for called, digest in digests.items()}
    for called, new_name in names.items():
        framework.add_function(_renamed(library[called], new_name, names))
    framework.add_function(_renamed(concrete.function_def, name, names))
    return name


def _renamed(function: Any, name: str, names: dict[str, str]) -> Any:
    """A copy of a `FunctionDef` under `name`, which calls other functions by their new `names`."""
    function = copy.deepcopy(function)
    function.signature.name = name
    for node in function.node_def:
        node.op = names.get(node.op, node.op)
        for value in node.attr.values():
            for called in _called_in(value):
                called.name = names.get(called.name, called.name)
    return function


def _called_in(attribute: Any) -> Sequence[Any]:
    """The functions that an `AttrValue` names, such as a loop's body."""
    return [attribute.func] if attribute.HasField("func") else attribute.list.func


def _key(trace_key: TraceKey, shapes: Hashable) -> Hashable:
    variables = tuple((tuple(one.shape), str(one.dtype), one.trainable) for one in trace_key.variables)
    return trace_key.key, variables, shapes


def _digest(function: Any, library: dict[str, Any], known: dict[str, bytes]) -> bytes:
    """Of a `FunctionDef`, with every name replaced by a position."""
    signature = function.signature
    names = [*(argument.name for argument in signature.input_arg), *(node.name for node in function.node_def)]
    numbers = {name: number for number, name in enumerate(names)}

    def source(reference: str) -> tuple[bool, int, str]:
        name, _, output = reference.lstrip("^").partition(":")
        return reference.startswith("^"), numbers[name], output

    def called(name: str) -> bytes | str:
        if name in library and name not in known:
            known[name] = _digest(library[name], library, known)
        return known.get(name, name)

    def attribute(value: Any) -> object:
        return [called(one.name) for one in _called_in(value)] or value.SerializeToString(deterministic=True)

    def attributes(holder: Any) -> list[object]:
        return [
            (name, attribute(holder.attr[name])) for name in sorted(holder.attr) if name not in _INCIDENTAL
        ]

    parts: list[object] = [attributes(function), [argument.type for argument in signature.input_arg]]
    for node in function.node_def:
        # Control inputs come from a set, and so in any order.
        inputs = sorted(map(source, node.input), key=lambda one: (one[0], one[0] and one[1]))
        parts.append((called(node.op), node.device, inputs, attributes(node)))
    parts.append([source(function.ret[argument.name]) for argument in signature.output_arg])
    parts.append(sorted(numbers[name] for name in function.control_ret.values()))
    return hashlib.sha256(repr(parts).encode()).digest()
