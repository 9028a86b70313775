"""Gathers what a table shows of its episodes' ends: flags, ids, step numbers and gaps in time.

A row that is then dropped, for a missing value or reward, leaves a mark of its own in `Rows`.
Formats with a fixed layout state their marks themselves. `ends.py` weighs the marks.
"""

from __future__ import annotations

import dataclasses
import re
from typing import NamedTuple

import numpy as np

from tfrnnpolicy._internal.wording import counted
from tfrnnpolicy.logs.columns import (
    Where,
    as_flags,
    or_false,
)
from tfrnnpolicy.logs.log import EndMarks
from tfrnnpolicy.logs.order import Order
from tfrnnpolicy.logs.roles import Roles, used
from tfrnnpolicy.logs.row_keys import RowKeys
from tfrnnpolicy.logs.rows import Rows
from tfrnnpolicy.logs.tables import Table

# In a log that was written at a fixed rate, a step this many intervals long has lost a row.
_LOST_ROW = 1.5
_LONG_PAUSE = 10
_LIKE_AN_END = re.compile(
    r"done|termina|trunc|time_?out|game_?over|(?<![a-z])(end|ended|finished)(?![a-z])", re.I
)


class Evidence(NamedTuple):
    """Which kinds of mark a table has. A missing mark says nothing, where a false one says "goes on"."""

    terminated: bool
    truncated: bool
    last_steps: bool
    ids: bool
    is_timed: bool
    one_flag: bool


def mark_rows(
    table: Table, roles: Roles, keys: RowKeys, order: Order, max_gap: float | None, notes: list[str]
) -> tuple[Rows, Evidence]:
    """The table's steps in order, with the marks that its flags, ids, counters and times give them."""
    count, where = len(order.rows), table.locator(order.rows)
    flags = {role: flag[order.rows] for role, flag in keys.flags.items()}
    changes_trajectory = np.diff(order.trajectories) != 0
    terminated, truncated = _two_flags(flags)

    # Where a column or the layout marks every end, a flag elsewhere ends nothing.
    explicit_ends = flags.get("episode_end", flags.get("is_last"))
    has_one_flag = explicit_ends is None and terminated is not None and truncated is None
    if table.ends is not None:
        explicit_ends = np.append(changes_trajectory, True) | (
            False if explicit_ends is None else explicit_ends
        )
    if explicit_ends is not None:
        _note_stray_flags([terminated, truncated], explicit_ends, where, notes)
        if terminated is not None:
            terminated = terminated & explicit_ends
            truncated = explicit_ends & (~terminated if truncated is None else truncated | ~terminated)

    # Without ids, an env's last row is only where the recording stopped.
    recording_stops = (np.diff(keys.streams[order.rows]) != 0) & (not keys.has_ids)
    last_steps = np.append(changes_trajectory & ~recording_stops, keys.has_ids) | or_false(
        explicit_ends, count
    )
    if "episode_start" in flags:
        # Only a list of returns shows that the last episode was played to its end.
        last_steps |= np.append(flags["episode_start"][1:], "episode_returns" in table.names)
    rows = Rows(
        order.rows,
        last_steps,
        gaps=np.append(recording_stops, False),
        terminated=or_false(terminated, count),
        truncated=or_false(truncated, count),
        final=np.broadcast_to(-1, count),
    )

    inside = ~rows.is_last[:-1]
    if keys.steps is not None:
        _note_skipped_steps(np.diff(keys.steps[order.rows]), inside, where, notes)
    if keys.times is not None:
        may_guess = not keys.has_ids and keys.steps is None
        pauses = _gaps_in_time(np.diff(keys.times[order.rows]), inside, max_gap, may_guess, where, notes)
        rows = dataclasses.replace(rows, gaps=rows.gaps | np.append(pauses, False))
    rows = _with_final_rows(table, roles, keys, rows, notes)
    if keys.has_ids:
        rows = _without_rows_after_ends(table, roles, rows, notes)

    has_last_steps = (
        keys.has_ids or order.counter_restarts or explicit_ends is not None or "episode_start" in flags
    )
    evidence = Evidence(
        terminated is not None,
        truncated is not None,
        has_last_steps,
        keys.has_ids,
        order.is_timed,
        has_one_flag,
    )
    return rows, evidence


