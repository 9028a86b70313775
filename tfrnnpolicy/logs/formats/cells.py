"""Text cells as values: numbers as people write them, true and false, and arrays."""

from __future__ import annotations

import ast
import contextlib
import json
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from tfrnnpolicy.logs.columns import Column, Where
from tfrnnpolicy.logs.formats import pickled
from tfrnnpolicy.logs.load_options import LoadOptions
from tfrnnpolicy.logs.tables import Table, block
from tfrnnpolicy.logs.validation import MISSING_ADVICE

# A column is one of booleans only if all its words come from one pair: `n`, `f`, `t` are three choices.
_BOOLEANS = [
    ("false", "true"),
    ("f", "t"),
    ("no", "yes"),
    ("n", "y"),
    ("falsch", "wahr"),
    ("faux", "vrai"),
    ("falso", "verdadero"),
]
# What spreadsheets and databases write for a missing value; and what historians do, in a column of numbers.
_NO_VALUE = ("", "nan", "na", "n/a", "#n/a", "null")
MISSING = (*_NO_VALUE, "bad", "no data")
# How NumPy and PyTorch print values: `np.float32(0.5)`, `tensor([1.], device='cpu')`, `np.True_`.
_WRAPPER = re.compile(r"(?:np\.\w+|array|tensor)\(([^()=]*?)(?:,\s*\w+=[^()]*)?\)|np\.([a-zA-Z]+)_")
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


def is_missing(cells: np.ndarray, options: LoadOptions) -> np.ndarray:
    """Which cells of stripped text stand for no value."""
    missing = np.strings.str_len(cells) <= max(map(len, MISSING))
    short = cells[missing].tolist()
    found = {cell for cell in set(short) if cell.lower() in MISSING}
    # Among words, such as "good" and "bad", these are choices like the others.
    if any(cell.lower() not in _NO_VALUE for cell in found) and not any(map(is_number, cells.tolist())):
        found = {cell for cell in found if cell.lower() in _NO_VALUE}
    missing[missing] = np.fromiter(map(found.__contains__, short), bool, len(short))
    for code in options.missing_values:
        missing |= cells == str(code)
    return missing


def is_number(cell: str) -> bool:
    text = _tidy(cell)
    return bool(re.match(r"\D{0,2}\d", text.partition("e")[0])) and any(
        p.fullmatch(text) for p in _NUMBER.values()
    )


def parse(
    table: Table,
    name: str,
    cells: np.ndarray,
    rows: np.ndarray | None,
    mark: str | None,
    options: LoadOptions,
) -> Column:
    """The values of a column's stripped text, in the given rows or all. Without numbers, it stays text.

    `mark` is the decimal mark that the rest of the table uses.
    """
    where = table.locator(rows)
    if (cells == "").any():
        raise ValueError(
            f"The column {name!r} is empty at {where(int((cells == '').argmax()))}: expected a value. "
            f"{MISSING_ADVICE}"
        )
    if name in table.text_columns:
        return cells
    if _holds_structures(cells, mark):
        return block([_structure(name, cell, row, where, options) for row, cell in enumerate(cells.tolist())])
    numbers = None
    has_dots = (np.strings.find(cells, ".") >= 0).any()
    # Python would read the id "1_12" as 112.
    if (mark != "," or not has_dots) and not (np.strings.find(cells, "_") >= 0).any():
        with contextlib.suppress(ValueError), np.errstate(over="ignore"):
            numbers = cells.astype(np.float64)
    if numbers is None:
        distinct = set(cells.tolist())
        words = set(map(_tidy, distinct))
        # "TRUE" beside "true" is one word, but "F" beside "f" may be two moves.
        letters = [cell for cell in distinct if len(cell) == 1]
        has_cases = len(letters) > len(set(map(str.lower, letters)))
        pair = next((pair for pair in _BOOLEANS if words <= {*pair, "0", "1"}), None)
        if pair and not has_cases:
            return np.array([_tidy(cell) in (pair[1], "1") for cell in cells.tolist()], np.int64)
        if not any(map(is_number, distinct)):
            if (missing := is_missing(cells, options)).any():
                row = int(missing.argmax())
                raise ValueError(
                    f"The column {name!r} holds {cells[row]!r} at {where(row)}: expected a value. "
                    f"{MISSING_ADVICE}"
                )
            return cells
        numbers = _written_numbers(name, cells.tolist(), mark, where)
    has_fractions = (np.strings.find(cells, ",") >= 0).any() if mark == "," else has_dots
    whole = not has_fractions and (np.abs(numbers) < 2**53).all() and (numbers == np.rint(numbers)).all()
    return numbers.astype(np.int64) if whole else numbers


