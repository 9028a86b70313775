"""Lists held by their real items, so that one long list does not widen the rest."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tfrnnpolicy._internal import shapes, trees
from tfrnnpolicy._internal.trees import Padded, Tree


class Packed:
    """An array of lists. Indexing and reshaping act on the lists, and share the items.

    Attributes:
        items: `[count, ...]`, or a nest of such arrays with `Packed` for inner lists.
        lengths: Of each list, in the array's shape.
        starts: Where each list's items begin. By default the lists lie one after another.
    """

    def __init__(self, items: Tree, lengths: np.ndarray, starts: np.ndarray | None = None):
        self.items = items
        self.lengths = np.asarray(lengths, np.int32)
        self.starts = _starts(self.lengths) if starts is None else np.asarray(starts)
        self._spare = 0  # the items at the end that nothing uses yet

    @property
    def shape(self) -> tuple[int, ...]:
        return self.lengths.shape

    @property
    def nbytes(self) -> int:
        each = sum(array.nbytes / max(len(array), 1) for array in trees.flatten(self.items))
        return int(self.lengths.sum() * each) + self.lengths.nbytes + self.starts.nbytes

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: Any) -> Packed:
        return Packed(self.items, self.lengths[index], self.starts[index])

    def __setitem__(self, index: Any, lists: Packed | Padded) -> None:
        new = packed(lists, np.ndim(self.lengths[index]))
        count = int(new.lengths.sum())
        self.lengths[index] = 0
        if count > self._spare:
            self._make_room(count)
        first = len(trees.flatten(self.items)[0]) - self._spare
        _assign(self.items, slice(first, first + count), new.real_items())
        self._spare -= count
        self.lengths[index] = new.lengths
        self.starts[index] = first + _starts(new.lengths)

    def take(self, index: np.ndarray, axis: int = 0) -> Packed:
        return Packed(self.items, self.lengths.take(index, axis), self.starts.take(index, axis))

    def reshape(self, *shape: int) -> Packed:
        return Packed(self.items, self.lengths.reshape(shape), self.starts.reshape(shape))

    def real_items(self) -> Tree:
        """The items of all the lists, in order, `[lengths.sum(), ...]`."""
        lengths, count = self.lengths.ravel(), int(self.lengths.sum())
        shifts = self.starts.ravel() - _starts(lengths)
        if (shifts == shifts[:1]).all():
            first = int(shifts[0]) if count else 0
            return trees.take(self.items, slice(first, first + count))
        return trees.take(self.items, np.repeat(shifts, lengths) + np.arange(count))

    def padded(self) -> Padded:
        """The same lists, padded with zeros to the bucket of the longest."""
        present = np.arange(shapes.bucket(int(self.lengths.max(initial=0)))) < self.lengths[..., None]

        def spread(items: np.ndarray) -> np.ndarray:
            slots = np.zeros((*present.shape, *items.shape[1:]), items.dtype)
            slots[present] = items
            return slots

        return Padded(trees.map_tree(spread, padded(self.real_items())), self.lengths)

    def _make_room(self, count: int) -> None:
        """Moves the items that are still used to new arrays, which other `Packed` do not share."""
        kept, used = self.real_items(), int(self.lengths.sum())
        self._spare = count + used // 4 + self.lengths.size // 8
        self.items = zeros(kept, used + self._spare)
        _assign(self.items, slice(used), kept)
        self.starts = _starts(self.lengths)


def packed(tree: Tree, rank: int = 1) -> Tree:
    """A dense value with each `Padded` made `Packed`. `rank` counts its leading axes."""

    def pack(lists: Padded) -> Packed:
        width = trees.flatten(lists.values)[0].shape[rank]
        items = trees.take(lists.values, np.arange(width) < lists.lengths[..., None])
        return Packed(packed(items), lists.lengths)

    return trees.map_lists(pack, tree)


def padded(tree: Tree) -> Tree:
    """The inverse of `packed`."""
    return trees.map_tree(lambda part: part.padded() if isinstance(part, Packed) else part, tree)


def zeros(like: Tree, count: int) -> Tree:
    """`count` rows like those of a packed value `[N, ...]`, with zeros and empty lists."""

    def rows(part: np.ndarray | Packed) -> np.ndarray | Packed:
        if isinstance(part, Packed):
            return Packed(zeros(part.items, 0), np.zeros(count, np.int32))
        return np.zeros((count, *part.shape[1:]), part.dtype)

    return trees.map_tree(rows, like)


def concatenate(values: Sequence[Tree]) -> Tree:
    """Joins packed values along their one leading axis."""

    def join(*parts: Any) -> np.ndarray | Packed:
        if not isinstance(parts[0], Packed):
            return np.concatenate(parts)
        lengths = np.concatenate([part.lengths for part in parts])
        return Packed(concatenate([part.real_items() for part in parts]), lengths)

    return trees.map_tree(join, *values)


def to_stored(tree: Tree) -> Tree:
    """A packed value as plain arrays, for a file: each list becomes `Padded(real items, lengths)`."""

    def store(part: np.ndarray | Packed) -> np.ndarray | Padded:
        return Padded(to_stored(part.real_items()), part.lengths) if isinstance(part, Packed) else part

    return trees.map_tree(store, tree)


def from_stored(tree: Tree) -> Tree:
    """The inverse of `to_stored`."""

    def restore(lists: Padded) -> Packed:
        items, lengths = from_stored(lists.values), lists.lengths
        counts = {len(part) for part in trees.flatten(items)}
        if lengths.ndim != 1 or (lengths < 0).any() or counts != {lengths.sum()}:
            raise ValueError("the lengths of its lists do not add up to their items")
        return Packed(items, lengths)

    return trees.map_lists(restore, tree)


def slots(tree: Tree) -> np.ndarray | int:
    """For each step of a packed value, how many item slots padding it alone would take; 0 without lists."""
    total: np.ndarray | int = 0
    for part in trees.flatten(tree):
        if isinstance(part, Packed):
            inner = np.ones(part.lengths.size, np.int64)
            filled = np.flatnonzero(part.lengths)
            if any(isinstance(one, Packed) for one in trees.flatten(part.items)) and len(filled):
                firsts = _starts(part.lengths).ravel()[filled]
                inner[filled] += np.maximum.reduceat(slots(part.real_items()), firsts)
            total = total + part.lengths * inner.reshape(part.shape)
    return total


def _starts(lengths: np.ndarray) -> np.ndarray:
    return np.cumsum(lengths, dtype=np.int64).reshape(lengths.shape) - lengths


def _assign(target: Tree, index: slice, values: Tree) -> None:
    trees.map_tree(lambda held, new: held.__setitem__(index, new), target, values)
