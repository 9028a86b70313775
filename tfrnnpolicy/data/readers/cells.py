"""Text cells as values: numbers as people write them, true and false, and arrays."""

from __future__ import annotations

import ast
import contextlib
import json
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from tfrnnpolicy.data.log import Column, Where
from tfrnnpolicy.data.readers import packed
from tfrnnpolicy.data.readers.source import Request

_WORDS = {
    **dict.fromkeys(("true", "t", "yes", "y", "wahr", "vrai", "verdadero"), 1.0),
    **dict.fromkeys(("false", "f", "no", "n", "falsch", "faux", "falso"), 0.0),
}
# A number with each decimal mark, and perhaps the other mark, a space or an apostrophe between thousands.
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(\d*|[1-9]\d{{0,2}}([{other} '\u00a0\u202f\u2019]\d{{3}})+)(\{mark}\d*)?(e[+-]?\d+)?"
    )
    for mark, other in (".,", ",.")
}
_GAP_IN_PRINTED_ARRAY = re.compile(r"(?<=[\w.\]])\s+(?=[\w.+\[-])")


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark shown by the first cell that can be read in only one way, as "0,5" can and "1,500" cannot."""
    for cell in cells:
        fitting = [mark for mark, pattern in _NUMBER.items() if pattern.fullmatch(_tidy(cell))]
        if len(fitting) == 1:
            return fitting[0]
    return None


def parse(name: str, cells: np.ndarray, mark: str | None, where: Where, request: Request) -> Column:
    """The values of a column of stripped text. `mark` is the decimal mark that the rest of the table uses."""
    if (cells == "").any():
        raise ValueError(
            f"The column {name!r} is empty at {where(int((cells == '').argmax()))}: expected a value."
        )
    if cells[0].startswith(("[", "{", "(", packed.PREFIX)):
        # Lists are padded to the longest, and an item of four bytes takes at least two characters.
        request.reserve(2 * len(cells) * int(np.strings.str_len(cells).max()))
        values = [_structure(name, cell, row, where, request) for row, cell in enumerate(cells.tolist())]
        return block(values)
    numbers = None
    if mark != "," or not (np.strings.find(cells, ".") >= 0).any():
        with contextlib.suppress(ValueError), np.errstate(over="ignore"):
            numbers = cells.astype(np.float64)
    if numbers is None:
        numbers = _written_numbers(name, cells.tolist(), mark, where)
    # Spreadsheets do not keep 1 and 1.0 apart, so the values decide.
    whole = (np.abs(numbers) < 2**53).all() and (numbers == np.rint(numbers)).all()
    return numbers.astype(np.int64) if whole else numbers


def block(values: list[Any]) -> Column:
    """Rows of numbers as one array if they have the same shape, and otherwise as they are."""
    try:
        array = np.asarray(values)
    except ValueError:
        return values
    return array if array.dtype.kind in "biuf" else values


def _written_numbers(name: str, cells: list[str], table_mark: str | None, where: Where) -> np.ndarray:
    distinct = dict.fromkeys(cells, 0.0)
    mark = decimal_mark(distinct) or table_mark
    # Dots alone, such as 1.250 in a table of decimal commas, may be thousands or another program's output.
    doubted = (
        "." if mark == "," and not any("," in cell for cell in distinct) else "," if mark is None else None
    )
    for cell in distinct:
        text = _tidy(cell)
        if text in _WORDS:
            distinct[cell] = _WORDS[text]
        elif (
            doubted
            and text.count(doubted) == 1
            and all(pattern.fullmatch(text) for pattern in _NUMBER.values())
        ):
            raise ValueError(
                f"The column {name!r} holds {cell!r} at {where(cells.index(cell))}, where {doubted!r} "
                "could mark decimals or thousands. Save it with decimal points and no thousands separators."
            )
        elif _NUMBER[mark or "."].fullmatch(text) and re.match(r"\D{0,2}\d", text.partition("e")[0]):
            distinct[cell] = float(re.sub(rf"[^\de+\-{mark or '.'}]", "", text).replace(",", "."))
        elif text.lstrip("+-") in ("nan", "inf", "infinity"):
            distinct[cell] = float(text)
        else:
            like = (
                f" with the decimal mark {mark!r}, like the others"
                if decimal_mark([cell])
                else ", true or false"
            )
            raise ValueError(
                f"The column {name!r} holds {cell!r:.60} at {where(cells.index(cell))}: "
                f"expected a number{like}."
            )
    return np.fromiter(map(distinct.__getitem__, cells), np.float64, len(cells))


def _tidy(cell: str) -> str:
    # Spreadsheets keep a number as text with an apostrophe, and word processors write a true minus sign.
    return cell.strip().lstrip("'").lower().replace("\u2212", "-")


def _structure(name: str, cell: str, row: int, where: Where, request: Request) -> Any:
    """JSON, or an array as Python or NumPy prints it, which is what a data frame writes."""
    if cell.startswith(packed.PREFIX):
        return packed.unpack(cell, f"the column {name!r} at {where(row)}", request)
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(cell)
    if "..." not in cell:
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(cell if "," in cell else _GAP_IN_PRINTED_ARRAY.sub(",", cell))
    raise ValueError(f"The column {name!r} holds {cell!r:.60} at {where(row)}: expected a whole JSON array.")
