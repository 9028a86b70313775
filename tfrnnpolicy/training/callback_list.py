"""Keras' callbacks around our own loop: what each needs to be told, and what a checkpoint keeps of it."""

from __future__ import annotations

import collections
import contextlib
import csv
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import keras
from keras import callbacks as stock

from tfrnnpolicy._internal import files, framework
from tfrnnpolicy._internal.wording import bar_verbosity
from tfrnnpolicy.training.learner import LearnerBase, internals_of
from tfrnnpolicy.training.metrics import Metrics
from tfrnnpolicy.training.sources.base import State

Callback: TypeAlias = keras.callbacks.Callback

_WRITERS = (stock.ModelCheckpoint, stock.CSVLogger, stock.TensorBoard)
_JUDGES = (stock.EarlyStopping, stock.ReduceLROnPlateau, stock.ModelCheckpoint)
# The attributes in which Keras' callbacks keep what they have seen.
_STOCK_STATE = {
    stock.EarlyStopping: ("best", "wait", "best_epoch", "stopped_epoch", "best_weights"),
    stock.ReduceLROnPlateau: ("best", "wait", "cooldown_counter"),
    stock.ModelCheckpoint: ("best",),
    stock.SwapEMAWeights: ("_ema_weights_in_model",),
}


class FitCallbacks(stock.CallbackList):
    """The callbacks of one call to `fit`. Only the chief has those that write files."""

    def __init__(
        self,
        learner: LearnerBase,
        given: Callback | Sequence[Callback] | None,
        *,
        is_chief: bool,
        verbose: int,
        epochs: int,
        steps: int | None,
    ):
        callbacks = keras.tree.flatten(given or [])
        for callback in callbacks:
            _check(callback, learner)
            _set_direction(callback)
        kept = [callback for callback in callbacks if is_chief or not isinstance(callback, _WRITERS)]
        if verbose and not any(isinstance(callback, stock.ProgbarLogger) for callback in kept):
            kept.append(_ProgressBar())
        super().__init__(kept, True, False, learner, verbose=verbose, epochs=epochs, steps=steps)
        framework.run_in_turn(self)

    def begin(self, states: Mapping[str, State] | None, history: Mapping[str, list[float]]) -> None:
        """`on_train_begin`. On a resume, `states` are those of `get_states`, perhaps of other callbacks."""
        if states is None:
            self.on_train_begin()
            return
        with contextlib.ExitStack() as loggers:
            for key, callback in self._keyed():
                if isinstance(callback, stock.CSVLogger):
                    loggers.enter_context(_appending(callback, states.get(key, {}).get("size")))
            self.on_train_begin()
        for key, callback in self._keyed():
            if key in states and hasattr(callback, "set_state"):
                callback.set_state(states[key])
            elif key in states and isinstance(callback, tuple(_STOCK_STATE)):
                for name, value in states[key].items():
                    setattr(callback, name, value)
            elif isinstance(callback, stock.ModelCheckpoint):
                _remember_best(callback, history)

    def get_states(self) -> dict[str, State]:
        found = {key: _state_of(callback) for key, callback in self._keyed()}
        return {key: state for key, state in found.items() if state is not None}

    def end_round(self, step: int, logs: Metrics) -> None:
        # Any other NaN stands for "no episode yet", which `TerminateOnNaN` would take for divergence.
        known = {name: value for name, value in logs.items() if name == "loss" or not math.isnan(value)}
        self.on_train_batch_end(step, known)

    def end_epoch(self, epoch: int, logs: Metrics) -> None:
        """`on_epoch_end`, which may add to `logs`."""
        for callback in self.callbacks:
            if isinstance(callback, stock.TensorBoard) and "env_steps" in logs:
                with _due_by_epoch(callback, epoch):
                    callback.on_epoch_end(int(logs["env_steps"]), logs)
            elif not _monitors_nan(callback, logs):
                callback.on_epoch_end(epoch, logs)

    def _keyed(self) -> Iterator[tuple[str, Callback]]:
        seen: collections.Counter[str] = collections.Counter()
        for callback in self.callbacks:
            kind = f"{type(callback).__name__} {getattr(callback, 'monitor', '')}".strip()
            seen[kind] += 1
            yield f"{kind} {seen[kind]}", callback


