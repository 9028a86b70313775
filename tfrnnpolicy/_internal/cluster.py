"""What a process needs to know about the `tf.distribute` strategy that a model was made under."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import tensorflow as tf

from tfrnnpolicy._internal import framework

DEFAULT_TIMEOUT = 600.0
_chief_jobs = itertools.count()


class Cluster:
    """The workers of a strategy. Without one, or on one machine, there is only the chief.

    Attributes:
        timeout: The seconds that a worker waits for the others.
    """

    def __init__(self, strategy: tf.distribute.Strategy):
        self.strategy = strategy
        self.timeout = DEFAULT_TIMEOUT
        self.replicas = strategy.num_replicas_in_sync
        self.local_replicas = len(strategy.extended.worker_devices) if self.replicas > 1 else 1
        self.workers = self.replicas // self.local_replicas
        self.rank = 0
        if self.workers > 1:
            resolver = strategy.cluster_resolver
            has_chief = "chief" in resolver.cluster_spec().jobs
            self.rank = 0 if resolver.task_type == "chief" else resolver.task_id + has_chief
        self._sums: dict[Any, Any] = {}

    @property
    def is_chief(self) -> bool:
        """Whether this is the one worker that prints and writes files."""
        return self.rank == 0

    def total(self, values: Any, dtype: Any = np.float64) -> np.ndarray:
        """Sums an array over the workers. Every worker must make the same calls in the same order.

        Nothing else communicates during training.
        """
        values = np.asarray(values, dtype)
        if self.workers == 1:
            return values
        key = (dtype, self.timeout)
        if key not in self._sums:
            traced = tf.function(self._all_reduce, autograph=False)
            self._sums[key] = traced.get_concrete_function(tf.TensorSpec([None], dtype))
        try:
            return self._sums[key](tf.constant(values.reshape(-1))).numpy().reshape(values.shape)
        except tf.errors.OpError as error:
            raise self._lost() from error

    def greatest(self, values: np.ndarray) -> np.ndarray:
        """Each entry's maximum over the workers."""
        table = np.zeros((self.workers, *values.shape))
        table[self.rank] = values
        return self.total(table).max(0)

    def agrees(self, *numbers: int) -> bool:
        """Whether every worker passed the same numbers. They all get the same answer."""
        table = np.zeros((self.workers, len(numbers)))
        table[self.rank] = numbers
        return bool((self.total(table) == numbers).all())

    def done_by_chief(self, job: Callable[[], str]) -> str:
        """Has the chief do `job`. The others wait for its result, and the chief never waits for them."""
        if self.workers == 1:
            return job()
        key = f"tfrnnpolicy/job/{next(_chief_jobs)}"
        if self.is_chief:
            try:
                result = job()
            except BaseException as error:
                framework.announce(key, f"failed {error!r:.300}")
                raise
            framework.announce(key, f"done {result}")
            return result
        try:
            outcome, _, text = framework.await_announcement(key, self.timeout).partition(" ")
        except tf.errors.OpError as error:
            raise self._lost() from error
        if outcome == "failed":
            raise RuntimeError(f"The chief worker, which writes the files, failed: {text}")
        return text

    def _lost(self) -> ConnectionError:
        return ConnectionError(
            f"Worker {self.rank} lost touch with the others: one has stopped, cannot be reached, or has kept "
            f"it waiting for more than `worker_timeout`={self.timeout:g} seconds. Start all of them again; "
            "with `checkpoint_dir`, training resumes."
        )

    def _all_reduce(self, values: Any) -> Any:
        options = tf.distribute.experimental.CommunicationOptions(timeout_seconds=self.timeout)

        def replica() -> Any:
            context = tf.distribute.get_replica_context()
            speaks = context.replica_id_in_sync_group % self.local_replicas == 0
            return context.all_reduce("SUM", tf.where(speaks, values, tf.zeros_like(values)), options)

        return self.strategy.experimental_local_results(self.strategy.run(replica))[0]


def outside_scope(function: Callable[[Any], Any], argument: Any) -> Any:
    """Calls `function` as if no `strategy.scope()` were open. A scope belongs to its thread."""
    if not tf.distribute.has_strategy():
        return function(argument)
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, argument).result()
