"""Arrow tables, in Parquet and IPC files or in memory.

Lists and structs become the arrays and dicts of a space.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from tfrnnpolicy._internal import checks
from tfrnnpolicy._internal.lists import Packed
from tfrnnpolicy.data.convert import item_places
from tfrnnpolicy.data.log import Column, Log, Where
from tfrnnpolicy.data.readers import cells, layouts
from tfrnnpolicy.data.readers.roles import Selection, check_columns, used
from tfrnnpolicy.data.readers.source import Request, decoding
from tfrnnpolicy.data.readers.tables import ArrayTable, EpisodeTable, Table
from tfrnnpolicy.data.validation import MISSING_ADVICE

if TYPE_CHECKING:
    import pyarrow as pa

# The key of a schema's metadata under which `to_table` says which columns make up each role.
LAYOUT = b"tfrnnpolicy.columns"
# pandas' name for an index that has none.
_INDEX = "__index_level_0__"
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4}
# The first bytes of an LZ4 and of a Zstandard frame, which an IPC file puts after a buffer's unpacked size.
_FRAME_STARTS = (0x184D2204, 0xFD2FB528)
_MOST_COMPRESSION = 50_000


def library(purpose: str = "Reading Arrow and Parquet") -> ModuleType:
    return checks.require("pyarrow", "logs", purpose)


def read_parquet(path: Path, request: Request) -> list[Log | Table]:
    table = parquet_table(path, request)
    if table.names == ["item"]:
        raise ValueError(
            "The file holds RLlib's msgpack episodes: expected a step in each row. "
            "Have RLlib record with `output_write_episodes=False`."
        )
    return [layouts.with_next(table)]


def read_ipc(path: Path, request: Request) -> list[Log | Table]:
    return [of(open_ipc(path, request), request)]


def of(table: pa.Table, request: Request) -> Table:
    """A table in memory, with a step in each row; or as `imitation` has it, an episode."""
    names = table.column_names
    steps = ArrowTable(table.schema, table.num_rows, table.column, request)
    if not {"obs", "acts", "terminal"} <= {*names} or "indices" in names:
        return layouts.with_next(steps)
    columns = {name: steps.column(name) for name in ("obs", "acts", "rews", "terminal") if name in names}
    episodes = {
        row: ArrayTable.of(
            {
                name: x[row : row + 1].real_items() if isinstance(x, Packed) else x[row, ...]
                for name, x in columns.items()
            }
        )
        for row in range(table.num_rows)
    }
    return layouts.without_rewards_if_absent(EpisodeTable(episodes), "rews")


def parquet_table(path: Path, request: Request) -> ArrowTable:
    """Of a file that fits the size limit. It is opened for each column, so a folder holds none open."""
    parquet = checks.require("pyarrow.parquet", "logs", "Reading Parquet")
    with decoding("the Parquet file"):
        metadata = parquet.read_metadata(path)
        groups = [metadata.row_group(i) for i in range(metadata.num_row_groups)]
        chunks = [group.column(i) for group in groups for i in range(group.num_columns)]
        # The stated size is still run-length encoded, so a constant column can be tiny.
        size = sum(
            max(chunk.total_uncompressed_size, _WIDTHS.get(chunk.physical_type, 8) * chunk.num_values)
            for chunk in chunks
        )
        # Text stays a dictionary until `to_column` has counted what it unpacks to.
        texts = list({chunk.path_in_schema for chunk in chunks if chunk.physical_type == "BYTE_ARRAY"})
        schema = parquet.read_schema(path)
    request.reserve(size)

    def load(name: str) -> pa.ChunkedArray:
        with parquet.ParquetFile(path, read_dictionary=texts, page_checksum_verification=True) as file:
            return file.read([name], use_threads=False).column(name)

    return ArrowTable(schema, metadata.num_rows, load, request)


def open_ipc(path: Path, request: Request) -> pa.Table:
    """An IPC file or stream that fits the size limit."""
    arrow, size = library(), path.stat().st_size
    request.reserve(size)
    with decoding("the Arrow file"):
        words = np.memmap(path, "<i8", "r", shape=size // 8)
        stated = words[:-1][np.isin(words[1:].view("<u4")[::2], _FRAME_STARTS)]
    request.reserve(int(stated[(stated > 0) & (stated < _MOST_COMPRESSION * size)].sum()))
    with decoding("the Arrow file"), arrow.OSFile(str(path)) as stream:
        is_file = words[:1].tobytes().startswith(b"ARROW1")
        table = (arrow.ipc.open_file if is_file else arrow.ipc.open_stream)(stream).read_all()
        table.validate(full=True)
    return table


def to_column(name: str, array: pa.Array, where: Where, request: Request) -> Column:
    """An Arrow array as NumPy arrays and `Packed` lists, without a Python object for each number."""
    types = library().types
    array = getattr(array, "storage", array)  # An extension type, such as a tensor, wraps a plain one.
    # A missing number becomes NaN, for `missing` to deal with.
    is_number = types.is_floating(array.type) or types.is_integer(array.type)
    if array.null_count and not (is_number and request.missing != "error"):
        row = int(array.is_null().to_numpy(zero_copy_only=False).argmax())
        raise ValueError(f"The column {name!r} is empty at {where(row)}: expected a value. {MISSING_ADVICE}")
    if types.is_dictionary(array.type):
        values, indices = to_column(name, array.dictionary, where, request), array.indices.to_numpy()
        if values.dtype == object:
            request.reserve(int(np.fromiter(map(len, values), np.int64)[indices].sum()))
        return values[indices]
    if types.is_struct(array.type):
        fields = zip(array.type, array.flatten())
        return {field.name: to_column(f"{name}/{field.name}", part, where, request) for field, part in fields}
    if not (
        types.is_list(array.type) or types.is_large_list(array.type) or types.is_fixed_size_list(array.type)
    ):
        if types.is_string_view(array.type):
            array = array.cast(library().large_string())
        values = array.to_numpy(zero_copy_only=False)
        return values.astype(np.float64) if types.is_decimal(array.type) else values

    lengths = array.value_lengths().to_numpy().astype(np.int32)
    items = to_column(name, array.flatten(), item_places(lengths, where), request)
    if isinstance(items, np.ndarray) and len(lengths) and (lengths == lengths[0]).all():
        return items.reshape(len(lengths), lengths[0], *items.shape[1:])
    return Packed(items, lengths)


def _stated_layout(schema: pa.Schema) -> dict[str, Selection]:
    """The roles that a schema gives to columns which it still has."""
    with decoding("the table's metadata"):
        stated = check_columns(json.loads((schema.metadata or {}).get(LAYOUT, "{}")))
    layout = {role: selection for role, selection in stated.items() if {*used(selection)} <= {*schema.names}}
    if _INDEX in schema.names and library().types.is_timestamp(schema.field(_INDEX).type):
        layout["time"] = _INDEX
    return layout


class ArrowTable(Table):
    def __init__(
        self, schema: pa.Schema, count: int, load: Callable[[str], pa.ChunkedArray], request: Request
    ) -> None:
        self.names = schema.names
        self._count, self._load, self._request = count, load, request
        self.layout = _stated_layout(schema)

    def count(self, name: str) -> int:
        return self._count

    def column(self, name: str, rows: np.ndarray | None = None) -> Column:
        array, where = self.array(name), self.locator(rows)
        column = to_column(name, array if rows is None else array.take(rows), where, self._request)
        if isinstance(column, np.ndarray) and column.shape[1:] == () and isinstance(column[0], str | bytes):
            with decoding(f"the column {name!r}"):
                text = np.strings.strip(
                    np.array([c if isinstance(c, str) else c.decode() for c in column], "T")
                )
            return cells.parse(name, text, None, where, self._request)
        return column

    def labels(self, name: str) -> np.ndarray:
        return np.asarray(to_column(name, self.array(name), self.place, self._request))

    def blank(self, name: str) -> np.ndarray:
        array = self.array(name)
        blank = array.is_null(nan_is_null=True).to_numpy(zero_copy_only=False).copy()
        types, values = library().types, getattr(array, "dictionary", array)
        is_text = types.is_string(values.type) or types.is_large_string(values.type)
        if is_text and self._request.missing != "error" and not blank.all():
            text = to_column(name, array.drop_null(), self.place, self._request)
            blank[~blank] = cells.is_missing(np.strings.strip(text.astype("T")))
        return blank

    def array(self, name: str) -> pa.Array:
        with decoding(f"the column {name!r}"):
            chunks = self._load(name)
            if len(chunks) != self._count:
                raise EOFError(f"it has {len(chunks)} of {self._count} rows")
            if library().types.is_string_view(chunks.type):
                chunks = chunks.cast(library().large_string())
            return chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
