"""The names, types and shapes under which a policy's step is served."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfrnnpolicy._internal import trees
from tfrnnpolicy._internal.trees import Padded, Tree
from tfrnnpolicy.spaces.interface import Interface
from tfrnnpolicy.spaces.spec import Group, Items, Spec

GREEDY, SAMPLE = "serving_default", "sample"
# The same two steps, with each row's state as a short string of bytes.
COMPACT_GREEDY, COMPACT_SAMPLE = "compact", "compact_sample"
COMPACT = (COMPACT_GREEDY, COMPACT_SAMPLE)
# TensorFlow Serving writes an output as base64 only if its name ends in "_bytes".
STATE_BYTES, NEXT_STATE_BYTES = "state_bytes", "next_state_bytes"
# The outputs that an export may lack.
OPTIONAL_OUTPUTS = ("log_prob", "value", "probabilities")

# Runs a signature: arrays in the order of its inputs to arrays in the order of its outputs.
Call = Callable[[list[np.ndarray]], Sequence[np.ndarray]]


class Port:
    """One input or output. `None` in its shape is a free axis: the batch, or the width of a list.

    Strings of bytes have the dtype `object`.
    """

    def __init__(self, name: str, dtype: Any, shape: Sequence[int | None]):
        self.name, self.dtype, self.shape = name, np.dtype(dtype), tuple(shape)

    @property
    def node(self) -> str:
        """The name as TensorFlow spells it in a graph and matches it as a keyword."""
        return re.sub(r"[^a-z0-9]", "_", self.name.lower())

    def to_json(self) -> dict[str, Any]:
        dtype = "string" if self.dtype == object else self.dtype.name
        return {"name": self.name, "dtype": dtype, "shape": list(self.shape)}


class Ports:
    """A dict of dense values, laid out flat.

    Attributes:
        tree: The dict, with a `Port` in place of each array.
        ports: Those ports in order.
    """

    def __init__(self, tree: dict[str, Tree]):
        self.tree = tree
        self.ports: list[Port] = trees.flatten(tree)
        self._paths = _paths(tree, ())
        self._flat = all(isinstance(part, Port) for part in tree.values())  # spares each step a walk

    def flatten(self, values: Mapping[str, Any]) -> list[Any]:
        """The value of each port. Entries without a port are left out."""
        arrays = []
        for path in self._paths:
            value = values
            for key in path:
                value = value[key]
            arrays.append(value)
        return arrays

    def unflatten(self, arrays: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.tree, arrays)) if self._flat else trees.unflatten(self.tree, arrays)

    def to_json(self) -> list[dict[str, Any]]:
        return [port.to_json() for port in self.ports]


class Signature(NamedTuple):
    name: str
    inputs: Ports
    outputs: Ports


def signature(
    name: str, interface: Interface, state_size: int, optional: Collection[str], batch_size: int | None = None
) -> Signature:
    """One of the signatures named above.

    Args:
        name: Which one.
        interface: Without critic-only keys.
        state_size: The floats in a row of the state.
        optional: Those of `OPTIONAL_OUTPUTS` that it has.
        batch_size: The fixed size of the first axis, or None for any.
    """
    if name in COMPACT:
        state, next_state = (Port(key, object, [None]) for key in (STATE_BYTES, NEXT_STATE_BYTES))
    else:
        state, next_state = (Port(key, "float32", [None, state_size]) for key in ("state", "next_state"))
    taken: set[str] = set()
    inputs = {
        "observations": _ports(interface.observation, "observation", 1, taken),
        state.name: state,
        "is_first": Port("is_first", bool, [None]),
    }
    if interface.masked:
        width = interface.mask_width
        inputs["action_mask"] = Port("action_mask", bool, [None, width])
    if interface.takes_previous_action:
        inputs["previous_action"] = _ports(interface.action, "previous_action", 1, taken)
    if interface.previous_reward:
        inputs["previous_reward"] = Port("previous_reward", "float32", [None])
    if name in (SAMPLE, COMPACT_SAMPLE):
        inputs["seed"] = Port("seed", "int32", [None, 2])
    outputs = {
        "action": _ports(interface.action, "action", 1, taken),
        next_state.name: next_state,
        **{key: Port(key, "float32", [None]) for key in ("log_prob", "value") if key in optional},
        "valid": Port("valid", bool, [None]),
    }
    if "probabilities" in optional:
        outputs["probabilities"] = Port("probabilities", "float32", [None, interface.mask_width])
    for port in trees.flatten((inputs, outputs)):
        port.shape = (batch_size, *port.shape[1:])
    return Signature(name, Ports(inputs), Ports(outputs))


def _ports(spec: Spec, name: str, rank: int, taken: set[str]) -> Tree:
    if isinstance(spec, Group):
        parts = spec.children.items()
        return spec.pack({key: _ports(child, f"{name}/{key}", rank, taken) for key, child in parts})
    if isinstance(spec, Items):
        lengths = _distinct(Port(f"{name}/lengths", "int32", [None] * rank), taken)
        return Padded(_ports(spec.element, name, rank + 1, taken), lengths)
    return _distinct(Port(name, spec.dtype, [*[None] * rank, *spec.shape]), taken)


def _distinct(port: Port, taken: set[str]) -> Port:
    """Numbers a name that is taken, as by the outer list of a list of lists."""
    name, number = port.name, 1
    while port.node in taken:
        number += 1
        port.name = f"{name}_{number}"
    taken.add(port.node)
    return port


def _paths(tree: Tree, path: tuple[Any, ...]) -> list[tuple[Any, ...]]:
    if isinstance(tree, Port):
        return [path]
    parts = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return [found for key, part in parts for found in _paths(part, (*path, key))]
