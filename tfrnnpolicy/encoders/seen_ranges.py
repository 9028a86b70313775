"""The least and the greatest value that training has seen in each continuous entry of the observation."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from tfrnnpolicy._internal import tensors
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy._internal.versions import AddedState
from tfrnnpolicy._internal.wording import warn
from tfrnnpolicy.spaces import dense
from tfrnnpolicy.spaces.spec import Leaf, Spec, leaves

# The greatest of an array's entries over the workers of a cluster.
Greatest = Callable[[np.ndarray], np.ndarray]

_MOST_ENTRIES = 4096  # of one Box; a larger one holds pixels
_NOTHING = -np.finfo(np.float32).max
_FAR_WIDER = 10


class SeenRanges(AddedState):
    """One weight `[2, entries]`: the greatest of minus each entry, and the greatest of each entry."""

    since_version = 3

    def __init__(self, observation: Spec):
        super().__init__()
        self.observation = observation
        self.boxes = [
            leaf
            for leaf in leaves(observation)
            if not leaf.discrete and leaf.size <= _MOST_ENTRIES and len(leaf.shape) < 3
        ]
        self.extremes = self.add_state(np.full((2, sum(leaf.size for leaf in self.boxes)), _NOTHING))

    def update(self, observations: Tree, real: np.ndarray, greatest: Greatest = np.asarray) -> None:
        """Takes in dense NumPy observations, where `real` is true."""
        if not self.boxes:
            return
        extremes = np.array(tensors.read(self.extremes))
        columns = dict(self._columns(extremes))
        for leaf, array, counted in dense.real_leaves(self.observation, observations, real):
            if leaf in columns and counted.any():
                # NumPy reduces far faster along a row than down a narrow table.
                entries = np.ascontiguousarray(array[counted].reshape(-1, leaf.size).T, np.float32)
                np.maximum(columns[leaf], [-entries.min(1), entries.max(1)], out=columns[leaf])
        self.extremes.value.assign(np.float32(greatest(extremes)), read_value=False)

    def forget(self) -> None:
        self.extremes.assign(np.full(self.extremes.shape, _NOTHING, np.float32))

    def warn_if_far_wider(self, before: Mapping[Leaf, tuple[np.ndarray, np.ndarray]]) -> None:
        """One fault in a record would make every later one familiar."""
        for leaf, (low, high) in self.ranges().items():
            old_low, old_high = before.get(leaf, (low, high))
            grew = (old_high > old_low) & (high - low > _FAR_WIDER * (old_high - old_low))
            if grew.any():
                index = int(grew.argmax())
                warn(
                    f"In these data `{leaf.name}[{index}]` reaches from {low.flat[index]:.4g} to "
                    f"{high.flat[index]:.4g}, and before from {old_low.flat[index]:.4g} to "
                    f"{old_high.flat[index]:.4g}. Such values now count as familiar. If they are faults, "
                    "load the log with `missing_values=`, and call `policy.adapt` on it."
                )

    def ranges(self) -> dict[Leaf, tuple[np.ndarray, np.ndarray]]:
        """The low and the high end of each Box that has been seen, in its shape."""
        return {
            leaf: (-negated_low.reshape(leaf.shape), high.reshape(leaf.shape))
            for leaf, (negated_low, high) in self._columns(tensors.read(self.extremes))
            if (high > _NOTHING).all()
        }

    def _columns(self, extremes: np.ndarray) -> Iterator[tuple[Leaf, np.ndarray]]:
        return zip(
            self.boxes, np.split(extremes, np.cumsum([leaf.size for leaf in self.boxes])[:-1].astype(int), 1)
        )
