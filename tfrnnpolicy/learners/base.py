"""What every learner is: a Keras model around a policy, with one `fit` for envs and for logs."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from tfrnnpolicy import checks, files, inputs
from tfrnnpolicy.cluster import Cluster
from tfrnnpolicy.compiled import Mode
from tfrnnpolicy.data.episodes import Episodes
from tfrnnpolicy.data.steps import Batch
from tfrnnpolicy.learners import batches
from tfrnnpolicy.learners.checkpoints import Checkpoints, Position
from tfrnnpolicy.learners.loop import run_epochs
from tfrnnpolicy.learners.losses import Losses
from tfrnnpolicy.learners.offline import OfflineRun
from tfrnnpolicy.learners.online import OnlineRun
from tfrnnpolicy.learners.spread import SpreadUpdater
from tfrnnpolicy.learners.updater import Tally, Updater
from tfrnnpolicy.network import Network, Unrolled
from tfrnnpolicy.policy import Policy
from tfrnnpolicy.storable import Storable
from tfrnnpolicy.tensors import Tensor

SCHEDULES = {
    "constant": lambda done: 1.0,
    "linear": lambda done: 1.0 - done,
    "cosine": lambda done: 0.5 + 0.5 * math.cos(math.pi * done),
}


class Learner(Storable):
    """Trains `policy`. A subclass gives `_loss_terms`, and for envs `_online`; the rest is shared.

    Attributes:
        policy: The policy, which is all that acting and serving need.
    """

    # The terms of `_loss_terms` that are logged.
    _logged: tuple[str, ...] = ("loss",)
    # The fields of a batch that `_loss_terms` reads, beside the policy's inputs and the actions.
    _fields: tuple[str, ...] = ()
    # How many observations past a window's loss steps the targets need.
    _lookahead = 0
    _learns_from: tuple[str, ...] = ("logs",)
    # How many envs to make from an id or a function.
    _num_envs = 8

    def __init__(self, policy: Policy, name: str | None, **settings: Any):
        super().__init__(name=name)
        if not isinstance(policy, Policy):
            raise TypeError(
                f"`policy`: expected a tfrnnpolicy Policy, such as an LSTMPolicy, got {policy!r:.80}."
            )
        if policy.distribute_strategy is not self.distribute_strategy:
            raise ValueError("Make the policy and its learner under the same `strategy.scope()`.")
        settings["learning_rate"] = checks.within("learning_rate", settings["learning_rate"], 0)
        checks.one_of("learning_rate_schedule", settings["learning_rate_schedule"], SCHEDULES)
        if settings["max_gradient_norm"] is not None:
            settings["max_gradient_norm"] = checks.within(
                "max_gradient_norm", settings["max_gradient_norm"], 1e-12
            )
        self.policy, self._cluster = policy, Cluster(self.distribute_strategy)
        self._settings = _Settings(settings)
        self._seed, self._env_steps = self._counter(checks.seed(None)), self._counter()
        self._shapes, self._fit_calls = batches.Shapes(), 0

    def compile(
        self, optimizer: Any = None, *, run_eagerly: bool = False, jit_compile: bool | str = "auto"
    ) -> None:
        """Optional: sets how updates are made. It starts the optimiser afresh.

        Args:
            optimizer: A Keras optimiser or its name; by default Adam at the learner's `learning_rate`.
            run_eagerly: Whether to run without graphs, for debugging.
            jit_compile: Whether to use XLA. "auto" does, unless it cannot compile one of your layers.
        """
        checks.one_of("jit_compile", jit_compile, ["auto", True, False])
        self._mode: Mode = "auto" if jit_compile == "auto" else "xla" if jit_compile else "graph"
        self._mode = "eager" if run_eagerly else self._mode
        strategy = self._distribute_strategy  # None unless the learner was made under a scope
        if strategy and getattr(optimizer, "_distribution_strategy", strategy) is not strategy:
            raise ValueError("Make the optimiser under the same `strategy.scope()` as its learner.")
        with strategy.scope() if strategy else contextlib.nullcontext():
            if optimizer is None:
                optimizer = keras.optimizers.Adam(self._settings["learning_rate"], epsilon=1e-6)
            super().compile(optimizer, run_eagerly=run_eagerly, jit_compile=False, auto_scale_loss=False)
            if not self.optimizer.built:
                self.optimizer.build(self.trainable_variables)
        self._updater = (SpreadUpdater if self._cluster.replicas > 1 else Updater)(self, self._mode)
        self.built = True

    def fit(
        self,
        source: Any,
        env_steps: int | None = None,
        *,
        epochs: int | None = None,
        sequence_length: int | None = None,
        batch_size: int | None = None,
        burn_in: int | None = None,
        steps_per_epoch: int | None = None,
        num_envs: int | None = None,
        prefill: Episodes | None = None,
        validation_split: float | None = None,
        validation_data: Any = None,
        callbacks: Sequence[keras.callbacks.Callback] | None = None,
        checkpoint_dir: files.PathLike | None = None,
        verbose: int | str = "auto",
        seed: int | None = None,
    ) -> keras.callbacks.History:
        """Trains the policy, going on from where the last call stopped.

        Args:
            source: An env (a Gymnasium id, a function that makes one, an env or a vector env), `Episodes`,
                or a `tf.data.Dataset` of batches.
            env_steps: For an env: real transitions in this call, rounded up to whole rollouts.
            epochs: For an env, the equal parts of `env_steps` after which callbacks fire; for logs, passes.
            sequence_length: Time steps in each sequence, and so how far gradients reach back.
            batch_size: Sequences in each update.
            burn_in: Earlier time steps replayed, without gradients, to warm up each sequence's memory.
            steps_per_epoch: For logs: updates in each epoch, in place of one pass.
            num_envs: How many envs to make from an id or a function.
            prefill: For a learner with a replay: episodes to put into it first.
            validation_split: For `Episodes`: the share of episodes to hold out.
            validation_data: For logs: `Episodes` or a dataset to measure after each epoch.
            callbacks: Keras callbacks.
            checkpoint_dir: A folder for a checkpoint after each epoch. Running the same script again resumes.
            verbose: 0 for silence, 1 for a progress bar with the headline numbers, 2 for all of them each
                epoch.
            seed: Seeds envs, sampling and shuffling. The policy's own `seed` seeds its initial weights.
        """
        logs = isinstance(source, Episodes | tf.data.Dataset)
        self._check_source(source, logs)
        for_envs = {"env_steps": env_steps, "num_envs": num_envs, "prefill": prefill}
        for_logs = {"steps_per_epoch": steps_per_epoch, "validation_split": validation_split or None}
        for_logs |= {"validation_data": validation_data}
        for name, value in (for_envs if logs else for_logs).items():
            if value is not None:
                raise ValueError(
                    f"`{name}` does not apply to training on {'logs' if logs else 'an env'}, whose amount "
                    f"is set by {'`epochs`' if logs else '`env_steps`'}. Leave it out."
                )
        seed = None if seed is None else checks.seed(seed)
        verbose = checks.one_of("verbose", 1 if verbose == "auto" else verbose, [0, 1, 2])
        sizes = {"sequence_length": sequence_length, "batch_size": batch_size, "burn_in": burn_in}
        kind, options = (OfflineRun, for_logs) if logs else (OnlineRun, for_envs)
        with contextlib.closing(kind(self, source, epochs, sizes, **options)) as run:
            checkpoints = None if checkpoint_dir is None else Checkpoints(self, checkpoint_dir)
            position = checkpoints.restore(run) if checkpoints else Position()
            if seed is not None:
                self._seed.assign(seed)
            history = run_epochs(self, run, position, callbacks, checkpoints, verbose)
        self._fit_calls += 1
        return history

    def train_on_batch(self, batch: Mapping[str, Any]) -> dict[str, float]:
        """Makes one update on a batch like those of `Episodes.to_dataset`, and returns its masked means."""
        windows, tally = self._own_batch(batch), Tally()
        rows = np.arange(len(windows["mask"]))[None]
        tally.add(self._learn(windows, rows, self._rng(), None, **self._controls())[0])
        return tally.means(self._logged)

    def test_on_batch(self, batch: Mapping[str, Any]) -> dict[str, float]:
        """`train_on_batch` without the update."""
        tally = Tally()
        tally.add(self._cluster.total(self._measure(self._own_batch(batch), None)))
        return tally.means(self._logged)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "policy": keras.saving.serialize_keras_object(self.policy),
            **self._settings.values,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        config = cls._checked_config(config)
        return cls(keras.saving.deserialize_keras_object(config.pop("policy"), custom_objects), **config)

    def get_compile_config(self) -> dict[str, Any]:
        jit_compile = {"xla": True, "graph": False}.get(self._mode, "auto")
        optimizer = keras.saving.serialize_keras_object(self.optimizer)
        return {"optimizer": optimizer, "run_eagerly": self._mode == "eager", "jit_compile": jit_compile}

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))

    # What an algorithm defines.

    def _loss_terms(self, batch: Batch, controls: Mapping[str, Tensor]) -> Losses:
        """The loss terms of a gated batch of tensors."""
        raise NotImplementedError

    def _objectives(self) -> dict[str, list[Any]]:
        """The terms to minimise, each with the variables that it trains."""
        return {"loss": self.policy.trainable_variables}

    def _controls(self) -> dict[str, float]:
        """The numbers that `_loss_terms` reads when training on fixed data."""
        return {}

    def _scale_gradient(self, gradient: Tensor, variable: Any, controls: Mapping[str, Tensor]) -> Tensor:
        return gradient

    def _after_update(self, means: Mapping[str, Tensor], healthy: Tensor) -> None:
        """Runs in the graph after each update, with the means of all replicas."""

    def _should_stop(self, means: Mapping[str, Tensor]) -> Tensor:
        """Whether to skip the remaining updates of this call."""
        return tf.constant(False)

    def _prepare(self, windows: Batch, rng: np.random.Generator) -> Batch:
        """Adds what the losses need beside the data, such as noise."""
        return windows

    def _survey(self, steps: Mapping[str, Any], real: np.ndarray, normalize: bool) -> None:
        """Sees a dataset before training on it. `normalize`: the policy has no statistics yet."""
        if normalize:
            self.policy._network.normalizer.update(steps, real)

    def _online(self, run: OnlineRun) -> Any:
        """An object whose `iterate` collects and learns once; see `OnlineRun`."""
        raise NotImplementedError

    # What algorithms share.

    def _learn(
        self,
        windows: Batch,
        rows: np.ndarray,
        rng: np.random.Generator,
        burn_in: int | None,
        **controls: float,
    ) -> tuple[np.ndarray, np.ndarray]:
        """`Updater.update` on windows that may begin with burn-in."""
        return self._updater.update(self._ready(windows, rng, burn_in), rows, **controls)

    def _measure(self, windows: Batch, burn_in: int | None) -> np.ndarray:
        ready = self._ready(windows, np.random.default_rng(0), burn_in)
        return self._updater.measure(ready, np.arange(len(windows["mask"])), **self._controls())

    def _ready(self, windows: Batch, rng: np.random.Generator, burn_in: int | None) -> Batch:
        names = ["actions", "mask", "loss_mask", "state", "weights", *self._fields]
        used = self.policy._interface.select(windows) | {
            name: windows[name] for name in names if name in windows
        }
        return self._prepare(batches.split_burn_in(used, burn_in), rng)

    def _own_batch(self, batch: Mapping[str, Any]) -> Batch:
        checked = batches.checked_batch(self.policy._network.gate, batch, self._fields)
        if batch.get("state") is not None:
            size = self.policy._network.state_size
            checked["state"] = inputs.checked_state(batch["state"], size, checked).numpy()
        return self._shapes.fit(checked)

    def _unroll(self, network: Network, batch: Batch) -> Unrolled:
        """The network's outputs on a batch, after its burn-in."""
        state = batch.get("state")
        if "burn_in" in batch:
            state = tf.stop_gradient(network.forward(batch["burn_in"], state).state)
        return network.forward(batch, state)

    def _rng(self, *stream: int) -> np.random.Generator:
        """A generator that follows from the seed and the counters, which checkpoints hold."""
        counters = [
            int(variable.numpy()) for variable in (self._seed, self._env_steps, self.optimizer.iterations)
        ]
        return np.random.default_rng([*counters, *stream])

    def _rate(self, done: float) -> float:
        """The learning rate's factor when this share of the call is done."""
        return SCHEDULES[self._settings["learning_rate_schedule"]](min(done, 1.0))

    def _counter(self, start: int = 0) -> keras.Variable:
        value = np.array(start, np.int64)
        return self.add_weight(shape=(), initializer=lambda *_, **__: value, dtype="int64", trainable=False)

    def _check_source(self, source: Any, logs: bool) -> None:
        if ("logs" if logs else "envs") not in self._learns_from:
            remedy = (
                "Use BC, MARWIL, SAC or R2D2 for logs" if logs else "Pass `Episodes`, or use PPO, SAC or R2D2"
            )
            raise TypeError(
                f"{type(self).__name__} learns from {self._learns_from[0]}, got {source!r:.80}. {remedy}."
            )


class _Settings:
    """A learner's constructor arguments, held where Keras does not track them."""

    def __init__(self, values: dict[str, Any]):
        self.values = values

    def __getitem__(self, name: str) -> Any:
        return self.values[name]