def as_text(column: Column) -> np.ndarray | None:
    """A column as stripped text, with "" for None; or None, unless it is single values with some text."""
    if not (isinstance(column, list) or (isinstance(column, np.ndarray) and column.dtype.kind in "OUT")):
        return None
    kinds = set(map(type, column))
    if not any(issubclass(kind, str) for kind in kinds):
        return None
    if not all(issubclass(kind, str | int | float | np.generic | None) for kind in kinds):
        return None
    return np.strings.strip(np.array(["" if value is None else str(value) for value in column], "T"))


def _holds_structures(cells: np.ndarray, mark: str | None) -> bool:
    """In accounts, "(10.0)" is a loss.

    Only "(1,250)" in every row of a table with decimal points is a pair.
    """
    first = cells[0]
    if not first.startswith("(") or not is_number(first):
        return first.startswith(("[", "{", "(", "array(", "tensor(", pickled.PREFIX))
    return mark != "," and bool(
        (np.strings.startswith(cells, "(") & (np.strings.find(cells, ",") >= 0)).all()
    )


def _written_numbers(name: str, cells: list[str], table_mark: str | None, where: Where) -> np.ndarray:
    distinct = dict.fromkeys(cells, 0.0)
    mark = decimal_mark(distinct) or table_mark
    # Dots alone, such as 1.250 in a table of decimal commas, may be thousands or another program's output.
    ambiguous = (
        "." if mark == "," and not any("," in cell for cell in distinct) else "," if mark is None else None
    )
    for cell in distinct:
        text = _tidy(cell)
        if (
            ambiguous
            and text.count(ambiguous) == 1
            and all(pattern.fullmatch(text) for pattern in _NUMBER.values())
        ):
            raise ValueError(
                f"The column {name!r} holds {cell!r} at {where(cells.index(cell))}, where {ambiguous!r} "
                "could mark decimals or thousands. Save it with decimal points and no thousands separators."
            )
        elif _NUMBER[mark or "."].fullmatch(text) and is_number(cell):
            distinct[cell] = float(re.sub(rf"[^\de+\-{mark or '.'}]", "", text).replace(",", "."))
        elif text.lstrip("+-") in ("nan", "inf", "infinity"):
            distinct[cell] = float(text)
        else:
            like = f" with the decimal mark {mark!r}" if decimal_mark([cell]) else ""
            advice = MISSING_ADVICE
            if text not in MISSING:
                codes = sorted(
                    other for other in distinct if not is_number(other) and other.lower() not in MISSING
                )
                advice = "Correct the cell."
                if cell in codes:
                    advice += (
                        f" If it stands for no value, pass `missing_values={codes[:10]!r:.300}`, with "
                        "`missing='previous'` or `missing='drop'`."
                    )
            raise ValueError(
                f"The column {name!r} holds {cell!r:.60} at {where(cells.index(cell))}: "
                f"expected a number{like}, like the others. {advice}"
            )
    return np.fromiter(map(distinct.__getitem__, cells), np.float64, len(cells))


def _tidy(cell: str) -> str:
    # Spreadsheets keep a number as text with an apostrophe, and word processors write a true minus sign.
    text = cell.strip().lstrip("'").lower().replace("\u2212", "-")
    if text.startswith(("np.", "tensor(")):
        return _WRAPPER.sub(r"\1\2", text)
    return f"-{text[1:-1]}" if text.startswith("(") and text.endswith(")") and ", " not in text else text


def _structure(name: str, cell: str, row: int, where: Where, options: LoadOptions) -> Any:
    """JSON, or an array as Python or NumPy prints it, which is what a data frame writes."""
    if cell.startswith(pickled.PREFIX):
        return pickled.unpack(cell, f"the column {name!r} at {where(row)}", options)
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(cell)
    cell = re.sub(r"\bnan\b", "None", _WRAPPER.sub(r"\1\2", cell))
    if "..." not in cell:
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(cell if "," in cell else _GAP_IN_PRINTED_ARRAY.sub(",", cell))
    raise ValueError(f"The column {name!r} holds {cell!r:.60} at {where(row)}: expected a whole JSON array.")
