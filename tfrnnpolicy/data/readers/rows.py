"""Which rows of a table are kept, in what order, and where their episodes end."""

from __future__ import annotations

import dataclasses
from typing import Self

import numpy as np


@dataclasses.dataclass
class Rows:
    """Arrays `[N]`, with an entry for each row that is kept.

    Attributes:
        order: The row's number in the table.
        ends: True on last rows that something other than a flag shows.
        cuts: True on rows after which something is missing, so that their episode is truncated.
        terminated: That flag.
        truncated: That flag.
        final: The table's row that holds what a last step led to, or -1.
    """

    order: np.ndarray
    ends: np.ndarray
    cuts: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    final: np.ndarray

    @classmethod
    def of(cls, count: int) -> Self:
        """Every row, in the table's order."""
        ends, cuts, terminated, truncated = np.zeros((4, count), bool)
        return cls(np.arange(count), ends, cuts, terminated, truncated, np.full(count, -1))

    def __len__(self) -> int:
        return len(self.order)

    @property
    def is_last(self) -> np.ndarray:
        """Whether an episode ends at each row, for whatever reason."""
        last = self.ends | self.cuts | self.terminated | self.truncated
        last[-1:] = True
        return last

    @property
    def episodes(self) -> np.ndarray:
        """The number of each row's episode."""
        return np.cumsum(self.is_last) - self.is_last

    def take(self, index: np.ndarray) -> None:
        """Keeps these rows, in this order."""
        for field in dataclasses.fields(self):
            setattr(self, field.name, getattr(self, field.name)[index])

    def drop(self, unusable: np.ndarray) -> None:
        """Leaves rows out. An episode that went on into one is cut before it."""
        self.cuts[:-1] |= unusable[1:] & ~self.is_last[:-1]
        self.take(~unusable)

    def make_final(self, only_observed: np.ndarray) -> None:
        """Turns these last rows, which hold no step, into the final observations of the steps before them."""
        before = np.flatnonzero(only_observed[1:] & ~self.is_last[:-1])
        self.final[before] = self.order[before + 1]
        for flag in (self.ends, self.cuts, self.terminated, self.truncated):
            flag[before] = flag[before + 1]
        self.take(~only_observed)
