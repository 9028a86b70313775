"""A policy's return from logs alone."""

from __future__ import annotations

import dataclasses
import math
import warnings
import weakref

import numpy as np

from tfrnnpolicy._internal import checks, files, trees
from tfrnnpolicy.evaluation.evaluate import evaluate
from tfrnnpolicy.export import runtime
from tfrnnpolicy.logs.episodes import Episodes
from tfrnnpolicy.offline.learned_env import LearnedEnv
from tfrnnpolicy.policy.adapting import checked_store
from tfrnnpolicy.policy.policy import Policy
from tfrnnpolicy.training.callbacks import KeepsBest
from tfrnnpolicy.training.metrics import Metrics

# Shares of a policy's steps outside the data: from the first on it is warned of, and from the second on the
# models' agreement means nothing.
_DOUBTFUL, _UNKNOWN = 0.2, 0.5
# The interval reaches this many deviations to each side, about Student's t for 95% with four members.
_DEVIATIONS = 3.0
_learned: weakref.WeakKeyDictionary[Episodes, dict[str, LearnedEnv]] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Estimate:
    """What `estimate_return` found.

    Attributes:
        mean_return: The undiscounted return of an episode, averaged over the models.
        low: With `high`, how far the models disagree. They are infinite if most steps are outside the data.
        high: See `low`. An error that all the models share is not in it.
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


def estimate_return(
    policy: Policy | files.PathLike,
    episodes: Episodes | LearnedEnv,
    *,
    horizon: int | None = None,
    greedy: bool = True,
    seed: int = 0,
) -> Estimate:
    """Plays a policy in a `LearnedEnv` of the episodes, and warns if it goes where they cannot judge it.

    Args:
        policy: A policy, or the path of an export.
        episodes: The first call on them fits the models, and later ones reuse those.
        horizon: As in `LearnedEnv`.
        greedy: Whether to take the likeliest action instead of sampling.
        seed: Seeds the models and the episodes.

    Raises:
        ValueError: If the log has no rewards, too few steps, only one action, lists or pictures.
    """
    found = _estimate(policy, _env_for(policy, episodes, horizon, seed), greedy, seed)
    _warn_if_outside(found)
    return found


class EvaluateOnLogs(KeepsBest):
    """Logs `estimated_return` and `outside_data` during `fit`, and keeps the best policy by them.

    A policy that stays within the data is preferred to any that mostly leaves them. List it before callbacks
    that monitor its logs.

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
        self._env = _env_for(self.model.policy, self._episodes, self._horizon, self._seed)

    def on_epoch_end(self, epoch: int, logs: Metrics | None = None) -> None:
        logs, epochs = {} if logs is None else logs, self.params["epochs"]
        logs |= {"estimated_return": math.nan, "outside_data": math.nan}
        if (epoch + 1) % (self._every or -(-epochs // 10)) and epoch + 1 < epochs:
            return
        found = _estimate(self.model.policy, self._env, self._greedy, self._seed)
        logs |= {"estimated_return": found.mean_return, "outside_data": found.outside_data}
        if found.outside_data <= _UNKNOWN:
            self.consider(found.mean_return)

    def on_train_end(self, logs: Metrics | None = None) -> None:
        super().on_train_end(logs)
        _warn_if_outside(_estimate(self.model.policy, self._env, self._greedy, self._seed))

    def earlier_returns(self) -> list[float]:
        history = self.model.history.history
        pairs = zip(history.get("estimated_return", []), history.get("outside_data", []))
        return [score for score, outside in pairs if outside <= _UNKNOWN]


def _env_for(
    policy: Policy | files.PathLike, episodes: Episodes | LearnedEnv, horizon: int | None, seed: int
) -> LearnedEnv:
    interface = policy.network.interface if isinstance(policy, Policy) else runtime.load(policy).interface
    if isinstance(episodes, LearnedEnv):
        if horizon is not None:
            raise ValueError("`horizon` was set when the `LearnedEnv` was made. Leave it out.")
        if any(episodes.names.get(name, part) != part for name, part in interface.names.items()):
            raise ValueError(
                f"The `LearnedEnv` has the names {episodes.names!s:.200}, and the policy others. Pass the "
                "episodes."
            )
        return episodes
    store = checked_store(interface, episodes, "`episodes`")
    known, key = (
        _learned.setdefault(episodes, {}),
        repr((store.names, "action_mask" in store.steps, horizon, seed)),
    )
    if key not in known:
        known[key] = LearnedEnv(Episodes(store), horizon, seed=seed)
    return known[key]


def _estimate(policy: Policy | files.PathLike, env: LearnedEnv, greedy: bool, seed: int) -> Estimate:
    visited = env.visited = []
    try:
        played = evaluate(policy, env, env.num_envs, seed=seed, greedy=greedy, verbose=0)
    finally:
        env.visited = None
    counted = np.arange(len(visited))[:, None] < played.lengths
    outside = env.support.outside(trees.take(trees.stack(visited), counted))
    returns = played.returns.reshape(env.members, -1)
    # The members' means vary by the models and by chance; the starts, which they share, add their own error.
    deviation = math.sqrt(returns.mean(1).var(ddof=1) + returns.mean(0).var() / returns.shape[1])
    reach = _DEVIATIONS * deviation if outside <= _UNKNOWN else math.inf
    return Estimate(
        played.mean_return, played.mean_return - reach, played.mean_return + reach, env.logged_return, outside
    )


def _warn_if_outside(found: Estimate) -> None:
    if found.outside_data > _DOUBTFUL:
        warnings.warn(
            f"The policy leaves the data: {found.outside_data:.0%} of its steps are like none in the log, so "
            f"the estimate of {found.mean_return:.4g} is a guess. Log more varied actions, or keep the "
            "policy nearer to the logged ones.",
            stacklevel=3,
        )
