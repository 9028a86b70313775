"""The spaces of a log: inferred from its values, or a given one less the keys that no policy can read."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from tfrnnpolicy._internal import trees
from tfrnnpolicy._internal.lists import Packed
from tfrnnpolicy._internal.trees import Padded
from tfrnnpolicy.logs.columns import Column, join_lists, take_rows
from tfrnnpolicy.spaces.names import Names
from tfrnnpolicy.spaces.spec import MASK_KEY, MAX_DEPTH

# Whole numbers that span more values than this are taken for quantities, not for categories.
MAX_CATEGORIES = 4096
# The span of whole actions, and the count of their changes, from which they may be settings.
_LEAST_SETTINGS, _LEAST_MOVES = 20, 30

_DECIMAL = re.compile(r"-?\d+\.\d+")
_ARRAYS = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
_CONTAINERS = spaces.Dict | spaces.Tuple | spaces.Sequence | spaces.Graph | spaces.OneOf
# Gives the space of some arrays `[N, ...]`, told whether their rows are the items of lists.
_LeafRule = Callable[[list[np.ndarray], bool], spaces.Space[Any]]


def supported_part(space: Any, notes: list[str], name: str = "observation") -> spaces.Space[Any]:
    """`space` without its Text keys, and any others that no policy can read."""
    if isinstance(space, spaces.Dict):
        kept = []
        for key, part in space.spaces.items():
            if isinstance(part, _ARRAYS | _CONTAINERS):
                kept.append((key, supported_part(part, notes, f"{name}/{key}")))
            else:
                notes.append(f"Dropped `{name}/{key}`, a {type(part).__name__}, which a policy cannot read.")
        return spaces.Dict(kept)
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(
            [supported_part(part, notes, f"{name}/{i}") for i, part in enumerate(space.spaces)]
        )
    if isinstance(space, spaces.Sequence):
        return spaces.Sequence(supported_part(space.feature_space, notes, name), stack=space.stack)
    return space


def with_choices(space: Any, names: Names, name: str) -> spaces.Space[Any]:
    """An inferred space, in which each part with named choices holds all of those."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, with_choices(part, names, f"{name}/{key}")) for key, part in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([with_choices(part, names, f"{name}/{i}") for i, part in enumerate(space)])
    choices = names.get(name, {}).get("choices")
    return spaces.Discrete(max(len(choices), 2)) if choices else space


def infer_observation_space(columns: Sequence[Column]) -> spaces.Space[Any]:
    """The space of the observations in `columns`, one column for each file. Text gets a Text space."""

    def leaf(arrays: list[np.ndarray], in_list: bool) -> spaces.Space[Any]:
        shape, dtype = arrays[0].shape[1:], np.result_type(*arrays)
        if dtype == np.uint8 and len(shape) > 1:
            return spaces.Box(0, 255, shape, np.uint8)
        if dtype.kind in "biu" and not shape and not in_list:
            low, high = _range(arrays)
            # Numbers that keep away from zero, such as a set point of 20 or 21, are quantities.
            if 0 <= low <= max(high - low, 8) and high < MAX_CATEGORIES:
                return spaces.Discrete(max(int(high) + 1, 2))
        return spaces.Box(-np.inf, np.inf, shape if in_list else shape or (1,), np.float32)

    return _infer("observation", columns, leaf)


