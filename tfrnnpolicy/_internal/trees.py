"""Operations on dense values: nests of dicts, tuples and `Padded` lists around arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

Tree = Any


class Padded(NamedTuple):
    """Lists of different lengths, held densely.

    Attributes:
        values: `[..., width, *element_shape]`, or a nest of them. Slots past a list's length are ignored.
        lengths: `[...]` integers, the number of real items in each list.
    """

    values: Any
    lengths: Any


def map_tree(
    function: Callable[..., Any], tree: Tree, *others: Tree, is_leaf: Callable[[Tree], bool] | None = None
) -> Tree:
    """Applies `function` to the matching leaves of the trees: their arrays, and any part that `is_leaf`.

    `None` stays `None`. Dicts keep the order of their keys, where `tf.nest` would sort them.
    """
    if is_leaf is not None and is_leaf(tree):
        return function(tree, *others)
    if isinstance(tree, dict):
        return {
            key: map_tree(function, part, *(o[key] for o in others), is_leaf=is_leaf)
            for key, part in tree.items()
        }
    if isinstance(tree, tuple):
        parts = [map_tree(function, *group, is_leaf=is_leaf) for group in zip(tree, *others)]
        return Padded(*parts) if isinstance(tree, Padded) else tuple(parts)
    return None if tree is None else function(tree, *others)


def map_lists(function: Callable[[Padded], Tree], tree: Tree) -> Tree:
    """Applies `function` to each outermost `Padded`, and leaves the other arrays as they are."""
    return map_tree(lambda part: function(part) if is_list(part) else part, tree, is_leaf=is_list)


def is_list(part: Tree) -> bool:
    return isinstance(part, Padded)


def flatten(tree: Tree) -> list[Any]:
    """The arrays of a tree, in the order in which `map_tree` visits them."""
    arrays: list[Any] = []
    for part in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, tuple) else [tree]:
        if isinstance(part, (dict, tuple)):
            arrays += flatten(part)
        elif part is not None:
            arrays.append(part)
    return arrays


def unflatten(like: Tree, arrays: Sequence[Any]) -> Tree:
    """The inverse of `flatten`."""
    remaining = iter(arrays)
    return map_tree(lambda _: next(remaining), like)


def take(tree: Tree, index: Any) -> Tree:
    """Indexes the leading axes of every array."""
    return map_tree(lambda array: array[index], tree)


def grow(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """`array`, padded with zeros at the end of each axis up to `shape`."""
    if array.shape == tuple(shape):
        return array
    grown = np.zeros(shape, array.dtype)
    grown[tuple(map(slice, array.shape))] = array
    return grown


def stack(trees: Sequence[Tree], axis: int = 0) -> Tree:
    """Stacks trees along a new axis, widening lists to the widest."""

    def join(*arrays: np.ndarray) -> np.ndarray:
        shapes = {array.shape for array in arrays}
        if len(shapes) > 1:
            arrays = tuple(grow(array, np.max(list(shapes), axis=0).tolist()) for array in arrays)
        joined = np.array(arrays)
        return np.ascontiguousarray(np.moveaxis(joined, 0, axis)) if axis else joined

    return map_tree(join, *trees)


def concatenate(trees: Sequence[Tree]) -> Tree:
    """Joins trees along their first axis, widening lists to the widest."""

    def join(*arrays: np.ndarray) -> np.ndarray:
        widest = [max(sizes) for sizes in zip(*(array.shape[1:] for array in arrays))]
        return np.concatenate([grow(array, (len(array), *widest)) for array in arrays])

    return map_tree(join, *trees)


def where(rows: np.ndarray, chosen: Tree, otherwise: Tree) -> Tree:
    """The `rows`, booleans `[N]`, of one tree and the others of another, widening lists to the widest."""

    def pick(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        if first.shape != second.shape:
            widest = np.maximum(first.shape, second.shape).tolist()
            first, second = grow(first, widest), grow(second, widest)
        return np.where(rows.reshape(-1, *[1] * (first.ndim - 1)), first, second)

    return map_tree(pick, chosen, otherwise)


def spreading(rows: np.ndarray) -> np.ndarray:
    """The index `[N]` that spreads K values over the K true `rows`. The other rows repeat a neighbour."""
    return np.maximum(rows.cumsum() - 1, 0)
