"""Helpers for messages."""

from __future__ import annotations

import contextlib
import inspect
import sys
import warnings
from collections.abc import Iterator

_OUR_CALLERS = ("tfrnnpolicy", "keras", "contextlib")


def counted(count: int, noun: str) -> str:
    """Such as "1 episode", "2,000 episodes" and "3 passes"."""
    plural = "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{'' if count == 1 else plural}"


@contextlib.contextmanager
def errors_in(source: str) -> Iterator[None]:
    """Puts a name, such as a file's, in front of any complaint about its content."""
    try:
        yield
    except (ValueError, TypeError) as error:
        if not source:
            raise
        raise ValueError(f"{source}: {error}") from error.__cause__


def warn(message: str) -> None:
    """Warns at the first line of the call stack that lies outside this package."""
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in _OUR_CALLERS:
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)


def bar_verbosity(verbose: int) -> int:
    """For Keras' progress bar: 2, which prints one plain line, in place of 1 where the output is a file."""
    is_watched = sys.stdout.isatty() or "ipykernel" in sys.modules
    return 2 if verbose == 1 and not is_watched else verbose
