"""Joining by name: entries are put in one order, and named choices get the same numbers."""

from __future__ import annotations

import dataclasses
import functools
import unicodedata
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from tfrnnpolicy._internal.wording import errors_in
from tfrnnpolicy.data.store import Store, join
from tfrnnpolicy.logs.columns import Column
from tfrnnpolicy.logs.inference import MAX_CATEGORIES
from tfrnnpolicy.logs.log import Log
from tfrnnpolicy.spaces.names import Choice, Names, choice_numbers, plain

# The fields of a log that hold members of a space, and which space.
_FIELDS = {
    "observations": "observation",
    "next_observations": "observation",
    "actions": "action",
}
Change = Callable[[str, Column], Column]


def settle_names(logs: Sequence[Log], choices: Mapping[str, Sequence[Choice]]) -> tuple[list[Log], Names]:
    """The logs with their entries in the order of the first's and their text numbered; and the names."""
    names: Names = {}
    for log in logs:
        for name, part in log.declared.names.items():
            names.setdefault(name, part.copy())
    reordered = []
    for log in logs:
        with errors_in(log.source):
            orders = _orders(log.declared.names, names, f"in {logs[0].source}")
            reordered.append(_changed(log, functools.partial(_reordered, orders)))

    texts: dict[str, set[str]] = {}
    for log in reordered:
        for name, found in _texts(log, choices):
            texts.setdefault(name, set()).update(found)
    if unknown := choices.keys() - texts.keys():
        parts = sorted({name for name, _ in _parts(logs[0])})
        raise ValueError(f"`choices` names {sorted(unknown)}: expected some of {parts}.")
    for name, found in texts.items():
        if name not in choices and len(found) > MAX_CATEGORIES:
            raise ValueError(
                f"`{name}` holds {len(found):,} different texts: expected at most {MAX_CATEGORIES:,} "
                "choices. Leave the column out, or list them in `choices=`."
            )
        names.setdefault(name, {})["choices"] = list(choices.get(name) or sorted(found))
        logs[0].notes.extend(_notes_on_lookalikes(name, sorted(found)))
    numbered = []
    for log in reordered:
        with errors_in(log.source):
            numbered.append(_changed(log, functools.partial(_numbered, names, log)))
    return numbered, names


def aligned(store: Store, names: Names, theirs: str) -> Store:
    """The store with its entries in the order of `names`, and its choices numbered as there."""
    orders = _orders(store.names, names, theirs)
    numbers: dict[str, np.ndarray] = {}
    for name, part in store.names.items():
        ours, wanted = part.get("choices"), names.get(name, {}).get("choices")
        if ours and wanted and ours != wanted:
            if extra := [choice for choice in ours if choice not in wanted]:
                raise ValueError(
                    f"`{name}` has the choices {extra!s:.200}, and only {wanted!s:.200} are known {theirs}. "
                    f"Load every log with the same `choices={{{name!r}: [...]}}`."
                )
            numbers[name] = np.array([wanted.index(choice) for choice in ours], np.int32)
    if not orders and not numbers:
        return store
    if "action_mask" in store.steps and any(name.startswith("action") for name in (*orders, *numbers)):
        raise ValueError(
            f"The action's names are in another order than {theirs}, so its masks would not fit. Load every "
            "log with the same `columns=` and `choices=`."
        )

    def values(name: str, column: Column) -> Column:
        return numbers[name][column] if name in numbers else _reordered(orders, name, column)

    def space(name: str, part: Any) -> spaces.Space[Any]:
        if isinstance(part, spaces.Dict):
            return spaces.Dict([(key, space(f"{name}/{key}", child)) for key, child in part.items()])
        if name in numbers:
            return spaces.Discrete(max(len(names[name]["choices"]), 2))
        if name in orders and isinstance(part, spaces.Box):
            return spaces.Box(part.low[orders[name]], part.high[orders[name]], dtype=part.low.dtype.type)
        if name in orders and isinstance(part, spaces.MultiDiscrete):
            return spaces.MultiDiscrete(part.nvec[orders[name]], start=part.start[orders[name]])
        return part

    steps, finals = (
        {key: _mapped(values, _FIELDS[key], x) if key in _FIELDS else x for key, x in part.items()}
        for part in (store.steps, store.finals)
    )
    return dataclasses.replace(
        store,
        steps=steps,
        finals=finals,
        observation_space=space("observation", store.observation_space),
        action_space=space("action", store.action_space),
        names={name: {**part, **names.get(name, {})} for name, part in store.names.items()},
    )


def joined_by_name(stores: Sequence[Store]) -> Store:
    """One store with the episodes of all, in the first's order of entries and with the choices of each."""
    names, sources = _shared_names(stores), [f"part {index}" for index in range(len(stores))]
    alike = []
    for store, source in zip(stores, sources):
        with errors_in(source):
            alike.append(aligned(store, names, "in an earlier part"))
    return join(alike, sources, names)


