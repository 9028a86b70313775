"""On-policy learning: the base class of such learners, and their source of rollouts."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from tfrnnpolicy._internal import checks, tensors, trees
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy._internal.wording import counted
from tfrnnpolicy.data.batch import Arrays, Batch
from tfrnnpolicy.encoders.statistics import Moments, Summary
from tfrnnpolicy.envs.checked import Finished
from tfrnnpolicy.envs.env_batch import EnvBatch
from tfrnnpolicy.envs.opening import EnvLike, opened
from tfrnnpolicy.logs.episodes import Episodes
from tfrnnpolicy.policy.policy import Policy
from tfrnnpolicy.training.fit import Learner
from tfrnnpolicy.training.metrics import Metrics
from tfrnnpolicy.training.minibatches import BatchSizes, RolloutWindows, shuffled_rows
from tfrnnpolicy.training.reward_statistics import RewardStatistics
from tfrnnpolicy.training.settings import Number, Setting
from tfrnnpolicy.training.sources.base import Minibatches, Outcome
from tfrnnpolicy.training.sources.envs import EnvOptions, EnvSource
from tfrnnpolicy.training.steady_rewards import SteadyRewards


class OnPolicyLearner(Learner):
    """Learns from envs, a rollout at a time. Subclass it, and define `process_rollout` and `compute_losses`.

    Its batches also hold `log_prob` and `value`, as they were when the policy acted, and `next_value`. In
    `fit`, `sequence_length` defaults to `rollout_length`, `batch_size` to about 256 steps' worth of
    sequences, and `num_envs` to 16. Each sequence starts from the state that the policy had when it acted.

    Args:
        policy: The policy to train.
        rollout_length: Time steps collected from each env between updates.
        update_epochs: Passes over each rollout.
        noise_horizon: The time steps for which exploration noise stays correlated, in the env where it lasts
            longest. Try 30 if rewards are too sparse for a random policy to find.
        overlap: Whether the next rollout is collected during the updates. Its actions then come from weights
            one rollout old, and batches also hold `proximal_log_prob`: theirs before these updates.
        learning_rate: As in `Learner`, like the remaining arguments.
    """

    learns_from = ("envs",)
    default_num_envs = 16

    rollout_length = Setting.whole("time steps of each env")
    update_epochs = Setting.whole("passes over each rollout")
    noise_horizon = Setting.whole("time steps")
    overlap = Setting.flag()

    def __init__(
        self,
        policy: Policy,
        *,
        rollout_length: int = 64,
        update_epochs: int = 1,
        noise_horizon: int = 1,
        overlap: bool = False,
        learning_rate: Number = 1e-3,
        learning_rate_schedule: str = "linear",
        max_gradient_norm: Number | None = 0.5,
        name: str | None = None,
    ):
        super().__init__(
            policy,
            learning_rate=learning_rate,
            learning_rate_schedule=learning_rate_schedule,
            max_gradient_norm=max_gradient_norm,
            name=name,
        )
        self.rollout_length = rollout_length
        self.update_epochs = update_epochs
        self.noise_horizon = noise_horizon
        self.overlap = overlap
        self._return_moments = Moments()
        self._reward_statistics = RewardStatistics()
        self._steady_rewards = SteadyRewards()
        self._running_returns = np.zeros(0)
        self._running_lengths = np.zeros(0, np.int64)

    @property
    def center_rewards(self) -> bool:
        """Whether `scaled_rewards` also shifts the rewards so that values have a mean of 0. PPO sets it.

        That changes no advantage, and spares the critic the large constant that a long horizon adds to every
        value. The deviation is then that of recent rollouts. The flag is stored with the critic's weights.
        """
        return bool(tensors.read(self._reward_statistics.centers))

    @center_rewards.setter
    def center_rewards(self, value: bool) -> None:
        self._reward_statistics.centers.assign(float(checks.one_of("center_rewards", value, [True, False])))

    def observe(self, steps: Mapping[str, Tree], real: np.ndarray) -> None:
        statistics, cluster = self._reward_statistics, self._internals.cluster
        ended = (steps["terminated"] | steps["truncated"])[real]
        statistics.count_episodes(ended, cluster.total)
        statistics.count_lengths(self._lengths_so_far(steps["is_first"], real)[real], ended, cluster.greatest)

    def process_rollout(self, rollout: Arrays) -> Arrays:
        """More fields for the batches, NumPy `[N, T, ...]`, from `Collector.collect(packed=True)`.

        If they include `value_targets`, `fit` logs how much of their variance the values explain.
        """
        return {}

    def before_updates(self, batch: Batch) -> dict[str, Tensor]:
        if not self.overlap or self.envs is None:
            return {}
        return {"proximal_log_prob": self.policy.network.unroll(batch).distribution.score(batch["actions"])}

    def scaled_rewards(self, rollout: Arrays, discount: float) -> np.ndarray:
        """The rewards `[N, T]` over the discounted return's running deviation. Call it once a rollout."""
        statistics, total = self._reward_statistics, self._internals.cluster.total
        rewards = rollout["rewards"]
        if self.center_rewards:
            rewards, typical_reward = statistics.centered(rollout, discount, total)
            returns = self._discounted_sums(rewards, rollout, discount)
            # Returns stop varying once a task is solved.
            size = max(statistics.return_deviation(returns, total), typical_reward)
        else:
            seen = self._return_moments.update(self._discounted_sums(rewards, rollout, discount), total)
            # The mean's share keeps the scale sane when every return is the same.
            size = float(np.sqrt(seen.variance + 0.01 * seen.mean**2))
        return (rewards / (size or 1.0)).astype(np.float32)

    def standardized(self, values: np.ndarray, mask: np.ndarray, least_deviation: float = 0.0) -> np.ndarray:
        """`values`, `[N, T]`, less their mean and over their deviation, on the real steps of all workers."""
        mean, deviation = self._mean_and_deviation(values, mask)
        return (values - mean) / (max(deviation, least_deviation) or 1.0)

    def _mean_and_deviation(self, values: np.ndarray, mask: np.ndarray) -> tuple[float, float]:
        """The mean and the standard deviation of `values`, `[N, T]`, on the real steps of all workers."""
        seen = Summary.empty(()).including(values[mask], self._internals.cluster.total)
        return float(seen.mean), float(np.sqrt(seen.variance))

    def _lengths_so_far(self, is_first: np.ndarray, real: np.ndarray) -> np.ndarray:
        """`[N, T]`: the real steps of each step's episode up to it, with those of earlier rollouts."""
        if len(self._running_lengths) != len(real):
            self._running_lengths = np.zeros(len(real), np.int64)
        counts = self._running_lengths[:, None] + real.cumsum(1)
        lengths = counts - np.maximum.accumulate(np.where(is_first & real, counts - 1, 0), 1)
        self._running_lengths = lengths[:, -1]
        return lengths

    def _discounted_sums(self, rewards: np.ndarray, rollout: Arrays, discount: float) -> np.ndarray:
        """For each real step, `[steps]`, the discounted sum of its episode's rewards so far."""
        if len(self._running_returns) != len(rewards):
            self._running_returns = np.zeros(len(rewards))
        carried = np.where(rollout["mask"], discount * ~rollout["is_first"], 1.0)
        sums = np.empty(rewards.shape)
        latest = self._running_returns
        for time in range(rewards.shape[1]):
            sums[:, time] = latest = carried[:, time] * latest + rewards[:, time]
        self._running_returns = latest
        return sums[rollout["mask"]]

    def _env_source(
        self, envs: EnvBatch, epochs: int | None, sizes: BatchSizes, options: EnvOptions
    ) -> RolloutSource:
        if self.overlap and self._internals.cluster.replicas > 1:
            raise ValueError(
                "`overlap` cannot be used with several replicas. Leave it out, or use `workers`."
            )
        return RolloutSource(self, envs, epochs, sizes, options)

    def _test_on_env(self, env: EnvLike, played: Episodes, sizes: BatchSizes, seed: int) -> Metrics:
        """The losses need a rollout, whose processing may change statistics that are then put back."""
        before = [(weight, weight.numpy()) for weight in self.non_trainable_weights]
        running = self._running_returns, self._running_lengths
        try:
            with opened(env, None, self.default_num_envs) as envs:
                source = RolloutSource(self, envs, None, sizes, EnvOptions(env_steps=1))
                source.open_collector(np.random.default_rng(seed))
                _, minibatches = source.minibatches(source.collect())
                return self._updater.test([minibatches])
        finally:
            self._running_returns, self._running_lengths = running
            for weight, value in before:
                weight.assign(value)


