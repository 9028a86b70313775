"""The base of learners that train on the rollout that they have just collected."""

from __future__ import annotations

import dataclasses

import numpy as np

from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy.data.batch import Arrays, Batch
from tfrnnpolicy.data.episodes import Episodes
from tfrnnpolicy.encoders.statistics import Moments, Summary
from tfrnnpolicy.envs.batch import EnvBatch
from tfrnnpolicy.envs.opening import EnvLike, opened
from tfrnnpolicy.policy.policy import Policy
from tfrnnpolicy.training.learner import Learner
from tfrnnpolicy.training.means import Logs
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
        overlap: Whether the next rollout is collected during the updates. Its actions then come from weights
            one rollout old, and batches also hold `proximal_log_prob`: theirs before these updates.
        learning_rate: As in `Learner`, like the remaining arguments.
    """

    learns_from = ("envs",)
    default_num_envs = 16

    rollout_length = Setting.whole("time steps of each env")
    update_epochs = Setting.whole("passes over each rollout")
    overlap = Setting.flag()

    def __init__(
        self,
        policy: Policy,
        *,
        rollout_length: int = 64,
        update_epochs: int = 1,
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
        self.overlap = overlap
        self._return_moments = Moments()
        self._running_returns = np.zeros(0)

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
        rewards = rollout["rewards"]
        if len(self._running_returns) != len(rewards):
            self._running_returns = np.zeros(len(rewards))
        carried = np.where(rollout["mask"], discount * ~rollout["is_first"], 1.0)
        returns = np.empty(rewards.shape)
        latest = self._running_returns
        for time in range(rewards.shape[1]):
            returns[:, time] = latest = carried[:, time] * latest + rewards[:, time]
        self._running_returns = latest
        seen = self._return_moments.update(returns[rollout["mask"]], self._cluster.total)
        # The mean's share keeps the scale sane when every return is the same, and 1 serves until any is paid.
        size = float(np.sqrt(seen.variance + 0.01 * seen.mean**2))
        return rewards / np.float32(size or 1.0)

    def standardized(self, values: np.ndarray, mask: np.ndarray, least_deviation: float = 0.0) -> np.ndarray:
        """`values`, `[N, T]`, less their mean and over their deviation, on the real steps of all workers."""
        seen = Summary.empty(()).including(values[mask], self._cluster.total)
        return (values - seen.mean) / (max(float(np.sqrt(seen.variance)), least_deviation) or 1.0)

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
