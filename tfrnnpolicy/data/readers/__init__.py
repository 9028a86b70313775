"""Readers of logged trajectories, one for each format. None of them executes anything that a file holds."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from tfrnnpolicy.data.log import Log, counted, naming
from tfrnnpolicy.data.readers import delimited, hdf5, matlab, minari, npz, parquet, rllib
from tfrnnpolicy.data.readers.source import NotALogError, Request, natural_key, open_text

Reader = Callable[[Path, Request], list[Log]]

FORMATS = "npz, HDF5, Minari, RLlib JSON lines, MATLAB .mat, CSV, TSV or Parquet"
_SIGNATURES: dict[bytes, Reader] = {
    b"PK\x03\x04": npz.read,
    b"\x89HDF": hdf5.read,
    b"MATLAB 5.0 MAT": matlab.read,
    b"MATLAB 7.3 MAT": matlab.read,
    b"PAR1": parquet.read,
}
_REFUSED = {
    b"\x80": "is a pickle, which could run any code. If you trust it, open it and call `from_arrays`",
    b"\x93NUMPY": "is a single array. Save all the columns together with `np.savez`",
    b"\x1f\x8b": "is compressed with gzip. Unpack it first",
}
# In a folder, a file named so must load; any other may turn out to be a README.
_LOG_SUFFIXES = {".npz", ".h5", ".hdf5", ".mat", ".csv", ".tsv", ".parquet", ".jsonl"}


def read(path: Path, request: Request) -> list[Log]:
    """The logs in a file, or in a folder and those below it."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist: expected a file or folder of logs ({FORMATS}).")
    skipped: list[str] = []
    logs = _read_folder(path, request, skipped) if path.is_dir() else _read_with(_reader, path, request)
    if not logs:
        raise ValueError(f"{path} holds no logs: expected files in one of the formats {FORMATS}.")
    if skipped:
        names = ", ".join(skipped[:5]) + (", ..." if len(skipped) > 5 else "")
        request.notes.append(f"Skipped {counted(len(skipped), 'file')} holding no log: {names}.")
    return logs


def _read_folder(folder: Path, request: Request, skipped: list[str]) -> list[Log]:
    if minari.is_dataset(folder):
        return _read_with(lambda _: minari.read, folder, request)
    logs = []
    for path in sorted(folder.iterdir(), key=lambda path: natural_key(path.name)):
        if path.name.startswith("."):
            continue
        if path.is_dir() and not path.is_symlink():
            logs += _read_folder(path, request, skipped)
        elif not path.is_file():
            skipped.append(path.name)
        else:
            try:
                logs += _read_with(_reader, path, request)
            except ValueError as error:
                if not isinstance(error.__context__, NotALogError) or path.suffix.lower() in _LOG_SUFFIXES:
                    raise
                skipped.append(path.name)
    return logs


def _read_with(choose: Callable[[Path], Reader], path: Path, request: Request) -> list[Log]:
    with naming(str(path)):
        logs = choose(path)(path, request)
    for log in logs:
        log.source = f"{path} ({log.source})" if log.source else str(path)
    return logs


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
    is_json = any(line.lstrip().startswith("{") for line in start.lstrip().splitlines()[:2])
    return rllib.read if is_json else delimited.read