def infer_action_space(
    columns: Sequence[Column], mask_width: int | None, zero_based: bool, notes: list[str]
) -> spaces.Space[Any]:
    """The least space that holds the actions in `columns`. A mask's width sizes a lone Discrete."""

    def leaf(arrays: list[np.ndarray], in_list: bool) -> spaces.Space[Any]:
        low, high = _range(arrays)
        if not _are_choices(arrays, low, high, max(mask_width or 0, MAX_CATEGORIES)):
            return _box(np.atleast_1d(low), np.atleast_1d(high))
        if not mask_width and _are_settings(arrays, low, high):
            notes.append(
                "Took the whole-number actions as continuous, since they end at 100 or move in small "
                "steps. If they are choices, pass a `Discrete` or a `MultiDiscrete` as `action_space=`."
            )
            return _box(np.atleast_1d(low), np.atleast_1d(high))
        start = (np.minimum(low, 0) if zero_based else low).astype(np.int64)
        count = np.maximum(high.astype(np.int64) - start + 1, 2)
        if start.size == 1:
            return spaces.Discrete(count.item(), start=start.item())
        if np.result_type(*arrays).kind == "b":
            return spaces.MultiBinary(start.shape if start.ndim > 1 else start.size)
        return spaces.MultiDiscrete(count, start=start)

    space = _infer("action", columns, leaf)
    if mask_width and isinstance(space, spaces.Discrete):
        return spaces.Discrete(mask_width, start=int(space.start))
    return space


def _infer(
    name: str, columns: Sequence[Column], leaf: _LeafRule, in_list: bool = False, depth: int = 0
) -> spaces.Space[Any]:
    remedy = f"Pass `{name.partition('/')[0]}_space=`."
    if depth > MAX_DEPTH:
        raise ValueError(f"`{name}` is nested more than {MAX_DEPTH} levels deep. Flatten it.")
    if all(
        isinstance(column, list) and column and isinstance(column[0], spaces.GraphInstance)
        for column in columns
    ):
        rows = [graph for column in columns for graph in column]
        listed = [[graph.nodes for graph in rows], [graph.edges for graph in rows if graph.edges is not None]]
        if not all(isinstance(part, np.ndarray | list) for parts in listed for part in parts):
            raise ValueError(f"`{name}` holds graphs whose nodes or edges are no arrays. {remedy}")
        features = [_infer(name, [join_lists(x)], leaf, True, depth + 1) if x else None for x in listed]
        return spaces.Graph(*features)  # type: ignore[arg-type]
    parts = [_by_part(column) for column in columns]
    if any(isinstance(part, list | Padded | Packed) for part in parts):
        items = [_items(part) for part in parts]
        if any(part is None for part in items):
            raise ValueError(f"`{name}` mixes lists with single or missing values, so has no space. {remedy}")
        return spaces.Sequence(_infer(name, items, leaf, True, depth + 1), stack=True)
    if all(isinstance(part, Mapping) for part in parts):
        keys = [key for key in parts[0] if f"{name}/{key}" != f"observation/{MASK_KEY}"]
        shared = [key for key in keys if all(key in part for part in parts)]
        return spaces.Dict(
            {
                key: _infer(f"{name}/{key}", [p[key] for p in parts], leaf, in_list, depth + 1)
                for key in shared
            }
        )
    if all(isinstance(part, tuple) for part in parts):
        return spaces.Tuple(
            [_infer(f"{name}/{i}", group, leaf, in_list, depth + 1) for i, group in enumerate(zip(*parts))]
        )
    arrays = [part for part in parts if not isinstance(part, np.ndarray) or len(part)] or parts
    forms = {str(list(a.shape[1:])) if isinstance(a, np.ndarray) else type(a).__name__ for a in arrays}
    if len(forms) > 1:
        raise ValueError(
            f"`{name}` differs between the files, {' and '.join(sorted(forms))}: expected one shape."
        )
    if any(array.dtype.kind not in "biuf" for array in arrays):
        if any(array.size and _DECIMAL.fullmatch(str(array.flat[0])) for array in arrays):
            raise ValueError(
                f"`{name}` holds numbers that are written as text: expected numbers. Remove the quotes."
            )
        if "/" in name and name.startswith("observation"):
            return spaces.Text(1)
        raise ValueError(
            f"`{name}` holds text or other objects: expected numbers, or one name for each step."
        )
    return leaf(arrays, in_list)


