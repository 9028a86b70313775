"""Whether observations are like those that a policy was trained on. It works without TensorFlow."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy.spaces import dense
from tfrnnpolicy.spaces.interface import Interface
from tfrnnpolicy.spaces.spec import Leaf

# As JSON: by the name of a Box of the observation, its "low" and its "high" end, as nested lists.
Ranges = dict[str, dict[str, Any]]


class Familiar:
    """Compares dense observations `[B, ...]` with the ranges of a policy's continuous entries."""

    def __init__(self, interface: Interface, ranges: Ranges):
        self._interface = interface
        self._ends = {name: (np.array(ends["low"]), np.array(ends["high"])) for name, ends in ranges.items()}

    def unfamiliar(self, observations: Tree, rows: int) -> np.ndarray:
        """Bool `[B]`: the rows in which some entry lies outside its range."""
        found = np.zeros(rows, bool)
        for _, _, outside in self._outside(observations, rows):
            found |= outside.reshape(rows, -1).any(1)
        return found

    def describe(self, observations: Tree, rows: int) -> str:
        """The first entry that lies outside its range, in words; or ""."""
        for leaf, values, outside in self._outside(observations, rows):
            index = int(outside.argmax())
            low, high = (end.flat[index % leaf.size] for end in self._ends[leaf.name])
            labels = self._interface.names.get(leaf.name, {}).get("entries")
            name = repr(labels[index % leaf.size]) if labels else f"`{leaf.name}[{index % leaf.size}]`"
            return f"{name} is {values.flat[index]:.4g}, and was from about {low:.4g} to {high:.4g}"
        return ""

    def _outside(self, observations: Tree, rows: int) -> Iterator[tuple[Leaf, np.ndarray, np.ndarray]]:
        """Each Box that has entries outside their ranges, with its values and where those are."""
        if not self._ends:
            return
        for leaf, values, real in dense.real_leaves(
            self._interface.observation, observations, np.ones(rows, bool)
        ):
            if leaf.name in self._ends:
                low, high = self._ends[leaf.name]
                inside = (values >= low) & (values <= high)
                if (
                    not inside.all()
                    and (outside := ~inside & real.reshape(*real.shape, *[1] * low.ndim)).any()
                ):
                    yield leaf, values, outside
