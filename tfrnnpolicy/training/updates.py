"""Compiles a learner's `train_step` and runs it on minibatches, many updates in one call."""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import tensorflow as tf

from tfrnnpolicy._internal import devices, fingerprints, framework, trees
from tfrnnpolicy._internal.cluster import outside_scope
from tfrnnpolicy._internal.compiled import Argument, Compiled, Mode, shapes_of
from tfrnnpolicy._internal.sharing import TraceKey
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy._internal.wording import warn
from tfrnnpolicy.data.batch import Arrays, Batch
from tfrnnpolicy.policy.policy import acting_of
from tfrnnpolicy.training import optimizers
from tfrnnpolicy.training.agreement import agreement
from tfrnnpolicy.training.critic import sync_copied_layers
from tfrnnpolicy.training.layer_losses import needs_real_rows
from tfrnnpolicy.training.learner import LearnerBase, generator_for, internals_of
from tfrnnpolicy.training.metrics import (
    MOST_METRICS,
    PRIORITIES,
    KerasMetrics,
    Metrics,
    RunningMeans,
    TensorMetrics,
    checked_metrics,
    sums_over_steps,
)
from tfrnnpolicy.training.minibatches import (
    Part,
    fields_for_update,
    split_burn_in,
    split_off_long_lists,
    with_previous_action,
)
from tfrnnpolicy.training.sources.base import Minibatches, Outcome

Work = Callable[[], None]
# How often a learner's attribute may cause a compilation before the user is told.
_TOLERATED_CHANGES = 2


