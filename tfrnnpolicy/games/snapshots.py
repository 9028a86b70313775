"""Self-play: a pool of a policy's earlier weights, and the opponent that plays with them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from tfrnnpolicy._internal import checks
from tfrnnpolicy._internal.storable import refresh_constants
from tfrnnpolicy.data.batch import Steps
from tfrnnpolicy.envs.raw import Description
from tfrnnpolicy.games.opponents import PolicyOpponent
from tfrnnpolicy.network import copies
from tfrnnpolicy.network.acting import Acting
from tfrnnpolicy.network.network import Choose, Network
from tfrnnpolicy.policy.policy import Policy, acting_of
from tfrnnpolicy.rollout.players import LivePlayer, Player

_Weights = list[np.ndarray]


class Snapshots:
    """A pool of a policy's earlier weights, as the opponent in a `Versus`. It fills while the policy trains.

    One opponent is drawn for each rollout. It plays the episodes that begin in that rollout, to their end.
    The pool lasts from one call to `fit` to the next, and checkpoints hold it.

    Args:
        policy: The policy that is trained.
        size: How many snapshots are kept. A new one then replaces the oldest.
        every: The learner's env steps between snapshots. The first is taken when play begins.
        latest: The share of draws that give the policy as it is now, and no snapshot.

    Attributes:
        pool: The weights of each snapshot, oldest first.
        env_steps: The learner's, since the newest was taken.
    """

    def __init__(self, policy: Policy, size: int = 10, every: int = 10_000, *, latest: float = 0.5):
        if not isinstance(policy, Policy):
            raise TypeError(
                f"`policy`: expected a Policy, got {policy!r:.80}. For a learner, pass its `.policy`."
            )
        self.policy = policy
        self.size = checks.whole("size", size, "snapshots")
        self.every = checks.whole("every", every, "env steps")
        self.latest = checks.within("latest", latest, 0, 1)
        self.pool: list[_Weights] = []
        self.env_steps = 0

    def take(self) -> None:
        """Adds the policy's present weights to the pool."""
        self.pool = [*self.pool, [weight.numpy() for weight in _variables(self.policy.network)]][-self.size :]
        self.env_steps = 0


class PoolOpponent(PolicyOpponent):
    """Keeps a copy of the network for each snapshot that is in the middle of an episode."""

    def __init__(self, seats: Description, snapshots: Snapshots, choose: Choose):
        live = LivePlayer(acting_of(snapshots.policy), choose, "auto")
        super().__init__(seats, live)
        self._snapshots = snapshots
        self._choose = choose
        # The first is the policy itself, and the others hold the weights of a snapshot.
        self._cast: list[LivePlayer] = [live]
        self._loaded: list[_Weights | None] = [None]
        self._drawn = 0
        self._player_of_row = np.zeros(seats.rows, int)

    def refresh(self, env_steps: int) -> None:
        snapshots = self._snapshots
        snapshots.env_steps += env_steps
        if not snapshots.pool or snapshots.env_steps >= snapshots.every:
            snapshots.take()
        super().refresh(env_steps)
        self._drawn = 0
        if self.rng.random() >= snapshots.latest:
            self._drawn = self._player_with(snapshots.pool[self.rng.integers(len(snapshots.pool))])

    def get_state(self) -> dict[str, Any]:
        return {"snapshots": self._snapshots.pool, "env_steps": self._snapshots.env_steps}

    def set_state(self, state: dict[str, Any]) -> None:
        self._snapshots.pool = state["snapshots"][-self._snapshots.size :]
        self._snapshots.env_steps = state["env_steps"]

    def _players(self, inputs: Steps) -> Iterator[tuple[Player, np.ndarray]]:
        acting = inputs["mask"]
        self._player_of_row[acting & inputs["is_first"]] = self._drawn
        for number in sorted(set(self._player_of_row[acting].tolist())):
            yield self._cast[number], acting & (self._player_of_row == number)

    def _player_with(self, weights: _Weights) -> int:
        """The number of a player that holds these weights. One that no row is using is loaded, or made."""
        for number, loaded in enumerate(self._loaded):
            if loaded is weights:
                return number
        number = min(set(range(1, len(self._cast) + 1)) - set(self._player_of_row.tolist()))
        if number == len(self._cast):
            self._cast.append(LivePlayer(Acting(self._snapshots.policy.network.copy()), self._choose, "auto"))
            self._loaded.append(None)
        player = self._cast[number]
        for variable, value in zip(_variables(player.acting.net), weights, strict=True):
            variable.assign(value)
        refresh_constants(player.acting.net)
        player.refresh(self.seats.rows)
        self._loaded[number] = weights
        return number


def _variables(net: Network) -> list[keras.Variable]:
    """Those that acting reads, in an order that freezing a layer does not change."""
    return [
        variable
        for variable, _ in copies.paired_weights(net, net)
        if variable is not net.normalizer.seen.extremes
    ]
