"""Off-policy learning: the base class of such learners, and their source, which fills a replay."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import ClassVar

import keras
import numpy as np
import tensorflow as tf

from tfrnnpolicy import returns
from tfrnnpolicy._internal import checks, tensors, trees
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy.data.batch import Arrays, Steps
from tfrnnpolicy.data.replay import Replay, new_replay
from tfrnnpolicy.distributions import ActionDistribution
from tfrnnpolicy.envs.env_batch import EnvBatch
from tfrnnpolicy.network import frozen, network
from tfrnnpolicy.policy.adapting import all_steps, checked_store
from tfrnnpolicy.policy.policy import Policy
from tfrnnpolicy.training.fit import Learner
from tfrnnpolicy.training.learner import internals_of
from tfrnnpolicy.training.metrics import TensorMetrics
from tfrnnpolicy.training.minibatches import BatchSizes
from tfrnnpolicy.training.reward_statistics import RewardScale
from tfrnnpolicy.training.settings import Number, Setting
from tfrnnpolicy.training.sources.base import UPDATES_PER_CALL, Minibatches, Outcome, State
from tfrnnpolicy.training.sources.envs import EnvOptions, EnvSource
from tfrnnpolicy.training.targets import Targets

_STEPS_PER_ROUND = 128
_SHORTEST_WARMUP, _LONGEST_WARMUP = 1000, 10_000  # env steps
_WARMUPS_IN_RUN = 10
# Keeps a sequence without error from never being drawn again. Errors are in the units of scaled rewards.
_LEAST_PRIORITY = 1e-4
# A step of every env, and the final inputs of any episodes that it truncated.
_Step = tuple[Steps, Steps | None]


def _automatic_warmup_steps(learner: OffPolicyLearner) -> int:
    """A share of the latest run in envs.

    A new policy that learns from too little random play settles on the first gait that it finds.
    """
    budget = 0 if learner.policy.is_trained else internals_of(learner).env_budget
    return min(max(budget // _WARMUPS_IN_RUN, _SHORTEST_WARMUP), _LONGEST_WARMUP)


class OffPolicyLearner(Learner):
    """Learns from envs through a replay buffer of sequences, and from logs. Define `compute_losses`.

    In its batches, `loss_mask` holds only the steps whose outcome is known, and `weights` are there if the
    buffer is prioritised. On an env, `fit` defaults to 8 envs and 32 sequences of 32 steps, with 8 of
    burn-in.

    Args:
        policy: The policy to train.
        updates_per_step: Updates for each env step.
        replay_capacity: In env steps.
        warmup_steps: Env steps that the buffer must have taken in, `prefill` included, before updates begin.
            None, SAC's default, gives a new policy a tenth of `env_steps`, kept between 1,000 and 10,000.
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
    _default_sizes: ClassVar[Mapping[str, int]] = {"sequence_length": 32, "batch_size": 32, "burn_in": 8}

    updates_per_step = Setting.number(1e-9)
    replay_capacity = Setting.whole("env steps", fixed=True)
    warmup_steps = Setting(Setting.whole("env steps", 0).check, automatic=_automatic_warmup_steps)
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
        warmup_steps: int | None = 1000,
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
        replicas = self._internals.cluster.replicas
        if replicas > 1:
            raise ValueError(
                f"{type(self).__name__} trains on one replica, and this strategy has {replicas}. Make it "
                "outside `strategy.scope()`, or use PPO, BC or MARWIL."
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
        self._targets = Targets()

    @property
    def reward_scale(self) -> Tensor:
        """What to multiply rewards by, so that their units do not matter."""
        return tf.convert_to_tensor(self._reward_scale.factor) if self.scale_rewards else tf.ones(())

    @property
    def cloning_weight(self) -> Tensor:
        """`behavior_weight`, or its default for what the learner is now being trained on."""
        default = 0.0 if self._internals.is_on_envs else 1.0
        return default if self.behavior_weight is None else self.behavior_weight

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

    def after_update(self, logs: TensorMetrics) -> None:
        self._targets.move(self.target_rate)

    @property
    def _is_fine_tuning(self) -> bool:
        with tf.init_scope():
            return self.envs is not None and self._internals.fine_tuning.is_on

    def _env_source(
        self, envs: EnvBatch, epochs: int | None, sizes: BatchSizes, options: EnvOptions
    ) -> ReplaySource:
        chosen = dict(self._default_sizes)
        if self._replay is not None:
            chosen |= {"sequence_length": self._replay.sequence_length, "burn_in": self._replay.burn_in}
        chosen |= {name: size for name, size in vars(sizes).items() if size is not None}
        batch_size = checks.whole("batch_size", chosen["batch_size"], "sequences")
        sequence_length = checks.whole("sequence_length", chosen["sequence_length"], "time steps")
        burn_in = checks.whole("burn_in", chosen["burn_in"], "time steps", 0)
        replay = self._replay_for(envs.num_envs, sequence_length, burn_in)
        source = ReplaySource(self, replay, envs, epochs, batch_size, options)
        self._replay, self._internals.env_budget = replay, source.budget
        return source

    def _replay_for(self, num_envs: int, sequence_length: int, burn_in: int) -> Replay:
        """The replay of the last call to `fit`, if that has steps in it; or else a new one."""
        held, net = self._replay, self.policy.network
        if held is not None and len(held):
            if (sequence_length, burn_in) != (held.sequence_length, held.burn_in):
                raise ValueError(
                    f"The replay buffer is already cut with `sequence_length` and `burn_in` "
                    f"{held.sequence_length, held.burn_in}, got {sequence_length, burn_in}. Keep them, or "
                    "make a new learner around the same policy."
                )
            return held
        capacity = self.replay_capacity
        least = 2 * num_envs * (burn_in + sequence_length + self.lookahead + 1)
        if capacity < least:
            raise ValueError(
                f"`replay_capacity` counts env steps: {capacity:,} cannot hold two sequences from each of "
                f"{num_envs} envs. Make it at least {least:,}, or lower `sequence_length` or `num_envs`."
            )
        state_size = net.state_size if self.stored_state else 0
        return new_replay(net.interface, capacity, sequence_length, burn_in, self.lookahead, state_size)


class ReplaySource(EnvSource):
    """Each round adds a few steps of every env to the replay, and makes the updates that they have earned."""

    learner: OffPolicyLearner

    def __init__(
        self,
        learner: OffPolicyLearner,
        replay: Replay,
        envs: EnvBatch,
        epochs: int | None,
        batch_size: int,
        options: EnvOptions,
    ):
        net = learner.policy.network
        self.replay = replay
        self.batch_size = batch_size
        self.sequence_length = replay.sequence_length
        self.choose = learner.explore
        self.prefill = None
        if options.prefill is not None:
            self.prefill = checked_store(net.interface, options.prefill, "`prefill`")
        self._fresh_state = np.asarray(net.initial_state(1))[0] if learner.stored_state else None
        self._updates_owed = 0.0
        self._cache: frozen.FeatureCache | None = None
        super().__init__(learner, envs, max(_STEPS_PER_ROUND // envs.num_envs, 1), epochs, options)

    def describe(self) -> str:
        return (
            f"{super().describe()}\nAfter {self.learner.warmup_steps:,} env steps, one update every "
            f"{1 / self.learner.updates_per_step:.4g} env steps, on {self.batch_size} sequences of "
            f"{self.replay.sequence_length} steps with {self.replay.burn_in} of burn-in, from a replay "
            f"buffer of {self.replay.capacity:,} steps."
        )

    def start(self, epoch: int, resumed: bool) -> int:
        first = super().start(epoch, resumed)
        if self.prefill is not None and not (resumed and len(self.replay)):
            self.replay.add_episodes(self.prefill)
            if not resumed:
                normalizer = self.learner.policy.network.normalizer
                is_unset = normalizer.is_fresh and not self.learner.policy.is_trained
                normalizer.adapt(all_steps(self.prefill), observations=is_unset, actions=False)
                for steps, real in all_steps(self.prefill):
                    self.learner.observe(steps, real)
        self.replay.begin(self.envs.num_envs)
        return first

    def rounds(self, epoch: int) -> Iterator[Iterable[Minibatches]]:
        net = self.learner.policy.network
        self._cache = frozen.renewed(self._cache, net, internals_of(self.learner).mode, self.replay.capacity)
        return super().rounds(epoch)

    def get_state(self) -> State:
        kept = {"replay": self.replay.to_arrays()} if self.learner.checkpoint_replay else {}
        return super().get_state() | kept

    def set_state(self, state: State) -> None:
        super().set_state(state)
        if "replay" in state and not len(self.replay):
            self.replay.from_arrays(state["replay"])

    def _round_minibatches(self, restarted: bool) -> Iterator[Minibatches]:
        learner = self.learner
        if restarted:
            self.replay.begin(self.envs.num_envs)
        warming_up = self.replay.written < learner.warmup_steps
        at_random = warming_up and not self.learner.policy.is_trained
        self.collector.extras = learner.exploration_inputs(self.envs.num_envs, at_random)
        self.collector.noise_horizon = learner.noise_horizon
        collected: list[_Step] = []
        if learner.overlap and self._updates_owed >= self._updates_at_once():
            # The updates that the round before has earned run beside this one's steps.
            self.collector.take_snapshot()
            yield from self._earned_updates(lambda: collected.extend(self._steps()))
        taken = self._store(collected or list(self._steps()))
        self._update_statistics(taken)
        learner.observe(taken, taken["mask"])
        steps = int(taken["mask"].sum())
        if not warming_up:
            self._updates_owed += steps * learner.updates_per_step
        if not learner.overlap or self._is_last_round(steps):
            yield from self._earned_updates(None)
        self._count_round(taken, self._take_episodes(), {})

    def _updates_at_once(self) -> int:
        return int(np.clip(self.steps_per_round * self.learner.updates_per_step, 1, UPDATES_PER_CALL))

    def _earned_updates(self, meanwhile: Callable[[], None] | None) -> Iterator[Minibatches]:
        at_once = self._updates_at_once()
        while self._updates_owed >= at_once:
            self._updates_owed -= at_once
            yield dataclasses.replace(self._drawn(at_once), meanwhile=meanwhile)
            meanwhile = None

    def _steps(self) -> Iterator[_Step]:
        for record in self.collector.steps(self.length):
            truncated = record["truncated"]
            yield record, self.collector.envs.final_inputs(truncated) if truncated.any() else None

    def _store(self, steps: list[_Step]) -> Steps:
        for record, finals in steps:
            self.replay.add(
                record, finals, None if self._fresh_state is None else np.asarray(record["state"])
            )
        names = ("observations", "actions", "rewards", "terminated", "truncated", "mask")
        return trees.concatenate([{name: record[name] for name in names} for record, _ in steps])

    def _drawn(self, updates: int) -> Minibatches:
        replay, exponent = self.replay, self.learner.priority_exponent
        drawn = replay.sample(updates * self.batch_size, self.rng)
        windows = replay.batch(drawn, self._fresh_state, numbered=self._cache is not None)
        windows = frozen.with_features(windows, self._cache)
        rows = np.arange(len(drawn)).reshape(updates, -1)
        if not exponent:
            return Minibatches(windows, rows, replay.burn_in)
        weights = replay.priorities.weights(drawn[rows], self.learner.importance_exponent)
        windows["weights"] = np.broadcast_to(weights.reshape(-1, 1), windows["mask"].shape).copy()

        def set_priorities(outcome: Outcome) -> None:
            if outcome.priorities is None:
                raise ValueError(
                    f"`priority_exponent` is {exponent:g}, and the update gave no priorities. Set "
                    "`losses.priorities` in `compute_losses`, or `priority_exponent=0`."
                )
            errors = outcome.priorities[: outcome.updates].reshape(-1)
            replay.priorities.set(drawn[: len(errors)], (errors + _LEAST_PRIORITY) ** exponent)

        return Minibatches(windows, rows, replay.burn_in, set_priorities)
