"""Reading episodes back: as arrays, and as a table."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

import numpy as np

from tfrnnpolicy._internal import lists, trees
from tfrnnpolicy._internal.lists import Packed
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy.data.store import Store, offsets_of
from tfrnnpolicy.logs.formats import arrow
from tfrnnpolicy.logs.formats.in_memory import FINAL
from tfrnnpolicy.logs.roles import Selection
from tfrnnpolicy.spaces import dense, mask_tables
from tfrnnpolicy.spaces.names import Names
from tfrnnpolicy.spaces.spec import action_spec, observation_spec

if TYPE_CHECKING:
    import pyarrow as pa


def episode(store: Store, index: int) -> dict[str, Any]:
    """One episode's arrays, as read-only views."""

    def view(array: np.ndarray) -> np.ndarray:
        array = array.view()
        array.flags.writeable = False
        return array

    rows = slice(store.starts[index], store.starts[index] + store.lengths[index])
    arrays = trees.map_tree(view, lists.padded(trees.take(store.steps, rows)))
    if store.mask_shapes:
        arrays["action_mask"] = mask_tables.as_tables(
            action_spec(store.action_space, store.mask_shapes), arrays["action_mask"]
        )
    if store.has_final[index]:
        final = lists.padded(trees.take(store.finals["observations"], [store.has_final[:index].sum()]))
        (arrays[FINAL],) = dense.to_samples(observation_spec(store.observation_space), final)
    return arrays


def table(store: Store) -> pa.Table:
    """Named entries get their columns back, and choices their names. Final observations are `next_...`."""
    library, steps, offsets = arrow.library("`to_table`"), store.in_order(), offsets_of(store.lengths)
    if store.mask_shapes:
        steps["action_mask"] = mask_tables.as_tables(
            action_spec(store.action_space, store.mask_shapes), steps["action_mask"]
        )
    first: dict[str, pa.Array] = {
        "episode": np.repeat(np.arange(len(store.lengths)), store.lengths),
        "step": np.arange(offsets[-1]) - np.repeat(offsets[:-1], store.lengths),
    }
    later = {"reward": _array(steps["rewards"])}
    for name in ("terminated", "truncated", "action_mask"):
        later |= {name: _array(steps[name])} if name in steps else {}
    seen, done, finals = (_Columns(store.names, {*first, *later}) for _ in range(3))
    layout = {"observation": seen.add("observation", steps["observations"])}
    done.taken |= seen.arrays.keys()
    layout["action"] = done.add("action", steps["actions"])
    columns = {**first, **seen.arrays, **done.arrays, **later}
    if store.has_final.any():
        rows = np.full(offsets[-1], -1)
        rows[offsets[1:][store.has_final] - 1] = np.arange(store.has_final.sum())
        finals.add("observation", store.finals["observations"])
        for name, values in finals.arrays.items():
            columns[f"next_{name}"] = values.take(library.array(rows, mask=rows < 0))
    return library.table(columns, metadata={arrow.LAYOUT: json.dumps(layout)})


class _Columns:
    """Collects the columns of a role. An entry whose name is `taken` gets its part's name in front."""

    def __init__(self, names: Names, taken: set[str]) -> None:
        self.names, self.taken = names, taken
        self.arrays: dict[str, pa.Array] = {}

    def add(self, name: str, values: Tree) -> Selection:
        """Returns the `columns=` that put the value together again."""
        if isinstance(values, dict):
            return {key: self.add(f"{name}/{key}", child) for key, child in values.items()}
        part = self.names.get(name, {})
        titles = [
            f"{name}/{entry}" if entry in self.taken or entry in self.arrays else entry
            for entry in part.get("entries", [name])
        ]
        if "choices" in part:
            self.arrays[titles[0]] = arrow.library().array(part["choices"]).take(values)
        elif "entries" in part:
            self.arrays.update(zip(titles, map(_array, values.reshape(len(values), -1).T)))
        else:
            self.arrays[titles[0]] = _array(values)
        return titles if len(titles) > 1 else titles[0]


def _array(values: Tree) -> pa.Array:
    library = arrow.library()
    if isinstance(values, Packed):
        return library.LargeListArray.from_arrays(offsets_of(values.lengths), _array(values.real_items()))
    if isinstance(values, dict | tuple):
        parts = values if isinstance(values, dict) else dict(enumerate(values))
        return library.StructArray.from_arrays(list(map(_array, parts.values())), list(map(str, parts)))
    array = library.array(values.reshape(-1))
    for size in values.shape[:0:-1]:
        array = library.FixedSizeListArray.from_arrays(array, size)
    return array
