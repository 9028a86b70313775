"""Readers of logged trajectories, one for each format. None of them executes anything that a file holds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from tfrnnpolicy.data.log import Log, counted, equal_rows, naming
from tfrnnpolicy.data.readers import arrow, delimited, folders, hdf5, json_lines, matlab, minari, npz
from tfrnnpolicy.data.readers.source import NotALogError, Request, natural_key, open_text
from tfrnnpolicy.data.readers.steps import read_table
from tfrnnpolicy.data.readers.tables import JoinedTable, Table

# Gives logs, or tables that are still to be read.
Reader = Callable[[Path, Request], Sequence[Log | Table]]

FORMATS = "npz, HDF5, CSV, TSV, Parquet, Arrow, JSON lines, MATLAB .mat, Minari, LeRobot or TorchRL"
_SIGNATURES: dict[bytes, Reader] = {
    b"PK\x03\x04": npz.read,
    b"\x89HDF": hdf5.read,
    b"MATLAB 5.0 MAT": matlab.read,
    b"MATLAB 7.3 MAT": matlab.read,
    b"PAR1": arrow.read_parquet,
    b"ARROW1": arrow.read_ipc,
    b"\xff\xff\xff\xff": arrow.read_ipc,
}
_DATASETS: dict[Callable[[Path], bool], Reader] = {
    minari.is_dataset: minari.read,
    folders.is_lerobot: folders.read_lerobot,
    folders.is_tensordict: folders.read_tensordict,
    folders.is_arrow_dataset: folders.read_arrow_dataset,
}
_REFUSED = {
    b"\x80": "is a pickle, which could run any code. If you trust it, open it and call `from_arrays`",
    b"\x93NUMPY": "is a single array. Save all the columns together with `np.savez`",
    b"\x1f\x8b": "is compressed with gzip. Unpack it first",
}
# In a folder, a file named so must load; any other may turn out to be a README.
_LOG_SUFFIXES = {".npz", ".h5", ".hdf5", ".mat", ".csv", ".tsv", ".parquet", ".jsonl", ".arrow"}


def read(path: Path, request: Request) -> list[Log]:
    """The logs in a file, or in a folder and those below it."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist: expected a file or folder of logs ({FORMATS}).")
    skipped: list[str] = []
    logs = _read_folder(path, request, skipped) if path.is_dir() else _read_with(None, path, request)
    if not logs:
        raise ValueError(f"{path} holds no logs: expected files in one of the formats {FORMATS}.")
    if all(log.is_timed for log in logs):
        logs.sort(key=lambda log: log.start_time)  # by name, "feb" would come before "jan"
    if skipped:
        names = ", ".join(skipped[:5]) + (", ..." if len(skipped) > 5 else "")
        request.notes.append(f"Skipped {counted(len(skipped), 'file')} holding no log: {names}.")
    return logs


def _read_folder(folder: Path, request: Request, skipped: list[str]) -> list[Log]:
    for is_dataset, reader in _DATASETS.items():
        if is_dataset(folder):
            return _read_with(reader, folder, request)
    logs: list[Log] = []
    rllib: dict[str, Table] = {}
    for path in sorted(folder.iterdir(), key=lambda path: natural_key(path.name)):
        if path.name.startswith("."):
            continue
        if path.is_dir() and not path.is_symlink():
            logs += _read_folder(path, request, skipped)
        elif not path.is_file():
            skipped.append(path.name)
        else:
            try:
                logs += _read_with(None, path, request, rllib)
            except ValueError as error:
                if not isinstance(error.__context__, NotALogError) or path.suffix.lower() in _LOG_SUFFIXES:
                    raise
                skipped.append(path.name)
    if rllib:
        logs += _read_with(lambda *_: [JoinedTable(_without_repeats(rllib, request))], folder, request)
    return logs


def _read_with(
    reader: Reader | None, path: Path, request: Request, rllib: dict[str, Table] | None = None
) -> list[Log]:
    """RLlib's episodes go on from file to file, so its tables are set aside in `rllib`, if that is given."""
    logs = []
    with naming(str(path)):
        reader = reader or _reader(path)
        if request.header is not None and reader is not delimited.read:
            raise ValueError("`header` applies only to text tables. Leave it out.")
        for found in reader(path, request):
            if isinstance(found, Table) and rllib is not None and "eps_id" in found.names:
                rllib[path.name] = found
            else:
                logs.append(found if isinstance(found, Log) else read_table(found, request))
    for log in logs:
        log.source = f"{path} ({log.source})" if log.source else str(path)
    return logs


def _without_repeats(tables: dict[str, Table], request: Request) -> dict[str, Table]:
    """RLlib's recorder may write all earlier rows again into each file."""

    def begins_with(longer: Table, shorter: Table) -> bool:
        rows = np.arange(shorter.count("eps_id"))
        names = {"eps_id", "t", "obs", "actions", "rewards"} & {*longer.names} & {*shorter.names}
        return all(
            equal_rows(longer.column(name, rows), shorter.column(name)).all() for name in sorted(names)
        )

    longest: dict[str, list[Table]] = {}
    repeated = set()
    for name in sorted(tables, key=lambda name: -tables[name].count("eps_id")):
        alike = longest.setdefault(str(tables[name].labels("eps_id")[:1]), [])
        if not tables[name].count("eps_id") or any(begins_with(other, tables[name]) for other in alike):
            repeated.add(name)
        else:
            alike.append(tables[name])
    if repeated:
        request.notes.append(f"Skipped {counted(len(repeated), 'file')} whose rows another file repeats.")
    return {name: table for name, table in tables.items() if name not in repeated} or tables


def _reader(path: Path) -> Reader:
    """Chooses by content, whatever the file is named."""
    with open(path, "rb") as stream:
        head = stream.read(16)
    if not head:
        raise NotALogError(f"The file is empty: expected a log ({FORMATS}).")
    for signature, reader in _SIGNATURES.items():
        if head.startswith(signature):
            return minari.read if reader is hdf5.read and minari.is_dataset(path.parent) else reader
    for signature, reason in _REFUSED.items():
        if head.startswith(signature):
            raise NotALogError(f"The file {reason}.")
    with open_text(path) as text:
        start = text.read(1024)
    if "\0" in start:
        raise NotALogError(f"The file is in an unknown binary format, or damaged: expected {FORMATS}.")
    # The second line counts too, so that JSON below a comment or a "[" is not mistaken for a table.
    is_json = any(line.lstrip("[ \t").startswith("{") for line in start.lstrip().splitlines()[:2])
    return json_lines.read if is_json else delimited.read
