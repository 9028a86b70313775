"""Decides where a log's episodes end, and whether each was terminated or truncated.

It weighs the log's marks, its next observations and the time limit.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfrnnpolicy._internal.wording import counted, errors_in
from tfrnnpolicy.data.store import Store, offsets_of
from tfrnnpolicy.logs.columns import (
    Column,
    as_flags,
    count_rows,
    equal_rows,
    marked,
    or_false,
    take_rows,
)
from tfrnnpolicy.logs.log import EndMarks, Finals, Log

_ROWS_AT_ONCE = 1024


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
    is_last = np.any([or_false(mark, count) for mark in kinds], 0)
    is_last[-1] = True
    if time_limit and marks.last_steps is None and marks.truncated is None:
        is_last[_steps_at_limit(np.flatnonzero(is_last), time_limit)] = True
    return is_last


def _labelled(
    log: Log, marks: EndMarks, time_limit: int | None, likely_limit: int
) -> tuple[np.ndarray, np.ndarray]:
    """New arrays `terminated` and `truncated`, `[N]`, of which each last step has one or both."""
    count, where, notes = _count(log), log.locate, log.notes
    terminated, truncated = (or_false(flag, count).copy() for flag in (marks.terminated, marks.truncated))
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
        ends = marked(count, jumps) | or_false(marks.last_steps, count)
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
