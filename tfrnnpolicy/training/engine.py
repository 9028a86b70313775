"""What stands between NumPy minibatches and a learner's compiled steps, and keeps those up to date."""

from __future__ import annotations

import math
import warnings
from collections.abc import Hashable, Iterable, Iterator
from typing import Protocol

import keras
import numpy as np
import tensorflow as tf

from tfrnnpolicy._internal import devices, framework, sharing, tensors, trees
from tfrnnpolicy._internal.cluster import Cluster
from tfrnnpolicy._internal.compiled import Mode
from tfrnnpolicy.data.batch import SEEN, Arrays, Batch
from tfrnnpolicy.envs.batch import EnvBatch
from tfrnnpolicy.network.tower import Tower
from tfrnnpolicy.policy.policy import acting_of
from tfrnnpolicy.training import optimizers
from tfrnnpolicy.training.batches import apart_from_long_lists, split_burn_in
from tfrnnpolicy.training.distributed import DistributedUpdater
from tfrnnpolicy.training.layer_losses import needs_real_rows
from tfrnnpolicy.training.means import Logs, RunningMeans
from tfrnnpolicy.training.settings import SettingValues
from tfrnnpolicy.training.sources.base import Minibatches
from tfrnnpolicy.training.updates import PRIORITIES, Outcome, Updatable, Updater


class Trainable(Updatable, Protocol):
    """What an `Engine` and a trainer need of a learner, which is a Keras model too."""

    learning_rate: float
    reads_previous_action: bool
    stop_training: bool
    history: keras.callbacks.History
    weights: list[keras.Variable]
    metrics: list[keras.metrics.Metric]

    @property
    def envs(self) -> EnvBatch | None: ...
    def prepare_batch(self, arrays: Arrays, rng: np.random.Generator) -> Arrays: ...
    def chosen_settings(self) -> str: ...

    def learning_rate_factor(self, progress: float) -> float: ...


