"""The rows of a table that hold steps, in order, with the marks of their episodes' ends."""

from __future__ import annotations

import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True)
class Rows:
    """Arrays `[N]`, with an entry for each row that is kept.

    Attributes:
        order: The row's number in the table.
        last_steps: True on last rows that something other than a flag shows.
        gaps: True on rows after which something is missing, so that their episode is truncated.
        terminated: True on steps that reached a terminal state.
        truncated: True on steps after which the episode was cut short.
        final: The table's row that holds what a last step led to, or -1.
    """

    order: np.ndarray
    last_steps: np.ndarray
    gaps: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    final: np.ndarray

    def __len__(self) -> int:
        return len(self.order)

    @property
    def is_last(self) -> np.ndarray:
        """Whether an episode ends at each row, for whatever reason."""
        last = self.last_steps | self.gaps | self.terminated | self.truncated
        last[-1:] = True
        return last

    @property
    def episodes(self) -> np.ndarray:
        """The number of each row's episode."""
        return np.cumsum(self.is_last) - self.is_last

    def take(self, index: np.ndarray) -> Rows:
        """These rows, in this order."""
        return Rows(**{name: values[index] for name, values in vars(self).items()})

    def without(self, unusable: np.ndarray) -> Rows:
        """The other rows. An episode that went on into an unusable row is cut before it."""
        precedes_gap = np.append(unusable[1:], False) & ~self.is_last
        return dataclasses.replace(self, gaps=self.gaps | precedes_gap).take(~unusable)

    def with_finals(self, only_observed: np.ndarray) -> Rows:
        """Turns these last rows, which hold no step, into the final observations of the steps before them."""
        if not only_observed.any():
            return self
        before = np.flatnonzero(only_observed[1:] & ~self.is_last[:-1])
        rows = self.take(np.arange(len(self)))
        rows.final[before] = self.order[before + 1]
        for marks in (rows.last_steps, rows.gaps, rows.terminated, rows.truncated):
            marks[before] = marks[before + 1]
        return rows.take(~only_observed)
