"""From named columns with a step in each row to a log. Every flat format is read through here."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tfrnnpolicy.data import boundaries
from tfrnnpolicy.data.log import Column, Log, count_rows, counted, marked, take_rows
from tfrnnpolicy.data.readers import grouping
from tfrnnpolicy.data.readers.names import USUAL_NAMES, Selection, assign_roles, used
from tfrnnpolicy.data.readers.source import Request

_FLAGS = ("terminated", "truncated", "done", "episode_start")
_BOUNDARIES = {*_FLAGS, "episode", "step"}


class Table(abc.ABC):
    """Columns that are decoded only when asked for, so that a fault in an unused one does no harm."""

    names: Sequence[str]
    # Names the episode of a row, once the columns that show it have been read.
    episode_of: Callable[[int], Any] | None = None

    @abc.abstractmethod
    def count(self, name: str) -> int:
        """The number of rows, going by this column. Any column of another length is an error from now on."""

    @abc.abstractmethod
    def column(self, name: str, rows: np.ndarray | None = None) -> Column:
        """A column's values, in all rows or the given ones."""

    def labels(self, name: str) -> np.ndarray:
        """A column of episode ids, which may be text."""
        return np.asarray(self.column(name))

    def blank(self, name: str, rows: np.ndarray) -> np.ndarray:
        """Which of these rows have no value in a column."""
        return np.zeros(len(rows), bool)

    def place(self, row: int) -> str:
        """How a user finds a row in the file."""
        return f"row {row}"

    def locate(self, row: int) -> str:
        """A row's episode, if that is known by now, and its place."""
        return f"episode {self.episode_of(row)}, {self.place(row)}" if self.episode_of else self.place(row)


class ArrayTable(Table):
    """Named arrays whose shapes are known before they are loaded."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], load: Callable[[str], np.ndarray]) -> None:
        self.names, self.load = list(shapes), load
        self._rows = {name: range(shape[0] if shape else 0) for name, shape in shapes.items()}
        self._counted: dict[str, range] = {}

    def count(self, name: str) -> int:
        self._counted = {name: self._rows[name]}
        return len(self._rows[name])

    def column(self, name: str, rows: np.ndarray | None = None) -> Column:
        count_rows({**self._counted, name: self._rows[name]})
        return self.load(name) if rows is None else self.load(name)[rows]


def read_table(table: Table, request: Request, *, sort_ids: bool = True, agent: str | None = None) -> Log:
    """Finds each role's columns, and puts the rows in episode order.

    Args:
        table: The columns.
        request: What the user asked for.
        sort_ids: Whether episodes come in the order of their ids, or else of their first rows.
        agent: A column that tells apart trajectories with the same episode id.
    """
    roles = assign_roles(table.names, request.columns)
    _check_roles(roles, table, request)
    notes = _notes_on_columns(roles, table.names, agent)
    count = table.count(next(used(roles["action"])))
    if not count:
        raise ValueError("The file has the columns of a log and no rows: expected at least one step.")
    log = Log(None, None, None, notes=notes)
    order = _add_ends(log, table, roles, count, sort_ids, agent)
    count = count if order is None else len(order)
    last = np.flatnonzero(boundaries.mark_ends(log, count, request.time_limit))
    if table.episode_of is None:
        table.episode_of = last.searchsorted
    log.where = table.locate if order is None else lambda row: table.locate(int(order[row]))

    log.observations, log.actions = (_select(table, roles[role], order) for role in ("observation", "action"))
    log.rewards = _select(table, roles["reward"], order) if "reward" in roles else np.zeros(count, np.float32)
    if "action_mask" in roles:
        log.action_mask = _select(table, roles["action_mask"], order)
    if "next_observation" in roles:
        _add_finals(log, table, roles["next_observation"], last, last if order is None else order[last])
    return log


def _add_ends(
    log: Log, table: Table, roles: Mapping[str, Selection], count: int, sort_ids: bool, agent: str | None
) -> np.ndarray | None:
    """Fills in the log's flags and ends. Returns the rows in episode order, or None if they already are."""
    ids = table.labels(roles["episode"]) if "episode" in roles else None
    if ids is not None:
        if ids.size != count:
            raise ValueError(
                f"`{roles['episode']}` has shape {list(ids.shape)}: expected one id for each step."
            )
        ids = ids.reshape(count)
        table.episode_of = ids.__getitem__
    flags = {
        role: boundaries.flags(roles[role], table.column(roles[role]), table.locate)
        for role in _FLAGS
        if role in roles
    }
    log.terminated, log.truncated = _two_flags(flags)
    steps = order = None
    if "step" in roles:
        steps = grouping.step_numbers(roles["step"], table.column(roles["step"]), table.locate)
    if ids is not None:
        keys = grouping.episode_keys(ids, None if agent is None else table.labels(agent), sort_ids)
        over = np.any([np.zeros(count, bool), *(flags[role] for role in flags if role != "episode_start")], 0)
        order, log.ends = grouping.by_episode(keys, steps, over, table.locate, log.notes)
    elif "episode_start" in flags:
        # Only a list of returns shows that the last episode was played to its end.
        log.ends = np.append(flags["episode_start"][1:], "episode_returns" in table.names)
    elif steps is not None:
        log.ends = grouping.by_restart(steps, table.locate)
    if order is not None:
        log.terminated, log.truncated = take_rows((log.terminated, log.truncated), order)
    return order


