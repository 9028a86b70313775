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

from tfrnnpolicy._internal import framework
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy._internal.trees import Tree

_MOST_KEPT = 256
# Attributes that differ between equal graphs, and change no result.
_INCIDENTAL = ("_output_shapes", "_class", "_user_specified_name", "_gradient_op_type", "_handle_data")


@dataclasses.dataclass(frozen=True)
class Design:
    """A promise that any function of an equal `key` computes the same from its `variables`, in order."""

    key: Hashable
    variables: Sequence[keras.Variable | tf.Variable]

    def is_distributed(self) -> bool:
        """Such variables have a handle on each device, so their functions are not shared by design."""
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


# Here `captured` holds the number of each variable in its design.
_by_design: collections.OrderedDict[Hashable, Traced] = collections.OrderedDict()
_by_graph: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()


def find(design: Design, shapes: Hashable) -> Traced | None:
    """What was traced for an equal design, on this one's variables. It spares the tracing too."""
    found = _by_design.get(_key(design, shapes))
    if found is None:
        return None
    handles = design.handles()
    return found._replace(captured=[handles[x] if isinstance(x, int) else x for x in found.captured])


def keep(design: Design, shapes: Hashable, traced: Traced) -> None:
    numbers = {id(handle): number for number, handle in enumerate(design.handles())}
    captured = [numbers.get(id(tensor), tensor) for tensor in traced.captured]
    if all(id(tensor) in numbers or tensor.dtype != tf.resource for tensor in traced.captured):
        _put(_by_design, _key(design, shapes), traced._replace(captured=captured))


def compiled_alike(concrete: tf.types.experimental.ConcreteFunction) -> Any:
    """An earlier function with the very same graph, or else this one. It serves users' own code too."""
    library = {one.signature.name: one for one in concrete.graph.as_graph_def().library.function}
    shapes = [tuple(tensor.shape) if tensor.shape.rank is not None else None for tensor in concrete.inputs]
    key = (_digest(concrete.function_def, library, {}), *shapes)
    return _put(_by_graph, key, _by_graph.get(key, concrete))


def is_stock(layer: object) -> bool:
    """Whether Keras or this package wrote the class, and no method of the object has been replaced."""
    is_ours = type(layer).__module__.startswith(("keras.", "tfrnnpolicy."))
    replaced = [name for name, value in vars(layer).items() if callable(value) and hasattr(type(layer), name)]
    return is_ours and set(replaced) <= {"build"}  # which Keras wraps


def outline(model: keras.layers.Layer) -> Hashable | None:
    """The classes and plain attributes of a model's layers; None unless those say all that it computes."""
    layers = framework.sublayers(model)
    if not all(map(is_stock, layers)) or any(w.regularizer or w.constraint for w in model.weights):
        return None
    return tuple((*_methods(type(layer)), *_attributes(layer)) for layer in layers)


def _methods(kind: type) -> list[Hashable]:
    """Patching a class changes these."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("tfrnnpolicy.")]
    return [kind, *(value for base in ours for value in vars(base).values() if callable(value))]


def _attributes(layer: keras.layers.Layer) -> list[Hashable]:
    return [
        (name, value)
        for name, value in vars(layer).items()
        if name == "activation"
        or (isinstance(value, int | float | str) and name not in ("name", "stop_training") and name[0] != "_")
    ]


def _key(design: Design, shapes: Hashable) -> Hashable:
    variables = tuple((tuple(one.shape), str(one.dtype), one.trainable) for one in design.variables)
    return design.key, variables, shapes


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
