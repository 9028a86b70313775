"""What the sources that play envs share: the budget of env steps, and the metrics of episodes."""

from __future__ import annotations

import abc
import dataclasses
import math
import time
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np

from tfrnnpolicy._internal import checks
from tfrnnpolicy._internal.wording import counted, warn
from tfrnnpolicy.data.batch import Steps
from tfrnnpolicy.envs.checked import Finished
from tfrnnpolicy.envs.env_batch import COST_SUM, EnvBatch
from tfrnnpolicy.evaluation.evaluate import warn_if_absent
from tfrnnpolicy.logs.episodes import Episodes
from tfrnnpolicy.network.network import Choose
from tfrnnpolicy.rollout.collector import Collector
from tfrnnpolicy.training.fine_tuning import warn_of_unheard_entries
from tfrnnpolicy.training.learner import LearnerBase, generator_for, internals_of, reads_costs
from tfrnnpolicy.training.metrics import Metrics
from tfrnnpolicy.training.play_record import PlayRecord
from tfrnnpolicy.training.sources.base import Minibatches, Source, State

_DEFAULT_EPOCHS = 20
_OWN_LOGS = (
    "episode_return",
    "episode_length",
    "episodes",
    "reward_per_step",
    "steps_per_second",
    "env_steps",
    "epoch",
    "eval_return",
    "explained_variance",
    "stopped_early",
    "loss",
    "entropy",
)


@dataclasses.dataclass(frozen=True)
class EnvOptions:
    """The arguments of `fit` that apply only to envs."""

    env_steps: int | None = None
    num_envs: int | None = None
    prefill: Episodes | None = None
    info_keys: Sequence[str] | None = None
    workers: int | None = None


