"""Games in which an opponent plays some seats, so that only the learner's are left to be seen."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tfrnnpolicy._internal import checks
from tfrnnpolicy.envs.raw import Description, Ended, Extras, RawEnvs, RawStep, Turn
from tfrnnpolicy.games.opponents import Opponent, Turns
from tfrnnpolicy.spaces.spec import holds_mask

# In the last `info` of the learner's episodes: 1 for a win, 0 for a draw and -1 for a loss.
OUTCOME_KEY = "match_outcome"

_OPPONENT_STREAM = 2
_MOST_GAMES_WITHOUT_LEARNER = 1000


class Match(RawEnvs):
    """The learner's rows of some games. Private methods number the rows over all agents.

    A step plays the learner's moves, and then the opponent's until it is the learner's turn again. The end of
    a learner's episode is held back until the game is over, since only then is the outcome known.

    Args:
        games: With a row for every agent.
        is_own: For each of those, whether the learner plays it. Every game has equally many.
        make_opponent: Is given the description of the other rows.
    """

    def __init__(
        self, games: RawEnvs, is_own: Sequence[bool], make_opponent: Callable[[Description], Opponent]
    ):
        self.games = games
        self._all = games.description
        self._size = self._all.rows_per_env
        self._is_own = is_own
        self._own = [row for row, own in enumerate(is_own) if own]
        self._theirs = [row for row, own in enumerate(is_own) if not own]
        self.opponent = make_opponent(self._description(self._theirs))
        self.description = self._description(self._own)
        self._env_steps = 0

    def simulators(self) -> list[object]:
        return self.games.simulators()

    def reset(self, seed: int | None, extras: Extras) -> RawStep:
        self._latest = self.games.reset(seed, extras)
        self.opponent.start(np.random.default_rng([checks.seed(seed), _OPPONENT_STREAM]))
        self._is_fresh = False
        self._owed = [0.0] * self._all.rows  # rewards that the row's player has not been told of
        self._totals = [0.0] * self._all.rows  # over the game so far
        self._took_part: set[int] = set()
        self._held: dict[int, tuple[Ended, float]] = {}
        self._games_without_learner = 0
        self._released: dict[int, tuple[Ended, float]] = {}
        self._finished: set[int] = set()
        source = self._latest.mask_source
        if source == "observation" and not holds_mask(self.description.observation_space, extras.mask_key):
            source = None  # Only the opponent's seats have masks.
        first = self._shown()._replace(mask_source=source)
        # A row that waits borrows a mask, from which the batch learns the masks' shapes.
        borrowed = next((mask for mask in (*first.masks, *self._latest.masks) if mask is not None), None)
        return first._replace(
            masks=[mask if turn else borrowed for mask, turn in zip(first.masks, first.turns)]
        )

    def get_state(self) -> dict[str, Any]:
        return self.opponent.get_state()

    def set_state(self, state: dict[str, Any]) -> None:
        self.opponent.set_state(state)

    def refresh(self) -> None:
        self.opponent.refresh(self._env_steps)
        self._env_steps = 0
        self._is_fresh = True

    def send(self, actions: Sequence[Any]) -> None:
        self._actions = actions

    def receive(self) -> RawStep:
        if not self._is_fresh:
            self.refresh()
        self._released, self._finished = {}, set()
        games, turns = set(range(self._all.rows // self._size)), self._latest.turns
        own = {row: action for row, action in zip(self._own, self._actions) if turns[row]}
        self._env_steps += len(own)
        moving = {row // self._size for row in own}
        if any(turns[row] and row // self._size in moving for row in self._theirs):
            self._play(games, own)  # both sides move at once, so nobody is waited for
            return self._shown()
        self._play(moving, own)
        for _ in range(self._size - 1):
            ready = {row // self._size for row in self._own if self._latest.turns[row]}
            self._play(games - ready - self._finished, {})
        return self._shown()

    def call(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        return self.games.call(name, args, kwargs)

    def set_attr(self, name: str, value: Any) -> None:
        self.games.set_attr(name, value)

    def close(self) -> None:
        self.games.close()

    def _description(self, rows: list[int]) -> Description:
        spaces = tuple(self._all.agent_spaces[row] for row in rows)
        return self._all._replace(
            rows=len(rows),
            observation_space=spaces[0][0],
            action_space=spaces[0][1],
            agent_spaces=spaces,
            agents=tuple(self._all.agents[row] for row in rows),
            rows_per_env=len(rows) * self._size // self._all.rows,
        )

    def _play(self, games: set[int], own: dict[int, Any]) -> None:
        """One move in each of these games, with the learner's actions by row. The others stand still."""
        if not games:
            return
        actions = own | self._opponents_moves(games)
        self.games.send([actions.get(row) for row in range(self._all.rows)])
        step = self._latest = self.games.receive()
        for row, reward in enumerate(step.rewards):
            if reward:
                self._owed[row] += reward
                self._totals[row] += reward
        for ended in step.ended:
            self._hold(ended)
        for game in games:
            if step.game_over[game * self._size]:
                self._finish(game)
        for row in [row for row in self._held if step.turns[row]]:  # it has joined again
            self._release(row)

    def _opponents_moves(self, games: set[int]) -> dict[int, Any]:
        step = self._latest
        asked = {
            n: row for n, row in enumerate(self._theirs) if step.turns[row] and row // self._size in games
        }
        if not asked:
            return {}
        rows = list(asked.values())
        turns = Turns(
            list(asked),
            [step.observations[row] for row in rows],
            [step.masks[row] for row in rows],
            [step.turns[row] == Turn.BEGINS for row in rows],
            [self._take_owed(row) if step.turns[row] == Turn.MOVES else 0.0 for row in rows],
        )
        return dict(zip(rows, self.opponent.act(turns)))

    def _take_owed(self, row: int) -> float:
        owed, self._owed[row] = self._owed[row], 0.0
        return owed

    def _hold(self, ended: Ended) -> None:
        row = ended.row
        self._took_part.add(row)
        reward = self._take_owed(row)
        if self._is_own[row]:
            # If one is held already, the agent came back and left without a move, which teaches nothing.
            self._held.setdefault(row, (ended, reward))

    def _release(self, row: int) -> None:
        ended, reward = self._held.pop(row)
        first = row - row % self._size
        rows = self._took_part.intersection(range(first, first + self._size))
        ours = max(self._totals[one] for one in rows if self._is_own[one])
        theirs = max((self._totals[one] for one in rows if not self._is_own[one]), default=0.0)
        info = {**ended.info, OUTCOME_KEY: (ours > theirs) - (ours < theirs)}
        self._released[row] = ended._replace(info=info), reward

    def _finish(self, game: int) -> None:
        rows = range(game * self._size, (game + 1) * self._size)
        self._finished.add(game)
        self._games_without_learner += 1
        for row in rows:
            if row in self._held:
                self._release(row)
                self._games_without_learner = 0
        self._totals[rows.start : rows.stop] = [0.0] * self._size
        self._took_part.difference_update(rows)
        if self._games_without_learner >= _MOST_GAMES_WITHOUT_LEARNER:
            raise ValueError(
                f"The learner's agents took no part in {_MOST_GAMES_WITHOUT_LEARNER:,} games running. Name "
                "agents that do in `seats`."
            )

    def _shown(self) -> RawStep:
        """The learner's rows of the latest step, with all that happened to them since its last."""
        step, size = self._latest, self._size
        shown = RawStep(
            [step.observations[row] for row in self._own],
            [],
            [step.masks[row] for row in self._own],
            [],
            [step.turns[row] for row in self._own],
            [row // size in self._finished for row in self._own],
        )
        for number, row in enumerate(self._own):
            if row in self._released:
                ended, reward = self._released[row]
                shown.ended.append(ended._replace(row=number))
            else:
                reward = 0.0 if row in self._held else self._take_owed(row)
            shown.rewards.append(reward)
        return shown
