"""An env that is learned from logs."""

from __future__ import annotations

import copy

import numpy as np

from tfrnnpolicy._internal import checks, trees
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy._internal.wording import counted
from tfrnnpolicy.data.batch import Steps
from tfrnnpolicy.data.store import Store
from tfrnnpolicy.envs.env_batch import EnvBatch, Timestep
from tfrnnpolicy.logs.episodes import Episodes, store_of
from tfrnnpolicy.network import network
from tfrnnpolicy.offline.dynamics import Transitions, ensemble
from tfrnnpolicy.offline.support import Support
from tfrnnpolicy.policy.policy import acting_of
from tfrnnpolicy.spaces import masks
from tfrnnpolicy.spaces.spec import action_spec

_LONGEST_DEFAULT_HORIZON = 1000
_LEAST_STEPS, _LEAST_EPISODES = 500, 5
# Models know nothing far outside the log, so their numbers are kept within this many of its ranges from it.
_MARGIN = 0.25


class LearnedEnv(EnvBatch):
    """An ensemble of recurrent models of the logged env, which it fits when it is made.

    The models of equal episodes and seeds are fitted once, also for `estimate_return` and `EvaluateOnLogs`.
    Each episode starts where a logged one did. It lasts as long as that one if it was truncated, and else for
    `horizon` steps at most. Row `i` is played by member `i // rows`.

    Args:
        episodes: With rewards, and observations without lists or pictures.
        horizon: The env's time limit in steps. Longer logged episodes are cut into pieces of it. By default
            the longest episode's length, or 1,000 if that is less.
        members: The models in the ensemble.
        rows: The envs that each plays.
        seed: Seeds their weights and their share of the episodes.
        verbose: 1 for a progress bar while they are fitted, 0 for none. "auto" shows one in a terminal.

    Attributes:
        logged_return: The mean return of the logged episodes, or of their pieces.
        names: Those of the log.
        support: The logged steps, from which a distance can be measured.
        visited: While it is a list, it receives the models' inputs `[N, ...]` at each step.
    """

    can_idle = False

    def __init__(
        self,
        episodes: Episodes,
        horizon: int | None = None,
        *,
        members: int = 4,
        rows: int = 64,
        seed: int = 0,
        verbose: int | str = "auto",
    ):
        if not isinstance(episodes, Episodes):
            raise TypeError(
                f"`episodes`: expected Episodes, got {episodes!r:.80}. Load a log with `Episodes.load`."
            )
        if horizon is None:
            horizon = min(int(episodes.lengths.max()), _LONGEST_DEFAULT_HORIZON)
        self.time_limit = checks.whole("horizon", horizon, "steps")
        self.members = checks.whole("members", members, "models", 2)
        self.num_envs = self.members * checks.whole("rows", rows, "envs")
        self.observation_space, self.action_space = episodes.observation_space, episodes.action_space
        self.names = episodes.names
        store = store_of(episodes)
        age = np.arange(store.num_steps) - np.repeat(np.cumsum(store.lengths) - store.lengths, store.lengths)
        store = store.cut(np.flatnonzero(age % self.time_limit == 0))
        self.logged_return = float(store.returns().mean())
        self._transitions = Transitions(store)
        _check_enough(store, self._transitions.steps)
        self._limits = np.where(store.terminated, self.time_limit, store.lengths)
        # Even a slight chance in each step would cut most long episodes short.
        self._can_terminate = bool(store.terminated.any())
        self._ranges = {
            name: (
                values.min(0) - _MARGIN * np.ptp(values, axis=0),
                values.max(0) + _MARGIN * np.ptp(values, axis=0),
            )
            for name, values in {
                **self._transitions.views,
                "reward": self._transitions.steps["rewards"],
            }.items()
        }
        self.support = Support(self._transitions)
        self.visited: list[Steps] | None = None
        lessons = self._transitions.episodes()
        self._models = ensemble(lessons, self.members, checks.seed(seed), checks.verbosity(verbose))

    def reset(self, seed: int | None) -> Timestep:
        self._rng = np.random.default_rng(seed)
        rows = self.num_envs // self.members
        self._steps = [acting_of(model).for_rollouts(network.sample, "auto", rows) for model in self._models]
        self._states = [model.initial_state(rows) for model in self._models]
        # Every member gets the same starts, so that they differ only as models.
        self._order = self._rng.permutation(len(self._limits))
        self._places = np.tile(np.arange(rows), self.members)  # of each row's present start, in that order
        starts = self._order.take(self._places, mode="wrap")
        self._view = self._earlier = trees.take(self._transitions.views, self._transitions.starts[starts])
        self._left, self._is_first = self._limits[starts], np.ones(self.num_envs, bool)
        return self._timestep(np.zeros(self.num_envs), ~self._is_first, ~self._is_first)

    def send(self, actions: Tree) -> None:
        self._inputs = self._transitions.inputs(self._view, self._earlier, actions)
        if self.visited is not None:
            self.visited.append(self._inputs)

    def receive(self) -> Timestep:
        outcome = self._outcome()
        following = {name: outcome[name] for name in self._view}
        if "numbers" in following:
            following["numbers"] = np.clip(
                self._view["numbers"] + following["numbers"], *self._ranges["numbers"]
            )
        self._left = self._left - 1
        terminated = (outcome["terminated"] > 0) & self._can_terminate
        truncated = self._left == 0
        ended = self._is_first = terminated | truncated
        finals = trees.take(following, ended)
        self._earlier, self._view = dict(self._view), following

        self._places[ended] += self.num_envs // self.members
        starts = self._order.take(self._places[ended], mode="wrap")
        self._left[ended] = self._limits[starts]
        for name, values in self._transitions.views.items():
            self._earlier[name] = self._earlier[name].copy()
            self._earlier[name][ended] = self._view[name][ended] = values[self._transitions.starts[starts]]
        step = self._timestep(
            np.clip(outcome["reward"][:, 0], *self._ranges["reward"]), terminated, truncated
        )
        if ended.any():
            step.final_observations = self._transitions.observations(finals)
        return step

    def _outcome(self) -> Steps:
        """A sample of what each member expects for its rows."""
        outcomes = []
        for number, rows in enumerate(np.split(np.arange(self.num_envs), self.members)):
            inputs = trees.take({"observations": self._inputs, "is_first": self._is_first}, rows)
            noise = self._rng.random((len(rows), self._models[number].network.noise_size), np.float32)
            outcome, _, _, self._states[number] = self._steps[number](
                {**inputs, "state": self._states[number], "noise": noise}
            )
            outcomes.append(outcome)
        return trees.concatenate(outcomes)

    def _timestep(self, rewards: np.ndarray, terminated: np.ndarray, truncated: np.ndarray) -> Timestep:
        allowed = None
        if "allowed" in self._view:
            sizes = masks.choices(action_spec(self.action_space))
            runs = np.split(self._view["allowed"] > 0, np.cumsum(sizes)[:-1], 1)
            allowed = np.concatenate([run | ~run.any(1, keepdims=True) for run in runs], 1)
        observations = self._transitions.observations(self._view)
        return Timestep(
            observations,
            self._is_first,
            np.ones(self.num_envs, bool),
            rewards,
            terminated,
            truncated,
            allowed,
        )


