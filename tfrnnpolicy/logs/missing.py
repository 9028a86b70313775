"""Missing values inside a cell that holds several: finding them, and filling them entry by entry."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfrnnpolicy._internal.lists import Packed
from tfrnnpolicy.logs.columns import Column, count_rows, marked


def rows_with_holes(column: Column) -> np.ndarray:
    """`[N]`, the rows that hold None or NaN anywhere."""
    count = count_rows({"column": column})
    if isinstance(column, Packed):
        owners = np.repeat(np.arange(count), column.lengths)
        return marked(count, owners[rows_with_holes(column.real_items())])
    if isinstance(column, Mapping) or type(column) is tuple:
        parts = column.values() if isinstance(column, Mapping) else column
        return np.any([rows_with_holes(part) for part in parts], 0)
    if isinstance(column, list):
        return np.array([_has_hole(row) for row in column], bool)
    if isinstance(column, np.ndarray) and column.dtype.kind == "f":
        # A minimum is NaN if any entry is, and takes no array of the column's size.
        return np.isnan(column.min(tuple(range(1, column.ndim)), initial=0))
    return np.zeros(count, bool)


def codes_as_nan(column: Column, codes: Sequence[float]) -> Column:
    """The column with NaN in place of the numbers that stand for no value."""
    if isinstance(column, Mapping):
        return {key: codes_as_nan(part, codes) for key, part in column.items()}
    if type(column) is tuple:
        return tuple(codes_as_nan(part, codes) for part in column)
    if not (codes and isinstance(column, np.ndarray) and column.dtype.kind in "iuf"):
        return column
    is_code = np.isin(column, np.array(codes, column.dtype if column.dtype.kind == "f" else None))
    return np.where(is_code, np.nan, column) if is_code.any() else column


def carried_forward(column: Column, order: np.ndarray, episodes: np.ndarray) -> Column:
    """The column with each NaN replaced by that entry's latest value in its episode, if it has had one.

    Args:
        column: `[N, ...]`, or a dict or tuple of such. Lists stay as they are.
        order: `[K]`, its rows in order of episode and step.
        episodes: `[K]`, the episode of each of those.
    """
    if isinstance(column, Mapping):
        return {key: carried_forward(part, order, episodes) for key, part in column.items()}
    if type(column) is tuple:
        return tuple(carried_forward(part, order, episodes) for part in column)
    if not (isinstance(column, np.ndarray) and rows_with_holes(column).any()):
        return column
    filled = column.reshape(len(column), -1).copy()
    ordered = filled[order]
    filled[order] = np.take_along_axis(ordered, latest(~np.isnan(ordered), episodes), 0)
    return filled.reshape(column.shape)


def latest(known: np.ndarray, episodes: np.ndarray) -> np.ndarray:
    """For each of `[N, M]` entries, the last row up to it that is `known`; or else its episode's first."""
    is_first = np.diff(episodes, prepend=-1) != 0
    rows = np.arange(len(known))[:, None]
    return np.maximum.accumulate(np.where(known | is_first[:, None], rows, 0), axis=0)


def _has_hole(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_has_hole, value.values()))
    if isinstance(value, list) or type(value) is tuple:
        return any(map(_has_hole, value))
    if isinstance(value, float | np.floating | np.ndarray):
        return bool(np.any(value != value))
    return value is None
