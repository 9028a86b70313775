"""MATLAB's experience structs, as the Reinforcement Learning Toolbox makes them, in `.mat` files up to v7."""

from __future__ import annotations

import math
import struct
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tfrnnpolicy._internal import checks, trees
from tfrnnpolicy._internal.wording import counted, errors_in
from tfrnnpolicy.logs.columns import count_rows, marked
from tfrnnpolicy.logs.formats.reading import decoding
from tfrnnpolicy.logs.load_options import LoadOptions
from tfrnnpolicy.logs.log import Declared, EndMarks, Log
from tfrnnpolicy.spaces.names import plain
from tfrnnpolicy.spaces.spec import MAX_DEPTH

_FIELDS = {
    "observation": "Observation",
    "action": "Action",
    "reward": "Reward",
    "done": "IsDone",
    "next_observation": "NextObservation",
}
_HEADER_BYTES, _COMPRESSED, _CHUNK_BYTES = 128, 15, 1 << 20


def read(path: Path, options: LoadOptions) -> list[Log]:
    library = checks.require("scipy.io", "logs", "Reading MATLAB files")
    options.refuse_table_options("a MATLAB file", takes_columns=True)
    fields = {**_FIELDS, **options.columns}
    if fields.keys() != _FIELDS.keys() or not all(isinstance(name, str) for name in fields.values()):
        raise ValueError(f"For a MATLAB file, `columns` gives one field's name for any of {list(_FIELDS)}.")
    _reserve(path, options)
    with decoding("the MAT file"):
        # Without `mat_dtype`, doubles come back in whichever small integer type MATLAB stored them in.
        variables = library.loadmat(path, mat_dtype=True, appendmat=False)
    variables = {name: value for name, value in variables.items() if not name.startswith("__")}
    found = {name: list(_find(name, value, fields, 0)) for name, value in variables.items()}
    logs = []
    for name, experiences in (pair for pairs in found.values() for pair in pairs):
        with errors_in(f"In `{name}`"):
            logs.append(_to_log(experiences, name))
    if not logs:
        raise ValueError(
            f"No variable holds experiences: expected a struct with the fields {list(fields.values())[:4]} "
            f"in one of {list(variables)}. Map other field names with `columns=`."
        )
    if ignored := [name for name, pairs in found.items() if not pairs]:
        logs[0].notes.append(f"Ignored {counted(len(ignored), 'variable')}: {', '.join(ignored)}.")
    return logs


def _reserve(path: Path, options: LoadOptions) -> None:
    """A MAT file does not state its unpacked size, so this measures it, a chunk at a time."""
    with open(path, "rb") as stream:
        header = stream.read(_HEADER_BYTES)
        if header.startswith(b"MATLAB 7.3"):
            raise ValueError(
                "The file is in MATLAB's v7.3 format: expected v7. In MATLAB, load it and run "
                "`save(filename, variable, '-v7')`, in several files if a variable exceeds 2 GB."
            )
        order = ">" if header.endswith(b"MI") else "<"
        while tag := stream.read(8):
            with decoding("the MAT file"):
                kind, size = struct.unpack(f"{order}II", tag)
                if stream.tell() + size > path.stat().st_size:
                    raise EOFError("a variable runs past the end of the file")
            if kind != _COMPRESSED:
                options.reserve(size)
                stream.seek(size, 1)
                continue
            inflater, data = zlib.decompressobj(), stream.read(size)
            while not inflater.eof:
                with decoding("the MAT file"):
                    chunk, data = inflater.decompress(data, _CHUNK_BYTES), inflater.unconsumed_tail
                    if not (chunk or inflater.eof):
                        raise EOFError("a variable ends early")
                options.reserve(len(chunk))


