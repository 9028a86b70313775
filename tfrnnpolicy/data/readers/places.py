"""Reading the columns that say where a table's rows belong: ids, flags, step numbers and times."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from tfrnnpolicy.data import boundaries
from tfrnnpolicy.data.log import counted
from tfrnnpolicy.data.readers import times as time_column
from tfrnnpolicy.data.readers.roles import Selection, used
from tfrnnpolicy.data.readers.source import Request, natural_key
from tfrnnpolicy.data.readers.tables import Table

FLAGS = ("terminated", "truncated", "done", "episode_end", "is_last", "episode_start")


class Places:
    """Arrays `[N]` in the table's own order, where N is `count`.

    Attributes:
        has_ids: Whether the table says which episode each row is in.
        streams: Equal within the rows of one env and agent.
        keys: Equal within a trajectory, or without ids within a stream. They sort those.
        lacks_action: True on rows without an action, which may hold a final observation.
        flags: Those of `FLAGS` that the table has, by role.
    """

    def __init__(
        self, table: Table, roles: Mapping[str, Selection], count: int, request: Request, notes: list[str]
    ):
        self.table, self.roles, self.count, self.request, self.notes = table, roles, count, request, notes
        self.has_ids = table.ends is not None or "episode" in roles
        self.streams = self._stream_numbers()
        self.keys = self._episode_keys() * (self.streams.max() + 1) + self.streams
        self.lacks_action = np.all([table.blank(name) for name in used(roles["action"])], 0)
        self.flags = self._read_flags()

    def _stream_numbers(self) -> np.ndarray:
        """A number for each row that tells apart the envs and agents whose steps are logged side by side."""
        table, streams = self.table, np.zeros(self.count, np.int64)
        names = [name for name in (*used(self.roles.get("env")), "agent_index") if name in table.names]
        for name in names if table.ends is None else ():
            labels, numbers = np.unique(self._labels(name, "an env's number"), return_inverse=True)
            if len(labels) > 1 and not self.has_ids and name == self.roles.get("env"):
                self.notes.append(f"Took {name!r} to tell apart {len(labels):,} envs that ran side by side.")
            streams = streams * len(labels) + numbers
        return streams

    def _labels(self, name: str, expected: str) -> np.ndarray:
        self._refuse_blanks(name, self.table.blank(name), expected)
        labels = self.table.labels(name)
        if labels.size != self.count:
            raise ValueError(f"`{name}` has shape {list(labels.shape)}: expected {expected} for each step.")
        return labels.reshape(self.count)

    def _refuse_blanks(self, name: str, blank: np.ndarray, expected: str) -> None:
        """`missing` cannot help here, since a row's place decides what would fill it."""
        if blank.any():
            raise ValueError(
                f"The column {name!r} is empty at {self.table.place(int(blank.argmax()))}: expected "
                f"{expected} in every row. Fill it in, or remove the row."
            )

    def _episode_keys(self) -> np.ndarray:
        """A number for each row that is equal within a trajectory, and sorts the trajectories."""
        table = self.table
        if table.ends is not None:
            return np.cumsum(table.ends) - table.ends
        if "episode" not in self.roles:
            return np.zeros(self.count, np.int64)
        name = self.roles["episode"]
        ids = self._labels(name, "an episode id")
        table.episode_of = ids.__getitem__
        labels, first_rows, keys = np.unique(ids, return_index=True, return_inverse=True)
        if name == "eps_id":  # RLlib draws them at random, so their order means nothing
            keys = first_rows[keys]
        elif ids.dtype.kind not in "biuf":
            keys = np.argsort(sorted(range(len(labels)), key=lambda i: natural_key(str(labels[i]))))[keys]
        return keys

    def _known(self, name: str) -> np.ndarray | None:
        """The rows in which a column must have a value: a row with only a final observation may lack it."""
        if not self.lacks_action.any():
            return None
        return np.flatnonzero(~(self.lacks_action & self.table.blank(name)))

    def _read_flags(self) -> dict[str, np.ndarray]:
        flags = {}
        for role in filter(self.roles.__contains__, FLAGS):
            name, flags[role] = self.roles[role], np.zeros(self.count, bool)
            known = self._known(name)
            if self.request.missing != "error" and (blank := self.table.blank(name)).any():
                known = np.flatnonzero(~blank)
                self.notes.append(f"Took {counted(int(blank.sum()), 'empty cell')} of {name!r} as false.")
                if not len(known):
                    continue
            found = boundaries.flags(name, self.table.column(name, known), self.table.locator(known))
            flags[role][slice(None) if known is None else known] = found
        return flags

    def step_numbers(self) -> np.ndarray | None:
        """`[N]`, with infinity for a final observation that has no number."""
        if "step" not in self.roles:
            return None
        name, table = self.roles["step"], self.table
        self._refuse_blanks(name, table.blank(name) & ~self.lacks_action, "the step's number")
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
        steps = np.full(self.count, np.inf)
        steps[known] = given.reshape(-1)
        return steps

    def times(self) -> np.ndarray | None:
        """`[N]`. A column that was only found by its name may be a feature, so it must look like a clock."""
        request = self.request
        is_asked = "time" in request.columns or request.max_gap is not None or request.time_format is not None
        if "time" not in self.roles:
            if request.max_gap is not None or request.time_format is not None:
                raise ValueError(
                    "`max_gap` and `time_format` need times. Name them: `columns={'time': ...}`."
                )
            return None
        is_needed = is_asked or not (
            self.has_ids or self.flags or {"step", "next_observation"} & {*self.roles}
        )
        names = list(used(self.roles["time"]))
        try:
            labels, *others = (self._labels(name, "a time") for name in names)
            for other in others:
                labels = labels.astype("T") + " " + other.astype("T")
            times, is_clock = time_column.read_times(
                " ".join(names), labels, request.time_format, self.table.locate
            )
        except ValueError as error:
            if is_needed:
                raise
            self.notes.append(f"Ignored the times: {error}")
            return None
        return times if is_clock or is_needed else None
