"""Named columns with a step in each row, which is what every reader makes of its format."""

from __future__ import annotations

import abc
import contextlib
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from tfrnnpolicy._internal.wording import errors_in
from tfrnnpolicy.data.store import offsets_of
from tfrnnpolicy.logs.columns import Column, count_rows, join_columns, marked, sizes, take_rows
from tfrnnpolicy.logs.log import Declared
from tfrnnpolicy.logs.roles import Selection, is_usual
from tfrnnpolicy.spaces.names import PartNames

Shapes = Mapping[str, tuple[int, ...]]


class Table(abc.ABC):
    """Columns that are decoded only when asked for, so that a fault in an unused one does no harm.

    Attributes:
        layout: The roles that the format gives to columns, where `columns=` gives none.
        ends: `[N]`, true on each episode's last row, if the format keeps episodes apart by itself.
        has_one_hot_actions: Whether the format's writer stores choices so.
        entry_names: Those that the format gives to the entries of columns, by the part's path.
        declared: What the format says of the spaces, if it does.
        spare_columns: Those that the format adds for convenience, which need no note if they go unused.
        text_columns: Those whose cells stay text, even if they look like numbers or booleans.
        episode_of: Names the episode of a row, once the columns that show it have been read.
    """

    names: Sequence[str]
    layout: Mapping[str, Selection] = {}
    notes: Sequence[str] = ()
    ends: np.ndarray | None = None
    has_one_hot_actions = False
    entry_names: Mapping[str, PartNames] = {}
    declared: Declared | None = None
    spare_columns: Collection[str] = ()
    text_columns: Collection[str] = ()
    episode_of: Callable[[int], Any] | None = None

    @abc.abstractmethod
    def count(self, name: str) -> int:
        """The number of rows, going by this column. Any column of another length is an error from now on."""

    @abc.abstractmethod
    def column(self, name: str, rows: np.ndarray | None = None) -> Column:
        """A column's values, in all rows or the given ones."""

    def keep_as_text(self, names: Collection[str]) -> None:
        """Sets `text_columns`."""
        self.text_columns = names

    def rank(self, name: str) -> int:
        """The axes of one row's value in a column, or 0 if the format does not say."""
        return 0

    def labels(self, name: str) -> np.ndarray:
        """A column of episode ids or times, which may be text."""
        return np.asarray(self.column(name))

    def blank(self, name: str) -> np.ndarray:
        """`[N]`, the rows that have no value in a column, or only NaN."""
        return blank_rows(self.column(name))

    def has_final(self, name: str, rows: np.ndarray) -> np.ndarray:
        """Which of these rows end an episode, after which the format has one more value in a column."""
        return np.zeros(len(rows), bool)

    def finals(self, name: str, rows: np.ndarray) -> Column:
        """Those values, after rows that have one."""
        raise NotImplementedError

    def place(self, row: int) -> str:
        """How a user finds a row in the file."""
        return f"row {row}"

    def locate(self, row: int) -> str:
        """A row's episode, if that is known by now, and its place."""
        return f"episode {self.episode_of(row)}, {self.place(row)}" if self.episode_of else self.place(row)

    def locator(self, rows: np.ndarray | None) -> Callable[[int], str]:
        """`locate` for a selection of the rows."""
        return self.locate if rows is None else lambda row: self.locate(int(rows[row]))


class ArrayTable(Table):
    """Named arrays whose shapes are known before they are loaded."""

    def __init__(self, shapes: Shapes, load: Callable[[str], Column]) -> None:
        self.names = list(shapes)
        self.shapes = shapes
        self.load = load
        self._counted: dict[str, range] = {}

    @classmethod
    def of(cls, columns: Mapping[str, Column]) -> ArrayTable:
        """Of columns in memory."""
        return cls({name: shape_of(column) for name, column in columns.items()}, columns.__getitem__)

    def count(self, name: str) -> int:
        self._counted = {name: self._rows(name)}
        return len(self._rows(name))

    def column(self, name: str, rows: np.ndarray | None = None) -> Column:
        count_rows({**self._counted, name: self._rows(name)})
        column = self.load(name) if rows is None else take_rows(self.load(name), rows)
        return block(column) if isinstance(column, list) else column

    def rank(self, name: str) -> int:
        return max(len(self.shapes[name]) - 1, 0)

    def _rows(self, name: str) -> range:
        return range(self.shapes[name][0] if self.shapes[name] else 0)


