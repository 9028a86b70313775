"""HDF5 files of arrays in any known layout."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tfrnnpolicy._internal import checks
from tfrnnpolicy.logs.formats import layouts
from tfrnnpolicy.logs.formats.reading import decoding
from tfrnnpolicy.logs.load_options import LoadOptions
from tfrnnpolicy.logs.tables import ArrayTable, Table


def read(path: Path, options: LoadOptions) -> Iterator[Table]:
    with open_arrays(path, options) as table:
        yield layouts.recognized(table)


@contextlib.contextmanager
def open_arrays(path: Path, options: LoadOptions) -> Iterator[ArrayTable]:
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
        options.reserve(sum(sizes))
        yield ArrayTable(shapes, load)
