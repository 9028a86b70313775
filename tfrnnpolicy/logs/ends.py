"""Decides where a log's episodes end, and whether each was terminated or truncated.

1. `mark_rows` gathers what a table shows of its ends. Formats with a fixed layout state their marks.
   A row that is then dropped, for a missing value or reward, leaves a mark of its own in `Rows`.
2. `decide_ends` weighs a log's marks, its next observations and the time limit.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfrnnpolicy._internal.wording import counted, errors_in
from tfrnnpolicy.data.store import Store, offsets_of
from tfrnnpolicy.logs.columns import Column, Where, as_flags, count_rows, equal_rows, marked, take_rows
from tfrnnpolicy.logs.log import EndMarks, Finals, Log
from tfrnnpolicy.logs.order import Order
from tfrnnpolicy.logs.roles import Roles, used
from tfrnnpolicy.logs.row_keys import RowKeys
from tfrnnpolicy.logs.rows import Rows
from tfrnnpolicy.logs.tables import Table

_ROWS_AT_ONCE = 1024
# In a log that was written at a fixed rate, a step this many intervals long has lost a row.
_LOST_ROW = 1.5
_LONG_PAUSE = 10
_LIKE_AN_END = re.compile(
    r"done|termina|trunc|time_?out|game_?over|(?<![a-z])(end|ended|finished)(?![a-z])", re.I
)


# 1. What a table shows.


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
    last_steps = np.append(changes_trajectory & ~recording_stops, keys.has_ids) | _or_false(
        explicit_ends, count
    )
    if "episode_start" in flags:
        # Only a list of returns shows that the last episode was played to its end.
        last_steps |= np.append(flags["episode_start"][1:], "episode_returns" in table.names)
    rows = Rows(
        order.rows,
        last_steps,
        gaps=np.append(recording_stops, False),
        terminated=_or_false(terminated, count),
        truncated=_or_false(truncated, count),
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
        return done & ~_or_false(truncated, len(done)), truncated
    return terminated, (done & ~terminated) | _or_false(truncated, len(done))


def _or_false(flags: np.ndarray | None, count: int) -> np.ndarray:
    return np.zeros(count, bool) if flags is None else flags


def _note_stray_flags(
    flags: list[np.ndarray | None], last_steps: np.ndarray, where: Where, notes: list[str]
) -> None:
    """Some writers set a flag early and leave it on. One that goes off again may be an end."""
    over = np.any([_or_false(flag, len(last_steps)) for flag in flags], 0)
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


# 2. The decision.


class Ends(NamedTuple):
    """How a log's episodes end. Each last step has one of the flags `[N]`, or both."""

    terminated: np.ndarray
    truncated: np.ndarray
    finals: Finals | None


def decide_ends(logs: Sequence[Log], time_limit: int | None) -> list[Ends]:
    """Ends episodes where a log marks it, where its next observations jump, and at the time limit.

    The logs are the files of one load, and a time limit that nobody stated is guessed from all of them.
    """
    # A process runs on past its limit, so `cut_process` cuts it later.
    limits = [None if log.is_timed else time_limit for log in logs]
    marks, lengths = [], []
    for log, limit in zip(logs, limits):
        with errors_in(log.source):
            marks.append(_checked_marks(log, limit))
        lengths.append(np.diff(np.flatnonzero(_is_last(marks[-1], _count(log), limit)), prepend=-1))
    likely_limit = _shared_longest(np.concatenate(lengths))
    decided = []
    for log, own_marks, limit in zip(logs, marks, limits):
        with errors_in(log.source):
            terminated, truncated = _labelled(log, own_marks, limit, likely_limit)
            finals = _finals(log, np.flatnonzero(terminated | truncated))
        if limit == 1 and finals is None and truncated.any():
            log.notes.append(
                "Took each step as terminal, since `time_limit` is 1 and nothing follows a step."
            )
            terminated, truncated = np.ones_like(terminated), np.zeros_like(truncated)
        decided.append(Ends(terminated, truncated, finals))
    return decided


