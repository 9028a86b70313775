"""Finds readings that are valid numbers and no measurements: a logger's fault codes, and frozen sensors."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy._internal.wording import counted
from tfrnnpolicy.logs.columns import Where, runs_of
from tfrnnpolicy.spaces.names import Names
from tfrnnpolicy.spaces.spec import Group, Leaf, Spec

_MOST_SENSORS = 256  # in one vector; a longer one holds pixels or features
_LEAST_STEPS = 20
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
        notes += _code_notes(name, readings, where)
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


def action_notes(spec: Spec, actions: Tree, names: Names, where: Where) -> list[str]:
    """Notes on fault codes in the actions `[N, ...]`. An action may well stay the same."""
    found = (_code_notes(name, values, where) for name, values in _sensors(spec, actions, names))
    return [note for notes in found for note in notes][:_MOST_NOTES]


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


def _code_notes(name: str, readings: np.ndarray, where: Where) -> list[str]:
    """Up to two values at each end may be codes, if they lie far from all the others."""
    lows, highs = _least_values(readings), [-value for value in _least_values(-readings)]
    for (below, low), (above, high) in itertools.product(*(list(enumerate(x))[::-1] for x in (lows, highs))):
        codes = [*lows[:below], *highs[:above]]
        spread = float(high) - float(low) or abs(float(low))  # A set point may have only one true value.
        distances = [max(float(low) - float(code), float(code) - float(high)) for code in codes]
        if not (codes and 0 < _FAR * spread < min(distances)):
            continue
        if (is_code := (readings < low) | (readings > high)).mean() <= _MOST_CODES:
            return [
                f"{name} is {' or '.join(f'{code:g}' for code in codes)} at "
                f"{counted(int(is_code.sum()), 'step')}, the first at {where(int(is_code.argmax()))}, and "
                f"elsewhere from {low:.4g} to {high:.4g}. If that stands for no value, pass "
                f"`missing_values=[{', '.join(map(str, codes))}]`, with `missing='previous'` or "
                "`missing='drop'`."
            ]
    return []


def _least_values(readings: np.ndarray) -> list[np.floating]:
    """The three least distinct values, or as many as there are."""
    found = [readings.min()]
    while len(found) < 3 and (value := readings.min(where=readings > found[-1], initial=np.inf)) < np.inf:
        found.append(value)
    return found
