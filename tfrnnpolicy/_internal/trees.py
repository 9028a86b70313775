"""Operations on dense values: nests of dicts, tuples and `Padded` lists around arrays."""

from __future__ import annotations

import math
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


def map_tree(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Applies `function` to the matching arrays of the trees. `None` stays `None`."""
    if isinstance(tree, dict):
        return {key: map_tree(function, part, *(o[key] for o in others)) for key, part in tree.items()}
    if isinstance(tree, tuple):
        parts = [map_tree(function, *group) for group in zip(tree, *others)]
        return Padded(*parts) if isinstance(tree, Padded) else tuple(parts)
    return None if tree is None else function(tree, *others)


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


def bucket(size: int) -> int:
    """The width that holds `size` items: a power of two, so that few shapes need compiling."""
    return max(4, 1 << max(size - 1, 0).bit_length())


def rebucket(tree: Tree, rank: int) -> Tree:
    """Sets each list's width to the bucket of its longest member. `rank` counts the leading axes."""
    if isinstance(tree, Padded):
        width = bucket(int(tree.lengths.max(initial=0)))

        def resize(array: np.ndarray) -> np.ndarray:
            kept = array[(slice(None),) * rank + (slice(width),)]
            return grow(kept, (*array.shape[:rank], width, *array.shape[rank + 1 :]))

        return Padded(rebucket(map_tree(resize, tree.values), rank + 1), tree.lengths)
    if isinstance(tree, dict):
        return {key: rebucket(part, rank) for key, part in tree.items()}
    return tuple(rebucket(part, rank) for part in tree) if isinstance(tree, tuple) else tree


def even_widths(tree: Tree, rank: int) -> Tree:
    """Widens a tree's lists until each holds about as much as the largest. `rank` counts the leading axes.

    Their widths then follow from one number, so the shapes to compile do not multiply with the lists.
    """
    lists = _outer_lists(tree)
    if not lists:
        return tree

    def item_cost(found: Padded) -> int:
        # Each item becomes some 64 features, however small it is.
        return bucket(64 + sum(math.prod(x.shape[rank + 1 :]) for x in flatten(found.values)))

    def width(found: Padded) -> int:
        return flatten(found.values)[0].shape[rank]

    def widened(part: Tree) -> Tree:
        if isinstance(part, Padded):
            wider = max(width(part), largest // item_cost(part))
            values = map_tree(lambda x: grow(x, (*x.shape[:rank], wider, *x.shape[rank + 1 :])), part.values)
            return Padded(even_widths(values, rank + 1), part.lengths)
        if _is_graph(part):
            return part
        if isinstance(part, dict):
            return {key: widened(child) for key, child in part.items()}
        return tuple(map(widened, part)) if isinstance(part, tuple) else part

    largest = max(width(found) * item_cost(found) for found in lists)
    return widened(tree)


def _is_graph(tree: Tree) -> bool:
    # A node costs far more than an edge, and their numbers grow together anyway.
    return isinstance(tree, dict) and "edge_links" in tree


def _outer_lists(tree: Tree) -> list[Padded]:
    if isinstance(tree, Padded):
        return [tree]
    if _is_graph(tree):
        return []
    parts = tree.values() if isinstance(tree, dict) else tree if isinstance(tree, tuple) else ()
    return [found for part in parts for found in _outer_lists(part)]
