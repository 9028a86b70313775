"""Checking that a graph's edges join nodes that exist."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tfrnnpolicy._internal import lists, trees
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy.spaces.spec import NOT_WHOLE, Graph


def check_links(spec: Graph, graphs: Tree, real: np.ndarray, where: Callable[..., str]) -> None:
    """For dense or packed graphs, where `real` is true. `where` turns leading indices into words."""

    def place(row: int) -> str:
        return where(*np.argwhere(real)[row].tolist())

    packed = lists.packed(trees.take(graphs["edge_links"], real))
    counts, links = packed.lengths, packed.real_items()
    nodes = np.repeat(graphs["nodes"].lengths[real], counts)
    # What is no whole number gets an error of its own.
    outside = ((links < 0) & (links != NOT_WHOLE)) | (links >= nodes[:, None])
    if outside.any():
        edge = int(outside.any(1).argmax())
        row = int(np.cumsum(counts).searchsorted(edge, "right"))
        raise ValueError(
            f"`{spec.name}` has the edge {links[edge].tolist()} at {place(row)}, to a node that does not "
            f"exist: expected the numbers of its {nodes[edge]} nodes, counted from 0. Correct `edge_links`."
        )
    features = graphs["edges"].lengths[real] if "edges" in graphs else counts
    if (unequal := features != counts).any():
        row = int(unequal.argmax())
        raise ValueError(
            f"`{spec.name}` has {features[row]} `edges` and {counts[row]} `edge_links` at {place(row)}: "
            "expected the features of each link. For links without any, give the space `edge_space=None`."
        )
