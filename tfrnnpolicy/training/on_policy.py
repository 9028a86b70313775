"""The base of learners that train on the rollout that they have just collected."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import numpy as np

from tfrnnpolicy._internal import checks, tensors
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy.data.batch import Arrays, Batch
from tfrnnpolicy.data.episodes import Episodes
from tfrnnpolicy.encoders.statistics import Moments, Summary
from tfrnnpolicy.envs.batch import EnvBatch
from tfrnnpolicy.envs.opening import EnvLike, opened
from tfrnnpolicy.policy.policy import Policy
from tfrnnpolicy.training.learner import Learner
from tfrnnpolicy.training.means import Logs
from tfrnnpolicy.training.reward_statistics import RewardStatistics
from tfrnnpolicy.training.settings import Number, Setting
from tfrnnpolicy.training.sources.base import Cut, EnvOptions
from tfrnnpolicy.training.sources.rollouts import RolloutSource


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
        self._running_returns = np.zeros(0)

    @property
    def recent_episode_length(self) -> float:
        """The mean time steps of an episode over about ten rollouts; infinite until one has ended."""
        return self._reward_statistics.episode_length

    @property
    def centers_rewards(self) -> bool:
        """Whether `scaled_rewards` also shifts the rewards so that values have a mean of 0. PPO sets it.

        That changes no advantage, and spares the critic the large constant that a long horizon adds to every
        value. The deviation is then that of recent rollouts. The flag is stored with the critic's weights.
        """
        return bool(tensors.read(self._reward_statistics.centers))

    @centers_rewards.setter
    def centers_rewards(self, value: bool) -> None:
        self._reward_statistics.centers.assign(float(checks.one_of("centers_rewards", value, [True, False])))

    def observe(self, steps: Mapping[str, Tree], real: np.ndarray) -> None:
        ended = steps["terminated"] | steps["truncated"]
        self._reward_statistics.count_episodes(ended[real], self._cluster.total)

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
        statistics, total = self._reward_statistics, self._cluster.total
        rewards = rollout["rewards"]
        if self.centers_rewards:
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
        mean, deviation = self.mean_and_deviation(values, mask)
        return (values - mean) / (max(deviation, least_deviation) or 1.0)

    def mean_and_deviation(self, values: np.ndarray, mask: np.ndarray) -> tuple[float, float]:
        """The mean and the standard deviation of `values`, `[N, T]`, on the real steps of all workers."""
        seen = Summary.empty(()).including(values[mask], self._cluster.total)
        return float(seen.mean), float(np.sqrt(seen.variance))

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

    def _env_source(self, envs: EnvBatch, epochs: int | None, cut: Cut, options: EnvOptions) -> RolloutSource:
        if self.overlap and self._cluster.replicas > 1:
            raise ValueError(
                "`overlap` cannot be used with several replicas. Leave it out, or use `workers`."
            )
        return RolloutSource(self._context(), self, envs, epochs, cut, options)

    def _test_on_env(self, env: EnvLike, played: Episodes, cut: Cut, seed: int) -> Logs:
        """The losses need a rollout, whose processing may change statistics that are then put back."""
        before = [(weight, weight.numpy()) for weight in self.non_trainable_weights]
        running_returns = self._running_returns
        context = dataclasses.replace(self._context(), rng=lambda *_: np.random.default_rng(seed))
        try:
            with opened(env, None, self.default_num_envs) as envs:
                source = RolloutSource(context, self, envs, None, cut, EnvOptions(env_steps=1))
                source.start(0, False)
                return self._engine.test([source.minibatches()[1]])
        finally:
            self._running_returns = running_returns
            for weight, value in before:
                weight.assign(value)