def marks_of(rows: Rows, evidence: Evidence) -> EndMarks:
    """The marks of a table's rows, once those with missing values are gone."""
    gaps = None
    if rows.gaps.any() or evidence.is_timed:
        shows_ends = evidence.terminated or evidence.truncated or evidence.last_steps
        gaps = np.append(rows.gaps[:-1], rows.gaps[-1] or not shows_ends)
    return EndMarks(
        rows.terminated if evidence.terminated else None,
        rows.truncated if evidence.truncated else None,
        rows.last_steps if evidence.last_steps else None,
        gaps,
        evidence.ids,
        evidence.one_flag,
    )


def note_unused_flags(table: Table, rows: Rows, unused: list[str], notes: list[str]) -> None:
    """Notes each unused column that looks like an end flag, and is set where no episode ends."""
    for name in filter(_LIKE_AN_END.search, unused):
        try:
            flags = as_flags(name, table.column(name, rows.order), table.locate)
        except ValueError:
            continue
        if stray := int((flags & ~rows.is_last).sum()):
            notes.append(
                f"The column {name!r} looks like an end flag, and is set at {counted(stray, 'step')} "
                f"inside episodes. If it is one, pass `columns={{'episode_end': {name!r}}}`."
            )


def _two_flags(flags: dict[str, np.ndarray]) -> tuple[np.ndarray | None, np.ndarray | None]:
    """`terminated` and `truncated`. A `done` flag means either, and so supplies the one that is missing."""
    terminated, truncated, done = (flags.get(role) for role in ("terminated", "truncated", "done"))
    if done is None:
        return terminated, truncated
    if terminated is None:
        return done & ~or_false(truncated, len(done)), truncated
    return terminated, (done & ~terminated) | or_false(truncated, len(done))


def _note_stray_flags(
    flags: list[np.ndarray | None], last_steps: np.ndarray, where: Where, notes: list[str]
) -> None:
    """Some writers set a flag early and leave it on. One that goes off again may be an end."""
    over = np.any([or_false(flag, len(last_steps)) for flag in flags], 0)
    stray = over[:-1] & ~over[1:] & ~last_steps[:-1]
    if stray.any():
        notes.append(
            f"An end flag is set inside an episode at {counted(int(stray.sum()), 'step')}, the first at "
            f"{where(int(stray.argmax()))}. Check that no two episodes were logged as one."
        )


def _note_skipped_steps(strides: np.ndarray, inside: np.ndarray, where: Where, notes: list[str]) -> None:
    inside = inside & np.isfinite(strides)
    skips = inside & (strides > 1)
    # Where every stride is the same, the column is a clock or counts the steps of several envs.
    if skips.sum() == 1 or (skips.any() and len(np.unique(strides[inside])) > 1):
        notes.append(
            f"Step numbers have {counted(int(skips.sum()), 'gap')}, the first before "
            f"{where(int(skips.argmax()) + 1)}. The steps on either side were taken as consecutive."
        )


def _gaps_in_time(
    strides: np.ndarray,
    inside: np.ndarray,
    max_gap: float | None,
    may_guess: bool,
    where: Where,
    notes: list[str],
) -> np.ndarray:
    """`[N - 1]`, true on each row before a gap.

    Args:
        strides: `[N - 1]`, the time from each row to the next.
        inside: `[N - 1]`, where those two are in one episode.
        max_gap: The longest stride that is no gap.
        may_guess: Whether a log with a fixed rate is cut wherever it has lost a row, if `max_gap` is None.
        where: Names a row.
        notes: Receives what was cut, or looks like a gap.
    """
    usual = float(np.median(strides[inside])) if inside.any() else 0.0
    limit = max_gap
    if limit is None and may_guess and usual and np.isclose(strides[inside], usual, 0.01).mean() > 0.5:
        limit = _LOST_ROW * usual
    long_pause = _LONG_PAUSE * usual or np.inf
    found = inside & (strides > (long_pause if limit is None else limit))
    if found.any():
        first = f"{counted(int(found.sum()), 'gap')}, the first after {where(int(found.argmax()))}"
        if limit is None:
            notes.append(f"The times have {first}. To cut episodes there, pass `max_gap=`.")
        else:
            notes.append(f"Cut at {first}, where over {limit:g} s passed; `max_gap=` sets that.")
    return found & (limit is not None)


