"""What a learner is: its settings, the methods that an algorithm defines, and one update on one batch.

`fit.py` adds the training loop, and `updates.py` compiles the steps. Nothing here knows of either.
"""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NoReturn, Self

import keras
import numpy as np
import tensorflow as tf

from tfrnnpolicy._internal import checks, files, framework, tensors, trees
from tfrnnpolicy._internal.cluster import Cluster
from tfrnnpolicy._internal.compiled import Mode
from tfrnnpolicy._internal.shapes import ShapeBuckets
from tfrnnpolicy._internal.storable import Storable
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy.data.batch import BURN_IN_STEPS, Arrays, Batch
from tfrnnpolicy.envs.env_batch import EnvBatch
from tfrnnpolicy.network import inputs
from tfrnnpolicy.network.network import Unrolled
from tfrnnpolicy.network.user_batches import checked_batch
from tfrnnpolicy.policy.policy import Policy
from tfrnnpolicy.policy.supervised import prediction, target
from tfrnnpolicy.training import optimizers
from tfrnnpolicy.training.fine_tuning import FineTuning
from tfrnnpolicy.training.layer_losses import layer_losses
from tfrnnpolicy.training.metrics import PRIORITIES, TensorMetrics
from tfrnnpolicy.training.minibatches import padded_to
from tfrnnpolicy.training.objective import Losses, Objective
from tfrnnpolicy.training.optimizers import Gradients
from tfrnnpolicy.training.settings import SCHEDULES, LearningRate, Number, Setting, SettingValues


@dataclasses.dataclass
class Internals:
    """What the training code needs of a learner, beyond its public names. `internals_of` gives it.

    Attributes:
        settings: The values of the learner's settings.
        cluster: The workers and replicas of its strategy.
        seed: An int64 weight, from which all of training's random numbers follow.
        env_steps: An int64 weight that counts the env steps trained on.
        fine_tuning: Whether the policy came to the learner's first env already trained.
        envs: The envs that `fit` is playing, if it is.
        is_on_envs: Whether the present batches come from envs, in `fit` or in `evaluate`.
        mode: How the steps are compiled.
        metrics: Those that `compile` was given.
        env_budget: The `env_steps` of an off-policy learner's latest call to `fit` on envs.
        default_rate: The learning rate that the algorithm chose for itself, if it did.
        has_default_optimizer: Whether the learner made its optimiser itself.
        optimized_variables: Those that the optimiser was built for.
    """

    settings: SettingValues
    cluster: Cluster
    seed: keras.Variable
    env_steps: keras.Variable
    fine_tuning: FineTuning
    envs: EnvBatch | None = None
    is_on_envs: bool = False
    mode: Mode = "auto"
    metrics: Sequence[keras.metrics.Metric | str] | None = None
    env_budget: int = 0
    default_rate: float | None = None
    has_default_optimizer: bool = True
    optimized_variables: Sequence[keras.Variable] = ()

    @contextlib.contextmanager
    def on_envs(self, envs: EnvBatch | None) -> Iterator[None]:
        """Sets `is_on_envs` and `envs` for the length of a block."""
        before = self.is_on_envs, self.envs
        self.is_on_envs, self.envs = True, envs
        try:
            yield
        finally:
            self.is_on_envs, self.envs = before


