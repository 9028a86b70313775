"""Arrow tables, in Parquet and IPC files or in memory."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tfrnnpolicy._internal import checks
from tfrnnpolicy._internal.lists import Packed
from tfrnnpolicy.logs.columns import Column, take_rows
from tfrnnpolicy.logs.formats import cells, layouts
from tfrnnpolicy.logs.formats.arrow_columns import library, to_column
from tfrnnpolicy.logs.formats.reading import decoding
from tfrnnpolicy.logs.load_options import LoadOptions
from tfrnnpolicy.logs.log import Log
from tfrnnpolicy.logs.roles import Selection, check_columns, is_usual, used
from tfrnnpolicy.logs.tables import ArrayTable, EpisodeTable, Table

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
_VALUES_AT_ONCE = 1 << 16


def read_parquet(path: Path, options: LoadOptions) -> list[Log | Table]:
    table = parquet_table(path, options)
    if table.names == ["item"]:
        raise ValueError(
            "The file holds RLlib's msgpack episodes: expected a step in each row. "
            "Have RLlib record with `output_write_episodes=False`."
        )
    return [layouts.with_next(table)]


def read_ipc(path: Path, options: LoadOptions) -> list[Log | Table]:
    return [of(open_ipc(path, options), options)]


def of(table: pa.Table, options: LoadOptions) -> Table:
    """A table in memory, with a step in each row; or as `imitation` has it, an episode."""
    names = table.column_names
    steps = ArrowTable(table.schema, table.num_rows, lambda name: table.column(name).chunks, options)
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


def parquet_table(path: Path, options: LoadOptions) -> ArrowTable:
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
    options.reserve(size)

    def load(name: str) -> Iterator[pa.Array]:
        # Decoding takes several times the values' size, so it is done a few rows at a time.
        values = sum(chunk.num_values for chunk in chunks if chunk.path_in_schema.startswith(name))
        rows = max(_VALUES_AT_ONCE * metadata.num_rows // max(values, 1), 1)
        with parquet.ParquetFile(
            path,
            read_dictionary=texts,
            page_checksum_verification=True,
            buffer_size=1 << 20,
            pre_buffer=False,
        ) as file:
            for group in range(len(groups)):
                for batch in file.iter_batches(rows, [group], [name], use_threads=False):
                    yield batch.column(name)

    return ArrowTable(schema, metadata.num_rows, load, options)


def open_ipc(path: Path, options: LoadOptions) -> pa.Table:
    """An IPC file or stream that fits the size limit."""
    arrow, size = library(), path.stat().st_size
    options.reserve(size)
    with decoding("the Arrow file"):
        words = np.memmap(path, "<i8", "r", shape=size // 8)
        stated = words[:-1][np.isin(words[1:].view("<u4")[::2], _FRAME_STARTS)]
    options.reserve(int(stated[(stated > 0) & (stated < _MOST_COMPRESSION * size)].sum()))
    with decoding("the Arrow file"), arrow.OSFile(str(path)) as stream:
        is_file = words[:1].tobytes().startswith(b"ARROW1")
        table = (arrow.ipc.open_file if is_file else arrow.ipc.open_stream)(stream).read_all()
        table.validate(full=True)
    return table


def _stated_layout(schema: pa.Schema) -> dict[str, Selection]:
    """The roles that a schema gives to columns which it still has."""
    with decoding("the table's metadata"):
        stated = check_columns(json.loads((schema.metadata or {}).get(LAYOUT, "{}")))
    layout = {role: selection for role, selection in stated.items() if {*used(selection)} <= {*schema.names}}
    has_times = any(is_usual(name, "time") for name in schema.names)
    if _INDEX in schema.names and not has_times and library().types.is_timestamp(schema.field(_INDEX).type):
        layout["time"] = _INDEX
    return layout


class ArrowTable(Table):
    """`load` gives a column in chunks, one after another."""

    def __init__(
        self, schema: pa.Schema, count: int, load: Callable[[str], Iterable[pa.Array]], options: LoadOptions
    ) -> None:
        self.names, self._schema = schema.names, schema
        self._count, self._load, self._options = count, load, options
        self.layout = _stated_layout(schema)

    def count(self, name: str) -> int:
        return self._count

    def column(self, name: str, rows: np.ndarray | None = None) -> Column:
        if rows is None:
            column = to_column(name, self.chunks(name), self.locate, self._options)
        else:
            distinct, places = np.unique(rows, return_inverse=True)
            column = to_column(name, self._taken(name, distinct), self.locator(distinct), self._options)
            column = column if np.array_equal(distinct, rows) else take_rows(column, places)
        if isinstance(column, np.ndarray) and column.ndim == 1 and isinstance(column[0], str | bytes):
            with decoding(f"the column {name!r}"):
                text = np.array([cell if isinstance(cell, str) else cell.decode() for cell in column], "T")
            return cells.parse(self, name, np.strings.strip(text), rows, None, self._options)
        return column

    def rank(self, name: str) -> int:
        kind, rank = self._schema.field(name).type, 0
        while hasattr(kind, "value_field"):
            kind, rank = kind.value_type, rank + 1
        return rank + len(getattr(kind, "shape", ()))

    def labels(self, name: str) -> np.ndarray:
        return np.asarray(to_column(name, self.chunks(name), self.place, self._options))

    def blank(self, name: str) -> np.ndarray:
        types, nulls, texts = library().types, [], []
        for chunk in self.chunks(name):
            nulls.append(chunk.is_null(nan_is_null=True).to_numpy(zero_copy_only=False))
            kind = getattr(chunk, "dictionary", chunk).type
            if self._options.missing != "error" and (types.is_string(kind) or types.is_large_string(kind)):
                texts.append(chunk.drop_null())
        blank = np.concatenate(nulls)
        if texts:
            text = to_column(name, texts, self.place, self._options)
            blank[~blank] = cells.is_missing(np.strings.strip(text.astype("T")), self._options)
        return blank

    def chunks(self, name: str) -> Iterator[pa.Array]:
        arrow, count = library(), 0
        with decoding(f"the column {name!r}"):
            for chunk in self._load(name):
                count += len(chunk)
                yield chunk.cast(arrow.large_string()) if arrow.types.is_string_view(chunk.type) else chunk
            if count != self._count:
                raise EOFError(f"it has {count} of {self._count} rows")

    def _taken(self, name: str, rows: np.ndarray) -> Iterator[pa.Array]:
        """The chunks with only these rows, which rise."""
        start = 0
        for chunk in self.chunks(name):
            first, end = rows.searchsorted([start, start + len(chunk)])
            yield chunk.take(rows[first:end] - start)
            start += len(chunk)
