"""The records that an `Actor` writes. An episode may go on from file to file, as it may between servers."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfrnnpolicy._internal import files, records
from tfrnnpolicy._internal.wording import counted, errors_in
from tfrnnpolicy.logs.columns import Column
from tfrnnpolicy.logs.formats.in_memory import FINAL, episodes_table
from tfrnnpolicy.logs.formats.reading import decoding
from tfrnnpolicy.logs.load_options import LoadOptions
from tfrnnpolicy.logs.log import Declared, Log
from tfrnnpolicy.logs.roles import USUAL_NAMES
from tfrnnpolicy.logs.tables import Table
from tfrnnpolicy.spaces import dense, keys
from tfrnnpolicy.spaces.interface import Interface
from tfrnnpolicy.spaces.spec import MASK_KEY, has_lists

Row = dict[str, Any]

_GROWTH = 8  # from JSON's bytes to Python's objects


def is_record(path: Path) -> bool:
    return path.name.endswith(records.SUFFIX)


def read(paths: Sequence[Path], options: LoadOptions) -> list[Log | Table]:
    """A table for each interface that the files have."""
    options.reserve(_GROWTH * sum(path.stat().st_size for path in paths))
    # By the interface, and then by episode and step. A step that a client sent again replaces the first.
    found: dict[str, dict[str, dict[int, Row]]] = {}
    versions, notes, forks = set(), list[str](), 0
    for path in paths:
        with errors_in(path.name):
            lines = list(_lines(path, notes))
            if not lines:
                continue
            header, *rows = lines
            if header.get("kind") != records.KIND:
                raise ValueError(
                    f"It is no record of an `Actor`. Rename it, so as not to end in {records.SUFFIX}."
                )
            files.check_format_version("The record", header.get("format_version"), records.FORMAT_VERSION)
            with decoding("the record"):
                episodes = found.setdefault(json.dumps(header["interface"]), {})
                versions.add(header["version"])
                for row in rows:
                    forks += _add(episodes, row)
    if forks:
        notes.append(
            f"Split off {counted(forks, 'fork')}, where an episode went on again from an earlier state."
        )
    if known := sorted(versions - {None}):
        notes.append(
            f"Recorded by {'versions' if len(known) > 1 else 'version'} {', '.join(map(str, known))}."
        )
    tables: list[Log | Table] = []
    for interface, episodes in found.items():
        if pieces := [piece for steps in episodes.values() for piece in _pieces(steps)]:
            with decoding("the record"):
                tables.append(_table(Interface.from_json(json.loads(interface)), pieces, options, notes))
    return tables


def _add(episodes: dict[str, dict[int, Row]], row: Row) -> bool:
    """Returns whether the row replaces a step with another, whose successors then are an episode apart."""
    rows, step = episodes.setdefault(row["episode"], {}), int(row["step"])
    earlier = rows.get(step, {})
    if "action" in earlier and "action" not in row:
        return False  # A bad request for a step that another one has made.
    forks = "action" in earlier and any(earlier[key] != row[key] for key in ("observation", "action"))
    if forks:
        episodes[f"{row['episode']} {len(episodes)}"] = {
            at: rows.pop(at) for at in sorted(rows) if at >= step
        }
    rows[step] = row
    return forks


def _lines(path: Path, notes: list[str]) -> Iterator[Row]:
    with open(path, "rb") as stream:
        for number, line in enumerate(stream, 1):
            if not line.endswith(b"\n"):
                notes.append(f"Dropped the last line of {path.name}, which is cut off, as after a crash.")
                return
            with decoding(f"line {number}"):
                row = dict(json.loads(line))
            yield row


def _pieces(rows: dict[int, Row]) -> Iterator[tuple[list[Row], Row]]:
    """Each unbroken run of an episode's steps, and the row that tells of its end, or else {}."""
    piece: list[Row] = []
    for step in sorted(rows):
        if "action" in rows[step]:
            piece.append(rows[step])
            following = rows.get(step + 1, {})
            if "action" not in following:
                yield piece, following
                piece = []


def _table(
    interface: Interface, pieces: list[tuple[list[Row], Row]], options: LoadOptions, notes: list[str]
) -> Table:
    episodes = [_episode(interface, steps, end) for steps, end in pieces]
    has_rewards = any(not np.isnan(episode["reward"]).all() for episode in episodes)
    unpaid = [episode for episode in episodes if np.isnan(episode["reward"][-1])]
    for episode in unpaid:
        episode["reward"][-1] = 0
    table = episodes_table(episodes)
    own = [
        "observation",
        "action",
        "terminated",
        "truncated",
        *["reward"] * has_rewards,
        *[MASK_KEY] * interface.masked,
    ]
    table.layout = {role: role if role in own else None for role in USUAL_NAMES}
    table.notes = list(notes)
    if has_rewards and unpaid and options.reward is None:
        table.notes.append(
            f"The last reward of {counted(len(unpaid), 'episode')} is unknown, and was taken as 0. To "
            "record it, pass `reward` to `reset`, or `previous_reward` with `is_first` to `act`."
        )
    table.spare_columns = table.names
    if not {"observation", "action"} & options.columns.keys():
        space = keys.without(interface.observation_space, interface.ignore_keys)
        table.declared = Declared(space, interface.action_space, interface.names, interface.mask_shapes)
    return table


def _episode(interface: Interface, steps: list[Row], end: Row) -> dict[str, Column]:
    """A step's reward, and the action that was really executed, came with the next row."""
    following = [*steps[1:], end]
    if (
        interface.mask_in_observation and interface.mask_key != MASK_KEY
    ):  # To a log, it is a key like any other.
        for row in filter(lambda row: "observation" in row, (*steps, end)):
            allowed = np.array(row.get(MASK_KEY, np.ones(interface.mask_size)), np.int8)
            row["observation"][interface.mask_key] = interface.mask_as_observed(allowed)
    columns: dict[str, Column] = {
        "observation": [row["observation"] for row in steps],
        "action": [later.get("previous_action", row["action"]) for row, later in zip(steps, following)],
        "reward": np.array([row.get("previous_reward", np.nan) for row in following], np.float64),
        "terminated": bool(end.get("terminated")),
        "truncated": not end.get("terminated"),
    }
    if interface.masked:
        columns[MASK_KEY] = [row[MASK_KEY] for row in steps]
    if "observation" in end:
        columns[FINAL] = end["observation"]
    return columns | {
        name: column for name, column in _named_columns(interface, columns) if name not in columns
    }


def _named_columns(interface: Interface, columns: dict[str, Column]) -> Iterator[tuple[str, np.ndarray]]:
    """Each named entry as a column of its own, so that the first log's `reward=` function serves again."""
    for spec in (interface.observation, interface.action):
        if not interface.names or has_lists(spec):
            continue
        samples = columns[spec.name]
        for leaf, values, _ in dense.real_leaves(
            spec, dense.from_samples(spec, samples), np.ones(len(samples), bool)
        ):
            names = interface.names.get(leaf.name, {})
            entries = names.get("entries") or [leaf.name.rpartition("/")[2]] * (leaf.size == 1)
            values = np.array(names["choices"])[values - leaf.low] if "choices" in names else values
            yield from zip(entries, values.reshape(len(samples), -1).T)
