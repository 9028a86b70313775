"""Checking that a graph's edges join nodes that exist."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from tfrnnpolicy._internal import lists, trees
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy.spaces.spec import Graph, Group, Items, Spec, walk


@functools.lru_cache(maxsize=256)
def _holds_graph(spec: Spec) -> bool:
    return any(isinstance(node, Graph) for node in walk(spec))


def check_links(spec: Spec, tree: Tree, real: np.ndarray, where: Callable[..., str]) -> None:
    """For each graph in a dense or packed value, where `real` is true. `where` names leading indices."""
    if _holds_graph(spec):
        places = np.argwhere(real)
        _check(spec, lists.packed(trees.take(tree, real)), lambda row: where(*map(int, places[row])))


def _check(spec: Spec, steps: Tree, where: Callable[[int], str]) -> None:
    def place_of(lengths: np.ndarray, item: int) -> str:
        return where(int(np.cumsum(lengths).searchsorted(item, "right")))

    if isinstance(spec, Items) and _holds_graph(spec):
        _check(spec.element, steps.real_items(), functools.partial(place_of, steps.lengths))
    for key, child in spec.children.items() if isinstance(spec, Group) else ():
        _check(child, steps[key], where)
    if not isinstance(spec, Graph):
        return
    counts, links = steps["edge_links"].lengths, steps["edge_links"].real_items()
    nodes = np.repeat(steps["nodes"].lengths, counts)
    if (outside := (links >= nodes[:, None]).any(1)).any():
        edge = int(outside.argmax())
        raise ValueError(
            f"`{spec.name}` has the edge {links[edge].tolist()} at {place_of(counts, edge)}, to a node that "
            f"does not exist: expected numbers below its {nodes[edge]} nodes, counted from 0."
        )
    if "edges" in steps and (unequal := steps["edges"].lengths != counts).any():
        row = int(unequal.argmax())
        raise ValueError(
            f"`{spec.name}` has {steps['edges'].lengths[row]} `edges` and {counts[row]} `edge_links` at "
            f"{where(row)}: expected the features of each link."
        )
