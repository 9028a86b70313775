"""Compilations that serve every model of the same design, so that a sweep neither recompiles nor grows.

XLA keeps each function that it has compiled until the process ends. A traced function takes its variables as
hidden inputs, and so can be run on another model's.
"""

from __future__ import annotations

import collections
import dataclasses
import hashlib
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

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
    """A function, a tree like its result, the hidden inputs to run it on, and how it was compiled."""

    concrete: tf.types.experimental.ConcreteFunction
    layout: Tree
    captured: Sequence[Tensor]
    mode: Any


# Here `captured` holds the number of each variable in its `TraceKey`.
_by_key: collections.OrderedDict[Hashable, Traced] = collections.OrderedDict()
_by_graph: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()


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
        _put(_by_key, _key(trace_key, shapes), traced._replace(captured=captured))


def compiled_alike(concrete: tf.types.experimental.ConcreteFunction) -> Any:
    """An earlier function with the very same graph, or else this one. It serves users' own code too."""
    library = {one.signature.name: one for one in concrete.graph.as_graph_def().library.function}
    shapes = [tuple(tensor.shape) if tensor.shape.rank is not None else None for tensor in concrete.inputs]
    key = (_digest(concrete.function_def, library, {}), *shapes)
    return _put(_by_graph, key, _by_graph.get(key, concrete))


def _key(trace_key: TraceKey, shapes: Hashable) -> Hashable:
    variables = tuple((tuple(one.shape), str(one.dtype), one.trainable) for one in trace_key.variables)
    return trace_key.key, variables, shapes


def _put(kept: collections.OrderedDict[Hashable, Any], key: Hashable, value: Any) -> Any:
    kept[key] = value
    kept.move_to_end(key)
    if len(kept) > _MOST_KEPT:
        kept.popitem(last=False)
    return value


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
        functions = [value.func] if value.HasField("func") else value.list.func
        return [called(one.name) for one in functions] or value.SerializeToString(deterministic=True)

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