def _count(log: Log) -> int:
    return count_rows({"rewards": log.rewards})


def _checked_marks(log: Log, time_limit: int | None) -> EndMarks:
    terminated, truncated = (
        None if column is None else as_flags(name, column, log.locate)
        for name, column in (("terminated", log.marks.terminated), ("truncated", log.marks.truncated))
    )
    marks = dataclasses.replace(log.marks, terminated=terminated, truncated=truncated)
    return marks if log.next_observations is None else _with_jumps(log, marks, _count(log), time_limit)


def cut_process(store: Store, time_limit: int) -> Store:
    """Cuts the pieces of one process into episodes of at most `time_limit` steps."""
    age = np.arange(store.num_steps) - np.repeat(offsets_of(store.lengths)[:-1], store.lengths)
    return store.cut(np.flatnonzero(age % time_limit == 0))


def _is_last(marks: EndMarks, count: int, time_limit: int | None) -> np.ndarray:
    """`[count]` booleans, true on every episode's last step."""
    kinds = (marks.terminated, marks.truncated, marks.last_steps, marks.gaps)
    is_last = np.any([_or_false(mark, count) for mark in kinds], 0)
    is_last[-1] = True
    if time_limit and marks.last_steps is None and marks.truncated is None:
        is_last[_steps_at_limit(np.flatnonzero(is_last), time_limit)] = True
    return is_last


def _labelled(
    log: Log, marks: EndMarks, time_limit: int | None, likely_limit: int
) -> tuple[np.ndarray, np.ndarray]:
    """New arrays `terminated` and `truncated`, `[N]`, of which each last step has one or both."""
    count, where, notes = _count(log), log.locate, log.notes
    terminated, truncated = (_or_false(flag, count).copy() for flag in (marks.terminated, marks.truncated))
    last = np.flatnonzero(_is_last(marks, count, time_limit))
    lengths = np.diff(last, prepend=-1)
    if time_limit and lengths.max() > time_limit:
        longest = int(lengths.argmax())
        raise ValueError(
            f"The episode that ends at {where(int(last[longest]))} has {lengths[longest]} steps: expected at "
            f"most `time_limit`, {time_limit}. Pass the env's own limit, or none."
        )

    at_limit = lengths == (time_limit or 0)
    if marks.gaps is not None:
        truncated |= marks.gaps & ~terminated
    has_terminated, has_truncated = (
        marks.terminated is not None,
        marks.truncated is not None and not marks.has_one_flag,
    )
    if not (has_terminated or has_truncated) and marks.last_steps is not None:
        # Ends without a reason.
        if not time_limit:
            at_limit = lengths == likely_limit
        terminated[last] = marks.last_steps[last] & ~at_limit & ~truncated[last]
        limited = (
            f", and the {at_limit.sum():,} that have {lengths.max()} steps as truncated"
            if at_limit.any()
            else ""
        )
        advice = "" if time_limit else " Pass `time_limit=` to state the env's limit."
        ended = counted(int(terminated.sum()), "episode")
        notes.append(f"The log does not say why episodes ended: took {ended} as terminated{limited}.{advice}")
    elif has_terminated and has_truncated:
        # Both flags, which are believed.
        at_limit &= ~terminated[last]
    elif time_limit:
        # One flag or none, and a limit that tells the ends apart.
        relabelled = int((terminated | ~truncated)[last[at_limit]].sum())
        terminated[last[at_limit]] = False
        if relabelled:
            notes.append(f"Took {counted(relabelled, 'episode')} of {time_limit} steps as truncated.")
    elif not has_truncated and (suspects := int(((lengths == likely_limit) & terminated[last]).sum())):
        notes.append(
            f"The log has one flag for all ends, read as terminated. If the "
            f"{counted(suspects, 'episode')} of {lengths.max()} steps hit a time limit, pass "
            f"`time_limit={lengths.max()}`."
        )
    unfinished = last[~(terminated[last] | truncated[last] | at_limit)]
    if len(unfinished):
        notes.append(f"Kept {counted(len(unfinished), 'unfinished episode')} as truncated.")
    return terminated, truncated | marked(count, last[at_limit]) | marked(count, unfinished)


