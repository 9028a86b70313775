"""Running a learner's `train_step`, many times in one compiled call."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Protocol

import keras
import numpy as np
import tensorflow as tf

from tfrnnpolicy._internal import trees
from tfrnnpolicy._internal.cluster import outside_scope
from tfrnnpolicy._internal.compiled import Argument, Compiled, Mode, shapes_of
from tfrnnpolicy._internal.sharing import Design
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy.data.batch import Arrays, Batch
from tfrnnpolicy.policy.policy import Policy
from tfrnnpolicy.training.agreement import agreement
from tfrnnpolicy.training.means import RunningMeans
from tfrnnpolicy.training.optimizers import Gradients
from tfrnnpolicy.training.settings import SettingValues

TensorLogs = dict[str, Tensor]
Work = Callable[[], None]
# The key under which a step hands over `Losses.priorities`, the one log that is no scalar.
PRIORITIES = "priorities"
# The loop over updates carries this many sums, since it needs their number before it has their names.
_MOST_LOGS = 64


class Updatable(Protocol):
    """What an `Updater` needs of a learner."""

    policy: Policy
    optimizer: keras.optimizers.Optimizer
    trainable_variables: list[keras.Variable]

    def train_step(self, batch: Batch) -> TensorLogs: ...
    def test_step(self, batch: Batch) -> TensorLogs: ...
    def compute_gradients(self, batch: Batch) -> tuple[Gradients, TensorLogs]: ...
    def apply_gradients(self, gradients: Gradients) -> TensorLogs: ...
    def before_updates(self, batch: Batch) -> dict[str, Tensor]: ...
    def after_update(self, logs: TensorLogs) -> None: ...
    def should_stop(self, logs: TensorLogs) -> Tensor: ...


class Outcome(NamedTuple):
    """What came of the updates of one call."""

    logs: RunningMeans
    updates: int  # fewer than were asked for, if the learner stopped early
    priorities: np.ndarray | None  # [updates, B], if the losses gave any


class Updater:
    """Compiles a learner's steps. It traces on first use, and must be replaced when the learner changes."""

    def __init__(
        self,
        learner: Updatable,
        settings: SettingValues,
        mode: Mode,
        device: str | None,
        design: Callable[[], Design | None] = lambda: None,
    ):
        self.learner = learner
        self.settings = settings
        self.mode = mode
        self.device = device
        self._design = design
        self._thread = ThreadPoolExecutor(1, "updates")
        self._known_shapes: set[Hashable] = set()
        self.compiled_updates = self.compiled(self._run_updates)
        self._compiled_test = self.compiled(self._run_test)

    def compiled(self, method: Callable[[Argument], Tree], mode: Mode | None = None) -> Compiled:
        """One of the updater's methods, which reads the learner's settings from its argument."""

        def design() -> Design | None:
            found = self._design()
            return found and Design((method.__qualname__, found.key), found.variables)

        return Compiled(self._with_settings(method), mode or self.mode, self.device, design=design)

    def update(self, windows: Arrays, rows: np.ndarray, meanwhile: Work | None = None) -> Outcome:
        """Makes one update for each row of `rows`, or fewer if the learner stops early.

        Args:
            windows: NumPy sequences `[W, T, ...]`.
            rows: `[updates, B]`, the sequences of each batch; -1 for none.
            meanwhile: What this thread does while they run.
        """
        # Room for every batch that the windows hold, so that a short last call is not compiled anew.
        room = max(len(rows), len(windows["mask"]) // rows.shape[1])
        argument = self._argument(windows, trees.grow(rows, (room, rows.shape[1])))
        argument["updates"] = np.array(len(rows), np.int32)
        # Outside a strategy's scope, a Keras optimiser changes each copy of a variable and sends nothing.
        sums, updates, priorities, healthy = (
            self._updates_beside(argument, meanwhile) if meanwhile else outside_scope(self._updates, argument)
        )
        if not healthy:
            raise FloatingPointError(
                "A gradient was NaN or infinite, and was not applied. Lower the learning rate, and look for "
                "a division by zero in your own layers and losses; `compile(run_eagerly=True)` helps."
            )
        found = None if priorities is None else np.asarray(priorities)[: len(rows)]
        return Outcome(_running_means(sums), int(updates), found)

    def test(self, windows: Arrays, rows: np.ndarray) -> RunningMeans:
        """The logs of one batch, `rows` `[B]`, without an update."""
        return _running_means(self._compiled_test(self._argument(windows, rows)))

    def _updates(self, argument: Argument) -> Tree:
        return self.compiled_updates(argument)

    def _updates_beside(self, argument: Argument, work: Work) -> Tree:
        """Compiled calls release Python's lock. The first of each shape is traced, and so runs alone."""
        shapes = shapes_of(argument)
        if shapes not in self._known_shapes or self.mode == "eager" or tf.config.functions_run_eagerly():
            result = outside_scope(self._updates, argument)
            self._known_shapes.add(shapes)
            work()
            return result
        running = self._thread.submit(self._updates, argument)
        try:
            work()
        finally:
            running.exception()  # waits, so that no error leaves the updates running
        return running.result()

    def _argument(self, windows: Arrays, rows: np.ndarray) -> Argument:
        numbers = self.settings.numbers()
        settings = {tuple(numbers): np.array(list(numbers.values()), np.float32)}
        return {"windows": windows, "rows": rows.astype(np.int32), "settings": settings}

    def _with_settings(self, function: Callable[[Argument], Tree]) -> Callable[[Argument], Tree]:
        def with_settings(argument: Argument) -> Tree:
            ((names, values),) = argument["settings"].items()
            with self.settings.reading(dict(zip(names, tf.unstack(values, len(names))))):
                return function(argument)

        return with_settings

    def _run_test(self, argument: Argument) -> Tree:
        batch = self._batch(argument["windows"], argument["rows"])
        logs = checked_logs("test_step", self.learner.test_step(batch))
        logs.pop(PRIORITIES, None)
        if "log_prob" not in batch:  # a rollout's actions are the policy's own
            logs |= agreement(self.learner.policy.network, batch)
        return {tuple(logs): weighted_by_steps(logs, batch)}

    def _run_updates(self, argument: Argument) -> Tree:
        room, size = argument["rows"].shape
        windows = argument["windows"] | self._fields_before_updates(argument["windows"])
        names: list[str] = []
        has_priorities = False

        def update(index: Tensor, _: Tensor, sums: Tensor, priorities: Tensor, healthy: Tensor) -> Tree:
            nonlocal has_priorities
            batch = self._batch(windows, argument["rows"][index])
            logs = checked_logs("train_step", self.learner.train_step(batch))
            if has_priorities := PRIORITIES in logs:
                priorities = tf.where(tf.range(room)[:, None] == index, logs.pop(PRIORITIES), priorities)
            names[:] = logs
            healthy, stop = self._finish(logs)
            sums += tf.pad(weighted_by_steps(logs, batch), [[0, _MOST_LOGS - len(logs)]])
            return index + 1, healthy & ~stop, sums, priorities, healthy

        def goes_on(index: Tensor, wanted: Tensor, *_: Tensor) -> Tensor:
            return (index < argument["updates"]) & wanted

        start = (tf.constant(0), True, tf.zeros(_MOST_LOGS + 1), tf.zeros([room, size]), True)
        updates, _, sums, priorities, healthy = (
            update(*start) if room == 1 else tf.while_loop(goes_on, update, start)
        )
        return (
            {tuple(names): sums[: len(names) + 1]},
            updates,
            priorities if has_priorities else None,
            healthy,
        )

    def _fields_before_updates(self, windows: Arrays) -> Arrays:
        everything = self._batch(windows, tf.range(windows["mask"].shape[0]))
        return self.learner.before_updates(everything)

    def _finish(self, logs: TensorLogs) -> tuple[Tensor, Tensor]:
        """Does what follows an update. Returns whether that was healthy, and whether to make no more."""

        def after_update() -> None:
            self.learner.policy.mark_trained()
            self.learner.after_update(logs)

        healthy = tf.math.is_finite(logs.get("gradient_norm", 0.0))
        tf.cond(healthy, after_update, lambda: None)
        return healthy, tf.convert_to_tensor(self.learner.should_stop(logs))

    def _batch(self, windows: Arrays, rows: Tensor) -> Batch:
        """The sequences numbered `rows`, gated."""
        fields = {name: value for name, value in windows.items() if name != "burn_in"}
        chosen = trees.map_tree(lambda tensor: tf.gather(tensor, tf.maximum(rows, 0)), fields)
        chosen["mask"] &= tf.expand_dims(rows >= 0, 1)
        batch = Batch(self.learner.policy.network.gate(chosen))
        if "burn_in" in windows:
            batch["burn_in"] = self._batch(windows["burn_in"], rows)
        return batch


def checked_logs(method: str, logs: object) -> TensorLogs:
    """What a step returned, as float32 scalars by name, apart from any priorities."""
    if not isinstance(logs, Mapping) or len(logs) > _MOST_LOGS:
        raise TypeError(f"`{method}` returned {logs!r:.80}: expected a dict of at most {_MOST_LOGS} scalars.")
    flat: dict[str, Tensor] = {}
    for name, value in logs.items():
        flat |= value if isinstance(value, Mapping) else {name: value}  # as Keras' compiled metrics give them
    checked = {name: tf.cast(value, tf.float32) for name, value in flat.items()}
    for name, value in checked.items():
        if name != PRIORITIES and value.shape.rank:
            raise ValueError(
                f"`{method}` returned {name!r} of shape {value.shape.as_list()}: expected a scalar. Reduce "
                "it with `masked_mean(values, batch['loss_mask'])`."
            )
    return checked


def weighted_by_steps(logs: TensorLogs, batch: Batch) -> Tensor:
    """The batch's count of steps, and then each log times that."""
    return tf.stack([1.0, *logs.values()]) * tf.reduce_sum(tf.cast(batch["loss_mask"], tf.float32))


def _running_means(sums: Mapping[tuple[str, ...], Tensor]) -> RunningMeans:
    ((names, vector),) = sums.items()
    steps, *values = np.asarray(vector).tolist()
    return RunningMeans(dict(zip(names, values)), steps)
