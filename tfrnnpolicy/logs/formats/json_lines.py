"""JSON lines. A line is one step, one episode, or as RLlib writes them a batch of columns."""

from __future__ import annotations

import itertools
import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np

from tfrnnpolicy._internal.wording import errors_in
from tfrnnpolicy.data.store import offsets_of
from tfrnnpolicy.logs.columns import Column, count_rows, join_columns, take_rows
from tfrnnpolicy.logs.formats import in_memory, layouts, pickled
from tfrnnpolicy.logs.formats.reading import NotALogError, decoding, open_text, start_of_text
from tfrnnpolicy.logs.formats.typed import TypedTable
from tfrnnpolicy.logs.load_options import LoadOptions
from tfrnnpolicy.logs.log import Log
from tfrnnpolicy.logs.roles import FLAGS, assign_roles, used
from tfrnnpolicy.logs.tables import Table, block, by_key

_NOT_LINES = "The file is not JSON lines of a log: expected a step, an episode or a batch on each line."
# Python's objects for the numbers in a line take about this many times its bytes.
_GROWTH = 4
# If this many lines in a row could each be a step or an episode of one step, they are steps.
_MOST_UNCLEAR = 100


def read(path: Path, options: LoadOptions) -> list[Log | Table]:
    options.reserve(path.stat().st_size)
    unit, wanted = "item" if _is_array(path) else "line", list(used(options.columns))
    found = _of_one_policy(_items(path, options) if unit == "item" else _lines(path), unit)
    head = list(itertools.islice(found, 1))
    names = list(_step_values(head[0][1], wanted))
    while not (kind := _kind(_step_values(head[-1][1], wanted), options)) and len(head) < _MOST_UNCLEAR:
        if (following := next(found, None)) is None:
            break
        head.append(following)
    found = itertools.chain(head, found)
    if kind == "batch":
        return [_BatchTable({number: _batch_columns(values) for number, values in found}, options)]
    if kind == "episode":
        return [in_memory.episodes_table(_episode_columns(values) for _, values in found)]

    options.reserve(_GROWTH * path.stat().st_size if unit == "line" else 0)
    steps = {number: _step_values(values, wanted) for number, values in found}
    may_be_settings = len(steps) == 1 or unit == "item"
    if may_be_settings and not {"observation", "action"} & assign_roles(names, options.columns).keys():
        raise NotALogError(f"{_NOT_LINES} It has the keys {names!s:.300}. If it is one, pass `columns=`.")
    return [layouts.with_next(_StepTable(steps, unit, options))]


