"""Training on envs: what PPO, SAC and R2D2 have in common."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from tfrnnpolicy import checks
from tfrnnpolicy.learners.checkpoints import Position
from tfrnnpolicy.learners.loop import Logs
from tfrnnpolicy.learners.updater import Tally
from tfrnnpolicy.rollout.collector import Collector
from tfrnnpolicy.stepping.backends import EnvLike, open_envs
from tfrnnpolicy.stepping.envs import Envs

if TYPE_CHECKING:
    from tfrnnpolicy.learners.base import Learner

_DEFAULT_EPOCHS = 20


class OnlineRun:
    """Counts real env steps and episodes, over all workers, around an algorithm's iterations.

    The algorithm's `_online(run)` returns an object with `length` (time steps per iteration), `choose`,
    `replay`, `describe()`, `begin(resumed)` and `iterate(collector, rate, tally)`, which collects, learns,
    and returns the real steps that it took.
    """

    def __init__(
        self,
        learner: Learner,
        env: EnvLike,
        epochs: int | None,
        sizes: dict[str, Any],
        env_steps: Any,
        num_envs: Any,
        prefill: Any,
    ):
        self.learner, self.sizes, self.prefill, self.done = learner, sizes, prefill, 0
        self.total = checks.whole("env_steps", env_steps, "transitions, and is needed to train on an env")
        with contextlib.ExitStack() as cleanup:
            self.backend = cleanup.enter_context(
                contextlib.closing(open_envs(env, num_envs, learner._num_envs))
            )
            learner.policy._interface.check_fits(
                self.backend.observation_space, self.backend.action_space, "`env`"
            )
            self.algorithm = learner._online(self)
            self.replay = self.algorithm.replay
            if not learner._cluster.agrees(self.backend.num_envs, self.total):
                raise ValueError(
                    f"Workers differ in `num_envs` or `env_steps`: this one has {self.backend.num_envs} and "
                    f"{self.total}. They update together, so give them all the same."
                )
            self.stride = self.algorithm.length * self.backend.num_envs * learner._cluster.workers
            iterations = math.ceil(self.total / self.stride)
            self.epochs = (
                min(_DEFAULT_EPOCHS, iterations)
                if epochs is None
                else checks.whole("epochs", epochs, "epochs")
            )
            if self.epochs > iterations:
                raise ValueError(
                    f"`epochs` is {self.epochs}, but `env_steps`={self.total} is only {iterations} "
                    f"rollout(s) of {self.stride} steps, and each epoch needs one. Lower `epochs`, or raise "
                    "`env_steps`. (Passes over one rollout are PPO's `update_epochs`.)"
                )
            self.steps = math.ceil(iterations / self.epochs)
            self._cleanup = cleanup.pop_all()
        self._episodes = {"episode_return": math.nan, "episode_length": math.nan}

    def describe(self) -> str:
        length = self.algorithm.length
        return (
            f"{type(self.learner).__name__}: {self.total:,} env steps in {self.epochs} epoch(s). A step of "
            f"the bar is {self.stride:,} env steps ({self.stride // length} envs x {length}).\n"
            f"{self.algorithm.describe()}"
        )

    def start(self, position: Position) -> int:
        learner, policy = self.learner, self.learner.policy
        self.done = position.done
        rng = learner._rng(learner._cluster.rank)
        envs = Envs(self.backend, policy._interface, int(rng.integers(2**31 - self.backend.num_envs)))
        if self.backend.mask_source in ("info", "method") and not policy.masked_actions:
            warnings.warn(
                "`env` gives action masks, which this policy does not use. Build it with `from_env` or "
                "`masked_actions=True` to obey them.",
                stacklevel=4,
            )
        step = policy._acting.compiled(self.algorithm.choose, learner._mode)
        self.collector = Collector(policy, envs, step, rng)
        self.algorithm.begin(resumed=position.epoch > 0)
        # The budget may have been raised since the checkpoint.
        return (
            self.epochs
            if self.done >= self.total
            else min(position.epoch, self.done * self.epochs // self.total)
        )

    def epoch(self, index: int) -> Iterator[tuple[int, Logs]]:
        learner, finished = self.learner, self.collector.envs.finished
        start, goal = self.done, self.total * (index + 1) / self.epochs
        tally, episodes = Tally(), np.zeros(3)
        while self.done < goal or self.done == start:
            taken = self.algorithm.iterate(self.collector, learner._rate(self.done / self.total), tally)
            ends = [len(finished), sum(e.total_reward for e in finished), sum(e.length for e in finished)]
            finished.clear()
            taken, *ends = learner._cluster.total([taken, *ends])
            self.done, episodes = self.done + int(taken), episodes + ends
            learner._env_steps.value.assign_add(np.int64(taken), read_value=False)
            if episodes[0]:
                self._episodes = dict(zip(self._episodes, (episodes[1:] / episodes[0]).tolist()))
            steps = (
                self.steps if self.done >= goal else min((self.done - start) // self.stride, self.steps - 1)
            )
            yield steps, {**self._episodes, **tally.means(learner._logged)}

    def validate(self) -> Logs:
        return {"env_steps": float(self.learner._env_steps.numpy())}

    def close(self) -> None:
        self._cleanup.close()
