"""A game against an opponent, which goes wherever an env does."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from gymnasium.vector import VectorEnv

from tfrnnpolicy._internal import checks, files
from tfrnnpolicy.envs.env_batch import EnvBatch
from tfrnnpolicy.envs.opening import WORKER_TIMEOUT, EnvFactory, EnvLike, open_raw
from tfrnnpolicy.envs.raw import Description
from tfrnnpolicy.envs.raw_batch import RawBatch
from tfrnnpolicy.export import runtime
from tfrnnpolicy.export.signature import SAMPLE
from tfrnnpolicy.games.match import Match
from tfrnnpolicy.games.opponents import FunctionOpponent, Opponent, PolicyOpponent, RandomOpponent
from tfrnnpolicy.games.snapshots import PoolOpponent, Snapshots
from tfrnnpolicy.network import network
from tfrnnpolicy.policy.policy import Policy, acting_of
from tfrnnpolicy.rollout.players import ExportPlayer, LivePlayer

OpponentLike: TypeAlias = Policy | Snapshots | files.PathLike | Callable[[Any, Any], Any]


class Versus(EnvFactory):
    """A PettingZoo game in which an opponent plays some seats. Whatever takes an env takes this too.

    Only the other seats, the learner's, are trained on, scored and recorded. The last `info` of their
    episodes has "match_outcome": 1, 0 or -1, as their best return in the game is above, at or below the
    opponent's.

    Args:
        env: A function that makes a PettingZoo env, or one such env.
        opponent: "random"; a function from an observation and its action mask (or None) to an action; a
            `Policy`; the path of an export; or `Snapshots`.
        seats: The names of the agents that the learner plays. By default it plays one: the first agent in the
            first game, the second in the second, and so on around.
        greedy: Whether an opposing policy takes its likeliest action. Exports that cannot sample always do.
    """

    def __init__(
        self,
        env: EnvLike,
        opponent: OpponentLike,
        seats: Sequence[str] | None = None,
        *,
        greedy: bool = False,
    ):
        is_path = isinstance(opponent, str | os.PathLike) and opponent != "random"
        is_policy = is_path or isinstance(opponent, Policy | Snapshots)
        if not is_policy and opponent != "random" and (not callable(opponent) or hasattr(opponent, "policy")):
            raise TypeError(
                f"`opponent`: expected 'random', a function, a Policy, the path of an export or Snapshots, "
                f"got {opponent!r:.80}. For a learner, pass its `.policy`."
            )
        if is_path and not files.local_path(opponent).exists():  # type: ignore[arg-type]
            raise FileNotFoundError(
                f"`opponent`: expected 'random' or the path of an export, got {opponent!r}."
            )
        if greedy and not is_policy:
            raise ValueError(
                f"`greedy` applies to a policy, and `opponent` is {opponent!r:.80}. Leave it out."
            )
        if isinstance(env, Versus):
            raise ValueError("`env` is a `Versus`, and has an opponent already. Pass the game itself.")
        self.env = env
        self.opponent = opponent
        self.seats = None if seats is None else checks.names("seats", seats)
        self.greedy = bool(greedy)

    def open(
        self, num_envs: int | None, default: int, workers: int | None, worker_timeout: float = WORKER_TIMEOUT
    ) -> EnvBatch:
        not_a_game = f"An opponent needs a PettingZoo env or a function that makes one, got {self.env!r:.80}."
        if isinstance(self.env, EnvBatch | VectorEnv) and not isinstance(self.env, RawBatch):
            raise ValueError(not_a_game)
        games, owned = open_raw(self.env, num_envs, default, workers, worker_timeout)
        with contextlib.ExitStack() as cleanup:
            if owned:
                cleanup.callback(games.close)
            if not games.description.agents:
                raise ValueError(not_a_game)
            match = Match(games, self._own_rows(games.description), self._make_opponent)
            batch = RawBatch(match, owned=owned)
            cleanup.pop_all()
        return batch

    def _own_rows(self, games: Description) -> list[bool]:
        size = games.rows_per_env
        agents = list(games.agents[:size])
        if size == 1:
            raise ValueError(
                f"The game has only the agent {agents[0]!r}, so no seat is left for an opponent."
            )
        if self.seats is None:
            return [row % size == row // size % size for row in range(games.rows)]
        if not self.seats or not set(self.seats) < set(agents):
            raise ValueError(
                f"`seats`: expected some of the agents {agents!r:.200}, but not all, got {list(self.seats)}."
            )
        return [agent in self.seats for agent in games.agents]

    def _make_opponent(self, seats: Description) -> Opponent:
        opponent, choose = self.opponent, network.greedy if self.greedy else network.sample
        if isinstance(opponent, Snapshots):
            return PoolOpponent(seats, opponent, choose)
        if isinstance(opponent, Policy):
            return PolicyOpponent(seats, LivePlayer(acting_of(opponent), choose, "auto"))
        if opponent == "random":
            return RandomOpponent(seats)
        if isinstance(opponent, str | os.PathLike):
            runner = runtime.load(opponent)
            return PolicyOpponent(seats, ExportPlayer(runner, self.greedy or SAMPLE not in runner.signatures))
        return FunctionOpponent(seats, opponent)
