"""Writing files so that a crash or a full disk never harms what was there, and versioning them."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def staged(path: PathLike) -> Iterator[Path]:
    """Yields a temporary path of the same name; the file made there replaces `path` on success."""
    target = Path(path)
    with staging_folder(target) as folder:
        draft = folder / target.name
        yield draft
        flush(draft)
        os.replace(draft, target)


@contextlib.contextmanager
def staging_folder(target: Path) -> Iterator[Path]:
    """A hidden folder beside `target`: on the same file system, so that a rename is atomic."""
    target.parent.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=f".{target.name}.", suffix=".partial", dir=target.parent))
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def flush(path: Path) -> None:
    """Forces a file, or every file in a folder, onto the disk."""
    for file in [path] if path.is_file() else filter(Path.is_file, path.rglob("*")):
        with open(file, "rb+") as stream:
            os.fsync(stream.fileno())


def check_format_version(what: str, found: Any, newest: int) -> None:
    """Refuses a stored object that a later release wrote, or that has no version."""
    if not isinstance(found, int) or found < 1:
        raise ValueError(f"{what} has no valid format version (found {found!r}): it is damaged or foreign.")
    if found > newest:
        raise ValueError(
            f"{what} has format version {found}, and this tfrnnpolicy reads up to {newest}. "
            "Upgrade tfrnnpolicy to open it."
        )
