"""What every reader needs: opening text, and one way to report a damaged file."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import charset_normalizer

# What logs are saved in, likeliest first. Spreadsheets on Windows write the last.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]


class NotALogError(ValueError):
    """The file is something other than a log, as opposed to a log with a fault."""


@contextlib.contextmanager
def decoding(what: str) -> Iterator[None]:
    """Wraps calls into a format's library, which can raise nearly anything on a damaged file."""
    try:
        yield
    except (ImportError, PermissionError):
        raise
    except Exception as error:
        raise ValueError(
            f"Cannot read {what}: it is cut off or damaged ({type(error).__name__}: {error!s:.200}). "
            "Copy or export it again."
        ) from error


def open_text(path: Path) -> TextIO:
    """Opens text with its line ends untouched. The whole file decides its encoding."""
    # A byte that fits no character is harmless in a comment, and is reported with its row in a number.
    return open(path, encoding=_encoding(path.read_bytes()), errors="replace", newline="")


def start_of_text(path: Path) -> str:
    """A file's first characters, enough to tell its format by."""
    with open(path, "rb") as stream:
        head = stream.read(1 << 12)
    return head.decode(_encoding(head), errors="replace")[:1024]


def _encoding(content: bytes) -> str:
    matches = charset_normalizer.from_bytes(content, threshold=99, cp_isolation=_ENCODINGS)
    fitting = [match.encoding for match in matches]
    return min(fitting, key=_ENCODINGS.index, default="utf_8").replace("utf_8", "utf_8_sig")
