"""Observations that are given as a log held them: by the names of its columns, and with choices as text."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfrnnpolicy.spaces.interface import Interface
from tfrnnpolicy.spaces.names import OBSERVATION_NAMES, choice_numbers, plain
from tfrnnpolicy.spaces.spec import Group, Leaf, Spec, leaves

_ENTRY_OF_VECTOR = re.compile(r"(.+)\[(\d+)\]")


def in_space_structure(interface: Interface, given: Any, rank: int) -> Any:
    """An observation (`rank` 0) or a batch (1) in the space's structure, even if given by columns."""
    if rank and isinstance(given, list) and any(isinstance(row, Mapping) for row in given):
        return [in_space_structure(interface, row, 0) for row in given]
    spec = interface.observation
    if not isinstance(given, Mapping) or not (interface.names or isinstance(spec, Leaf)):
        return given
    # Under the space's own keys, a number is a choice's place. In a log's row, it is the value that was
    # logged.
    is_logged = not (isinstance(spec, Group) and spec.children.keys() <= given.keys())
    found = _part(interface, spec, given, given, rank, is_logged)
    has_mask = interface.mask_in_observation and interface.mask_key in given
    return {**found, interface.mask_key: given[interface.mask_key]} if has_mask else found


def _part(
    interface: Interface, spec: Spec, holder: Any, columns: Mapping[str, Any], rank: int, is_logged: bool
) -> Any:
    """`holder` is the value under the part's own key, or all the `columns` if there is no such key."""
    if type(spec) is Group and spec.is_dict and isinstance(holder, Mapping):
        return {
            key: _part(interface, child, holder.get(key, columns), columns, rank, is_logged)
            for key, child in spec.children.items()
        }
    if not isinstance(spec, Leaf):
        return holder
    value = _from_columns(interface, spec, columns, rank) if holder is columns else holder
    choices = interface.names.get(spec.name, {}).get("choices")
    if not choices or not (is_logged or np.asarray(value).dtype.kind == "U"):
        return value
    # An unknown value gets a number outside the space, so that only its own row is bad.
    values = np.ravel(value).tolist()
    numbers = choice_numbers(choices, values)
    return np.reshape([numbers[one] for one in values], np.shape(value)) + spec.low


def _from_columns(interface: Interface, leaf: Leaf, columns: Mapping[str, Any], rank: int) -> Any:
    entries = interface.names.get(leaf.name, {}).get("entries")
    key = leaf.name.rpartition("/")[2]
    if not entries:
        # A log's column is left without a name where it is named like its key, or numbered after that.
        by_spelling = {plain(str(name)): name for name in columns}
        usual = [name + plural for name in OBSERVATION_NAMES for plural in ("", "s")]
        stems = [plain(name) for name in (usual if key == "observation" else [key])]
        options = [[stem] for stem in stems]
        options += [[f"{stem}{start + i}" for i in range(leaf.size)] for stem in stems for start in (0, 1)]
        spelt = next((option for option in options if all(name in by_spelling for name in option)), None)
        if spelt is None:
            raise ValueError(_lacks(interface, key, columns))
        if len(spelt) == 1 and np.ndim(columns[by_spelling[spelt[0]]]) > rank:
            return columns[by_spelling[spelt[0]]]
        entries = [by_spelling[name] for name in spelt]
    stacked = np.stack([_column(interface, name, columns) for name in entries], -1)
    return (
        stacked.reshape((*stacked.shape[:rank], *leaf.shape))
        if stacked.shape[rank:] == (leaf.size,)
        else stacked
    )


def _column(interface: Interface, name: str, columns: Mapping[str, Any]) -> np.ndarray:
    if name in columns:
        values = np.asarray(columns[name])
        if values.dtype != object:
            return values
        return np.array([np.nan if value is None else value for value in values.flat]).reshape(values.shape)
    if (match := _ENTRY_OF_VECTOR.fullmatch(name)) and match[1] in columns:
        return np.asarray(columns[match[1]])[..., int(match[2])]
    raise ValueError(_lacks(interface, name, columns))


def _lacks(interface: Interface, name: str, columns: Mapping[str, Any]) -> str:
    named = [interface.names.get(leaf.name, {}).get("entries") for leaf in leaves(interface.observation)]
    wanted = [entry for entries in named for entry in entries or ()]
    expected = f"the columns {wanted!s:.300}, or " if wanted else ""
    return (
        f"`observation` has the keys {list(columns)!s:.300}, and lacks {name!r}: expected {expected}a "
        f"member of {interface.observation_space!s:.300}."
    )
