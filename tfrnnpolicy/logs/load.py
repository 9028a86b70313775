"""The pipeline of `Episodes.load`.

formats/     a file        -> a Table: named columns, and the roles that its layout fixes
from_table   a Table       -> a Log: by way of roles, keys, order, ends and values
build        Logs          -> a Store: names, spaces, conversion and validation
"""

from __future__ import annotations

import dataclasses
import logging
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Protocol

import numpy as np

from tfrnnpolicy._internal import files
from tfrnnpolicy._internal.wording import counted, errors_in
from tfrnnpolicy.data.store import Store
from tfrnnpolicy.logs.build import build_store
from tfrnnpolicy.logs.columns import Column, equal_rows, natural_key
from tfrnnpolicy.logs.formats import (
    FORMATS,
    Reader,
    delimited,
    hdf5,
    in_memory,
    npz,
    reader_of_dataset,
    reader_of_file,
    records,
)
from tfrnnpolicy.logs.formats.reading import NotALogError
from tfrnnpolicy.logs.from_table import log_from_table
from tfrnnpolicy.logs.load_options import LoadOptions
from tfrnnpolicy.logs.log import Log
from tfrnnpolicy.logs.tables import JoinedTable, Table

# In a folder, a file named so must load; any other may turn out to be a README.
_LOG_SUFFIXES = {".npz", ".h5", ".hdf5", ".mat", ".csv", ".tsv", ".parquet", ".jsonl", ".arrow"}
_RLLIB_RUN = re.compile(r"run-\d+-\d+")
_logger = logging.getLogger("tfrnnpolicy")


class DataFrame(Protocol):
    """A pandas, Polars or Arrow table."""

    def __arrow_c_stream__(self, requested_schema: object = None) -> object: ...


Loadable = files.PathLike | DataFrame | Mapping[str, Column] | Iterable[Mapping[str, Column]] | Table


def load(source: Loadable, options: LoadOptions) -> tuple[Store, list[str]]:
    """The episodes and the notes on them, which are also logged as one warning."""
    name, notes = "", list[str]()
    if isinstance(source, str | os.PathLike):
        name, logs = str(source), _read_path(files.local_path(source), options, notes)
    elif options.header is not None:
        raise ValueError("`header` applies only to text tables. Leave it out.")
    else:
        table = source if isinstance(source, Table) else in_memory.table_of(source, options)
        logs = [log_from_table(table, options)]
    store, more_notes = build_store(logs, options, name)
    notes += more_notes
    if notes:
        _logger.warning("Loaded %s:%s", name or "the log", "".join(f"\n  - {note}" for note in notes))
    return store, notes


def _read_path(path: Path, options: LoadOptions, notes: list[str]) -> list[Log]:
    """The logs in a file, or in a folder and those below it."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist: expected a file or folder of logs ({FORMATS}).")
    skipped: list[str] = []
    logs = _read_folder(path, options, skipped, notes) if path.is_dir() else _read_with(None, path, options)
    if not logs:
        raise ValueError(f"{path} holds no logs: expected files in one of the formats {FORMATS}.")
    if all(log.is_timed for log in logs):
        logs.sort(key=lambda log: log.start_time or 0.0)  # by name, "feb" would come before "jan"
    if skipped:
        names = ", ".join(skipped[:5]) + (", ..." if len(skipped) > 5 else "")
        notes.append(f"Skipped {counted(len(skipped), 'file')} holding no log: {names}.")
    return logs


def _read_folder(
    folder: Path,
    options: LoadOptions,
    skipped: list[str],
    notes: list[str],
    parents_rllib: dict[str, Table] | None = None,
) -> list[Log]:
    """RLlib writes one recording into several `run-` folders, whose tables are joined in `parents_rllib`."""
    if reader := reader_of_dataset(folder):
        return _read_with(reader, folder, options)
    logs: list[Log] = []
    recorded = sorted(filter(records.is_record, folder.iterdir()))
    rllib = {} if parents_rllib is None else parents_rllib
    for path in sorted(folder.iterdir(), key=lambda path: natural_key(path.name)):
        if path.name.startswith(".") or records.is_record(path):
            continue
        if path.is_dir() and not path.is_symlink():
            logs += _read_folder(
                path, options, skipped, notes, rllib if _RLLIB_RUN.fullmatch(path.name) else None
            )
        elif not path.is_file():
            skipped.append(path.name)
        else:
            try:
                logs += _read_with(None, path, options, rllib)
            except ValueError as error:
                if not isinstance(error.__context__, NotALogError) or path.suffix.lower() in _LOG_SUFFIXES:
                    raise
                skipped.append(path.name)
    if recorded:
        logs += _read_with(lambda *_: records.read(recorded, options), folder, options)
    if rllib and parents_rllib is None:
        logs += _read_with(lambda *_: [JoinedTable(_without_repeats(rllib, notes))], folder, options)
    return logs


def _read_with(
    reader: Reader | None, path: Path, options: LoadOptions, rllib: dict[str, Table] | None = None
) -> list[Log]:
    """RLlib's episodes go on from file to file, so its tables are set aside in `rllib`, if that is given."""
    logs = []
    with errors_in(str(path)):
        reader = reader or reader_of_file(path)
        if options.header is not None and reader is not delimited.read:
            raise ValueError("`header` applies only to text tables. Leave it out.")
        closes_its_file = reader in (npz.read, hdf5.read)
        for found in reader(path, options):
            if isinstance(found, Log):
                logs.append(found)
            elif rllib is not None and "eps_id" in found.names and not closes_its_file:
                is_in_run = _RLLIB_RUN.fullmatch(path.parent.name)
                rllib[f"{path.parent.name}/{path.name}" if is_in_run else path.name] = found
            else:
                logs.append(log_from_table(found, options))
    return [
        dataclasses.replace(log, source=f"{path} ({log.source})" if log.source else str(path)) for log in logs
    ]


def _without_repeats(tables: dict[str, Table], notes: list[str]) -> dict[str, Table]:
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
        notes.append(f"Skipped {counted(len(repeated), 'file')} whose rows another file repeats.")
    ids = [
        set(table.labels("eps_id").ravel().tolist()) for name, table in tables.items() if name not in repeated
    ]
    if joins := sum(map(len, ids)) - len(set().union(*ids)):
        notes.append(
            f"Made {counted(joins, 'join')} between files that share an 'eps_id', as RLlib's episodes go on "
            "from file to file. If each file numbers its own episodes, load the files apart and add them "
            "with `+`."
        )
    return {name: table for name, table in tables.items() if name not in repeated} or tables
