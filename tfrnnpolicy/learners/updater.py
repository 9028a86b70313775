"""Turning a learner's losses into weight updates, many in one compiled call."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
import tensorflow as tf

from tfrnnpolicy.cluster import outside_scope
from tfrnnpolicy.compiled import Compiled, Mode
from tfrnnpolicy.data.steps import Batch
from tfrnnpolicy.learners.losses import Losses
from tfrnnpolicy.masking import masked_mean
from tfrnnpolicy.spaces import trees
from tfrnnpolicy.tensors import Tensor

if TYPE_CHECKING:
    from tfrnnpolicy.learners.base import Learner

# Each call pays for Python and for fresh scratch memory, whose page faults can add half to an update.
UPDATES_PER_CALL = 8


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
        self.learner = learner
        self._updates: Callable[[dict[str, Any]], Any] = Compiled(self._run_updates, mode)
        self._measure = Compiled(self._run_measure, mode)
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
        # Room for every batch that the windows hold, so that a short last call is not compiled anew.
        room = max(len(rows), len(windows["mask"]) // rows.shape[1])
        argument = _argument(windows, trees.grow(rows, (room, rows.shape[1])), controls)
        argument["updates"] = np.array(len(rows), np.int32)
        # Outside a strategy's scope, a Keras optimiser changes each copy of a variable and sends nothing.
        results = outside_scope(self._updates, argument)
        sums, priorities, healthy = map(np.asarray, results)
        if not healthy:
            raise FloatingPointError(
                "A gradient was NaN or infinite, and was not applied. Lower the learning rate, scale very "
                "large rewards, and look for a division by zero in your own layers; "
                "`compile(run_eagerly=True)` helps."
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
            self._finish(means, healthy)
            if found is not None:
                priorities = tf.where(tf.range(updates)[:, None] == index, found, priorities)
            goes_on = healthy & ~self.learner._should_stop(means)
            return index + 1, goes_on, sums + tf.stack([*means.values(), 1.0]) * count, priorities, healthy

        start = (0, True, tf.zeros(len(self.learner._logged) + 1), tf.zeros([updates, size]), True)
        with ScaledRate(self.learner.optimizer, argument["rate"]):
            if updates == 1:
                return update(*start)[2:]
            wanted = argument["updates"]
            return tf.while_loop(lambda index, goes_on, *_: (index < wanted) & goes_on, update, start)[2:]

    def _finish(self, means: dict[str, Tensor], healthy: Tensor) -> None:
        trained = self.learner.policy._trained
        trained.assign(tf.where(healthy, 1.0, trained))
        self.learner._after_update(means, healthy)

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

    def _apply(self, gradients: list[list[Tensor]]) -> Tensor:
        """Clips each objective's gradient and applies them all. Returns whether they were finite."""
        norms = [tf.linalg.global_norm(group) for group in gradients]
        healthy, limit = tf.math.is_finite(sum(norms)), self.learner._settings["max_gradient_norm"]
        scales = [1.0 if limit is None else limit / tf.maximum(norm, limit) for norm in norms]
        clipped = [
            tf.where(healthy, g * scale, 0.0) for group, scale in zip(gradients, scales) for g in group
        ]
        self.learner.optimizer.apply(clipped, [variable for group in self._variables for variable in group])
        return healthy


class ScaledRate:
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
