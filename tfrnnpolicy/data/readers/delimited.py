"""CSV and TSV tables with a step in each row, as programs, people and spreadsheets save them."""

from __future__ import annotations

import contextlib
import csv
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from tfrnnpolicy.data.log import Column, Log, counted
from tfrnnpolicy.data.readers import cells
from tfrnnpolicy.data.readers.names import count_known
from tfrnnpolicy.data.readers.source import NotALogError, Request, open_text
from tfrnnpolicy.data.readers.table import Table, read_table

_SEPARATORS = ",;\t| "
_MAX_LINES_ABOVE_HEADER = 100
_BLOCK_ROWS = 1 << 14


def read(path: Path, request: Request) -> list[Log]:
    request.reserve(path.stat().st_size)
    with open_text(path) as text, _long_cells():
        table = _TextTable(text, request)
    log = read_table(table, request)
    log.notes[:0] = table.notes
    return [log]


class _TextTable(Table):
    def __init__(self, text: Iterator[str], request: Request) -> None:
        self._request = request
        head = list(itertools.islice(text, _MAX_LINES_ABOVE_HEADER))
        skipped, separator = _find_header(head, request)
        self.notes = [f"Skipped the text above the header in row {skipped + 1}."] if skipped else []
        rows = _rows(itertools.chain(head[skipped:], text), separator, skipped)
        self.names = [name.strip() for name in next(rows)[1]]
        while not self.names[-1]:
            self.names.pop()
        steps = self._steps(rows)
        numbers, blocks = [np.zeros(0, np.int64)], [np.zeros((0, len(self.names)), np.dtypes.StringDType())]
        # Python's strings are several times larger than NumPy's, so only one block of them exists at a time.
        while block := list(itertools.islice(steps, _BLOCK_ROWS)):
            numbers.append(np.array([number for number, _ in block]))
            blocks.append(np.strings.strip(np.array([row for _, row in block], np.dtypes.StringDType())))
        self._numbers, self._blocks = np.concatenate(numbers), blocks
        self._mark = cells.decimal_mark(cell for block in blocks[:2] for cell in block[:1000].flat)

    def _steps(self, rows: Iterable[tuple[int, list[str]]]) -> Iterator[tuple[int, list[str]]]:
        width = len(self.names)
        for number, row in rows:
            if len(row) != width or row[-1].strip() == self.names[-1]:
                if (
                    row[0].lstrip().startswith("#")
                    or [cell.strip("\ufeff ") for cell in row[:width]] == self.names
                ):
                    continue  # A comment, or the header again where files were joined.
                if len(row) < width or any(cell.strip() for cell in row[width:]):
                    cause = (
                        "The file may be cut off"
                        if len(row) < width
                        else "Quote cells that hold the separator"
                    )
                    raise ValueError(
                        f"Found {counted(len(row), 'cell')} in row {number}, which begins {row[0]!r:.40}: "
                        f"expected {width}, as in the header. {cause}."
                    )
            yield number, row[:width]

    def _text(self, name: str) -> np.ndarray:
        return np.concatenate([block[:, self.names.index(name)] for block in self._blocks])

    def count(self, name: str) -> int:
        return len(self._numbers)

    def column(self, name: str, rows: np.ndarray | None = None) -> Column:
        text = self._text(name) if rows is None else self._text(name)[rows]

        def where(row: int) -> str:
            return self.locate(row if rows is None else int(rows[row]))

        return cells.parse(name, text, self._mark, where, self._request)

    def labels(self, name: str) -> np.ndarray:
        text = self._text(name)
        if (text == "").any():
            raise ValueError(
                f"The column {name!r} is empty at {self.place(int((text == '').argmax()))}: "
                "expected an episode id in every row."
            )
        with contextlib.suppress(ValueError, OverflowError):
            return text.astype(np.int64)
        return text

    def blank(self, name: str, rows: np.ndarray) -> np.ndarray:
        return self._text(name)[rows] == ""

    def place(self, row: int) -> str:
        return f"row {self._numbers[row]}"


def _find_header(lines: list[str], request: Request) -> tuple[int, str]:
    """The line and separator that give the most known names. Titles and units above it are passed over."""
    best, found = 1, None
    for separator in _SEPARATORS:
        for index, line in enumerate(lines):
            names = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            known = count_known(names, request.columns)
            # A sentence about rewards and actions also splits at its spaces.
            if known > best and (separator != " " or (found is None and 2 * known > len(names))):
                best, found = known, (index, separator)
    if found is None:
        first = next((line.strip() for line in lines if line.strip()), "")
        raise NotALogError(
            f"Found no header in the first {_MAX_LINES_ABOVE_HEADER} rows, which begin {first!r:.200}: "
            "expected names such as episode, obs_0, action, reward and done. Map other names with `columns=`."
        )
    return found


def _rows(lines: Iterable[str], separator: str, skipped: int) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with the number that an editor shows for it."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    for row in reader:
        if "".join(row).strip("\x1a \t\u00a0"):
            yield skipped + reader.line_num, row


@contextlib.contextmanager
def _long_cells() -> Iterator[None]:
    """The csv module's limit on a cell is global, and too low for an image."""
    limit = csv.field_size_limit(2**31 - 1)
    try:
        yield
    finally:
        csv.field_size_limit(limit)