def _with_final_rows(table: Table, roles: Roles, keys: RowKeys, rows: Rows, notes: list[str]) -> Rows:
    """Takes an episode's last row as its final observation, if that row holds no step."""
    only_observed = keys.lacks_action[rows.order]
    if not (only_observed.any() or "is_last" in keys.flags):
        return rows
    for name in used(roles.get("reward")):
        only_observed &= table.blank(name)[rows.order]
    # Such a row may follow the one with the end flag, and then takes that flag over.
    is_flagged = rows.terminated | rows.truncated
    flagged = np.flatnonzero(only_observed[1:] & is_flagged[:-1] & ~rows.last_steps[:-1])
    terminated, truncated = rows.terminated.copy(), rows.truncated.copy()
    for flag in (terminated, truncated):
        flag[flagged + 1], flag[flagged] = flag[flagged], False
    rows = dataclasses.replace(rows, terminated=terminated, truncated=truncated)
    only_observed &= rows.is_last
    if "is_last" in keys.flags and "next_observation" not in roles:
        is_last = keys.flags["is_last"][rows.order]
        if not _last_rows_are_steps(table, roles, rows.order, is_last, keys.lacks_action[rows.order], notes):
            only_observed |= is_last
    if only_observed.all():
        raise ValueError("No row holds a step: each has only a final observation.")
    if alone := int((only_observed & np.append(True, rows.is_last[:-1])).sum()):
        notes.append(f"Dropped {counted(alone, 'episode')} of one row, which holds only a final observation.")
    return rows.with_finals(only_observed)


def _last_rows_are_steps(
    table: Table,
    roles: Roles,
    order: np.ndarray,
    is_last: np.ndarray,
    lacks_action: np.ndarray,
    notes: list[str],
) -> bool:
    """RLDS says that an `is_last` row has no action and no reward. Many writers put the last step there."""
    is_paid, name = _is_paid(table, roles, order), roles["is_last"]
    paid_last = int((is_paid & is_last).sum())
    if not paid_last:
        return False
    have_actions = not (is_paid & is_last & lacks_action).any()
    if have_actions and not (is_paid & ~is_last).any():
        notes.append(
            f"Took the rows of {name!r} as steps, and not as final observations: they hold every reward."
        )
        return True
    remedy = (
        f"If they are steps, pass `columns={{'episode_end': {name!r}}}`."
        if have_actions
        else "If each reward belongs to the action in the row before, move the rewards up by one row."
    )
    notes.append(
        f"Took the rows of {name!r} as final observations, as RLDS defines them, and dropped the "
        f"{counted(paid_last, 'reward')} in them. {remedy}"
    )
    return False


def _is_paid(table: Table, roles: Roles, rows: np.ndarray) -> np.ndarray:
    """Whether each of these rows holds a reward other than 0."""
    is_paid = np.zeros(len(rows), bool)
    for name in used(roles.get("reward")):
        known = np.flatnonzero(~table.blank(name)[rows])
        rewards = np.asarray(table.column(name, rows[known])) if len(known) else np.zeros(0)
        if rewards.dtype.kind in "biuf" and rewards.size:
            is_paid[known] |= np.nan_to_num(rewards).reshape(len(known), -1).any(1)
    return is_paid


def _without_rows_after_ends(table: Table, roles: Roles, rows: Rows, notes: list[str]) -> Rows:
    over = rows.terminated | rows.truncated
    follows_end = over[:-1] & ~rows.last_steps[:-1]
    if (resumed := follows_end & ~over[1:]).any():
        first, second = map(table.locate, rows.order[resumed.argmax() + np.arange(2)].tolist())
        raise ValueError(
            f"A flag ends {first}, and the same id goes on at {second}. If rows are out of order, add a "
            "step column. If ids are reused, pass `columns={'episode': None}`; and if they tell envs "
            "apart, name their column as `'env'` too."
        )
    if not follows_end.any():
        return rows
    paid = int(_is_paid(table, roles, rows.order[1:][follows_end]).sum())
    notes.append(
        f"Dropped {counted(int(follows_end.sum()), 'row')} logged after an episode had ended"
        + (f", and the {counted(paid, 'reward')} in them." if paid else ".")
    )
    return rows.take(np.append(True, ~follows_end))
