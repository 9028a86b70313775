"""What an `Actor` writes of its steps, for `Episodes.load` to read."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfrnnpolicy._internal import files, trees
from tfrnnpolicy._internal.records import RecordFile
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy.export.runtime import Runner
from tfrnnpolicy.spaces import dense
from tfrnnpolicy.spaces.serialize import sample_to_json
from tfrnnpolicy.spaces.spec import Leaf

# A step's place in the record is float32 `[3]`: two halves of its episode's id, and the steps before it. It
# travels in the episode's state, and is all zeros before an episode's first recorded step.
PLACE_SIZE = 3
_EXACT = 2**24  # float32 holds every whole number up to this


class Recorder:
    """Writes a row for each step, and one for each episode's end that it is told of."""

    def __init__(self, folder: files.PathLike, runner: Runner):
        self._interface = runner.interface
        header = {"version": runner.version, "weights_id": runner.description.get("weights_id")}
        self._file = RecordFile(folder, header | {"interface": runner.interface.to_json()})

    def add_steps(self, places: np.ndarray, steps: Mapping[str, Tree], valid: np.ndarray) -> np.ndarray:
        """Records the `valid` rows of B steps, and returns the places of the steps that follow them.

        Args:
            places: `[B, PLACE_SIZE]`.
            steps: Dense `observations` and `actions`, `[B, ...]`; and as far as the caller gave them,
                `action_mask`, `previous_action` and `previous_reward`.
            valid: `[B]`.
        """
        places, is_new = places.copy(), valid & ~places.any(1)
        places[is_new, :2] = (
            np.random.default_rng().integers(1, _EXACT, (is_new.sum(), 2)) if is_new.any() else 0
        )
        self._file.append(self._rows(places, steps, valid))
        places[valid, 2] += 1
        places[places[:, 2] >= _EXACT] = 0  # The run goes on as a new episode of the record.
        places[~valid] = 0  # So does an episode that has a hole.
        return places

    def add_ends(self, places: np.ndarray, ends: Mapping[str, Tree], ended: np.ndarray) -> None:
        """Records how episodes `ended`: any of `observations`, `previous_reward` and `terminated`."""
        if rows := self._rows(places, ends, ended & places.any(1)):
            self._file.append(rows)

    def _rows(
        self, places: np.ndarray, steps: Mapping[str, Tree], wanted: np.ndarray
    ) -> list[dict[str, Any]]:
        if not wanted.any():
            return []
        interface, now = self._interface, round(time.time(), 3)
        specs = {
            "observations": interface.observation,
            "actions": interface.action,
            "previous_action": interface.action,
        }
        columns, is_known = {}, {}
        for name, values in steps.items():
            if values is None:
                continue
            key = name.removesuffix("s")
            is_known[key] = finite_rows(values)
            if name == "previous_action":
                # A valve may report a little more than it can be told.
                values = dense.map_leaves(_within_bounds, interface.action, values)
                is_known[key] &= finite_rows(dense.map_leaves(_nan_if_no_choice, interface.action, values))
            columns[key] = dense.to_samples(specs[name], values) if name in specs else values
        rows = []
        for row in np.flatnonzero(wanted).tolist():
            first_half, second_half, step = map(int, places[row])
            values = {
                name: sample_to_json(column[row]) for name, column in columns.items() if is_known[name][row]
            }
            rows.append(
                {"episode": f"{first_half:06x}{second_half:06x}", "step": step, "time": now, **values}
            )
        return rows


def finite_rows(values: Tree) -> np.ndarray:
    """Bool `[B]`: the rows of a dense value that hold no NaN and no infinity."""
    return np.all([np.isfinite(x).all(tuple(range(1, x.ndim))) for x in trees.flatten(values)], 0)


def _within_bounds(leaf: Leaf, values: np.ndarray) -> np.ndarray:
    return values if leaf.discrete else np.clip(values, leaf.low, leaf.high)


def _nan_if_no_choice(leaf: Leaf, values: np.ndarray) -> np.ndarray:
    return np.where((values >= leaf.low) & (values <= leaf.high), 0.0, np.nan)
