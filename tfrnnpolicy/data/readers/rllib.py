"""RLlib's JSON lines: each line is a batch of steps, as a dict of columns."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tfrnnpolicy.data.log import Column, Log, count_rows, naming, take_rows
from tfrnnpolicy.data.readers import cells, packed
from tfrnnpolicy.data.readers.source import NotALogError, Request, decoding, open_text
from tfrnnpolicy.data.readers.table import Table, read_table
from tfrnnpolicy.data.store import offsets_of

_NOT_RLLIB = "The file is not RLlib's JSON: expected a batch on each line, with a list for each column."


def read(path: Path, request: Request) -> list[Log]:
    request.reserve(path.stat().st_size)
    batches: dict[int, dict[str, Any]] = {}
    policies: set[str] = set()
    with open_text(path) as text:
        for number, line in enumerate(text, 1):
            if not line.strip():
                continue
            if not batches and (line.strip() == "{" or not line.lstrip().startswith("{")):
                raise NotALogError(f"{_NOT_RLLIB} Line {number} is {line.strip()!r:.60}.")
            with decoding(f"line {number}"):
                batch = json.loads(line.lstrip("\ufeff"))
                by_policy = batch.get("policy_batches", {"default_policy": batch})
                policies.update(by_policy)
                batches[number] = _columns(next(iter(by_policy.values())))
            if len(policies) > 1:
                raise ValueError(
                    f"By line {number} the log holds the policies {sorted(policies)}: expected one. "
                    "Write each policy's batches to a file of its own."
                )
            if len(batches) == 1 and len(batches[number]) < 2:
                raise NotALogError(_NOT_RLLIB)
    table = _BatchTable(batches, request)
    # RLlib draws its ids at random, so their order means nothing.
    return [
        read_table(
            table, request, sort_ids=False, agent="agent_index" if "agent_index" in table.names else None
        )
    ]


def _columns(batch: dict[str, Any]) -> dict[str, Any]:
    """A batch's columns, as arrays where that saves memory. Packed ones stay text until they are wanted."""
    columns: dict[str, Any] = {}
    for name, value in batch.items():
        if name == "infos":
            # Left unread: whether a mask in them is from before or after its step depends on RLlib's version.
            columns[name] = []
        elif isinstance(value, list):
            columns[name] = cells.block(value)
        elif isinstance(value, dict) or (isinstance(value, str) and value.startswith(packed.PREFIX)):
            columns[name] = value
    return columns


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
        column = _join(name, [part for part, size in self._parts(name) if size])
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
                batch[name] = packed.unpack(
                    batch[name], f"the column {name!r} in line {number}", self._request
                )
            with naming(f"In line {number}"):
                size = count_rows({**self._counted[number], name: batch[name]})
            yield batch[name], size


def _join(name: str, parts: list[Column]) -> Column:
    first = parts[0]
    if all(type(part) is type(first) is np.ndarray and part.shape[1:] == first.shape[1:] for part in parts):
        return np.concatenate(parts)
    if all(isinstance(part, list | np.ndarray) for part in parts):
        return [row for part in parts for row in (part if isinstance(part, list) else part.tolist())]
    if all(type(part) is type(first) is dict and part.keys() == first.keys() for part in parts):
        return {key: _join(name, [part[key] for part in parts]) for key in first}
    if all(isinstance(part, tuple) and len(part) == len(first) for part in parts):
        return tuple(_join(name, list(group)) for group in zip(*parts))
    raise ValueError(f"The column {name!r} changes its structure from line to line: expected one space.")