class EpisodeTable(Table):
    """An `ArrayTable` for each episode. A single flag counts for its last step, and an extra row is final."""

    def __init__(self, episodes: Mapping[Any, ArrayTable]) -> None:
        self._episodes = list(episodes.values())
        self._labels = list(episodes)
        self.names = list(dict.fromkeys(name for episode in self._episodes for name in episode.names))

    def count(self, name: str) -> int:
        shapes = [self._shape(number, name) for number in range(len(self._episodes))]
        if () in shapes:
            raise self._single_value(name, shapes.index(()))
        self._lengths = [shape[0] for shape in shapes]
        if 0 in self._lengths:
            raise ValueError(
                f"Episode {self._labels[self._lengths.index(0)]} has no steps: expected at least one."
            )
        self._offsets = offsets_of(self._lengths)
        self.ends = marked(self._offsets[-1], self._offsets[1:] - 1)
        return int(self._offsets[-1])

    def column(self, name: str, rows: np.ndarray | None = None) -> Column:
        parts = map(functools.partial(self._steps, name), range(len(self._episodes)))
        first = next(parts)
        if isinstance(first, np.ndarray) and first.ndim > 2:
            column = self._filled(name, first, parts)
        else:
            column = join_columns(name, [first, *parts])
        return column if rows is None else take_rows(column, rows)

    def rank(self, name: str) -> int:
        return max(len(self._shape(0, name)) - 1, 0)

    def has_final(self, name: str, rows: np.ndarray) -> np.ndarray:
        is_longer = [self._shape(i, name)[:1] == (length + 1,) for i, length in enumerate(self._lengths)]
        return np.isin(rows, self._offsets[1:][is_longer] - 1)

    def finals(self, name: str, rows: np.ndarray) -> Column:
        episodes = [self._episodes[number] for number in self._offsets.searchsorted(rows, "right") - 1]
        return join_columns(name, [take_rows(_loaded(episode, name), np.array([-1])) for episode in episodes])

    def locate(self, row: int) -> str:
        number = int(self._offsets.searchsorted(row, "right")) - 1
        return f"episode {self._labels[number]}, row {row - self._offsets[number]}"

    def _shape(self, number: int, name: str) -> tuple[int, ...]:
        if name not in self._episodes[number].shapes:
            raise ValueError(f"Episode {self._labels[number]} has no {name!r}, which other episodes have.")
        return self._episodes[number].shapes[name]

    def _steps(self, name: str, number: int) -> Column:
        length, shape = self._lengths[number], self._shape(number, name)
        values = _loaded(self._episodes[number], name)
        if not shape:
            if length > 1 and is_usual(name, "reward"):
                raise self._single_value(name, number)
            is_flag = np.asarray(values).dtype == bool or name.startswith(
                ("term", "trunc", "done", "timeout")
            )
            return marked(length, -1) * np.asarray(values) if is_flag else np.full(length, values)
        if shape[0] not in (length, length + 1):
            raise ValueError(
                f"`{name}` has {shape[0]} rows in episode {self._labels[number]}: expected one for each of "
                f"its {length} steps, and for observations perhaps one more."
            )
        return values if shape[0] == length else take_rows(values, np.arange(length))

    def _single_value(self, name: str, number: int) -> ValueError:
        return ValueError(
            f"Episode {self._labels[number]} has a single value for {name!r}: expected one for each step. If "
            "each dict is one step, load them as a table, such as `pandas.DataFrame(steps)`."
        )

    def _filled(self, name: str, first: np.ndarray, others: Any) -> Column:
        """Joins frames one episode at a time, so that they are not held twice."""
        column = np.empty((self._offsets[-1], *first.shape[1:]), first.dtype)
        column[: len(first)] = first
        for start, part in zip(self._offsets[1:], others):
            if np.shape(part)[1:] != first.shape[1:] or not np.can_cast(part.dtype, first.dtype):
                return join_columns(name, [column[:start], part, *others])
            column[start : start + len(part)] = part
        return column


