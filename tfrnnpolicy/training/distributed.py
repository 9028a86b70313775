"""Updates that are shared out among the replicas of a `tf.distribute` strategy."""

from __future__ import annotations

import math
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from tfrnnpolicy._internal import trees
from tfrnnpolicy._internal.cluster import Cluster
from tfrnnpolicy._internal.compiled import Argument, Compiled, Mode, Trace
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy.training.metrics import PRIORITIES, sums_over_steps
from tfrnnpolicy.training.updates import Updater


class DistributedUpdater(Updater):
    """Each replica sums its gradient and its logs over its real steps, and counts those, in one vector.

    One all-reduce adds the vectors up. Every worker then divides, clips and applies the same numbers, and so
    takes the same decisions.
    """

    def _compile(self, mode: Mode) -> None:
        self._known_shapes = set()
        self._compiled_test = Compiled(self._with_settings(self._test_in_graph), mode)
        self._local_sums = _OnEveryDevice(self._with_settings(self._sums), mode, self.cluster)
        # XLA cannot reach the copies of a variable on several devices.
        self._step = Compiled(self._with_settings(self._apply_sums), "eager" if mode == "eager" else "graph")
        # What the vector holds; known once it has been traced.
        self._names: list[str] = []
        self._variables: list[list[keras.Variable]] = []

    def _call(self, argument: Argument) -> Tree:
        fixed = trees.map_tree(tf.convert_to_tensor, argument)
        sums, updates = 0.0, 0
        for rows in argument["rows"][: argument["updates"]]:
            total = self.cluster.total(self._local_sums({**fixed, "rows": rows}), np.float32)
            logs, is_finite, stop = self._step({"total": total, "settings": fixed["settings"]})
            ((names, vector),) = logs.items()
            sums += np.asarray(vector)
            updates += 1
            if stop or not is_finite:
                break
        return {names: sums}, updates, None, is_finite

    def _sums(self, argument: Argument) -> Tensor:
        batch = self._batch(argument["windows"], argument["rows"])
        gradients, logs = self.learner.compute_gradients(batch)
        logs.pop(PRIORITIES, None)
        self._names = list(logs)
        self._variables = [[variable for _, variable in group] for group in gradients]
        sums = sums_over_steps(logs, batch)
        flat = [
            tf.cast(tf.reshape(gradient, [-1]), tf.float32) for group in gradients for gradient, _ in group
        ]
        return tf.concat([sums, tf.concat(flat, 0) * sums[0]], 0)

    def _apply_sums(self, argument: Argument) -> Tree:
        steps = argument["total"][0]
        sizes = [math.prod(variable.shape) for group in self._variables for variable in group]
        means, *parts = tf.split(argument["total"][1:] / tf.maximum(steps, 1), [len(self._names), *sizes])
        flat = iter(parts)
        gradients = [
            [
                (tf.cast(tf.reshape(next(flat), variable.shape), variable.dtype), variable)
                for variable in group
            ]
            for group in self._variables
        ]
        logs = dict(zip(self._names, tf.unstack(means))) | self.learner.apply_gradients(gradients)
        return {tuple(logs): tf.stack([1.0, *logs.values()]) * steps}, *self._finish(logs)


class _OnEveryDevice(Compiled):
    """A sum over `argument["rows"]`, shared out among this worker's replicas unless it runs eagerly."""

    def __init__(self, function: Callable[[Argument], Tensor], mode: Mode, cluster: Cluster):
        super().__init__(function, mode)
        self.strategy = cluster.strategy
        self.replicas = cluster.local_replicas

    def trace(self, argument: Argument) -> Trace:
        concrete = Compiled(self._on_replicas, "graph").concrete
        if self.mode == "auto" and self.is_slow_in_xla(concrete(argument)[0]):
            self.mode = "graph"
        return Compiled(self._on_replicas, "graph").trace(argument)

    def _on_replicas(self, argument: Argument) -> Tensor:
        rows = tf.pad(argument["rows"], [[0, -argument["rows"].shape[0] % self.replicas]], constant_values=-1)
        shares = tf.reshape(rows, [self.replicas, -1])

        def replica() -> Tensor:
            share = shares[tf.distribute.get_replica_context().replica_id_in_sync_group % self.replicas]
            # Traced anew for each replica, so that it reads that device's copies of the weights.
            return tf.function(
                lambda: self.function({**argument, "rows": share}),
                autograph=False,
                jit_compile=self.mode != "graph",
            )()

        return tf.add_n(list(self.strategy.experimental_local_results(self.strategy.run(replica))))
