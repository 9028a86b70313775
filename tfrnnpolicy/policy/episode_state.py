"""All that an `Actor` knows of an episode, as one row of float32 that a server can store anywhere."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tfrnnpolicy._internal import trees
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy.export.runtime import Runner
from tfrnnpolicy.policy.recorder import PLACE_SIZE
from tfrnnpolicy.spaces import dense
from tfrnnpolicy.spaces.spec import leaves

# A row's first entry is one of these, or else the `weights_id` of the export that made it.
_NOT_STARTED, _ANY_WEIGHTS = 0, 1


class EpisodeState(NamedTuple):
    """The parts of B rows."""

    is_first: np.ndarray  # bool [B], true before an episode's first step
    memory: np.ndarray  # float32 [B, S], the policy's own state
    action: Tree  # [B, ...], the last action, if the policy takes the previous one; else None
    place: np.ndarray  # float32 [B, PLACE_SIZE] in an actor that records, else [B, 0]


class StateLayout:
    """Packs an `EpisodeState` into float32 `[B, size]`, and back. A row of zeros starts an episode."""

    def __init__(self, runner: Runner, *, records: bool):
        interface = runner.interface
        # A live policy's weights change, and older exports do not name theirs.
        self._weights_id = runner.description.get("weights_id", _ANY_WEIGHTS)
        self._action = dense.default_sample(interface.action) if interface.takes_previous_action else None
        self._leaves = leaves(interface.action) if interface.takes_previous_action else []
        self._ends = np.cumsum([1, runner.state_size, *(leaf.size for leaf in self._leaves)]).tolist()
        self.size: int = self._ends[-1] + PLACE_SIZE * records

    def pack(self, state: EpisodeState) -> np.ndarray:
        columns = [np.where(state.is_first, _NOT_STARTED, self._weights_id)[:, None], state.memory]
        if self._action is not None:
            columns += [array.reshape(len(array), -1) for array in trees.flatten(state.action)]
        rows = np.concatenate([*columns, state.place], 1, dtype="float32")
        rows[state.is_first] = 0
        return rows

    def unpack(self, rows: np.ndarray) -> EpisodeState:
        marks, memory, *columns, place = np.split(rows, self._ends, 1)
        arrays = [
            dense.dense(leaf, column.reshape(len(rows), *leaf.shape), 1)
            for leaf, column in zip(self._leaves, columns)
        ]
        return EpisodeState(marks[:, 0] == _NOT_STARTED, memory, trees.unflatten(self._action, arrays), place)

    def checked(self, state: ArrayLike, *, batched: bool) -> np.ndarray:
        """A user's `state` as float32 `[B, size]`, or `[size]` if it is not `batched`."""
        expected = f"[episodes, {self.size}] with at least one row" if batched else f"[{self.size}]"
        try:
            rows = np.asarray(state, "float32")
            fits = (
                rows.ndim == 1 + batched
                and rows.shape[-1] - self._ends[-1] in (0, PLACE_SIZE)
                and len(rows) > 0
            )
            found = None if fits else f"shape {list(rows.shape)}"
        except (ValueError, TypeError):
            found = f"{state!r:.80}"
        if found:
            raise ValueError(
                f"`state`: expected numbers of shape {expected}, got {found}. Pass what an actor of this "
                "policy gave, or its `initial_state`; for stored bytes, `np.frombuffer(stored, 'float32')`."
            )
        # An actor that records and one that does not take each other's states.
        return trees.grow(rows[..., : self.size], (*rows.shape[:-1], self.size))

    def foreign(self, rows: np.ndarray) -> np.ndarray:
        """Bool `[B]`: the rows that are known to come from other weights."""
        marks = rows[:, 0]
        if self._weights_id == _ANY_WEIGHTS:
            return np.zeros(len(rows), bool)
        return (marks != self._weights_id) & (marks != _NOT_STARTED) & (marks != _ANY_WEIGHTS)
