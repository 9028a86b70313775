"""Rounding sizes up to a few shapes, since each new shape costs a compilation or memory.

| What varies | Is rounded by | Because |
|---|---|---|
| A list's width, a burn-in, a count of frames | `bucket`, `rebucket` | XLA compiles for each shape |
| The widths of several lists | `even_widths` | Their shapes would multiply |
| The rows and steps of a user's batches | `ShapeBuckets` | The first shape is usually the only one |
| The rows of a served step | `run_rounded` | oneDNN keeps a megabyte for each shape of each matrix product |

A served step's rows are rounded finely, since there the padding costs latency.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from tfrnnpolicy._internal import trees
from tfrnnpolicy._internal.trees import Padded, Tree

_LEADING_BITS = 3
_OnArrays = Callable[[list[np.ndarray]], list[np.ndarray]]


def bucket(size: int) -> int:
    """The width that holds `size` items: a power of two, so that few shapes need compiling."""
    return max(4, 1 << max(size - 1, 0).bit_length())


def rebucket(tree: Tree, rank: int) -> Tree:
    """Sets each list's width to the bucket of its longest member. `rank` counts the leading axes."""

    def resized(lists: Padded) -> Padded:
        width = bucket(int(lists.lengths.max(initial=0)))
        return Padded(rebucket(_with_width(lists.values, rank, width), rank + 1), lists.lengths)

    return trees.map_lists(resized, tree)


def even_widths(tree: Tree, rank: int) -> Tree:
    """Widens a tree's lists until each holds about as much as the largest. `rank` counts the leading axes.

    Their widths then follow from one number, so the shapes to compile do not multiply with the lists.
    """
    parts: list[Tree] = []
    trees.map_tree(parts.append, tree, is_leaf=_is_list_or_graph)
    lists = list(filter(trees.is_list, parts))
    if not lists:
        return tree

    def item_cost(found: Padded) -> int:
        # Each item becomes some 64 features, however small it is.
        return bucket(64 + sum(math.prod(x.shape[rank + 1 :]) for x in trees.flatten(found.values)))

    def width(found: Padded) -> int:
        return trees.flatten(found.values)[0].shape[rank]

    def widened(part: Tree) -> Tree:
        if not trees.is_list(part):
            return part
        wider = max(width(part), largest // item_cost(part))
        return Padded(even_widths(_with_width(part.values, rank, wider), rank + 1), part.lengths)

    largest = max(width(found) * item_cost(found) for found in lists)
    return trees.map_tree(widened, tree, is_leaf=_is_list_or_graph)


class ShapeBuckets:
    """Remembers the shapes `[rows, steps]` that have been compiled, and fits later batches into them."""

    def __init__(self) -> None:
        self.known: list[tuple[int, int]] = []

    def holding(self, rows: int, steps: int) -> tuple[int, int]:
        """The least known shape that holds a batch without doubling its steps; or else a new one."""
        fitting = [(b, t) for b, t in self.known if b >= rows and steps <= t <= 2 * max(steps, 8)]
        if fitting:
            return min(fitting)
        self.known.append((rows, bucket(steps) if self.known else steps))
        return self.known[-1]


def rounded(rows: int) -> int:
    """The next of 1 to 8, 10, 12, 14, 16, 20, 24 and so on. It is less than a quarter more than `rows`."""
    stride = 1 << max(rows.bit_length() - _LEADING_BITS, 0)
    return rows + -rows % stride


def run_rounded(step: Callable[[Tree], Tree], inputs: Tree, rows: int) -> Tree:
    """`step(inputs)`, for a step that treats each of `rows` rows by itself. The last row fills the batch."""
    size = rounded(rows)
    if size == rows:
        return step(inputs)
    index = np.minimum(np.arange(size), rows - 1)
    filled = trees.map_tree(lambda array: np.asarray(array)[index], inputs)
    return trees.take(step(filled), slice(rows))


def rounding(call: _OnArrays) -> _OnArrays:
    """`run_rounded` for a step that takes and gives lists of arrays `[B, ...]`."""

    def step(arrays: Tree) -> Tree:
        return tuple(call(list(arrays)))

    return lambda arrays: list(run_rounded(step, tuple(arrays), len(arrays[0])))


def _with_width(values: Tree, axis: int, width: int) -> Tree:
    """Cuts an axis of every array to `width`, or pads it with zeros."""

    def resized(array: np.ndarray) -> np.ndarray:
        kept = array[(slice(None),) * axis + (slice(width),)]
        return trees.grow(kept, (*array.shape[:axis], width, *array.shape[axis + 1 :]))

    return trees.map_tree(resized, values)


def _is_list_or_graph(part: Tree) -> bool:
    # A graph is left as it is: a node costs far more than an edge, and their numbers grow together anyway.
    return trees.is_list(part) or (isinstance(part, dict) and "edge_links" in part)