def single_envs(env: LearnedEnv) -> list[LearnedEnv]:
    """One env for each member, whose episodes start in turn where that member's rows do."""
    singles = [copy.copy(env) for _ in range(env.members)]
    for single, model in zip(singles, env._models):  # noqa: SLF001
        single.members, single.num_envs, single._models = 1, 1, [model]  # noqa: SLF001
    return singles


def _check_enough(store: Store, steps: Steps) -> None:
    if not steps["rewards"].any():
        raise ValueError(
            "Every reward in the log is 0, so no policy is better than another. Name its rewards with "
            "`columns=`, or compute them with `reward=`, in `Episodes.load`."
        )
    if store.num_steps < _LEAST_STEPS or len(store.lengths) < _LEAST_EPISODES:
        raise ValueError(
            f"The log is too small to judge a policy: it has {counted(store.num_steps, 'step')} in "
            f"{counted(len(store.lengths), 'episode')}, and at least {_LEAST_STEPS} in {_LEAST_EPISODES} are "
            "needed. Log more, or cut a long run into pieces with `horizon=`."
        )
    if all((actions == actions[0]).all() for actions in trees.flatten(steps["actions"])):
        raise ValueError(
            "The log is too narrow to judge a policy: its action never changes, so it cannot show what "
            "another would do. Log some steps with other actions."
        )
