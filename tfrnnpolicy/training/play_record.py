"""How a run on envs played at its start and at its end, in more detail than its metrics hold."""

from __future__ import annotations

import collections
import dataclasses
import math
from typing import Any

import numpy as np

from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy.data.batch import Steps
from tfrnnpolicy.envs.checked import Finished

_EPISODES_KEPT = 64
_ROUNDS_KEPT = 8


@dataclasses.dataclass
class PlayRecord:
    """The first and the last episodes of a call to `fit`, from which hints are drawn.

    Attributes:
        should_improve: Whether returns are expected to rise, as they are from an untrained policy's.
        reward_threshold: The return at which the env counts as solved, if it declares one.
        episodes: How many have ended.
        first: The earliest episodes, and `last` the latest.
        terminations: For each of the latest episodes' last steps, whether it was terminal.
        has_terminated: Whether any episode has terminated, early ones included.
        actions: Of each of the latest rounds: its dense actions, and the mask of its real steps.
        lowest_reward: Of any step, like `highest_reward`.
    """

    should_improve: bool
    reward_threshold: float | None = None
    episodes: int = 0
    first: list[Finished] = dataclasses.field(default_factory=list)
    last: collections.deque[Finished] = dataclasses.field(
        default_factory=lambda: collections.deque(maxlen=_EPISODES_KEPT)
    )
    terminations: collections.deque[bool] = dataclasses.field(
        default_factory=lambda: collections.deque(maxlen=_EPISODES_KEPT)
    )
    has_terminated: bool = False
    actions: collections.deque[tuple[Tree, np.ndarray]] = dataclasses.field(
        default_factory=lambda: collections.deque(maxlen=_ROUNDS_KEPT)
    )
    lowest_reward: float = math.inf
    highest_reward: float = -math.inf

    def add(self, steps: Steps, episodes: list[Finished]) -> None:
        """Takes in a round: the fields of its steps, and the episodes that ended in them."""
        real = steps["mask"]
        self.episodes += len(episodes)
        self.first += episodes[: _EPISODES_KEPT - len(self.first)]
        self.last += episodes
        self.terminations += steps["terminated"][real & (steps["terminated"] | steps["truncated"])].tolist()
        self.has_terminated |= bool(steps["terminated"][real].any())
        self.actions.append((steps["actions"], real))
        self.lowest_reward = float(steps["rewards"].min(where=real, initial=self.lowest_reward))
        self.highest_reward = float(steps["rewards"].max(where=real, initial=self.highest_reward))

    def early_and_late(self) -> tuple[list[Finished], list[Finished]]:
        """Equally many episodes from the start and from the end, at most a fifth of all each."""
        count = min(self.episodes // 5, len(self.last))
        return self.first[:count], list(self.last)[len(self.last) - count :]

    def get_state(self) -> dict[str, Any]:
        """What a resumed run cannot see again. Its latest episodes will be its own."""
        return {
            "should_improve": self.should_improve,
            "episodes": self.episodes,
            "has_terminated": self.has_terminated,
            "first": [[episode.total_reward, episode.length] for episode in self.first],
            "rewards": [self.lowest_reward, self.highest_reward],
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self.should_improve, self.episodes = state["should_improve"], state["episodes"]
        self.has_terminated = state["has_terminated"]
        self.first = [Finished(0, total_reward, length, {}) for total_reward, length in state["first"]]
        self.lowest_reward, self.highest_reward = state["rewards"]
