"""The names of a space's entries and choices, which travel from a log's columns to an export."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypedDict

from tfrnnpolicy.spaces.spec import Spec, leaves

Choice = str | int | float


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