class EnvSource(Source):
    """Counts real env steps and episodes, over all workers. A subclass defines `_round_minibatches`.

    Args:
        learner: Whose policy plays.
        envs: They stay open when the source is closed.
        length: The time steps that a round takes from each env.
        epochs: As given to `fit`, like `options`.

    Attributes:
        budget: The env steps of the whole call.
        steps_taken: Those that have been taken.
        steps_per_round: The env steps of a round, over all workers.
        sums: Of the epoch so far, from which its metrics are computed.
    """

    steps: int
    step: int = 0
    choose: Choose | None = None

    def __init__(
        self, learner: LearnerBase, envs: EnvBatch, length: int, epochs: int | None, options: EnvOptions
    ):
        self.learner = learner
        self.cluster = cluster = internals_of(learner).cluster
        self.envs = envs
        self.length = length
        self.budget = checks.whole(
            "env_steps", options.env_steps, "transitions, and is needed to train on an env"
        )
        self.info_keys = checks.names("info_keys", options.info_keys or ())
        self.check_info_keys(_OWN_LOGS)
        if reads_costs(learner):
            if envs.agents:
                raise ValueError("`cost_limit` does not apply to games. Subtract the cost from the reward.")
            self.check_info_keys(["episode_cost"])
            self.info_keys = (*self.info_keys, COST_SUM)
        if not cluster.agrees(envs.num_envs, self.budget):
            raise ValueError(
                f"Workers differ in `num_envs` or `env_steps`: this one has {envs.num_envs} and "
                f"{self.budget}. They update together, so give them all the same."
            )
        self.steps_per_round = length * envs.num_envs * cluster.workers
        rounds = math.ceil(self.budget / self.steps_per_round)
        self.epochs = (
            min(_DEFAULT_EPOCHS, rounds) if epochs is None else checks.whole("epochs", epochs, "epochs")
        )
        if self.epochs > rounds:
            raise ValueError(
                f"`epochs` is {self.epochs}, but `env_steps`={self.budget} is only "
                f"{counted(rounds, 'round')} of {self.steps_per_round} steps, and each epoch needs one. "
                "Lower `epochs`, or raise `env_steps`. (Passes over one rollout are PPO's `update_epochs`.)"
            )
        self.steps = math.ceil(rounds / self.epochs)
        self.steps_taken = 0
        self._episodes_ended = 0.0
        self.play = PlayRecord(should_improve=False, reward_threshold=envs.reward_threshold)
        self.sums: dict[str, float] = {}  # over the epoch so far
        self._latest = dict.fromkeys(("episode_return", "episode_length", *self.info_keys), math.nan)

    def describe(self) -> str:
        rows = self.steps_per_round // self.length
        step = f"{self.steps_per_round:,} env steps ({counted(rows, 'env')} x {self.length})"
        if self.envs.agents:
            actions = f"each one agent's action ({rows} agents x {self.length})"
            step = f"up to {self.steps_per_round:,} env steps, {actions}"
        return (
            f"{type(self.learner).__name__}: {self.budget:,} env steps in {counted(self.epochs, 'epoch')}. "
            f"Each round collects {step}."
        )

    def check_info_keys(self, logged: Collection[str]) -> None:
        """Refuses a key of `info` that would replace one of the `logged` metrics, or be replaced by it."""
        for key in self.info_keys:
            if key in logged:
                raise ValueError(f"`info_keys` names {key!r}, which `fit` logs itself. Rename it in the env.")

    def warn_if_no_episode_ended(self) -> None:
        """Each call resets the envs, so a series of short calls never sees how an episode goes on."""
        is_later_call = self.learner.env_steps > self.steps_taken
        if is_later_call and not self._episodes_ended:
            steps = self.steps_taken // (self.envs.num_envs * self.cluster.workers)
            warn(
                f"No episode ended in this call to `fit`, which took {steps:,} steps in each env. Each call "
                "resets the envs, so later steps are never seen. Make one longer call, with a callback for "
                "what is done between calls, or lower `num_envs`."
            )

    def open_collector(self, rng: np.random.Generator) -> None:
        """Resets the envs. `rng` seeds them, and then shuffles or samples the updates' sequences."""
        self.rng = rng
        self.collector = Collector(
            self.learner.policy,
            self.envs,
            seed=int(rng.integers(2**31 - self.envs.num_envs)),
            info_keys=self.info_keys,
            choose=self.choose,
            mode=internals_of(self.learner).mode,
        )
        if self.envs.mask_source in ("info", "method") and not self.learner.policy.masked_actions:
            warn(
                "`env` gives action masks, which this policy does not use. Build it with `from_env` or "
                "`masked_actions=True` to obey them."
            )

    def start(self, epoch: int, resumed: bool) -> int:
        policy, fine_tuning = self.learner.policy, internals_of(self.learner).fine_tuning
        if policy.is_trained and not self.learner.env_steps:
            fine_tuning.begin(policy.network)
        self._holds_statistics = fine_tuning.is_on
        self.open_collector(generator_for(self.learner, self.cluster.rank))
        if not self.steps_taken:  # A resumed run has its own record back.
            # In a game, returns may stay level while every player improves.
            self.play.should_improve = not (policy.is_trained or self.envs.agents)
        self._has_finished = np.zeros(self.envs.num_envs, bool)
        self._env_steps = self.learner.env_steps
        if epoch and not self.steps_taken:
            self.steps_taken = math.ceil(self.budget * epoch / self.epochs)  # from `initial_epoch`
        # The budget may have been raised since the checkpoint.
        epoch_by_steps = min(epoch, self.steps_taken * self.epochs // self.budget)
        is_mid_epoch = bool(self.sums)
        if is_mid_epoch:
            return min(epoch_by_steps, self.epochs - 1)
        return self.epochs if self.steps_taken >= self.budget else epoch_by_steps

    def rounds(self, epoch: int) -> Iterator[Iterable[Minibatches]]:
        self._epoch_goal = self.budget * (epoch + 1) / self.epochs
        while self.steps_taken < self._epoch_goal or not self.sums.get("steps"):
            yield self._round()

    def progress(self, epoch: int) -> float:
        return self.steps_taken / self.budget

    def logs(self) -> Metrics:
        speed = self._ratio("steps", "seconds") * self.cluster.workers if self.sums.get("steps") else 0.0
        return {
            **{"episode_cost" if name == COST_SUM else name: mean for name, mean in self._latest.items()},
            "episodes": self.sums.get("episodes", 0.0),
            "reward_per_step": self._ratio("reward", "steps"),
            "steps_per_second": speed,
            "env_steps": float(self._env_steps),
        }

    def end_epoch(self) -> None:
        episodes = self.sums.get("episodes", 0.0)
        self._episodes_ended += episodes
        for key in self.info_keys:
            warn_if_absent(key, self.sums.get(f"{key} count", 0.0), episodes)
        self.sums = {}
        self.step = 0

    def identity(self) -> dict[str, str]:
        if self.envs.env_id is not None:
            return {"env": self.envs.env_id}
        return {} if self.envs.env_class is None else {"env class": self.envs.env_class}

    def get_state(self) -> State:
        own = {"done": self.steps_taken, "sums": dict(self.sums), "latest": dict(self._latest)}
        return own | {"envs": self.envs.get_state(), "play": self.play.get_state()}

    def set_state(self, state: State) -> None:
        if state.get("envs"):
            self.envs.set_state(state["envs"])
        if "play" in state:
            self.play.set_state(state["play"])
        self.steps_taken = state["done"]
        self.sums = state.get("sums", {})
        if self.sums:  # in the middle of an epoch, whose episodes so far still count
            self._latest |= {name: mean for name, mean in state["latest"].items() if name in self._latest}

    @abc.abstractmethod
    def _round_minibatches(self, restarted: bool) -> Iterator[Minibatches]:
        """One round, which ends by calling `_count_round`. `restarted`: whether all envs were just reset."""

    def _is_last_round(self, steps: int) -> bool:
        """Whether this worker's `steps`, and as many from each other, use up the budget."""
        return self.steps_taken + self.cluster.total(steps) >= self.budget

    def _update_statistics(self, steps: Steps) -> None:
        """The statistics of a policy that came trained are held, since its actions would move with them."""
        net, real = self.learner.policy.network, steps["mask"]
        net.normalizer.seen.update(steps["observations"], real, self.cluster.greatest)
        if not self._holds_statistics:
            net.normalizer.update(steps, real, self.cluster.total)
        elif not self.step:
            warn_of_unheard_entries(net, steps, real)

    def _take_episodes(self) -> list[Finished]:
        """The episodes that have ended since the last call."""
        finished, self.collector.envs.finished = self.collector.envs.finished, []
        return finished

    def _round(self) -> Iterator[Minibatches]:
        self._round_began = time.perf_counter()
        restarted = self.collector.recover()
        self._has_finished &= not restarted
        yield from self._round_minibatches(restarted)

    def _count_round(self, steps: Steps, episodes: list[Finished], more_sums: Metrics) -> None:
        """Adds a round's steps, the episodes that ended in them and any more numbers to the epoch's sums."""
        self.play.add(steps, episodes)
        found = {"steps": steps["mask"].sum(), "reward": steps["rewards"].sum(dtype=np.float64)}
        found |= more_sums | self._episode_sums(episodes)
        found["seconds"] = time.perf_counter() - self._round_began
        in_first_episode, *totals = self.cluster.total([self._in_first_episode(), *found.values()]).tolist()
        new_steps = int(totals[0])
        for name, total in zip(found, totals):
            self.sums[name] = self.sums.get(name, 0.0) + total
        self.steps_taken += new_steps
        internals_of(self.learner).env_steps.value.assign_add(np.int64(new_steps), read_value=False)
        self._env_steps = self.learner.env_steps
        # Until every env has finished an episode, only the short ones have, and their mean would mislead.
        if self.sums["episodes"] and not in_first_episode:
            self._latest["episode_return"] = self._ratio("return", "episodes")
            self._latest["episode_length"] = self._ratio("length", "episodes")
            self._latest |= {key: self._ratio(f"{key} sum", f"{key} count") for key in self.info_keys}
        rounds = int(self.sums["steps"]) // self.steps_per_round
        self.step = self.steps if self.steps_taken >= self._epoch_goal else min(rounds, self.steps - 1)

    def _in_first_episode(self) -> int:
        """How many rows have yet to finish an episode. An agent that has not joined is not waited for."""
        unfinished = ~self._has_finished
        return int(
            (unfinished & (self.collector.envs.lengths > 0) if self.envs.can_wait else unfinished).sum()
        )

    def _episode_sums(self, finished: list[Finished]) -> Metrics:
        self._has_finished[[episode.env for episode in finished]] = True
        sums = {
            "episodes": float(len(finished)),
            "return": sum(episode.total_reward for episode in finished),
            "length": sum(episode.length for episode in finished),
        }
        for key in self.info_keys:
            known = [episode.info[key] for episode in finished if not math.isnan(episode.info[key])]
            sums |= {f"{key} sum": sum(known), f"{key} count": len(known)}
        return sums

    def _ratio(self, numerator: str, denominator: str) -> float:
        return self.sums[numerator] / self.sums[denominator] if self.sums.get(denominator) else math.nan
