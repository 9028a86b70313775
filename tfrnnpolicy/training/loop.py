"""The loop of `fit`: epochs, rounds, callbacks and checkpoints.

Keras' own loop reads one batch ahead, which would make rollouts stale, and fails with several workers.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import keras

from tfrnnpolicy._internal import framework
from tfrnnpolicy._internal.wording import warn
from tfrnnpolicy.training import optimizers
from tfrnnpolicy.training.arguments import Validation
from tfrnnpolicy.training.autosave import Autosave
from tfrnnpolicy.training.callback_list import FitCallbacks
from tfrnnpolicy.training.callbacks import verdict_after_fit
from tfrnnpolicy.training.checkpoints import Checkpoints, Position
from tfrnnpolicy.training.hints import hints_after_fit
from tfrnnpolicy.training.learner import LearnerBase, example_batch, internals_of
from tfrnnpolicy.training.metrics import PRIORITIES, Metrics
from tfrnnpolicy.training.sources.base import Source, State
from tfrnnpolicy.training.sources.envs import EnvSource
from tfrnnpolicy.training.updates import Updater


class Loop:
    """The epochs and rounds of one call to `fit`, from `position` on."""

    def __init__(
        self,
        updater: Updater,
        source: Source,
        validation: Validation | None,
        position: Position,
        checkpoints: Checkpoints | None,
        checkpoint_seconds: float,
    ):
        self.learner = updater.learner
        self.updater = updater
        self.source = source
        self.validation = validation
        self.position = position
        self.checkpoints = checkpoints
        self.autosave = Autosave(checkpoints, self._snapshot, checkpoint_seconds)
        self._has_updated = False
        self._loss_steps = 0.0

    def run(self, callbacks: Sequence[keras.callbacks.Callback] | None, verbose: int) -> None:
        """Trains, and leaves the history of the whole call in `learner.history`."""
        learner, source, position = self.learner, self.source, self.position
        is_chief = self.updater.cluster.is_chief
        verbose = verbose if is_chief else 0
        # A call that a later one has superseded must not touch its callbacks' files, or the weights.
        given = None if position.superseded else callbacks
        self.callbacks = FitCallbacks(
            learner, given, is_chief=is_chief, verbose=verbose, epochs=source.epochs, steps=source.steps
        )
        first_epoch = self._begin(verbose)

        metrics: Metrics = {}
        with self.autosave.on_any_exit():
            for epoch in range(first_epoch, source.epochs):
                metrics = self._train_epoch(epoch)
                self._end_epoch(epoch, metrics)
                if position.stopped:
                    break

        self._finish(metrics)
        if first_epoch < source.epochs and not (position.resumed or position.stopped):
            self._warn_if_idle()
        learner.history.hints = hints_after_fit(learner, source, self.callbacks.callbacks)
        learner.history.verdict = verdict = verdict_after_fit(source, self.callbacks.callbacks)
        if verbose and first_epoch < source.epochs:
            print("".join(f"Hint: {hint}\n" for hint in learner.history.hints), end="", flush=True)
            if verdict:
                print(f"Verdict: {verdict}", flush=True)

    def _begin(self, verbose: int) -> int:
        """Starts the source and the callbacks. Returns the first epoch that is still to do."""
        learner, source, position = self.learner, self.source, self.position
        is_over = position.stopped or position.superseded
        first_epoch = source.epochs if is_over else source.start(position.epoch, position.resumed)
        if verbose:
            lines = [source.describe(), learner.chosen_settings()]
            if position.resumed:
                where = (
                    f"within epoch {first_epoch + 1}"
                    if position.means.steps
                    else f"after epoch {first_epoch}"
                )
                lines.append(f"Resuming from the checkpoint {where}.")
            print("\n".join(filter(None, lines)), flush=True)
        learner.stop_training = False
        for optimizer in optimizers.innermost(learner.optimizer):
            framework.start_moving_averages(optimizer)
        self.callbacks.begin(position.callbacks if position.resumed else None, position.history)
        backed_up_epoch = framework.take_restored_epoch(learner)
        if backed_up_epoch and not position.resumed:
            first_epoch = source.start(backed_up_epoch, True)
        learner.history.history = position.history
        learner.history.epoch = list(range(len(position.history.get("loss", []))))
        return first_epoch

    def _train_epoch(self, epoch: int) -> Metrics:
        """Makes the updates of each round that the source gives. Returns the epoch's metrics."""
        source, position, updater, autosave = self.source, self.position, self.updater, self.autosave
        position.epoch = epoch
        self.callbacks.on_epoch_begin(epoch)
        updater.refresh()
        updater.keras_metrics.set_state(position.metrics)
        step = source.step or 0  # on the progress bar
        for one_round in source.rounds(epoch):
            self.callbacks.on_train_batch_begin(step)
            updater.settings.progress = min(source.progress(epoch), 1.0)
            for minibatches in one_round:  # On envs, asking for these plays the envs.
                means = updater.update(autosave.begin_updates(minibatches), in_fit=True)
                position.means.add(means)
                self._has_updated = True
                self._loss_steps += means.steps
            if self.checkpoints is not None:
                position.metrics = updater.keras_metrics.get_state()
            autosave.end_round()
            step = step + 1 if source.step is None else source.step
            self.callbacks.end_round(max(step - 1, 0), self._metrics())
            if self._should_stop():
                break
            autosave.save_if_due()
        metrics = self._metrics()
        if not position.means.sums:
            metrics = dict.fromkeys(_names_of_metrics(self.learner), math.nan) | metrics
        return dict(sorted(metrics.items()))

    def _end_epoch(self, epoch: int, metrics: Metrics) -> None:
        """Validates, runs the callbacks and writes a checkpoint. The first two add to `metrics`."""
        position = self.position
        self.autosave.begin_callbacks()
        if self.validation is not None and self.validation.is_due(epoch):
            measured = self.updater.test(self.validation.source.one_pass(), self.callbacks)
            metrics |= {f"val_{name}": value for name, value in measured.items()}
        position.pad_history(metrics)
        self.callbacks.end_epoch(epoch, metrics)
        with self.autosave.closing_epoch():
            position.stopped = self._should_stop()
            position.go_to(epoch + 1)
            self.source.end_epoch()

    def _finish(self, metrics: Metrics) -> None:
        """Puts any moving averages into the weights, and ends the callbacks."""
        learner, position, internals = self.learner, self.position, internals_of(self.learner)
        uses_ema = any(inner.use_ema for inner in optimizers.innermost(learner.optimizer))
        if uses_ema and (self._has_updated or position.resumed) and not position.superseded:
            learner.optimizer.finalize_variable_values(internals.optimized_variables)
        # `EarlyStopping(restore_best_weights=True)` sets every weight of the learner, this counter too.
        env_steps = internals.env_steps.numpy()
        self.callbacks.on_train_end(metrics)
        internals.env_steps.assign(env_steps)

    def _warn_if_idle(self) -> None:
        if not self._has_updated:
            remedy = (
                " Raise `env_steps`, or lower `warmup_steps`."
                if hasattr(self.learner, "warmup_steps")
                else ""
            )
            warn(f"`fit` made no update, so the policy has learned nothing.{remedy}")
        elif not self._loss_steps:
            warn(
                "`fit` found no step with a target to learn from, so the policy has learned nothing. A step "
                "needs a next observation, or an episode that terminates with it. Load the log with its "
                "final observations, or with `terminated` true where nothing follows."
            )
        if isinstance(self.source, EnvSource):
            self.source.warn_if_no_episode_ended()

    def _metrics(self) -> Metrics:
        of_updates = self.position.means.result() | self.updater.keras_metrics.result()
        if isinstance(self.source, EnvSource):
            self.source.check_info_keys(of_updates)
        return self.source.logs() | of_updates

    def _should_stop(self) -> bool:
        return bool(self.updater.cluster.total(self.learner.stop_training))

    def _snapshot(self) -> State | None:
        if self.checkpoints is None:
            return None
        self.position.callbacks = self.callbacks.get_states()
        return self.checkpoints.snapshot(self.source, self.position)


def _names_of_metrics(learner: LearnerBase) -> list[str]:
    """What updates would report, for an epoch that has made none."""
    try:
        names = set(learner.test_step(example_batch(learner))) - {PRIORITIES}
    except NotImplementedError:  # The learner has only a `train_step`.
        names = {"loss"}
    return [*names, "gradient_norm", "learning_rate"]