def _of_one_policy(found: Iterator[tuple[int, Any]], unit: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """RLlib may wrap each batch in a dict by policy."""
    policies: set[str] = set()
    for number, value in found:
        with decoding(f"{unit} {number}"):
            by_policy = value.get("policy_batches", {"default_policy": value})
            policies.update(by_policy)
            values = dict(next(iter(by_policy.values())))
        if len(policies) > 1:
            raise ValueError(
                f"By {unit} {number} the log holds the policies {sorted(policies)}: expected one. "
                "Write each policy's batches to a file of its own."
            )
        yield number, values


def _is_array(path: Path) -> bool:
    return start_of_text(path).lstrip().startswith("[")


def _items(path: Path, options: LoadOptions) -> Iterator[tuple[int, Any]]:
    """The objects of a file that is one array, numbered from 0."""
    options.reserve(_GROWTH * path.stat().st_size)
    with open_text(path) as text, decoding("the JSON array"):
        return enumerate(json.load(text))


def _lines(path: Path) -> Iterator[tuple[int, Any]]:
    """The object on each line that is not empty, with the number that an editor shows."""
    has_begun = False
    with open_text(path) as text:
        for number, line in enumerate(text, 1):
            if not line.strip():
                continue
            if not has_begun and (line.strip() == "{" or not line.lstrip().startswith("{")):
                raise NotALogError(f"{_NOT_LINES} Line {number} is {line.strip()!r:.60}.")
            has_begun = True
            with decoding(f"line {number}"):
                found = json.loads(line.lstrip("\ufeff"))
            yield number, found


def _kind(values: dict[str, Any], options: LoadOptions) -> Literal["step", "episode", "batch"] | None:
    """What a line holds, if it tells. A step has one reward and one flag, and the others a list."""
    if "Batch" in str(values.get("type")):
        return "batch"
    found = assign_roles(list(values), options.columns)
    roles = {role: values[name] for role, name in found.items() if isinstance(name, str) and name in values}
    sizes = {role: len(value) for role, value in roles.items() if isinstance(value, list)}
    single = next((role for role in ("reward", "done", "terminated", "step", "episode") if role in roles), "")
    if single not in sizes:
        return "step"
    # `"reward": [1]` may be a step's, unless the one action is in a list of its own too.
    is_wrapped = sizes.get("action") == 1 and isinstance(roles["action"][0], list)
    if sizes[single] == 1 and "episode" not in sizes and not is_wrapped:
        return None
    # A batch is cut anywhere, so it must mark ends step by step, and has no final observation.
    marks_ends = bool(sizes.keys() & {*FLAGS, "episode", "step"})
    has_final = sizes.get("observation") == sizes[single] + 1
    has_own_id = "episode" in roles and "episode" not in sizes
    return "batch" if marks_ends and not (has_final or has_own_id) else "episode"


def _episode_columns(episode: dict[str, Any]) -> dict[str, Any]:
    return {name: block(value) if isinstance(value, list) else value for name, value in episode.items()}


def _batch_columns(batch: dict[str, Any]) -> dict[str, Any]:
    """A batch's columns, as arrays where that saves memory. Packed ones stay text until they are wanted."""
    columns: dict[str, Any] = {}
    for name, value in batch.items():
        if name == "infos":
            # Left unread: whether a mask in them is from before or after its step depends on RLlib's version.
            columns[name] = []
        elif isinstance(value, list):
            columns[name] = block(value)
        elif isinstance(value, dict) or (isinstance(value, str) and value.startswith(pickled.PREFIX)):
            columns[name] = value
    return columns


def _step_values(step: dict[str, Any], wanted: Collection[str]) -> dict[str, Any]:
    """A step's value in each column. An object is opened if a `wanted` name, such as "arm.x", is inside."""
    values: dict[str, Any] = {}
    for name, value in step.items():
        is_opened = name in ("next", "info", "infos", "collector") or any(
            path.replace(".", "/").startswith(f"{name}/") for path in wanted
        )
        if isinstance(value, dict) and is_opened:
            values |= _step_values({f"{name}/{key}": part for key, part in value.items()}, wanted)
        elif isinstance(value, dict) and value and value.keys() == set(map(str, range(len(value)))):
            # A vector, as ReAgent writes it.
            values[name] = [value[str(index)] for index in range(len(value))]
        else:
            values[name] = value
    return values


class _StepTable(TypedTable):
    def __init__(self, steps: dict[int, dict[str, Any]], unit: str, options: LoadOptions) -> None:
        names = dict.fromkeys((name for step in steps.values() for name in step), (len(steps),))
        super().__init__(names, lambda name: [step.get(name) for step in steps.values()], options)
        self._numbers, self._unit = list(steps), unit

    def column(self, name: str, rows: np.ndarray | None = None) -> Column:
        return by_key(super().column(name, rows))

    def place(self, row: int) -> str:
        return f"{self._unit} {self._numbers[row]}"


class _BatchTable(Table):
    def __init__(self, batches: dict[int, dict[str, Any]], options: LoadOptions) -> None:
        self._batches, self._options = batches, options
        self.names = list(dict.fromkeys(name for batch in batches.values() for name in batch))
        self._counted: dict[int, dict[str, range]] = {number: {} for number in batches}
        self._offsets = offsets_of([])

    def count(self, name: str) -> int:
        sizes = [size for _, size in self._parts(name)]
        self._counted = {number: {name: range(size)} for number, size in zip(self._batches, sizes)}
        self._offsets = offsets_of(sizes)
        return sum(sizes)

    def column(self, name: str, rows: np.ndarray | None = None) -> Column:
        column = join_columns(name, [part for part, size in self._parts(name) if size])
        return column if rows is None else take_rows(column, rows)

    def place(self, row: int) -> str:
        index = int(np.searchsorted(self._offsets, row, side="right")) - 1
        return f"row {row - self._offsets[index]} of line {list(self._batches)[index]}"

    def _parts(self, name: str) -> Iterator[tuple[Column, int]]:
        """The column's part on each line, and its number of rows."""
        for number, batch in self._batches.items():
            if name not in batch:
                raise ValueError(f"Line {number} has no column {name!r}, which other lines have.")
            if isinstance(batch[name], str):
                batch[name] = pickled.unpack(
                    batch[name], f"the column {name!r} in line {number}", self._options
                )
            with errors_in(f"In line {number}"):
                size = count_rows({**self._counted[number], name: batch[name]})
            yield batch[name], size
