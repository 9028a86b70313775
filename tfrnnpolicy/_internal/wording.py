"""Helpers for messages."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator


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
