"""From a table to a log: its columns' roles, its rows' order, its episodes' ends, and then its values."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

import numpy as np
from gymnasium import spaces

from tfrnnpolicy._internal.wording import counted
from tfrnnpolicy.logs import marks
from tfrnnpolicy.logs.columns import Column
from tfrnnpolicy.logs.convert import one_hot_to_choices
from tfrnnpolicy.logs.load_options import LoadOptions
from tfrnnpolicy.logs.log import Declared, Finals, Log
from tfrnnpolicy.logs.order import sort_rows
from tfrnnpolicy.logs.rewards import computed_rewards
from tfrnnpolicy.logs.roles import (
    FLAGS,
    USUAL_NAMES,
    Roles,
    Selection,
    assign_roles,
    is_usual,
    pivot_advice,
    used,
)
from tfrnnpolicy.logs.row_keys import read_keys
from tfrnnpolicy.logs.rows import Rows
from tfrnnpolicy.logs.tables import Table
from tfrnnpolicy.logs.values import Values
from tfrnnpolicy.spaces.names import Names, plain

_IMAGE_RANK = 2  # the least: height and width
_ROLES_THAT_SHOW_ENDS = {*FLAGS, "episode", "step", "time", "next_observation"}


def log_from_table(table: Table, options: LoadOptions) -> Log:
    """The table's steps in order. Every format that has no fixed layout is read through here."""
    notes = list(table.notes)
    roles, count = _roles_and_count(table, options)
    single_columns = {
        path: name for role in ("observation", "action") for path, name in _single_columns(roles[role], role)
    }
    text_columns = {
        name
        for path, name in single_columns.items()
        if any(isinstance(choice, str) for choice in options.choices.get(path, ()))
    }
    table.keep_as_text(text_columns)
    rows, evidence, start_time = _ordered_rows(table, roles, count, options, notes)

    values = Values(table, count, options, notes)
    rows = values.complete_rows(rows, roles)
    rows, rewards = _rewards(values, rows, roles, options)
    observations = values.select(roles["observation"], rows.order)
    actions = values.select(roles["action"], rows.order)
    names = _names(roles["observation"], "observation", values) | _names(roles["action"], "action", values)
    if table.has_one_hot_actions:
        actions = one_hot_to_choices(actions, None, notes)
    action_mask = values.select(roles["action_mask"], rows.order) if "action_mask" in roles else None
    next_observations, finals = _later_observations(values, rows, roles)

    taken = {*used(roles), *values.widths, *table.spare_columns, "agent_index", "__index_level_0__"}
    unused = [name for name in table.names if name and name not in taken]
    marks.note_unused_flags(table, rows, unused, notes)
    notes += _notes_on_columns(roles, unused)
    return Log(
        observations,
        actions,
        rewards,
        marks.marks_of(rows, evidence),
        action_mask,
        next_observations,
        finals,
        table.declared or Declared(names={**names, **table.entry_names}, categorical=single_columns.keys()),
        start_time,
        from_table=True,
        where=table.locator(rows.order),
        notes=notes,
    )


def _roles_and_count(table: Table, options: LoadOptions) -> tuple[Roles, int]:
    """The columns of each role, and the number of rows."""
    columns = {**table.layout, **options.columns, **({} if options.reward is None else {"reward": None})}
    roles = assign_roles(table.names, columns)
    _check_roles(roles, table, columns)
    for role in {"observation", "next_observation"} & roles.keys():
        is_listed = isinstance(columns.get(role), list | tuple | Mapping)
        if not is_listed and not isinstance(options.observation_space, spaces.Box):
            roles[role] = _with_images_apart(roles[role], table)
    count = table.count(next(used(roles["action"])))
    if not count:
        raise ValueError("The file has the columns of a log and no rows: expected at least one step.")
    if not (_ROLES_THAT_SHOW_ENDS & {*roles, *columns} or options.time_limit or table.ends is not None):
        raise ValueError(
            "No column shows where episodes end: expected terminated, truncated, done, episode, "
            f"episode_start, step or time. The log has {list(table.names)!s:.400}. Name one in `columns=`, "
            "pass `time_limit=`, or pass `columns={'episode': None}` if it is one episode."
        )
    return roles, count


