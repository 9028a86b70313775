"""Rewards that a user's function computes from a table's columns."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from tfrnnpolicy.logs.load_options import RewardFunction
from tfrnnpolicy.logs.rows import Rows
from tfrnnpolicy.logs.values import Values


def computed_rewards(values: Values, rows: Rows, function: RewardFunction) -> tuple[Rows, np.ndarray]:
    """The rows that have a reward, and those rewards, `[N]`."""
    has_no_successor = rows.is_last & (rows.final < 0)
    after_last = np.where(has_no_successor, rows.order, rows.final)
    following = _Columns(values, rows, np.where(rows.is_last, after_last, np.roll(rows.order, -1)))
    given = np.asarray(function(_Columns(values, rows, rows.order), following), np.float64)
    if given.size != len(rows):
        raise ValueError(
            f"`reward` gave shape {list(given.shape)}: expected one number for each of {len(rows)} rows."
        )
    rewards = np.zeros(values.count)
    rewards[rows.order] = given.reshape(-1)
    if following.was_read:
        rows = rows.with_finals(has_no_successor)
        if not len(rows):
            raise ValueError("`reward` reads the following row, and every episode has only one.")
        values.notes.append(
            "The reward needs the next row, so each episode's last row is only its final observation."
        )
    if values.on_missing != "error":
        rows = values.without(rows, np.isnan(rewards[rows.order]))
    return rows, rewards[rows.order]


class _Columns(Mapping[str, np.ndarray]):
    """The columns in some rows, read when the function asks for them. What is missing is NaN."""

    def __init__(self, values: Values, steps: Rows, rows: np.ndarray):
        self.source = values
        self.steps = steps
        self.rows = rows
        self.was_read = False

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self:
            raise ValueError(f"`reward` reads {name!r}, and the log has only {list(self)!s:.400}.")
        self.was_read = True
        known = ~self.source.lacking(name, self.steps)[self.rows]
        values = np.asarray(self.source.column(name, self.rows[known]))
        is_numbers = values.dtype.kind in "biuf"
        filled = np.full((len(known), *values.shape[1:]), np.nan, np.float64 if is_numbers else object)
        filled[known] = values
        return values if known.all() and not is_numbers else filled

    def __contains__(self, name: object) -> bool:
        return name in self.source.table.names

    def __iter__(self) -> Iterator[str]:
        return iter(self.source.table.names)

    def __len__(self) -> int:
        return len(self.source.table.names)
