"""What every reader needs: the user's request, the size limit, and one way to report a damaged file."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

import charset_normalizer

DEFAULT_MAX_BYTES = 8 * 2**30
# What logs are saved in, likeliest first. Spreadsheets on Windows write the last.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]


class NotALogError(ValueError):
    """The file is something other than a log, as opposed to a log with a fault."""


@dataclasses.dataclass
class Request:
    """One call of `Episodes.load`, which may span many files."""

    columns: Mapping[str, Any]
    time_limit: int | None
    max_bytes: int
    notes: list[str] = dataclasses.field(default_factory=list)
    reserved: int = 0

    def reserve(self, size: int) -> None:
        """Counts `size` bytes that are about to be unpacked, and refuses them if they pass the limit."""
        self.reserved += size
        if self.reserved > self.max_bytes:
            raise ValueError(
                f"The log would unpack to at least {self.reserved:,} bytes, and `max_bytes` is "
                f"{self.max_bytes:,}. Raise `max_bytes` if you trust the file and have the memory."
            )

    def refuse_columns(self, kind: str) -> None:
        """For formats that say themselves what each array is."""
        if self.columns:
            raise ValueError(f"`columns` does not apply to {kind}, whose layout is fixed. Leave it out.")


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
    """Opens text with its line ends untouched."""
    with open(path, "rb") as stream:
        head = stream.read(1 << 16)
        if stream.read(1):
            head = head.rstrip(bytes(range(128, 256)))  # the cut may fall inside a character
    fitting = [
        match.encoding for match in charset_normalizer.from_bytes(head, threshold=99, cp_isolation=_ENCODINGS)
    ]
    encoding = min(fitting, key=_ENCODINGS.index, default="utf_8").replace("utf_8", "utf_8_sig")
    # A byte that fits no character is harmless in a comment, and is reported with its row in a number.
    return open(path, encoding=encoding, errors="replace", newline="")


def natural_key(name: str) -> list[Any]:
    """Sorts "run2" before "run10"."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d{1,30})", name))]
