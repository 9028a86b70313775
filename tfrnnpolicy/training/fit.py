"""`Learner.fit`: its arguments, and its loop over a source's rounds.

Keras' own loop reads one batch ahead, which would make rollouts stale, and fails with several workers.
"""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfrnnpolicy._internal import checks, devices, files, framework
from tfrnnpolicy._internal.cluster import DEFAULT_TIMEOUT
from tfrnnpolicy._internal.compiled import Mode
from tfrnnpolicy.envs.env_batch import EnvBatch
from tfrnnpolicy.envs.opening import EnvLike, opened
from tfrnnpolicy.evaluation.evaluate import record
from tfrnnpolicy.logs.episodes import Episodes
from tfrnnpolicy.network.review import warn_of_troubles
from tfrnnpolicy.spaces.fitting import check_fits
from tfrnnpolicy.training import arguments, optimizers
from tfrnnpolicy.training.arguments import Data, LogOptions, Validation
from tfrnnpolicy.training.autosave import Autosave
from tfrnnpolicy.training.callback_list import FitCallbacks
from tfrnnpolicy.training.checkpoints import Checkpoints, Position
from tfrnnpolicy.training.critic import sync_copied_layers
from tfrnnpolicy.training.distributed import DistributedUpdater
from tfrnnpolicy.training.hints import hints_after_fit
from tfrnnpolicy.training.learner import LearnerBase, example_batch, internals_of
from tfrnnpolicy.training.metrics import PRIORITIES, Metrics
from tfrnnpolicy.training.minibatches import BatchSizes
from tfrnnpolicy.training.sources.base import Minibatches, Source, State
from tfrnnpolicy.training.sources.envs import EnvOptions
from tfrnnpolicy.training.sources.logged import Logged, log_source
from tfrnnpolicy.training.updates import Updater


