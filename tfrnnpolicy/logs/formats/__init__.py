"""A reader for each format. None of them executes anything that a file holds."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path

from tfrnnpolicy.logs.formats import (
    arrow,
    datasets,
    delimited,
    hdf5,
    json_lines,
    matlab,
    minari,
    npz,
    records,
)
from tfrnnpolicy.logs.formats.reading import NotALogError, start_of_text
from tfrnnpolicy.logs.load_options import LoadOptions
from tfrnnpolicy.logs.log import Log
from tfrnnpolicy.logs.tables import Table

# Gives tables, which only name columns; or logs, if the format's layout is fixed. A reader may close its file
# once it is asked for the next of them.
Reader = Callable[[Path, LoadOptions], Iterable[Log | Table]]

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
    datasets.is_lerobot: datasets.read_lerobot,
    datasets.is_tensordict: datasets.read_tensordict,
    datasets.is_arrow_dataset: datasets.read_arrow_dataset,
}
_REFUSED = {
    b"\x80": "is a pickle, which could run any code. If you trust it, open it and call `from_arrays`",
    b"\x93NUMPY": "is a single array. Save all the columns together with `np.savez`",
    b"\x1f\x8b": "is compressed with gzip. Unpack it first",
}


def reader_of_dataset(folder: Path) -> Reader | None:
    """The reader of a folder that is one dataset; None for a plain folder of files."""
    return next((reader for is_dataset, reader in _DATASETS.items() if is_dataset(folder)), None)


def reader_of_file(path: Path) -> Reader:
    """Chooses by content, whatever the file is named."""
    if records.is_record(path):
        return lambda file, options: records.read([file], options)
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
    start = start_of_text(path)
    if "\0" in start:
        raise NotALogError(f"The file is in an unknown binary format, or damaged: expected {FORMATS}.")
    # The second line counts too, so that JSON below a comment or a "[" is not mistaken for a table.
    is_json = any(line.lstrip("[ \t").startswith("{") for line in start.lstrip().splitlines()[:2])
    return json_lines.read if is_json else delimited.read
