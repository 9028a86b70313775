"""Updates that are spread over the replicas of a `tf.distribute` strategy."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from tfrnnpolicy.cluster import Cluster
from tfrnnpolicy.compiled import Compiled, Mode
from tfrnnpolicy.learners.updater import ScaledRate, Updater
from tfrnnpolicy.spaces import trees
from tfrnnpolicy.tensors import Tensor

if TYPE_CHECKING:
    from tfrnnpolicy.learners.base import Learner


class SpreadUpdater(Updater):
    """Each replica sums its gradient and loss terms over its real steps, and counts those, in one vector.

    One all-reduce adds the vectors up. Every worker then divides, clips and applies the same numbers, and so
    takes the same decisions.
    """

    def __init__(self, learner: Learner, mode: Mode):
        super().__init__(learner, mode)
        self._updates = self._run_spread
        self._local_sums = _OnEveryDevice(self._sums, mode, learner._cluster)
        # XLA cannot reach the copies of a variable on several devices.
        self._step = Compiled(self._apply_sums, "eager" if mode == "eager" else "graph")

    def _run_spread(self, argument: dict[str, Any]) -> tuple[Any, Any, Any]:
        fixed, sums, healthy = trees.map_tree(tf.convert_to_tensor, argument), 0.0, True
        for rows in argument["rows"][: argument["updates"]]:
            total = self.learner._cluster.total(self._local_sums({**fixed, "rows": rows}), np.float32)
            healthy, stop = self._step({"total": total, "rate": fixed["rate"]})
            sums = sums + total[-len(self.learner._logged) - 1 :]
            if stop or not healthy:
                break
        return sums, 0.0, healthy

    def _sums(self, argument: dict[str, Any]) -> Tensor:
        gradients, means, count, _ = self._gradients(argument, argument["rows"])
        parts = [*tf.nest.flatten(gradients), *means.values(), 1.0]
        return tf.concat([tf.reshape(part, [-1]) for part in parts], 0) * count

    def _apply_sums(self, argument: dict[str, Any]) -> tuple[Tensor, Tensor]:
        learner, total, variables = self.learner, argument["total"], tf.nest.flatten(self._variables)
        sizes = [*(math.prod(variable.shape) for variable in variables), len(learner._logged)]
        *parts, logged = tf.split(total[:-1] / tf.maximum(total[-1], 1), sizes)
        gradients = [tf.reshape(part, variable.shape) for part, variable in zip(parts, variables)]
        means = dict(zip(learner._logged, tf.unstack(logged)))
        with ScaledRate(learner.optimizer, argument["rate"]):
            healthy = self._apply(tf.nest.pack_sequence_as(self._variables, gradients))
        self._finish(means, healthy)
        return healthy, learner._should_stop(means)


class _OnEveryDevice(Compiled):
    """A sum over `argument["rows"]`, shared out among this worker's replicas unless it runs eagerly."""

    def __init__(self, function: Callable[[Any], Tensor], mode: Mode, cluster: Cluster):
        super().__init__(function, mode)
        self.strategy, self.devices = cluster.strategy, cluster.local_replicas

    def _trace(self, argument: dict[str, Any]) -> Callable[[list[Any]], Tensor]:
        return Compiled(self._spread, "graph")._trace(argument)

    def _spread(self, argument: dict[str, Any]) -> Tensor:
        rows = tf.pad(argument["rows"], [[0, -argument["rows"].shape[0] % self.devices]], constant_values=-1)
        shares = tf.reshape(rows, [self.devices, -1])

        def replica() -> Tensor:
            share = shares[tf.distribute.get_replica_context().replica_id_in_sync_group % self.devices]
            # Traced anew for each replica, so that it reads that device's copies of the weights.
            return tf.function(
                lambda: self.function({**argument, "rows": share}),
                autograph=False,
                jit_compile=self.mode != "graph",
            )()

        return tf.add_n(list(self.strategy.experimental_local_results(self.strategy.run(replica))))
