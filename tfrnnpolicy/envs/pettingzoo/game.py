"""One PettingZoo env, turn-based or parallel, as a game that goes from one decision to the next."""

from __future__ import annotations

import abc
import copy
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from tfrnnpolicy._internal.wording import warn
from tfrnnpolicy.envs.raw import check_step_result, reset_env

# PettingZoo's `AECEnv` or `ParallelEnv`.
ZooEnv = Any

# A deal may end a game before anyone moves, but not this many times running.
_MOST_RESETS = 100


class View(NamedTuple):
    """What an agent is shown."""

    observation: Any
    info: Mapping[str, Any]


class Exit(NamedTuple):
    """The end of an agent's episode, with what it was paid since its rewards were last taken."""

    terminated: bool
    truncated: bool
    view: View
    reward: float


def is_game(env: object) -> bool:
    """Whether it is a PettingZoo env, and not a class of them."""
    has_api = callable(getattr(env, "observation_space", None)) and hasattr(env, "step")
    return not isinstance(env, type | gym.Env | gym.vector.VectorEnv) and (
        has_api or hasattr(env, "possible_agents")
    )


def as_game(env: ZooEnv) -> Game:
    return _TurnBased(env) if hasattr(env, "agent_iter") else _Parallel(env)


def _refuse_garbling_wrappers(env: ZooEnv) -> None:
    while env is not None:
        if type(env).__name__.startswith("MultiEpisode"):
            raise ValueError(
                f"`{type(env).__name__}` resets the game inside an episode, and loses rewards when it does. "
                "Pass the game without that wrapper: it is reset after each episode anyway."
            )
        if type(env).__name__.startswith("turn_based_aec_to_parallel"):
            raise ValueError(
                "The game is turn-based, and `turn_based_aec_to_parallel` makes every agent act on every "
                "turn, with moves that are ignored. Pass the turn-based env itself."
            )
        inner = getattr(env, "__dict__", {})
        env = inner.get("env", inner.get("aec_env"))


class Game(abc.ABC):
    """An agent's *seat* is its place in `possible_agents`.

    Attributes:
        turns: What each seat that moves next is shown. If there is none, the game is over.
        has_moved: Whether each seat has moved in its present episode.
    """

    def __init__(self, env: ZooEnv):
        self.env = env
        self.agents: list[Hashable] = list(getattr(env, "possible_agents", ()))
        if not self.agents:
            raise ValueError(
                f"The PettingZoo env {env!r:.60} has no `possible_agents`: expected a list of every agent "
                "that can take part. Set it in the env's constructor."
            )
        _refuse_garbling_wrappers(env)
        self.turns: dict[int, View] = {}
        self.has_moved = [False] * len(self.agents)
        self._seats = {agent: seat for seat, agent in enumerate(self.agents)}
        self._present: set[Hashable] = set()
        self._rewards = [0.0] * len(self.agents)
        self._exits: dict[int, Exit] = {}

    def reset(self, seed: int | None) -> None:
        """Starts a new game. An agent that is out before the game's first move has no episode."""
        for _ in range(_MOST_RESETS):
            self.has_moved = [False] * len(self.agents)
            self._present = set()
            self._rewards = [0.0] * len(self.agents)
            self._exits = {}
            self._reset(seed)
            if self.turns:
                return
            seed = None
        raise ValueError(
            f"No agent has a move after {_MOST_RESETS} calls to the env's `reset`. It must put the agents "
            "that start in `env.agents`, and clear their terminations and truncations."
        )

    def move(self, actions: Sequence[Any]) -> dict[int, Exit]:
        """Plays `actions[seat]` for the seats in `turns`, and returns the episodes that this ended."""
        for seat in self.turns:
            self.has_moved[seat] = True
        self._exits = {}
        self._step({self.agents[seat]: actions[seat] for seat in self.turns})
        return self._exits

    def take_rewards(self) -> list[float]:
        """What each seat's present episode has been paid since the last call."""
        rewards, self._rewards = self._rewards, [0.0] * len(self.agents)
        return rewards

    @abc.abstractmethod
    def _reset(self, seed: int | None) -> None:
        """Resets the env, and sets `turns`."""

    @abc.abstractmethod
    def _step(self, actions: dict[Hashable, Any]) -> None:
        """Steps the env, and sets `turns`."""

    def _seat(self, agent: Hashable) -> int:
        if agent not in self._seats:
            raise ValueError(
                f"The agent {agent!r} is in the game, but not in `possible_agents`, which is "
                f"{self.agents!r:.200}. List every agent that can take part there."
            )
        return self._seats[agent]

    def _pay(self, agent: Hashable, reward: Any) -> None:
        if not isinstance(reward, int | float):
            array = np.asarray(reward)
            if array.size != 1 or array.dtype.kind not in "biuf":
                raise ValueError(f"`reward` is {reward!r:.60} for the agent {agent!r}: expected one number.")
            reward = array.item()
        if not math.isfinite(reward):
            raise ValueError(f"`reward` is {reward} for the agent {agent!r}: expected a finite number.")
        self._rewards[self._seat(agent)] += float(reward)

    def _end(self, agent: Hashable, terminated: bool, truncated: bool, view: View) -> None:
        seat = self._seat(agent)
        if view.observation is None and not terminated:
            terminated = True
            warn(
                "The env truncated an agent's episode and gave it no final observation, so it counts as "
                "terminated. Give every agent that leaves an observation."
            )
        # Copied at once, since some envs reuse one buffer for every observation.
        kept = View(copy.deepcopy(view.observation), dict(view.info))
        self._exits[seat] = Exit(bool(terminated), bool(truncated), kept, self._rewards[seat])
        self._rewards[seat] = 0.0
        self.has_moved[seat] = False
        self._present.discard(agent)


