"""The loop of `fit`: it joins a source to a learner's updates, with callbacks and checkpoints around them.

Keras' own loop reads one batch ahead, which would make rollouts stale, and fails with several workers.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import time
import warnings
from collections.abc import Collection, Iterable, Sequence

import keras

from tfrnnpolicy._internal import framework
from tfrnnpolicy.training import optimizers
from tfrnnpolicy.training.agreement import only_repeats
from tfrnnpolicy.training.callbacks import EvaluateInEnv
from tfrnnpolicy.training.checkpoints import Checkpoints, Position
from tfrnnpolicy.training.engine import Engine
from tfrnnpolicy.training.hints import Run, hints
from tfrnnpolicy.training.hooks import Hooks
from tfrnnpolicy.training.interrupts import Interrupts
from tfrnnpolicy.training.means import Logs, RunningMeans
from tfrnnpolicy.training.sources.base import Minibatches, Source, State
from tfrnnpolicy.training.sources.envs import EnvSource
from tfrnnpolicy.training.sources.logs import EpisodeSource, LogSource


@dataclasses.dataclass(frozen=True)
class Validation:
    """Held-out data, and the epochs after which to measure them: every so many, or these, counted from 1."""

    source: LogSource
    frequency: int | Collection[int]

    def is_due(self, epoch: int) -> bool:
        if isinstance(self.frequency, int):
            return (epoch + 1) % self.frequency == 0
        return epoch + 1 in self.frequency


class Trainer:
    """One call to `fit`.

    Args:
        engine: Makes the learner's updates.
        source: Of the minibatches.
        validation: Or None.
        checkpoints: Or None.
        checkpoint_seconds: The most time between checkpoints, give or take a round.
    """

    def __init__(
        self,
        engine: Engine,
        source: Source,
        validation: Validation | None,
        checkpoints: Checkpoints | None,
        checkpoint_seconds: float,
    ):
        self.engine = engine
        self.learner = engine.learner
        self.source = source
        self.validation = validation
        self.checkpoints = checkpoints
        self.checkpoint_seconds = checkpoint_seconds
        self._interrupts = Interrupts()
        self._saved_at = time.monotonic()
        # Whether the run's state is one that could be resumed. While it is not, `_fallback` may hold one.
        self._is_whole = True
        self._fallback: State | None = None
        self._has_news = False

    def run(
        self, position: Position, callbacks: Sequence[keras.callbacks.Callback] | None, verbose: int
    ) -> keras.callbacks.History:
        """Trains from `position`, and returns the history of the whole call."""
        learner, source = self.learner, self.source
        is_chief = self.engine.cluster.is_chief
        verbose = verbose if is_chief else 0
        self.position = position
        # A call that a later one has superseded must not touch its callbacks' files, or the weights.
        given = None if position.superseded else callbacks
        self.hooks = Hooks(
            learner, given, is_chief=is_chief, verbose=verbose, epochs=source.epochs, steps=source.steps
        )
        is_over = position.stopped or position.superseded
        first = source.epochs if is_over else source.start(position.epoch, position.resumed)
        if verbose:
            lines = filter(None, (source.describe(), learner.chosen_settings()))
            print("\n".join(lines) + self._resuming(first), flush=True)
        learner.stop_training = False
        self.hooks.begin(position.callbacks if position.resumed else None, position.history)
        if (restored := framework.take_restored_epoch(learner)) and not position.resumed:
            first = source.start(restored, True)
        history = learner.history
        history.history = position.history
        earlier = len(position.history.get("loss", []))
        history.epoch = list(range(earlier))
        logs = self._guarded_epochs(first)
        if not position.superseded and any(
            inner.use_ema for inner in optimizers.innermost(learner.optimizer)
        ):
            learner.optimizer.finalize_variable_values(self.engine.optimized_variables)
        self.hooks.all.on_train_end(logs)
        history.hints = self._hints()
        if verbose and first < source.epochs:
            print("".join(f"Hint: {hint}\n" for hint in history.hints), end="", flush=True)
        return history

    def _resuming(self, first: int) -> str:
        if not self.position.resumed:
            return ""
        where = f"within epoch {first + 1}" if self.position.means.steps else f"after epoch {first}"
        return f"\nResuming from the checkpoint {where}."

    def _guarded_epochs(self, first: int) -> Logs:
        """Runs the epochs. Whatever ends them early, what has been learned so far is written first."""
        logs: Logs = {}
        with self._interrupts.caught() if self.checkpoints else contextlib.nullcontext():
            try:
                for epoch in range(first, self.source.epochs):
                    logs = self._epoch(epoch)
                    if self.position.stopped:
                        break
            except BaseException as error:
                self._save_after(error)
                raise
        return logs

    def _epoch(self, epoch: int) -> Logs:
        position, hooks = self.position, self.hooks
        position.epoch = epoch
        hooks.all.on_epoch_begin(epoch)
        self.engine.refresh()
        self.engine.set_metrics(position.metrics)
        logs = self._rounds(epoch)

        # Callbacks may swap weights and write files, and cannot be resumed halfway.
        self._fallback = self._snapshot()
        self._is_whole = False
        if self.validation is not None and self.validation.is_due(epoch):
            measured = self.engine.test(self.validation.source.one_pass(), hooks.all)
            logs |= {f"val_{name}": value for name, value in measured.items()}
        self._pad_history(logs)
        hooks.end_epoch(epoch, logs)

        self._interrupts.hold()
        position.stopped = self._should_stop()
        position.epoch = epoch + 1
        position.means = RunningMeans()
        position.metrics = []
        self.source.end_epoch()
        self._is_whole, self._fallback = True, None
        self._save()
        self._interrupts.release()
        return logs

    def _rounds(self, epoch: int) -> Logs:
        source, hooks = self.source, self.hooks
        step = source.step or 0
        for work in source.rounds(epoch):
            hooks.all.on_train_batch_begin(step)
            self._round(work, epoch)
            step = step + 1 if source.step is None else source.step
            hooks.end_round(max(step - 1, 0), self._logs())
            if self._should_stop():
                break
            if self.checkpoints and time.monotonic() - self._saved_at >= self.checkpoint_seconds:
                self._save()
        logs = self._logs()
        if not self.position.means.sums:
            logs = dict.fromkeys(self.engine.log_names(), math.nan) | logs
        return dict(sorted(logs.items()))

    def _round(self, work: Iterable[Minibatches], epoch: int) -> None:
        self.engine.settings.progress = min(self.source.progress(epoch), 1.0)
        for minibatches in work:
            self._interrupts.hold()
            self._is_whole = False
            self.position.means.add(self.engine.learn(minibatches, scheduled=True))
        if self.checkpoints is not None:
            self.position.metrics = self.engine.get_metrics()
        self._is_whole = self._has_news = True
        self._interrupts.release()

    def _logs(self) -> Logs:
        return self.source.logs() | self.position.means.result() | self.engine.metric_logs()

    def _should_stop(self) -> bool:
        return bool(self.engine.cluster.total(self.learner.stop_training))

    def _pad_history(self, logs: Logs) -> None:
        """A log that the epochs before a resume lack is NaN for them, so that the rows still line up."""
        history = self.position.history
        earlier = len(history.get("loss", []))
        for name in logs:
            if earlier and name not in history and not name.startswith("val_"):
                history[name] = [math.nan] * earlier

    def _snapshot(self) -> State | None:
        if self.checkpoints is None:
            return None
        self.position.callbacks = self.hooks.get_states()
        return self.checkpoints.snapshot(self.source, self.position)

    def _save(self) -> None:
        if self.checkpoints is not None:
            self._has_news = False
            self.checkpoints.write(self._snapshot())
            self._saved_at = time.monotonic()

    def _save_after(self, error: BaseException) -> None:
        if self.checkpoints is None or not self._has_news:
            return
        self._interrupts.hold()
        try:
            self.checkpoints.write(self._snapshot() if self._is_whole else self._fallback)
        except Exception as failure:  # the first error is the one to raise
            error.add_note(f"The last checkpoint could not be replaced: {failure!r}")

    def _hints(self) -> list[str]:
        source, history = self.source, self.position.history
        length = history.get("episode_length", [math.nan])[-1]
        if isinstance(source, EpisodeSource):
            length = source.plan.real_steps / source.plan.episodes
        greedy = all(
            callback.greedy for callback in self.hooks.all.callbacks if isinstance(callback, EvaluateInEnv)
        )
        play = source.play if isinstance(source, EnvSource) else None
        found = hints(Run(history, self.learner.policy, source.sequence_length, length, play, greedy))
        if isinstance(source, EpisodeSource) and only_repeats(self.learner.policy.network, source.windows):
            warnings.warn(
                "The policy does little but repeat `previous_action`, which predicts the log well and "
                "controls nothing. Build it without `previous_action`: IQL's critic sees that either way.",
                stacklevel=4,
            )
        return found
