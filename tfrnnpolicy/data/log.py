"""A log as a reader or a user hands it over: columns of steps, not yet converted or checked."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from tfrnnpolicy._internal.trees import Padded

# One value for each step: an array `[N, ...]`, a list of N members of a space, or a dict, tuple or `Padded`
# of columns.
Column = Any
# Turns a step's index into words, such as "episode 3, row 120".
Where = Callable[[int], str]


@dataclasses.dataclass
class Log:
    """Steps in order, one episode after another. A field is None where the source does not have it.

    Attributes:
        ends: `[N]`, true on last steps that the source marks by other means than its two flags.
        next_observations: One for every step. A source that has only final ones gives the three below.
        final_steps: `[K]`, the last steps of the episodes whose final observation is known.
        final_observations: `[K, ...]`, what those steps led to.
        final_action_mask: `[K, ...]`, the masks that came with them.
        zero_based: Whether discrete actions count from 0, as they do everywhere but in MATLAB.
        source: The file's name, for messages.
        where: Names a step in the source's own terms, if those are not plain indices.
        notes: What was dropped, assumed or inferred so far.
    """

    observations: Column
    actions: Column
    rewards: Column
    terminated: Column = None
    truncated: Column = None
    ends: np.ndarray | None = None
    action_mask: Column = None
    next_observations: Column = None
    final_steps: np.ndarray | None = None
    final_observations: Column = None
    final_action_mask: Column = None
    observation_space: spaces.Space[Any] | None = None
    action_space: spaces.Space[Any] | None = None
    zero_based: bool = True
    source: str = ""
    where: Where | None = None
    notes: list[str] = dataclasses.field(default_factory=list)


def sizes(name: str, column: Column) -> Iterator[tuple[str, int]]:
    """The name and number of rows of each part of a column."""
    if isinstance(column, Padded):
        yield from sizes(name, column.lengths)
    elif isinstance(column, Mapping | tuple):
        for key, part in column.items() if isinstance(column, Mapping) else enumerate(column):
            yield from sizes(f"{name}/{key}", part)
    elif isinstance(column, str) or not hasattr(column, "__len__") or getattr(column, "shape", None) == ():
        raise ValueError(
            f"`{name}`: expected an array or list with one row for each step, got {column!r:.60}."
        )
    else:
        yield name, len(column)


def count_rows(columns: Mapping[str, Column]) -> int:
    """The number of rows, which all the columns must share."""
    found = [size for name, column in columns.items() if column is not None for size in sizes(name, column)]
    first, count = found[0]
    for name, size in found:
        if size != count:
            raise ValueError(
                f"`{name}` has {size} rows and `{first}` has {count}, so row {min(size, count)} is "
                "incomplete: expected one row for each step in both. Final observations belong in "
                "`next_observations`."
            )
    return count


def take_rows(column: Column, rows: np.ndarray) -> Column:
    """The given rows of a column, in the same form."""
    if isinstance(column, Mapping):
        return {key: take_rows(part, rows) for key, part in column.items()}
    if isinstance(column, tuple):
        parts = [take_rows(part, rows) for part in column]
        return Padded(*parts) if isinstance(column, Padded) else tuple(parts)
    if isinstance(column, list):
        return [column[row] for row in rows.tolist()]
    return None if column is None else np.asarray(column)[rows]


def marked(count: int, rows: Any) -> np.ndarray:
    """`count` booleans, true at `rows`."""
    flags = np.zeros(count, bool)
    flags[rows] = True
    return flags


def counted(count: int, noun: str) -> str:
    """Such as "1 episode" and "2,000 episodes"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@contextlib.contextmanager
def naming(source: str) -> Iterator[None]:
    """Puts a file's name in front of any complaint about its content."""
    try:
        yield
    except (ValueError, TypeError) as error:
        if not source:
            raise
        raise ValueError(f"{source}: {error}") from error.__cause__
