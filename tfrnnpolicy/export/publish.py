"""Putting a finished export in place in one step, so that a reader finds a whole one or none."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from tfrnnpolicy._internal import files
from tfrnnpolicy.export import description

_AT_FDCWD, _EXCHANGE = -100, 2


@contextlib.contextmanager
def published(target: Path, *, versioned: bool) -> Iterator[Path]:
    """Yields an empty folder, which becomes `target` on success.

    A version is never replaced. Any other target is, if it holds an earlier export and nothing else.
    """
    _check_target(target, versioned)
    target = target.resolve()
    with files.staging_folder(target) as staging:
        draft = staging / "new"
        draft.mkdir()
        yield draft
        files.flush(draft)
        _check_target(target, versioned)
        if not versioned and target.exists():
            _swap(draft, target)
            return
        try:
            draft.rename(target)  # fails if another export has arrived since the check
        except OSError:
            _check_target(target, versioned)
            raise


def _check_target(target: Path, versioned: bool) -> None:
    if versioned and os.path.lexists(target):
        raise FileExistsError(
            f"{target} exists, and a version is never overwritten. Pass a higher `version`."
        )
    if versioned and (target.parent / description.FILE).exists():
        raise FileExistsError(
            f"{target.parent} holds an export without a version, so it cannot hold versions. "
            "Choose another `path`."
        )
    if not target.exists():
        return
    if not target.is_dir():
        raise FileExistsError(f"{target} is a file, and an export is a folder. Choose another `path`.")
    if target.samefile(os.curdir):
        raise FileExistsError(f"{target} is the working directory. Export to a folder inside it.")
    try:
        ours = set(description.read(target)["files"])
    except (ValueError, KeyError, TypeError):
        ours = set()
    others = sorted({entry.name for entry in target.iterdir()} - ours)
    others = others or sorted(description.entries(target) - ours)  # such as a user's own `assets.extra`
    if others:
        raise FileExistsError(
            f"{target} holds {others[:5]}, which an export would delete: expected a new or empty folder, "
            "or an earlier export. Choose another `path`, or pass `version=` to add a folder inside it."
        )


def _swap(draft: Path, target: Path) -> None:
    if _exchange(draft, target):
        return
    # Without the system's help, `target` is absent between two renames, though never half written.
    earlier = target.rename(draft.with_name("earlier"))
    try:
        draft.rename(target)
    except BaseException:
        earlier.rename(target)
        raise


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two folders atomically. False where the system or the file system cannot."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return rename is not None and rename(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _EXCHANGE) == 0
