"""Masks that are tables by earlier choices, as in `{"unit": [U], "target": [U, T]}`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy.spaces import masks
from tfrnnpolicy.spaces.spec import Group, Leaf, Spec

# For each part of an action, in the order in which they are chosen: the earlier parts that index its mask.
MaskBy = Mapping[str, Sequence[str]]


def parts(action: Spec) -> dict[str, Spec]:
    """The parts of a Dict or Tuple action, by their keys as text."""
    return {str(key): part for key, part in action.children.items()} if isinstance(action, Group) else {}


def shapes_in(action: Spec, mask: Any, rank: int = 0) -> dict[str, list[int]]:
    """The shapes of the tables in a mask with `rank` leading axes, or in the space of masks."""
    if not (isinstance(action, Group) and isinstance(mask, Mapping | spaces.Tuple | tuple)):
        return {}
    found = {}
    for key, part in action.children.items():
        is_there = key in set(mask) if isinstance(mask, Mapping) else isinstance(key, int) and key < len(mask)
        if is_there and isinstance(part, Leaf) and part.discrete and not part.shape:
            shape = (mask[key].shape or () if isinstance(mask[key], spaces.Space) else np.shape(mask[key]))[
                rank:
            ]
            if len(shape) > 1:
                found[str(key)] = list(shape)
    return found


def indexing(
    action: Spec, order: Sequence[str], stated: MaskBy, shapes: Mapping[str, Sequence[int]]
) -> dict[str, list[str]]:
    """A `MaskBy` for tables of these shapes. Where none is `stated`, the axes are matched by their sizes."""
    sizes = {
        key: int(part.choices[0])
        for key, part in parts(action).items()
        if isinstance(part, Leaf) and part.discrete and not part.shape
    }
    found = {}
    for place, key in enumerate(order):
        earlier, axes = [one for one in order[:place] if one in sizes], list(shapes.get(key, ()))[:-1]
        fitting = [
            list(keys)
            for keys in itertools.combinations(earlier, len(axes))
            if [sizes[one] for one in keys] == axes
        ]
        if key in stated:
            if key not in sizes or not set(stated[key]) <= set(earlier):
                raise ValueError(
                    f"`mask_by[{key!r}]`: expected some of the earlier Discrete parts {earlier}, got "
                    f"{stated[key]}."
                )
            fitting = [list(stated[key])]
        if len(fitting) != 1:
            raise ValueError(
                f"The mask of {key!r} has shape {list(shapes[key])}, and its first axes fit {len(fitting)} "
                f"choices of the earlier parts { {one: sizes[one] for one in earlier} }. Put them before it "
                f"in the head's order, and name them: `mask_by={{{key!r}: [...]}}`."
            )
        found[key] = fitting[0]
    return found


def shapes_of(action: Spec, mask_by: MaskBy) -> dict[str, list[int]]:
    """The inverse of `indexing`."""
    found = parts(action)
    return {
        key: [sum(masks.choices(found[one])) for one in (*earlier, key)]
        for key, earlier in mask_by.items()
        if earlier
    }


def by_part(action: Spec, mask: Any) -> Tree:
    """A flat mask `[..., M]`, an array or a tensor, split by the action's keys.

    NumPy tables get their axes.
    """
    assert isinstance(action, Group)
    found, start = {}, 0
    for key, part in action.children.items():
        if width := sum(masks.choices(part)):
            found[key] = mask[..., start : start + width]
            if isinstance(mask, np.ndarray) and isinstance(part, Leaf) and part.mask_axes:
                found[key] = found[key].reshape(
                    *mask.shape[:-1], *part.mask_axes, width // math.prod(part.mask_axes)
                )
        start += width
    return found


class Choices:
    """What may be chosen at some steps, part by part.

    Args:
        action: A Dict or a Tuple.
        mask_by: Has every part, in the order in which they are chosen.
        mask: Flat, `[N, M]`.
        lengths: For each part that points into a list, that list's `[N]`.
    """

    def __init__(self, action: Spec, mask_by: MaskBy, mask: np.ndarray, lengths: Mapping[str, np.ndarray]):
        self.parts, self.mask_by, self.lengths = parts(action), mask_by, lengths
        self.tables = {str(key): table for key, table in by_part(action, mask).items()}
        for key, counts in lengths.items():
            table = self.tables[key]
            self.tables[key] = table & (
                np.arange(table.shape[-1]) < counts.reshape(-1, *[1] * (table.ndim - 1))
            )

    def check_choices(self, where: Callable[[int], str]) -> None:
        """Refuses a step on which legal earlier choices leave a later part nothing."""
        for key, counts in self.lengths.items():
            if (wrong := (counts < 1) | (counts > self.tables[key].shape[-1])).any():
                raise ValueError(
                    f"The list that `{self.parts[key].name}` points into has {counts[wrong.argmax()]} items "
                    f"at {where(int(wrong.argmax()))}: expected from 1 to {self.tables[key].shape[-1]}. Add "
                    "an item that stands for none, or widen the action."
                )
        axes = {key: number + 1 for number, key in enumerate(self.mask_by)}
        operands: list[Any] = []
        for key, earlier in self.mask_by.items():
            if key not in self.tables:
                continue
            table, own = self.tables[key], [0, *(axes[one] for one in earlier)]
            if not earlier:
                masks.check_choices(self.parts[key], table, np.ones(len(table), bool), where)
            elif (stuck := np.einsum(*operands, own, optimize="greedy").astype(bool) & ~table.any(-1)).any():
                row, *chosen = np.argwhere(stuck)[0].tolist()
                path = " and ".join(
                    f"{one!r} {self._first(one) + index}" for one, index in zip(earlier, chosen)
                )
                raise ValueError(
                    f"At {where(row)}, `action_mask` allows {path} and then no {key!r}: expected at least "
                    f"one. Forbid that earlier choice, or allow a {key!r} that stands for none."
                )
            operands += [table.astype(np.float32), [*own, axes[key]]]

    def check_allowed(self, actions: Tree, where: Callable[[int], str]) -> None:
        """Refuses an action `[N, ...]` with a part that its mask or its list rules out."""
        chosen = {
            str(key): x for key, x in (actions.items() if isinstance(actions, dict) else enumerate(actions))
        }
        for key, table in self.tables.items():
            rows = table[
                (np.arange(len(table)), *(chosen[one] - self._first(one) for one in self.mask_by[key]))
            ]
            masks.check_allowed(self.parts[key], chosen[key], rows, np.ones(len(table), bool), where)

    def _first(self, key: str) -> int:
        part = self.parts[key]
        assert isinstance(part, Leaf)
        return int(part.low)
