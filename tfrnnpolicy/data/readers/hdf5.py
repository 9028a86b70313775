"""HDF5 files of arrays in any known layout."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tfrnnpolicy._internal import checks
from tfrnnpolicy.data.log import Log
from tfrnnpolicy.data.readers import layouts
from tfrnnpolicy.data.readers.source import Request, decoding
from tfrnnpolicy.data.readers.steps import read_table
from tfrnnpolicy.data.readers.tables import ArrayTable


def read(path: Path, request: Request) -> list[Log]:
    with open_arrays(path, request) as table:
        return [read_table(layouts.recognized(table), request)]


@contextlib.contextmanager
def open_arrays(path: Path, request: Request) -> Iterator[ArrayTable]:
    """A file's datasets, named by their paths. Links to other files are not followed."""
    h5py = checks.require("h5py", "logs", "Reading HDF5")
    shapes, sizes = {}, []

    def visit(name: str, node: Any) -> None:
        if isinstance(node, h5py.Dataset) and not (node.external or node.is_virtual):
            shapes[name] = node.shape or ()
            sizes.append(math.prod(shapes[name]) * node.dtype.itemsize)

    def load(name: str) -> np.ndarray:
        with decoding(f"the dataset `{name}`"):
            return np.asarray(file[name][()])

    with decoding("the HDF5 file"):
        file = h5py.File(path, "r")
    with file:
        with decoding("the HDF5 file"):
            file.visititems(visit)
        request.reserve(sum(sizes))
        yield ArrayTable(shapes, load)
