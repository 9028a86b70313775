"""Who plays the other seats of a game: chance, a function or a policy. Each moves in many games at once."""

from __future__ import annotations

import abc
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from tfrnnpolicy._internal import trees
from tfrnnpolicy.data.batch import Steps
from tfrnnpolicy.envs.converter import flat_masks
from tfrnnpolicy.envs.raw import Description, find_mask
from tfrnnpolicy.rollout.noise import ActionNoise
from tfrnnpolicy.rollout.players import Player
from tfrnnpolicy.spaces import dense, mask_tables, masks
from tfrnnpolicy.spaces.fitting import check_fits
from tfrnnpolicy.spaces.spec import MASK_KEY, action_spec, leaves


class Turns(NamedTuple):
    """The moves that an opponent is asked for, with an entry for each in every field.

    Attributes:
        rows: Which of the opponent's rows move, in rising order.
        found_masks: Their action masks, from where the learner takes its own; or None.
        rewards: What each was paid for its last move.
    """

    rows: list[int]
    observations: list[Any]
    found_masks: list[Any]
    is_first: list[bool]
    rewards: list[float]

    def masks(self, key: str = MASK_KEY) -> list[Any]:
        """From the observations if they hold that key, or else `found_masks`."""
        inside = [find_mask("observation", key, observation, {}) for observation in self.observations]
        return [other if mask is None else mask for mask, other in zip(inside, self.found_masks)]


class Opponent(abc.ABC):
    """Plays the rows that `seats` describes."""

    def __init__(self, seats: Description):
        self.seats = seats

    @abc.abstractmethod
    def act(self, turns: Turns) -> Sequence[Any]:
        """A member of the action space for each turn."""

    def start(self, rng: np.random.Generator) -> None:
        """Hears that all games begin anew, and what to draw from."""
        self.rng = rng

    def refresh(self, env_steps: int) -> None:  # noqa: B027
        """May read a policy's weights. `env_steps` counts the learner's actions since the last call."""

    def get_state(self) -> dict[str, Any]:
        return {}

    def set_state(self, state: dict[str, Any]) -> None:  # noqa: B027
        """As in `EnvBatch`, like `get_state`."""

    def where(self, row: int) -> str:
        return f"game {row // self.seats.rows_per_env}, the opponent's agent {self.seats.agents[row]!r}"


class RandomOpponent(Opponent):
    """Takes every legal action with the same probability. Its seats may differ in their spaces."""

    def __init__(self, seats: Description):
        super().__init__(seats)
        self._spaces: list[spaces.Space[Any]] = []
        for _, space in seats.agent_spaces:
            if space not in self._spaces:
                self._spaces.append(copy.deepcopy(space))  # Seeding the env's own would change the env.
        self._specs = [action_spec(space) for space in self._spaces]
        self._space_of_row = [self._spaces.index(space) for _, space in seats.agent_spaces]

    def start(self, rng: np.random.Generator) -> None:
        super().start(rng)
        for space in self._spaces:
            space.seed(int(rng.integers(2**31)))

    def act(self, turns: Turns) -> Sequence[Any]:
        found = dict(zip(turns.rows, turns.masks()))
        actions: dict[int, Any] = {}
        for number in range(len(self._spaces)):
            rows = [row for row in turns.rows if self._space_of_row[row] == number]
            actions.update(zip(rows, self._draw(number, rows, [found[row] for row in rows])))
        return [actions[row] for row in turns.rows]

    def _draw(self, number: int, rows: list[int], found: list[Any]) -> Sequence[Any]:
        """An action of one of the spaces for each of the rows, whose masks are `found`."""
        space, action = self._spaces[number], self._specs[number]
        if all(mask is None for mask in found):
            return [space.sample() for _ in found]
        if mask_tables.shapes_in(action, found[0]):
            raise ValueError(
                "The opponent 'random' cannot draw from masks that are tables by earlier choices. Pass a "
                "function of the observation and the mask, or an untrained policy."
            )
        allowed = flat_masks(action, found, may_be_short=isinstance(space, spaces.Discrete))
        masks.check_choices(action, allowed, np.ones(len(found), bool), lambda i: self.where(rows[i]))
        # The allowed choice with the highest random score is a uniform draw.
        actions = masks.first_allowed(action, allowed * (1 + self.rng.random(allowed.shape)))
        if not all(leaf.discrete for leaf in leaves(action)):
            drawn = dense.from_samples(action, [space.sample() for _ in found])
            actions = trees.map_tree(lambda x, y: y if y.dtype.kind == "f" else x, actions, drawn)
        return dense.to_samples(action, actions)


class FunctionOpponent(Opponent):
    """Calls `function(observation, action_mask)` for each move."""

    def __init__(self, seats: Description, function: Callable[[Any, Any], Any]):
        super().__init__(seats)
        self._function = function

    def act(self, turns: Turns) -> Sequence[Any]:
        actions = list(map(self._function, turns.observations, turns.masks()))
        for row, action in zip(turns.rows, actions):
            if action is None:
                raise ValueError(
                    f"`opponent` returned None at {self.where(row)}: expected a member of "
                    f"{self.seats.agent_spaces[row][1]}."
                )
        return actions


class PolicyOpponent(Opponent):
    """A live policy or an export, with a memory for each of its rows."""

    def __init__(self, seats: Description, player: Player):
        super().__init__(seats)
        seats.check_agents_are_alike()
        self.player = player
        self._interface = player.interface
        check_fits(self._interface, seats.observation_space, seats.action_space, "For `opponent`, the game")
        self._action = action_spec(seats.action_space, self._interface.mask_shapes)
        self._state = player.initial_state(seats.rows)
        self._actions = trees.stack([dense.default_sample(self._action)] * seats.rows)

    def refresh(self, env_steps: int) -> None:
        self.player.refresh(self.seats.rows)

    def act(self, turns: Turns) -> Sequence[Any]:
        inputs = self._inputs(turns)
        for player, rows in self._players(inputs):
            given = self._interface.select(inputs)
            actions, _, _, self._state = player.decide(
                given | {"mask": rows, "state": self._state}, ActionNoise(self.rng)
            )
            self._actions = trees.where(rows, actions, self._actions)
        return dense.to_samples(self._action, trees.take(self._actions, turns.rows))

    def _players(self, inputs: Steps) -> Iterator[tuple[Player, np.ndarray]]:
        """Who moves, and in which rows."""
        yield self.player, inputs["mask"]

    def _inputs(self, turns: Turns) -> Steps:
        """Checked inputs for all rows, so that one compiled step serves. Those that wait repeat others."""
        interface = self._interface
        acting = np.zeros(self.seats.rows, bool)
        acting[turns.rows] = True
        given = {
            "observations": dense.from_samples(interface.observation, turns.observations),
            "is_first": np.array(turns.is_first),
            "previous_reward": np.array(turns.rewards, np.float32),
        }
        if interface.masked:
            found = turns.masks(interface.mask_key)
            given["action_mask"] = flat_masks(self._action, found, may_be_short=interface.mask_width is None)
        inputs = given if len(turns.rows) == len(acting) else trees.take(given, trees.spreading(acting))
        dense.check_values(interface.observation, inputs["observations"], acting, self.where)
        interface.check_choices(inputs, acting, self.where)
        return inputs | {"mask": acting, "previous_action": self._actions}
