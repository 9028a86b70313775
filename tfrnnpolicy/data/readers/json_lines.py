"""JSON lines. Each line is one step, or as RLlib writes them a batch of steps with a list for each column."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tfrnnpolicy.data.log import Column, Log, count_rows, join_columns, naming, take_rows
from tfrnnpolicy.data.readers import layouts, pickled
from tfrnnpolicy.data.readers.roles import assign_roles
from tfrnnpolicy.data.readers.source import NotALogError, Request, decoding, open_text
from tfrnnpolicy.data.readers.tables import ArrayTable, Table, block
from tfrnnpolicy.data.store import offsets_of

_NOT_LINES = (
    "The file is not JSON lines: expected a step on each line, or a batch with a list for each column."
)
# Python's objects for the numbers in a line take about this many times its bytes.
_GROWTH = 4


def read(path: Path, request: Request) -> list[Log | Table]:
    request.reserve(path.stat().st_size)
    lines: dict[int, dict[str, Any]] = {}
    policies: set[str] = set()
    holds_batches = False
    with open_text(path) as text:
        for number, line in enumerate(text, 1):
            if not line.strip():
                continue
            if not lines and (line.strip() == "{" or not line.lstrip().startswith("{")):
                raise NotALogError(f"{_NOT_LINES} Line {number} is {line.strip()!r:.60}.")
            with decoding(f"line {number}"):
                found = json.loads(line.lstrip("\ufeff"))
                by_policy = found.get("policy_batches", {"default_policy": found})
                policies.update(by_policy)
                values = dict(next(iter(by_policy.values())))
            if len(policies) > 1:
                raise ValueError(
                    f"By line {number} the log holds the policies {sorted(policies)}: expected one. "
                    "Write each policy's batches to a file of its own."
                )
            if not lines:
                holds_batches = _is_batch(values, request)
                request.reserve(0 if holds_batches else _GROWTH * path.stat().st_size)
            lines[number] = _batch_columns(values) if holds_batches else _step_values(values)
    if (
        len(lines) == 1
        and not {"observation", "action"} & assign_roles(list(*lines.values()), request.columns).keys()
    ):
        raise NotALogError(f"{_NOT_LINES} Its one line has the keys {list(*lines.values())!s:.300}.")
    return [_BatchTable(lines, request) if holds_batches else layouts.with_next(_StepTable(lines))]


def _is_batch(values: dict[str, Any], request: Request) -> bool:
    """A step has one reward and one flag, and a batch a list of them, as long as its actions."""
    if "Batch" in str(values.get("type")):
        return True
    names = list(_step_values(values))
    roles = {
        role: values[name]
        for role, name in assign_roles(names, request.columns).items()
        if isinstance(name, str) and name in values
    }
    single = next(
        (roles[role] for role in ("reward", "done", "terminated", "step", "episode") if role in roles), None
    )
    lengths = {len(roles[role]) for role in ("observation", "action") if isinstance(roles.get(role), list)}
    return isinstance(single, list) and (
        len(single) > 1 or lengths <= {1} or isinstance(roles.get("episode"), list)
    )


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


def _step_values(step: dict[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in step.items():
        if isinstance(value, dict) and name in ("next", "info", "infos", "collector"):
            values |= {f"{name}/{key}": part for key, part in value.items()}
        elif isinstance(value, dict) and value and value.keys() == set(map(str, range(len(value)))):
            values[name] = [
                value[str(index)] for index in range(len(value))
            ]  # a vector, as ReAgent writes it
        else:
            values[name] = value
    return values


class _StepTable(ArrayTable):
    def __init__(self, steps: dict[int, dict[str, Any]]) -> None:
        names = dict.fromkeys((name for step in steps.values() for name in step), (len(steps),))
        super().__init__(names, lambda name: [step.get(name) for step in steps.values()])
        self._numbers = list(steps)

    def place(self, row: int) -> str:
        return f"line {self._numbers[row]}"


class _BatchTable(Table):
    def __init__(self, batches: dict[int, dict[str, Any]], request: Request) -> None:
        self._batches, self._request = batches, request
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
                    batch[name], f"the column {name!r} in line {number}", self._request
                )
            with naming(f"In line {number}"):
                size = count_rows({**self._counted[number], name: batch[name]})
            yield batch[name], size