def _shared_names(stores: Sequence[Store]) -> Names:
    """The first names that any store gives each part, with all their choices."""
    names: Names = {}
    for store in stores:
        for name, part in store.names.items():
            known = names.setdefault(name, part.copy())
            if "choices" in part:
                known["choices"] = list(dict.fromkeys([*known.get("choices", ()), *part["choices"]]))
    return names


def _orders(ours: Names, wanted: Names, theirs: str) -> dict[str, list[int]]:
    """For each part whose entries lie otherwise: which of them goes to each place."""
    orders = {}
    for name, part in ours.items():
        have, want = part.get("entries"), wanted.get(name, {}).get("entries")
        if not have or not want or have == want:
            continue
        # Spelling matters only where it tells two entries apart.
        exact = len(set(map(plain, want))) < len(want)
        keys, places = ([x if exact else plain(x) for x in side] for side in (have, want))
        if sorted(keys) != sorted(places):
            raise ValueError(
                f"`{name}` is made of {have!s:.300}, and {theirs} of {want!s:.300}: expected the same names. "
                "If they mean the same in this order, load each log by itself and use `Episodes.with_names`."
            )
        if keys != places:
            orders[name] = [keys.index(place) for place in places]
    return orders


def _reordered(orders: Mapping[str, list[int]], name: str, column: Column) -> Column:
    return column[:, orders[name]] if name in orders else column


def _mapped(change: Change, name: str, column: Column) -> Column:
    if isinstance(column, Mapping):
        return {key: _mapped(change, f"{name}/{key}", part) for key, part in column.items()}
    if type(column) is tuple:
        return tuple(_mapped(change, f"{name}/{index}", part) for index, part in enumerate(column))
    return change(name, column)


def _changed(log: Log, change: Change) -> Log:
    """The log with `change` applied to each part of its observations and actions."""

    def mapped(name: str, column: Column) -> Column:
        return None if column is None else _mapped(change, name, column)

    fields = {field: mapped(name, getattr(log, field)) for field, name in _FIELDS.items()}
    if log.finals is not None:
        fields["finals"] = dataclasses.replace(
            log.finals, observations=mapped("observation", log.finals.observations)
        )
    return dataclasses.replace(log, **fields)


def _parts(log: Log) -> list[tuple[str, Column]]:
    """Each part of the log's observations and actions, with its path."""
    found: list[tuple[str, Column]] = []
    _changed(log, lambda name, column: found.append((name, column)))
    return found


def _texts(log: Log, asked: Collection[str]) -> Iterator[tuple[str, set[str]]]:
    """The parts that hold choices, with their texts. Text in a nested observation is none unless `asked`."""
    for name, column in _parts(log):
        is_text = (
            isinstance(column, list | np.ndarray) and len(column) and all(isinstance(x, str) for x in column)
        )
        if name in asked:
            yield name, set()
        elif is_text and (name in log.declared.categorical or not name.startswith("observation/")):
            yield name, set(map(_normalized, set(column)))


def _numbered(names: Names, log: Log, name: str, column: Column) -> Column:
    choices = names.get(name, {}).get("choices")
    if not choices or "choices" in log.declared.names.get(name, {}):
        return column
    if isinstance(column, np.ndarray) and column.size != len(column):
        raise ValueError(f"`{name}` has shape {list(column.shape)}: `choices` needs one value for each step.")
    if garbled := [choice for choice in choices if "\ufffd" in str(choice)]:
        raise ValueError(
            f"`{name}` holds {garbled[0]!r}, with a byte that is no letter. Save the file as UTF-8."
        )
    values = np.reshape(column, -1).tolist()
    found = choice_numbers(choices, set(values))
    numbered = np.fromiter(map(found.__getitem__, values), np.int64, len(values))
    if (numbered < 0).any():
        row = int(numbered.argmin())
        raise ValueError(
            f"`{name}` holds {values[row]!r:.40} at {log.locate(row)}: "
            f"expected one of {choices!s:.200}. Correct the value, or add it to `choices=`."
        )
    return numbered


def _normalized(text: str) -> str:
    """Unicode has two ways to write a letter with an accent."""
    return unicodedata.normalize("NFC", str(text))


def _notes_on_lookalikes(name: str, texts: list[str]) -> list[str]:
    """A "Left" beside a "left" is likely a slip, but "U" and "u" may be two moves, so both are kept."""
    groups: dict[str, list[str]] = {}
    for text in texts:
        groups.setdefault(plain(unicodedata.normalize("NFKC", text)) or text, []).append(text)
    alike = [group for group in groups.values() if len(group) > 1]
    note = (
        f"`{name}` has choices that differ only in case or punctuation, and were kept apart: {alike!s:.200}."
    )
    return [note] if alike else []
