"""Keras' stock `fit`, `evaluate` and `predict` on a policy: behaviour cloning on padded arrays."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfrnnpolicy import losses
from tfrnnpolicy._internal import framework, tensors, trees
from tfrnnpolicy._internal.storable import Storable
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy.data.batch import SEEN, Arrays
from tfrnnpolicy.distributions import ActionDistribution, Categorical, Chain, Joint
from tfrnnpolicy.encoders.normalizer import RealSteps
from tfrnnpolicy.network import inputs
from tfrnnpolicy.network.network import Network, Unrolled
from tfrnnpolicy.network.review import warn_of_troubles
from tfrnnpolicy.network.user_batches import checked_batch
from tfrnnpolicy.policy import class_weights
from tfrnnpolicy.policy.adapting import named
from tfrnnpolicy.spaces import dense
from tfrnnpolicy.spaces.interface import FLAG, REWARD

# AutoGraph has nothing to convert here, and would spend seconds finding that out in a user's `tf.function`.
plain: Callable[[Any], Any] = tf.autograph.experimental.do_not_convert


def prediction(distribution: ActionDistribution, *, logits: bool = False) -> Tree:
    """What Keras' losses and metrics get as `y_pred`, in the structure of the action.

    A discrete part gives each choice's probability, `[..., n]`, or with `logits` its logarithm. A continuous
    part gives its greedy action.
    """
    if isinstance(distribution, Chain):
        distribution = distribution.given(distribution.mode())
    if isinstance(distribution, Joint):
        return tf.nest.map_structure(lambda part: prediction(part, logits=logits), distribution.parts)
    if not isinstance(distribution, Categorical):
        return distribution.mode()
    if logits:
        return tf.where(distribution.allowed(), distribution.log_probs(), -1e9)
    return distribution.probs_parameter()


def target(distribution: ActionDistribution, actions: Tree) -> Tree:
    """The `y_true` that goes with `prediction`: the actions, with choices counted from 0."""
    if isinstance(distribution, Joint):
        return tf.nest.map_structure(target, distribution.parts, actions, check_types=False)
    return actions - distribution.start if isinstance(distribution, Categorical) else actions


class Supervised(Storable):
    """The part of `Policy` that Keras' own training loop calls.

    `x` is observations `[N, T, ...]`, or a dict of `observations` and any other argument of `unroll`, such as
    `seq_lens`. `y` is actions `[N, T, ...]`. Each row starts an episode, unless `x` has `is_first` or
    `state`.
    """

    network: Network

    def __init__(self, name: str | None):
        super().__init__(name)
        self._trained = self.add_weight(shape=(), initializer="zeros", trainable=False)

    @property
    def is_trained(self) -> bool:
        """Whether `fit`, its own or a learner's, has ever updated it."""
        return bool(self._trained.numpy())

    def mark_trained(self) -> None:
        """Sets `is_trained`, for a training loop of your own. Learners then keep what the policy knows."""
        self._trained.assign(1.0)

    def prepare_for(self, data: Iterable[RealSteps]) -> None:
        """Takes from fixed data the statistics that it lacks. Those it has must not shift under it."""
        normalizer = self.network.normalizer
        normalizer.adapt(data, observations=normalizer.is_fresh, actions=not self.is_trained)

    def fit(self, x: Any = None, y: Any = None, *args: Any, **options: Any) -> keras.callbacks.History:
        """Keras' `fit`, after setting any statistics that the policy lacks. By default it clones `y`."""
        if type(self).train_step is not Supervised.train_step:
            return super().fit(x, y, *args, **options)
        self._check_compiled("fit")
        given = self._arguments(keras.Model.fit, x, y, args, options)
        if given.get("validation_data") is not None and isinstance(given["validation_data"], list | tuple):
            *held_out, weights = keras.utils.unpack_x_y_sample_weight(tuple(given["validation_data"]))
            arrays = self._as_arrays(*class_weights.with_target(*held_out), weights)
            given["validation_data"] = keras.utils.pack_x_y_sample_weight(*arrays)
        warn_of_troubles(self.network)
        batches = self._checked_data(given["x"], given["y"], given.get("steps_per_epoch"))
        self.prepare_for(batches)
        for _ in batches:  # the values are checked even where no statistic needs them
            pass
        if given.get("class_weight"):
            given = class_weights.as_sample_weights(self.network.interface, given)
        return super().fit(**given)

    def evaluate(self, x: Any = None, y: Any = None, *args: Any, **options: Any) -> Any:
        """Keras' `evaluate`: the loss and the metrics on real steps. To play an env, use `trp.evaluate`."""
        if type(self).test_step is not Supervised.test_step:
            return super().evaluate(x, y, *args, **options)
        self._check_compiled("evaluate")
        return super().evaluate(**self._arguments(keras.Model.evaluate, x, y, args, options))

    def predict(self, x: Any, *args: Any, **options: Any) -> Tree:
        """Greedy actions `[N, T, ...]`, in the action space's dtypes. On padded steps they mean nothing."""
        if type(self).predict_step is not Supervised.predict_step:
            return super().predict(x, *args, **options)
        found = super().predict(self._as_arrays(x, None, None)[0], *args, **options)
        padded = tf.nest.map_structure(
            lambda a: a.to_tensor() if isinstance(a, tf.RaggedTensor) else a, found
        )
        return dense.to_space_dtypes(self.network.interface.action, padded)

    @plain
    def train_step(self, data: Any) -> dict[str, Tensor]:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        variables = self.trainable_variables
        with tf.GradientTape() as tape:
            outputs = self.unroll_episodes(x, y)
            loss = self.compute_loss(x, y, outputs, sample_weight)
            scaled = self.optimizer.scale_loss(loss * _replica_weight(self._counted_steps(x, y, outputs)))
        if not self.optimizer.built:
            self.optimizer.build(variables)
        pairs = list(zip(tape.gradient(scaled, variables), variables))
        if hasattr(getattr(self.optimizer, "inner_optimizer", self.optimizer), "optimizers"):
            # A `MultiOptimizer` insists on a gradient for every variable.
            pairs = [(tf.zeros_like(v) if gradient is None else gradient, v) for gradient, v in pairs]
        self.optimizer.apply_gradients([pair for pair in pairs if pair[0] is not None])
        self.mark_trained()
        return self._logs(loss, x, y, outputs, sample_weight)

    @plain
    def test_step(self, data: Any) -> dict[str, Tensor]:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        outputs = self.unroll_episodes(x, y)
        loss = self.compute_loss(x, y, outputs, sample_weight, training=False)
        return self._logs(loss, x, y, outputs, sample_weight)

    @plain
    def predict_step(self, data: Any) -> Tree:
        x, y, _ = keras.utils.unpack_x_y_sample_weight(data)
        return self.unroll_episodes(x, y).distribution.mode()

    @plain
    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Tensor:
        """The mean over real steps of the compiled loss, or else of `-log_prob(y)`, plus the layers' losses.

        `y_pred` is what `unroll` gives.
        """
        if not isinstance(y_pred, Unrolled):
            return super().compute_loss(x, y, y_pred, sample_weight, training)
        actions, counted, weights = self._targets(x, y, y_pred, sample_weight)
        if self.loss is None:
            cloning = losses.cloning(y_pred.distribution, actions, counted)
            mean = losses.masked_mean(cloning if weights is None else cloning * weights, counted)
            return (mean + sum(self.losses)) / _replicas()  # as Keras scales a compiled loss
        configs = [loss.get_config() for loss in keras.tree.flatten(self.loss) if hasattr(loss, "get_config")]
        wants_logits = any(config.get("from_logits") for config in configs)
        distribution = y_pred.distribution.given(actions)
        per_step = (target(distribution, actions), prediction(distribution, logits=wants_logits), weights)
        return super().compute_loss(x, *_only(counted, per_step), training)

    @plain
    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> dict[str, Tensor]:
        """Updates the compiled metrics on real steps. `y_pred` is what `unroll` gives."""
        if not isinstance(y_pred, Unrolled):
            return super().compute_metrics(x, y, y_pred, sample_weight)
        actions, counted, weights = self._targets(x, y, y_pred, sample_weight)
        distribution = y_pred.distribution.given(actions)
        per_step = (target(distribution, actions), prediction(distribution), weights)
        return super().compute_metrics(x, *_only(counted, per_step))

    @plain
    def unroll_episodes(self, x: Any, y: Any = None) -> Unrolled:
        """`unroll` on `x` as `fit` takes it. A missing `previous_action` is taken from the actions, `y`."""
        given, gate = self._named(x, y), self.network.gate
        seen = {name: given.get(name) for name in SEEN}
        state, mask = given.get("state"), given.get("mask")
        seq_lens = given.get("seq_lens") if mask is None else None
        starts = seen["is_first"] is None and state is None
        batch = inputs.sequences(gate, seen, seq_lens, mask, given.get("loss_mask"), starts=starts)
        if state is not None:
            state = inputs.checked_state(state, self.network.state_size, batch)
        return self.network.forward(gate(batch), state)

    def _named(self, x: Any, y: Any) -> dict[str, Any]:
        """`x` and `y` as one dict like a learner's batch."""
        interface = self.network.interface
        given = named(interface, x)
        if y is not None:
            given["actions"] = y
        if interface.takes_previous_action and "previous_action" not in given and "actions" in given:
            actions = inputs.to_dense(interface.action, given["actions"], 2, [])
            given["previous_action"] = trees.map_tree(_shifted, actions, self.network.gate.padding_action())
        return given

    def _targets(self, x: Any, y: Any, outputs: Unrolled, sample_weight: Any) -> tuple[Tree, Tensor, Tensor]:
        """Gated actions, the steps that count, and their weights or None; each `[B, T, ...]`."""
        given = self._named(x, y)
        if "actions" not in given:
            raise ValueError("`y` is missing: expected the actions to learn from, [N, T, ...].")
        counted = outputs.mask
        if given.get("loss_mask") is not None:
            counted &= tf.cast(given["loss_mask"], tf.bool)
        fields = {"actions": inputs.to_dense(self.network.interface.action, given["actions"], 2, [])}
        for actions in trees.flatten(fields["actions"]):
            if not counted.shape.is_compatible_with(actions.shape[:2]):
                raise ValueError(f"`y` has the leading axes {actions.shape[:2]}: expected {counted.shape}.")
        if sample_weight is not None:
            ragged = isinstance(sample_weight, tf.RaggedTensor)
            weights = tf.cast(sample_weight.to_tensor() if ragged else sample_weight, tf.float32)
            per_row = tf.reshape(weights, [tf.shape(weights)[0], -1])  # from [B] or [B, T]
            fields["weights"] = tf.broadcast_to(per_row, tensors.shape(counted))
        fields = trees.map_tree(tf.convert_to_tensor, fields)
        gated = self.network.gate({**fields, "mask": counted, "is_first": counted})
        return gated["actions"], counted, gated.get("weights")

    def _counted_steps(self, x: Any, y: Any, outputs: Unrolled) -> Tensor:
        return tf.reduce_sum(tf.cast(self._targets(x, y, outputs, None)[1], tf.float32))

    def _logs(self, loss: Tensor, x: Any, y: Any, outputs: Unrolled, sample_weight: Any) -> dict[str, Tensor]:
        tracker = next(metric for metric in self.metrics if metric.name == "loss")
        tracker.update_state(loss * _replicas(), sample_weight=self._counted_steps(x, y, outputs))
        return self.compute_metrics(x, y, outputs, sample_weight)

    def _symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        """Under a strategy, Keras calls this to make the variables that a replica may not make.

        Keras' own would run the policy on symbolic tensors, which can hold no distribution.
        """
        if self.optimizer is None or type(self).train_step is not Supervised.train_step:
            super()._symbolic_build(iterator, data_batch)
            return
        if not self.optimizer.built:
            self.optimizer.build(self.trainable_variables)
        distribution = self.network.unroll(self.network.gate.padding_batch(1, 2)).distribution
        actions = distribution.mode()
        given = distribution.given(actions)
        framework.build_metrics(
            self, *_only(tf.ones([1, 2], tf.bool), (target(given, actions), prediction(given)))
        )

    def _check_compiled(self, method: str) -> None:
        if not self.compiled:
            raise ValueError(
                f"Call `policy.compile(optimizer)` before `policy.{method}(x, y)`. For an env or `Episodes`, "
                "use a learner such as `PPO(policy)` or `BC(policy)`, or `trp.evaluate(policy, env)`."
            )

    def _arguments(
        self, method: Callable[..., Any], x: Any, y: Any, args: tuple[Any, ...], options: dict[str, Any]
    ) -> dict[str, Any]:
        """The arguments of Keras' `fit` or `evaluate` by name, with the data as arrays."""
        names = list(inspect.signature(method).parameters)[3:]
        given = dict(zip(names, args), **options)
        x, y, weights = self._as_arrays(*class_weights.with_target(x, y), given.get("sample_weight"))
        return given | {"x": x, "y": y, "sample_weight": weights}

    def _as_arrays(self, x: Any, y: Any, sample_weight: Any) -> tuple[Any, Any, Any]:
        """Pads nested lists, which Keras would take for several inputs, and refuses what is no data."""
        if isinstance(x, str) or callable(x) or hasattr(x, "observation_space"):
            raise TypeError(
                f"`x`: expected observations [N, T, ...] or a dataset, got {x!r:.80}. For an env or "
                "`Episodes`, use a learner such as `PPO(policy)` or `BC(policy)`, or `trp.evaluate(policy, "
                "env)`."
            )
        if isinstance(x, Mapping):
            x = {key: np.asarray(part) if key == "seq_lens" else part for key, part in x.items()}
        interface = self.network.interface
        if _holds_lists(x):
            given = self._named(x, y)
            seen = {name: given.get(name) for name in SEEN}
            x = inputs.sequences(self.network.gate, seen, *map(given.get, ("seq_lens", "mask", "loss_mask")))
            if seen["is_first"] is None:
                del x["is_first"]
            for name, spec in (("actions", interface.action), ("loss_mask", FLAG)):
                if given.get(name) is not None:
                    x[name] = inputs.to_dense(spec, given[name], 2, [])
            if given.get("state") is not None:
                x["state"] = np.asarray(given["state"], np.float32)
        if _holds_lists(y):
            y = inputs.to_dense(interface.action, y, 2, [])
        if isinstance(sample_weight, list):
            sample_weight = inputs.to_dense(REWARD, sample_weight, 1 + np.ndim(sample_weight[0]), [])
        return x, y, sample_weight

    def _checked_data(self, x: Any, y: Any, steps: int | None) -> Iterator[RealSteps]:
        """One pass over what `fit` was given. An iterator has only one, and is left alone."""
        if isinstance(x, Iterator):
            return
        is_dataset = isinstance(x, tf.data.Dataset | keras.utils.PyDataset)
        for data in itertools.islice(x, steps) if is_dataset else [(x, y)]:
            given = self._named(*keras.utils.unpack_x_y_sample_weight(data)[:2])
            if "actions" not in given:
                raise ValueError("`y` is missing: expected the actions to learn from, [N, T, ...].")
            batch: Arrays = checked_batch(self.network.gate, given, ())
            yield inputs.for_statistics(batch), batch["loss_mask"]


def _holds_lists(data: Any) -> bool:
    if isinstance(data, Mapping | tuple):
        return any(map(_holds_lists, data.values() if isinstance(data, Mapping) else data))
    return isinstance(data, list)


def _shifted(actions: Tensor, first: np.ndarray) -> Tensor:
    """Each step's previous action, `[B, T, ...]`. The first step gets `first`, and so not its own label."""
    start = tf.zeros_like(actions[:, :1]) + tf.cast(first, actions.dtype)
    return tf.concat([start, actions[:, :-1]], 1)


def _replicas() -> int:
    return tf.distribute.get_strategy().num_replicas_in_sync


def _replica_weight(steps: Tensor) -> Tensor:
    """This replica's steps over the replicas' mean, by which their summed gradient weighs all steps alike."""
    if _replicas() == 1:
        return 1.0
    return tf.math.divide_no_nan(steps, tf.distribute.get_replica_context().all_reduce("mean", steps))


def _only(counted: Tensor, per_step: Tree) -> Tree:
    """The counted steps of arrays `[B, T, ...]`, as `[steps, ...]`."""
    return trees.map_tree(lambda tensor: tf.boolean_mask(tensor, counted), per_step)