class Updater:
    """Makes a learner's updates. Each `compile` makes a new one.

    The steps are traced on first use, and again whenever `_traced_values` changes.

    Attributes:
        keras_metrics: The learner's, as of the last `refresh`.
    """

    def __init__(self, learner: LearnerBase):
        internals = internals_of(learner)
        self.learner = learner
        self.settings = internals.settings
        self.cluster = internals.cluster
        self.keras_metrics = KerasMetrics([])
        self._internals = internals
        self._layers_fingerprint: Hashable = None
        self._is_fine_tuning = False
        self._traced_with: Hashable = None
        self._attributes: dict[str, Hashable] = {}  # the learner's, as of the last compilation
        self._changes: collections.Counter[str] = collections.Counter()
        self._thread = ThreadPoolExecutor(1, "updates")

    def update(self, minibatches: Minibatches, *, in_fit: bool) -> RunningMeans:
        """Makes the updates, and returns their metrics. The learning rate's schedule applies `in_fit`."""
        learner, optimizer = self.learner, self.learner.optimizer
        rng = generator_for(learner, 1, self.cluster.rank) if in_fit else generator_for(learner)
        if self.settings.is_scheduled("learning_rate"):
            for variable in optimizers.rate_variables(optimizer):
                variable.assign(self.settings.read("learning_rate"))
        factor = learner.learning_rate_factor(self.settings.progress) if in_fit else 1.0
        with optimizers.scaled_rate(optimizer, factor) as rate:
            outcome = self._update_parts(self._parts(minibatches, rng), minibatches.meanwhile)
        if minibatches.report is not None:
            minibatches.report(outcome)
        if in_fit:
            outcome.logs.sums["learning_rate"] = rate * outcome.logs.steps
        return outcome.logs

    def test(
        self, batches: Iterable[Minibatches], callbacks: keras.callbacks.CallbackList | None = None
    ) -> Metrics:
        """The metrics of `test_step` over all the batches, and over all workers."""
        callbacks = callbacks or keras.callbacks.CallbackList()
        means = RunningMeans()
        self.keras_metrics.reset()
        callbacks.on_test_begin()
        for number, minibatches in enumerate(batches):
            callbacks.on_test_batch_begin(number)
            for part in self._parts(minibatches, np.random.default_rng(0)):
                for rows in part.rows:
                    means.add(self.run_test(part.windows, rows))
            callbacks.on_test_batch_end(number, means.result())
        steps, *sums = self.cluster.total([means.steps, *means.sums.values()]).tolist()
        metrics = RunningMeans(dict(zip(means.sums, sums)), steps).result() | self.keras_metrics.result()
        callbacks.on_test_end(metrics)
        return metrics

    def refresh(self) -> None:
        """Takes in changes to the layers: frozen ones, and constants that they derive from their weights."""
        learner = self.learner
        self._is_fine_tuning = self._internals.fine_tuning.is_on
        if self._fingerprint_layers() == self._layers_fingerprint:
            return
        sync_copied_layers(learner)
        known = set(map(id, self._internals.optimized_variables))
        for variable in learner.trainable_variables:
            if id(variable) not in known:
                raise ValueError(
                    f"{variable.path} has become trainable since the optimiser was made. Call `compile` "
                    "again, as in Keras."
                )
        self._layers_fingerprint = self._fingerprint_layers()
        self.keras_metrics = KerasMetrics(learner.metrics)

    # From a source's minibatches to the arguments of compiled calls.

    def _parts(self, minibatches: Minibatches, rng: np.random.Generator) -> Iterator[Part]:
        windows, rows = minibatches.windows, minibatches.rows
        if rows is None:
            rows = np.arange(len(windows["mask"]))[None]
        for part in split_off_long_lists(windows, rows, may_split=self.cluster.replicas == 1):
            yield part._replace(windows=self.prepared(part.windows, minibatches.burn_in, rng))

    def prepared(self, windows: Arrays, burn_in: int | None, rng: np.random.Generator) -> Arrays:
        """A source's windows as the learner's steps take them."""
        input_names = self.learner.policy.network.interface.input_names
        if self.learner.reads_previous_action:
            input_names.append("previous_action")
            windows = with_previous_action(windows, self.learner.policy.network.gate.padding_action())
        batch = Batch(split_burn_in(fields_for_update(windows, input_names), burn_in))
        return dict(self.learner.prepare_batch(batch, rng))

    def _update_parts(self, parts: Iterator[Part], meanwhile: Work | None) -> Outcome:
        main = next(parts)
        outcome = self.run_updates(main.windows, main.rows, meanwhile)
        has_stopped_early = outcome.updates < len(main.rows)
        if has_stopped_early:
            return outcome
        for part in parts:
            more = self.run_updates(part.windows, part.rows)
            outcome.logs.add(more.logs)
            if outcome.priorities is not None and more.priorities is not None:
                priorities = np.where(part.slots, more.priorities, outcome.priorities)
                outcome = outcome._replace(priorities=priorities)
        return outcome

    # The compiled calls.

    def run_updates(self, windows: Arrays, rows: np.ndarray, meanwhile: Work | None = None) -> Outcome:
        """Makes one update for each row of `rows`, or fewer if the learner stops early.

        Args:
            windows: NumPy sequences `[W, T, ...]`.
            rows: `[updates, B]`, the sequences of each batch; -1 for none.
            meanwhile: What this thread does while they run.
        """
        self._compile_if_stale()
        # Space for every batch that the windows hold, so that a short last call is not compiled anew.
        max_updates = max(len(rows), len(windows["mask"]) // rows.shape[1])
        argument = self._argument(windows, trees.grow(rows, (max_updates, rows.shape[1])))
        argument["updates"] = np.array(len(rows), np.int32)
        # Outside a strategy's scope, a Keras optimiser changes each copy of a variable and sends nothing.
        sums, updates, priorities, is_finite = (
            self._call_beside(argument, meanwhile) if meanwhile else outside_scope(self._call, argument)
        )
        self._traced_with = self._traced_values()  # A step may have changed them while it was traced.
        if not is_finite:
            raise FloatingPointError(
                "A gradient was NaN or infinite, and was not applied. Lower the learning rate, and look for "
                "a division by zero in your own layers and losses; `compile(run_eagerly=True)` helps."
            )
        found = None if priorities is None else np.asarray(priorities)[: len(rows)]
        return Outcome(RunningMeans.from_vector(sums), int(updates), found)

    def run_test(self, windows: Arrays, rows: np.ndarray) -> RunningMeans:
        """The metrics of one batch, `rows` `[B]`, without an update."""
        self._compile_if_stale()
        sums = self._compiled_test(self._argument(windows, rows))
        self._traced_with = self._traced_values()
        return RunningMeans.from_vector(sums)

    def _call(self, argument: Argument) -> Tree:
        return self.compiled_updates(argument)

    def _call_beside(self, argument: Argument, work: Work) -> Tree:
        """Runs the updates on a thread while this one calls `work`. A call that is traced runs alone."""
        shapes = shapes_of(argument)
        if (
            shapes not in self._known_shapes
            or self._internals.mode == "eager"
            or tf.config.functions_run_eagerly()
        ):
            result = outside_scope(self._call, argument)
            self._known_shapes.add(shapes)
            work()
            return result
        running = self._thread.submit(self._call, argument)
        try:
            work()
        finally:
            running.exception()  # waits, so that no error leaves the updates running
        return running.result()

    def _argument(self, windows: Arrays, rows: np.ndarray) -> Argument:
        numbers = self.settings.numbers()
        # Names travel in the key, where the trace holds them as constants.
        settings = {tuple(numbers): np.array(list(numbers.values()), np.float32)}
        return {"windows": windows, "rows": rows.astype(np.int32), "settings": settings}

    # When to trace again, and when another learner's trace will serve.

    def _fingerprint_layers(self) -> Hashable:
        learner = self.learner
        return tuple(map(id, learner.trainable_variables)), acting_of(learner.policy).constants()

    def _python_values(self) -> Hashable:
        """What a trace may hold as constants: settings that are no numbers, and the learner's attributes."""
        on_envs = self._internals.is_on_envs, self.learner.envs is not None, self._is_fine_tuning
        return on_envs, *self.settings.constants().items(), *fingerprints.python_attributes(self.learner)

    def _traced_values(self) -> Hashable:
        """All that the traces depend on, of what can change between two calls."""
        return self._layers_fingerprint, self._python_values()

    def _compile_if_stale(self) -> None:
        if self._traced_values() != self._traced_with:
            self._warn_of_restless_attributes()
            self._compile(self._usable_mode())

    def _warn_of_restless_attributes(self) -> None:
        before, self._attributes = self._attributes, dict(fingerprints.python_attributes(self.learner))
        for name in before.keys() & self._attributes.keys():
            self._changes[name] += before[name] != self._attributes[name]
            if self._changes[name] == _TOLERATED_CHANGES + 1:
                self._changes[name] += 1
                warn(
                    f"The learner's attribute `{name}` keeps changing, and each change compiles the updates "
                    f"again, which takes seconds. If the losses do not read it, name it `_{name}`. If they "
                    f"do, declare it in the class as `{name} = trp.Setting.number()`."
                )

    def _compile(self, mode: Mode) -> None:
        self._known_shapes: set[Hashable] = set()
        self.compiled_updates = self._compiled(self._updates_in_graph, mode)
        self._compiled_test = self._compiled(self._test_in_graph, mode)

    def _compiled(self, method: Callable[[Argument], Tree], mode: Mode) -> Compiled:
        device = devices.of(self.learner.policy)
        return Compiled(
            self._with_settings(method), mode, device, trace_key=lambda: self._trace_key(method.__name__)
        )

    def _trace_key(self, method: str) -> TraceKey | None:
        """All that a method's trace depends on; None unless the learner and its optimiser are stock ones."""
        learner, optimizer = self.learner, self.learner.optimizer
        layers = learner.policy.network.fingerprint(), fingerprints.stock_layers(learner)
        options = optimizers.stock_options(optimizer)
        has_metrics = any(metric.name != "loss" for metric in learner.metrics)
        if None in layers or options is None or has_metrics:
            return None
        numbers = {id(weight): number for number, weight in enumerate(learner.weights)}
        optimized = tuple(numbers.get(id(variable)) for variable in self._internals.optimized_variables)
        key = (method, layers, options, optimized, self._python_values())
        return TraceKey(key, [*learner.weights, *optimizer.variables])

    def _usable_mode(self) -> Mode:
        if self._internals.mode not in ("auto", "xla"):
            return self._internals.mode
        if not framework.keras_allows_xla(self.learner):
            reason = "Keras turns it off for a layer without `supports_jit`, and for deterministic ops"
        elif needs_real_rows(self.learner):
            reason = "an encoder adds losses of its own, and so runs on the changing number of real steps"
        else:
            return self._internals.mode
        warn(f"Running without XLA, which is slower: {reason}.")
        return "graph"

    # What runs in the graph.

    def _with_settings(self, function: Callable[[Argument], Tree]) -> Callable[[Argument], Tree]:
        def with_settings(argument: Argument) -> Tree:
            ((names, values),) = argument["settings"].items()
            with self.settings.reading(dict(zip(names, tf.unstack(values, len(names))))):
                return function(argument)

        return with_settings

    def _test_in_graph(self, argument: Argument) -> Tree:
        batch = self._batch(argument["windows"], argument["rows"])
        logs = checked_metrics("test_step", self.learner.test_step(batch))
        logs.pop(PRIORITIES, None)
        if "log_prob" not in batch:  # a rollout's actions are the policy's own
            logs |= agreement(self.learner.policy.network, batch)
        return {tuple(logs): sums_over_steps(logs, batch)}

    def _updates_in_graph(self, argument: Argument) -> Tree:
        """Returns the metrics' sums, the updates made, any priorities, and whether all were finite."""
        max_updates, size = argument["rows"].shape
        windows = argument["windows"] | self._fields_before_updates(argument["windows"])
        names: list[str] = []
        has_priorities = False

        def update(index: Tensor, _: Tensor, sums: Tensor, priorities: Tensor, is_finite: Tensor) -> Tree:
            nonlocal has_priorities
            batch = self._batch(windows, argument["rows"][index])
            logs = checked_metrics("train_step", self.learner.train_step(batch))
            if has_priorities := PRIORITIES in logs:
                priorities = tf.where(
                    tf.range(max_updates)[:, None] == index, logs.pop(PRIORITIES), priorities
                )
            names[:] = logs
            is_finite, stop = self._finish(logs)
            sums += tf.pad(sums_over_steps(logs, batch), [[0, MOST_METRICS - len(logs)]])
            return index + 1, is_finite & ~stop, sums, priorities, is_finite

        def goes_on(index: Tensor, keeps_going: Tensor, *_: Tensor) -> Tensor:
            return (index < argument["updates"]) & keeps_going

        start = (tf.constant(0), True, tf.zeros(MOST_METRICS + 1), tf.zeros([max_updates, size]), True)
        updates, _, sums, priorities, is_finite = (
            update(*start) if max_updates == 1 else tf.while_loop(goes_on, update, start)
        )
        named_sums = {tuple(names): sums[: len(names) + 1]}
        return named_sums, updates, priorities if has_priorities else None, is_finite

    def _fields_before_updates(self, windows: Arrays) -> Arrays:
        everything = self._batch(windows, tf.range(windows["mask"].shape[0]))
        return self.learner.before_updates(everything)

    def _finish(self, logs: TensorMetrics) -> tuple[Tensor, Tensor]:
        """Does what follows an update. Returns whether that was finite, and whether to make no more."""

        def after_update() -> None:
            self.learner.policy.mark_trained()
            self.learner.after_update(logs)

        is_finite = tf.math.is_finite(logs.get("gradient_norm", 0.0))
        tf.cond(is_finite, after_update, lambda: None)
        return is_finite, tf.convert_to_tensor(self.learner.should_stop(logs))

    def _batch(self, windows: Arrays, rows: Tensor) -> Batch:
        """The sequences numbered `rows`, gated."""
        fields = {name: value for name, value in windows.items() if name != "burn_in"}
        chosen = trees.map_tree(lambda tensor: tf.gather(tensor, tf.maximum(rows, 0)), fields)
        chosen["mask"] &= tf.expand_dims(rows >= 0, 1)
        batch = Batch(self.learner.policy.network.gate(chosen))
        if "burn_in" in windows:
            batch["burn_in"] = self._batch(windows["burn_in"], rows)
        return batch