class LearnerBase(Storable):
    """All of `Learner` but `fit` and the methods like it. `Learner` describes the attributes."""

    batch_fields: Collection[str] = ()
    lookahead: int = 0
    reads_previous_action: bool = False
    default_updates: int = 1500
    cuts_long_episodes: bool = False
    learns_from: ClassVar[Sequence[str]] = ("logs",)
    default_num_envs: int = 8
    plays_greedily: bool = False

    learning_rate = LearningRate.number(0)
    learning_rate_schedule = Setting.choice(SCHEDULES)
    max_gradient_norm = Setting.number(1e-12, optional=True)

    def __init__(
        self,
        policy: Policy,
        *,
        learning_rate: Number = 3e-3,
        learning_rate_schedule: str = "cosine",
        max_gradient_norm: Number | None = 1.0,
        name: str | None = None,
    ):
        super().__init__(name)
        if not isinstance(policy, Policy):
            raise TypeError(
                f"`policy`: expected a tfrnnpolicy Policy, such as an LSTMPolicy, got {policy!r:.80}."
            )
        if policy.distribute_strategy is not self.distribute_strategy:
            raise ValueError("Make the policy and its learner under the same `strategy.scope()`.")
        self.policy = policy
        self._fine_tuning = FineTuning()
        self._internals = Internals(
            SettingValues(lambda: int(self.optimizer.iterations.numpy()) if self.compiled else 0),
            Cluster(self.distribute_strategy),
            seed=self._counter(checks.seed(None)),
            env_steps=self._counter(0),
            fine_tuning=self._fine_tuning,
        )
        self._shapes = ShapeBuckets()
        self.learning_rate = learning_rate
        self.learning_rate_schedule = learning_rate_schedule
        self.max_gradient_norm = max_gradient_norm
        self._compile(None, "auto", None)
        self.built = True

    @property
    def envs(self) -> EnvBatch | None:
        return self._internals.envs

    @property
    def env_steps(self) -> int:
        """The real transitions that the learner has trained on, over all calls to `fit` and all workers."""
        return int(tensors.read(self._internals.env_steps))

    # What an algorithm may define.

    def compute_losses(self, batch: Batch, outputs: Unrolled) -> Losses:
        """The terms to minimise and to log. It is traced, so branch on tensors with `tf.where` or `tf.cond`.

        Args:
            batch: Gated tensors `[B, T, ...]`.
            outputs: The policy's outputs on it, after any burn-in.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `compute_losses(batch, outputs)`.")

    def prepare_batch(self, arrays: Arrays, rng: np.random.Generator) -> Arrays:
        """Adds fields of its own to NumPy sequences `[W, T, ...]`, before the updates that draw on them."""
        return arrays

    def observe(self, steps: Mapping[str, Tree], real: np.ndarray) -> None:
        """Sees NumPy steps before it first learns from them, for statistics. Count those that are `real`."""

    def before_updates(self, batch: Batch) -> dict[str, Tensor]:
        """More fields `[W, T, ...]`, computed in the graph from all the sequences of one compiled call."""
        return {}

    def after_update(self, logs: TensorMetrics) -> None:
        """Runs in the graph after each update that was applied, with its metrics over all replicas."""

    def should_stop(self, logs: TensorMetrics) -> Tensor:
        """Whether to skip the remaining updates on these data, as PPO does once its KL is too large."""
        return False

    def learning_rate_factor(self, progress: float) -> float:
        """What multiplies the learning rate once this share of a call to `fit` is done."""
        if self._internals.settings.is_scheduled("learning_rate"):
            return 1.0
        return SCHEDULES[self.learning_rate_schedule](progress)

    def default_optimizer(self, learning_rate: float) -> keras.optimizers.Optimizer:
        """The optimiser that is used unless `compile` is given another."""
        return keras.optimizers.Adam(learning_rate, epsilon=1e-6)

    def chosen_settings(self) -> str:
        """What the learner chose by itself, for `fit` to print."""
        return ""

    @property
    def progress(self) -> float:
        """The share of the present call to `fit` that is done. Read it outside the graph."""
        return self._internals.settings.progress

    # Keras' steps.

    def train_step(self, batch: Batch) -> TensorMetrics:
        """Makes one update, and returns its metrics as scalars. It is traced, like `compute_losses`."""
        gradients, logs = self.compute_gradients(batch)
        return logs | self.apply_gradients(gradients)

    def test_step(self, batch: Batch) -> TensorMetrics:
        """The metrics of a batch, without an update."""
        return self._objectives(batch)[1]

    def compute_gradients(self, batch: Batch) -> tuple[Gradients, TensorMetrics]:
        """A list of `(gradient, variable)` pairs for each objective, and the metrics."""
        with tf.GradientTape(persistent=True) as tape:
            objectives, logs = self._objectives(batch)
            scaled = [self.optimizer.scale_loss(objective.value) for objective in objectives]
        gradients = []
        for loss, (_, only) in zip(scaled, objectives):
            variables = self.trainable_variables if only is None else [v for v in only if v.trainable]
            pairs = zip(tape.gradient(loss, variables), variables)
            group = [(tf.convert_to_tensor(gradient), v) for gradient, v in pairs if gradient is not None]
            if group:
                gradients.append(group)
        if not gradients:
            raise ValueError(
                "No trainable weight has a gradient. `compute_losses` must add a term whose weight is not 0, "
                "and that is computed from `outputs` or from the learner's own layers in TensorFlow ops."
            )
        return gradients, logs

    def apply_gradients(self, gradients: Gradients) -> TensorMetrics:
        """Clips what `compute_gradients` gave, and applies it if it is finite. Logs `gradient_norm`."""
        known = self._internals.optimized_variables
        norm = optimizers.clip_and_apply(self.optimizer, gradients, self.max_gradient_norm, known)
        return {"gradient_norm": norm}

    def check_batch(self, batch: Mapping[str, Any]) -> Arrays:
        """A user's batch as checked, dense NumPy arrays, padded to one of a few shapes."""
        net = self.policy.network
        checked = checked_batch(net.gate, batch, self.batch_fields)
        if batch.get("state") is not None:
            checked["state"] = np.asarray(inputs.checked_state(batch["state"], net.state_size, checked))
        if batch.get(BURN_IN_STEPS) is not None:
            checked[BURN_IN_STEPS] = np.asarray(batch[BURN_IN_STEPS], np.int32)
        return padded_to(checked, *self._shapes.holding(*checked["mask"].shape))

    def compile(
        self,
        optimizer: Any = None,
        *,
        metrics: Sequence[Any] | None = None,
        run_eagerly: bool = False,
        jit_compile: bool | str = "auto",
        **others: Any,
    ) -> None:
        """Optional: sets how updates are made. It starts the optimiser afresh.

        Args:
            optimizer: A Keras optimiser or its name; by default `default_optimizer` at the learner's
                `learning_rate`.
            metrics: Keras metrics, over real steps. They compare the batch's actions with each choice's
                probability, or with the greedy action where that is continuous.
            run_eagerly: Whether to run without graphs, for debugging.
            jit_compile: Whether to use XLA. "auto" does, unless it cannot compile one of your layers or would
                be slower, as it is for convolutions on a CPU.
        """
        if others:
            raise TypeError(
                f"A learner's `compile` does not take `{next(iter(others))}`. For a loss of your own, "
                "override `compute_losses`; for a stock Keras loss, use `policy.compile` and `policy.fit`."
            )
        checks.one_of("jit_compile", jit_compile, ["auto", True, False])
        if metrics and self._internals.cluster.replicas > 1:
            raise ValueError(
                "`metrics` cannot be summed over replicas. Log the number as a loss term of weight 0."
            )
        mode: Mode = "auto" if jit_compile == "auto" else "xla" if jit_compile else "graph"
        self._build_layers()
        self._compile(optimizer, "eager" if run_eagerly else mode, metrics)
        if metrics:
            batch = example_batch(self)
            self._update_metrics(batch, self.policy.network.unroll(batch))
            self.reset_metrics()

    def compute_loss(self, *_: Any, **__: Any) -> NoReturn:
        """Not called: a learner's loss is a number for each step. Override `compute_losses`."""
        raise NotImplementedError(_USE_COMPUTE_LOSSES)

    def predict(self, *_: Any, **__: Any) -> NoReturn:
        """Not a learner's job: it names the policy's methods that do it."""
        raise NotImplementedError(
            "A learner only trains. Use its `.policy`: `predict` or `unroll` for sequences, `act` for one "
            "step, and `export` for serving."
        )

    __call__ = call = export = predict_on_batch = predict_step = predict

    # Saving.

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

    @property
    def _reads_costs(self) -> bool:
        return False

    @property
    def _has_default_rate(self) -> bool:
        """True in a learner whose default rate depends on the source. It is then stored as None."""
        return False

    def get_config(self) -> dict[str, Any]:
        config = {**super().get_config(), "policy": keras.saving.serialize_keras_object(self.policy)}
        config |= self._internals.settings.config()
        if self._has_default_rate:
            config["learning_rate"] = None
        overridden = type(self).get_config is not LearnerBase.get_config
        for name in [] if overridden else _constructor_names(type(self)) - config.keys():
            if not hasattr(self, name):
                raise NotImplementedError(
                    f"{type(self).__name__} cannot be saved, since its argument `{name}` is not kept. Store "
                    f"it as `self.{name}`, or override `get_config`."
                )
            config[name] = keras.saving.serialize_keras_object(getattr(self, name))
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        config = cls._checked_config(config)
        options = {k: keras.saving.deserialize_keras_object(v, custom_objects) for k, v in config.items()}
        # A subclass may choose settings itself, and not take them.
        taken = _constructor_names(cls)
        others = [
            name for name in options if name not in taken and isinstance(getattr(cls, name, None), Setting)
        ]
        later = {name: options.pop(name) for name in others}
        if "name" not in taken:
            del options["name"]
        learner = cls(options.pop("policy"), **options)
        for name, value in later.items():
            if (name, value) != ("learning_rate", None):
                setattr(learner, name, value)
        learner._ensure_built()
        return learner

    def get_compile_config(self) -> dict[str, Any]:
        mode = self._internals.mode
        config = {
            "optimizer": self.optimizer,
            "metrics": self._internals.metrics,
            "run_eagerly": mode == "eager",
            "jit_compile": {"xla": True, "graph": False}.get(mode, "auto"),
        }
        return keras.saving.serialize_keras_object(config)

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))

    def _compile(self, optimizer: Any, mode: Mode, metrics: Sequence[Any] | None) -> None:
        internals, strategy = self._internals, framework.strategy_of(self)
        is_made_by_user = not isinstance(optimizer, str | None)
        if strategy and is_made_by_user and framework.strategy_of(optimizer) is not strategy:
            raise ValueError("Make the optimiser under the same `strategy.scope()` as its learner.")
        with self._scope():
            keeps_default = self.compiled and optimizer is self.optimizer and internals.has_default_optimizer
            internals.has_default_optimizer = optimizer is None or keeps_default
            if optimizer is None:
                optimizer = self.default_optimizer(self._internals.settings.read("learning_rate"))
            # Weighted, so that padding can be left out by a weight of 0.
            Storable.compile(
                self,
                optimizer,
                weighted_metrics=list(metrics) if metrics else None,
                run_eagerly=mode == "eager",
                jit_compile=False,
                auto_scale_loss=False,
            )
            if not self.optimizer.built:
                self.optimizer.build(self.trainable_variables)
        internals.mode, internals.metrics = mode, metrics
        internals.optimized_variables = list(self.trainable_variables)

    def _ensure_built(self) -> None:
        """Builds the layers that a subclass made after this constructor, and tells the optimiser of them."""
        self._build_layers()
        internals = self._internals
        known = set(map(id, internals.optimized_variables))
        has_new = any(id(variable) not in known for variable in self.trainable_variables)
        if has_new and internals.has_default_optimizer and not self.optimizer.iterations.numpy():
            rate = optimizers.learning_rate(self.optimizer)
            self._compile(None, internals.mode, internals.metrics)
            self.optimizer.learning_rate = rate

    def _build_layers(self) -> None:
        """Runs the losses once on made-up data, if any of the learner's own layers has no weights yet."""

        def unbuilt() -> list[keras.layers.Layer]:
            return [layer for layer in self.layers if not layer.built]

        if unbuilt() and type(self).compute_losses is not LearnerBase.compute_losses:
            with self._scope():
                batch = example_batch(self)
                self.compute_losses(batch, self.policy.network.unroll(batch))
        if unbuilt() and type(self).train_step is not LearnerBase.train_step:
            raise ValueError(
                f"The layer {unbuilt()[0].name!r} is not built, and `compute_losses` does not call it. Build "
                "it in the constructor, with `layer.build(input_shape)`, so that the optimiser knows its "
                "weights."
            )

    def _check_overrides(self) -> None:
        if type(self).compute_loss is not LearnerBase.compute_loss:
            raise TypeError(f"{type(self).__name__} overrides `compute_loss`. {_USE_COMPUTE_LOSSES}")
        if type(self).train_step is not LearnerBase.train_step and self._internals.cluster.replicas > 1:
            raise TypeError(
                f"{type(self).__name__} overrides `train_step`, which cannot be split among replicas. "
                "Override `compute_losses`, `compute_gradients` or `apply_gradients` instead."
            )

    def _objectives(self, batch: Batch) -> tuple[list[Objective], TensorMetrics]:
        outputs = self.policy.network.unroll(batch)
        losses = self.compute_losses(batch, outputs)
        if not isinstance(losses, Losses):
            raise TypeError(
                f"`compute_losses` returned {losses!r:.80}: expected `Losses().add(name, values)`, with "
                "values of shape [B, T]."
            )
        objectives, logs = losses.reduce(batch["loss_mask"], layer_losses(self))
        if self._internals.metrics:
            self._update_metrics(batch, outputs)
        return objectives, logs if losses.priorities is None else {**logs, PRIORITIES: losses.priorities}

    def _update_metrics(self, batch: Batch, outputs: Unrolled) -> None:
        def steps(tree: Any) -> Any:
            return tf.nest.map_structure(lambda x: tf.reshape(x, [-1, *x.shape[2:]]), tree)

        distribution = outputs.distribution.given(batch["actions"])
        actions, predicted = target(distribution, batch["actions"]), prediction(distribution)
        self.compute_metrics(
            None, steps(actions), steps(predicted), steps(tf.cast(batch["loss_mask"], tf.float32))
        )

    def _scope(self) -> contextlib.AbstractContextManager[Any]:
        strategy = framework.strategy_of(self)
        return strategy.scope() if strategy else contextlib.nullcontext()

    def _counter(self, start: int) -> keras.Variable:
        value = np.array(start, np.int64)
        return self.add_weight(shape=(), initializer=lambda *_, **__: value, dtype="int64", trainable=False)

    def _key_order(self) -> list[str]:
        return self.policy.network.interface.key_order


