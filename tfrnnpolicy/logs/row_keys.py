"""Reads the columns that say where a table's rows belong: ids, flags, step numbers and times."""

from __future__ import annotations

import dataclasses

import numpy as np

from tfrnnpolicy._internal.wording import counted
from tfrnnpolicy.logs.columns import as_flags, natural_key
from tfrnnpolicy.logs.load_options import LoadOptions
from tfrnnpolicy.logs.roles import FLAGS, Roles, used
from tfrnnpolicy.logs.tables import Table
from tfrnnpolicy.logs.times import read_times

# At least this share of a counter's strides are alike, once its rows are sorted.
_LEAST_REGULAR = 0.8


@dataclasses.dataclass(frozen=True)
class RowKeys:
    """Arrays `[N]`, in the table's own order.

    Attributes:
        streams: Equal within the rows of one env and agent.
        trajectories: Equal within a trajectory, or without ids within a stream. They sort the trajectories.
        has_ids: Whether the table says which episode each row is in.
        lacks_action: True on rows without an action, which may hold a final observation.
        flags: Those of `FLAGS` that the table has, by role.
        steps: Step numbers, with infinity for a final observation that has none; or None.
        times: In seconds, or in the column's own units; or None.
    """

    streams: np.ndarray
    trajectories: np.ndarray
    has_ids: bool
    lacks_action: np.ndarray
    flags: dict[str, np.ndarray]
    steps: np.ndarray | None
    times: np.ndarray | None


def read_keys(table: Table, roles: Roles, count: int, options: LoadOptions, notes: list[str]) -> RowKeys:
    """The keys of a table of `count` rows."""
    has_ids = table.ends is not None or "episode" in roles
    streams = _streams(table, roles, count, notes)
    trajectories = _episode_numbers(table, roles, count) * (streams.max() + 1) + streams
    lacks_action = np.all([table.blank(name) for name in used(roles["action"])], 0)
    flags = {role: _flag(table, roles[role], lacks_action, options, notes) for role in FLAGS if role in roles}
    steps = _step_numbers(table, roles["step"], lacks_action) if "step" in roles else None
    shows_order = has_ids or bool(flags) or "next_observation" in roles
    is_guess = "step" not in options.columns and (shows_order or "time" in roles or options.time_limit)
    if steps is not None and is_guess and not _counts(roles["step"], steps, trajectories, has_ids=has_ids):
        notes.append(
            f"Kept the rows in the file's order: {roles['step']!r} is named like a step number, and does not "
            f"count. To sort by it, pass `columns={{'step': {roles['step']!r}}}`."
        )
        steps = None
    shows_order |= steps is not None
    times = _times(table, roles, count, options, notes, is_needed=not shows_order)
    return RowKeys(streams, trajectories, has_ids, lacks_action, flags, steps, times)


def _streams(table: Table, roles: Roles, count: int, notes: list[str]) -> np.ndarray:
    """A number for each row that tells apart the envs and agents whose steps are logged side by side."""
    streams = np.zeros(count, np.int64)
    if table.ends is not None:
        return streams
    for name in (*used(roles.get("env")), "agent_index"):
        if name not in table.names:
            continue
        labels, numbers = np.unique(_labels(table, name, count, "an env's number"), return_inverse=True)
        if len(labels) > 1 and "episode" not in roles and name == roles.get("env"):
            notes.append(f"Took {name!r} to tell apart {len(labels):,} envs that ran side by side.")
        streams = streams * len(labels) + numbers
    return streams


def _episode_numbers(table: Table, roles: Roles, count: int) -> np.ndarray:
    """A number for each row that is equal within a trajectory, and sorts the trajectories."""
    if table.ends is not None:
        return np.cumsum(table.ends) - table.ends
    if "episode" not in roles:
        return np.zeros(count, np.int64)
    name = roles["episode"]
    ids = _labels(table, name, count, "an episode id")
    table.episode_of = ids.__getitem__
    labels, first_rows, keys = np.unique(ids, return_index=True, return_inverse=True)
    if name == "eps_id":  # RLlib draws them at random, so their order means nothing
        keys = first_rows[keys]
    elif ids.dtype.kind not in "biuf":
        keys = np.argsort(sorted(range(len(labels)), key=lambda i: natural_key(str(labels[i]))))[keys]
    return keys


def _flag(
    table: Table, name: str, lacks_action: np.ndarray, options: LoadOptions, notes: list[str]
) -> np.ndarray:
    flag = np.zeros(len(lacks_action), bool)
    known = _rows_with_values(table, name, lacks_action)
    if options.missing != "error" and (blank := table.blank(name)).any():
        known = np.flatnonzero(~blank)
        notes.append(f"Took {counted(int(blank.sum()), 'empty cell')} of {name!r} as false.")
        if not len(known):
            return flag
    flag[slice(None) if known is None else known] = as_flags(
        name, table.column(name, known), table.locator(known)
    )
    return flag


