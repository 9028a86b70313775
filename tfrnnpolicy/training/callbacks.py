"""Keras callbacks for learners."""

from __future__ import annotations

import math
import os
import weakref
from collections.abc import Sequence

import keras
import numpy as np

from tfrnnpolicy._internal import checks, files
from tfrnnpolicy.data.store import Store
from tfrnnpolicy.envs.checked import CheckedEnvs
from tfrnnpolicy.envs.opening import EnvLike, opened
from tfrnnpolicy.evaluation.evaluate import Evaluation, evaluate, record
from tfrnnpolicy.logs.episodes import store_of
from tfrnnpolicy.training.learner import reads_costs
from tfrnnpolicy.training.metrics import Metrics
from tfrnnpolicy.training.sources.base import Source, State
from tfrnnpolicy.training.sources.logged import EpisodeSource

_OTHER_SEEDS = 1 << 20  # Flipping this bit gives a seed that no env of the evaluations had.
_LENGTH_TOLERANCE = 0.1


class KeepsBest(keras.callbacks.Callback):
    """What callbacks share that score the policy as the metric `monitor`, and keep its best weights."""

    monitor: str

    def __init__(self, restore_best: bool, filepath: files.PathLike | None):
        super().__init__()
        self.best_return = -math.inf
        self._restore_best = restore_best
        self._filepath = filepath
        self._best_weights: list[np.ndarray] | None = None
        self._scored_policy: weakref.ref[keras.Model] | None = None

    def on_train_begin(self, logs: Metrics | None = None) -> None:
        """Forgets the best of any other policy, and refuses now what would fail after the first epoch."""
        if self._scored_policy is not None and self._scored_policy() is not self.model.policy:
            self.best_return, self._best_weights = -math.inf, None
        self._scored_policy = weakref.ref(self.model.policy)
        self._has_start = False
        if reads_costs(self.model) and (self._restore_best or self._filepath is not None):
            raise ValueError(
                f"{type(self).__name__} keeps the weights with the highest return whatever they cost, which "
                "would undo `cost_limit`. Pass it `restore_best=False`, and no `filepath`."
            )
        if self._filepath is not None:
            if not os.fspath(self._filepath).endswith(".keras"):
                raise ValueError(f"`filepath` must end in .keras, got {os.fspath(self._filepath)!r}.")
            files.check_writable("filepath", self._filepath)
            self.model.policy.get_config()

    def on_epoch_begin(self, epoch: int, logs: Metrics | None = None) -> None:
        """The starting weights are a candidate too, so that training cannot end worse than it began."""
        # Not in `on_train_begin`, where a resumed run has yet to get its state back.
        if not self._has_start and not self.earlier_returns():
            self._consider_start()
        self._has_start = True

    def _consider_start(self) -> None:
        """Scores the policy before any update, and passes the score to `consider`."""
        raise NotImplementedError

    def consider(self, score: float) -> None:
        """Keeps the policy's present weights, unless earlier ones scored higher."""
        # A checkpoint without our state still has the earlier scores, and a better file must be kept.
        self.best_return = max([self.best_return, *self.earlier_returns()])
        if score >= self.best_return:
            self._keep(score)

    def _keep(self, score: float) -> None:
        """Makes the policy's present weights the best ones."""
        self.best_return = score
        self._best_weights = self.model.policy.get_weights()
        if self._filepath is not None:
            self.model.policy.save(self._filepath)

    def _verdict(self, log: Store) -> str:
        """After a `fit` on `log`: how the final policy compares with its mean return."""
        raise NotImplementedError

    def on_train_end(self, logs: Metrics | None = None) -> None:
        if not self._restore_best:
            return
        if self._best_weights is not None:
            self.model.policy.set_weights(self._best_weights)
        elif (
            self._filepath is not None
            and files.local_path(self._filepath).exists()
            and self.earlier_returns()
        ):
            self.model.policy.load_weights(self._filepath)

    def get_state(self) -> State:
        """What a checkpoint keeps of it. Any callback can have this pair of methods."""
        return {"best_return": self.best_return, "best_weights": self._best_weights}

    def set_state(self, state: State) -> None:
        self.best_return = state["best_return"]
        self._best_weights = state["best_weights"]
        self._has_start = True

    def earlier_returns(self) -> list[float]:
        """The scores in the history that count."""
        return [score for score in self.model.history.history.get(self.monitor, []) if not math.isnan(score)]


