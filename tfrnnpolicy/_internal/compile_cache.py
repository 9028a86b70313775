"""Keeps XLA's compilations on disk, so that a second run of a script need not compile again.

TensorFlow writes and reads the files, and finds each by the computation that it holds. It checks neither
the machine nor the file, so here each machine gets a folder and each file a checksum.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import platform
import shlex
import zlib
from pathlib import Path

import numpy as np
import tensorflow as tf

from tfrnnpolicy._internal import files, framework
from tfrnnpolicy._internal.wording import warn

_FLAG = "--tf_xla_persistent_cache_directory"
_MOST_BYTES = 256 << 20
_folder: Path | None = None


def cache_compilations(folder: files.PathLike | None = None) -> None:
    """Keeps what XLA compiles on disk for later runs. Call it straight after the imports.

    The files are machine code, so the folder must be yours alone. It holds up to 256 MB, and may be deleted
    between runs. If the folder cannot be used, there is a warning and the run compiles as usual.

    Args:
        folder: By default `tfrnnpolicy` in `$XDG_CACHE_HOME`, or else in `~/.cache`.
    """
    global _folder
    flags = os.environ.get("TF_XLA_FLAGS", "")
    if _folder is not None:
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
    except (OSError, RuntimeError) as error:
        warn(f"Compilations are not kept on disk: {error}. Pass `cache_compilations` another `folder`.")
        return
    _folder = own
    os.environ["TF_XLA_FLAGS"] = f"{flags} {_FLAG}={shlex.quote(str(own))}".strip()


def seal() -> None:
    """Writes the checksums of new files. A later run discards any file that has none."""
    if _folder is None:
        return
    with contextlib.suppress(OSError):
        for file in _folder.glob("*.pb"):
            if not file.with_suffix(".crc").exists():
                file.with_suffix(".crc").write_bytes(_checksum(file))


def _name_of_machine() -> str:
    """Changes with all that machine code depends on: the processor, TensorFlow's build and XLA's flags."""
    features: object = np.show_config("dicts").get("SIMD Extensions")
    with contextlib.suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        features = sorted({line for line in lines if line.startswith(("flags", "Features"))})
    versions = tf.version.VERSION, tf.version.GIT_VERSION
    facts = platform.machine(), features, os.cpu_count(), versions, os.environ.get("XLA_FLAGS", "")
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


def _checksum(file: Path) -> bytes:
    return b"%08x" % zlib.crc32(file.read_bytes())
