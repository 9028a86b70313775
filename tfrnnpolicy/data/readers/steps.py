"""From a table to a log. Every layout is read through here."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from tfrnnpolicy.data.convert import one_hot_to_choices
from tfrnnpolicy.data.log import Log, counted
from tfrnnpolicy.data.naming import plain
from tfrnnpolicy.data.readers.ordering import Ordering
from tfrnnpolicy.data.readers.places import FLAGS, Places
from tfrnnpolicy.data.readers.rewards import computed_rewards
from tfrnnpolicy.data.readers.roles import USUAL_NAMES, Selection, assign_roles, is_usual, used
from tfrnnpolicy.data.readers.source import Request
from tfrnnpolicy.data.readers.tables import Table
from tfrnnpolicy.data.readers.values import Values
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
    if not (_BOUNDARIES & {*roles, *columns} or request.settings.time_limit or table.ends is not None):
        raise ValueError(
            "No column shows where episodes end: expected terminated, truncated, done, episode, "
            f"episode_start, step or time. The log has {list(table.names)!s:.400}. Name one in `columns=`, "
            "pass `time_limit=`, or pass `columns={'episode': None}` if it is one episode."
        )
    single = {
        path: name for role in ("observation", "action") for path, name in _single_columns(roles[role], role)
    }
    request.keep_as_text(single)
    notes = list(table.notes)
    ordering = Ordering(Places(table, roles, count, request, notes))
    rows = ordering.rows
    if table.episode_of is None:
        numbers = np.zeros(count, np.min_scalar_type(count))
        numbers[rows.final] = numbers[rows.order] = rows.episodes
        table.episode_of = numbers.__getitem__
    values = Values(table, rows, count, request.missing, notes)
    values.require(
        list(used([roles.get(role) for role in ("observation", "action", "reward", "action_mask")]))
    )

    if request.reward is not None:
        rewards = computed_rewards(values, request.reward)
    elif "reward" in roles:
        rewards = values.select(roles["reward"], rows.order)
    else:
        rewards = np.zeros(len(rows), np.float32)
        notes.append("The log has no rewards, so all are 0.")

    is_cut = bool(rows.cuts.any()) or ordering.is_timed
    if is_cut:
        rows.cuts[-1] |= not (ordering.has_ends or ordering.flags)
    log = Log(
        values.select(roles["observation"], rows.order),
        values.select(roles["action"], rows.order),
        rewards,
        rows.terminated if "terminated" in ordering.flags else None,
        rows.truncated if "truncated" in ordering.flags else None,
        ends=rows.ends if ordering.has_ends else None,
        cuts=rows.cuts if is_cut else None,
        names=_names(roles["observation"], "observation", values) | _names(roles["action"], "action", values),
        categorical=single.keys(),
        has_ids=ordering.has_ids,
        is_timed=ordering.is_timed,
        start_time=ordering.start_time,
        from_table=True,
        where=table.locator(rows.order),
        notes=notes,
    )
    if table.has_one_hot_actions:
        log.actions = one_hot_to_choices(log.actions, None, notes)
    if "action_mask" in roles:
        log.action_mask = values.select(roles["action_mask"], rows.order)
    _add_finals(log, values, roles)

    taken = {*used(roles), *values.widths, "agent_index", "__index_level_0__"}
    unused = [name for name in table.names if name and name not in taken]
    ordering.doubt(unused)
    notes += _notes_on_columns(roles, unused)
    return log


def _add_finals(log: Log, values: Values, roles: Mapping[str, Selection]) -> None:
    table, rows = values.table, values.rows
    last = np.flatnonzero(rows.is_last)
    if "next_observation" in roles:
        selection = roles["next_observation"]
        lacks = np.any if values.policy != "error" else np.all
        known = ~lacks([values.unknown(name)[rows.order] for name in used(selection)], 0)
        if known.all():
            log.next_observations = values.select(selection, rows.order)
        elif known[last].any():
            log.final_steps = last[known[last]]
            log.final_observations = values.select(selection, rows.order[log.final_steps])
    elif (rows.final >= 0).any():
        log.final_steps = np.flatnonzero(rows.final >= 0)
        log.final_observations = values.select(roles["observation"], rows.final[log.final_steps])
    else:
        known = np.all([table.has_final(name, rows.order[last]) for name in used(roles["observation"])], 0)
        if known.any():
            log.final_steps = last[known]
            log.final_observations = values.select(roles["observation"], rows.order[last[known]], finals=True)


def _names(selection: Selection, path: str, values: Values) -> Names:
    """The names of a role's entries, where its columns have names of their own."""
    if isinstance(selection, dict):
        found = (_names(part, f"{path}/{key}", values) for key, part in selection.items())
        return {name: part for names in found for name, part in names.items()}
    columns, (role, _, key) = list(used(selection)), path.partition("/")
    stem, *other_stems = {_stem(name) for name in columns}
    is_named_as_key = bool(key) and not other_stems and stem.endswith(_stem(key))
    if is_named_as_key or all(is_usual(name, role) for name in columns):
        return {}
    if isinstance(selection, str) and values.widths[selection] != 1:
        return {}
    entries = [
        name if values.widths[name] == 1 else f"{name}[{index}]"
        for name in columns
        for index in range(values.widths[name] or 0)
    ]
    return {path: {"entries": entries}}


def _stem(name: str) -> str:
    return plain(name).rstrip("0123456789")


def _single_columns(selection: Selection, path: str) -> Iterator[tuple[str, str]]:
    """Each part of a role that is one column: its path, and the column's name."""
    if isinstance(selection, str):
        yield path, selection
    for key, part in selection.items() if isinstance(selection, dict) else ():
        yield from _single_columns(part, f"{path}/{key}")


def _check_roles(roles: Mapping[str, Selection], table: Table, columns: Mapping[str, Selection]) -> None:
    has = f"It has {list(table.names)!s:.400}."
    if not {"observation", "action"} & roles.keys():
        raise ValueError(
            f"The log's layout is unknown: no column is named like an observation or an action. {has} Map "
            "them, as in `columns={'observation': ['x', 'y'], 'action': 'u', 'reward': 'r', "
            "'episode': 'run'}`."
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
