"""From whatever `Episodes.load` is given to a store, with a report of what was done on the way."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Mapping
from typing import Protocol

from tfrnnpolicy._internal import files
from tfrnnpolicy.data import readers
from tfrnnpolicy.data.assemble import assemble
from tfrnnpolicy.data.log import Column
from tfrnnpolicy.data.readers import memory
from tfrnnpolicy.data.readers.source import Request
from tfrnnpolicy.data.readers.steps import read_table
from tfrnnpolicy.data.readers.tables import Table
from tfrnnpolicy.data.store import Store

_logger = logging.getLogger("tfrnnpolicy")


class DataFrame(Protocol):
    """A pandas, Polars or Arrow table."""

    def __arrow_c_stream__(self, requested_schema: object = None) -> object: ...


Loadable = files.PathLike | DataFrame | Mapping[str, Column] | Iterable[Mapping[str, Column]] | Table


def load(source: Loadable, request: Request) -> tuple[Store, list[str]]:
    """The episodes and the notes on them, which are also logged as one warning."""
    if isinstance(source, str | os.PathLike):
        name, logs = str(source), readers.read(files.local_path(source), request)
    elif request.header is not None:
        raise ValueError("`header` applies only to text tables. Leave it out.")
    else:
        table = source if isinstance(source, Table) else memory.table_of(source, request)
        name, logs = "", [read_table(table, request)]
    store, notes = assemble(logs, request.settings, name)
    notes = request.notes + notes
    if notes:
        _logger.warning("Loaded %s:%s", name or "the log", "".join(f"\n  - {note}" for note in notes))
    return store, notes
