"""The checkpoint's file: one `.npz` of plain arrays and a JSON header. Loading it runs no code."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, is_zipfile

import numpy as np

from tfrnnpolicy._internal import compat, files
from tfrnnpolicy._internal.versions import FORMAT_VERSION

FILE_NAME = "checkpoint.npz"
FORMAT = "tfrnnpolicy checkpoint"
# `zipfile` raises RuntimeError for a method or flag that it lacks, which one flipped bit can ask for.
UNREADABLE = (ValueError, LookupError, TypeError, OSError, EOFError, RuntimeError, BadZipFile, zlib.error)

# In the header, `{_ARRAY: name}` stands for the array of that name.
_ARRAY = "$array"


def write(path: Path, content: Mapping[str, Any]) -> None:
    """Replaces the file whole. `content` is JSON in which a NumPy array may stand for any value."""
    arrays: dict[str, Any] = {}

    def set_aside(value: Any, name: str) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            if value.dtype.hasobject:
                raise TypeError(f"A checkpoint holds only numbers and text, and `{name}` holds objects.")
            arrays[name] = value
            return {_ARRAY: name}
        if isinstance(value, Mapping):
            return {key: set_aside(part, f"{name}/{key}".lstrip("/")) for key, part in value.items()}
        if isinstance(value, list | tuple):
            return [set_aside(part, f"{name}/{index}") for index, part in enumerate(value)]
        return value

    header = json.dumps({"format": FORMAT, "format_version": FORMAT_VERSION, **set_aside(content, "")})
    with files.staged(path) as draft:
        np.savez(draft, header=np.frombuffer(header.encode(), np.uint8), **arrays)


def read(path: Path) -> dict[str, Any]:
    """What `write` was given, with `format_version`. An earlier version comes in today's form."""
    if not is_zipfile(path):
        raise ValueError("it is damaged, or not a tfrnnpolicy checkpoint")
    with np.load(path, allow_pickle=False) as stored:
        text = stored["header"].tobytes() if "header" in stored else "{}"
        header = json.loads(text)
        if not isinstance(header, dict) or header.get("format") != FORMAT:
            raise ValueError("it is not a tfrnnpolicy checkpoint")
        files.check_format_version("it", header.get("format_version"), FORMAT_VERSION)
        if header["format_version"] == 1:
            return compat.checkpoint_from_version_1(header, stored)
        return json.loads(text, object_hook=lambda value: stored[value[_ARRAY]] if _ARRAY in value else value)
