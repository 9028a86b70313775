"""What every learner is: a Keras model around a policy, with one `fit` for envs and for logs."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, NoReturn

import keras
import numpy as np
import tensorflow as tf

from tfrnnpolicy._internal import checks, devices, files, tensors
from tfrnnpolicy._internal.cluster import DEFAULT_TIMEOUT
from tfrnnpolicy.data.batch import Arrays
from tfrnnpolicy.data.episodes import Episodes
from tfrnnpolicy.envs.batch import EnvBatch
from tfrnnpolicy.envs.opening import EnvLike, opened
from tfrnnpolicy.network import inputs
from tfrnnpolicy.network.batches import checked_batch
from tfrnnpolicy.network.review import warn_of_troubles
from tfrnnpolicy.rollout.evaluation import record
from tfrnnpolicy.spaces.fitting import check_fits
from tfrnnpolicy.training import arguments
from tfrnnpolicy.training.arguments import Data, LogOptions
from tfrnnpolicy.training.batches import ShapeBuckets
from tfrnnpolicy.training.checkpoints import Checkpoints, Position, stored_optimizer
from tfrnnpolicy.training.means import Logs
from tfrnnpolicy.training.model import LearnerModel
from tfrnnpolicy.training.muon import Muon
from tfrnnpolicy.training.sources.base import Context, Cut, EnvOptions, Minibatches, Source
from tfrnnpolicy.training.sources.logs import LogSource, log_source
from tfrnnpolicy.training.trainer import Trainer, Validation


class Learner(LearnerModel):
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

    batch_fields: Collection[str] = ()
    lookahead: int = 0
    reads_previous_action: bool = False
    default_updates: int = 1500
    cuts_long_episodes: bool = False
    learns_from: ClassVar[Sequence[str]] = ("logs",)
    default_num_envs: int = 8
    plays_greedily: bool = False

    _envs: EnvBatch | None = None
    _shapes: ShapeBuckets | None = None
    _fit_calls = 0
    _reviewed = False

    @property
    def envs(self) -> EnvBatch | None:
        return self._envs

    @property
    def env_steps(self) -> int:
        """The real transitions that it has trained on, over all calls to `fit` and all workers."""
        return int(tensors.read(self._env_steps))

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
        cut = Cut(sequence_length, batch_size, burn_in)
        on_envs = EnvOptions(env_steps, num_envs, prefill, info_keys, workers)
        on_logs = LogOptions(steps_per_epoch, validation_split or None, validation_data, validation_freq)
        arguments.check_applicable(type(self), source, epochs, cut, on_envs, on_logs)
        seed = None if seed is None else checks.seed(seed)
        verbose = checks.one_of("verbose", 1 if verbose == "auto" else verbose, [0, 1, 2])
        initial_epoch = checks.whole("initial_epoch", initial_epoch, "epochs", 0)
        if checkpoint_seconds is not None and checkpoint_dir is None:
            raise ValueError("`checkpoint_seconds` needs a `checkpoint_dir`. Pass that too, or leave it out.")
        seconds = checks.within(
            "checkpoint_seconds", 60 if checkpoint_seconds is None else checkpoint_seconds, 0
        )
        self._cluster.timeout = checks.within("worker_timeout", worker_timeout, 0.001)
        if checkpoint_dir is not None:
            self._adopt_optimizer(checkpoint_dir)
        self._get_ready()
        self._engine.sync_copies()
        with contextlib.ExitStack() as cleanup:
            validation = None
            if isinstance(source, Source):
                feed = source
            elif isinstance(source, Episodes | tf.data.Dataset):
                feed, validation = self._log_sources(source, epochs, cut, on_logs)
            else:
                self._envs = cleanup.enter_context(
                    opened(source, num_envs, self.default_num_envs, workers=workers)
                )
                cleanup.callback(setattr, self, "_envs", None)
                check_fits(
                    self.policy.network.interface,
                    self._envs.observation_space,
                    self._envs.action_space,
                    "`env`",
                )
                feed = self._env_source(self._envs, epochs, cut, on_envs)
            cleanup.callback(feed.close)
            checkpoints, position = None, Position()
            if checkpoint_dir is not None:
                checkpoints = Checkpoints(self, self._cluster, checkpoint_dir, self._fit_calls)
                cleanup.enter_context(checkpoints.claimed())
                position = checkpoints.restore(feed)
            if not position.resumed:
                position.epoch = initial_epoch
            if seed is not None:
                self._seed.assign(seed)
            trainer = Trainer(self._engine, feed, validation, checkpoints, seconds)
            history = trainer.run(position, callbacks, verbose)
        self._fit_calls += 1
        return history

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
    ) -> Logs:
        """The logs that `fit` would give, without updates: nothing in the learner changes.

        Args:
            source: `Episodes`, a dataset of batches, or an env.
            episodes: For an env: how many to play; by default 20.
            sequence_length: As in `fit`, like `batch_size`, `burn_in` and `seed`.
            verbose: Whether to print the result.
            return_dict: Must be true: the result is always a dict.
        """
        checks.one_of("return_dict", return_dict, [True])
        cut = Cut(sequence_length, batch_size, burn_in)
        self._get_ready()
        if isinstance(source, Episodes | tf.data.Dataset):
            arguments.refuse({"episodes": episodes}, "logs")
            logs = self._test_on_log(source, cut)
        else:
            count = 20 if episodes is None else episodes
            played = record(self.policy, source, count, seed=seed, greedy=self.plays_greedily)
            logs = {
                "episode_return": float(played.returns.mean()),
                "episode_length": float(played.lengths.mean()),
                "episodes": float(len(played)),
                "reward_per_step": float(played.returns.sum() / played.num_steps),
                **self._test_on_env(source, played, cut, checks.seed(seed)),
            }
        if checks.verbosity(verbose):
            print(" - ".join(f"{name}: {value:.4g}" for name, value in logs.items()))
        return logs

    def train_on_batch(self, batch: Mapping[str, Any]) -> Logs:
        """Makes one update on a batch like those of `Episodes.to_dataset`, and returns its masked means."""
        self._get_ready()
        self._engine.set_metrics([])
        logs = self._engine.learn(Minibatches(self.check_batch(batch)), scheduled=False)
        return logs.result() | self._engine.metric_logs()

    def test_on_batch(self, batch: Mapping[str, Any]) -> Logs:
        """`train_on_batch` without the update."""
        self._get_ready()
        return self._engine.test([Minibatches(self.check_batch(batch))])

    def check_batch(self, batch: Mapping[str, Any]) -> Arrays:
        """A user's batch as checked, dense NumPy arrays, padded to one of a few shapes."""
        net = self.policy.network
        checked = checked_batch(net.gate, batch, self.batch_fields)
        if batch.get("state") is not None:
            checked["state"] = np.asarray(inputs.checked_state(batch["state"], net.state_size, checked))
        self._shapes = self._shapes or ShapeBuckets()
        return self._shapes.pad(checked)

    def load_checkpoint(self, checkpoint_dir: files.PathLike) -> None:
        """Loads the weights and statistics of a run, to train on from them with other data or settings."""
        self._ensure_built()
        Checkpoints(self, self._cluster, checkpoint_dir, 0).load_weights()

    def save(self, filepath: files.PathLike, overwrite: bool = True, **options: Any) -> None:
        """Writes the policy, settings, critics, optimiser and counters to a `.keras` file; not a replay."""
        self._ensure_built()
        super().save(filepath, overwrite, **options)

    def save_weights(
        self, filepath: files.PathLike, overwrite: bool = True, max_shard_size: float | None = None
    ) -> None:
        """Writes the same numbers, without the settings, to a `.weights.h5` file."""
        self._ensure_built()
        super().save_weights(filepath, overwrite, max_shard_size)

    def load_weights(self, filepath: files.PathLike, skip_mismatch: bool = False, **options: Any) -> None:
        """Loads what `save_weights` wrote. If the file is damaged or does not fit, nothing changes."""
        self._ensure_built()
        super().load_weights(filepath, skip_mismatch, **options)

    def predict(self, *_: Any, **__: Any) -> NoReturn:
        """Not a learner's job: it names the policy's methods that do it."""
        raise NotImplementedError(
            "A learner only trains. Use its `.policy`: `predict` or `unroll` for sequences, `act` for one "
            "step, and `export` for serving."
        )

    __call__ = call = export = predict_on_batch = predict_step = predict

    def _adopt_optimizer(self, checkpoint_dir: files.PathLike) -> None:
        """A stored run that began with Adam, the default of earlier releases, goes on with Adam."""
        if not (self._has_default_optimizer and type(self.optimizer) is Muon):
            return
        name, stored_rate = stored_optimizer(checkpoint_dir, self._fit_calls) or ("", 0.0)
        if name != "Adam":
            return
        if self.learning_rate == self._default_rate:
            self.learning_rate = stored_rate
        adam = LearnerModel.default_optimizer(self, self.learning_rate)
        self._compile(adam, self._engine.mode, self._given_metrics())

    def _env_source(self, envs: EnvBatch, epochs: int | None, cut: Cut, options: EnvOptions) -> Source:
        raise NotImplementedError(
            f"{type(self).__name__} cannot learn from envs. Subclass `OnPolicyLearner` or `OffPolicyLearner`."
        )

    def _test_on_env(self, env: EnvLike, played: Episodes, cut: Cut, seed: int) -> Logs:
        return self._test_on_log(played, cut)

    def _test_on_log(self, data: Episodes | tf.data.Dataset, cut: Cut) -> Logs:
        arguments.check_learns_from(type(self), data, "logs")
        return self._engine.test(
            arguments.finite(log_source(self._context(), self, data, cut, "`source`"), "`source`").one_pass()
        )

    def _log_sources(
        self, data: Episodes | tf.data.Dataset, epochs: int | None, cut: Cut, options: LogOptions
    ) -> tuple[LogSource, Validation | None]:
        held_out = options.validation_data
        if options.validation_split is not None:
            if held_out is not None or not isinstance(data, Episodes):
                raise ValueError("`validation_split` needs `Episodes`, and cannot go with `validation_data`.")
            data, held_out = data.split(checks.within("validation_split", options.validation_split, 0, 1))
        source = log_source(self._context(), self, data, cut, "`source`")
        validation = None
        if held_out is not None:
            what = "`validation_data`"
            measured = log_source(self._context(), self, held_out, source.cut_for(held_out), what)
            validation = Validation(
                arguments.finite(measured, what), arguments.frequency(options.validation_freq)
            )
        elif options.validation_freq is not None:
            raise ValueError("`validation_freq` needs `validation_data` or `validation_split`.")
        source.set_length(epochs, options.steps_per_epoch)
        return source, validation

    def _context(self) -> Context:
        def count_env_steps(steps: int) -> int:
            self._env_steps.value.assign_add(np.int64(steps), read_value=False)
            return self.env_steps

        engine = self._engine
        return Context(
            type(self).__name__, self.policy, self._cluster, engine.mode, engine.rng, count_env_steps
        )

    def _get_ready(self) -> None:
        self._check_overrides()
        self._ensure_built()
        self._engine.refresh()
        if self._reviewed:
            return
        self._reviewed = True
        warn_of_troubles(self.policy.network)
        device = devices.of(self.policy)
        if device is not None and devices.is_host(device) and not devices.is_host(tf.identity(0.0).device):
            warnings.warn(
                "The policy's weights are on the CPU, so it trains there. To train on the accelerator, make "
                "the policy and its learner under the same `tf.device` as `fit`.",
                stacklevel=3,
            )
