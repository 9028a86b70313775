"""Reading episodes back: as arrays, and as a table."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from tfrnnpolicy._internal import lists, trees
from tfrnnpolicy._internal.lists import Packed
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy.data.readers import arrow
from tfrnnpolicy.data.readers.memory import FINAL
from tfrnnpolicy.data.store import Store, offsets_of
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
    """Named entries get their own columns back, and choices their names.

    Final observations are `next_...`.
    """
    library, steps, offsets = arrow.library("`to_table`"), store.in_order(), offsets_of(store.lengths)
    if store.mask_shapes:
        steps["action_mask"] = mask_tables.as_tables(
            action_spec(store.action_space, store.mask_shapes), steps["action_mask"]
        )
    columns: dict[str, np.ndarray | pa.Array] = {
        "episode": np.repeat(np.arange(len(store.lengths)), store.lengths),
        "step": np.arange(offsets[-1]) - np.repeat(offsets[:-1], store.lengths),
        **dict(_columns("observation", steps["observations"], store.names)),
        **dict(_columns("action", steps["actions"], store.names)),
        "reward": steps["rewards"],
        **{name: _array(steps[name]) for name in ("terminated", "truncated", "action_mask") if name in steps},
    }
    if store.has_final.any():
        rows = np.full(offsets[-1], -1)
        rows[offsets[1:][store.has_final] - 1] = np.arange(store.has_final.sum())
        for name, values in _columns("observation", store.finals["observations"], store.names):
            columns[f"next_{name}"] = values.take(library.array(rows, mask=rows < 0))
    return library.table(columns)


def _columns(name: str, values: Tree, names: Names) -> Iterator[tuple[str, pa.Array]]:
    part = names.get(name, {})
    if isinstance(values, dict):
        for key, child in values.items():
            yield from _columns(f"{name}/{key}", child, names)
    elif "choices" in part:
        yield part.get("entries", [name])[0], arrow.library().array(part["choices"]).take(values)
    elif "entries" in part:
        yield from zip(part["entries"], map(_array, values.reshape(len(values), -1).T))
    else:
        yield name, _array(values)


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
