"""Sorts a table's rows by trajectory and then by step, and drops rows that were logged twice."""

from __future__ import annotations

import dataclasses

import numpy as np

from tfrnnpolicy._internal.wording import counted
from tfrnnpolicy.logs.columns import equal_rows
from tfrnnpolicy.logs.roles import Roles, used
from tfrnnpolicy.logs.row_keys import RowKeys
from tfrnnpolicy.logs.tables import Table
from tfrnnpolicy.logs.times import CLOCK_NUMBERS


@dataclasses.dataclass(frozen=True)
class Order:
    """The order of a table's rows.

    Attributes:
        rows: `[N]`, the number in the table of each row that is kept.
        trajectories: `[N]`, equal within each run of those rows that belongs together.
        counter_restarts: Whether the trajectories were told apart by a counter that starts again.
        is_timed: Whether time alone orders the rows, as one process.
    """

    rows: np.ndarray
    trajectories: np.ndarray
    counter_restarts: bool
    is_timed: bool


def sort_rows(table: Table, roles: Roles, keys: RowKeys, notes: list[str]) -> Order:
    """Orders the rows by their ids, and then by step number, by time or by place in the file."""
    counts_time = keys.steps is None
    counter = keys.times if counts_time else keys.steps
    if counter is None:
        rows = np.argsort(keys.trajectories, kind="stable")
        return Order(rows, keys.trajectories[rows], counter_restarts=False, is_timed=False)

    restarts = None if keys.has_ids else _restarts(table, roles, keys.streams, counter, is_time=counts_time)
    if restarts is not None:
        trajectories, rows = restarts, np.argsort(restarts, kind="stable")
        _note_unflagged_restarts(keys, rows, restarts[rows], "time" if counts_time else "step", roles, notes)
    else:
        trajectories, rows = keys.trajectories, _by_counter(keys.trajectories, counter)
        if counts_time and (np.diff(rows) != 1).any():
            notes.append("Sorted the rows by time.")
            if keys.flags and not keys.has_ids:
                notes.append(
                    f"If {roles['time']!r} is no clock, that mixed the episodes: pass `columns={{'time': "
                    "None}`."
                )
        elif not counts_time and ((np.diff(rows) < 0) & (np.diff(trajectories[rows]) == 0)).any():
            notes.append(f"Sorted each episode's rows by {roles['step']!r}.")
    is_timed = counts_time and not (keys.has_ids or keys.flags or restarts is not None)

    is_repeat = (np.diff(trajectories[rows]) == 0) & (counter[rows[1:]] == counter[rows[:-1]])
    unit = "time" if is_timed else None if counts_time else "step"
    rows = _without_repeats(table, roles, rows, np.flatnonzero(is_repeat), unit, notes)
    return Order(rows, trajectories[rows], restarts is not None, is_timed)


def _note_unflagged_restarts(
    keys: RowKeys, rows: np.ndarray, episodes: np.ndarray, role: str, roles: Roles, notes: list[str]
) -> None:
    """A column that is only named like a counter may cut episodes that the flags leave whole."""
    if not keys.flags:
        return
    ends = np.flatnonzero(np.diff(episodes) != 0)
    last, first = rows[ends], rows[ends + 1]
    shown = [flag[first if name == "episode_start" else last] for name, flag in keys.flags.items()]
    is_shown = np.any([*shown, keys.lacks_action[last], keys.streams[last] != keys.streams[first]], 0)
    if unflagged := int((~is_shown).sum()):
        notes.append(
            f"Ended {counted(unflagged, 'episode')} without a flag, where {roles[role]!r} starts again. If "
            f"that column does not count, pass `columns={{{role!r}: None}}`."
        )


def _by_counter(trajectories: np.ndarray, counter: np.ndarray) -> np.ndarray:
    """Rows of equal times keep their order, which is backwards in a file that has the newest first."""
    in_file = np.arange(len(counter))
    is_backwards = (counter[1:] <= counter[:-1]).all() and counter[-1] < counter[0]
    return np.lexsort((-in_file if is_backwards else in_file, counter, trajectories))


def _restarts(
    table: Table, roles: Roles, streams: np.ndarray, counter: np.ndarray, *, is_time: bool
) -> np.ndarray | None:
    """Without ids, an episode ends where the count starts again. Each row's episode, if it ever does."""
    order = np.argsort(streams, kind="stable")
    counter, goes_on = counter[order], np.diff(streams[order]) == 0
    falls = goes_on & (counter[1:] <= counter[:-1])
    disordered = falls & (counter[1:] != counter.min())
    if is_time:
        starts_at_least = 0 <= counter[0] == counter.min() < CLOCK_NUMBERS
        goes_back = (falls & (counter[1:] < counter[:-1])).any()
        is_stopwatch = starts_at_least and goes_back and not disordered.any()
        if not is_stopwatch:
            return None
    elif disordered.any():
        row = int(disordered.argmax())
        raise ValueError(
            f"The step number goes from {counter[row]} to {counter[row + 1]} at "
            f"{table.locate(int(order[row + 1]))}: expected it to rise or start again at "
            f"{counter.min()}. In `columns=`, name the column of the 'episode', or of the 'env' if "
            "several ran side by side. If the rows are one run, "
            f"pass `columns={{'time': {roles['step']!r}}}`."
        )
    episodes = np.zeros(len(order), np.int64)
    episodes[order[1:]] = np.cumsum(falls | ~goes_on)
    return episodes if falls.any() else None


def _without_repeats(
    table: Table, roles: Roles, rows: np.ndarray, again: np.ndarray, unit: str | None, notes: list[str]
) -> np.ndarray:
    """`rows` without those that the next row repeats.

    Args:
        table: Whose values are compared, in the columns of `roles`.
        roles: Of its columns.
        rows: `[N]`, in order.
        again: The indices into `rows` whose next row has the same step number or time.
        unit: "step" or "time", if two different rows may not share one; else None.
        notes: Receives what was dropped.
    """
    # Where most rows share their time with another, the clock is only coarser than the steps.
    if not len(again) or (unit is None and 2 * len(again) >= len(rows)):
        return rows
    first, second = rows[again], rows[again + 1]
    same = np.ones(len(again), bool)
    for name in used([roles.get(role) for role in ("observation", "action", "reward")]):
        blank = table.blank(name)
        same &= blank[first] == blank[second]
        filled = same & ~blank[first]
        if filled.any():
            same[filled] = equal_rows(table.column(name, first[filled]), table.column(name, second[filled]))
    if unit is not None and not same.all():
        one, other = (table.locate(int(side[same.argmin()])) for side in (first, second))
        remedy = " If that column is no step number, pass `columns={'step': None}`."
        if unit == "time":
            remedy = " If clocks were put back, give the times with their UTC offset."
        raise ValueError(
            f"The same {unit} is logged at {one} and at {other}, with other values: expected it once. Remove "
            f"one, or give each trajectory its own episode id.{remedy}"
        )
    if same.any():
        place = table.locate(int(second[same][0]))
        notes.append(f"Dropped {counted(int(same.sum()), 'repeated row')}, the first at {place}.")
    return np.delete(rows, again[same])
