"""Tables of Python's values, as JSON and dicts of lists hold them, in which a number may also be text."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tfrnnpolicy.logs.columns import Column
from tfrnnpolicy.logs.formats import cells
from tfrnnpolicy.logs.load_options import LoadOptions
from tfrnnpolicy.logs.tables import ArrayTable, Shapes, blank_rows


class TypedTable(ArrayTable):
    """A column with some text in it is read as in a text table."""

    def __init__(self, shapes: Shapes, load: Callable[[str], Column], options: LoadOptions) -> None:
        super().__init__(shapes, load)
        self._options = options

    def column(self, name: str, rows: np.ndarray | None = None) -> Column:
        column = super().column(name, rows)
        text = cells.as_text(column)
        return column if text is None else cells.parse(self, name, text, rows, None, self._options)

    def labels(self, name: str) -> np.ndarray:
        return np.asarray(super().column(name))

    def blank(self, name: str) -> np.ndarray:
        column = super().column(name)
        text = cells.as_text(column)
        return blank_rows(column) if text is None else cells.is_missing(text, self._options)
