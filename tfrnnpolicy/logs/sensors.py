"""Finds readings that are valid numbers and no measurements: a logger's fault codes, and frozen sensors."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy._internal.wording import counted
from tfrnnpolicy.logs.columns import Where, runs_of
from tfrnnpolicy.spaces.names import Names
from tfrnnpolicy.spaces.spec import Group, Leaf, Spec

_MOST_SENSORS = 256  # in one vector; a longer one holds pixels or features
_LEAST_STEPS = 100
# A fault code lies this many times the range of all other readings away from them, in few of the steps.
_FAR, _MOST_CODES = 10, 0.2
# A sensor has frozen if it repeats itself for this many steps, and otherwise at few of them.
_FROZEN_STEPS, _MOST_REPEATS = 30, 0.5
_MOST_NOTES = 5


def fault_notes(spec: Spec, observations: Tree, names: Names, last: np.ndarray, where: Where) -> list[str]:
    """Notes on the observations `[N, ...]` of episodes that end at the steps `last`."""
    notes = []
    for name, readings in _sensors(spec, observations, names):
        low, high = readings.min(), readings.max()
        if low == high:
            continue
        notes += _code_notes(name, readings, low, where) or _code_notes(name, readings, high, where)
        # A value at the end of its range is saturated, and one of 0 is switched off.
        repeats = readings[1:] == readings[:-1]
        is_held = repeats & (readings[1:] != low) & (readings[1:] != high) & (readings[1:] != 0)
        is_held[last[:-1]] = False
        starts, lengths = runs_of(is_held)
        is_long = lengths + 1 >= _FROZEN_STEPS
        frozen = lengths[is_long].sum()
        if (
            frozen
            and repeats.sum() - frozen < _MOST_REPEATS * (len(repeats) - frozen)
            and 2 * frozen < len(repeats)
        ):
            start = int(starts[lengths.argmax()])
            notes.append(
                f"{name} stays at {readings[start]:g} for {lengths.max() + 1:,} steps from {where(start)}, "
                "and elsewhere changes at most steps. If its sensor froze, empty those cells and pass "
                "`missing='drop'`."
            )
    more = [f"There are {len(notes) - _MOST_NOTES} more such readings."] if len(notes) > _MOST_NOTES else []
    return notes[:_MOST_NOTES] + more


def _sensors(spec: Spec, values: Tree, names: Names) -> Iterator[tuple[str, np.ndarray]]:
    """The name and the readings `[N]` of each continuous entry."""
    if isinstance(spec, Group):
        for key, child in spec.children.items():
            yield from _sensors(child, values[key], names)
    elif isinstance(spec, Leaf) and values.dtype.kind == "f" and len(values) >= _LEAST_STEPS:
        entries = values.reshape(len(values), -1)
        labels = names.get(spec.name, {}).get("entries")
        for index in range(entries.shape[1] if entries.shape[1] <= _MOST_SENSORS else 0):
            name = repr(labels[index]) if labels else f"`{spec.name}[{index}]`"
            yield name, np.ascontiguousarray(entries[:, index])


def _code_notes(name: str, readings: np.ndarray, extreme: np.floating, where: Where) -> list[str]:
    is_code = readings == extreme
    low, high = (
        float(readings.min(where=~is_code, initial=np.inf)),
        float(readings.max(where=~is_code, initial=-np.inf)),
    )
    distance = max(low - float(extreme), float(extreme) - high)
    if is_code.mean() > _MOST_CODES or not 0 < _FAR * (high - low) < distance:
        return []
    return [
        f"{name} is {extreme:g} at {counted(int(is_code.sum()), 'step')}, the first at "
        f"{where(int(is_code.argmax()))}, and elsewhere from {low:.4g} to {high:.4g}. If that stands for no "
        f"value, pass `missing_values=[{extreme!s}]`, with `missing='previous'` or `missing='drop'`."
    ]
