"""Updates that are shared out among the replicas of a `tf.distribute` strategy."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tfrnnpolicy._internal import trees
from tfrnnpolicy._internal.cluster import Cluster
from tfrnnpolicy._internal.compiled import Argument, Compiled, Mode, Trace
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy.training.settings import SettingValues
from tfrnnpolicy.training.shares import Layout, SharedUpdater, Sums
from tfrnnpolicy.training.updates import Updatable


class DistributedUpdater(SharedUpdater):
    """One all-reduce adds up the replicas' sums. Every worker then applies the same numbers."""

    def __init__(self, learner: Updatable, settings: SettingValues, mode: Mode, cluster: Cluster):
        super().__init__(learner, settings, mode, None)
        self.cluster = cluster
        self._local_sums = _OnEveryDevice(self._with_settings(self._sums), mode, cluster)
        # XLA cannot reach the copies of a variable on several devices.
        self.apply_sums = self.compiled(self._apply_sums, "eager" if mode == "eager" else "graph")

    def shares(self, argument: Argument) -> tuple[Sums, ...]:
        return (
            trees.map_tree(lambda sums: self.cluster.total(sums, np.float32), self._local_sums(argument)),
        )

    def _updates(self, argument: Argument) -> Tree:
        return self.updates_by_shares(argument)


class _OnEveryDevice(Compiled):
    """A sum over `argument["rows"]`, shared out among this worker's replicas unless it runs eagerly."""

    def __init__(self, function: Callable[[Argument], Sums], mode: Mode, cluster: Cluster):
        super().__init__(function, mode)
        self.strategy = cluster.strategy
        self.replicas = cluster.local_replicas

    def trace(self, argument: Argument) -> Trace:
        concrete = Compiled(self._on_replicas, "graph").concrete
        if self.mode == "auto" and self.is_slow_in_xla(concrete(argument)[0]):
            self.mode = "graph"
        return Compiled(self._on_replicas, "graph").trace(argument)

    def _on_replicas(self, argument: Argument) -> Sums:
        rows = tf.pad(argument["rows"], [[0, -argument["rows"].shape[0] % self.replicas]], constant_values=-1)
        shares = tf.reshape(rows, [self.replicas, -1])

        layouts: list[Layout] = []

        def sums_of(share: Tensor) -> Tensor:
            ((layout, sums),) = self.function({**argument, "rows": share}).items()
            layouts.append(layout)
            return sums

        def replica() -> Tensor:
            share = shares[tf.distribute.get_replica_context().replica_id_in_sync_group % self.replicas]
            # Traced anew for each replica, so that it reads that device's copies of the weights.
            return tf.function(
                lambda: sums_of(share),
                autograph=False,
                jit_compile=self.mode != "graph",
            )()

        total = tf.add_n(list(self.strategy.experimental_local_results(self.strategy.run(replica))))
        return {layouts[-1]: total}
