"""Sorting a table's rows into episodes, by all that it shows: ids, flags, step numbers and times."""

from __future__ import annotations

import re

import numpy as np

from tfrnnpolicy.data import boundaries
from tfrnnpolicy.data.log import counted, equal_rows
from tfrnnpolicy.data.readers import times as time_column
from tfrnnpolicy.data.readers.places import Places
from tfrnnpolicy.data.readers.roles import used
from tfrnnpolicy.data.readers.rows import Rows

_LIKE_AN_END = re.compile(
    r"done|termina|trunc|time_?out|game_?over|(?<![a-z])(end|ended|finished)(?![a-z])", re.I
)


class Ordering:
    """Puts a table's rows in order, and finds where its episodes end.

    Attributes:
        rows: The result.
        has_ids: Whether the table says which episode each row is in.
        has_ends: Whether anything but flags shows ends.
        flags: Which of "terminated" and "truncated" the table tells.
        is_timed: Whether time alone orders the rows, as one process.
        start_time: The earliest time, or 0 without times.
    """

    def __init__(self, places: Places):
        self.places, self.table, self.roles, self.notes = places, places.table, places.roles, places.notes
        self.rows = Rows.of(places.count)
        self.has_ids = self.has_ends = places.has_ids
        steps, times = places.step_numbers(), places.times()
        counter = times if steps is None else steps
        keys = self._sort(counter, is_time=steps is None)
        self._apply_flags()
        self.is_timed = times is not None and steps is None and not (self.has_ends or places.flags)
        self.start_time = 0.0 if times is None else float(times.min())
        if counter is not None:
            self._drop_repeats(keys, counter, must_differ=steps is not None or self.is_timed)
        self._mark_ends(keys, steps, times)
        self._take_final_rows()
        if self.has_ids:
            self._drop_rows_after_ends()
        del self.places  # its arrays would otherwise stay in memory beside the observations

    def doubt(self, unused: list[str]) -> None:
        """Notes each unused column that looks like an end flag, and is set where no episode ends."""
        for name in filter(_LIKE_AN_END.search, unused):
            try:
                flags = boundaries.flags(name, self.table.column(name, self.rows.order), self.table.locate)
            except ValueError:
                continue
            if stray := int((flags & ~self.rows.is_last).sum()):
                self.notes.append(
                    f"The column {name!r} looks like an end flag, and is set at {counted(stray, 'step')} "
                    f"inside episodes. If it is one, pass `columns={{'episode_end': {name!r}}}`."
                )

    def _apply_flags(self) -> None:
        rows = self.rows
        flags = {role: flag[rows.order] for role, flag in self.places.flags.items()}
        terminated, truncated, done = (flags.get(role) for role in ("terminated", "truncated", "done"))
        if done is not None:  # it means either, and so supplies the one that is missing
            if terminated is None:
                terminated = done if truncated is None else done & ~truncated
            else:
                truncated = (done & ~terminated) | (False if truncated is None else truncated)
        # Where a column or the layout marks every end, a flag elsewhere ends nothing.
        sure = flags.get("episode_end", flags.get("is_last", self.table.ends))
        if sure is not None:
            self.has_ends = True
            rows.ends = sure | (False if self.table.ends is None else self.table.ends)
            self._note_stray_flags([terminated, truncated])
            if terminated is not None:
                terminated = terminated & rows.ends
                truncated = rows.ends & (~terminated if truncated is None else truncated | ~terminated)
        self.flags = {
            name for name, flag in (("terminated", terminated), ("truncated", truncated)) if flag is not None
        }
        for name, flag in (("terminated", terminated), ("truncated", truncated)):
            if flag is not None:
                setattr(rows, name, flag)

    def _note_stray_flags(self, flags: list[np.ndarray | None]) -> None:
        """Some writers set a flag early and leave it on. One that goes off again may be an end."""
        over = np.any([flag for flag in (*flags, np.zeros(len(self.rows), bool)) if flag is not None], 0)
        stray = over[:-1] & ~over[1:] & ~self.rows.ends[:-1]
        if stray.any():
            first = self.table.locate(int(self.rows.order[stray.argmax()]))
            self.notes.append(
                f"An end flag is set inside an episode at {counted(int(stray.sum()), 'step')}, the first at "
                f"{first}. Check that no two episodes were logged as one."
            )

    def _sort(self, counter: np.ndarray | None, *, is_time: bool) -> np.ndarray:
        """Orders the rows by trajectory, and then by `counter`. Returns the trajectory of each table row."""
        rows, keys = self.rows, self.places.keys
        restarts = None if counter is None or self.has_ids else self._restarts(counter, is_time=is_time)
        if restarts is not None:
            self.has_ends = True
            rows.take(np.argsort(restarts, kind="stable"))
            return restarts
        if counter is None:
            rows.take(np.argsort(keys, kind="stable"))
            return keys
        # Rows of equal times keep their order, which is backwards in a file that has the newest first.
        is_backwards = (counter[1:] <= counter[:-1]).all() and counter[-1] < counter[0]
        rows.take(np.lexsort((-rows.order if is_backwards else rows.order, counter, keys)))
        if is_time and (np.diff(rows.order) != 1).any():
            self.notes.append("Sorted the rows by time.")
        return keys

    def _mark_ends(self, keys: np.ndarray, steps: np.ndarray | None, times: np.ndarray | None) -> None:
        rows = self.rows
        # Without ids, an env's last row is only where the recording stopped.
        stops = (np.diff(self.places.streams[rows.order]) != 0) & (not self.has_ids)
        rows.cuts[:-1] |= stops
        rows.ends[:-1] |= (np.diff(keys[rows.order]) != 0) & ~stops
        rows.ends[-1] |= self.has_ids
        if "episode_start" in self.places.flags:
            self.has_ends = True
            rows.ends[:-1] |= self.places.flags["episode_start"][rows.order[1:]]
            # Only a list of returns shows that the last episode was played to its end.
            rows.ends[-1] |= "episode_returns" in self.table.names
        inside, where = ~rows.is_last[:-1], self.table.locator(rows.order)
        if steps is not None:
            self._note_skipped_steps(np.diff(steps[rows.order]), inside)
        if times is not None:
            strides, may_guess = np.diff(times[rows.order]), not self.has_ids and steps is None
            rows.cuts[:-1] |= time_column.gaps(
                strides, inside, self.places.request.max_gap, may_guess, where, self.notes
            )

    def _restarts(self, counter: np.ndarray, *, is_time: bool) -> np.ndarray | None:
        """Without ids, an episode ends where the count starts again. Each row's episode, if it ever does."""
        order = np.argsort(self.places.streams, kind="stable")
        counter, goes_on = counter[order], np.diff(self.places.streams[order]) == 0
        falls = goes_on & (counter[1:] <= counter[:-1])
        disordered = falls & (counter[1:] != counter.min())
        if is_time:
            is_stopwatch = (
                not disordered.any() and 0 <= counter[0] == counter.min() < time_column.CLOCK_NUMBERS
            )
            falls &= is_stopwatch and (falls & (counter[1:] < counter[:-1])).any()
        elif disordered.any():
            row = int(disordered.argmax())
            raise ValueError(
                f"The step number goes from {counter[row]} to {counter[row + 1]} at "
                f"{self.table.locate(int(order[row + 1]))}: expected it to rise or start again at "
                f"{counter.min()}. In `columns=`, name the column of the 'episode', or of the 'env' if "
                "several ran side by side. If the rows are one run, "
                f"pass `columns={{'time': {self.roles['step']!r}}}`."
            )
        episodes = np.zeros(len(order), np.int64)
        episodes[order[1:]] = np.cumsum(falls | ~goes_on)
        return episodes if falls.any() else None

    def _drop_repeats(self, keys: np.ndarray, counter: np.ndarray, *, must_differ: bool) -> None:
        order, table = self.rows.order, self.table
        again = np.flatnonzero(
            (keys[order[1:]] == keys[order[:-1]]) & (counter[order[1:]] == counter[order[:-1]])
        )
        # Where most rows share their time with another, the clock is only coarser than the steps.
        if not len(again) or (not must_differ and 2 * len(again) >= len(order)):
            return
        same = np.ones(len(again), bool)
        for name in used({role: self.roles.get(role) for role in ("observation", "action", "reward")}):
            blank = table.blank(name)
            same &= blank[order[again]] == blank[order[again + 1]]
            if (both := same & ~blank[order[again]]).any():
                same[both] = equal_rows(*(table.column(name, order[again[both] + step]) for step in (0, 1)))
        if must_differ and not same.all():
            first, second = map(table.locate, order[again[same.argmin()] + np.arange(2)].tolist())
            remedy = (
                " If clocks were put back, give the times with their UTC offset." if self.is_timed else ""
            )
            raise ValueError(
                f"The same {'time' if self.is_timed else 'step'} is logged at {first} and at {second}, with "
                "other values: expected it once. Remove one, or give each trajectory its own episode "
                f"id.{remedy}"
            )
        if same.any():
            first = table.locate(int(order[again[same][0] + 1]))
            self.notes.append(f"Dropped {counted(int(same.sum()), 'repeated row')}, the first at {first}.")
            self.rows.take(np.delete(np.arange(len(order)), again[same]))

    def _note_skipped_steps(self, strides: np.ndarray, inside: np.ndarray) -> None:
        gaps = inside & (strides > 1) & np.isfinite(strides)
        # Where every stride is the same, the column is a clock or counts the steps of several envs.
        if gaps.any() and len(np.unique(strides[inside & np.isfinite(strides)])) > 1 - (gaps.sum() == 1):
            first = self.table.locate(int(self.rows.order[gaps.argmax() + 1]))
            self.notes.append(
                f"Step numbers have {counted(int(gaps.sum()), 'gap')}, the first before {first}. The steps "
                "on either side were taken as consecutive."
            )

    def _take_final_rows(self) -> None:
        rows = self.rows
        only_observed = self.places.lacks_action[rows.order]
        for name in used(self.roles.get("reward")) if only_observed.any() else ():
            only_observed &= self.table.blank(name)[rows.order]
        # Such a row may follow the one with the end flag, and then takes that over.
        flagged = np.flatnonzero(
            only_observed[1:] & (rows.terminated | rows.truncated)[:-1] & ~rows.ends[:-1]
        )
        for flag in (rows.terminated, rows.truncated):
            flag[flagged + 1], flag[flagged] = flag[flagged], False
        only_observed &= rows.is_last
        if "is_last" in self.places.flags and "next_observation" not in self.roles:
            only_observed |= self.places.flags["is_last"][rows.order]
        rows.make_final(only_observed)
        if not len(rows):
            raise ValueError("No row holds a step: each has only a final observation.")

    def _drop_rows_after_ends(self) -> None:
        rows = self.rows
        over = rows.terminated | rows.truncated
        follows_end = over[:-1] & ~rows.ends[:-1]
        if (resumed := follows_end & ~over[1:]).any():
            first, second = map(self.table.locate, rows.order[resumed.argmax() + np.arange(2)].tolist())
            raise ValueError(
                f"A flag ends {first}, and the same id goes on at {second}. If rows are out of order, add a "
                "step column. If ids are reused, pass `columns={'episode': None}`; and if they tell envs "
                "apart, name their column as `'env'` too."
            )
        if follows_end.any():
            self.notes.append(
                f"Dropped {counted(int(follows_end.sum()), 'row')} logged after an episode had ended."
            )
            rows.take(np.append(True, ~follows_end))
