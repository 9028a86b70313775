"""How far steps lie from those of a log."""

from __future__ import annotations

import numpy as np

from tfrnnpolicy._internal import trees
from tfrnnpolicy.data.batch import Steps
from tfrnnpolicy.offline.dynamics import Transitions

_MOST_LOGGED, _MOST_MEASURED, _AT_ONCE = 20_000, 1000, 100
# A step is outside if it is farther from the log than this share of logged steps are from other episodes.
_USUAL_SHARE = 0.99
# And farther than this many deviations, since a log of few different steps has no distances at all.
_LEAST_DISTANCE = 0.5


class Support:
    """Distances to the nearest logged step, by its observation, that observation's change, and its action."""

    def __init__(self, transitions: Transitions):
        inputs, lengths = transitions.logged_inputs(), transitions.store.lengths
        self._scales = {
            name: np.where(x.std(0) > 0, x.std(0), np.inf)
            for name, x in inputs.items()
            if x.dtype.kind == "f"
        }
        self._means = {name: inputs[name].mean(0) for name in self._scales}
        rows = np.random.default_rng(0).permutation(lengths.sum())[:_MOST_LOGGED]
        self._logged = trees.take(inputs, rows)
        episodes = np.repeat(np.arange(len(lengths)), lengths)[rows]
        usual = self._distances(trees.take(self._logged, slice(_MOST_MEASURED)), episodes)
        self._limit = max(float(np.quantile(usual, _USUAL_SHARE)), _LEAST_DISTANCE)

    def outside(self, inputs: Steps) -> float:
        """The share of these steps, a model's inputs `[N, ...]`, that no logged step is like."""
        rows = np.random.default_rng(0).permutation(len(trees.flatten(inputs)[0]))[:_MOST_MEASURED]
        return float((self._distances(trees.take(inputs, rows)) > self._limit).mean())

    def _distances(self, inputs: Steps, episodes: np.ndarray | None = None) -> np.ndarray:
        """Numbers count in the log's deviations, and another choice as two.

        `episodes` are the logged steps'.
        """
        points, logged = self._numbers(inputs), self._numbers(self._logged)
        found = []
        for start in range(0, len(points), _AT_ONCE):
            rows = slice(start, start + _AT_ONCE)
            squares = (
                np.square(points[rows]).sum(1)[:, None]
                + np.square(logged).sum(1)
                - 2 * points[rows] @ logged.T
            )
            for name in inputs.keys() - self._scales.keys():
                for ours, theirs in zip(inputs[name][rows].T, self._logged[name].T):
                    squares += np.float32(4) * (ours[:, None] != theirs)
            if episodes is not None:
                squares[episodes[rows][: len(squares), None] == episodes] = np.inf
            found.append(squares.min(1))
        return np.sqrt(np.maximum(np.concatenate(found), 0))

    def _numbers(self, inputs: Steps) -> np.ndarray:
        parts = [(inputs[name] - self._means[name]) / scale for name, scale in self._scales.items()]
        return np.concatenate([np.zeros((len(trees.flatten(inputs)[0]), 0)), *parts], 1).astype(np.float32)
