"""A policy's return from logs alone."""

from __future__ import annotations

import dataclasses
import math
import os
from typing import NamedTuple

import numpy as np

from tfrnnpolicy._internal import checks, files, trees
from tfrnnpolicy._internal.wording import warn
from tfrnnpolicy.data.batch import Steps
from tfrnnpolicy.data.store import Store
from tfrnnpolicy.evaluation.evaluate import evaluate
from tfrnnpolicy.export import runtime
from tfrnnpolicy.logs.episodes import Episodes
from tfrnnpolicy.offline.learned_env import LearnedEnv, single_envs
from tfrnnpolicy.policy.adapting import checked_store
from tfrnnpolicy.policy.policy import Policy
from tfrnnpolicy.rollout.collector import PolicyLike
from tfrnnpolicy.rollout.controllers import is_controller
from tfrnnpolicy.training.callbacks import KeepsBest
from tfrnnpolicy.training.metrics import Metrics
from tfrnnpolicy.training.sources.base import State

# Shares of a policy's steps outside the data: from the first on it is warned of, and from the second on the
# models' agreement means nothing.
_DOUBTFUL, _UNKNOWN = 0.2, 0.5
# The interval reaches this many deviations to each side, about Student's t for 95% with four members.
_DEVIATIONS = 3.0
# The models' disagreement misses the errors that they share. Those are smallest for a policy like the logged
# ones, so the interval also reaches this share of the estimate's distance from the log's mean.
_SHARED_ERROR = 0.25


@dataclasses.dataclass(frozen=True)
class Estimate:
    """What `estimate_return` found.

    Attributes:
        mean_return: The undiscounted return of an episode, averaged over the models.
        low: With `high`, an interval that widens with the models' disagreement, and with the distance from
            `logged_return`.
        high: See `low`. Both are infinite if most steps are outside the data.
        logged_return: The mean return in the log.
        outside_data: The share of the policy's steps that no logged step is like.
    """

    mean_return: float
    low: float
    high: float
    logged_return: float
    outside_data: float

    def __str__(self) -> str:
        interval = f"{self.low:.4g} to {self.high:.4g}" if math.isfinite(self.low) else "not to be trusted"
        return (
            f"estimated return {self.mean_return:.4g} ({interval}), logged {self.logged_return:.4g}; "
            f"{self.outside_data:.0%} of the policy's steps lie outside the data"
        )


class _Judged(NamedTuple):
    estimate: Estimate
    by_member: np.ndarray  # each model's mean return


def estimate_return(
    policy: PolicyLike,
    episodes: Episodes | LearnedEnv,
    *,
    horizon: int | None = None,
    greedy: bool = True,
    seed: int = 0,
) -> Estimate:
    """Plays a policy in a `LearnedEnv` of the episodes, and warns if it goes where they cannot judge it.

    Args:
        policy: A policy, the path of an export, or a function from an observation to an action. If the
            function has a `reset()`, that is called as each episode starts.
        episodes: The first call on them fits the models, and later ones reuse those.
        horizon: As in `LearnedEnv`.
        greedy: Whether to take the likeliest action instead of sampling.
        seed: Seeds the models and the episodes.

    Raises:
        ValueError: If the log has no rewards, too few steps, only one action, lists or pictures.
    """
    found = _judge(policy, _env_for(policy, episodes, horizon, seed, "auto"), greedy, seed).estimate
    _warn_if_outside(found)
    return found


