"""Keras callbacks for learners."""

from __future__ import annotations

import os
from typing import Any

import keras

from tfrnnpolicy import checks, files
from tfrnnpolicy.rollout.evaluation import evaluate
from tfrnnpolicy.stepping.backends import EnvLike


class EvaluateInEnv(keras.callbacks.Callback):
    """Plays greedy episodes after each epoch, logs their mean as `eval_return`, and keeps the best policy.

    List it before callbacks that monitor `eval_return`.

    Args:
        env: A Gymnasium id, a function that makes an env, an env or a vector env; not the one trained on.
        episodes: Episodes in each evaluation.
        restore_best: Whether the policy gets its best weights back when training ends.
        filepath: If given, each new best policy is saved to this `.keras` file.
        stop_at: If given, training stops once the mean return reaches it.
        seed: Every evaluation plays the same episodes, so that epochs are compared fairly.

    Attributes:
        best_return: The best mean return so far.
    """

    def __init__(
        self,
        env: EnvLike,
        episodes: int = 20,
        *,
        restore_best: bool = True,
        filepath: files.PathLike | None = None,
        stop_at: float | None = None,
        seed: int = 0,
    ):
        super().__init__()
        self._env, self._episodes, self._seed = env, checks.whole("episodes", episodes, "episodes"), seed
        self._restore_best, self._filepath, self._stop_at = restore_best, filepath, stop_at
        self.best_return, self._best_weights = -float("inf"), None

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        policy = self.model.policy
        logs["eval_return"] = found = evaluate(policy, self._env, self._episodes, seed=self._seed).mean_return
        # A resumed run has the earlier scores, and must not overwrite a better file with a worse policy.
        self.best_return = max([self.best_return, *self._earlier_returns()])
        if found >= self.best_return:
            self.best_return, self._best_weights = found, policy.get_weights()
            if self._filepath is not None:
                policy.save(self._filepath)
        if self._stop_at is not None and found >= self._stop_at:
            self.model.stop_training = True

    def on_train_end(self, logs: Any = None) -> None:
        if not self._restore_best:
            return
        if self._best_weights is not None:
            self.model.policy.set_weights(self._best_weights)
        elif self._filepath is not None and os.path.exists(self._filepath) and self._earlier_returns():
            self.model.policy.load_weights(self._filepath)  # the best came before the run was resumed

    def _earlier_returns(self) -> list[float]:
        return self.model.history.history.get("eval_return", [])
