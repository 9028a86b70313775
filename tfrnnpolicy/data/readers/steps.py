"""From a table to a log. Every layout is read through here."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from tfrnnpolicy.data.convert import one_hot_to_choices
from tfrnnpolicy.data.log import Column, Log, counted
from tfrnnpolicy.data.readers.ordering import FLAGS, Ordering
from tfrnnpolicy.data.readers.roles import USUAL_NAMES, Selection, assign_roles, is_usual, used
from tfrnnpolicy.data.readers.rows import Rows
from tfrnnpolicy.data.readers.source import Request
from tfrnnpolicy.data.readers.tables import Table
from tfrnnpolicy.spaces.names import Names

_BOUNDARIES = {*FLAGS, "episode", "step", "time", "next_observation"}


def read_table(table: Table, request: Request) -> Log:
    """Finds each role's columns, and puts the rows in episode order."""
    columns = {**table.layout, **request.columns, **({} if request.reward is None else {"reward": None})}
    roles = assign_roles(table.names, columns)
    _check_roles(roles, table, columns)
    count = table.count(next(used(roles["action"])))
    if not count:
        raise ValueError("The file has the columns of a log and no rows: expected at least one step.")
    if not (_BOUNDARIES & {*roles, *columns} or request.time_limit or table.ends is not None):
        raise ValueError(
            "No column shows where episodes end: expected terminated, truncated, done, episode, "
            f"episode_start, step or time. The log has {list(table.names)!s:.400}. Name one in `columns=`, "
            "pass `time_limit=`, "
            "or pass `columns={'episode': None}` if it is one episode."
        )
    notes = list(table.notes)
    ordering = Ordering(table, roles, count, request, notes)
    rows = ordering.rows
    if table.episode_of is None:
        numbers = np.zeros(count, np.int64)
        numbers[rows.final] = numbers[rows.order] = np.cumsum(rows.is_last) - rows.is_last
        table.episode_of = numbers.__getitem__
    cells = _Cells(table, rows, count, request.missing, notes)
    cells.mend(list(used({role: roles.get(role) for role in ("observation", "action", "reward")})))

    if request.reward is not None:
        rewards = _computed_rewards(cells, request)
    elif "reward" in roles:
        rewards = cells.select(roles["reward"], rows.order)
    else:
        rewards = np.zeros(len(rows), np.float32)
        notes.append("The log has no rewards, so all are 0.")

    is_cut = bool(rows.cuts.any()) or ordering.is_timed
    if is_cut:
        rows.cuts[-1] |= not (ordering.has_ends or ordering.flags)
    log = Log(
        cells.select(roles["observation"], rows.order),
        cells.select(roles["action"], rows.order),
        rewards,
        rows.terminated if "terminated" in ordering.flags else None,
        rows.truncated if "truncated" in ordering.flags else None,
        ends=rows.ends if ordering.has_ends else None,
        cuts=rows.cuts if is_cut else None,
        names=_names(roles["observation"], "observation", cells) | _names(roles["action"], "action", cells),
        categorical=set(_single_columns(roles["observation"], "observation")),
        has_ids=ordering.has_ids,
        is_timed=ordering.is_timed,
        from_table=True,
        where=table.locator(rows.order),
        notes=notes,
    )
    if table.has_one_hot_actions:
        log.actions = one_hot_to_choices(log.actions, None, notes)
    if "action_mask" in roles:
        log.action_mask = cells.select(roles["action_mask"], rows.order)
    _add_finals(log, cells, roles)

    taken = {*used(roles), *cells.widths, "agent_index"}
    unused = [name for name in table.names if name and name not in taken]
    ordering.doubt(unused)
    notes += _notes_on_columns(roles, unused)
    return log