class _Collected(NamedTuple):
    sequences: RolloutWindows
    rollout: Arrays
    episodes: list[Finished]


class RolloutSource(EnvSource):
    """Each round collects a rollout with the present weights, and makes a few passes over it."""

    learner: OnPolicyLearner

    def __init__(
        self,
        learner: OnPolicyLearner,
        envs: EnvBatch,
        epochs: int | None,
        sizes: BatchSizes,
        options: EnvOptions,
    ):
        name = type(learner).__name__
        if options.prefill is not None:
            raise ValueError(
                f"`prefill` needs a replay buffer, and {name} has none. Train with BC first, or use SAC "
                "or R2D2."
            )
        self.sizes = sizes
        self.sequences = RolloutWindows(name, envs.num_envs, learner.rollout_length, sizes)
        self.sequence_length = self.sequences.span
        self._next: _Collected | None = None  # with `overlap`, the rollout collected during the last updates
        self._has_stopped_early = False
        super().__init__(learner, envs, learner.rollout_length, epochs, options)

    def describe(self) -> str:
        sequences = self.sequences
        passes = counted(self.learner.update_epochs, "pass")
        updates = counted(-(-sequences.count // sequences.batch_size), "update")
        up_to = "up to " if sequences.count % sequences.batch_size else ""
        from_workers = " from each worker" if self.cluster.workers > 1 else ""
        return (
            f"{super().describe()}\nEach is followed by {passes} of {updates}, on {up_to}"
            f"{counted(sequences.batch_size, 'sequence')} of {sequences.span} steps{from_workers}."
        )

    def logs(self) -> Metrics:
        logs = {**super().logs(), "stopped_early": self._ratio("stopped", "rollouts")}
        if "target" in self.sums:
            unexplained, spread = (self._variance(name) for name in ("error", "target"))
            logs["explained_variance"] = 1 - unexplained / spread if spread > 0 else math.nan
        return logs

    def _round_minibatches(self, restarted: bool) -> Iterator[Minibatches]:
        collected, self._next = self._next or self.collect(), None
        rollout, minibatches = self.minibatches(collected)
        real = rollout["mask"]
        if self.learner.overlap and not self._is_last_round(int(real.sum())):
            self.collector.take_snapshot()
            minibatches = dataclasses.replace(minibatches, meanwhile=self._collect_next)
        yield minibatches
        # The updates have now been made. Until here, they needed the statistics that acting had used.
        self._update_statistics(rollout)
        sums = {"rollouts": 1.0, "stopped": float(self._has_stopped_early), **_value_sums(rollout)}
        self._count_round(rollout, collected.episodes, sums)

    def collect(self) -> _Collected:
        """Plays one rollout."""
        learner = self.learner
        if learner.rollout_length != self.sequences.length:
            name = type(learner).__name__
            self.sequences = RolloutWindows(name, self.envs.num_envs, learner.rollout_length, self.sizes)
        self.collector.noise_horizon = learner.noise_horizon
        rollout = self.collector.collect(self.sequences.length, self.sequences.starts, packed=True)
        return _Collected(self.sequences, rollout, self._take_episodes())

    def minibatches(self, collected: _Collected) -> tuple[Arrays, Minibatches]:
        """The rollout with the fields that `process_rollout` adds, and the updates on it."""
        learner, (sequences, rollout, _) = self.learner, collected
        states = rollout.pop("state")
        learner.observe(rollout, rollout["mask"])
        rollout |= _checked_fields(learner.process_rollout(dict(rollout)), rollout["mask"].shape)
        windows = sequences.cut_from(rollout)
        windows["state"] = states.reshape(sequences.count, -1)
        rows = shuffled_rows(sequences.count, sequences.batch_size, learner.update_epochs, self.rng)
        report = functools.partial(self._note_outcome, len(rows))
        return rollout, Minibatches(windows, rows, sequences.burn_in, report)

    def _collect_next(self) -> None:
        self._next = self.collect()

    def _note_outcome(self, planned_updates: int, outcome: Outcome) -> None:
        self._has_stopped_early = outcome.updates < planned_updates

    def _variance(self, name: str) -> float:
        return self._ratio(f"{name} squared", "steps") - self._ratio(name, "steps") ** 2


def _value_sums(rollout: Arrays) -> Metrics:
    """The sums over real steps from which `explained_variance` is computed."""
    if "value_targets" not in rollout:
        return {}
    real = rollout["mask"]
    targets = rollout["value_targets"][real].astype(np.float64)
    sums: Metrics = {}
    for name, values in (("target", targets), ("error", targets - rollout["value"][real])):
        # Not `dot`, after which BLAS threads spin on the core that the updates need.
        sums |= {name: values.sum(), f"{name} squared": np.square(values).sum()}
    return sums


def _checked_fields(fields: object, shape: tuple[int, ...]) -> Arrays:
    """What `process_rollout` gave, with its floats in float32."""
    if not isinstance(fields, dict):
        raise TypeError(f"`process_rollout` returned {fields!r:.80}: expected a dict of arrays [N, T, ...].")

    def checked(name: str, value: object) -> np.ndarray:
        array = np.asarray(value)
        if array.shape[:2] != shape:
            raise ValueError(
                f"`process_rollout` gave {name!r} of shape {list(array.shape)}: expected the rollout's "
                f"leading axes, {list(shape)}."
            )
        return array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array

    return {
        name: trees.map_tree(lambda part, name=name: checked(name, part), x) for name, x in fields.items()
    }