class EvaluateInEnv(KeepsBest):
    """Plays episodes after each epoch, logs their mean as `eval_return`, and keeps the best policy.

    The starting weights are played too, and kept if no epoch does as well. List it before callbacks that
    monitor `eval_return`.

    Args:
        env: A Gymnasium id, a function that makes an env, an env or a vector env. If it is the very env that
            is trained on, the training episodes under way are dropped at each evaluation.
        episodes: Episodes in each evaluation.
        restore_best: Whether the policy gets its best weights back when training ends.
        filepath: If given, each new best policy is saved to this `.keras` file.
        stop_at: If given, training stops once the mean return reaches it.
        seed: Every evaluation plays the same episodes, so that epochs are compared fairly.
        greedy: Whether to take the likeliest action instead of sampling.
        info_keys: Keys of `info` whose mean at the end of the episodes is logged, after `eval_`.
        workers: How many processes step the envs. By default this one does.

    Attributes:
        best_return: The best mean return so far.
    """

    monitor = "eval_return"

    def __init__(
        self,
        env: EnvLike,
        episodes: int = 20,
        *,
        restore_best: bool = True,
        filepath: files.PathLike | None = None,
        stop_at: float | None = None,
        seed: int = 0,
        greedy: bool = True,
        info_keys: Sequence[str] = (),
        workers: int | None = None,
    ):
        super().__init__(restore_best, filepath)
        self.greedy = greedy
        self._env = env
        self._workers = workers
        self._episodes = checks.whole("episodes", episodes, "episodes")
        self._seed = checks.seed(seed) if seed is not None else None
        self._info_keys = checks.names("info_keys", info_keys)
        if "return" in self._info_keys:
            raise ValueError(
                "`info_keys` names 'return', which would replace `eval_return`. Rename it in the env."
            )
        self._stop_at = None if stop_at is None else checks.within("stop_at", stop_at, -math.inf)

    def on_train_begin(self, logs: Metrics | None = None) -> None:
        super().on_train_begin(logs)
        with opened(self._env, default=self._workers or 1, workers=self._workers) as envs:
            CheckedEnvs(envs, self.model.policy.network.interface, self._seed)

    def _consider_start(self) -> None:
        self.consider(self._play().mean_return)

    def on_epoch_end(self, epoch: int, logs: Metrics | None = None) -> None:
        found = self._play()
        if logs is not None:
            logs["eval_return"] = found.mean_return
            logs |= {f"eval_{key}": mean for key, mean in found.mean_info.items()}
        self.consider(found.mean_return)
        if self._stop_at is not None and found.mean_return >= self._stop_at:
            self.model.stop_training = True

    def _verdict(self, log: Store) -> str:
        # New episodes, since the best weights were chosen by their luck in the others.
        seed = None if self._seed is None else self._seed ^ _OTHER_SEEDS
        episodes = record(
            self.model.policy, self._env, self._episodes, seed=seed, greedy=self.greedy, workers=self._workers
        )
        played = store_of(episodes)
        returns, logged = played.returns(), log.returns()
        result = f"the policy returns {returns.mean():.4g} in the env"
        if not logged.any():
            return f"Unchecked: {result}, and the log has no rewards to compare that with."
        if _is_cut_shorter(log, played) or _is_cut_shorter(played, log):
            return (
                f"Unchecked: {result}, in episodes of {played.lengths.mean():,.0f} steps, and the log's have "
                f"{log.lengths.mean():,.0f}. Give both the same time limit."
            )
        if len(returns) == 1:
            return f"Unchecked: {result}, in one episode. Pass `EvaluateInEnv` more `episodes`."
        is_better = returns.mean() - 2 * returns.std(ddof=1) / math.sqrt(len(returns)) > logged.mean()
        judgement = "Better than the log" if is_better else "Not better than the log"
        return f"{judgement}: {result}, and the log's mean is {logged.mean():.4g}."

    def _play(self) -> Evaluation:
        return evaluate(
            self.model.policy,
            self._env,
            self._episodes,
            seed=self._seed,
            greedy=self.greedy,
            info_keys=self._info_keys,
            workers=self._workers,
            verbose=0,
        )


def verdict_after_fit(source: Source, callbacks: Sequence[keras.callbacks.Callback]) -> str | None:
    """For a call to `fit` on `Episodes`: whether the policy is better than the log, in a sentence."""
    if not isinstance(source, EpisodeSource):
        return None
    # An env is the better judge.
    judges = sorted(
        (one for one in callbacks if isinstance(one, KeepsBest)),
        key=lambda one: not isinstance(one, EvaluateInEnv),
    )
    if judges:
        return judges[0]._verdict(source.store)  # noqa: SLF001
    has_rewards = source.store.returns().any()
    on_logs = "`callbacks=[trp.EvaluateOnLogs(episodes)]` to judge it by the log, or " if has_rewards else ""
    return (
        f"Unchecked: a falling loss does not show that the policy is any good. Pass {on_logs}"
        "`callbacks=[trp.EvaluateInEnv(env)]` to play it."
    )


def _is_cut_shorter(episodes: Store, others: Store) -> bool:
    """Whether a time limit ends `episodes` well before `others` end, so that returns do not compare."""
    longest = episodes.lengths.argmax()
    if episodes.terminated[longest]:
        return False
    # If some terminate, the longest one shows the limit. Otherwise they may have been cut at any length.
    limit = episodes.lengths[longest] if episodes.terminated.any() else episodes.lengths.mean()
    return bool(others.lengths.mean() > (1 + _LENGTH_TOLERANCE) * limit)
