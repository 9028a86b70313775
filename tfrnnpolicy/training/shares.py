"""Updates whose batches are split into shares, for the cores of a CPU or for replicas."""

from __future__ import annotations

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorflow as tf

from tfrnnpolicy._internal import trees
from tfrnnpolicy._internal.compiled import Argument, Compiled, Mode, shapes_of
from tfrnnpolicy._internal.sharing import Design
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy.training.settings import SettingValues
from tfrnnpolicy.training.updates import PRIORITIES, Updatable, Updater, weighted_by_steps

# The names of the logs, and for each objective the numbers of its variables among the trainable ones.
Layout = tuple[tuple[str, ...], tuple[tuple[int, ...], ...]]
# One vector: a count of real steps, and the sums over them of each log and of each gradient.
Sums = dict[Layout, Tensor]

# Below this many steps times weights, a batch's halves take hardly less time than the whole.
_LEAST_WORK = 40_000_000


class SharedUpdater(Updater):
    """Adds up the `Sums` of a batch's shares, and then divides, clips and applies them once."""

    apply_sums: Compiled

    def shares(self, argument: Argument) -> tuple[Sums, ...]:
        """The sums of each share of the batch `argument["rows"]`."""
        raise NotImplementedError

    def updates_by_shares(self, argument: Argument) -> Tree:
        fixed = trees.map_tree(
            tf.convert_to_tensor, {name: argument[name] for name in ("windows", "settings")}
        )
        sums, updates = 0.0, 0
        for rows in argument["rows"][: argument["updates"]]:
            shares = self.shares({**fixed, "rows": rows})
            logs, healthy, stop = self.apply_sums({"shares": shares, "settings": fixed["settings"]})
            ((names, vector),) = logs.items()
            sums += np.asarray(vector)
            updates += 1
            if stop.numpy() or not healthy.numpy():
                break
        return {names: sums}, updates, None, healthy

    def _sums(self, argument: Argument) -> Sums:
        batch = self._batch(argument["windows"], argument["rows"])
        gradients, logs = self.learner.compute_gradients(batch)
        logs.pop(PRIORITIES, None)
        numbers = {id(variable): number for number, variable in enumerate(self.learner.trainable_variables)}
        layout = (
            tuple(logs),
            tuple(tuple(numbers[id(variable)] for _, variable in group) for group in gradients),
        )
        sums = weighted_by_steps(logs, batch)
        flat = [
            tf.cast(tf.reshape(gradient, [-1]), tf.float32) for group in gradients for gradient, _ in group
        ]
        return {layout: tf.concat([sums, tf.concat(flat, 0) * sums[0]], 0)}

    def _apply_sums(self, argument: Argument) -> Tree:
        (((names, numbers), total),) = trees.map_tree(
            lambda *parts: tf.add_n(parts), *argument["shares"]
        ).items()
        trainable = self.learner.trainable_variables
        groups = [[trainable[number] for number in group] for group in numbers]
        sizes = [math.prod(variable.shape) for group in groups for variable in group]
        steps = total[0]
        means, *parts = tf.split(total[1:] / tf.maximum(steps, 1), [len(names), *sizes])
        flat = iter(parts)
        gradients = [
            [
                (tf.cast(tf.reshape(next(flat), variable.shape), variable.dtype), variable)
                for variable in group
            ]
            for group in groups
        ]
        logs = dict(zip(names, tf.unstack(means))) | self.learner.apply_gradients(gradients)
        return {tuple(logs): tf.stack([1.0, *logs.values()]) * steps}, *self._finish(logs)


class TwoCoreUpdater(SharedUpdater):
    """Finds the gradients of a large batch's halves on two threads. XLA runs a time loop on one."""

    def __init__(
        self,
        learner: Updatable,
        settings: SettingValues,
        mode: Mode,
        device: str | None,
        design: Callable[[], Design | None],
    ):
        super().__init__(learner, settings, mode, device, design)
        self.apply_sums = self.compiled(self._apply_sums)
        self._half_sums = self.compiled(self._sums)
        self._complete = self.compiled(self._new_fields)
        self._helper = ThreadPoolExecutor(1, "half")
        self._weights = sum(math.prod(variable.shape) for variable in learner.trainable_variables)

    def shares(self, argument: Argument) -> tuple[Sums, ...]:
        rows = np.pad(argument["rows"], (0, len(argument["rows"]) % 2), constant_values=-1)
        first, second = ({**argument, "rows": half} for half in np.split(rows, 2))
        if shapes_of(first) not in self._half_sums.traces:
            return self._half_sums(first), self._half_sums(second)
        running = self._helper.submit(self._half_sums, second)
        return self._half_sums(first), running.result()

    def _updates(self, argument: Argument) -> Tree:
        size, steps = argument["rows"].shape[1], argument["windows"]["mask"].shape[1]
        if size < 2 or size * steps * self._weights < _LEAST_WORK:
            return super()._updates(argument)
        windows = trees.map_tree(tf.convert_to_tensor, argument["windows"])
        _, fields = self._complete({"windows": windows, "settings": argument["settings"]})
        return self.updates_by_shares({**argument, "windows": windows | fields})

    def _new_fields(self, argument: Argument) -> Tree:
        # With a constant, since a compiled function must give something.
        return tf.zeros(()), self._fields_before_updates(argument["windows"])
