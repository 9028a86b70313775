"""`Learner`: `fit` and the methods like it, from their arguments to a source and a `Loop`."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfrnnpolicy._internal import checks, devices, files
from tfrnnpolicy._internal.cluster import DEFAULT_TIMEOUT
from tfrnnpolicy._internal.compiled import Mode
from tfrnnpolicy._internal.wording import warn
from tfrnnpolicy.envs.env_batch import EnvBatch
from tfrnnpolicy.envs.opening import EnvLike, opened
from tfrnnpolicy.evaluation.evaluate import record
from tfrnnpolicy.logs.episodes import Episodes
from tfrnnpolicy.network.review import warn_of_troubles
from tfrnnpolicy.spaces.fitting import check_fits
from tfrnnpolicy.training import arguments
from tfrnnpolicy.training.arguments import Data, LogOptions
from tfrnnpolicy.training.checkpoints import Checkpoints, Position
from tfrnnpolicy.training.critic import sync_copied_layers
from tfrnnpolicy.training.distributed import DistributedUpdater
from tfrnnpolicy.training.learner import LearnerBase
from tfrnnpolicy.training.loop import Loop
from tfrnnpolicy.training.metrics import Metrics
from tfrnnpolicy.training.minibatches import BatchSizes
from tfrnnpolicy.training.sources.base import Source
from tfrnnpolicy.training.sources.envs import EnvOptions
from tfrnnpolicy.training.sources.logged import Logged, log_source, user_minibatches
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
            env_steps: For an env: real transitions in this call, rounded up to whole rounds of collecting.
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
            worker_timeout: The seconds to wait for a process of `workers`, or for the other workers of a
                cluster, before raising.
            verbose: 0 for silence, 1 for a progress bar with the headline numbers, 2 for all of them each
                epoch.
            seed: Seeds envs, sampling and shuffling. The policy's own `seed` seeds its initial weights.

        Returns:
            The metrics of each epoch. Its `hints` name any known trouble that they show. On `Episodes`,
            its `verdict` says whether the policy is better than the log.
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
        has_workers = workers or internals.cluster.workers > 1
        if worker_timeout != DEFAULT_TIMEOUT and not has_workers:
            warn("`worker_timeout` has no effect on envs in this process. Pass `workers=1` or more too.")
        self._get_ready()
        sync_copied_layers(self)

        with contextlib.ExitStack() as cleanup:
            validation = None
            if isinstance(source, Episodes | tf.data.Dataset):
                source, validation = arguments.log_sources(self, source, epochs, sizes, on_logs)
            elif not isinstance(source, Source):
                envs = cleanup.enter_context(
                    opened(
                        source,
                        num_envs,
                        self.default_num_envs,
                        workers=workers,
                        worker_timeout=worker_timeout,
                    )
                )
                check_fits(self.policy.network.interface, envs.observation_space, envs.action_space, "`env`")
                cleanup.enter_context(internals.on_envs(envs))
                source = self._env_source(envs, epochs, sizes, on_envs)
            cleanup.callback(source.close)

            checkpoints, position = None, Position()
            if checkpoint_dir is not None:
                checkpoints = Checkpoints(self, checkpoint_dir, self._fit_calls)
                cleanup.enter_context(checkpoints.claimed())
                position = checkpoints.restore(source, seed)
            if not position.resumed:
                position.epoch = initial_epoch
            if seed is not None:
                internals.seed.assign(seed)

            loop = Loop(self._updater, source, validation, position, checkpoints, seconds)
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
        """The metrics that `fit` would give, without updates: nothing in the learner changes.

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
            with self._internals.on_envs(None):
                losses = self._test_on_env(source, played, sizes, checks.seed(seed))
            logs = {
                "episode_return": float(played.returns.mean()),
                "episode_length": float(played.lengths.mean()),
                "episodes": float(len(played)),
                "reward_per_step": float(played.returns.sum() / played.num_steps),
                **losses,
            }
        if checks.verbosity(verbose):
            print(" - ".join(f"{name}: {value:.4g}" for name, value in logs.items()))
        return logs

    def train_on_batch(self, batch: Mapping[str, Any]) -> Metrics:
        """Makes one update on a batch like those of `Episodes.to_dataset`, and returns its masked means."""
        self._get_ready()
        self._updater.keras_metrics.reset()
        logs = self._updater.update(user_minibatches(self, batch), in_fit=False)
        return logs.result() | self._updater.keras_metrics.result()

    def test_on_batch(self, batch: Mapping[str, Any]) -> Metrics:
        """`train_on_batch` without the update."""
        self._get_ready()
        return self._updater.test([user_minibatches(self, batch)])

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
            warn(
                "The policy's weights are on the CPU, so it trains there. To train on the accelerator, make "
                "the policy and its learner under the same `tf.device` as `fit`."
            )