def internals_of(learner: LearnerBase) -> Internals:
    """The learner's private state, for the rest of `training/`."""
    return learner._internals  # noqa: SLF001


def reads_costs(learner: LearnerBase) -> bool:
    """Whether the learner's rollouts hold `costs`, from each step's `info["cost"]`."""
    return learner._reads_costs  # noqa: SLF001


def generator_for(learner: LearnerBase, *stream: int) -> np.random.Generator:
    """Random numbers that follow from the learner's seed and counters, which checkpoints hold."""
    internals = internals_of(learner)
    counters = (internals.seed, internals.env_steps, learner.optimizer.iterations)
    return np.random.default_rng([*(int(tensors.read(counter)) for counter in counters), *stream])


def example_batch(learner: LearnerBase) -> Batch:
    """A small batch of padding values, on which a step can run before there are data."""
    arrays = trees.map_tree(np.asarray, learner.policy.network.gate.padding_batch(2, 3))
    flags = np.zeros((2, 3), bool)
    arrays |= {"loss_mask": ~flags, "terminated": flags, "truncated": flags}
    arrays |= {"rewards": np.zeros((2, 3), np.float32), "previous_action": arrays["actions"]}
    prepared = learner.prepare_batch(_ZeroFilledBatch(arrays), np.random.default_rng(0))
    return _ZeroFilledBatch(trees.map_tree(tf.convert_to_tensor, prepared))


class _ZeroFilledBatch(Batch):
    """Gives zeros `[B, T]` for any field that only real data would hold."""

    def __missing__(self, name: str) -> np.ndarray:  # type: ignore[override]
        return np.zeros(self["mask"].shape, np.float32)


_USE_COMPUTE_LOSSES = (
    "A learner never calls that: override `compute_losses(batch, outputs)`, which gives `Losses`."
)


def _constructor_names(kind: type) -> set[str]:
    """The named arguments of a learner's constructor, and of its bases' as far as `**options` reach."""
    names: set[str] = set()
    for base in kind.__mro__:
        if "__init__" in vars(base):
            parameters = list(inspect.signature(vars(base)["__init__"]).parameters.values())[2:]
            names |= {one.name for one in parameters if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)}
            if all(one.kind != one.VAR_KEYWORD for one in parameters):
                break
    return names