class EvaluateOnLogs(KeepsBest):
    """Logs `estimated_return` and `outside_data` during `fit`, and keeps the best policy by them.

    It chooses cautiously. The starting weights are the first candidate. Later ones replace the best so far
    only if their gain exceeds the models' disagreement about it, and if most of their steps lie within the
    data. List it before callbacks that monitor its metrics.

    Args:
        episodes: As in `estimate_return`, like `horizon`, `greedy` and `seed`. They may be those trained on.
        every: Epochs between estimates; by default so that there are about 10. The last epoch always has one,
            and those without log NaN.
        restore_best: Whether the policy gets its best weights back when training ends.
        filepath: If given, each new best policy is saved to this `.keras` file.

    Attributes:
        best_return: The estimate of the best policy so far.
    """

    monitor = "estimated_return"

    def __init__(
        self,
        episodes: Episodes | LearnedEnv,
        *,
        every: int | None = None,
        restore_best: bool = True,
        filepath: files.PathLike | None = None,
        horizon: int | None = None,
        greedy: bool = True,
        seed: int = 0,
    ):
        super().__init__(restore_best, filepath)
        self._episodes, self._horizon, self._greedy, self._seed = episodes, horizon, greedy, checks.seed(seed)
        self._every = None if every is None else checks.whole("every", every, "epochs")

    def on_train_begin(self, logs: Metrics | None = None) -> None:
        super().on_train_begin(logs)
        verbose = self.params.get("verbose", 0)
        self._env = _env_for(self.model.policy, self._episodes, self._horizon, self._seed, verbose)
        self._best_by_member: np.ndarray | None = None
        self._kept_start = False

    def _consider_start(self) -> None:
        # The best of an earlier call was judged in models that may since have changed.
        self.best_return, self._best_weights = -math.inf, None
        judged = self._judge()
        if self.model.policy.is_trained:  # Untrained weights are not worth defending with caution.
            self._best_by_member = judged.by_member
            self._keep(judged.estimate.mean_return)
        elif judged.estimate.outside_data <= _UNKNOWN:
            self._keep(judged.estimate.mean_return)
        self._kept_start = self._best_weights is not None

    def on_epoch_end(self, epoch: int, logs: Metrics | None = None) -> None:
        logs, epochs = {} if logs is None else logs, self.params["epochs"]
        logs |= {"estimated_return": math.nan, "outside_data": math.nan}
        if (epoch + 1) % (self._every or -(-epochs // 10)) and epoch + 1 < epochs:
            return
        judged = self._judge()
        logs |= {
            "estimated_return": judged.estimate.mean_return,
            "outside_data": judged.estimate.outside_data,
        }
        self._consider(judged)

    def on_train_end(self, logs: Metrics | None = None) -> None:
        super().on_train_end(logs)
        self._final = self._judge().estimate
        _warn_if_outside(self._final)

    def _verdict(self, log: Store) -> str:
        found = self._final
        if found.outside_data > _DOUBTFUL:
            verdict = f"Unchecked: {found}. Play the policy in an env, or log more varied actions."
        else:
            verdict = (
                f"{'Better' if found.low > found.logged_return else 'Not better'} than the log: {found}."
            )
        if self._kept_start and self._restore_best:
            verdict += " No epoch was clearly better than the starting weights, so those were kept."
        return verdict

    def get_state(self) -> State:
        return super().get_state() | {"by_member": self._best_by_member, "kept_start": self._kept_start}

    def set_state(self, state: State) -> None:
        super().set_state(state)
        self._best_by_member, self._kept_start = state.get("by_member"), state.get("kept_start", False)

    def earlier_returns(self) -> list[float]:
        history = self.model.history.history
        pairs = zip(history.get("estimated_return", []), history.get("outside_data", []))
        return [score for score, outside in pairs if outside <= _UNKNOWN]

    def _judge(self) -> _Judged:
        return _judge(self.model.policy, self._env, self._greedy, self._seed)

    def _consider(self, judged: _Judged) -> None:
        estimate, best = judged.estimate, self._best_by_member
        if estimate.outside_data > _UNKNOWN:
            return
        if best is None or best.shape != judged.by_member.shape:
            is_better = estimate.mean_return >= max([self.best_return, *self.earlier_returns()])
        else:
            gains = judged.by_member - best
            ties_with_start = self._kept_start and not gains.any()
            is_better = gains.mean() >= gains.std(ddof=1) and not ties_with_start
        if is_better:
            self._best_by_member, self._kept_start = judged.by_member, False
            self._keep(estimate.mean_return)


def _env_for(
    policy: PolicyLike, episodes: Episodes | LearnedEnv, horizon: int | None, seed: int, verbose: int | str
) -> LearnedEnv:
    interface = None
    if isinstance(policy, Policy | str | os.PathLike):
        interface = policy.network.interface if isinstance(policy, Policy) else runtime.load(policy).interface
    if not isinstance(episodes, LearnedEnv):
        if interface is not None:
            episodes = Episodes(checked_store(interface, episodes, "`episodes`"))
        return LearnedEnv(episodes, horizon, seed=seed, verbose=verbose)
    if horizon is not None:
        raise ValueError("`horizon` was set when the `LearnedEnv` was made. Leave it out.")
    if interface and any(episodes.names.get(name, part) != part for name, part in interface.names.items()):
        raise ValueError(
            f"The `LearnedEnv` has the names {episodes.names!s:.200}, and the policy others. Pass the "
            "episodes."
        )
    return episodes


def _judge(policy: PolicyLike, env: LearnedEnv, greedy: bool, seed: int) -> _Judged:
    # A function may keep state, so it plays one episode after another.
    batches = single_envs(env) if is_controller(policy) else [env]
    played = [_play(policy, batch, env.num_envs // len(batches), greedy, seed) for batch in batches]
    returns = np.concatenate([one for one, _ in played]).reshape(env.members, -1)
    outside = env.support.outside(trees.concatenate([steps for _, steps in played]))
    mean = float(returns.mean())
    # The members' means vary by the models and by chance; the starts, which they share, add their own error.
    deviation = math.sqrt(returns.mean(1).var(ddof=1) + returns.mean(0).var() / returns.shape[1])
    shared_error = _SHARED_ERROR * (mean - env.logged_return)
    reach = math.hypot(_DEVIATIONS * deviation, shared_error) if outside <= _UNKNOWN else math.inf
    return _Judged(Estimate(mean, mean - reach, mean + reach, env.logged_return, outside), returns.mean(1))


def _play(
    policy: PolicyLike, env: LearnedEnv, episodes: int, greedy: bool, seed: int
) -> tuple[np.ndarray, Steps]:
    """The returns `[episodes]`, and the models' inputs `[steps, ...]` in those episodes."""
    visited = env.visited = []
    try:
        played = evaluate(policy, env, episodes, seed=seed, greedy=greedy, verbose=0)
    finally:
        env.visited = None
    counted = np.arange(len(visited))[:, None] < played.lengths.reshape(env.num_envs, -1).sum(1)
    return played.returns, trees.take(trees.stack(visited), counted)


def _warn_if_outside(found: Estimate) -> None:
    if found.outside_data > _DOUBTFUL:
        warn(
            f"The policy leaves the data: {found.outside_data:.0%} of its steps are like none in the log, so "
            f"the estimate of {found.mean_return:.4g} is a guess. Log more varied actions, or keep the "
            "policy nearer to the logged ones."
        )
