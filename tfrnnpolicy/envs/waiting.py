"""Checked envs whose rows wait in mid-episode, so that what a decision earns is known only later."""

from __future__ import annotations

import numpy as np

from tfrnnpolicy._internal import trees
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy.data.batch import Steps
from tfrnnpolicy.envs.checked import CheckedEnvs


class WaitingEnvs(CheckedEnvs):
    """Holds each row's latest decision until the row acts again or its episode ends, and records it then.

    A record's `mask` is true for the decisions that the step completed, and its `rewards` are all that those
    earned meanwhile. Its other rows hold their latest decision too, with neither rewards nor flags.
    """

    def restart(self, seed: int | None) -> None:
        super().restart(seed)
        self.held = {}
        self._every_row = np.ones(self.num_envs, bool)
        self._owed = np.zeros(self.num_envs)
        self._is_open = np.zeros(self.num_envs, bool)

    def step(self, actions: Tree, **notes: Tree) -> Steps:
        acted = self.inputs["mask"]
        decided = {**self.inputs, **notes, "actions": actions}
        if "state" in decided:
            decided["state"] = np.asarray(decided["state"])
        self.held = trees.where(acted, decided, self.held) if self.held and not acted.all() else decided
        step = self._advance(actions)
        self._check_rewards(step.rewards, self._every_row)
        self._returns += step.rewards
        self._owed += step.rewards
        self.lengths += acted

        ended = step.terminated | step.truncated
        self._is_open |= acted
        completed = self._is_open & (step.mask | ended)
        rewards = np.where(completed, self._owed, 0.0).astype(np.float32)
        self._is_open &= ~completed
        self._owed[completed | ended] = 0.0
        if step.final_observations is not None:
            self._finish(step)
        self._show(step, self.held["actions"], rewards)
        return {
            **self.held,
            "mask": completed,
            "is_first": completed & self.held["is_first"],
            "rewards": rewards,
            "terminated": completed & step.terminated,
            "truncated": completed & step.truncated & ~step.terminated,
        }
