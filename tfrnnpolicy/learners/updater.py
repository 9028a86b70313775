"""Turning a learner's losses into weight updates: in one compiled call, or across replicas."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
import tensorflow as tf

from tfrnnpolicy.compiled import Compiled, Mode
from tfrnnpolicy.data.steps import Batch
from tfrnnpolicy.learners.losses import Losses
from tfrnnpolicy.masking import masked_mean
from tfrnnpolicy.spaces import trees
from tfrnnpolicy.tensors import Tensor

if TYPE_CHECKING:
    from tfrnnpolicy.learners.base import Learner


@dataclasses.dataclass
class Tally:
    """Loss terms summed over real steps, so that a logged mean weighs every step alike."""

    sums: Any = 0.0  # one for each name, then the number of steps

    def add(self, sums: np.ndarray) -> None:
        self.sums = self.sums + sums.astype(np.float64)

    def means(self, names: tuple[str, ...]) -> dict[str, float]:
        if np.ndim(self.sums) == 0:
            return dict.fromkeys(names, float("nan"))
        return dict(zip(names, (self.sums[:-1] / max(self.sums[-1], 1)).tolist()))


class Updater:
    """Runs a learner's updates. It is made anew by `compile`, and traces on first use."""

    def __init__(self, learner: Learner, mode: Mode):
        self.learner, self.mode = learner, mode
        self._updates, self._measure = Compiled(self._run_updates, mode), Compiled(self._run_measure, mode)
        self._spread_gradients = tf.function(self._replica_gradients, autograph=False)
        self._spread_apply = tf.function(self._replica_apply, autograph=False)
        # The variables that have a gradient, by objective; known once a gradient has been traced.
        self._variables: list[list[Any]] = []

    def update(self, windows: Batch, rows: np.ndarray, **controls: float) -> tuple[np.ndarray, np.ndarray]:
        """Makes one update for each row of `rows`, or fewer if the learner stops early.

        Args:
            windows: NumPy sequences `[W, T, ...]`.
            rows: `[updates, B]`, the sequences of each batch; -1 for none.
            controls: Numbers that the losses may read. `rate` multiplies the learning rate.

        Returns:
            The sums that a `Tally` takes, and any priorities, `[updates, B]`.
        """
        argument = _argument(windows, rows, controls)
        run = self._updates if self.learner._cluster.replicas == 1 else self._run_spread
        sums, priorities, healthy = (np.asarray(result) for result in run(argument))
        if not healthy:
            raise FloatingPointError(
                "A gradient was NaN or infinite, and was not applied. Lower the learning rate, scale very large "
                "rewards, and look for a division by zero in your own layers; `compile(run_eagerly=True)` helps."
            )
        return sums, priorities

    def measure(self, windows: Batch, rows: np.ndarray, **controls: float) -> np.ndarray:
        """The sums of one batch, `rows` `[B]`, without an update."""
        return self._measure(_argument(windows, rows, controls)).numpy()

    def _run_measure(self, argument: dict[str, Any]) -> Tensor:
        means, count = self._means(self._loss_terms(argument, argument["rows"]))
        return tf.stack([*means.values(), 1.0]) * count

    def _run_updates(self, argument: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor]:
        updates, size = argument["rows"].shape

        def update(
            index: Tensor, _: Tensor, sums: Tensor, priorities: Tensor, healthy: Tensor
        ) -> tuple[Any, ...]:
            gradients, means, count, found = self._gradients(argument, argument["rows"][index])
            healthy = self._apply(gradients)
            self.learner._after_update(means, healthy)
            if found is not None:
                priorities = tf.where(tf.range(updates)[:, None] == index, found, priorities)
            goes_on = healthy & ~self.learner._should_stop(means)
            return index + 1, goes_on, sums + tf.stack([*means.values(), 1.0]) * count, priorities, healthy

        start = (0, True, tf.zeros(len(self.learner._logged) + 1), tf.zeros([updates, size]), True)
        with _ScaledRate(self.learner.optimizer, argument["rate"]):
            if updates == 1:
                return update(*start)[2:]
            return tf.while_loop(lambda index, goes_on, *_: (index < updates) & goes_on, update, start)[2:]

    def _loss_terms(self, argument: dict[str, Any], rows: Tensor) -> Losses:
        def select(windows: Batch) -> Batch:
            fields = {name: value for name, value in windows.items() if name != "burn_in"}
            batch = trees.map_tree(lambda tensor: tf.gather(tensor, tf.maximum(rows, 0)), fields)
            batch["mask"] &= tf.expand_dims(rows >= 0, 1)
            batch = self.learner.policy._network.gate(batch)
            return {**batch, "burn_in": select(windows["burn_in"])} if "burn_in" in windows else batch

        return self.learner._loss_terms(select(argument["windows"]), argument)

    def _means(self, losses: Losses) -> tuple[dict[str, Tensor], Tensor]:
        means = {name: masked_mean(losses.terms[name], losses.mask) for name in self.learner._logged}
        return means, tf.reduce_sum(tf.cast(losses.mask, tf.float32))

    def _gradients(
        self, argument: dict[str, Any], rows: Tensor
    ) -> tuple[Any, dict[str, Tensor], Tensor, Tensor]:
        objectives = self.learner._objectives()
        with tf.GradientTape(persistent=len(objectives) > 1) as tape:
            losses = self._loss_terms(argument, rows)
            targets = [masked_mean(losses.terms[name], losses.mask) for name in objectives]
        gradients, self._variables = [], []
        for target, variables in zip(targets, objectives.values()):
            pairs = [(g, v) for g, v in zip(tape.gradient(target, variables), variables) if g is not None]
            gradients.append(
                [self.learner._scale_gradient(tf.convert_to_tensor(g), v, argument) for g, v in pairs]
            )
            self._variables.append([variable for _, variable in pairs])
        return gradients, *self._means(losses), losses.priorities

    def _apply(self, gradients: list[list[Tensor]], share: float = 1.0) -> Tensor:
        """Clips each objective's gradient and applies them all. Returns whether they were finite."""
        norms = [tf.linalg.global_norm(group) for group in gradients]
        healthy, limit = tf.math.is_finite(sum(norms)), self.learner._settings["max_gradient_norm"]
        scales = [share * (1.0 if limit is None else limit / tf.maximum(norm, limit)) for norm in norms]
        clipped = [
            tf.where(healthy, g * scale, 0.0) for group, scale in zip(gradients, scales) for g in group
        ]
        self.learner.optimizer.apply(clipped, [variable for group in self._variables for variable in group])
        return healthy

    # With several replicas, each finds its gradient under XLA, and a second function sums and applies them.
    # Only that one communicates, and its shapes never change, so workers cannot disagree about when to trace it.

    def _run_spread(self, argument: dict[str, Any]) -> tuple[Any, Any, Any]:
        local, sums, healthy = self.learner._cluster.local_replicas, 0.0, True
        fixed = trees.map_tree(tf.convert_to_tensor, argument)
        for rows in argument["rows"]:
            shares = np.pad(rows, (0, -len(rows) % local), constant_values=-1).reshape(local, -1)
            packed = self._spread_gradients({**fixed, "rows": tf.constant(shares)})
            found, healthy, stop = self._spread_apply(packed, fixed["rate"])
            sums = sums + found.numpy()
            if stop or not healthy:
                break
        return sums, 0.0, healthy

    def _replica_gradients(self, argument: dict[str, Any]) -> Any:
        cluster = self.learner._cluster

        def weighted(rows: Tensor) -> Tensor:
            gradients, means, count, _ = self._gradients(argument, rows)
            parts = [*tf.nest.flatten(gradients), *means.values(), 1.0]
            return tf.concat([tf.reshape(part, [-1]) for part in parts], 0) * count

        def replica() -> Tensor:
            number = tf.distribute.get_replica_context().replica_id_in_sync_group % cluster.local_replicas
            return tf.function(weighted, autograph=False, jit_compile=self.mode in ("auto", "xla"))(
                argument["rows"][number]
            )

        return cluster.strategy.run(replica)

    def _replica_apply(self, packed: Any, rate: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        learner, strategy = self.learner, self.learner._cluster.strategy
        variables, names = tf.nest.flatten(self._variables), learner._logged

        def replica(packed: Tensor) -> tuple[Tensor, dict[str, Tensor], Tensor]:
            total = tf.distribute.get_replica_context().all_reduce("SUM", packed)
            sizes = [int(np.prod(variable.shape)) for variable in variables]
            *parts, means, _ = tf.split(total / tf.maximum(total[-1], 1), [*sizes, len(names), 1])
            shaped = [tf.reshape(part, variable.shape) for part, variable in zip(parts, variables)]
            means = dict(zip(names, tf.unstack(means)))
            # The optimiser sums over replicas once more, so each hands it a share.
            gradients = tf.nest.pack_sequence_as(self._variables, shaped)
            return total[-len(names) - 1 :], means, self._apply(gradients, 1 / learner._cluster.replicas)

        with strategy.scope(), _ScaledRate(learner.optimizer, rate):
            sums, means, healthy = strategy.experimental_local_results(strategy.run(replica, (packed,)))[0]
            learner._after_update(means, healthy)
        return sums, healthy, learner._should_stop(means)


class _ScaledRate:
    """Multiplies the learning rate for the length of a block, so that callbacks see and set the base rate.

    An optimiser with a Keras schedule of its own is left to it.
    """

    def __init__(self, optimizer: Any, factor: Tensor):
        self.rate = optimizer._learning_rate if isinstance(optimizer._learning_rate, keras.Variable) else None
        self.factor = factor

    def __enter__(self) -> None:
        if self.rate is not None:
            self.base = tf.identity(self.rate)
            self.rate.assign(self.base * self.factor)

    def __exit__(self, *_: object) -> None:
        if self.rate is not None:
            self.rate.assign(self.base)


def _argument(windows: Batch, rows: np.ndarray, controls: dict[str, float]) -> dict[str, Any]:
    numbers = {name: np.array(value, np.float32) for name, value in {"rate": 1.0, **controls}.items()}
    return {"windows": windows, "rows": rows.astype(np.int32), **numbers}