class JoinedTable(Table):
    """Tables end to end, by the names of their files."""

    def __init__(self, tables: Mapping[str, Table]) -> None:
        self._tables = tables
        self.names = list(dict.fromkeys(name for table in tables.values() for name in table.names))
        first = next(iter(tables.values()))
        self.layout, self.notes = first.layout, first.notes

    def keep_as_text(self, names: Collection[str]) -> None:
        for table in self._tables.values():
            table.keep_as_text(names)

    def count(self, name: str) -> int:
        self._offsets = offsets_of(self._each(name, lambda table, _: table.count(name)))
        return int(self._offsets[-1])

    def column(self, name: str, rows: np.ndarray | None = None) -> Column:
        if rows is None:
            return join_columns(name, self._each(name, lambda table, _: table.column(name)))
        distinct, places = np.unique(rows, return_inverse=True)
        shares = np.split(distinct, distinct.searchsorted(self._offsets[1:-1]))

        def part(table: Table, number: int) -> Column:
            return table.column(name, shares[number] - self._offsets[number]) if len(shares[number]) else None

        return take_rows(
            join_columns(name, [one for one in self._each(name, part) if one is not None]), places
        )

    def labels(self, name: str) -> np.ndarray:
        return np.concatenate(self._each(name, lambda table, _: table.labels(name)))

    def blank(self, name: str) -> np.ndarray:
        return np.concatenate(self._each(name, lambda table, _: table.blank(name)))

    def place(self, row: int) -> str:
        number = int(self._offsets.searchsorted(row, "right")) - 1
        file, table = list(self._tables.items())[number]
        return f"{table.place(int(row - self._offsets[number]))} of {file}"

    def _each(self, name: str, read: Callable[[Table, int], Any]) -> list[Any]:
        found = []
        for number, (file, table) in enumerate(self._tables.items()):
            with errors_in(file):
                if name not in table.names:
                    raise ValueError(f"It has no column {name!r}, which other files have.")
                found.append(read(table, number))
        return found


def block(values: list[Any]) -> Column:
    """Rows of numbers as one array if they have the same shape, and otherwise as they are. None is NaN."""
    try:
        array = np.asarray(values)
    except ValueError:
        return values
    if array.dtype == object and all(isinstance(x, int | float | np.number | None) for x in array.flat):
        with contextlib.suppress(OverflowError):
            return array.astype(np.float64)
    return array if array.dtype.kind in "biuf" else values


def by_key(column: Column) -> Column:
    """A list of dicts that have the same keys as a dict of columns. Any other column stays as it is."""
    first = column[0] if isinstance(column, list) and column else None
    if not (isinstance(first, Mapping) and first):
        return column
    if not all(isinstance(row, Mapping) and row.keys() == first.keys() for row in column):
        return column
    return {key: by_key(block([row[key] for row in column])) for key in first}


def blank_rows(column: Column) -> np.ndarray:
    """`[N]`, the rows that are None or hold nothing but NaN."""
    if isinstance(column, np.ndarray) and column.dtype.kind == "f" and column.size:
        # `fmin` passes over NaN, and takes no array of the column's size.
        return np.isnan(np.fmin.reduce(column, tuple(range(1, column.ndim))))
    if isinstance(column, list):
        return np.array([row is None or (isinstance(row, float) and row != row) for row in column], bool)
    return np.zeros(count_rows({"column": column}), bool)


def shape_of(column: Column) -> tuple[int, ...]:
    """The shape of an array, the rows of any other column, or nothing for a single value."""
    if isinstance(column, np.ndarray):
        return column.shape
    if isinstance(column, str) or not isinstance(column, Collection):
        return ()
    try:
        return (next(sizes("column", column))[1],)
    except (ValueError, StopIteration):
        return ()


def _loaded(table: ArrayTable, name: str) -> Column:
    values = table.load(name)
    return block(values) if isinstance(values, list) else values
