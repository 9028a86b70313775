"""From Arrow's arrays to columns. Lists and structs become the arrays and dicts of a space."""

from __future__ import annotations

from collections.abc import Iterable
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from tfrnnpolicy._internal import checks, trees
from tfrnnpolicy._internal.lists import Packed
from tfrnnpolicy._internal.trees import Padded
from tfrnnpolicy.logs.columns import Column, Where, shifted
from tfrnnpolicy.logs.convert import item_places
from tfrnnpolicy.logs.load_options import LoadOptions
from tfrnnpolicy.logs.validation import MISSING_ADVICE

if TYPE_CHECKING:
    import pyarrow as pa


def library(purpose: str = "Reading Arrow and Parquet") -> ModuleType:
    return checks.require("pyarrow", "logs", purpose)


def to_column(name: str, chunks: Iterable[pa.Array], where: Where, options: LoadOptions) -> Column:
    """One or more chunks as NumPy arrays and `Packed` lists, without a Python object for each number."""
    column, count = None, 0
    for chunk in chunks:
        part = _converted(name, chunk, shifted(where, count), options)
        column = part if column is None else trees.map_tree(_extended, column, part)
        count += len(chunk)
    return _with_even_lists_as_axes(column)


def _extended(array: np.ndarray, more: np.ndarray) -> np.ndarray:
    """Grows in place where it can, so that a column is not held twice while its chunks are joined."""
    if not array.flags.owndata or array.dtype != more.dtype:
        return np.concatenate([array, more])
    count = len(array)
    array.resize((count + len(more), *more.shape[1:]), refcheck=False)
    array[count:] = more
    return array


def _with_even_lists_as_axes(column: Column) -> Column:
    if isinstance(column, dict):
        return {key: _with_even_lists_as_axes(part) for key, part in column.items()}
    if not isinstance(column, Padded):
        return column
    items, lengths = _with_even_lists_as_axes(column.values), column.lengths
    if isinstance(items, np.ndarray) and len(lengths) and (lengths == lengths[0]).all():
        return items.reshape(len(lengths), lengths[0], *items.shape[1:])
    return Packed(items, lengths)


def _converted(name: str, array: pa.Array, where: Where, options: LoadOptions) -> Column:
    """With each list of no fixed size as `Padded(items, lengths)`, where the items lie end to end."""
    types = library().types
    array = getattr(array, "storage", array)  # An extension type, such as a tensor, wraps a plain one.
    # A missing number becomes NaN, for `missing` to deal with.
    is_number = types.is_floating(array.type) or types.is_integer(array.type)
    if array.null_count and not (is_number and options.missing != "error"):
        row = int(array.is_null().to_numpy(zero_copy_only=False).argmax())
        raise ValueError(f"The column {name!r} is empty at {where(row)}: expected a value. {MISSING_ADVICE}")
    if types.is_dictionary(array.type):
        values, indices = _converted(name, array.dictionary, where, options), array.indices.to_numpy()
        if values.dtype == object:
            options.reserve(int(np.fromiter(map(len, values), np.int64)[indices].sum()))
        return values[indices]
    if types.is_struct(array.type):
        fields = zip(array.type, array.flatten())
        return {
            field.name: _converted(f"{name}/{field.name}", part, where, options) for field, part in fields
        }
    if not (
        types.is_list(array.type) or types.is_large_list(array.type) or types.is_fixed_size_list(array.type)
    ):
        if types.is_string_view(array.type):
            array = array.cast(library().large_string())
        values = array.to_numpy(zero_copy_only=False)
        return values.astype(np.float64) if types.is_decimal(array.type) else values

    lengths = array.value_lengths().to_numpy().astype(np.int32)
    items = _converted(name, array.flatten(), item_places(lengths, where), options)
    if types.is_fixed_size_list(array.type) and isinstance(items, np.ndarray):
        return items.reshape(len(array), array.type.list_size, *items.shape[1:])
    return Padded(items, lengths)
