"""Games that are stepped one after another, with a row for each agent of each."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from tfrnnpolicy.envs.pettingzoo.game import Exit, Game, View, ZooEnv, as_game
from tfrnnpolicy.envs.raw import (
    Description,
    Ended,
    Extras,
    RawEnvs,
    RawStep,
    Turn,
    close_all,
    find_mask,
    mask_source_of,
)
from tfrnnpolicy.spaces.spec import MASK_KEY, holds_mask


class AgentEnvs(RawEnvs):
    """PettingZoo envs, each of which is reset within the step that ends its game.

    A row that has no move shows None. If those that have one are sent None, their game stands still.
    """

    def __init__(self, envs: list[ZooEnv]):
        self.envs = envs
        self._games = [as_game(env) for env in envs]
        self._size = len(self._games[0].agents)
        for game in self._games:
            if game.agents != self._games[0].agents:
                raise ValueError(
                    f"The games differ in `possible_agents`: one has {self._games[0].agents!r:.200}, and "
                    f"another {game.agents!r:.200}. The function given as `env` must make them all alike."
                )
        first = self._games[0]
        spaces = tuple(
            (first.env.observation_space(agent), first.env.action_space(agent)) for agent in first.agents
        )
        self.description = Description(
            len(self._games) * self._size,
            *spaces[0],
            env_id=getattr(first.env, "metadata", {}).get("name"),
            time_limit=None,
            agents=tuple(map(str, first.agents)) * len(self._games),
            rows_per_env=self._size,
            critic_keys=tuple(getattr(first.env, "critic_keys", ())),
            env_class=type(unwrapped(first.env)).__name__,
            agent_spaces=spaces * len(self._games),
        )

    def simulators(self) -> list[object]:
        return [unwrapped(env) for env in self.envs]

    def reset(self, seed: int | None, extras: Extras) -> RawStep:
        given = []
        for number, game in enumerate(self._games):
            game.reset(None if seed is None else seed + number * self._size)
            given.append(next(iter(game.turns.values())).observation)
            game.turns = _copied(game.turns)
        self._share_a_buffer = len(given) > 1 and given[0] is given[1] and hasattr(given[0], "__len__")
        self._extras = extras
        views = [view for game in self._games for view in game.turns.values()]
        in_info = any(view.info.get(MASK_KEY) is not None for view in views)
        spaces = [space for space, _ in self.description.agent_spaces]
        space = next((space for space in spaces if holds_mask(space, extras.mask_key)), spaces[0])
        self._mask_source = mask_source_of(space, extras.mask_key, in_info=in_info, has_method=False)
        self._actions: Sequence[Any] = [None] * self.description.rows
        return self.receive()._replace(mask_source=self._mask_source)

    def send(self, actions: Sequence[Any]) -> None:
        self._actions = actions

    def receive(self) -> RawStep:
        rows = len(self._actions)
        # Masks are reported even if the learner takes none, since an opponent may.
        step = RawStep([None] * rows, [0.0] * rows, [None] * rows, [], [Turn.WAITS] * rows, [False] * rows)
        for first, game in zip(range(0, rows, self._size), self._games):
            if self._actions[first + next(iter(game.turns))] is not None:
                self._move(step, first, game)
            for seat, view in game.turns.items():
                step.observations[first + seat] = view.observation
                step.masks[first + seat] = self._mask(view)
                step.turns[first + seat] = Turn.MOVES if game.has_moved[seat] else Turn.BEGINS
        return step

    def call(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        found = [getattr(env if hasattr(env, name) else unwrapped(env), name) for env in self.envs]
        return [one(*args, **kwargs) if callable(one) else one for one in found]

    def set_attr(self, name: str, value: Any) -> None:
        for env in self.envs:
            if name in vars(env):  # a wrapper's own, or its copy of the game's
                setattr(env, name, value)
            if name not in vars(env) or hasattr(unwrapped(env), name):
                getattr(unwrapped(env), name)  # raises for a mistyped name, which would never be read
                setattr(unwrapped(env), name, value)

    def close(self) -> None:
        close_all(self.envs)

    def _move(self, step: RawStep, first: int, game: Game) -> None:
        """Plays one move of the game whose rows begin at `first`, and notes what came of it."""
        rows = slice(first, first + self._size)
        exits = game.move(self._actions[rows])
        step.rewards[rows] = game.take_rewards()
        for seat in sorted(exits):
            step.rewards[first + seat] = exits[seat].reward
            step.ended.append(self._ended(first + seat, exits[seat]))
        if not game.turns:
            step.game_over[rows] = [True] * self._size
            game.reset(None)
        if self._share_a_buffer:
            game.turns = _copied(game.turns)

    def _ended(self, row: int, exit: Exit) -> Ended:
        mask = copy.deepcopy(self._mask(exit.view))
        kept = {key: exit.view.info.get(key) for key in self._extras.info_keys}
        return Ended(row, exit.terminated, exit.truncated, exit.view.observation, mask, kept)

    def _mask(self, view: View) -> Any:
        return find_mask(self._mask_source, self._extras.mask_key, view.observation, view.info)


def _copied(turns: dict[int, View]) -> dict[int, View]:
    """Each seat's observation and mask, safe from an env that reuses their memory."""
    return {
        seat: View(*copy.deepcopy((view.observation, {MASK_KEY: view.info.get(MASK_KEY)})))
        for seat, view in turns.items()
    }


def unwrapped(env: Any) -> Any:
    return getattr(env, "unwrapped", env)