def _by_part(column: Column) -> Column:
    """A list of samples as a dict of columns or an array. It stays a list only if its rows differ in size."""
    if isinstance(column, np.ndarray) and column.dtype == object:
        column = column.tolist()
    if not isinstance(column, list):
        return column if isinstance(column, Mapping | tuple | Packed) else np.asarray(column)
    # A missing value has no say in the space; the conversion reports it with its row.
    column = [row for row in column if row is not None]
    if column and all(isinstance(row, Mapping) for row in column):
        return {key: [row.get(key) for row in column] for key in column[0]}
    try:
        array = np.asarray(column)
    except ValueError:
        return column
    if array.dtype.kind == "U" and not all(isinstance(x, str) for x in np.asarray(column, object).flat):
        return np.full(array.shape, np.nan)  # numbers, among which the conversion will find the text
    if array.dtype != object or array.ndim == 1:
        return array
    return column if any(isinstance(item, Mapping) for item in array.flat) else np.full(array.shape, np.nan)


def _items(column: Column) -> Column:
    """The items of all the lists in a column as one column, or None if some row is no list."""
    if isinstance(column, Packed):
        return column.real_items()
    if isinstance(column, Padded):
        width = trees.flatten(column.values)[0].shape[1]
        return take_rows(column.values, np.arange(width) < np.asarray(column.lengths)[:, None])
    if isinstance(column, np.ndarray) and column.ndim > 1:
        return column.reshape(len(column) * column.shape[1], *column.shape[2:])
    if isinstance(column, list) and all(isinstance(row, list | tuple | np.ndarray) for row in column):
        return join_lists(column)
    return None


def _range(arrays: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The least and greatest finite float32 of each entry. The others are reported later, with their rows."""
    lows, highs = [], []
    for array in arrays:
        with np.errstate(over="ignore"):
            values = array.astype(np.float32, copy=False)
        finite = np.isfinite(values)
        lows.append(values.min(0, initial=np.inf, where=finite))
        highs.append(values.max(0, initial=-np.inf, where=finite))
    low, high = np.min(lows, 0), np.max(highs, 0)
    return np.where(low <= high, low, 0), np.where(low <= high, high, 0)


def _are_choices(arrays: list[np.ndarray], low: np.ndarray, high: np.ndarray, most: int) -> bool:
    """Whether actions are whole numbers that stand for choices. Floats such as -2 and 2 alone are forces."""
    if max(high.max(initial=0), -low.min(initial=0)) >= most:
        return False
    if np.result_type(*arrays).kind in "biu":
        return True
    if any(((array != np.rint(array)) & np.isfinite(array)).any() for array in arrays):
        return False
    if (low >= 0).all():
        return True
    values = np.unique(np.concatenate([np.unique(array) for array in arrays]))
    return len(values) > 1 and bool((np.diff(values) == 1).all())


def _are_settings(arrays: list[np.ndarray], low: np.ndarray, high: np.ndarray) -> bool:
    """Whether whole numbers measure something, as percent do: they end at 100, or move in small steps."""
    spans = (high - low).reshape(-1)
    if spans.max() < _LEAST_SETTINGS or spans[spans > 0].min() < _LEAST_SETTINGS:
        return False
    if low.min() >= 0 and high.max() == 100:
        return True
    widest = int(spans.argmax())
    entries = [array.reshape(len(array), -1)[:, widest].astype(np.float32) for array in arrays]
    moves = np.abs(np.diff(np.concatenate(entries)))
    moves = moves[moves > 0]
    # Choices that are drawn at random move by 0.3 of their span.
    return len(moves) >= _LEAST_MOVES and bool(np.median(moves) <= 0.1 * spans.max())


def _box(low: np.ndarray, high: np.ndarray) -> spaces.Box:
    # An entry that never varied needs some width. The side towards zero is likely within the env's bounds.
    other = np.where(low == 0, 1e-3, low * 0.999)
    low, high = (
        np.where(low == high, pick(low, other), end).astype(np.float32)
        for pick, end in ((np.minimum, low), (np.maximum, high))
    )
    return spaces.Box(low, high, dtype=np.float32)
