"""Parquet tables with a step in each row. Lists and structs become the arrays and dicts of a space."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from tfrnnpolicy._internal import checks, trees
from tfrnnpolicy._internal.trees import Padded
from tfrnnpolicy.data.log import Column, Log, Where
from tfrnnpolicy.data.readers import cells
from tfrnnpolicy.data.readers.source import Request, decoding
from tfrnnpolicy.data.readers.table import Table, read_table
from tfrnnpolicy.data.store import offsets_of

_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4}


def read(path: Path, request: Request) -> list[Log]:
    with open_file(path, request) as file:
        table = _ArrowTable(file, request)
        if table.names == ["item"]:
            raise ValueError(
                "The file holds RLlib's msgpack episodes: expected a step in each row. "
                "Have RLlib record with `output_write_episodes=False`."
            )
        # RLlib draws its ids at random, so their order means nothing.
        return [read_table(table, request, sort_ids="eps_id" not in table.names)]


def open_file(path: Path, request: Request) -> Any:
    """A `ParquetFile` that fits the size limit."""
    library = checks.require("pyarrow.parquet", "logs", "Reading Parquet")
    with decoding("the Parquet file"):
        metadata = library.read_metadata(path)
        groups = [metadata.row_group(i) for i in range(metadata.num_row_groups)]
        chunks = [group.column(i) for group in groups for i in range(group.num_columns)]
        # The stated size is still run-length encoded, so a constant column can be tiny.
        size = sum(
            max(chunk.total_uncompressed_size, _WIDTHS.get(chunk.physical_type, 8) * chunk.num_values)
            for chunk in chunks
        )
    request.reserve(size)
    with decoding("the Parquet file"):
        return library.ParquetFile(path, page_checksum_verification=True)


def to_column(name: str, array: Any, where: Where, request: Request) -> Column:
    """An Arrow array as NumPy arrays, without a Python object for each number."""
    types = checks.require("pyarrow", "logs", "Reading Parquet").types
    if types.is_dictionary(array.type):
        array = array.dictionary_decode()
    array = getattr(array, "storage", array)  # An extension type, such as a tensor, wraps a plain one.
    if array.null_count:
        row = int(array.is_null().to_numpy(zero_copy_only=False).argmax())
        raise ValueError(f"The column {name!r} is empty at {where(row)}: expected a value.")
    if types.is_struct(array.type):
        fields = zip(array.type, array.flatten())
        return {field.name: to_column(f"{name}/{field.name}", part, where, request) for field, part in fields}
    if not (
        types.is_list(array.type) or types.is_large_list(array.type) or types.is_fixed_size_list(array.type)
    ):
        values = array.to_numpy(zero_copy_only=False)
        return values.astype(np.float64) if types.is_decimal(array.type) else values

    lengths = array.value_lengths().to_numpy().astype(np.int32)
    offsets, width = offsets_of(lengths), int(lengths.max(initial=0))
    items = to_column(
        name, array.flatten(), lambda item: where(int(offsets.searchsorted(item, "right")) - 1), request
    )
    if isinstance(items, np.ndarray) and (lengths == width).all():
        return items.reshape(len(lengths), width, *items.shape[1:])
    if offsets[-1]:
        request.reserve(
            sum(part[:1].nbytes for part in trees.flatten(items)) * (len(lengths) * width - int(offsets[-1]))
        )
    slots = np.minimum(offsets[:-1, None] + np.arange(width), offsets[-1] - 1)
    return Padded(trees.take(items, slots), lengths)


class _ArrowTable(Table):
    def __init__(self, file: Any, request: Request) -> None:
        self._file, self._request = file, request
        with decoding("the Parquet file"):
            self.names = file.schema_arrow.names

    def count(self, name: str) -> int:
        return int(self._file.metadata.num_rows)

    def column(self, name: str, rows: np.ndarray | None = None) -> Column:
        def where(row: int) -> str:
            return self.locate(row if rows is None else int(rows[row]))

        column = to_column(name, self._array(name, rows), where, self._request)
        if isinstance(column, np.ndarray) and column.shape[1:] == () and isinstance(column[0], str | bytes):
            with decoding(f"the column {name!r}"):
                text = np.strings.strip(
                    np.array([c if isinstance(c, str) else c.decode() for c in column], "T")
                )
            return cells.parse(name, text, None, where, self._request)
        return column

    def labels(self, name: str) -> np.ndarray:
        return np.asarray(to_column(name, self._array(name, None), self.place, self._request))

    def blank(self, name: str, rows: np.ndarray) -> np.ndarray:
        return self._array(name, rows).is_null().to_numpy(zero_copy_only=False)

    def _array(self, name: str, rows: np.ndarray | None) -> Any:
        with decoding(f"the column {name!r}"):
            array = self._file.read([name], use_threads=False).column(name).combine_chunks()
            if len(array) != self.count(name):
                raise EOFError(f"it has {len(array)} of {self.count(name)} rows")
            return array if rows is None else array.take(rows)
