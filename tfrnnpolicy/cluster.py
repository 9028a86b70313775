"""What a process needs to know about the `tf.distribute` strategy that a model was made under."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf


class Cluster:
    """The workers of a strategy. Without one, or on one machine, there is a single worker, which is the chief."""

    def __init__(self, strategy: Any):
        self.strategy = strategy
        self.replicas = strategy.num_replicas_in_sync
        self.local_replicas = len(strategy.extended.worker_devices) if self.replicas > 1 else 1
        self.workers, self.rank = self.replicas // self.local_replicas, 0
        if self.workers > 1:
            resolver = strategy.cluster_resolver
            has_chief = "chief" in resolver.cluster_spec().jobs
            self.rank = 0 if resolver.task_type == "chief" else resolver.task_id + has_chief
        self._sum = tf.function(self._all_reduce, autograph=False)

    @property
    def is_chief(self) -> bool:
        """Whether this is the one worker that prints and writes files."""
        return self.rank == 0

    def total(self, values: Any) -> np.ndarray:
        """Sums an array over the workers, in float64. Every worker must make the same calls in the same order."""
        values = np.asarray(values, np.float64)
        return values if self.workers == 1 else self._sum(tf.constant(values)).numpy() / self.local_replicas

    def _all_reduce(self, values: Any) -> Any:
        sums = self.strategy.run(lambda: tf.distribute.get_replica_context().all_reduce("SUM", values))
        return self.strategy.experimental_local_results(sums)[0]
