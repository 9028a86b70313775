"""From a log's columns to dense arrays, whatever shape a file gave them, with the row of any fault."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tfrnnpolicy._internal import lists
from tfrnnpolicy._internal.lists import Packed
from tfrnnpolicy._internal.trees import Padded, Tree
from tfrnnpolicy._internal.wording import counted
from tfrnnpolicy.logs.columns import Column, Where, join_lists
from tfrnnpolicy.spaces import dense, masks
from tfrnnpolicy.spaces.spec import Group, Items, Leaf, OneOf, Spec

ACTION_SCALES = ("env", "unit", "unclipped")


def to_dense(spec: Spec, column: Column, where: Where) -> Tree:
    """A column as arrays `[N, ...]` and `Packed` lists.

    Arrays that already have their form are not copied.
    """
    if isinstance(column, np.ndarray) and column.dtype == object:
        column = column.tolist()
    if isinstance(spec, Group):
        parts = _split(spec, column, where)
        return spec.pack({key: to_dense(child, parts[key], where) for key, child in spec.children.items()})
    if isinstance(spec, Items):
        return _packed(spec, column, where)

    def convert(rows: Column) -> Tree:
        return dense.dense(spec, _shaped(spec, rows), 1)

    return np.ascontiguousarray(_by_row_on_failure(convert, column, where))


def to_mask(action: Spec, column: Column, where: Where) -> np.ndarray:
    """Action masks in their flat form, booleans `[N, M]`."""

    def convert(rows: Column) -> np.ndarray:
        rows = _numbers(rows)
        if isinstance(rows, Padded | Packed):
            row = int((rows.lengths != sum(masks.choices(action))).argmax())
            raise ValueError(
                f"`action_mask` has {rows.lengths[row]} entries at {where(row)}: "
                f"expected {sum(masks.choices(action))}, one for each choice."
            )
        return masks.dense_mask(action, rows, 1)

    column = _numbers(column)
    if isinstance(column, np.ndarray) and column.dtype.kind == "f" and np.isnan(column).any():
        row = int(np.argwhere(np.isnan(column))[0, 0])
        raise ValueError(
            f"`action_mask` holds nan at {where(row)}: expected 1 for allowed and 0 for forbidden."
        )
    return np.ascontiguousarray(_by_row_on_failure(convert, column, where))


def to_env_scale(action: Spec, actions: Tree, scale: str, notes: list[str]) -> Tree:
    """Continuous actions as the env executed them, from those logged on `scale`."""

    def rescale(leaf: Leaf, array: np.ndarray) -> np.ndarray:
        if leaf.discrete:
            return array
        if scale == "unit":
            if not np.isfinite([leaf.low, leaf.high]).all():
                raise ValueError(
                    f'`action_scale="unit"` needs finite bounds, and `{leaf.name}` is {leaf.space}.'
                )
            array = (leaf.high + leaf.low) / 2 + array * ((leaf.high - leaf.low) / 2)
            notes.append(f"Rescaled `{leaf.name}` from -1 to 1 onto the bounds of its space.")
        outside = ((array < leaf.low) | (array > leaf.high)) & np.isfinite(array)
        if not outside.any():
            return array
        clipped = np.clip(array, leaf.low, leaf.high)
        # An action on a bound can land just beyond it when it is rounded to float32 or to printed digits.
        rounding = np.isclose(array, clipped, rtol=1e-6, atol=0)
        if scale != "env" and (beyond := int((outside & ~rounding).sum())):
            notes.append(f"Clipped {counted(beyond, 'value')} of `{leaf.name}` to the bounds of its space.")
        return np.where(outside & (rounding | (scale != "env")), clipped, array)

    return dense.map_leaves(rescale, action, actions)


def item_places(lengths: np.ndarray, where: Where) -> Where:
    """Names an item of lists of these lengths by the step that its list belongs to."""
    return lambda item: where(int(np.cumsum(lengths).searchsorted(item, "right")))


def _packed(spec: Items, column: Column, where: Where) -> Packed:
    if isinstance(column, Padded):
        given = dense.dense(spec, column, 1)
        dense.check_lengths(spec, given, np.ones(len(given.lengths), bool), where)
        return lists.packed(given)
    if isinstance(column, np.ndarray) and column.ndim > 1:
        count, width, *shape = column.shape
        items, lengths = column.reshape(count * width, *shape), np.full(count, width)
    elif isinstance(column, Packed):
        items, lengths = column.real_items(), column.lengths
    elif isinstance(column, list):
        rows = _by_row_on_failure(lambda rows: [dense.items_of(spec, row) for row in rows], column, where)
        items, lengths = join_lists(rows), np.fromiter(map(len, rows), np.int32, len(rows))
    else:
        return lists.packed(dense.dense(spec, column, 1))
    dense.check_list_size(spec, int(lengths.max(initial=0)))
    if not lengths.any():
        return Packed(lists.packed(dense.from_samples(spec.element, [])), lengths)
    return Packed(to_dense(spec.element, items, item_places(lengths, where)), lengths)


def one_hot_to_choices(actions: Column, count: int | None, notes: list[str]) -> Column:
    """Actions `[N, count]` with a single 1 in each row as the place of that. Any others stay as they are."""
    if not (isinstance(actions, np.ndarray) and actions.ndim == 2 and actions.dtype.kind in "biuf"):
        return actions
    if actions.shape[1] < 2 or count not in (None, actions.shape[1]):
        return actions
    if not (np.isin(actions, (0, 1)).all() and (actions.sum(1) == 1).all()):
        return actions
    notes.append("Read the one-hot actions as choices.")
    return actions.argmax(1)


def _split(spec: Group, column: Column, where: Where) -> dict[Any, Column]:
    """A column for each part of a dict or tuple."""
    if isinstance(column, np.ndarray) and isinstance(spec, OneOf):
        column = column.tolist()  # pairs of single numbers have been stacked
    if isinstance(column, np.ndarray) and not spec.is_dict and column.ndim > 1:
        column = tuple(np.moveaxis(column, 1, 0))

    if not spec.is_dict and isinstance(column, Mapping) and list(column) == list(map(str, spec.children)):
        column = tuple(column.values())  # a table holds a tuple as a struct

    def split(rows: Column) -> dict[Any, Column]:
        if isinstance(rows, list):
            return {key: [dense.member(spec, row, key) for row in rows] for key in spec.children}
        return {key: dense.member(spec, rows, key) for key in spec.children}

    return _by_row_on_failure(split, column, where)


def _shaped(leaf: Leaf, column: Column) -> Column:
    """Restores the shape of values that were stored flat, or with more or fewer axes of size 1."""
    array = _numbers(column)
    if isinstance(array, Mapping | Padded | Packed):
        found = f"the keys {list(array)}" if isinstance(array, Mapping) else "lists of varying length"
        raise ValueError(f"`{leaf.name}` holds {found}: expected members of {leaf.space}. Correct the space.")
    if not isinstance(array, np.ndarray):
        return column
    axes = [size for size in array.shape[1:] if size != 1]
    if axes in ([size for size in leaf.shape if size != 1], [leaf.size]):
        return array.reshape(len(array), *leaf.shape)
    return array


def _numbers(column: Column) -> Column:
    """A column as one array if it is a regular block of numbers, and otherwise as it is."""
    if isinstance(column, Mapping | tuple | Packed):
        return column
    try:
        array = np.asarray(column)
    except ValueError:
        return column
    return array if array.dtype.kind in "biuf" else column


def _by_row_on_failure(convert: Callable[[Column], Any], column: Column, where: Where) -> Any:
    """Converts a whole column at once. Only if that fails does it go row by row, to find the one at fault."""
    try:
        return convert(column)
    except (ValueError, TypeError):
        for row, value in enumerate(column if isinstance(column, list) else ()):
            try:
                convert([value])
            except (ValueError, TypeError) as error:
                raise ValueError(f"At {where(row)}, which holds {value!r:.60}: {error}") from None
        raise
