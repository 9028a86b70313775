"""NumPy archives: this library's own, and arrays in any known layout."""

from __future__ import annotations

import math
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tfrnnpolicy.logs.formats import layouts, saved
from tfrnnpolicy.logs.formats.reading import NotALogError, decoding
from tfrnnpolicy.logs.load_options import LoadOptions
from tfrnnpolicy.logs.log import Log
from tfrnnpolicy.logs.tables import ArrayTable, Table


def read(path: Path, options: LoadOptions) -> Iterator[Log | Table]:
    with decoding("the npz archive"):
        archive = zipfile.ZipFile(path)
    with archive:
        members = {info.filename[:-4]: info for info in archive.infolist() if info.filename.endswith(".npy")}
        if not members:
            raise NotALogError("The file is a zip archive without arrays. Save a spreadsheet as CSV first.")
        options.reserve(sum(info.file_size for info in members.values()))
        headers = {name: _header(archive, info) for name, info in members.items()}

        def load(name: str) -> np.ndarray:
            if headers[name][1].hasobject:
                raise ValueError(
                    f"`{name}` is an array of pickled objects, which could run any code: expected numbers. "
                    f"Save each part of a dict as an array of its own, named like `{name}/position`."
                )
            with decoding(f"the array `{name}`"), archive.open(members[name]) as stream:
                array = np.lib.format.read_array(stream, allow_pickle=False)
                if stream.read(1):  # Reaching the end also verifies the checksum.
                    raise ValueError("it is longer than its header says")
                return array

        table = ArrayTable({name: shape for name, (shape, _) in headers.items()}, load)
        yield saved.read(table, options) if saved.HEADER in members else layouts.recognized(table)


def _header(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> tuple[tuple[int, ...], np.dtype]:
    with decoding(f"the array `{info.filename[:-4]}`"), archive.open(info) as stream:
        old = np.lib.format.read_magic(stream) == (1, 0)
        shape, _, dtype = (
            np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        )(stream)
        # NumPy would allocate what the header claims before it found the data missing.
        if not dtype.hasobject and math.prod(shape) * max(dtype.itemsize, 1) > info.file_size:
            raise EOFError(f"{info.file_size:,} bytes cannot hold the shape {list(shape)}")
    return shape, dtype