class Learner(LearnerBase):
    """Trains a policy on logs. Subclass it and define `compute_losses`; the rest is shared.

    Layers that a subclass keeps as attributes are trained, saved and checkpointed. Every setting is an
    attribute that takes effect when set. One that is a number may also be a schedule: a function of the share
    of the call to `fit` that is done, or one of `keras.optimizers.schedules`, which follow the count of
    updates.

    Args:
        policy: The policy to train.
        learning_rate: Of the default optimiser.
        learning_rate_schedule: "linear", "cosine" or "constant": what multiplies it over each call to `fit`.
        max_gradient_norm: Each objective's gradient is clipped to this global norm. None does not clip.
        name: The model's name.

    Attributes:
        policy: The policy, which is all that acting and serving need.
        envs: While `fit` plays envs, their `EnvBatch`, through which a callback can reach them; else None.
        batch_fields: The fields that a user's own batches must have, beside the policy's inputs and
            `actions`.
        lookahead: How many observations past a sequence's loss steps the targets need.
        reads_previous_action: Whether batches hold `previous_action` even if the policy does not take it.
        default_updates: About how many updates `fit` makes on logs, unless it is given `epochs`.
        cuts_long_episodes: Whether `fit`, if it is given no sizes, cuts logged episodes of over 64 steps into
            short sequences. A critic that sees whole ones learns each one's luck by heart.
        learns_from: "logs", "envs" or both.
        default_num_envs: How many envs `fit` makes from an id or a function.
        plays_greedily: Whether `evaluate` takes the likeliest actions in an env, or samples.
    """

    _updater: Updater  # made by each `compile`
    _fit_calls = 0
    _has_warned = False

    def fit(
        self,
        source: Data,
        env_steps: int | None = None,
        *,
        epochs: int | None = None,
        sequence_length: int | None = None,
        batch_size: int | None = None,
        burn_in: int | None = None,
        steps_per_epoch: int | None = None,
        num_envs: int | None = None,
        workers: int | None = None,
        prefill: Episodes | None = None,
        info_keys: Sequence[str] | None = None,
        validation_split: float | None = None,
        validation_data: Episodes | tf.data.Dataset | None = None,
        validation_freq: int | Collection[int] | None = None,
        initial_epoch: int = 0,
        callbacks: Sequence[keras.callbacks.Callback] | None = None,
        checkpoint_dir: files.PathLike | None = None,
        checkpoint_seconds: float | None = None,
        worker_timeout: float = DEFAULT_TIMEOUT,
        verbose: int | str = "auto",
        seed: int | None = None,
    ) -> keras.callbacks.History:
        """Trains the policy, going on from where the last call stopped.

        Args:
            source: An env (a Gymnasium id, a function that makes one, an env, a vector env or an `EnvBatch`),
                `Episodes`, a `tf.data.Dataset` of batches, or a `Source`.
            env_steps: For an env: real transitions in this call, rounded up to whole rollouts.
            epochs: For an env, the equal parts of `env_steps` after which callbacks fire; for logs, passes.
            sequence_length: Time steps in each sequence, and so how far gradients reach back.
            batch_size: Sequences in each update.
            burn_in: Earlier time steps replayed, without gradients, to warm up each sequence's memory.
            steps_per_epoch: For logs: updates in each epoch, in place of one pass.
            num_envs: How many envs to make from an id or a function.
            workers: How many processes step those. By default this one does. Results do not depend on it.
            prefill: For a learner with a replay: episodes to put into it first.
            info_keys: For an env: keys of `info` whose mean at the end of episodes is logged.
            validation_split: For `Episodes`: the share of episodes to hold out.
            validation_data: For logs: `Episodes` or a dataset to measure after each epoch.
            validation_freq: Measures them only every so many epochs, or after these, counted from 1.
            initial_epoch: The epochs to skip, as in Keras. Schedules start at that place.
            callbacks: Keras callbacks.
            checkpoint_dir: A folder for checkpoints. Running the same script again resumes.
            checkpoint_seconds: The time between checkpoints within an epoch; by default 60.
            worker_timeout: With several workers, the seconds that one waits for the others before it raises.
            verbose: 0 for silence, 1 for a progress bar with the headline numbers, 2 for all of them each
                epoch.
            seed: Seeds envs, sampling and shuffling. The policy's own `seed` seeds its initial weights.

        Returns:
            The logs of each epoch. Its `hints` name any known trouble that they show.
        """
        sizes = BatchSizes(sequence_length, batch_size, burn_in)
        on_envs = EnvOptions(env_steps, num_envs, prefill, info_keys, workers)
        on_logs = LogOptions(steps_per_epoch, validation_split or None, validation_data, validation_freq)
        arguments.check_applicable(type(self), source, epochs, sizes, on_envs, on_logs)
        seed = None if seed is None else checks.seed(seed)
        verbose = checks.one_of("verbose", 1 if verbose == "auto" else verbose, [0, 1, 2])
        initial_epoch = checks.whole("initial_epoch", initial_epoch, "epochs", 0)
        if checkpoint_seconds is not None and checkpoint_dir is None:
            raise ValueError("`checkpoint_seconds` needs a `checkpoint_dir`. Pass that too, or leave it out.")
        seconds = checks.within(
            "checkpoint_seconds", 60 if checkpoint_seconds is None else checkpoint_seconds, 0
        )
        internals = self._internals
        internals.cluster.timeout = checks.within("worker_timeout", worker_timeout, 0.001)
        self._get_ready()
        sync_copied_layers(self)

        with contextlib.ExitStack() as cleanup:
            validation = None
            if isinstance(source, Episodes | tf.data.Dataset):
                source, validation = arguments.log_sources(self, source, epochs, sizes, on_logs)
            elif not isinstance(source, Source):
                envs = cleanup.enter_context(opened(source, num_envs, self.default_num_envs, workers=workers))
                check_fits(self.policy.network.interface, envs.observation_space, envs.action_space, "`env`")
                internals.envs = envs
                cleanup.callback(setattr, internals, "envs", None)
                source = self._env_source(envs, epochs, sizes, on_envs)
            cleanup.callback(source.close)

            checkpoints, position = None, Position()
            if checkpoint_dir is not None:
                checkpoints = Checkpoints(self, checkpoint_dir, self._fit_calls)
                cleanup.enter_context(checkpoints.claimed())
                position = checkpoints.restore(source)
            if not position.resumed:
                position.epoch = initial_epoch
            if seed is not None:
                internals.seed.assign(seed)

            loop = _Loop(self._updater, source, validation, position, checkpoints, seconds)
            loop.run(callbacks, verbose)
        self._fit_calls += 1
        return self.history

    def evaluate(
        self,
        source: EnvLike | Episodes | tf.data.Dataset,
        episodes: int | None = None,
        *,
        sequence_length: int | None = None,
        batch_size: int | None = None,
        burn_in: int | None = None,
        seed: int | None = None,
        verbose: int | str = 0,
        return_dict: bool = True,
    ) -> Metrics:
        """The logs that `fit` would give, without updates: nothing in the learner changes.

        Args:
            source: `Episodes`, a dataset of batches, or an env.
            episodes: For an env: how many to play; by default 20.
            sequence_length: As in `fit`, like `batch_size`, `burn_in` and `seed`.
            verbose: Whether to print the result.
            return_dict: Must be true: the result is always a dict.
        """
        checks.one_of("return_dict", return_dict, [True])
        sizes = BatchSizes(sequence_length, batch_size, burn_in)
        self._get_ready()
        if isinstance(source, Episodes | tf.data.Dataset):
            arguments.refuse({"episodes": episodes}, "logs")
            logs = self._test_on_log(source, sizes)
        else:
            count = 20 if episodes is None else episodes
            played = record(self.policy, source, count, seed=seed, greedy=self.plays_greedily)
            logs = {
                "episode_return": float(played.returns.mean()),
                "episode_length": float(played.lengths.mean()),
                "episodes": float(len(played)),
                "reward_per_step": float(played.returns.sum() / played.num_steps),
                **self._test_on_env(source, played, sizes, checks.seed(seed)),
            }
        if checks.verbosity(verbose):
            print(" - ".join(f"{name}: {value:.4g}" for name, value in logs.items()))
        return logs

    def train_on_batch(self, batch: Mapping[str, Any]) -> Metrics:
        """Makes one update on a batch like those of `Episodes.to_dataset`, and returns its masked means."""
        self._get_ready()
        self._updater.keras_metrics.reset()
        logs = self._updater.update(Minibatches(self.check_batch(batch)), in_fit=False)
        return logs.result() | self._updater.keras_metrics.result()

    def test_on_batch(self, batch: Mapping[str, Any]) -> Metrics:
        """`train_on_batch` without the update."""
        self._get_ready()
        return self._updater.test([Minibatches(self.check_batch(batch))])

    def load_checkpoint(self, checkpoint_dir: files.PathLike) -> None:
        """Loads the weights and statistics of a run, to train on from them with other data or settings."""
        self._ensure_built()
        Checkpoints(self, checkpoint_dir, 0).load_weights()

    def _compile(self, optimizer: Any, mode: Mode, metrics: Sequence[Any] | None) -> None:
        super()._compile(optimizer, mode, metrics)
        self._updater = DistributedUpdater(self) if self._internals.cluster.replicas > 1 else Updater(self)

    def _env_source(
        self, envs: EnvBatch, epochs: int | None, sizes: BatchSizes, options: EnvOptions
    ) -> Source:
        raise NotImplementedError(
            f"{type(self).__name__} cannot learn from envs. Subclass `OnPolicyLearner` or `OffPolicyLearner`."
        )

    def _test_on_env(self, env: EnvLike, played: Episodes, sizes: BatchSizes, seed: int) -> Metrics:
        return self._test_on_log(played, sizes)

    def _test_on_log(self, data: Logged, sizes: BatchSizes) -> Metrics:
        arguments.check_learns_from(type(self), data, "logs")
        source = arguments.finite(log_source(self, data, sizes, "`source`"), "`source`")
        return self._updater.test(source.one_pass())

    def _get_ready(self) -> None:
        self._check_overrides()
        self._ensure_built()
        self._updater.refresh()
        if self._has_warned:
            return
        self._has_warned = True
        warn_of_troubles(self.policy.network)
        device = devices.of(self.policy)
        if device is not None and devices.is_host(device) and not devices.is_host(tf.identity(0.0).device):
            warnings.warn(
                "The policy's weights are on the CPU, so it trains there. To train on the accelerator, make "
                "the policy and its learner under the same `tf.device` as `fit`.",
                stacklevel=3,
            )


class _Loop:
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

        uses_ema = any(inner.use_ema for inner in optimizers.innermost(learner.optimizer))
        if uses_ema and not position.superseded:
            learner.optimizer.finalize_variable_values(internals_of(learner).optimized_variables)
        self.callbacks.on_train_end(metrics)
        learner.history.hints = hints_after_fit(learner, source, self.callbacks.callbacks)
        if verbose and first_epoch < source.epochs:
            print("".join(f"Hint: {hint}\n" for hint in learner.history.hints), end="", flush=True)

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
                autosave.begin_updates()
                position.means.add(updater.update(minibatches, in_fit=True))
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

    def _metrics(self) -> Metrics:
        return self.source.logs() | self.position.means.result() | self.updater.keras_metrics.result()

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
