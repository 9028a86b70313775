"""How other libraries lay out their arrays. Each layout only names columns, or groups them by episode."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Iterable

import numpy as np

from tfrnnpolicy._internal import trees
from tfrnnpolicy._internal.wording import counted
from tfrnnpolicy.logs.columns import Column, as_flags, natural_key, take_rows
from tfrnnpolicy.logs.roles import Selection, is_usual
from tfrnnpolicy.logs.tables import ArrayTable, EpisodeTable, Table

# `data/demo_3/obs/pos`, as robomimic and Minari have it; and `observations_3`, as d3rlpy 2 does.
_GROUP = re.compile(r"(?:.*?\D)??(?P<episode>\d{1,9})/(?P<name>.+)")
_NUMBERED = re.compile(r"(?P<name>\D+?)_(?P<episode>\d{1,9})(_\d+)?")
# The column that says which env a row of `[envs, time]` came from.
_ENV = "env_index"


def recognized(table: ArrayTable) -> Table:
    """A file's arrays as the table that their layout means."""
    if {"obs", "acts", "indices", "terminal"} <= {*table.names}:
        return _imitation(table)
    for pattern, role in ((_GROUP, "action"), (_NUMBERED, "reward")):
        matches = [match for name in table.names if (match := pattern.fullmatch(name))]
        is_flat = any(is_usual(name, role) and not name[-1].isdigit() for name in table.names)
        if not is_flat and any(is_usual(match["name"].partition("/")[0], role) for match in matches):
            return _by_episode(table, matches)
    return with_next(_without_padding(_merged_rows(table)))


def with_next(table: Table) -> Table:
    """TorchRL and LeRobot keep what followed a step under `next`. The root's flags are a step late."""
    later = {name[5:]: name for name in table.names if name.startswith(("next/", "next."))}
    if not later.keys() & {"reward", "done", "terminated"}:
        return table
    layout: dict[str, Selection] = {role: later.get(role) for role in ("done", "terminated", "truncated")}
    layout |= {"reward": later["reward"]} if "reward" in later else {}
    for name in {"collector/traj_ids", "collector.traj_ids"} & {*table.names}:
        layout["episode"] = name
    table.layout = {**table.layout, **layout}
    table.has_one_hot_actions = any(name.startswith("observation") for name in later)
    return table


def without_rewards_if_absent(table: Table, name: str) -> Table:
    """For a layout in which rewards, under `name`, are optional."""
    if name not in table.names:
        table.layout = {**table.layout, "reward": None}
    return table


def _by_episode(table: ArrayTable, matches: Iterable[re.Match[str]]) -> Table:
    # d3rlpy has an array for each member of a tuple: `observations_3_0`, `observations_3_1`.
    files: dict[int, dict[str, list[str]]] = {}
    for match in sorted(matches, key=lambda match: natural_key(match[0])):
        files.setdefault(int(match["episode"]), {}).setdefault(match["name"], []).append(match[0])

    def episode(names: dict[str, list[str]]) -> ArrayTable:
        def load(name: str) -> Column:
            arrays = tuple(map(table.load, names[name]))
            return arrays if len(arrays) > 1 else arrays[0]

        return ArrayTable({name: table.shapes[paths[0]] for name, paths in names.items()}, load)

    episodes = EpisodeTable({number: episode(files[number]) for number in sorted(files)})
    if any("demo_" in paths[0] for paths in files[min(files)].values()):
        # robomimic's `states` are the simulator's.
        episodes.layout = {"observation": "obs"}
        if any(name.startswith("next_obs/") for name in episodes.names):
            episodes.layout = {"observation": "obs", "next_observation": "next_obs"}
    return episodes


def _imitation(table: ArrayTable) -> Table:
    """Episodes end to end, each with one more observation than actions."""
    count, splits = table.count("acts"), table.load("indices").reshape(-1)
    bounds = np.concatenate([[0], splits, [count]]).astype(np.int64)
    if (np.diff(bounds) < 1).any() or (bounds[1:-1] != splits).any():
        raise ValueError(f"`indices` is {splits!s:.80}: expected rising whole numbers from 1 to {count - 1}.")
    for name, expected in (("obs", count + len(splits) + 1), ("terminal", len(splits) + 1)):
        if table.count(name) != expected:
            raise ValueError(
                f"`{name}` has {table.count(name)} rows: expected {expected} for {len(splits) + 1} episodes "
                f"of {count} steps in all."
            )
    load: Callable[[str], np.ndarray] = functools.cache(table.load)
    episodes = {}
    for number, (start, end) in enumerate(itertools.pairwise(bounds)):
        columns = {name: load(name)[start:end] for name in ("acts", "rews") if name in table.names}
        columns |= {
            "obs": load("obs")[start + number : end + number + 1],
            "terminal": load("terminal")[number, ...],
        }
        episodes[number] = ArrayTable.of(columns)
    found = EpisodeTable(episodes)
    found.notes = ["Ignored `infos`, which are pickled."] if "infos" in table.names else []
    return without_rewards_if_absent(found, "rews")


def _without_padding(table: ArrayTable) -> Table:
    """TorchRL's `split_trajs` pads each trajectory, and marks the real steps."""
    name = next((name for name in ("collector/mask", "collector.mask") if name in table.names), None)
    if name is None:
        return table
    real = np.flatnonzero(as_flags(name, table.load(name), table.place))
    rows = table.shapes[name][:1]
    shapes = {name: (len(real), *shape[1:]) for name, shape in table.shapes.items() if shape[:1] == rows}
    del shapes[name]
    unpadded = ArrayTable(shapes, lambda name: take_rows(table.load(name), real))
    unpadded.notes = (
        [f"Dropped {counted(rows[0] - len(real), 'row')} of padding."] if len(real) < rows[0] else []
    )
    return unpadded


def _merged_rows(table: ArrayTable) -> ArrayTable:
    """TorchRL collects `[envs, time, ...]`. Each env's steps then follow those of the env before."""
    shape = next((table.shapes[name] for name in ("next/done", "next.done") if name in table.names), ())
    if len(shape) != 3:
        return table
    shapes = {
        name: (found[0] * found[1], *found[2:])
        for name, found in table.shapes.items()
        if found[:2] == shape[:2]
    }
    shapes[_ENV] = (shape[0] * shape[1],)

    def load(name: str) -> np.ndarray:
        if name == _ENV:
            return np.repeat(np.arange(shape[0]), shape[1])
        return trees.map_tree(lambda array: array.reshape(-1, *array.shape[2:]), table.load(name))

    return ArrayTable(shapes, load)
