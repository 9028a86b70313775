"""What every reader needs: the user's request, the size limit, and one way to report a damaged file."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import inspect
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

import charset_normalizer
import numpy as np
from numpy.typing import ArrayLike

from tfrnnpolicy._internal import checks
from tfrnnpolicy.data.assemble import Settings

# From the columns `[N, ...]` of every step, and those of the step after each, to the rewards `[N]`.
RewardFunction = Callable[[Mapping[str, np.ndarray], Mapping[str, np.ndarray]], ArrayLike]

DEFAULT_MAX_BYTES = 8 * 2**30
# What logs are saved in, likeliest first. Spreadsheets on Windows write the last.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]


class NotALogError(ValueError):
    """The file is something other than a log, as opposed to a log with a fault."""


@dataclasses.dataclass
class Request:
    """One call of `Episodes.load`, which may span many files and describes each option.

    Attributes:
        text_columns: Those of the table being read whose cells stay text, even if they look like booleans.
        reserved: The bytes unpacked so far.
    """

    columns: Mapping[str, Any]
    settings: Settings
    max_bytes: int
    reward: RewardFunction | None = None
    missing: str = "error"
    max_gap: float | None = None
    time_format: str | None = None
    header: Sequence[str] | None = None
    notes: list[str] = dataclasses.field(default_factory=list)
    text_columns: Collection[str] = ()
    reserved: int = 0

    def __post_init__(self) -> None:
        self.max_bytes = checks.whole("max_bytes", self.max_bytes, "bytes")
        checks.one_of("missing", self.missing, ("error", "previous", "drop"))
        if not (self.reward is None or _takes_two(self.reward)):
            raise TypeError(
                f"`reward`: expected a function of two arguments, (step, following), "
                f"got {self.reward!r:.60}. "
                "To name a column, pass `columns={'reward': name}`."
            )
        if self.reward is not None and self.columns.get("reward") is not None:
            raise ValueError("`reward` and `columns['reward']` were both given. Pass only one.")
        if self.max_gap is not None and self.max_gap != math.inf:
            checks.within("max_gap", self.max_gap, 0)
        if self.header is not None:
            self.header = checks.names("header", self.header)

    def reserve(self, size: int) -> None:
        """Counts `size` bytes that are about to be unpacked, and refuses them if they pass the limit."""
        self.reserved += size
        if self.reserved > self.max_bytes:
            raise ValueError(
                f"The log would unpack to at least {self.reserved:,} bytes, and `max_bytes` is "
                f"{self.max_bytes:,}. Raise `max_bytes` if you trust the file and have the memory."
            )

    def keep_as_text(self, columns: Mapping[str, str]) -> None:
        """Sets `text_columns` to those for which `choices` lists words. `columns` is by part."""
        self.text_columns = {
            columns[part]
            for part, choices in (self.settings.choices or {}).items()
            if part in columns and any(isinstance(choice, str) for choice in choices)
        }

    def refuse_table_options(self, kind: str, *, takes_columns: bool = False) -> None:
        """For formats that say themselves what each array is."""
        columns = self.columns.keys() - (
            {"action_mask"} if self.columns.get("action_mask") is None else set()
        )
        given = {name: getattr(self, name) is not None for name in ("reward", "max_gap", "time_format")}
        given |= {"missing": self.missing != "error", "columns": bool(columns) and not takes_columns}
        for name in filter(given.__getitem__, given):
            raise ValueError(
                f"`{name}` does not apply to {kind}, whose layout is fixed. Leave it out, or load the log "
                "and then its `to_table()`."
            )


def _takes_two(function: Any) -> bool:
    try:
        inspect.signature(function).bind(None, None)
    except TypeError:
        return False
    except ValueError:  # a built-in function need not state its arguments
        return True
    return True


def in_seconds(duration: float | datetime.timedelta | None) -> float | None:
    """A duration as a number. Numbers stay as they are."""
    if isinstance(duration, datetime.timedelta | np.timedelta64):
        return float(np.timedelta64(duration, "us") / np.timedelta64(1, "s"))
    return duration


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
