"""Columns of steps, in any of the forms that readers and users give: counting, indexing and joining them."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tfrnnpolicy._internal import lists, trees
from tfrnnpolicy._internal.lists import Packed
from tfrnnpolicy._internal.trees import Padded

# One value for each step: an array `[N, ...]`, a list of N members of a space, `Packed` lists, or a dict,
# tuple or `Padded` of columns.
Column = Any
# Turns a step's index into words, such as "episode 3, row 120".
Where = Callable[[int], str]


def natural_key(name: str) -> list[Any]:
    """Sorts "run2" before "run10"."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d{1,30})", name))]


def sizes(name: str, column: Column) -> Iterator[tuple[str, int]]:
    """The name and number of rows of each part of a column."""
    if isinstance(column, Padded):
        yield from sizes(name, column.lengths)
    elif isinstance(column, Mapping | tuple):
        for key, part in column.items() if isinstance(column, Mapping) else enumerate(column):
            yield from sizes(f"{name}/{key}", part)
    elif isinstance(column, str) or not hasattr(column, "__len__") or getattr(column, "shape", None) == ():
        raise ValueError(
            f"`{name}`: expected an array or list with one row for each step, got {column!r:.60}."
        )
    else:
        yield name, len(column)


def count_rows(columns: Mapping[str, Column]) -> int:
    """The number of rows, which all the columns must share."""
    found = [size for name, column in columns.items() if column is not None for size in sizes(name, column)]
    first, count = found[0]
    for name, size in found:
        if size != count:
            raise ValueError(
                f"`{name}` has {size} rows and `{first}` has {count}, so row {min(size, count)} is "
                "incomplete: expected one row for each step in both. Final observations belong in "
                "`next_observations`."
            )
    return count


def take_rows(column: Column, rows: np.ndarray) -> Column:
    """The given rows of a column, in the same form."""
    if isinstance(column, Mapping):
        return {key: take_rows(part, rows) for key, part in column.items()}
    if isinstance(column, tuple):
        parts = [take_rows(part, rows) for part in column]
        return Padded(*parts) if isinstance(column, Padded) else tuple(parts)
    if isinstance(column, list):
        return [column[row] for row in rows.tolist()]
    return None if column is None else (column if isinstance(column, Packed) else np.asarray(column))[rows]


def join_columns(name: str, parts: Sequence[Column]) -> Column:
    """Columns end to end."""
    first = parts[0]
    if all(isinstance(part, np.ndarray) and part.shape[1:] == first.shape[1:] for part in parts):
        return np.concatenate(parts)
    if all(isinstance(part, list | np.ndarray | Packed | Padded) for part in parts):
        return [row for part in parts for row in _samples(part)]
    if all(isinstance(part, Mapping) and part.keys() == first.keys() for part in parts):
        return {key: join_columns(name, [part[key] for part in parts]) for key in first}
    if all(isinstance(part, tuple) and len(part) == len(first) for part in parts):
        return tuple(join_columns(name, group) for group in zip(*parts))
    raise ValueError(f"The column {name!r} changes its structure from part to part: expected one space.")


def join_lists(rows: Sequence[Any]) -> Column:
    """The items of all these lists as one column."""
    filled = [row for row in rows if len(row)]
    if filled and all(isinstance(row, np.ndarray) and row.shape[1:] == filled[0].shape[1:] for row in filled):
        return np.concatenate(filled)
    return list(itertools.chain.from_iterable(filled))


def equal_rows(first: Column, second: Column) -> np.ndarray:
    """`[N]`, where two columns hold the same values, apart from rounding."""
    count = count_rows({"first": first})
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        pairs = [(first[key], second[key]) for key in first if key in second]
    elif type(first) is tuple and type(second) is tuple:
        pairs = list(zip(first, second))
    elif not all(isinstance(one, np.ndarray) and one.dtype != object for one in (first, second)):
        return np.array([_same(*pair) for pair in zip(_samples(first), _samples(second))], bool)
    elif first.size != second.size or not count:
        return np.zeros(count, bool)
    else:
        ours, theirs = first.reshape(count, -1), second.reshape(count, -1)
        is_float = ours.dtype.kind == "f" and theirs.dtype.kind in "biuf"
        return (np.isclose(ours, theirs, 1e-5, 0, equal_nan=True) if is_float else ours == theirs).all(1)
    return np.all([np.ones(count, bool), *(equal_rows(*pair) for pair in pairs)], 0)


def _samples(column: Column) -> list[Any]:
    """A column as a list with a value for each row."""
    if isinstance(column, Padded):
        column = lists.packed(trees.map_tree(np.asarray, column))
    if isinstance(column, Packed):
        items = _samples(column.items)
        return [items[start : start + length] for start, length in zip(column.starts, column.lengths)]
    if isinstance(column, Mapping):
        return [dict(zip(column, row)) for row in zip(*map(_samples, column.values()))]
    return list(zip(*map(_samples, column))) if isinstance(column, tuple) else list(column)


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return all(_same(first[key], second[key]) for key in first if key in second)
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray) and first.dtype != object:
        return bool(equal_rows(first[None], second[None])[0])
    if isinstance(first, list | tuple | np.ndarray) and isinstance(second, list | tuple | np.ndarray):
        return len(first) == len(second) and all(map(_same, first, second))
    return bool(np.all(first == second))


def shifted(where: Where, start: int) -> Where:
    """Names the rows of a part that begins at row `start`."""
    return lambda row: where(start + row)


def marked(count: int, rows: Any) -> np.ndarray:
    """`count` booleans, true at `rows`."""
    flags = np.zeros(count, bool)
    flags[rows] = True
    return flags


def or_false(flags: np.ndarray | None, count: int) -> np.ndarray:
    """`flags`, `[count]`, or all false if there are none."""
    return np.zeros(count, bool) if flags is None else flags


def runs_of(flags: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first row and the length of each unbroken run of true in `flags`, `[N]`."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False))
    return edges[::2], edges[1::2] - edges[::2]


def as_flags(name: str, column: Column, where: Where) -> np.ndarray:
    """A column of true and false, or of 1 and 0, `[N]` or `[N, 1]`, as booleans `[N]`."""
    array = np.asarray(column)
    if array.dtype.kind not in "biuf" or array.size != len(array):
        raise ValueError(
            f"`{name}` is {array.dtype} of shape {list(array.shape)}: expected true or false for each step."
        )
    array = array.reshape(-1)
    if array.dtype != bool:
        bad = (array != 0) & (array != 1)
        if bad.any():
            row = int(bad.argmax())
            raise ValueError(f"`{name}` holds {array[row]} at {where(row)}: expected true or false, 1 or 0.")
    return array.astype(bool)
