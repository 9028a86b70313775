"""Proximal policy optimisation (Schulman et al. 2017) over sequences."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfrnnpolicy import checks, network
from tfrnnpolicy.data import steps
from tfrnnpolicy.data.steps import Batch
from tfrnnpolicy.encoders.normalizer import Moments
from tfrnnpolicy.learners import losses
from tfrnnpolicy.learners.base import Learner
from tfrnnpolicy.learners.batches import shuffled_rows
from tfrnnpolicy.learners.losses import Losses
from tfrnnpolicy.learners.online import OnlineRun
from tfrnnpolicy.learners.returns import generalized_advantages
from tfrnnpolicy.learners.updater import Tally
from tfrnnpolicy.policy import Policy
from tfrnnpolicy.rollout.collector import Collector
from tfrnnpolicy.spaces import trees
from tfrnnpolicy.tensors import Tensor

_STEPS_PER_UPDATE = 256
_LEAST_DEVIATION = 0.1  # of advantages, where returns are scaled to about 1


@keras.saving.register_keras_serializable("tfrnnpolicy")
class PPO(Learner):
    """On-policy learning from envs.

    In `fit`, `sequence_length` defaults to `rollout_length`, `batch_size` to about 256 steps' worth of
    sequences, and `num_envs` to 16. Each sequence starts from the state that the policy had when it acted.

    Args:
        policy: The policy to train.
        rollout_length: Time steps collected from each env between updates.
        update_epochs: Passes over each rollout.
        discount: The discount per step.
        gae_lambda: The trace of generalised advantage estimation.
        clip: How far the probability ratio may move from 1.
        entropy_weight: The weight of the entropy bonus.
        barrier_weight: The weight of `-mean(log p)` over the allowed discrete choices. Unlike the entropy
            bonus, it brings back a choice that has become very unlikely.
        value_weight: The weight of the value loss.
        target_kl: A rollout's updates stop once a batch's KL passes 1.5 times this. None never stops.
        scale_rewards: Whether to divide rewards by the running deviation of the discounted return.
        warmup_rollouts: If the policy was trained before, by `BC` say, only its value learns for this many
            rollouts, and the learning rate then rises over twice as many, so that it keeps what it knows.
        learning_rate: Of the default optimiser.
        learning_rate_schedule: "linear", "cosine" or "constant", over each call to `fit`.
        max_gradient_norm: Gradients are clipped to this global norm. None does not clip.
        name: The model's name.
    """

    _logged = ("loss", "policy_loss", "value_loss", "entropy", "kl")
    _fields = ("log_prob", "advantages", "value_targets")
    _learns_from = ("envs",)
    _num_envs = 16

    def __init__(
        self,
        policy: Policy,
        *,
        rollout_length: int = 64,
        update_epochs: int = 4,
        discount: float = 0.99,
        gae_lambda: float = 0.9,
        clip: float = 0.2,
        entropy_weight: float = 0.003,
        barrier_weight: float = 0.001,
        value_weight: float = 1.0,
        target_kl: float | None = 0.05,
        scale_rewards: bool = True,
        warmup_rollouts: int = 4,
        learning_rate: float = 1e-3,
        learning_rate_schedule: str = "linear",
        max_gradient_norm: float | None = 0.5,
        name: str | None = None,
    ):
        super().__init__(
            policy,
            name,
            rollout_length=checks.whole("rollout_length", rollout_length, "time steps of each env"),
            update_epochs=checks.whole("update_epochs", update_epochs, "passes over each rollout"),
            discount=checks.within("discount", discount, 0, 1),
            gae_lambda=checks.within("gae_lambda", gae_lambda, 0, 1),
            clip=checks.within("clip", clip, 0),
            entropy_weight=checks.within("entropy_weight", entropy_weight, 0),
            barrier_weight=checks.within("barrier_weight", barrier_weight, 0),
            value_weight=checks.within("value_weight", value_weight, 0),
            target_kl=None if target_kl is None else checks.within("target_kl", target_kl, 0),
            scale_rewards=bool(scale_rewards),
            warmup_rollouts=checks.whole("warmup_rollouts", warmup_rollouts, "rollouts", 0),
            learning_rate=learning_rate,
            learning_rate_schedule=learning_rate_schedule,
            max_gradient_norm=max_gradient_norm,
        )
        self._return_moments = Moments()
        self._warmup_left = self._counter()
        self.compile()

    def _loss_terms(self, batch: Batch, controls: Mapping[str, Tensor]) -> Losses:
        settings, out = self._settings, self._unroll(self.policy._network, batch)
        log_ratio = tf.where(
            batch["loss_mask"], out.distribution._score(batch["actions"]) - batch["log_prob"], 0.0
        )
        policy_loss = losses.clipped_surrogate(log_ratio, batch["advantages"], settings["clip"])
        value_loss = losses.squared_error(out.value, batch["value_targets"])
        entropy = out.distribution._entropy()
        loss = policy_loss + settings["value_weight"] * value_loss - settings["entropy_weight"] * entropy
        loss += settings["barrier_weight"] * losses.log_barrier(out.distribution)
        terms = (loss, policy_loss, value_loss, entropy, losses.approximate_kl(log_ratio))
        return Losses(dict(zip(self._logged, terms)), batch["loss_mask"])

    def _controls(self) -> dict[str, float]:
        return {"actor_learns": 1.0}

    def _scale_gradient(self, gradient: Tensor, variable: Any, controls: Mapping[str, Tensor]) -> Tensor:
        is_critic = any(variable is other for other in self.policy._network.value_variables)
        return gradient if is_critic else gradient * controls["actor_learns"]

    def _should_stop(self, means: Mapping[str, Tensor]) -> Tensor:
        return means["kl"] > 1.5 * (
            np.inf if self._settings["target_kl"] is None else self._settings["target_kl"]
        )

    def _online(self, run: OnlineRun) -> _Rollouts:
        if run.prefill is not None:
            raise ValueError(
                "`prefill` needs a replay, and PPO has none. Train with BC first, or use SAC or R2D2."
            )
        return _Rollouts(self, run.backend.num_envs, **run.sizes)


class _Rollouts:
    """One iteration of PPO: collect with the present weights, estimate advantages, update."""

    choose, replay = staticmethod(network.sample), None

    def __init__(self, learner: PPO, num_envs: int, sequence_length: Any, batch_size: Any, burn_in: Any):
        self.learner, self.length = learner, learner._settings["rollout_length"]
        span = (
            self.length
            if sequence_length is None
            else checks.whole("sequence_length", sequence_length, "time steps")
        )
        if span > self.length:
            raise ValueError(
                f"`sequence_length` is {span}, but sequences are cut from rollouts of {self.length} steps. "
                f"Pass `PPO(policy, rollout_length={span})`."
            )
        self.burn_in = checks.whole("burn_in", burn_in or 0, "time steps", 0)
        # Burn-in reaches back to the rollout's start at most, so the first update still sees a ratio of 1.
        loss_starts = np.arange(0, self.length, span)[:, None]
        self.starts = np.maximum(loss_starts - self.burn_in, 0)
        times = self.starts + np.arange(self.burn_in + span)
        inside = times < np.minimum(loss_starts + span, self.length)
        self.index = (np.arange(num_envs)[:, None, None] * self.length + times * inside).reshape(
            -1, times.shape[1]
        )
        self.inside, self.learned = (
            np.tile(flags, (num_envs, 1)) for flags in (inside, times >= loss_starts)
        )
        self.span, count = span, len(self.index)
        default = int(np.clip(_STEPS_PER_UPDATE // span, min(4, count), count))
        self.batch_size = (
            default if batch_size is None else checks.whole("batch_size", batch_size, "sequences")
        )
        if self.batch_size > count:
            raise ValueError(
                f"`batch_size` counts sequences, not steps: it is {batch_size}, and a rollout has only "
                f"{count} ({num_envs} envs x {self.length} steps, in sequences of {span}). For about "
                f"{batch_size} steps an update, pass `batch_size={min(max(batch_size // span, 1), count)}`."
            )
        self.running_returns = np.zeros(num_envs)

    def describe(self) -> str:
        return (
            f"Each is followed by {self.learner._settings['update_epochs']} pass(es) of "
            f"{-(-len(self.index) // self.batch_size)} update(s), on {self.batch_size} sequences of "
            f"{self.span} steps{' from each worker' if self.learner._cluster.workers > 1 else ''}."
        )

    def begin(self, resumed: bool) -> None:
        learner = self.learner
        if learner.policy._is_trained and not learner._env_steps.numpy():
            learner._warmup_left.assign(3 * learner._settings["warmup_rollouts"])

    def iterate(self, collector: Collector, rate: float, tally: Tally) -> int:
        learner, rng = self.learner, collector.rng
        rollout, states = self.collect(collector)
        rollout |= self.targets(rollout)
        flat = trees.map_tree(lambda array: array.reshape(-1, *array.shape[2:]), rollout)
        windows = steps.gather(flat, self.index, self.inside & flat["mask"][self.index], self.learned)
        windows["state"] = states
        rows = shuffled_rows(len(self.index), self.batch_size, learner._settings["update_epochs"], rng)
        tally.add(learner._learn(windows, rows, rng, self.burn_in, **self.warm_up(rate))[0])
        learner.policy._network.normalizer.update(rollout, rollout["mask"], learner._cluster.total)
        return int(rollout["mask"].sum())

    def collect(self, collector: Collector) -> tuple[Batch, np.ndarray]:
        """A rollout `[N, T, ...]` with `next_value`, and the state at the start of each sequence."""
        envs, starts = collector.envs, self.starts[:, 0].tolist()
        records, states, finals = [], {}, {}
        for time in range(self.length):
            if time in starts:
                states[time] = collector.state.numpy()
            records.append(collector.step())
            if np.count_nonzero(records[-1]["truncated"]):
                # The state is still the ending episode's: it is reset only when the next step is consumed.
                finals[time] = collector.value(envs.final_inputs(records[-1]["truncated"]))
        rollout = trees.stack(records, axis=1)
        following = np.concatenate([rollout["value"][:, 1:], collector.value(envs.inputs)[:, None]], 1)
        for time, values in finals.items():
            following[:, time] = np.where(rollout["truncated"][:, time], values, following[:, time])
        rollout["next_value"] = np.where(rollout["terminated"], 0, following)
        stored = np.stack([states[start] for start in starts], 1)
        return rollout, stored.reshape(len(self.index), -1)

    def targets(self, rollout: Batch) -> Batch:
        """`value_targets`, and `advantages` standardised over the real steps of all workers."""
        settings, real = self.learner._settings, rollout["mask"]
        ended = rollout["terminated"] | rollout["truncated"] | ~real
        rewards = rollout["rewards"] * (self.reward_scale(rollout, ended) if settings["scale_rewards"] else 1)
        advantages = generalized_advantages(
            rewards,
            rollout["value"],
            rollout["next_value"],
            ended,
            settings["discount"],
            settings["gae_lambda"],
        )
        counted = advantages[real].astype(np.float64)
        count, first, second = self.learner._cluster.total(
            [counted.size, counted.sum(), np.square(counted).sum()]
        )
        mean = first / max(count, 1)
        # Once every episode goes equally well, advantages are only the critic's noise. Blown up to unit size,
        # they would walk a solved policy away from its solution.
        floor = _LEAST_DEVIATION if settings["scale_rewards"] else 1e-8
        standardized = (advantages - mean) / np.sqrt(max(second / max(count, 1) - mean**2, floor**2))
        return {
            "advantages": standardized.astype(np.float32),
            "value_targets": (advantages + rollout["value"]).astype(np.float32),
        }

    def reward_scale(self, rollout: Batch, ended: np.ndarray) -> float:
        returns, moments = np.empty(ended.shape), self.learner._return_moments
        carried = self.learner._settings["discount"] * ~ended
        for time in range(self.length):
            returns[:, time] = self.running_returns + rollout["rewards"][:, time]
            self.running_returns = returns[:, time] * carried[:, time]
        moments.update(returns[rollout["mask"]], self.learner._cluster.total)
        mean, variance = float(moments.mean.numpy()), float(moments.variance.numpy())
        # The mean's share keeps the scale sane when every return is the same, and 1 serves until any is paid.
        return 1 / (np.sqrt(variance + 0.01 * mean**2) or 1.0)

    def warm_up(self, rate: float) -> dict[str, float]:
        left, rising = int(self.learner._warmup_left.numpy()), 2 * self.learner._settings["warmup_rollouts"]
        if left:
            self.learner._warmup_left.assign(left - 1)
        if left > rising:
            return {"rate": rate, "actor_learns": 0.0}
        return {"rate": rate * (1 - left / (rising + 1)), "actor_learns": 1.0}