def _with_jumps(log: Log, marks: EndMarks, count: int, time_limit: int | None) -> EndMarks:
    """Checks the ends against `next_observations`: within an episode, each is the next step's observation."""
    inside = np.flatnonzero(~_is_last(marks, count, None))
    follows = [
        equal_rows(take_rows(log.next_observations, rows), take_rows(log.observations, rows + 1))
        for rows in np.split(inside, range(_ROWS_AT_ONCE, len(inside), _ROWS_AT_ONCE))
    ]
    jumps = inside[~np.concatenate(follows)]
    if not len(jumps):
        return marks
    found = (
        f"The next observation is not that of the next row at {counted(len(jumps), 'step')}, the first at "
        f"{log.locate(int(jumps[0]))}."
    )
    if marks.has_ids:
        log.notes.append(f"{found} Steps may be missing there.")
    elif 2 * len(jumps) <= len(inside):
        ends = marked(count, jumps) | _or_false(marks.last_steps, count)
        if time_limit and marks.last_steps is None and marks.truncated is None:
            last = np.flatnonzero(ends | _is_last(marks, count, None))
            ends[_steps_at_limit(last, time_limit)] = True
        marks = dataclasses.replace(marks, last_steps=ends)
        log.notes.append(f"{found} Episodes were cut there.")
    elif marks.terminated is None and marks.truncated is None and marks.last_steps is None and not time_limit:
        raise ValueError(
            f"{found} That is most of them, so the rows look shuffled, and a memory needs them in order. Add "
            "episode and step columns; or if they are in order, pass `columns={'next_observation': None, "
            "'episode': None}`."
        )
    else:
        log.notes.append(f"{found} That is most of them, so check that the rows are in order.")
    return marks


def _finals(log: Log, last: np.ndarray) -> Finals | None:
    """The final observations of the episodes that end at the steps `last`, as far as they are known."""
    finals = log.finals
    if log.next_observations is not None:
        finals = Finals(last, take_rows(log.next_observations, last))
    may_reset_itself = log.from_table and not log.is_timed
    if finals and may_reset_itself and _are_next_starts(finals.observations, log.observations, last):
        log.notes.append(
            "Dropped the final observations: each is the first of the next episode, as after a reset."
        )
        return None
    return finals


def _are_next_starts(finals: Column, observations: Column, last: np.ndarray) -> bool:
    """A self-resetting env logs the next episode's start. If starts can repeat, a match proves nothing."""
    if not (isinstance(finals, np.ndarray) and isinstance(observations, np.ndarray)) or len(last) < 3:
        return False
    starts = observations[last[:-1] + 1]
    if starts.dtype.kind != "f" or not np.array_equal(finals[:-1], starts):
        return False
    return bool((starts != np.rint(starts)).any()) and len(np.unique(starts, axis=0)) == len(starts)


def _shared_longest(lengths: np.ndarray) -> int:
    """The greatest length, if several episodes have it, which is the sign of a time limit; else 0."""
    return int(lengths.max()) if (lengths == lengths.max()).sum() > 1 else 0


def _steps_at_limit(last: np.ndarray, time_limit: int) -> np.ndarray:
    """The steps at which a time limit fell due between the flagged ends."""
    lengths = np.diff(last, prepend=-1)
    cuts = (lengths - 1) // time_limit
    nth = np.arange(cuts.sum()) - np.repeat(np.cumsum(cuts) - cuts, cuts) + 1
    return np.repeat(last - lengths, cuts) + nth * time_limit