class _Cells:
    """Reads the rows that are kept, under the policy for missing values.

    Attributes:
        widths: How many numbers each column that was read holds in a row; None if that varies, or for text.
    """

    def __init__(self, table: Table, rows: Rows, count: int, missing: str, notes: list[str]):
        self.table, self.rows, self.count, self.missing, self.notes = table, rows, count, missing, notes
        self.widths: dict[str, int | None] = {}
        self._sources: dict[str, np.ndarray] = {}  # for each row of the table, the row to read, or -1

    def mend(self, names: list[str]) -> None:
        """Drops the rows in which one of these columns has no value, and cannot be given one."""
        if self.missing == "error":
            return
        lacking = np.any([self.source(name) < 0 for name in names], 0)
        self.rows.final[lacking[self.rows.final]] = -1
        self.drop(lacking[self.rows.order])

    def drop(self, unusable: np.ndarray) -> None:
        if unusable.all():
            raise ValueError("Every row has a missing value. Leave the empty columns out, with `columns=`.")
        if unusable.any():
            self.notes.append(
                f"Dropped {counted(int(unusable.sum()), 'row')} with missing values, and cut there."
            )
            self.rows.drop(unusable)

    def source(self, name: str) -> np.ndarray:
        if name not in self._sources:
            blank, rows = self.table.blank(name), self.rows
            source = self._sources[name] = np.where(blank, -1, np.arange(self.count))
            if self.missing == "previous":
                # Within an episode only, so that no value crosses a reset or an outage.
                stops = ~blank[rows.order] | np.append(True, rows.is_last[:-1])
                latest = np.maximum.accumulate(np.where(stops, np.arange(len(rows)), 0))
                source[rows.order] = source[rows.order[latest]]
                if filled := int((blank & (source >= 0)).sum()):
                    self.notes.append(f"Filled {counted(filled, 'cell')} of {name!r} with the value before.")
        return self._sources[name]

    def column(self, name: str, rows: np.ndarray) -> Column:
        if name in self._sources:
            rows = np.where(self._sources[name][rows] < 0, rows, self._sources[name][rows])
        is_whole = len(rows) == self.count and (rows == np.arange(self.count)).all()
        column = self.table.column(name, None if is_whole else rows)
        is_numbers = isinstance(column, np.ndarray) and column.dtype.kind in "biuf"
        self.widths[name] = column[0].size if is_numbers else None
        return column

    def select(self, selection: Selection, rows: np.ndarray | None) -> Column:
        """The columns of a role, in these rows; or for None, the table's `finals`."""
        if isinstance(selection, dict):
            return {key: self.select(part, rows) for key, part in selection.items()}
        if isinstance(selection, str):
            return self.table.finals(selection) if rows is None else self.column(selection, rows)
        parts = []
        for name in selection:
            part = self.select(name, rows)
            if not isinstance(part, np.ndarray) or part.dtype.kind not in "biuf":
                others = [other for other in selection if other != name]
                raise ValueError(
                    f"The column {name!r} does not hold the same count of numbers in every row, so it cannot "
                    "be part of one vector. In `columns=`, give it a key of its own: "
                    f"{{'numbers': {others!s:.200}, 'other': {name!r}}}."
                )
            parts.append(part.reshape(len(part), -1))
        return np.concatenate(parts, axis=1)


class _Named(Mapping[str, np.ndarray]):
    """The columns in some rows, read when a reward function asks for them. What is missing is NaN."""

    def __init__(self, cells: _Cells, rows: np.ndarray):
        self.cells, self.rows = cells, rows
        self.was_read = False

    def __getitem__(self, name: str) -> np.ndarray:
        cells, self.was_read = self.cells, True
        if name not in cells.table.names:
            raise ValueError(f"`reward` reads {name!r}, and the log has only {list(self)!s:.400}.")
        known = (
            np.ones(len(self.rows), bool) if cells.missing == "error" else cells.source(name)[self.rows] >= 0
        )
        values = np.asarray(cells.column(name, self.rows[known]))
        if values.dtype.kind not in "biuf" and known.all():
            return values
        filled = np.full(
            (len(known), *values.shape[1:]), np.nan, np.float64 if values.dtype.kind in "biuf" else object
        )
        filled[known] = values
        return filled

    def __iter__(self) -> Iterator[str]:
        return iter(self.cells.table.names)

    def __len__(self) -> int:
        return len(self.cells.table.names)


