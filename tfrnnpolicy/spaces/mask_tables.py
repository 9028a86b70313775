"""The layout of masks that are tables by earlier choices, as in `{"unit": [U], "target": [U, T]}`.

In a flat mask, a table lies row after row where its part's run would be.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from tfrnnpolicy.spaces import masks
from tfrnnpolicy.spaces.spec import Group, Leaf, MaskShapes, Spec

# For each part of an action, in the order in which they are chosen: the earlier parts that index its mask.
MaskBy = Mapping[str, Sequence[str]]


def parts(action: Spec) -> dict[str, Leaf]:
    """The parts of a Dict or Tuple of arrays, by their keys as text. Any other action has none."""
    children = action.children if isinstance(action, Group) else {}
    found = {str(key): part for key, part in children.items() if isinstance(part, Leaf)}
    return found if len(found) == len(children) else {}


def shapes_in(action: Spec, mask: Any, rank: int = 0) -> dict[str, list[int]]:
    """The shapes of the tables in a mask with `rank` leading axes, or in the space of masks."""
    if isinstance(mask, tuple | spaces.Tuple):
        mask = dict(enumerate(mask))
    given = {str(key): part for key, part in mask.items()} if isinstance(mask, Mapping) else {}
    shapes = {
        key: list(np.shape(given[key]) or ())[rank:]
        for key, part in parts(action).items()
        if key in given and part.is_one_choice
    }
    return {key: shape for key, shape in shapes.items() if len(shape) > 1}


def shapes_of(action: Spec) -> dict[str, list[int]]:
    """The shapes of the tables of an action's spec."""
    return {key: [*part.mask_axes, _size(part)] for key, part in parts(action).items() if part.mask_axes}


def shapes_by(action: Spec, mask_by: MaskBy) -> dict[str, list[int]]:
    """The shapes of the tables that these parts index."""
    found = parts(action)
    return {
        key: [_size(found[one]) for one in (*earlier, key)] for key, earlier in mask_by.items() if earlier
    }


def indexing(action: Spec, order: Sequence[str], stated: MaskBy, shapes: MaskShapes) -> dict[str, list[str]]:
    """A `MaskBy` for tables of these shapes. Where none is `stated`, the axes are matched by their sizes."""
    sizes = {key: _size(part) for key, part in parts(action).items() if part.is_one_choice}
    shapes = {str(key): list(shape) for key, shape in shapes.items()}
    for option, keys in (("mask_by", stated), ("mask_shapes", shapes)):
        if unknown := sorted(keys.keys() - sizes.keys()):
            raise ValueError(
                f"`{option}` names {unknown[0]!r}: expected a Discrete part of the action, {list(sizes)}."
            )
    found: dict[str, list[str]] = {}
    for place, key in enumerate(order):
        earlier = {one: sizes[one] for one in order[:place] if one in sizes}
        if key in stated:
            found[key] = list(stated[key])
            if len(set(found[key]) & earlier.keys()) < len(found[key]):
                raise ValueError(
                    f"`mask_by[{key!r}]`: expected some of the earlier Discrete parts {list(earlier)}, got "
                    f"{found[key]}. Correct it, or the head's order."
                )
        else:
            found[key] = _matching(key, list(shapes.get(key, ())), earlier)
        if key in shapes and shapes[key] != (expected := [sizes[one] for one in (*found[key], key)]):
            raise ValueError(
                f"The mask of {key!r} has shape {shapes[key]}: expected {expected}, the sizes of "
                f"{[*found[key], key]}. Correct the mask or `mask_by`."
            )
    return found


def by_part(action: Spec, mask: Any) -> dict[Hashable, Any]:
    """A flat mask `[..., M]`, an array or a tensor, as a flat mask for each discrete part, by its key."""
    assert isinstance(action, Group)
    found, start = {}, 0
    for key, part in action.children.items():
        if width := sum(masks.choices(part)):
            found[key] = mask[..., start : start + width]
        start += width
    return found


def as_tables(action: Spec, mask: np.ndarray) -> dict[Hashable, np.ndarray]:
    """`by_part`, with the axes of each table."""
    shapes = shapes_of(action)
    return {
        key: flat.reshape(*mask.shape[:-1], *shapes.get(str(key), flat.shape[-1:]))
        for key, flat in by_part(action, mask).items()
    }


def _size(part: Leaf) -> int:
    return int(part.choices[0])


def _matching(key: str, shape: list[int], earlier: dict[str, int]) -> list[str]:
    """The one selection of earlier parts whose sizes are the first axes of `shape`."""
    axes = shape[:-1]
    fitting = [
        list(keys)
        for keys in itertools.combinations(earlier, len(axes))
        if [earlier[one] for one in keys] == axes
    ]
    if len(fitting) == 1:
        return fitting[0]
    count = "several" if fitting else "none"
    remedy = "Say" if fitting else "Put the parts that index it earlier in the order, and say"
    raise ValueError(
        f"The mask of {key!r} has shape {shape}, and its first axes fit {count} of the earlier parts, whose "
        f"sizes are {earlier}. {remedy} which with `Conditional(..., mask_by={{{key!r}: [...]}})`."
    )