class _ProgressBar(stock.ProgbarLogger):
    """Shows the epoch's own means, where Keras' bar would average them again.

    While it is redrawn it shows only the headline numbers, since a bar wider than the terminal cannot be.
    """

    progbar: keras.utils.Progbar | None

    def on_train_batch_end(self, batch: int, logs: Metrics | None = None) -> None:
        super().on_train_batch_end(batch, self._shown(logs or {}))

    def on_epoch_end(self, epoch: int, logs: Metrics | None = None) -> None:
        super().on_epoch_end(epoch, self._shown(logs or {}))

    def _shown(self, logs: Metrics) -> Metrics:
        logs = {name: value for name, value in logs.items() if not math.isnan(value)}
        is_on_envs = "env_steps" in logs
        if self.verbose == 1:
            names = ["episode_return"] if is_on_envs else ["loss", "val_loss"]
            if is_on_envs and "episode_return" not in logs and "eval_return" not in logs:
                names = ["reward_per_step"]
            logs = {name: logs[name] for name in (*names, "eval_return", "estimated_return") if name in logs}
        if self.progbar is None:
            self.progbar = keras.utils.Progbar(self.target)
        self.progbar.unit_name = "round" if is_on_envs else "step"
        self.progbar.verbose = bar_verbosity(self.verbose)
        self.progbar.stateful_metrics = set(logs)
        framework.forget_other_values(self.progbar, logs)
        return logs


def _check(callback: Callback, learner: LearnerBase) -> None:
    """Refuses now what would fail after the first epoch."""
    if not isinstance(callback, stock.Callback):
        raise TypeError(f"`callbacks`: expected Keras callbacks, got {callback!r:.80}.")
    sets_rate = isinstance(callback, stock.ReduceLROnPlateau | stock.LearningRateScheduler)
    if sets_rate and internals_of(learner).settings.is_scheduled("learning_rate"):
        raise ValueError(
            f"{type(callback).__name__} cannot set the learning rate, which follows a schedule. Pass a "
            "number as `learning_rate`, or leave the callback out."
        )
    if isinstance(callback, stock.CSVLogger):
        files.check_writable("CSVLogger(filename)", callback.filename)
    if isinstance(callback, stock.ModelCheckpoint):
        path = os.fspath(callback.filepath)
        if not callback.save_weights_only and not path.endswith(".keras"):
            raise ValueError(f"`ModelCheckpoint(filepath)` must end in .keras, got {path!r}.")
        files.check_writable("ModelCheckpoint(filepath)", path)


def _set_direction(callback: Callback) -> None:
    """Tells `EarlyStopping` and its kin which way a metric should go. Keras knows only its own."""
    monitor = getattr(callback, "monitor", None)
    if isinstance(monitor, str) and getattr(callback, "mode", None) == "auto":
        if monitor.endswith(("_return", "reward_per_step", "explained_variance")):
            callback.mode = "max"
        elif monitor.endswith(("loss", "td_error")):
            callback.mode = "min"


def _monitors_nan(callback: Callback, logs: Metrics) -> bool:
    """Whether it would compare a return that is not known yet, or a loss before any update."""
    judges = isinstance(callback, _JUDGES) and getattr(callback, "save_best_only", True)
    return judges and "env_steps" in logs and math.isnan(logs.get(callback.monitor, 0.0))


def _state_of(callback: Callback) -> State | None:
    if hasattr(callback, "get_state"):
        return callback.get_state()
    if isinstance(callback, stock.CSVLogger):
        return {"size": os.path.getsize(callback.filename)} if os.path.exists(callback.filename) else None
    for kind, names in _STOCK_STATE.items():
        if isinstance(callback, kind):
            return {name: getattr(callback, name) for name in names}
    return None


def _remember_best(callback: stock.ModelCheckpoint, history: Mapping[str, list[float]]) -> None:
    """For a checkpoint that holds no state of this callback, as none of format version 1 does."""
    scores = [score for score in history.get(callback.monitor, []) if not math.isnan(score)]
    if scores and callback.mode in ("min", "max") and os.path.exists(callback.filepath):
        callback.best = min(scores) if callback.mode == "min" else max(scores)


@contextlib.contextmanager
def _appending(logger: stock.CSVLogger, size: int | None) -> Iterator[None]:
    """Around `on_train_begin`: keeps the finished epochs' rows, and drops any that will be written again."""
    header: list[str] = []
    if os.path.exists(logger.filename):
        if size is not None and size < os.path.getsize(logger.filename):
            os.truncate(logger.filename, size)
        with open(logger.filename, newline="") as stream:
            header = next(csv.reader(stream, delimiter=logger.sep), [])
    append = logger.append
    logger.append = True
    try:
        yield
    finally:
        logger.append = append
    logger.keys = header[1:] or None


@contextlib.contextmanager
def _due_by_epoch(board: stock.TensorBoard, epoch: int) -> Iterator[None]:
    """Keeps TensorBoard's frequencies in epochs while it is given env steps as its axis."""
    frequencies: dict[str, Any] = {
        name: getattr(board, name) for name in ("histogram_freq", "embeddings_freq")
    }
    vars(board).update({name: int(bool(every) and epoch % every == 0) for name, every in frequencies.items()})
    try:
        yield
    finally:
        vars(board).update(frequencies)
