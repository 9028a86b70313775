"""Running a step on few different batch sizes, whatever sizes its callers bring.

On a CPU with oneDNN, TensorFlow keeps about a megabyte for each shape of each matrix product that it meets.
A server whose batches come in every size up to 1,000 would grow by over a gigabyte.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tfrnnpolicy._internal import trees
from tfrnnpolicy._internal.trees import Tree

_LEADING_BITS = 3
_OnArrays = Callable[[list[np.ndarray]], list[np.ndarray]]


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