class _TurnBased(Game):
    def _reset(self, seed: int | None) -> None:
        self.env.reset(seed=seed)
        self._find_turn()

    def _step(self, actions: dict[Hashable, Any]) -> None:
        (action,) = actions.values()
        self.env.step(action)
        self._find_turn()

    def _find_turn(self) -> None:
        """Takes the steps by which ended agents leave, until one has a move or none is left."""
        env = self.env
        self.turns = {}
        while agents := env.agents:
            self._present.update(agents)
            agent = env.agent_selection
            observation, reward, terminated, truncated, info = env.last()
            self._pay(agent, reward)
            if not (terminated or truncated):
                self.turns[self._seat(agent)] = View(observation, info)
                break
            if self._seat(agent) in self._exits:
                raise ValueError(
                    f"The episode of {agent!r} has ended, and `step(None)` did not remove it from "
                    "`env.agents`. Begin `step` with `return self._was_dead_step(action)` for such an agent."
                )
            self._end(agent, terminated, truncated, View(observation, info))
            env.step(None)
        for agent in self._present.difference(agents):
            # It got no last turn on which `last()` could tell its reward. This dict is where that reads it.
            self._pay(agent, getattr(env, "_cumulative_rewards", {}).get(agent, 0.0))
            self._end(agent, True, False, View(None, {}))


class _Parallel(Game):
    _is_checked = False

    def _reset(self, seed: int | None) -> None:
        observations, infos = reset_env(self.env, seed=seed)
        self._present.update(self.env.agents)
        self._find_turns(observations, infos)

    def _step(self, actions: dict[Hashable, Any]) -> None:
        result = self.env.step(actions)
        if not self._is_checked:
            self._is_checked = True
            check_step_result(result)
        observations, rewards, terminations, truncations, infos = result
        ended = {agent for flags in (terminations, truncations) for agent, flag in flags.items() if flag}
        staying = set(self.env.agents) - ended
        self._present |= staying
        for agent, reward in rewards.items():
            if agent in self._present:
                self._pay(agent, reward)
        for agent in self._present - staying:
            terminated = terminations.get(agent, False) or agent not in ended
            view = View(observations.get(agent), infos.get(agent, {}))
            self._end(agent, terminated, truncations.get(agent, False), view)
        self._find_turns(observations, infos)

    def _find_turns(self, observations: Mapping[Hashable, Any], infos: Mapping[Hashable, Any]) -> None:
        """An agent that is in the game and is shown nothing waits."""
        self.turns = {
            self._seat(agent): View(observations[agent], infos.get(agent, {}))
            for agent in self.env.agents
            if agent in self._present and agent in observations
        }
        if self._present and not self.turns:
            raise ValueError(
                f"The env has the agents {self.env.agents!r:.200}, and gave none of them an observation: "
                f"expected a dict by agent, got {observations!r:.80}."
            )
