"""The epochs of `fit`: Keras callbacks and checkpoints around any source of updates.

Keras' own loop reads one batch ahead, which would make rollouts stale, and fails with several workers.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import keras

from tfrnnpolicy.learners.checkpoints import Checkpoints, Position

if TYPE_CHECKING:
    from tfrnnpolicy.learners.base import Learner

Logs = dict[str, float]

_WRITERS = (keras.callbacks.ModelCheckpoint, keras.callbacks.CSVLogger, keras.callbacks.TensorBoard)


class Run(Protocol):
    """One call's worth of training."""

    epochs: int
    done: int  # what a resumed run needs to know beside the epoch, in the run's own unit
    replay: Any  # to keep in checkpoints, or None

    @property
    def steps(self) -> int | None:
        """The steps of the progress bar in one epoch, if known."""

    def describe(self) -> str:
        """What will happen, with units."""

    def start(self, position: Position) -> int:
        """Gets ready to train from `position`, and returns the first epoch that is still to do."""

    def epoch(self, index: int) -> Iterator[tuple[int, Logs]]:
        """Trains; after each piece of work, yields the bar's steps done and the logs of the epoch so far."""

    def validate(self) -> Logs: ...

    def close(self) -> None: ...


def run_epochs(
    learner: Learner,
    run: Run,
    position: Position,
    callbacks: Sequence[Any] | None,
    checkpoints: Checkpoints | None,
    verbose: int,
) -> keras.callbacks.History:
    """Trains from `position`, and returns the history of the whole call."""
    cluster = learner._cluster
    verbose = verbose if cluster.is_chief else 0
    given = [callbacks] if isinstance(callbacks, keras.callbacks.Callback) else list(callbacks or [])
    kept = [callback for callback in given if cluster.is_chief or not isinstance(callback, _WRITERS)]
    for callback in kept:
        _set_direction(callback)
    if verbose == 1 and not any(isinstance(callback, keras.callbacks.ProgbarLogger) for callback in kept):
        kept.append(_ShortBar())
    hooks = keras.callbacks.CallbackList(
        kept, True, bool(verbose), learner, verbose=verbose, epochs=run.epochs, steps=run.steps
    )
    hooks._async_train = False  # a second thread would compete with the envs
    first = run.epochs if position.stopped else run.start(position)
    if verbose:
        resumed = f"\nResuming from the checkpoint after epoch {first}." if position.history else ""
        print(run.describe() + resumed, flush=True)
    learner.stop_training = False
    hooks.on_train_begin()
    history, logs = learner.history, {}
    history.history, history.epoch = position.history, list(range(len(position.history.get("loss", []))))
    for epoch in range(first, run.epochs):
        hooks.on_epoch_begin(epoch)
        logs = _run_epoch(learner, run, hooks, epoch)
        logs |= run.validate()
        hooks.on_epoch_end(epoch, logs)
        for callback in kept:
            # Before any episode has ended the return is NaN, which nothing would ever improve on.
            if isinstance(getattr(callback, "best", None), float) and math.isnan(callback.best):
                callback.best = None
        stopped = bool(cluster.total(learner.stop_training))
        if checkpoints:
            checkpoints.save(run, Position(epoch + 1, run.done, stopped, history.history))
        if stopped:
            break
    if learner.optimizer.use_ema and first < run.epochs:
        learner.optimizer.finalize_variable_values(learner.trainable_weights)
    hooks.on_train_end(logs)
    return history


class _ShortBar(keras.callbacks.ProgbarLogger):
    """Shows only the headline numbers: a bar wider than the terminal cannot be redrawn in place."""

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        super().on_train_batch_end(batch, self._headline(logs))

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_end(epoch, self._headline(logs))

    @staticmethod
    def _headline(logs: Logs) -> Logs:
        names = ["episode_return"] if "episode_return" in logs else ["loss", "val_loss"]
        return {name: logs[name] for name in (*names, "eval_return") if name in logs}


def _set_direction(callback: Any) -> None:
    """Tells `EarlyStopping` and its kin which way a log should go. Keras knows only its own metrics."""
    monitor = getattr(callback, "monitor", None)
    if isinstance(monitor, str) and getattr(callback, "mode", None) == "auto":
        if monitor.endswith("_return"):
            callback.mode = "max"
        elif monitor.endswith(("loss", "td_error")):
            callback.mode = "min"


def _run_epoch(learner: Learner, run: Run, hooks: Any, epoch: int) -> Logs:
    logs: Logs = {}
    hooks.on_train_batch_begin(0)
    for steps, logs in run.epoch(epoch):
        # NaN stands for "no episode or update yet", which `TerminateOnNaN` would take for divergence.
        known = {name: value for name, value in logs.items() if not math.isnan(value)}
        hooks.on_train_batch_end(max(steps - 1, 0), known)
        if learner._cluster.total(learner.stop_training):
            break
        if steps != run.steps:
            hooks.on_train_batch_begin(steps)
    return dict(logs)
