"""What is legal in an action whose parts are chosen in turn."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy.spaces import mask_tables, masks
from tfrnnpolicy.spaces.mask_tables import MaskBy
from tfrnnpolicy.spaces.spec import Group, Spec

# A NumPy array, or a tensor where `xp` is `keras.ops`.
Array = Any
# For each part that points into a list, that list's lengths, `[N]`.
Lengths = Mapping[str, Array]


class Conditions:
    """Reads flat masks `[N, M]` part by part.

    A part's *paths* are all the combinations of those parts before it that index some table.

    Args:
        action: A Dict or a Tuple of arrays.
        mask_by: Has every part, in the order in which they are chosen.
    """

    def __init__(self, action: Spec, mask_by: MaskBy):
        assert isinstance(action, Group)
        self.action = action
        self.parts = mask_tables.parts(action)
        self.mask_by = {key: earlier for key, earlier in mask_by.items() if self.parts[key].discrete}
        self.widths = {key: int(self.parts[key].choices.sum()) for key in self.mask_by}
        self.indexes = [key for key in self.mask_by if any(key in earlier for earlier in mask_by.values())]
        # For each part: the choices `[paths]` that make up its paths, and the row of its table on each.
        self.paths: dict[str, dict[str, np.ndarray]] = {}
        self.rows: dict[str, np.ndarray] = {}
        before: list[str] = []
        for key in self.mask_by:
            grid = np.indices([self.widths[one] for one in before], np.int32)
            self.paths[key] = {one: choices.reshape(-1) for one, choices in zip(before, grid)}
            self.rows[key] = self._row(key, self.paths[key], int(np.prod(grid.shape[1:])))
            if key in self.indexes:
                before.append(key)

    def dead_ends(self, mask: Array, lengths: Lengths, xp: Any = np) -> dict[str, Array]:
        """For each discrete part, `[N, paths]`: 1 where a legal path leaves it nothing to choose, else 0.

        `mask` is float32 here. A served step runs this too, so it uses only what `keras.ops` also has.
        """
        found, legal = {}, xp.ones_like(mask[:, :1])
        for key, table in self._tables(mask, lengths, xp).items():
            ends = np.cumsum(self.parts[key].choices).tolist()
            runs = [xp.max(table[:, :, start:end], 2) for start, end in zip([0, *ends], ends)]
            found[key] = legal * (1 - xp.take(xp.min(xp.stack(runs, 2), 2), self.rows[key], 1))
            if key in self.indexes:
                longer = xp.expand_dims(legal, 2) * xp.take(table, self.rows[key], 1)
                legal = xp.reshape(longer, (-1, len(self.rows[key]) * self.widths[key]))
        return found

    def check_choices(self, mask: np.ndarray, lengths: Lengths, where: Callable[[int], str]) -> None:
        """Refuses a step on which legal earlier choices leave a later part nothing."""
        for key, counts in lengths.items():
            if (wrong := (counts < 1) | (counts > self.widths[key])).any():
                row = int(wrong.argmax())
                remedy = "Widen the action" if counts[row] else "Add an item that stands for none"
                raise ValueError(
                    f"The list that `{self.parts[key].name}` points into has {counts[row]} items at "
                    f"{where(row)}: expected from 1 to {self.widths[key]}. {remedy}."
                )
        for key, stuck in self.dead_ends(mask.astype(np.float32), lengths).items():
            if stuck.any():
                row, path = np.argwhere(stuck)[0].tolist()
                values = {one: found[path] + self.parts[one].low for one, found in self.paths[key].items()}
                chosen = [f"{one!r} {values[one]}" for one in self.mask_by[key]]
                after = f"{' and '.join(chosen)}, and then " if chosen else ""
                among = f" among the {lengths[key][row]} items of its list" if key in lengths else ""
                remedy = "Forbid that earlier choice" if chosen else "End the episode there"
                raise ValueError(
                    f"At {where(row)}, `action_mask` allows {after}no {key!r}{among}: expected at least one. "
                    f"{remedy}, or allow a {key!r} that stands for none."
                )

    def check_allowed(
        self, actions: Tree, mask: np.ndarray, lengths: Lengths, where: Callable[[int], str]
    ) -> None:
        """Refuses an action `[N, ...]` with a part that its mask or its list rules out."""
        chosen = {str(key): actions[key] for key in self.action.children}
        for key, counts in lengths.items():
            if (outside := chosen[key] >= counts).any():
                row = int(outside.argmax())
                raise ValueError(
                    f"`{self.parts[key].name}` is {chosen[key][row]} at {where(row)}, which points outside "
                    f"its list: expected the index of one of its {counts[row]} items."
                )
        numbers = {key: chosen[key] - self.parts[key].low for key in self.indexes}
        steps, real = np.arange(len(mask)), np.ones(len(mask), bool)
        for key, table in self._tables(mask, {}, np).items():
            allowed = table[steps, self._row(key, numbers, len(mask))]
            masks.check_allowed(self.parts[key], chosen[key], allowed, real, where)

    def first_allowed(self, mask: np.ndarray) -> Tree:
        """A legal dense action `[N, ...]` for each row of `mask`."""
        numbers: dict[str, np.ndarray] = {}
        allowed = {}
        for key, table in self._tables(mask, {}, np).items():
            allowed[key] = table[np.arange(len(mask)), self._row(key, numbers, len(mask))]
            numbers[key] = allowed[key].argmax(-1)
        return self.action.pack(
            {
                key: masks.first_allowed(part, allowed.get(str(key), mask[:, :0]))
                for key, part in self.action.children.items()
            }
        )

    def _tables(self, mask: Array, lengths: Lengths, xp: Any) -> dict[str, Array]:
        """Each discrete part's mask as `[N, rows, width]`, with the slots beyond its list forbidden."""
        flat = {str(key): part for key, part in mask_tables.by_part(self.action, mask).items()}
        tables = {}
        for key, width in self.widths.items():
            tables[key] = xp.reshape(flat[key], (-1, flat[key].shape[1] // width, width))
            if key in lengths:
                inside = xp.reshape(lengths[key], (-1, 1, 1)) > np.arange(width, dtype=np.int32)
                tables[key] = xp.where(inside, tables[key], 0.0)
        return tables

    def _row(self, key: str, numbers: Mapping[str, np.ndarray], count: int) -> np.ndarray:
        """The rows `[count]` of a part's table that earlier choices, counted from 0, select."""
        row = np.zeros(count, np.int32)
        for one in self.mask_by[key]:
            row = row * self.widths[one] + numbers[one]
        return row
