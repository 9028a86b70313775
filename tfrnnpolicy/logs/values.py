"""Reading the values in the rows of a table that are kept, under the policy for missing ones."""

from __future__ import annotations

import dataclasses

import numpy as np

from tfrnnpolicy._internal.wording import counted
from tfrnnpolicy.logs import missing
from tfrnnpolicy.logs.columns import Column, runs_of, take_rows
from tfrnnpolicy.logs.load_options import LoadOptions
from tfrnnpolicy.logs.roles import Roles, Selection, used
from tfrnnpolicy.logs.rows import Rows
from tfrnnpolicy.logs.tables import Table, by_key

_LONG_OUTAGE = 10  # steps


class Values:
    """Reads a table of `count` rows.

    Attributes:
        on_missing: The `missing` of `Episodes.load`.
        widths: How many numbers each column that was read holds in a row; None if that varies, or for text.
    """

    def __init__(self, table: Table, count: int, options: LoadOptions, notes: list[str]):
        self.table = table
        self.count = count
        self.on_missing = options.missing
        self._codes = [code for code in options.missing_values if not isinstance(code, str)]
        self.notes = notes
        self.widths: dict[str, int | None] = {}
        # A column's values where it has any, and for each row of the table which of them it gets, or -1.
        self._filled: dict[str, tuple[Column, np.ndarray]] = {}

    def lacking(self, name: str, rows: Rows) -> np.ndarray:
        """`[count]`, the rows to which `on_missing` gives no value in a column. "error" leaves none."""
        if self.on_missing == "error":
            return np.zeros(self.count, bool)
        if name not in self._filled:
            self._filled[name] = self._fill(name, carry_along=rows if self.on_missing == "previous" else None)
        return self._filled[name][1] < 0

    def unknown(self, name: str) -> np.ndarray:
        """`[count]`, the rows without a value in a column that may lack some, and so is never filled."""
        return (
            self.table.blank(name)
            if self.on_missing == "error"
            else self._fill(name, carry_along=None)[1] < 0
        )

    def complete_rows(self, rows: Rows, roles: Roles) -> Rows:
        """The rows that have a value in each column of a step, or can be given one."""

        def lacking_in(*wanted: str) -> np.ndarray:
            names = used([roles.get(role) for role in wanted])
            return np.any([self.lacking(name, rows) for name in names], 0)

        if self.on_missing == "error":
            return rows
        is_lost = (rows.final >= 0) & lacking_in("observation")[rows.final]
        if is_lost.any():
            self._note_lost_finals(is_lost)
            rows = dataclasses.replace(rows, final=np.where(is_lost, -1, rows.final))
        return self.without(rows, lacking_in("observation", "action", "reward", "action_mask")[rows.order])

    def complete_finals(self, selection: Selection, rows: np.ndarray) -> np.ndarray:
        """Which of these last rows are followed by a final observation that has all its values."""
        is_lost = np.zeros(len(rows), bool)
        if self.on_missing != "error" and len(rows):
            for name in used(selection):
                finals = missing.codes_as_nan(by_key(self.table.finals(name, rows)), self._codes)
                is_lost |= missing.rows_with_holes(finals)
        if is_lost.any():
            self._note_lost_finals(is_lost)
        return ~is_lost

    def _note_lost_finals(self, is_lost: np.ndarray) -> None:
        self.notes.append(f"Dropped {counted(int(is_lost.sum()), 'final observation')} with missing values.")

    def without(self, rows: Rows, unusable: np.ndarray) -> Rows:
        """Drops rows that have a missing value, with a note."""
        if unusable.all():
            raise ValueError("Every row has a missing value. Leave the empty columns out, with `columns=`.")
        if not unusable.any():
            return rows
        self.notes.append(
            f"Dropped {counted(int(unusable.sum()), 'row')} with missing values, and cut there."
        )
        return rows.without(unusable)

    def column(self, name: str, rows: np.ndarray) -> Column:
        if name in self._filled:
            values, sources = self._filled[name]
            is_whole = _is_everything(sources[rows], self.count)
            column = values if is_whole else take_rows(values, sources[rows])
        else:
            column = self.table.column(name, None if _is_everything(rows, self.count) else rows)
        is_numbers = isinstance(column, np.ndarray) and column.dtype.kind in "biuf"
        self.widths[name] = int(np.prod(column.shape[1:])) if is_numbers else None
        return column

    def select(self, selection: Selection, rows: np.ndarray, *, finals: bool = False) -> Column:
        """The columns of a role in these rows; or with `finals`, what the table has after them."""
        if isinstance(selection, dict):
            return {key: self.select(part, rows, finals=finals) for key, part in selection.items()}
        if isinstance(selection, str):
            return self.table.finals(selection, rows) if finals else self.column(selection, rows)
        parts = []
        for name in selection:
            part = self.select(name, rows, finals=finals)
            if not isinstance(part, np.ndarray) or part.dtype.kind not in "biuf":
                others = [other for other in selection if other != name]
                raise ValueError(
                    f"The column {name!r} holds text, or lists of varying length, so it cannot be part of a "
                    "vector. In `columns=`, give it a key of its own: "
                    f"{{'numbers': {others!s:.200}, 'other': {name!r}}}."
                )
            parts.append(part.reshape(len(part), -1))
        return np.concatenate(parts, axis=1)

    def _fill(self, name: str, *, carry_along: Rows | None) -> tuple[Column, np.ndarray]:
        """An entry of `_filled`. A missing value gets the one before it in `carry_along`, if given."""
        present, sources = np.flatnonzero(~self.table.blank(name)), np.full(self.count, -1)
        if not len(present):
            return np.zeros(0), sources
        values = by_key(self.table.column(name, None if len(present) == self.count else present))
        values = missing.codes_as_nan(values, self._codes)
        sources[present] = np.arange(len(present))
        holes = missing.rows_with_holes(values)
        if carry_along is not None:
            # Within an episode only, so that no value crosses a reset or an outage.
            order, episodes = carry_along.order, carry_along.episodes
            is_present = sources[order] >= 0
            was_missing = ~is_present | holes[sources[order]]
            values = missing.carried_forward(values, sources[order][is_present], episodes[is_present])
            holes = missing.rows_with_holes(values)
        sources[present[holes]] = -1
        if carry_along is not None:
            sources[order] = sources[order[missing.latest(sources[order, None] >= 0, episodes)[:, 0]]]
            self._note_filled(name, was_missing & (sources[order] >= 0), order)
        return values, sources

    def _note_filled(self, name: str, is_filled: np.ndarray, order: np.ndarray) -> None:
        if not is_filled.any():
            return
        note = f"Filled {counted(int(is_filled.sum()), 'cell')} of {name!r} with the value before."
        starts, lengths = runs_of(is_filled)
        if lengths.max() >= _LONG_OUTAGE:
            note += (
                f" {lengths.max():,} are in a row, from "
                f"{self.table.locate(int(order[starts[lengths.argmax()]]))}. To cut episodes at missing "
                "values instead, pass `missing='drop'`."
            )
        self.notes.append(note)


def _is_everything(rows: np.ndarray, count: int) -> bool:
    """Whether `rows` are all `count` in order. Then the column itself will do, which may be memory-mapped."""
    return len(rows) == count and rows[0] == 0 and bool((rows[1:] > rows[:-1]).all())
