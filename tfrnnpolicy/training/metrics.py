"""The numbers that training reports: means over steps, and Keras' metrics."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from tfrnnpolicy._internal import tensors
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy.data.batch import Batch

# Numbers by name, which Keras' callbacks take as `logs`.
Metrics = dict[str, float]
TensorMetrics = dict[str, Tensor]
# The key under which a step returns `Losses.priorities`, the one entry that is no scalar.
PRIORITIES = "priorities"
# The loop over updates carries this many sums, since it needs their number before it has their names.
MOST_METRICS = 64


@dataclasses.dataclass
class RunningMeans:
    """Sums over real steps, and their number, so that a reported mean weighs every step alike."""

    sums: Metrics = dataclasses.field(default_factory=dict)
    steps: float = 0.0

    @classmethod
    def from_vector(cls, named: Mapping[tuple[str, ...], Tensor]) -> RunningMeans:
        """From a compiled call's result: one vector of `sums_over_steps`, under the tuple of its names."""
        ((names, vector),) = named.items()
        steps, *sums = np.asarray(vector).tolist()
        return cls(dict(zip(names, sums)), steps)

    def add(self, other: RunningMeans) -> None:
        for name, value in other.sums.items():
            self.sums[name] = self.sums.get(name, 0.0) + value
        self.steps += other.steps

    def result(self) -> Metrics:
        return {name: value / max(self.steps, 1) for name, value in self.sums.items()}


class KerasMetrics:
    """The metrics that were given to `compile`, and any that the learner keeps as attributes."""

    def __init__(self, metrics: Sequence[keras.metrics.Metric]):
        self._metrics = list(metrics)
        self._variables = [variable for metric in metrics for variable in metric.variables]

    def result(self) -> Metrics:
        found: Metrics = {}
        for metric in self._metrics:
            if metric.name == "loss" and not tensors.read(metric.count):
                continue  # Keras' own tracker, which only a user's step updates
            result = metric.result()
            found |= result if isinstance(result, dict) else {metric.name: result}
        return {name: float(value) if np.ndim(value) == 0 else math.nan for name, value in found.items()}

    def reset(self) -> None:
        for metric in self._metrics:
            metric.reset_state()

    def get_state(self) -> list[np.ndarray]:
        return [variable.numpy() for variable in self._variables]

    def set_state(self, values: list[np.ndarray]) -> None:
        """Sets what `get_state` gave. Values that do not fit these metrics reset them."""
        if [variable.shape for variable in self._variables] != [np.shape(value) for value in values]:
            self.reset()
            return
        for variable, value in zip(self._variables, values):
            variable.assign(value)


def checked_metrics(method: str, logs: object) -> TensorMetrics:
    """What a step returned, as float32 scalars by name, apart from any priorities."""
    if not isinstance(logs, Mapping) or len(logs) > MOST_METRICS:
        raise TypeError(
            f"`{method}` returned {logs!r:.80}: expected a dict of at most {MOST_METRICS} scalars."
        )
    flat: dict[str, Tensor] = {}
    for name, value in logs.items():
        flat |= value if isinstance(value, Mapping) else {name: value}  # as Keras' compiled metrics give them
    checked = {name: tf.cast(value, tf.float32) for name, value in flat.items()}
    for name, value in checked.items():
        if name != PRIORITIES and value.shape.rank:
            raise ValueError(
                f"`{method}` returned {name!r} of shape {value.shape.as_list()}: expected a scalar. Reduce "
                "it with `masked_mean(values, batch['loss_mask'])`."
            )
    return checked


def sums_over_steps(logs: TensorMetrics, batch: Batch) -> Tensor:
    """The batch's count of steps, and then each mean times that count."""
    return tf.stack([1.0, *logs.values()]) * tf.reduce_sum(tf.cast(batch["loss_mask"], tf.float32))
