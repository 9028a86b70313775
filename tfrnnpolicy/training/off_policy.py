"""The base of learners that train on a replay, on logs, or on both."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import ClassVar

import keras
import numpy as np
import tensorflow as tf

from tfrnnpolicy import returns
from tfrnnpolicy._internal import framework, tensors
from tfrnnpolicy._internal.storable import refresh_constants
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy._internal.versions import AddedState
from tfrnnpolicy.data.batch import Arrays, Steps
from tfrnnpolicy.data.replay import Replay
from tfrnnpolicy.distributions import ActionDistribution
from tfrnnpolicy.encoders.normalizer import Normalizer
from tfrnnpolicy.envs.batch import EnvBatch
from tfrnnpolicy.network import copies, network
from tfrnnpolicy.policy.policy import Policy
from tfrnnpolicy.training.learner import Learner
from tfrnnpolicy.training.settings import Number, Setting
from tfrnnpolicy.training.sources.base import Cut, EnvOptions
from tfrnnpolicy.training.sources.replay import ReplaySource
from tfrnnpolicy.training.updates import TensorLogs

_Pairs = list[tuple[keras.Variable, keras.Variable]]


class RewardScale(AddedState):
    """One over the root mean square of the rewards that were not 0, so that rare rewards of 1 stay 1."""

    since_version = 2

    def __init__(self) -> None:
        super().__init__()
        self.adapts = self.add_state(1, in_older_files=0)
        self.totals = self.add_state([0, 0], dtype="float64")  # their count, and the sum of their squares
        self.factor = self.add_state(1)

    def update(self, rewards: np.ndarray) -> None:
        paid = rewards[rewards != 0].astype(np.float64)
        if len(paid) and tensors.read(self.adapts):
            count, squares = totals = tensors.read(self.totals) + [len(paid), np.square(paid).sum()]
            self.totals.value.assign(totals, read_value=False)
            self.factor.value.assign(np.float32(np.sqrt(count / squares)), read_value=False)


class OffPolicyLearner(Learner):
    """Learns from envs through a replay of sequences, and from logs. Define `compute_losses`.

    In its batches, `loss_mask` holds only the steps whose outcome is known, and `weights` are there if the
    replay is prioritised. On an env, `fit` defaults to 8 envs and 32 sequences of 32 steps, with 8 of
    burn-in.

    Args:
        policy: The policy to train.
        updates_per_step: Updates for each env step.
        replay_capacity: In env steps.
        warmup_steps: Env steps that the replay must have taken in, `prefill` included, before updates begin.
        discount: The discount per step.
        target_rate: The share of the way that target networks move in each update.
        behavior_weight: The weight of staying near the data's actions. By default 1 on logs and 0 on an env.
        scale_rewards: Whether `reward_scale` brings the rewards to a size of about 1.
        priority_exponent: 0 samples evenly; 1 in proportion to each sequence's `Losses.priorities`.
        importance_exponent: How fully importance weights make up for uneven sampling.
        checkpoint_replay: Whether checkpoints hold the replay. Without it, a resumed run warms up again.
        noise_horizon: The time steps for which exploration noise stays correlated, in the env where it lasts
            longest. Try 30 if rewards are too sparse for a random policy to find.
        overlap: Whether envs are stepped during the updates, with the weights from before those.
        learning_rate: As in `Learner`, like the remaining arguments.

    Attributes:
        stored_state: Whether sequences start from the memory that the policy had when it acted.
    """

    batch_fields = ("rewards", "terminated")
    lookahead = 1
    learns_from: ClassVar[Sequence[str]] = ("envs", "logs")
    stored_state = False

    updates_per_step = Setting.number(1e-9)
    replay_capacity = Setting.whole("env steps", fixed=True)
    warmup_steps = Setting.whole("env steps", 0)
    discount = Setting.number(0, 1)
    target_rate = Setting.number(0, 1)
    behavior_weight = Setting.number(0, optional=True)
    scale_rewards = Setting.flag()
    priority_exponent = Setting.number(0, 1)
    importance_exponent = Setting.number(0, 1)
    checkpoint_replay = Setting.flag()
    noise_horizon = Setting.whole("time steps")
    overlap = Setting.flag()

    def __init__(
        self,
        policy: Policy,
        *,
        updates_per_step: Number = 0.03125,
        replay_capacity: int = 200_000,
        warmup_steps: int = 1000,
        discount: Number = 0.99,
        target_rate: Number = 0.02,
        behavior_weight: Number | None = None,
        scale_rewards: bool = True,
        priority_exponent: Number = 0.0,
        importance_exponent: Number = 0.6,
        checkpoint_replay: bool = False,
        noise_horizon: int = 1,
        overlap: bool = False,
        learning_rate: Number = 1e-3,
        learning_rate_schedule: str = "constant",
        max_gradient_norm: Number | None = 10.0,
        name: str | None = None,
    ):
        super().__init__(
            policy,
            learning_rate=learning_rate,
            learning_rate_schedule=learning_rate_schedule,
            max_gradient_norm=max_gradient_norm,
            name=name,
        )
        if self._cluster.replicas > 1:
            raise ValueError(
                f"{type(self).__name__} trains on one replica, and this strategy has "
                f"{self._cluster.replicas}. Make it outside `strategy.scope()`, or use PPO, BC or MARWIL."
            )
        self.updates_per_step = updates_per_step
        self.replay_capacity = replay_capacity
        self.warmup_steps = warmup_steps
        self.discount = discount
        self.target_rate = target_rate
        self.behavior_weight = behavior_weight
        self.scale_rewards = scale_rewards
        self.priority_exponent = priority_exponent
        self.importance_exponent = importance_exponent
        self.checkpoint_replay = checkpoint_replay
        self.noise_horizon = noise_horizon
        self.overlap = overlap
        self._reward_scale = RewardScale()
        self._replay: Replay | None = None
        self._targets = _Targets()

    @property
    def reward_scale(self) -> Tensor:
        """What to multiply rewards by, so that their units do not matter."""
        return tf.convert_to_tensor(self._reward_scale.factor) if self.scale_rewards else tf.ones(())

    @property
    def cloning_weight(self) -> Tensor:
        """`behavior_weight`, or its default for what the learner is now being trained on."""
        return float(self.envs is None) if self.behavior_weight is None else self.behavior_weight

    def add_target(self, target: keras.layers.Layer, source: keras.layers.Layer) -> None:
        """Freezes `target`, and has it follow `source`, of the same design, at `target_rate`.

        Keep `target` as an attribute too, so that it is saved.
        """
        target.trainable = False
        self._targets.add(target, source)
        self._targets.catch_up()

    @staticmethod
    def explore(distribution: ActionDistribution, inputs: Mapping[str, Tensor]) -> Tree:
        """Picks actions `[N, 1, ...]` in the envs; by default it samples.

        Args:
            distribution: The policy's, with batch shape `[N, 1]`.
            inputs: `noise`, uniform numbers `[N, noise_size]`, and those of `exploration_inputs`.
        """
        return network.sample(distribution, inputs)

    def exploration_inputs(self, num_envs: int, warming_up: bool) -> Steps:
        """More inputs for `explore`, NumPy `[N]` each. `warming_up`: the policy knows nothing yet."""
        return {}

    def observe(self, steps: Mapping[str, Tree], real: np.ndarray) -> None:
        is_new = not tensors.read(self.optimizer.iterations)
        if is_new or self.envs is not None:
            self._reward_scale.update(steps["rewards"][real])
        if is_new:
            self._targets.catch_up()  # the policy may have been trained or loaded since the constructor

    def prepare_batch(self, arrays: Arrays, rng: np.random.Generator) -> Arrays:
        self._targets.share_statistics()
        return {**arrays, "loss_mask": returns.has_target(arrays)}

    def after_update(self, logs: TensorLogs) -> None:
        for target, source in self._targets.weights:
            if source.trainable:
                target.assign_add(tf.cast(self.target_rate, target.dtype) * (source - target))

    def _env_source(self, envs: EnvBatch, epochs: int | None, cut: Cut, options: EnvOptions) -> ReplaySource:
        source = ReplaySource(self._context(), self, self._replay, envs, epochs, cut, options)
        self._replay = source.replay
        return source


class _Targets:
    """Target networks' weights, each with the one that it follows; held where Keras does not track them."""

    def __init__(self) -> None:
        self.weights: _Pairs = []
        self._statistics: _Pairs = []
        self._layers: list[keras.layers.Layer] = []

    def add(self, target: keras.layers.Layer, source: keras.layers.Layer) -> None:
        pairs = [(ours, theirs) for theirs, ours in copies.paired_weights(source, target)]
        if not pairs:
            raise ValueError(
                f"The target {target.name!r} must be built, with the weights' shapes of its source."
            )
        self.weights += pairs
        self._layers.append(target)
        for ours, theirs in zip(framework.sublayers(target), framework.sublayers(source)):
            if isinstance(ours, Normalizer):
                self._statistics += zip(ours.weights, theirs.weights)

    def catch_up(self) -> None:
        for target, source in self.weights:
            target.assign(source)
        for layer in self._layers:
            refresh_constants(layer)

    def share_statistics(self) -> None:
        """Statistics are not learned, and a lagging copy of them would be in the wrong units."""
        for target, source in self._statistics:
            target.value.assign(source.value, read_value=False)
