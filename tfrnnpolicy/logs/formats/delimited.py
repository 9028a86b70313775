"""CSV and TSV tables with a step in each row, as programs, people and spreadsheets save them."""

from __future__ import annotations

import contextlib
import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from tfrnnpolicy._internal.wording import counted
from tfrnnpolicy.logs.columns import Column
from tfrnnpolicy.logs.formats import cells, layouts
from tfrnnpolicy.logs.formats.reading import NotALogError, open_text
from tfrnnpolicy.logs.load_options import LoadOptions
from tfrnnpolicy.logs.log import Log
from tfrnnpolicy.logs.roles import count_known, pivot_advice
from tfrnnpolicy.logs.tables import Table

_SEPARATORS = ",;\t| "
_MAX_LINES_ABOVE_HEADER = 100
_BLOCK_CELLS = 1 << 17
_BYTES_PER_CELL = 16
_TOTAL = re.compile(r"(grand )?(totals?|sum|summe|gesamt|mean|average|min|max|count):?", re.IGNORECASE)


def read(path: Path, options: LoadOptions) -> list[Log | Table]:
    options.reserve(path.stat().st_size)
    with open_text(path) as text, _long_cells():
        return [layouts.with_next(_TextTable(text, options))]


class _TextTable(Table):
    def __init__(self, text: Iterator[str], options: LoadOptions) -> None:
        self._options = options
        head = list(itertools.islice(text, _MAX_LINES_ABOVE_HEADER))
        skipped, separator = (
            _find_header(head, options) if options.header is None else (0, _separator(head, options.header))
        )
        self.notes: list[str] = (
            [f"Skipped the text above the header in row {skipped + 1}."] if skipped else []
        )
        rows = _rows(itertools.chain(head[skipped:], text), separator, skipped)
        self.names = [name.strip() for name in options.header or next(rows)[1]]
        while not self.names[-1]:
            self.names.pop()

        steps = self._steps(rows)
        numbers, blocks = [np.zeros(0, np.int64)], [np.zeros((0, len(self.names)), np.dtypes.StringDType())]
        # Python's strings are several times larger than NumPy's, so only one block of them exists at a time.
        while block := list(itertools.islice(steps, max(_BLOCK_CELLS // len(self.names), 1))):
            options.reserve(_BYTES_PER_CELL * len(block) * len(self.names))
            numbers.append(np.array([number for number, _ in block]))
            blocks.append(np.strings.strip(np.array([row for _, row in block], np.dtypes.StringDType())))
        self._blocks, self._numbers = blocks, np.concatenate(numbers)
        self._kept = self._step_rows()
        self._numbers = self._numbers[self._kept]
        self._mark = cells.decimal_mark(
            cell for index in range(len(self.names)) for cell in self._text(index)[:1000].tolist()
        )

    def _steps(self, rows: Iterable[tuple[int, list[str]]]) -> Iterator[tuple[int, list[str]]]:
        width = len(self.names)
        for number, row in rows:
            if len(row) != width or row[-1].strip() == self.names[-1]:
                if (
                    row[0].lstrip().startswith("#")
                    or [cell.strip("\ufeff ") for cell in row[:width]] == self.names
                ):
                    continue  # A comment, or the header again where files were joined.
                if len(row) < width and _TOTAL.fullmatch(row[0].strip()):
                    row = [*row, *[""] * width][:width]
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

    def _step_rows(self) -> np.ndarray:
        """False for comments with as many cells as a step, units under the header, and totals at the end."""
        firsts = np.concatenate([block[:, 0] for block in self._blocks])
        is_comment = np.strings.startswith(firsts, "#") & (firsts != "#N/A")
        kept = ~is_comment | is_comment.all()  # then they are ids such as "#1"
        if not kept.all():
            self.notes.append(f"Skipped {counted(int((~kept).sum()), 'row')} beginning with '#'.")
        if kept.sum() < 2:
            return kept
        top, below_top = np.flatnonzero(kept)[:2]
        first, second = self._row(top), self._row(below_top)
        above_numbers = [cell for cell, below in zip(first, second) if cells.is_number(below)]
        if any(cell.lower() not in cells.MISSING for cell in above_numbers) and not any(
            map(cells.is_number, above_numbers)
        ):
            kept[top] = False
            self.notes.append(f"Skipped row {self._numbers[top]}, which holds units or other text.")
        for index in range(len(kept) - 1, 0, -1):
            place, label = next(
                ((place, cell) for place, cell in enumerate(self._row(index)) if cell), (0, "")
            )
            if not _TOTAL.fullmatch(label) or any(label in block[:, place] for block in self._blocks[:-1]):
                break
            if (self._blocks[-1][:, place] == label).sum() > 1:
                break  # a choice or an id of that name
            kept[index] = False
            self.notes.append(f"Skipped row {self._numbers[index]}, which holds the {label.lower()}.")
        return kept

    def _row(self, index: int) -> list[str]:
        for block in self._blocks:
            if index < len(block):
                return block[index].tolist()
            index -= len(block)
        raise IndexError(index)

    def _text(self, index: int) -> np.ndarray:
        return np.concatenate([block[:, index] for block in self._blocks])[self._kept]

    def count(self, name: str) -> int:
        return len(self._numbers)

    def column(self, name: str, rows: np.ndarray | None = None) -> Column:
        text = self._text(self.names.index(name))
        return cells.parse(self, name, text if rows is None else text[rows], rows, self._mark, self._options)

    def labels(self, name: str) -> np.ndarray:
        text = self._text(self.names.index(name))
        with contextlib.suppress(ValueError, OverflowError):
            numbers = text.astype(np.int64)
            if (
                numbers.astype(text.dtype) == text
            ).all():  # "07" and "7" are two ids, as are "1_12" and "11_2"
                return numbers
        has_decimal_commas = self._mark == "," and not (np.strings.find(text, ".") >= 0).any()
        return np.strings.replace(text, ",", ".") if has_decimal_commas else text

    def blank(self, name: str) -> np.ndarray:
        return cells.is_missing(self._text(self.names.index(name)), self._options)

    def place(self, row: int) -> str:
        return f"row {self._numbers[row]}"


def _separator(lines: list[str], header: Sequence[str]) -> str:
    """The one that gives a cell for each name in the first row."""
    first = next((line for line in lines if line.strip() and not line.startswith("#")), "")
    for separator in sorted(_SEPARATORS, key=",".__eq__):  # a comma may be a decimal mark
        if len(next(csv.reader([first.strip()], delimiter=separator, skipinitialspace=True), [])) == len(
            header
        ):
            return separator
    raise ValueError(
        f"`header` has {len(header)} names: expected one for each cell of {first.strip()!r:.200}."
    )


def _find_header(lines: list[str], options: LoadOptions) -> tuple[int, str]:
    """The line and separator that give the most known names. Titles and units above it are passed over."""
    best, found = 1, None
    for separator in _SEPARATORS:
        for index, line in enumerate(lines):
            names = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            known = count_known(names, options.columns)
            # A sentence about rewards and actions also splits at its spaces.
            if known > best and (separator != " " or (found is None and 2 * known > len(names))):
                best, found = known, (index, separator)
    if found is None:
        first = next((line.strip() for line in lines if line.strip()), "")
        if sum(map(cells.is_number, re.split(r"[,;\t| ]+", first))) > 1:
            raise NotALogError(
                f"Found no header: the file begins {first!r:.200}. Name its columns with `header=`, as in "
                "`header=['episode', 'obs_0', 'obs_1', 'action', 'reward', 'done']`."
            )
        if advice := pivot_advice([name.strip('" ') for name in re.split(r"[,;\t|]", first)]):
            raise NotALogError(advice)
        raise NotALogError(
            f"The log's layout is unknown: no header in its first {_MAX_LINES_ABOVE_HEADER} rows has usual "
            f"names, and it begins {first!r:.400}. Map its names, as in "
            f"`columns={{'observation': ['x', 'y'], 'action': 'u'}}`."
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
