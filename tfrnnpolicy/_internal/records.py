"""The files in which an `Actor` records its steps: JSON lines, of which the first describes the rest."""

from __future__ import annotations

import contextlib
import datetime
import json
import os
import secrets
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tfrnnpolicy._internal import files
from tfrnnpolicy._internal.wording import warn

SUFFIX, KIND, FORMAT_VERSION = ".record.jsonl", "tfrnnpolicy record", 1
_SYNC_SECONDS = 1.0


class RecordFile:
    """Appends rows to a new file in a folder. A forked process gets a file of its own.

    Rows reach the system at once, and so survive a crash of the process. They reach the disk within a second.
    """

    def __init__(self, folder: files.PathLike, header: Mapping[str, Any]):
        self._folder = files.local_path(folder).resolve()
        files.check_writable("record", self._folder / SUFFIX)
        self._folder.mkdir(parents=True, exist_ok=True)
        self._header = {"kind": KIND, "format_version": FORMAT_VERSION, **header}
        self._lock = threading.Lock()
        self._path: Path | None = None
        self._process = os.getpid()
        self._awaits_sync = False

    def append(self, rows: Sequence[Mapping[str, Any]]) -> None:
        """A failure is only warned of, since the policy may be running a plant."""
        with self._lock:
            if self._path is None or self._process != os.getpid():
                now = datetime.datetime.now(datetime.UTC)
                self._path = self._folder / f"{now:%Y%m%d-%H%M%S-%f}-{secrets.token_hex(3)}{SUFFIX}"
                self._process, self._awaits_sync = os.getpid(), False
            try:
                with open(self._path, "ab") as stream:
                    lines = rows if stream.tell() else [self._header, *rows]
                    stream.write("".join(json.dumps(line) + "\n" for line in lines).encode())
            except OSError as error:
                with contextlib.suppress(OSError):
                    if self._path.stat().st_size:  # Its last line may be cut off, so nothing more can follow.
                        self._path = None
                warn(f"Steps are not being recorded in {self._folder}: {error.strerror}.")
                return
            if not self._awaits_sync:
                self._awaits_sync = True
                timer = threading.Timer(_SYNC_SECONDS, self._sync, [self._path])
                timer.daemon = True
                timer.start()

    def _sync(self, path: Path) -> None:
        self._awaits_sync = False
        with contextlib.suppress(OSError), open(path, "r+b") as stream:
            os.fsync(stream.fileno())
