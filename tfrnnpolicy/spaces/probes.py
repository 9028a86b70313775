"""Random inputs of a policy, for trying out exports and users' layers."""

from __future__ import annotations

import numpy as np

from tfrnnpolicy._internal import trees
from tfrnnpolicy._internal.trees import Padded, Tree
from tfrnnpolicy.spaces import masks
from tfrnnpolicy.spaces.interface import Interface
from tfrnnpolicy.spaces.spec import Graph, Group, Items, Spec


def random_inputs(
    interface: Interface, random: np.random.Generator, rows: int, width: int
) -> dict[str, Tree]:
    """Dense inputs `[rows, ...]`, with lists of up to `width` items."""
    least = int(bool(interface.lists_pointed_at))
    if interface.conditions is not None:
        width = min([width, *(interface.conditions.widths[part] for part in interface.pointers)])
    inputs = {
        "observations": _draw(interface.observation, random, (rows,), width, least),
        "is_first": np.arange(rows) == random.integers(rows),
        "previous_action": _draw(interface.action, random, (rows,), width, least),
        "previous_reward": random.normal(size=rows).astype("float32"),
    }
    if interface.masked:
        sizes = masks.choices(interface.action) if interface.pointer is None else (width,)
        inputs["action_mask"] = random.random((rows, sum(sizes))) < 0.6
        inputs["action_mask"][:, np.cumsum(sizes) - sizes] = True
    return interface.select(inputs)


def _draw(spec: Spec, random: np.random.Generator, leading: tuple[int, ...], width: int, least: int) -> Tree:
    """A random dense value whose lists hold from `least` to `width` items, and NaN past their ends."""
    if isinstance(spec, Group):
        parts = {key: _draw(part, random, leading, width, least) for key, part in spec.children.items()}
        if isinstance(spec, Graph):
            nodes = parts["nodes"].lengths
            counts = (nodes > 0) * parts.get("edges", parts["edge_links"]).lengths
            parts["edge_links"].values[:] %= np.maximum(nodes, 1)[..., None, None]
            parts |= {key: Padded(parts[key].values, counts) for key in parts.keys() - {"nodes"}}
        return spec.pack(parts)
    if isinstance(spec, Items):
        lengths = random.integers(least, width + 1, leading, "int32")
        lengths.flat[0], lengths.flat[-1] = least, width
        values = _draw(spec.element, random, (*leading, width), width, least)
        for array in trees.flatten(values):
            if array.dtype.kind == "f":
                array[np.arange(width) >= lengths[..., None]] = np.nan
        return Padded(values, lengths)
    shape = (*leading, *spec.shape)
    if spec.dtype.kind != "f":
        return random.integers(spec.low.astype(int), spec.high.astype(int) + 1, shape).astype(spec.dtype)
    low = np.clip(-2, spec.low, np.maximum(spec.high - 4, spec.low))
    return random.uniform(low, np.minimum(low + 4, spec.high), shape).astype("float32")