def _computed_rewards(cells: _Cells, request: Request) -> np.ndarray:
    assert request.reward is not None
    rows = cells.rows
    has_no_successor = rows.is_last & (rows.final < 0)
    following = np.where(
        rows.is_last, np.where(has_no_successor, rows.order, rows.final), np.roll(rows.order, -1)
    )
    later = _Named(cells, following)
    given = np.asarray(request.reward(_Named(cells, rows.order), later), np.float64)
    if given.size != len(rows):
        raise ValueError(
            f"`reward` gave shape {list(given.shape)}: expected one number for each of {len(rows)} rows."
        )
    rewards = np.zeros(cells.count)
    rewards[rows.order] = given.reshape(-1)
    if later.was_read:
        rows.make_final(has_no_successor)
        cells.notes.append(
            "The reward needs the next row, so each episode's last row is only its final observation."
        )
    if cells.missing != "error" or not len(rows):
        cells.drop(np.isnan(rewards[rows.order]))
    return rewards[rows.order]


def _add_finals(log: Log, cells: _Cells, roles: Mapping[str, Selection]) -> None:
    table, rows = cells.table, cells.rows
    last = np.flatnonzero(rows.is_last)
    if "next_observation" in roles:
        selection = roles["next_observation"]
        lacks = np.any if cells.missing != "error" else np.all
        known = ~lacks([table.blank(name)[rows.order] for name in used(selection)], 0)
        if known.all():
            log.next_observations = cells.select(selection, rows.order)
        elif known[last].any():
            log.final_steps = last[known[last]]
            log.final_observations = cells.select(selection, rows.order[log.final_steps])
    elif (rows.final >= 0).any():
        log.final_steps = np.flatnonzero(rows.final >= 0)
        log.final_observations = cells.select(roles["observation"], rows.final[log.final_steps])
    elif len(rows) == cells.count and all(
        table.finals(name) is not None for name in used(roles["observation"])
    ):
        log.final_steps, log.final_observations = last, cells.select(roles["observation"], None)


def _names(selection: Selection, path: str, cells: _Cells) -> Names:
    """The names of a role's entries, where its columns have names of their own."""
    if isinstance(selection, dict):
        found = (_names(part, f"{path}/{key}", cells) for key, part in selection.items())
        return {name: part for names in found for name, part in names.items()}
    columns, (role, _, key) = list(used(selection)), path.partition("/")
    if all(is_usual(name, role) for name in columns) or (key and any(key in name for name in columns)):
        return {}
    if isinstance(selection, str) and cells.widths[selection] != 1:
        return {}
    entries = [
        name if cells.widths[name] == 1 else f"{name}[{index}]"
        for name in columns
        for index in range(cells.widths[name] or 0)
    ]
    return {path: {"entries": entries}}


def _single_columns(selection: Selection, path: str) -> Iterator[str]:
    if isinstance(selection, str):
        yield path
    for key, part in selection.items() if isinstance(selection, dict) else ():
        yield from _single_columns(part, f"{path}/{key}")


def _check_roles(roles: Mapping[str, Selection], table: Table, columns: Mapping[str, Selection]) -> None:
    has = f"It has {list(table.names)!s:.400}."
    if not {"observation", "action"} & roles.keys():
        raise ValueError(
            f"The log's layout is unknown: no column is named like an observation or an action. {has} Map "
            "them, "
            "as in `columns={'observation': ['x', 'y'], 'action': 'u', 'reward': 'r', 'episode': 'run'}`."
        )
    for role in ("observation", "action", "reward"):
        if role not in roles and not (role == "reward" and role in columns):
            others = (
                ", compute it with `reward=`, or give None for a log without rewards"
                if role == "reward"
                else ""
            )
            raise ValueError(
                f"There is no {role} column: expected one named {' or '.join(USUAL_NAMES[role])}. {has} "
                f"Name it with `columns={{{role!r}: ...}}`{others}."
            )


def _notes_on_columns(roles: Mapping[str, Selection], unused: list[str]) -> list[str]:
    notes = [
        f"Read the {role} from the columns {selection!s:.300}, in that order."
        for role in ("observation", "action")
        if isinstance(selection := roles[role], list) and not all(is_usual(name, role) for name in selection)
    ]
    return notes + (
        [f"Ignored {counted(len(unused), 'column')}: {', '.join(unused):.300}."] if unused else []
    )