def _check_roles(roles: Mapping[str, Selection], table: Table, request: Request) -> None:
    has = f"The file has {list(table.names)!s:.400}."
    for role in ("observation", "action", "reward"):
        if role not in roles and not (role == "reward" and role in request.columns):
            without = ", or give None for a log without rewards" if role == "reward" else ""
            raise ValueError(
                f"There is no {role} column: expected one named {' or '.join(USUAL_NAMES[role])}. {has} "
                f"Name it with `columns={{{role!r}: ...}}`{without}."
            )
    if not (_BOUNDARIES & {*roles, *request.columns} or request.time_limit):
        raise ValueError(
            "No column shows where episodes end: expected terminated, truncated, done, episode, "
            f"episode_start or step. {has} Name one in `columns=`, pass `time_limit=`, or pass "
            "`columns={'episode': None}` if the file is one episode."
        )


def _notes_on_columns(roles: Mapping[str, Selection], names: Sequence[str], agent: str | None) -> list[str]:
    notes = [
        f"Read the {role} from the columns {selection!s:.300}, in that order."
        for role in ("observation", "action")
        if isinstance(selection := roles[role], list)
        and not all(name.rstrip("]) ")[-1:].isdigit() for name in selection)
    ]
    if "reward" not in roles:
        notes.append("The log has no rewards, so all are 0.")
    taken = {*used(roles), agent}
    unused = [name for name in names if name and name not in taken]
    if unused:
        notes.append(f"Ignored {counted(len(unused), 'column')}: {', '.join(unused):.300}.")
    return notes


def _two_flags(flags: Mapping[str, np.ndarray]) -> tuple[np.ndarray | None, np.ndarray | None]:
    """`terminated` and `truncated`. `done` means either, so it supplies the one that is missing."""
    terminated, truncated, done = (flags.get(role) for role in ("terminated", "truncated", "done"))
    if done is None:
        return terminated, truncated
    if terminated is None:
        return done if truncated is None else done & ~truncated, truncated
    return terminated, done & ~terminated if truncated is None else truncated | (done & ~terminated)


def _select(table: Table, selection: Selection, rows: np.ndarray | None) -> Column:
    if isinstance(selection, str):
        return table.column(selection, rows)
    if isinstance(selection, dict):
        return {key: _select(table, part, rows) for key, part in selection.items()}
    parts = []
    for name in selection:
        part = table.column(name, rows)
        if not isinstance(part, np.ndarray) or part.dtype.kind not in "biuf":
            raise ValueError(
                f"The column {name!r} does not hold the same count of numbers in every row, so it cannot "
                "be part of one vector. Give it a key of its own in `columns=`."
            )
        parts.append(part.reshape(len(part), int(np.prod(part.shape[1:]))))
    return np.concatenate(parts, axis=1)


def _add_finals(log: Log, table: Table, selection: Selection, last: np.ndarray, rows: np.ndarray) -> None:
    """Reads the next observation of each episode's last step, which is row `rows` of the file."""
    known = ~np.all([table.blank(name, rows) for name in used(selection)], axis=0)
    if not known.any():
        return
    finals = _select(table, selection, rows[known])
    if known.all() and _are_next_starts(finals, log.observations, last):
        log.notes.append(
            "Dropped the final observations: each is the first of the next episode, as after a reset."
        )
    else:
        log.final_steps, log.final_observations = last[known], finals


def _are_next_starts(finals: Column, observations: Column, last: np.ndarray) -> bool:
    """A self-resetting env logs the next episode's start. If starts can repeat, a match proves nothing."""
    if not (isinstance(finals, np.ndarray) and isinstance(observations, np.ndarray)) or len(last) < 3:
        return False
    starts = observations[marked(len(observations), last[:-1] + 1)]
    if starts.dtype.kind != "f" or not np.array_equal(finals[:-1], starts):
        return False
    return bool((starts != np.rint(starts)).any()) and len(np.unique(starts, axis=0)) == len(starts)
