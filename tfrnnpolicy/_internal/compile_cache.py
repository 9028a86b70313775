"""Keeps XLA's compilations on disk, so that a second run of a script need not compile again.

TensorFlow writes and reads the files, and finds each by the computation that it holds. It checks neither
the machine nor the file, so here each machine gets a folder and each file a checksum.
"""

from __future__ import annotations

import atexit
import contextlib
import hashlib
import os
import platform
import re
import shutil
import time
import zlib
from pathlib import Path

import numpy as np
import tensorflow as tf

from tfrnnpolicy._internal import files, framework
from tfrnnpolicy._internal.wording import warn

# TensorFlow 2.21 logs an error when it reads a file, and does not always find the same computation again.
IS_SUPPORTED = tuple(map(int, tf.__version__.split(".")[:2])) >= (2, 22)
_FLAG = "--tf_xla_persistent_cache_directory"
_MOST_BYTES = 256 << 20
_LEAST_FREE_BYTES = 1 << 30  # TensorFlow fails a compilation that it cannot write.
_SECONDS_TO_WRITE = 3600
_folder: Path | None = None


def cache_compilations(folder: files.PathLike | None = None) -> None:
    """Keeps what XLA compiles on disk for later runs. Call it straight after the imports.

    The files are machine code, so the folder must be yours alone. It is cut down to 256 MB, and may be
    deleted between runs. If the folder cannot be used, or its disk has less than 1 GB free, there is a
    warning and the run compiles as usual. The same goes for TensorFlow before 2.22.

    Args:
        folder: By default `tfrnnpolicy` in `$XDG_CACHE_HOME`, or else in `~/.cache`.
    """
    global _folder
    if not IS_SUPPORTED:
        warn(
            "Compilations are not kept on disk: that needs TensorFlow 2.22 or later, "
            f"and this is {tf.__version__}."
        )
        return
    if _folder is not None:
        if folder is not None and files.local_path(folder).resolve() != _folder.parent:
            warn(f"Compilations are already kept in {_folder.parent}, so `folder` is not used.")
        return
    if framework.has_started():
        warn("`cache_compilations` came too late, since TensorFlow has started. Call it after the imports.")
        return
    try:
        if folder is None:
            folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tfrnnpolicy")
        own = files.local_path(folder).resolve() / _name_of_machine()
        _make_private(own)
        _remove_unusable(own)
        if shutil.disk_usage(own).free < _LEAST_FREE_BYTES:
            raise OSError(f"the disk of {own} has less than 1 GB free")
    except (OSError, RuntimeError) as error:
        warn(f"Compilations are not kept on disk: {error}. Pass `cache_compilations` another `folder`.")
        return
    _folder = own
    escaped = str(own).replace("\\", "\\\\").replace('"', '\\"')  # as XLA reads a flag, not as a shell does
    os.environ["TF_XLA_FLAGS"] = f'{_users_flags()} {_FLAG}="{escaped}"'.strip()
    atexit.register(seal)  # for what Keras compiles by itself


def seal() -> None:
    """Writes the checksums of new files. A later run discards any file that has none."""
    if _folder is None:
        return
    with contextlib.suppress(OSError):
        for file in _folder.glob("*.pb"):
            if not file.with_suffix(".crc").exists():
                file.with_suffix(".crc").write_bytes(_checksum(file))


def _users_flags() -> str:
    """`TF_XLA_FLAGS`, without the folder that a parent process has added."""
    return re.sub(rf'{_FLAG}="(\\.|[^"\\])*"', "", os.environ.get("TF_XLA_FLAGS", "")).strip()


def _name_of_machine() -> str:
    """Changes with all that machine code depends on: the processors, TensorFlow's build and XLA's flags."""
    features: object = np.show_config("dicts").get("SIMD Extensions")
    with contextlib.suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        features = sorted({line for line in lines if line.startswith(("flags", "Features"))})
    versions = tf.version.VERSION, tf.version.GIT_VERSION
    driver = Path("/proc/driver/nvidia")
    gpus = [
        file.read_text() for file in sorted([*driver.glob("version"), *driver.glob("gpus/*/information")])
    ]
    flags = [os.environ.get("XLA_FLAGS", ""), _users_flags()]
    facts = platform.machine(), features, os.cpu_count(), gpus, versions, flags
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _make_private(folder: Path) -> None:
    folder.mkdir(0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & 0o022):
        raise PermissionError(f"other users can write to {folder}")
    files.check_writable("folder", folder / "probe")


def _remove_unusable(folder: Path) -> None:
    """Removes damaged files, those without a checksum, and the oldest ones beyond the limit."""
    kept, size = set(), 0
    for file in sorted(folder.glob("*.pb"), key=os.path.getmtime, reverse=True):
        size += file.stat().st_size
        with contextlib.suppress(OSError):
            if size <= _MOST_BYTES and file.with_suffix(".crc").read_bytes() == _checksum(file):
                kept.add(file.stem)
    for file in [*folder.glob("*.pb"), *folder.glob("*.crc")]:
        if file.stem not in kept:
            file.unlink(missing_ok=True)
    for file in folder.glob("*.tmp"):  # A killed run leaves them, but a recent one may be in use.
        with contextlib.suppress(OSError):
            if time.time() - file.stat().st_mtime > _SECONDS_TO_WRITE:
                file.unlink()


def _checksum(file: Path) -> bytes:
    return b"%08x" % zlib.crc32(file.read_bytes())
