"""Writing files so that a crash or a full disk never harms what was there, and versioning them."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tfrnnpolicy._internal.wording import warn

PathLike = str | os.PathLike[str]

# The open descriptor of each folder that a thread of this process has claimed.
_claims: dict[tuple[int, Path], int] = {}


def local_path(path: PathLike) -> Path:
    """A path with "~" expanded. An address such as "gs://..." is refused, and not taken for a folder."""
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", os.fspath(path)):
        raise ValueError(
            f"{os.fspath(path)!r} is an address: expected a path on a mounted file system. Use a local path, "
            "and copy the files with `tf.io.gfile.copy` or your storage's own tool."
        )
    return Path(path).expanduser()


@contextlib.contextmanager
def staged(path: PathLike) -> Iterator[Path]:
    """Yields a temporary path of the same name; the file made there replaces `path` on success."""
    target = local_path(path)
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


def check_writable(name: str, path: PathLike) -> None:
    """Refuses, before any work is done, a file that could not be written afterwards."""
    target = local_path(path)
    if target.is_dir():
        raise IsADirectoryError(f"`{name}` is {target}, a folder: expected the path of a file.")
    nearest = next(folder for folder in target.absolute().parents if folder.exists())
    if not nearest.is_dir():
        raise NotADirectoryError(
            f"`{name}`: {nearest} is a file, and a folder is needed. Choose another path."
        )
    if not os.access(nearest, os.W_OK):
        raise PermissionError(f"`{name}`: {nearest} cannot be written to. Choose another path.")


@contextlib.contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Makes `folder` if need be, and keeps other threads and processes from claiming it during the block.

    The system frees the claim when its process ends, however that happens. Windows has no such lock.
    """
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        try:
            yield
        finally:
            for path in made:
                with contextlib.suppress(OSError):
                    path.rmdir()  # only if nothing was written


def remove_drafts(folder: Path, name: str = "*") -> None:
    """Removes what a killed process left half written in a folder that the caller has claimed."""
    for draft in folder.glob(f".{name}.*.partial"):
        shutil.rmtree(draft, ignore_errors=True)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    claim = (threading.get_ident(), folder.resolve())
    if sys.platform == "win32" or claim in _claims:
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BlockingIOError(
                f"Another run is writing to {folder}. Wait for it to end, or give this one a folder of its "
                "own."
            ) from None
        except OSError as error:
            warn(f"Cannot lock {folder} ({error}): let no other run write to it.")
        _claims[claim] = descriptor
        yield
    finally:
        _claims.pop(claim, None)
        os.close(descriptor)


def _drop_claims() -> None:
    """A forked env worker must not keep a folder locked after its parent has been killed."""
    while _claims:
        os.close(_claims.popitem()[1])


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_drop_claims)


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
