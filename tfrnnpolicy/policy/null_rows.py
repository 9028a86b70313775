"""A batch from JSON in which some rows hold `null`. Those rows are bad, and the others must still run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfrnnpolicy._internal import trees
from tfrnnpolicy.data.batch import Steps
from tfrnnpolicy.spaces import conversion
from tfrnnpolicy.spaces.interface import Interface
from tfrnnpolicy.spaces.probes import random_inputs


def unreadable(interface: Interface, given: Mapping[str, Any], count: int) -> np.ndarray:
    """`[count]`: the rows that hold None where a number should be."""
    present = {name: value for name, value in given.items() if value is not None}
    found = np.zeros(count, bool)
    for row in range(count):
        try:
            alone = _rows(present, [row])
        except (IndexError, TypeError):  # no batch of `count` rows, which the caller reports
            return np.zeros(count, bool)
        if _holds_none(alone):
            try:
                conversion.to_dense(interface, {**given, **alone}, 1)
            except (ValueError, TypeError):
                found[row] = True
    return found


def dense_without(interface: Interface, given: Mapping[str, Any], bad: np.ndarray) -> Steps:
    """The dense inputs `[B, ...]`, with stand-ins for the `bad` rows."""
    if bad.all():
        return random_inputs(interface, np.random.default_rng(0), len(bad), 1)
    good = np.flatnonzero(~bad)
    inputs = conversion.to_dense(interface, _rows(given, good.tolist()), 1)
    return trees.take(inputs, trees.spreading(~bad))


def with_nans(value: Any) -> Any:
    """Nested lists, tuples and dicts with NaN in place of None."""
    if isinstance(value, Mapping):
        return {key: with_nans(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(with_nans, value))
    return np.nan if value is None else value


def _rows(batch: Any, rows: Sequence[int]) -> Any:
    if isinstance(batch, Mapping):
        return {key: _rows(part, rows) for key, part in batch.items()}
    if isinstance(batch, tuple):
        return tuple(_rows(part, rows) for part in batch)
    if isinstance(batch, np.ndarray):
        return batch[rows]
    return None if batch is None else [batch[row] for row in rows]


def _holds_none(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_holds_none, value.values()))
    is_nest = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype == object)
    return any(map(_holds_none, value)) if is_nest else value is None