class Engine:
    """Made anew by each `compile`.

    Args:
        learner: Its optimiser has been built.
        settings: The learner's.
        cluster: Of its strategy.
        mode: As `compile` was told.
        counters: The learner's seed and its count of env steps.

    Attributes:
        optimized_variables: Those that the optimiser was built for.
    """

    def __init__(
        self,
        learner: Trainable,
        settings: SettingValues,
        cluster: Cluster,
        mode: Mode,
        counters: tuple[keras.Variable, keras.Variable],
    ):
        self.learner = learner
        self.settings = settings
        self.cluster = cluster
        self.mode = mode
        self.optimized_variables = list(learner.trainable_variables)
        self.updater: Updater | None = None
        self._counters = counters
        self._metrics: list[keras.metrics.Metric] = []
        self._structure: Hashable = None
        self._constants: Hashable = None

    def rng(self, *stream: int) -> np.random.Generator:
        """A generator that follows from the seed and the counters, which checkpoints hold."""
        counters = (*self._counters, self.learner.optimizer.iterations)
        return np.random.default_rng([*(int(tensors.read(counter)) for counter in counters), *stream])

    def learn(self, minibatches: Minibatches, *, scheduled: bool) -> RunningMeans:
        """Makes the updates, and returns their logs. `scheduled`: whether they belong to a `fit`."""
        learner, optimizer = self.learner, self.learner.optimizer
        rng = self.rng(1, self.cluster.rank) if scheduled else self.rng()
        if self.settings.is_scheduled("learning_rate"):
            for variable in optimizers.rate_variables(optimizer):
                variable.assign(self.settings.read("learning_rate"))
        factor = learner.learning_rate_factor(self.settings.progress) if scheduled else 1.0
        with optimizers.scaled_rate(optimizer, factor) as rate:
            outcome = self._update(minibatches, rng)
        if minibatches.report is not None:
            minibatches.report(outcome)
        if scheduled:
            outcome.logs.sums["learning_rate"] = rate * outcome.logs.steps
        return outcome.logs

    def test(self, batches: Iterable[Minibatches], hooks: keras.callbacks.CallbackList | None = None) -> Logs:
        """The logs of `test_step` over all the batches, and over all workers."""
        hooks = hooks or keras.callbacks.CallbackList()
        means = RunningMeans()
        self.set_metrics([])
        hooks.on_test_begin()
        for number, minibatches in enumerate(batches):
            hooks.on_test_batch_begin(number)
            for windows, batch_rows, _ in self._parts(minibatches, np.random.default_rng(0)):
                for rows in batch_rows:
                    means.add(self._current_updater().test(windows, rows))
                    self._constants = self._python_values()
            hooks.on_test_batch_end(number, means.result())
        steps, *sums = self.cluster.total([means.steps, *means.sums.values()]).tolist()
        logs = RunningMeans(dict(zip(means.sums, sums)), steps).result() | self.metric_logs()
        hooks.on_test_end(logs)
        return logs

    def refresh(self) -> None:
        """Takes in changes to the layers: frozen ones, and constants that they derive from their weights."""
        learner = self.learner
        structure = (tuple(map(id, learner.trainable_variables)), *acting_of(learner.policy).constants())
        if structure == self._structure:
            return
        self.sync_copies()
        known = set(map(id, self.optimized_variables))
        for variable in learner.trainable_variables:
            if id(variable) not in known:
                raise ValueError(
                    f"{variable.path} has become trainable since the optimiser was made. Call `compile` "
                    "again, as in Keras."
                )
        self._structure = (tuple(map(id, learner.trainable_variables)), *structure[1:])
        self._metrics = list(learner.metrics)
        self.updater = None

    def sync_copies(self) -> None:
        """Critics' copies of users' layers freeze as the originals do, and until trained equal them."""
        policy = self.learner.policy
        net = policy.network
        if net.critic is not None:
            net.critic.follow(net.actor, values=not policy.is_trained)
        for tower in framework.sublayers(self.learner):
            if isinstance(tower, Tower) and tower is not net.actor and tower is not net.critic:
                tower.follow(net.critic or net.actor, values=not self.learner.optimizer.iterations.numpy())

    def example_batch(self) -> Batch:
        """A small batch of padding values, on which a step can run before there are data."""
        net = self.learner.policy.network
        arrays = trees.map_tree(np.asarray, net.gate.padding_batch(2, 3))
        flags = np.zeros((2, 3), bool)
        arrays |= {
            "loss_mask": ~flags,
            "terminated": flags,
            "truncated": flags,
            "rewards": np.zeros((2, 3), "f"),
        }
        arrays["previous_action"] = arrays["actions"]
        prepared = self.learner.prepare_batch(_Forgiving(arrays), np.random.default_rng(0))
        return _Forgiving(trees.map_tree(tf.convert_to_tensor, prepared))

    def log_names(self) -> list[str]:
        """What updates would log, for an epoch that has made none."""
        try:
            names = set(self.learner.test_step(self.example_batch())) - {PRIORITIES}
        except NotImplementedError:  # it has only a `train_step`
            names = {"loss"}
        return [*names, "gradient_norm", "learning_rate"]

    def metric_logs(self) -> Logs:
        """The results of the Keras metrics: those given to `compile`, and any of the learner's own."""
        logs: Logs = {}
        for metric in self._metrics:
            if metric.name == "loss" and not tensors.read(metric.count):
                continue  # Keras' own tracker, which only a user's step updates
            result = metric.result()
            logs |= result if isinstance(result, dict) else {metric.name: result}
        return {name: float(value) if np.ndim(value) == 0 else math.nan for name, value in logs.items()}

    def get_metrics(self) -> list[np.ndarray]:
        return [variable.numpy() for metric in self._metrics for variable in metric.variables]

    def set_metrics(self, values: list[np.ndarray]) -> None:
        """Sets what `get_metrics` gave; or, given nothing that fits, resets them."""
        variables = [variable for metric in self._metrics for variable in metric.variables]
        if [variable.shape for variable in variables] == [np.shape(value) for value in values]:
            for variable, value in zip(variables, values):
                variable.assign(value)
        else:
            for metric in self._metrics:
                metric.reset_state()

    def _update(self, minibatches: Minibatches, rng: np.random.Generator) -> Outcome:
        parts = self._parts(minibatches, rng)
        windows, rows, _ = next(parts)
        outcome = self._current_updater().update(windows, rows, minibatches.meanwhile)
        self._constants = self._python_values()  # a step may have changed them while it was traced
        for windows, alone, places in parts if outcome.updates == len(rows) else ():
            more = self._current_updater().update(windows, alone)
            outcome.logs.add(more.logs)
            if outcome.priorities is not None and more.priorities is not None:
                outcome = outcome._replace(priorities=np.where(places, more.priorities, outcome.priorities))
        return outcome

    def _parts(
        self, minibatches: Minibatches, rng: np.random.Generator
    ) -> Iterator[tuple[Arrays, np.ndarray, np.ndarray]]:
        may_part = self.cluster.replicas == 1
        for windows, rows, places in apart_from_long_lists(
            minibatches.windows, _rows(minibatches), may_part=may_part
        ):
            yield self._prepared(windows, minibatches.burn_in, rng), rows, places

    def _prepared(self, windows: Arrays, burn_in: int | None, rng: np.random.Generator) -> Arrays:
        inputs = self.learner.policy.network.interface.input_names
        if self.learner.reads_previous_action:
            inputs.append("previous_action")
            if "previous_action" not in windows:
                earlier = trees.map_tree(
                    lambda x: np.concatenate([x[:, :1], x[:, :-1]], 1), windows["actions"]
                )
                windows = {**windows, "previous_action": earlier}
        used = {name: x for name, x in windows.items() if name in inputs or name not in (*SEEN, "seq_lens")}
        used["observations"] = trees.even_widths(used["observations"], 2)
        return dict(self.learner.prepare_batch(Batch(split_burn_in(used, burn_in)), rng))

    def _python_values(self) -> Hashable:
        """What a trace may hold as constants: settings that are no numbers, and the learner's attributes."""
        attributes = [
            (name, value)
            for name, value in vars(self.learner).items()
            if isinstance(value, int | float | str | None)
            and name not in ("name", "stop_training")
            and name[0] != "_"
        ]
        on_envs = self.learner.envs is not None
        return on_envs, *self.settings.constants().items(), *attributes

    def _current_updater(self) -> Updater:
        if self.updater is None or self._constants != self._python_values():
            mode = self._usable_mode()
            if self.cluster.replicas > 1:
                self.updater = DistributedUpdater(self.learner, self.settings, mode, self.cluster)
            else:
                device = devices.of(self.learner.policy)
                self.updater = Updater(self.learner, self.settings, mode, device, self._design)
        return self.updater

    def _design(self) -> sharing.Design | None:
        """What the updates depend on, if the learner and its optimiser are stock ones."""
        learner, optimizer = self.learner, self.learner.optimizer
        parts = learner.policy.network.design(), sharing.outline(learner)
        is_plain = optimizers.innermost(optimizer) == [optimizer] and optimizers.rate_variables(optimizer)
        if None in parts or not (is_plain and sharing.is_stock(optimizer)) or optimizer.weight_decay:
            return None
        if any(metric.name != "loss" for metric in learner.metrics):
            return None
        options = {
            name: x for name, x in optimizer.get_config().items() if name not in ("name", "learning_rate")
        }
        weights = {id(weight): number for number, weight in enumerate(learner.weights)}
        optimized = tuple(weights.get(id(variable)) for variable in self.optimized_variables)
        kind: type = type(optimizer)
        key = (parts, kind, repr(options), optimized, self._python_values())
        return sharing.Design(key, [*learner.weights, *optimizer.variables])

    def _usable_mode(self) -> Mode:
        if self.mode not in ("auto", "xla"):
            return self.mode
        if not framework.keras_allows_xla(self.learner):
            reason = "Keras turns it off for a layer without `supports_jit`, and for deterministic ops"
        elif needs_real_rows(self.learner):
            reason = "an encoder adds losses of its own, and so runs on the changing number of real steps"
        else:
            return self.mode
        warnings.warn(f"Running without XLA, which is slower: {reason}.", stacklevel=2)
        return "graph"


class _Forgiving(Batch):
    """Has zeros `[B, T]` for any field that only real data would hold."""

    def __missing__(self, name: str) -> np.ndarray:  # type: ignore[override]
        return np.zeros(self["mask"].shape, np.float32)


def _rows(minibatches: Minibatches) -> np.ndarray:
    return np.arange(len(minibatches.windows["mask"]))[None] if minibatches.rows is None else minibatches.rows
