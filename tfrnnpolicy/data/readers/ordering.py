"""Sorting a table's rows into episodes, by all that it shows: ids, flags, step numbers and times."""

from __future__ import annotations

import re
from collections.abc import Mapping

import numpy as np

from tfrnnpolicy.data import boundaries
from tfrnnpolicy.data.log import counted, equal_rows
from tfrnnpolicy.data.readers import times as time_column
from tfrnnpolicy.data.readers.roles import Selection, used
from tfrnnpolicy.data.readers.rows import Rows
from tfrnnpolicy.data.readers.source import Request, natural_key
from tfrnnpolicy.data.readers.tables import Table

FLAGS = ("terminated", "truncated", "done", "episode_end", "is_last", "episode_start")
_LIKE_AN_END = re.compile(
    r"done|termina|trunc|time_?out|game_?over|(?<![a-z])(end|ended|finished)(?![a-z])", re.I
)


class Ordering:
    """Reads the columns that say where a table's rows belong.

    Attributes:
        rows: The result.
        has_ids: Whether the table says which episode each row is in.
        has_ends: Whether anything but flags shows ends.
        flags: Which of "terminated" and "truncated" the table tells.
        is_timed: Whether time alone orders the rows, as one process.
    """

    def __init__(
        self, table: Table, roles: Mapping[str, Selection], count: int, request: Request, notes: list[str]
    ):
        self.table, self.roles, self.request, self.notes = table, roles, request, notes
        self.rows = Rows.of(count)
        self.has_ids = table.ends is not None or "episode" in roles
        self.has_ends = self.has_ids
        self.is_timed = False
        self._keys = self._episode_keys(count)
        self._lacks_action = np.all([table.blank(name) for name in used(roles["action"])], 0)
        self._read_flags()
        self._sort()
        self._take_final_rows()
        if self.has_ids:
            self._drop_rows_after_ends()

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

    def _episode_keys(self, count: int) -> np.ndarray:
        """A number for each row that is equal within a trajectory, and sorts the trajectories."""
        table = self.table
        if table.ends is not None:
            return np.cumsum(table.ends) - table.ends
        if "episode" not in self.roles:
            return np.zeros(count, np.int64)
        name = self.roles["episode"]
        ids = table.labels(name)
        if ids.size != count:
            raise ValueError(f"`{name}` has shape {list(ids.shape)}: expected one id for each step.")
        if (blank := table.blank(name)).any():
            raise ValueError(
                f"The column {name!r} is empty at {table.place(int(blank.argmax()))}: expected an episode id "
                "in every row."
            )
        ids = ids.reshape(count)
        table.episode_of = ids.__getitem__
        labels, first_rows, keys = np.unique(ids, return_index=True, return_inverse=True)
        if name == "eps_id":  # RLlib draws them at random, so their order means nothing
            keys = first_rows[keys]
        elif ids.dtype.kind not in "biuf":
            keys = np.argsort(sorted(range(len(labels)), key=lambda i: natural_key(str(labels[i]))))[keys]
        if "agent_index" in table.names:
            agents, agent_keys = np.unique(table.labels("agent_index"), return_inverse=True)
            keys = keys * len(agents) + agent_keys.reshape(count)
        return keys

    def _known(self, name: str) -> np.ndarray | None:
        """The rows in which a column must have a value: a row with only a final observation may lack it."""
        if not self._lacks_action.any():
            return None
        return np.flatnonzero(~(self._lacks_action & self.table.blank(name)))

    def _read_flags(self) -> None:
        rows, flags = self.rows, {}
        for role in filter(self.roles.__contains__, FLAGS):
            name, flags[role] = self.roles[role], np.zeros(len(rows), bool)
            known = self._known(name)
            found = boundaries.flags(name, self.table.column(name, known), self.table.locator(known))
            flags[role][slice(None) if known is None else known] = found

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
            if terminated is not None:
                terminated = terminated & rows.ends
                truncated = rows.ends & (~terminated if truncated is None else truncated | ~terminated)
        self.flags = {
            name for name, flag in (("terminated", terminated), ("truncated", truncated)) if flag is not None
        }
        for name, flag in (("terminated", terminated), ("truncated", truncated)):
            if flag is not None:
                setattr(rows, name, flag)
        self._flags = flags

    def _step_numbers(self) -> np.ndarray | None:
        if "step" not in self.roles:
            return None
        name, table = self.roles["step"], self.table
        known = self._known(name)
        given = np.asarray(table.column(name, known))
        if given.dtype.kind not in "biuf" or given.size != len(given):
            raise ValueError(
                f"`{name}` begins with {given[0]!s:.40}: expected a number in each row. If it holds times, "
                f"pass `columns={{'time': {name!r}}}`, and to ignore it `columns={{'step': None}}`."
            )
        if not np.isfinite(given).all():
            row = int(np.isfinite(given).argmin())
            raise ValueError(
                f"`{name}` holds {given[row]} at {table.locator(known)(row)}: expected the step's number."
            )
        if known is None:
            return given.reshape(-1).astype(np.int64 if given.dtype.kind != "f" else given.dtype)
        steps = np.full(len(self.rows), np.inf)
        steps[known] = given.reshape(-1)
        return steps

    def _times(self) -> np.ndarray | None:
        """A column that was only found by its name may be a feature, and must then look like a clock."""
        request = self.request
        is_asked = "time" in request.columns or request.max_gap is not None or request.time_format is not None
        if "time" not in self.roles:
            if request.max_gap is not None or request.time_format is not None:
                raise ValueError(
                    "`max_gap` and `time_format` need times. Name them: `columns={'time': ...}`."
                )
            return None
        is_needed = is_asked or not (
            self.has_ids or self._flags or {"step", "next_observation"} & {*self.roles}
        )
        name = self.roles["time"]
        try:
            times, is_clock = time_column.read_times(
                name, self.table.labels(name), request.time_format, self.table.locate
            )
        except ValueError as error:
            if is_needed:
                raise
            self.notes.append(f"Ignored the times: {error}")
            return None
        return times if is_clock or is_needed else None

    def _sort(self) -> None:
        rows, keys = self.rows, self._keys
        steps, times = self._step_numbers(), self._times()
        counter = steps if steps is not None else times
        if counter is not None and not self.has_ids and self._restarts(counter, is_time=steps is None):
            self.has_ends = True
            keys = np.append(0, np.cumsum(counter[1:] <= counter[:-1]))
        elif counter is not None or self.has_ids:
            # Rows of equal times keep their order, which is backwards in a file that has the newest first.
            is_backwards = (
                counter is not None and (counter[1:] <= counter[:-1]).all() and counter[-1] < counter[0]
            )
            ties = -rows.order if is_backwards else rows.order
            order = np.lexsort((ties, keys) if counter is None else (ties, counter, keys))
            if steps is None and times is not None and (np.diff(order) != 1).any():
                self.notes.append("Sorted the rows by time.")
            rows.take(order)
        self.is_timed = times is not None and not (self.has_ends or self._flags or steps is not None)

        if counter is not None:
            self._drop_repeats(keys, counter, must_differ=steps is not None or self.is_timed)
        changes = np.diff(keys[rows.order]) != 0
        rows.ends[:-1] |= changes
        rows.ends[-1] |= self.has_ids
        if "episode_start" in self._flags:
            self.has_ends = True
            rows.ends[:-1] |= self._flags["episode_start"][rows.order[1:]]
            # Only a list of returns shows that the last episode was played to its end.
            rows.ends[-1] |= "episode_returns" in self.table.names
        inside, where = ~rows.is_last[:-1], self.table.locator(rows.order)
        if steps is not None:
            self._note_skipped_steps(np.diff(steps[rows.order]), inside)
        if times is not None:
            strides, may_guess = np.diff(times[rows.order]), not self.has_ids and steps is None
            rows.cuts[:-1] |= time_column.gaps(
                strides, inside, self.request.max_gap, may_guess, where, self.notes
            )

    def _restarts(self, counter: np.ndarray, *, is_time: bool) -> bool:
        """Without ids, an episode ends where the count starts again."""
        falls = counter[1:] <= counter[:-1]
        disordered = falls & (counter[1:] != counter.min())
        if is_time:
            return bool(
                not disordered.any()
                and 0 <= counter[0] == counter.min() < 1e8
                and (counter[1:] < counter[:-1]).any()
            )
        if disordered.any():
            row = int(disordered.argmax())
            raise ValueError(
                f"The step number goes from {counter[row]} to {counter[row + 1]} at "
                f"{self.table.locate(row + 1)}: expected it to rise or start again at {counter.min()}. Rows "
                "out of order need an episode column; or if they are one run, pass "
                f"`columns={{'time': {self.roles['step']!r}}}`."
            )
        return bool(falls.any())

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
        only_observed = self._lacks_action[rows.order]
        for name in used(self.roles.get("reward")) if only_observed.any() else ():
            only_observed &= self.table.blank(name)[rows.order]
        # Such a row may follow the one with the end flag, and then takes that over.
        flagged = np.flatnonzero(
            only_observed[1:] & (rows.terminated | rows.truncated)[:-1] & ~rows.ends[:-1]
        )
        for flag in (rows.terminated, rows.truncated):
            flag[flagged + 1], flag[flagged] = flag[flagged], False
        only_observed &= rows.is_last
        if "is_last" in self._flags and "next_observation" not in self.roles:
            only_observed |= self._flags["is_last"][rows.order]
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
                "step "
                "column. If ids are reused, pass `columns={'episode': None}`."
            )
        if follows_end.any():
            self.notes.append(
                f"Dropped {counted(int(follows_end.sum()), 'row')} logged after an episode had ended."
            )
            rows.take(np.append(True, ~follows_end))
