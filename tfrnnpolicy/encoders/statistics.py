"""Running means and variances, which are right at any scale and add up over workers."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator

import keras
import numpy as np
from numpy.typing import ArrayLike

from tfrnnpolicy._internal import tensors

# Sums an array over the workers of a cluster.
Total = Callable[[ArrayLike], np.ndarray]

_NUMBERS_AT_ONCE = 1 << 18
# A deviation below this share of the mean is float32's rounding.
_RESOLUTION = 2.0**-24


@dataclasses.dataclass(frozen=True)
class Summary:
    """The count, mean and variance of some values, in float64."""

    count: float
    mean: np.ndarray
    variance: np.ndarray

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> Summary:
        return cls(0.0, np.zeros(shape), np.zeros(shape))

    def including(self, values: np.ndarray, total: Total = np.asarray) -> Summary:
        """With `values`, `[N, ...]`, taken in. They are pooled over the mean's axes of size 1."""
        shape = self.mean.shape
        pooled = (0, *(axis + 1 for axis, size in enumerate(shape) if size == 1))

        def sums_about(centre: np.ndarray, rows: np.ndarray) -> np.ndarray:
            sums = np.zeros((3, *shape))
            for chunk in _chunks(rows):
                count = chunk.size / centre.size
                sums[0] += count
                if chunk.dtype == np.uint8:  # whole sums are exact, and need no float copy of the pixels
                    plain = chunk.sum(pooled, np.int64).reshape(shape)
                    squares = np.square(chunk, dtype=np.uint16).sum(pooled, np.int64).reshape(shape)
                    sums[1] += plain - count * centre
                    sums[2] += squares - centre * (2 * plain - count * centre)
                    continue
                offsets = chunk - centre
                sums[1] += offsets.sum(pooled).reshape(shape)
                sums[2] += np.square(offsets, out=offsets).sum(pooled).reshape(shape)
            return total(sums)

        # Sums about a point near the mean do not cancel, however far from zero that is.
        centre = self.mean
        if not self.count:
            seen, first, _ = sums_about(np.zeros(shape), values[:1])
            centre = np.asarray(first / np.maximum(seen, 1))
        added, first, second = sums_about(centre, values)
        if not added.any():
            return self
        count = self.count + float(added.flat[0])
        shift = first / count
        variance = (self.count * self.variance + second) / count - shift**2
        mean = np.asarray(centre + shift)
        return Summary(count, mean, np.where(variance > np.square(_RESOLUTION * mean), variance, 0.0))


class Moments(keras.layers.Layer):
    """A `Summary` of everything passed to `update` so far, held as weights.

    Args:
        mean: Its shape, and its value until the first update.
        variance: Its value until then.
    """

    def __init__(self, mean: ArrayLike = 0.0, variance: ArrayLike = 1.0):
        super().__init__(autocast=False)
        self.count = self._state(0, "float64")
        self.mean = self._state(mean, "float32")
        self.variance = self._state(np.broadcast_to(variance, np.shape(mean)), "float32")
        self.built = True

    def read(self) -> Summary:
        count, mean, variance = (np.asarray(tensors.read(w), "float64") for w in self._all())
        return Summary(float(count), mean, variance)

    def write(self, summary: Summary) -> None:
        variance = np.minimum(summary.variance, np.finfo("float32").max)
        for weight, value in zip(self._all(), (summary.count, summary.mean, variance)):
            weight.value.assign(np.asarray(value, weight.dtype), read_value=False)

    def update(self, values: np.ndarray, total: Total = np.asarray) -> Summary:
        """Takes in `values`, as `Summary.including` does."""
        summary = self.read().including(values, total)
        self.write(summary)
        return summary

    def _all(self) -> tuple[keras.Variable, ...]:
        return self.count, self.mean, self.variance

    def _state(self, value: ArrayLike, dtype: str) -> keras.Variable:
        start = np.asarray(value, dtype)
        return self.add_weight(start.shape, lambda *_, **__: start, dtype, trainable=False)


def _chunks(values: np.ndarray) -> Iterator[np.ndarray]:
    rows = max(_NUMBERS_AT_ONCE // max(values[:1].size, 1), 1)
    for start in range(0, len(values), rows):
        yield values[start : start + rows]
