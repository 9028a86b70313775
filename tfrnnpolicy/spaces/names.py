"""The names of a space's entries and choices, which travel from a log's columns to an export."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict

from tfrnnpolicy.spaces.spec import Spec, leaves

Choice = str | int | float
# What logs call a column of observations, best first. Such a column gives its entry no name.
OBSERVATION_NAMES = ("observation", "obs", "state", "state_feature")


class PartNames(TypedDict, total=False):
    """Of one array of a space: a name for each of its `entries`, and what its `choices` stand for."""

    entries: list[str]
    choices: list[Choice]


# By the array's own name, such as "observation", "observation/pos" or "action".
Names = dict[str, PartNames]


def checked_names(names: Mapping[str, PartNames] | None, *specs: Spec) -> Names:
    """A copy of `names`, if it fits the arrays of `specs`."""
    parts = {leaf.name: leaf for spec in specs for leaf in leaves(spec)}
    checked: Names = {}
    for name, given in (names or {}).items():
        if name not in parts or not isinstance(given, Mapping) or given.keys() - {"entries", "choices"}:
            raise ValueError(
                f"`names` has {name!r}: {given!r:.80}. Expected one of {list(parts)}, with a dict of its "
                "'entries' or 'choices'."
            )
        leaf = parts[name]
        counts = {"entries": leaf.size, "choices": int(leaf.choices[0]) if leaf.discrete else 0}
        checked[name] = {}
        for kind in ("entries", "choices"):
            listed = list(given.get(kind, ()))  # type: ignore[call-overload]
            if len(listed) > counts[kind] or (kind == "entries" and len(listed) not in (0, leaf.size)):
                raise ValueError(
                    f"`{name}` is {leaf.space}, which has {counts[kind]} {kind}, and {len(listed)} are "
                    f"named: {listed!s:.200}. Correct the space or the names."
                )
            if listed:
                checked[name][kind] = listed
    return checked


def choice_numbers(choices: Sequence[Any], values: Iterable[Any]) -> dict[Any, int]:
    """The place of each logged value among the `choices`, or -1."""
    exact = {choice: number for number, choice in enumerate(choices) if isinstance(choice, str)}
    spelt = {_spelling(choice): number for number, choice in enumerate(choices)}
    return {value: exact.get(value, spelt.get(_spelling(value), -1)) for value in values}


def _spelling(value: object) -> str:
    """As text, so that 10, 10.0 and "10" are one, and float32 values match those that were typed."""
    if isinstance(value, float) and not value.is_integer():
        return f"{value:.7g}"
    return re.sub(r"^(-?\d+)\.0$", r"\1", unicodedata.normalize("NFC", str(value)).strip())


def plain(name: str) -> str:
    """A name as it is compared: "Episode ID", "episodeId" and "episode_id" are one."""
    return re.sub(r"[\W_]+", "", name.casefold())
