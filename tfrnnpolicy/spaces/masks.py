"""Action masks. Their one inner form is flat: booleans `[..., M]`, a run for each discrete entry in turn."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tfrnnpolicy._internal import trees
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy.spaces import dense
from tfrnnpolicy.spaces.dense import default_sample
from tfrnnpolicy.spaces.spec import Group, Leaf, Spec, describe, leaves


@functools.lru_cache(maxsize=256)
def choices(action: Spec) -> tuple[int, ...]:
    """The length of each run of the mask: one for every discrete entry, or for every row of its table."""
    discrete = [leaf for leaf in leaves(action) if leaf.discrete]
    return tuple(int(n) for leaf in discrete for n in leaf.choices for _ in range(math.prod(leaf.mask_axes)))


def first_allowed(action: Spec, mask: np.ndarray) -> Tree:
    """A legal dense action `[N, ...]` for each row of `mask`, `[N, M]`."""
    sizes = [n for leaf in leaves(action) if leaf.discrete for n in leaf.choices]
    runs = iter(np.split(mask, np.cumsum(sizes, dtype=int)[:-1], -1))

    def pick(leaf: Leaf, default: np.ndarray) -> np.ndarray:
        if not leaf.discrete:
            return np.broadcast_to(default, (len(mask), *leaf.shape))
        indices = np.stack([next(runs).argmax(-1) for _ in range(leaf.size)], -1)
        return indices.reshape(len(mask), *leaf.shape) + leaf.low

    return dense.map_leaves(pick, action, default_sample(action))


def check_width(action: Spec, shape: Sequence[int | None], rank: int, *, any_width: bool = False) -> None:
    """Refuses a flat mask that is not `rank` leading axes and then one entry per choice."""
    sizes = choices(action)
    if len(shape) != rank + 1 or not (any_width or shape[-1] in (None, sum(sizes))):
        raise ValueError(
            f"`action_mask` has shape {list(shape)}: expected {rank} leading axes and then {sum(sizes)} "
            f"entries. For {describe(action)} the layout is one run for each discrete part, side by side: "
            f"{' + '.join(map(str, sizes))}, with 1 where an action is allowed."
        )


def check_table(part: Spec, mask: Any, rank: int) -> None:
    """Refuses a table in the mask of a part that has none, and anything but its table for one that has."""
    if not (isinstance(part, Leaf) and part.is_one_choice):
        return
    shape, expected = list(np.shape(mask))[rank:], [*part.mask_axes, int(part.choices[0])]
    if part.mask_axes and shape != expected:
        raise ValueError(f"The mask of `{part.name}` has shape {shape}: expected the table {expected}.")
    if len(shape) > len(expected):
        raise ValueError(
            f"The mask of `{part.name}` has shape {shape}: expected {expected}. For a table by earlier "
            "choices, build the policy with `action_head=trp.heads.Conditional([...])` and `from_env`."
        )


def dense_mask(action: Spec, value: Any, rank: int, *, any_width: bool = False) -> np.ndarray:
    """Converts masks with `rank` leading axes to the flat form.

    Args:
        action: The action's spec.
        value: Flat arrays of bool, int or float; a dict or tuple that mirrors the action, with a tuple of
            masks for a MultiDiscrete; or nested lists of either, one level for each leading axis.
        rank: The number of leading axes.
        any_width: Whether the mask is over the items of a list, so that its width is free.
    """
    if rank and (
        isinstance(value, list) or _is_object_array(value) or (any_width and isinstance(value, tuple))
    ):
        shapes = {getattr(row, "shape", None) for row in value}
        if len(shapes) == 1 and None not in shapes:
            value = np.array(list(value))
        else:
            rows = [dense_mask(action, row, rank - 1, any_width=any_width) for row in value]
            return trees.stack(rows) if rows else np.zeros((0,) * rank + (sum(choices(action)),), bool)
    if value is None:
        raise ValueError("`action_mask` is missing from one row: expected a mask for every decision.")
    mask = _flat(action, value, rank)
    if mask.dtype.kind not in "biuf":
        raise TypeError(f"`action_mask` has dtype {mask.dtype}: expected bool, int or float.")
    check_width(action, mask.shape, rank, any_width=any_width)
    return mask if mask.dtype == bool else mask > 0


def _is_object_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == object


def _flat(action: Spec, value: Any, rank: int) -> np.ndarray:
    nested = isinstance(value, tuple | list) and any(
        part is None or isinstance(part, tuple | list | Mapping) or np.ndim(part) > 0 for part in value
    )
    if isinstance(action, Group) and (isinstance(value, Mapping) or nested):
        keys = [key for key, child in action.children.items() if choices(child)]
        try:
            parts = [value[key] for key in keys]
        except (KeyError, IndexError, TypeError):
            raise ValueError(
                f"`action_mask`: expected a mask for each of {keys} in `{action.name}`."
            ) from None
        for key, part in zip(keys, parts):
            check_table(action.children[key], part, rank)
        flat = [_flat(action.children[key], part, rank) for key, part in zip(keys, parts)]
        for key, part in zip(keys, flat):
            check_width(action.children[key], part.shape, rank)
        return np.concatenate(flat, -1)
    if isinstance(action, Leaf) and action.mask_axes:
        table = np.asarray(value)
        return table.reshape(*table.shape[:rank], math.prod(table.shape[rank:]))
    if nested and isinstance(action, Leaf) and action.shape:
        return np.concatenate([_flat(action, part, rank) for part in value], -1)
    array = np.asarray(value)
    if isinstance(action, Leaf) and action.shape and array.shape[rank:-1] == action.shape:
        return array.reshape(*array.shape[:rank], -1)
    return array


def check_choices(action: Spec, mask: np.ndarray, real: np.ndarray, where: Callable[..., str]) -> None:
    """Refuses a real decision on which some discrete entry has nothing to choose from."""
    starts = [0, *itertools.accumulate(choices(action)[:-1])]
    some = np.logical_or.reduceat(mask, starts, -1) if mask.shape[-1] else np.zeros((*real.shape, 1), bool)
    if np.count_nonzero(some) < some.size and (stuck := real & ~some.all(-1)).any():
        index = tuple(int(i) for i in np.argwhere(stuck)[0])
        raise ValueError(
            f"`action_mask` allows no action at {where(*index)}: got {mask[index].astype(int).tolist()}, "
            "expected at least one 1 for each discrete part. End the episode there, or add an action that "
            "does nothing. If the env accepts any action there, wrap it in `trp.envs.UnmaskDeadEnds`."
        )


def check_allowed(
    action: Spec, actions: Tree, mask: np.ndarray, real: np.ndarray, where: Callable[..., str]
) -> None:
    """Refuses a real step whose action, a member of its space, is forbidden by its own mask."""
    offset = 0
    for leaf, array, _ in dense.real_leaves(action, actions, real):
        if not leaf.discrete:
            continue
        columns = (
            (array - leaf.low).reshape(*real.shape, leaf.size)
            + offset
            + np.cumsum(leaf.choices)
            - leaf.choices
        )
        allowed = np.take_along_axis(mask, np.clip(columns, 0, mask.shape[-1] - 1), -1) & (
            columns < mask.shape[-1]
        )
        bad = real & ~allowed.all(-1)
        if bad.any():
            index = tuple(int(i) for i in np.argwhere(bad)[0])
            raise ValueError(
                f"`{leaf.name}` is {array[index]} at {where(*index)}, which its own mask "
                f"{mask[index].astype(int).tolist()} forbids. A step's mask must be the one that came with "
                "its observation, before the action."
            )
        offset += int(leaf.choices.sum())