def _step_numbers(table: Table, name: str, lacks_action: np.ndarray) -> np.ndarray:
    _refuse_blanks(table, name, table.blank(name) & ~lacks_action, "the step's number")
    known = _rows_with_values(table, name, lacks_action)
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
    steps = np.full(len(lacks_action), np.inf)
    steps[known] = given.reshape(-1)
    return steps


def _counts(name: str, steps: np.ndarray, trajectories: np.ndarray, *, has_ids: bool) -> bool:
    """Whether a column behaves as a step number does, and not as a temperature that is called `T`."""
    known = np.isfinite(steps)
    steps, trajectories = steps[known], trajectories[known]
    in_file = np.argsort(trajectories, kind="stable")
    goes_on, ordered = np.diff(trajectories[in_file]) == 0, steps[in_file]
    if not goes_on.any():
        return True
    if not np.ptp(steps):
        return False
    is_whole = steps.dtype.kind != "f" or (steps == np.rint(steps)).all()
    goes_on_or_restarts = np.diff(ordered) > 0
    if not has_ids and is_whole:
        goes_on_or_restarts |= ordered[1:] == ordered[0]
    if goes_on_or_restarts[goes_on].all():
        return True

    # The rows are out of order, or some are repeated. A counter then shows in its even strides.
    strides = np.diff(steps[np.lexsort((steps, trajectories))])[goes_on]
    if is_whole and steps.min() in (0, 1):
        # A sample of each episode's steps has uneven strides, and needs more than a letter for a name.
        is_sample = has_ids and strides.all() and len(name) > 1
        if is_sample or _counts_from_the_start(steps, np.diff(ordered)[goes_on], strides):
            return True
    if not has_ids:  # A clock that starts again with each episode has each stride many times.
        strides = np.diff(np.unique(steps)) if (ordered[1:] == ordered[0]).any() else strides
    usual = np.median(strides)
    is_regular = usual > 0 and np.isclose(strides, usual, 1e-3).mean() >= _LEAST_REGULAR
    return bool(is_regular and (is_whole or len(strides) > 2) and (has_ids or not _is_scattered(ordered)))


def _counts_from_the_start(steps: np.ndarray, in_file: np.ndarray, once_sorted: np.ndarray) -> bool:
    """Whether half of the strides are 1, or else each number is no commoner than the one before it."""
    if max((in_file == 1).mean(), (once_sorted == 1).mean()) >= 0.5:
        return True
    numbers, counts = np.unique(steps, return_counts=True)
    return bool((np.diff(numbers) == 1).all() and (np.diff(counts) <= 0).all())


def _is_scattered(values: np.ndarray) -> bool:
    """Whether values recur in no order, as readings do."""
    falls = (np.diff(values) <= 0) & (values[1:] != values[0])
    return bool(falls.any() and len(np.unique(values)) < len(values))


def _times(
    table: Table, roles: Roles, count: int, options: LoadOptions, notes: list[str], *, is_needed: bool
) -> np.ndarray | None:
    """A column that was only found by its name may be a feature, so it must look like a clock."""
    has_time_options = options.max_gap is not None or options.time_format is not None
    if "time" not in roles:
        if has_time_options:
            raise ValueError("`max_gap` and `time_format` need times. Name them: `columns={'time': ...}`.")
        return None
    is_needed = is_needed or has_time_options or "time" in options.columns
    names = list(used(roles["time"]))
    try:
        labels, *others = (_labels(table, name, count, "a time") for name in names)
        for other in others:
            labels = labels.astype("T") + " " + other.astype("T")
        times, is_clock = read_times(" ".join(names), labels, options.time_format, table.locate)
    except ValueError as error:
        if is_needed:
            raise
        notes.append(f"Ignored the times: {error}")
        return None
    return times if is_clock or is_needed else None


def _labels(table: Table, name: str, count: int, expected: str) -> np.ndarray:
    _refuse_blanks(table, name, table.blank(name), expected)
    labels = table.labels(name)
    if labels.size != count:
        raise ValueError(f"`{name}` has shape {list(labels.shape)}: expected {expected} for each step.")
    return labels.reshape(count)


def _refuse_blanks(table: Table, name: str, blank: np.ndarray, expected: str) -> None:
    """`missing` cannot help here, since a row's place decides what would fill it."""
    if blank.any():
        raise ValueError(
            f"The column {name!r} is empty at {table.place(int(blank.argmax()))}: expected "
            f"{expected} in every row. Fill it in, or remove the row."
        )


def _rows_with_values(table: Table, name: str, lacks_action: np.ndarray) -> np.ndarray | None:
    """The rows in which a column must have a value, or None for all. A final observation needs none."""
    if not lacks_action.any():
        return None
    return np.flatnonzero(~(lacks_action & table.blank(name)))