def _find(
    name: str, value: Any, fields: Mapping[str, str], depth: int
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Every experience struct, however a logger nested it in cells and structs, as its fields by role."""
    if not isinstance(value, np.ndarray) or not value.dtype.hasobject or not value.size or depth > MAX_DEPTH:
        return
    elements = value.ravel(order="F")
    own = {plain(field): field for field in value.dtype.names or ()}
    roles = {role: elements[own[plain(field)]] for role, field in fields.items() if plain(field) in own}
    if roles.keys() >= {"observation", "action", "reward", "done"}:
        yield name, roles
    elif own:
        for i, element in enumerate(elements, 1):
            for field in own.values():
                parent = name if len(elements) == 1 else f"{name}({i})"
                yield from _find(f"{parent}.{field}", element[field], fields, depth + 1)
    else:
        inside = [
            pair
            for i, cell in enumerate(elements, 1)
            for pair in _find(f"{name}{{{i}}}", cell, fields, depth + 1)
        ]
        single = all(len(part["done"]) == np.size(part["done"][0]) == 1 for _, part in inside)
        if len(inside) > 1 and single and len({tuple(part) for _, part in inside}) == 1:
            # A cell for each step is one run of steps, not many episodes.
            yield name, {role: np.concatenate([part[role] for _, part in inside]) for role in inside[0][1]}
        else:
            yield from inside


def _to_log(experiences: dict[str, Any], name: str) -> Log:
    # Each element is one step, or a batch of them: [*channel, batch, time].
    batches = [np.shape(reward) for reward in experiences["reward"]]
    columns = {role: _column(_FIELDS[role], values, batches) for role, values in experiences.items()}
    count = count_rows(columns)
    done = np.asarray(columns["done"]).reshape(count)
    if not np.isin(done, (0, 1, 2)).all():
        row = int(np.isin(done, (0, 1, 2)).argmin())
        raise ValueError(
            f"`IsDone` is {done[row]} in row {row + 1}: expected 0, 1 (terminated) or 2 (step limit)."
        )
    ends = None
    if len(batches) == 1 and len(batches[0]) == 3:
        ends = marked(count, slice(batches[0][2] - 1, None, batches[0][2]))
    rows = np.flatnonzero(~_after_the_end(columns, done > 0))
    columns, done = trees.take(columns, rows), done[rows]
    earlier_ends: np.ndarray = np.cumsum(done > 0) - (done > 0)
    dropped = f"Dropped {counted(count - len(rows), 'row')} logged after an episode had ended."
    return Log(
        columns["observation"],
        columns["action"],
        columns["reward"],
        EndMarks(done == 1, done == 2 if (done == 2).any() else None, None if ends is None else ends[rows]),
        next_observations=columns.get("next_observation"),
        declared=Declared(zero_based=False),
        source=name,
        where=lambda row: f"episode {earlier_ends[row] + 1}, row {rows[row] + 1}",
        notes=[dropped] if len(rows) < count else [],
    )


def _column(field: str, values: np.ndarray, batches: list[tuple[int, ...]]) -> Any:
    """An array `[N, ...]`, or a tuple of them for several channels."""
    parts: list[tuple[np.ndarray, ...]] = []
    for index, (value, batch) in enumerate(zip(values, batches), 1):
        cells = value.ravel(order="F") if getattr(value, "dtype", None) == np.dtype(object) else [value]
        channels = tuple(_steps(np.asarray(cell), batch, f"`{field}` of element {index}") for cell in cells)
        shapes = [list(channel.shape[1:]) for channel in channels]
        if not channels or (parts and shapes != [list(channel.shape[1:]) for channel in parts[0]]):
            raise ValueError(
                f"`{field}` has channels of the shapes {shapes} in row {index}, unlike in row 1."
            )
        parts.append(channels)
    joined = trees.concatenate(parts)
    return joined[0] if len(joined) == 1 else joined


def _steps(array: np.ndarray, batch: tuple[int, ...], what: str) -> np.ndarray:
    """A channel's values with steps first, one sequence after another, and without axes of size 1."""
    count, time = math.prod(batch), batch[2] if len(batch) == 3 else 1
    shape = [size for size in array.shape if size != 1]
    step_axes = [size for size in batch if size != 1]
    channel = shape[: len(shape) - len(step_axes)]
    if array.dtype.kind not in "biuf" or not array.size or channel + step_axes != shape:
        raise ValueError(
            f"{what} is {array.dtype} of size {list(array.shape)}: expected numbers for "
            f"{counted(count, 'step')}, as many as `Reward` has."
        )
    return np.moveaxis(array.reshape(*channel, count // time, time), (-2, -1), (0, 1)).reshape(
        count, *channel
    )


def _after_the_end(columns: dict[str, Any], done: np.ndarray) -> np.ndarray:
    """Rows from a simulation that ran on with `IsDone` left true. A real one-step episode follows a reset."""
    stale = np.append(False, done[1:] & done[:-1])
    if "next_observation" not in columns:
        return np.zeros_like(stale)
    at_start = np.ones_like(stale)
    for now, later in zip(trees.flatten(columns["observation"]), trees.flatten(columns["next_observation"])):
        now, later = now.reshape(len(done), -1), later.reshape(len(done), -1)
        stale[1:] &= (now[1:] == later[:-1]).all(1)
        at_start &= (now == now[0]).all(1)
    return stale & ~at_start