def _with_images_apart(selection: Selection, table: Table) -> Selection:
    """Numbered columns make one vector, but `camera_0` and `camera_1` are two keys."""
    if isinstance(selection, list) and all(table.rank(name) >= _IMAGE_RANK for name in selection):
        return {re.split(r"[./]", name)[-1].removeprefix("next_"): name for name in selection}
    if not isinstance(selection, dict):
        return selection
    parts: dict[str, Selection] = {}
    for key, part in selection.items():
        apart = _with_images_apart(part, table)
        parts |= apart if isinstance(part, list) and isinstance(apart, dict) else {key: apart}
    return parts


def _ordered_rows(
    table: Table, roles: Roles, count: int, options: LoadOptions, notes: list[str]
) -> tuple[Rows, marks.Evidence, float | None]:
    """The steps in order, the kinds of mark that they have, and when a timed process began."""
    keys = read_keys(table, roles, count, options, notes)
    order = sort_rows(table, roles, keys, notes)
    rows, evidence = marks.mark_rows(table, roles, keys, order, options.max_gap, notes)
    if table.episode_of is None:
        episodes = np.zeros(count, np.min_scalar_type(count))
        episodes[rows.final] = episodes[rows.order] = rows.episodes
        table.episode_of = episodes.__getitem__
    start_time = float(keys.times.min()) if order.is_timed and keys.times is not None else None
    return rows, evidence, start_time


def _rewards(values: Values, rows: Rows, roles: Roles, options: LoadOptions) -> tuple[Rows, Column]:
    """The rows that have a reward, and those rewards."""
    if options.reward is not None:
        return computed_rewards(values, rows, options.reward)
    if "reward" in roles:
        for name in used(roles["reward"]):
            if extra := int(values.table.has_final(name, rows.order).sum()):
                values.notes.append(
                    f"In {counted(extra, 'episode')}, {name!r} has one more row than the actions. Dropped "
                    "the last; if the first is the one that follows no action, remove that one yourself."
                )
        return rows, values.select(roles["reward"], rows.order)
    values.notes.append("The log has no rewards, so all are 0.")
    return rows, np.zeros(len(rows), np.float32)


def _later_observations(values: Values, rows: Rows, roles: Roles) -> tuple[Column, Finals | None]:
    """The next observation of every step, if the table has those; or else any final observations."""
    last = np.flatnonzero(rows.is_last)
    if "next_observation" in roles:
        selection = roles["next_observation"]
        unknown = np.array([values.unknown(name)[rows.order] for name in used(selection)])
        # Without a policy for missing values, an observation that is partly there is reported as an error.
        known = np.asarray(~(unknown.all(0) if values.on_missing == "error" else unknown.any(0)))
        if known.all():
            return values.select(selection, rows.order), None
        steps = last[known[last]]
        return None, Finals(steps, values.select(selection, rows.order[steps])) if len(steps) else None
    selection = roles["observation"]
    steps = np.flatnonzero(rows.final >= 0)
    if len(steps):
        return None, Finals(steps, values.select(selection, rows.final[steps]))
    steps = last[np.all([values.table.has_final(name, rows.order[last]) for name in used(selection)], 0)]
    steps = steps[values.complete_finals(selection, rows.order[steps])]
    if len(steps):
        return None, Finals(steps, values.select(selection, rows.order[steps], finals=True))
    return None, None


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
    elif isinstance(selection, dict):
        for key, part in selection.items():
            yield from _single_columns(part, f"{path}/{key}")


def _check_roles(roles: Roles, table: Table, columns: Mapping[str, Selection]) -> None:
    has = f"It has {list(table.names)!s:.400}."
    if not {"observation", "action"} & roles.keys():
        raise ValueError(
            pivot_advice(table.names)
            or f"The log's layout is unknown: no column is named like an observation or an action. {has} Map "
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


def _notes_on_columns(roles: Roles, unused: list[str]) -> list[str]:
    notes = [
        f"Read the {role} from the columns {selection!s:.300}, in that order."
        for role in ("observation", "action")
        if isinstance(selection := roles[role], list) and not all(is_usual(name, role) for name in selection)
    ]
    return notes + (
        [f"Ignored {counted(len(unused), 'column')}: {', '.join(unused):.300}."] if unused else []
    )
