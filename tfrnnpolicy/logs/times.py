"""Reads a column of times."""

from __future__ import annotations

import datetime

import numpy as np

from tfrnnpolicy.logs.columns import Where

_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
# Numbers from here on are taken for a clock's, as seconds since 1970 are, and not for durations.
CLOCK_NUMBERS = 1e8


def read_times(
    name: str, labels: np.ndarray, time_format: str | None, where: Where
) -> tuple[np.ndarray, bool]:
    """Times `[N]`, in seconds or else as the numbers that were logged, and whether a clock gave them."""
    labels = labels.reshape(len(labels))
    if labels.dtype.kind in "Mm":
        times, is_clock = (labels - np.zeros((), labels.dtype)) / np.timedelta64(1, "s"), True
    elif time_format is None and (numbers := _numbers(labels)) is not None:
        times, is_clock = numbers, bool(numbers.min() >= CLOCK_NUMBERS)
    else:
        times, is_clock = (
            np.array([_seconds(name, labels, row, time_format, where) for row in range(len(labels))]),
            True,
        )
    if not np.isfinite(times).all():
        raise ValueError(f"`{name}` is empty at {where(int(np.isfinite(times).argmin()))}: expected a time.")
    return times, is_clock


def _numbers(labels: np.ndarray) -> np.ndarray | None:
    try:
        return labels if labels.dtype.kind == "i" else labels.astype(np.float64)
    except (ValueError, TypeError):
        return None


def _seconds(name: str, labels: np.ndarray, row: int, time_format: str | None, where: Where) -> float:
    text = str(labels[row])
    try:
        time = (
            datetime.datetime.strptime(text, time_format)
            if time_format
            else datetime.datetime.fromisoformat(text)
        )
    except ValueError:
        expected = (
            f"the `time_format` {time_format!r}" if time_format else "ISO 8601, such as 2025-01-31 14:05"
        )
        raise ValueError(
            f"`{name}` holds {text!r:.40} at {where(row)}: expected {expected}. Pass its format, such as "
            "`time_format='%d/%m/%Y %H:%M'`. If the day is in another column, name both, as in "
            "`columns={'time': ['Date', 'Time']}`. To keep the rows' order, pass `columns={'time': None}`."
        ) from None
    return (time.replace(tzinfo=time.tzinfo or datetime.UTC) - _EPOCH).total_seconds()
