"""Envs as a policy sees them: checked inputs, one record for each step, and the episodes that have ended."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tfrnnpolicy._internal import trees
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy._internal.wording import warn
from tfrnnpolicy.data.batch import Steps
from tfrnnpolicy.envs.built_in import BuiltInBatch
from tfrnnpolicy.envs.env_batch import COST_SUM, EnvBatch, Timestep, name_of_row
from tfrnnpolicy.envs.global_random import GlobalRandomWatch
from tfrnnpolicy.spaces import dense
from tfrnnpolicy.spaces.fitting import check_fits
from tfrnnpolicy.spaces.interface import REWARD, Interface
from tfrnnpolicy.spaces.spec import MASK_KEY, action_spec

_REWARD = dataclasses.replace(REWARD, name="reward")
_COST = dataclasses.replace(REWARD, name="info['cost']")


class Finished(NamedTuple):
    """An episode that has ended. In a game, an agent's may end before its first action."""

    env: int
    total_reward: float
    length: int
    info: Mapping[str, float]


class CheckedEnvs:
    """Steps an `EnvBatch` for a policy with the given interface. Nothing bad that an env gives gets past it.

    Attributes:
        inputs: What to act on next, dense NumPy `[N, ...]`: all inputs of the interface, `previous_action`
            and `previous_reward` even if unused, and `mask`, false for an env that will ignore its action.
        lengths: `[N]`, the steps of each env's episode so far.
        finished: The episodes that have ended, in order. Callers may clear it.
        held: The decisions that are not recorded yet, which only `WaitingEnvs` has.
    """

    def __init__(
        self, batch: EnvBatch, interface: Interface, seed: int | None, info_keys: Sequence[str] = ()
    ):
        check_fits(interface, batch.observation_space, batch.action_space, "`env`")
        self.batch = batch
        self.interface = interface
        self.info_keys = info_keys
        self.num_envs = batch.num_envs
        self.finished: list[Finished] = []
        self.held: Steps = {}
        self._is_ours = isinstance(batch, BuiltInBatch)
        self._sums_costs = COST_SUM in info_keys
        self._has_seen_costs = False
        self._watch = GlobalRandomWatch()
        self.restart(seed)

    def restart(self, seed: int | None) -> None:
        """Starts new episodes everywhere. Those under way are dropped, and count for nothing."""
        self.batch.prepare(self.interface, self.info_keys)
        self._returns = np.zeros(self.num_envs)
        self._costs = np.zeros(self.num_envs)
        self.lengths = np.zeros(self.num_envs, np.int64)
        self._steps = 0
        first = self._watch.call(self.batch.reset, seed)
        if self.interface.masked and first.action_mask is None:
            raise ValueError(
                f"The policy's actions are masked, but `env` gives no mask: expected "
                f"`observation[{MASK_KEY!r}]`, `info[{MASK_KEY!r}]` or `env.action_masks()`."
            )
        default = dense.default_sample(action_spec(self.batch.action_space))
        self._show(
            self._conformed(first), trees.stack([default] * self.num_envs), np.zeros(self.num_envs, "f")
        )

    def step(self, actions: Tree, **notes: Tree) -> Steps:
        """Takes dense actions `[N, ...]`. Returns the inputs acted on, with the actions and what followed.

        `notes` are further fields `[N, ...]` that belong to these decisions.
        """
        real = self.inputs["mask"]
        step = self._advance(actions)
        # A wrapper may pay for a step that only resets.
        paid = np.where(real, step.rewards, 0.0) if self.batch.can_idle else step.rewards
        self._check_rewards(paid, real)
        rewards = paid.astype(np.float32)
        self._returns += paid
        self.lengths += real
        if self._sums_costs:
            notes["costs"] = self._counted_costs(step, real)
        truncated = step.truncated
        if step.final_observations is not None:
            # An episode that terminates at its time limit has no future to bootstrap from.
            truncated = truncated & ~step.terminated
            self._finish(step)
        record = dict(
            self.inputs,
            actions=actions,
            rewards=rewards,
            terminated=step.terminated,
            truncated=truncated,
            **notes,
        )
        self._show(step, actions, rewards)
        return record

    def final_inputs(self, wanted: np.ndarray) -> Steps:
        """Like `inputs`, but real only in the rows `wanted`, which hold final observations."""
        step = self._latest
        rows = trees.spreading(step.terminated | step.truncated)
        final = {"observations": trees.take(step.final_observations, rows)}
        dense.check_values(self.interface.observation, final["observations"], wanted, self._where)
        if self.interface.masked:
            known = step.final_action_mask
            final["action_mask"] = np.ones_like(step.action_mask) if known is None else known[rows]
        history = {name: self.inputs[name] for name in ("previous_action", "previous_reward")}
        return {**history, **final, "mask": wanted, "is_first": np.zeros(self.num_envs, bool)}

    def _advance(self, actions: Tree) -> Timestep:
        self.batch.send(actions if self._is_ours else trees.map_tree(np.array, actions))
        step = self._conformed(self._watch.call(self.batch.receive))
        self._steps += 1
        return step

    def _check_rewards(self, paid: np.ndarray, real: np.ndarray) -> None:
        # The full check costs as much as an env's step, so plainly good rewards skip it.
        if not paid.dot(paid) < 1e70:
            dense.check_values(_REWARD, dense.dense(_REWARD, paid, 1), real, self._where)

    def _counted_costs(self, step: Timestep, real: np.ndarray) -> np.ndarray:
        """The step's costs `[N]`, which are added to their episodes' sums."""
        if step.costs is None:
            if step.final_observations is not None and not self._has_seen_costs:
                warn("`cost_limit` has no effect so far: no step's `info` has had the key 'cost'.")
            return np.zeros(self.num_envs, np.float32)
        self._has_seen_costs = True
        costs = np.where(real, step.costs, 0).astype(np.float32)
        dense.check_values(_COST, costs, real, self._where)
        self._costs += costs
        return costs

    def _finish(self, step: Timestep) -> None:
        ended = np.flatnonzero(step.terminated | step.truncated)
        known = step.final_info or {}
        infos = [
            {key: float(known[key][number]) if key in known else np.nan for key in self.info_keys}
            for number in range(len(ended))
        ]
        if self._sums_costs:
            for info, cost in zip(infos, self._costs[ended].tolist()):
                info[COST_SUM] = cost
            self._costs[ended] = 0
        totals = self._returns[ended].tolist()
        self.finished += map(Finished, ended.tolist(), totals, self.lengths[ended].tolist(), infos)
        self._returns[ended] = 0
        self.lengths[ended] = 0

    def _show(self, step: Timestep, previous_action: Tree, previous_reward: np.ndarray) -> None:
        self._latest = step
        self.inputs = {
            "observations": step.observations,
            "is_first": step.is_first,
            "mask": step.mask,
            "previous_action": previous_action,
            "previous_reward": previous_reward,
        }
        if self.interface.masked:
            self.inputs["action_mask"] = step.action_mask
        dense.check_values(self.interface.observation, step.observations, step.mask, self._where)
        self.interface.check_choices(self.inputs, step.mask, self._where)

    def _conformed(self, step: Timestep) -> Timestep:
        """What a user's own batch gave, in our dtypes and in arrays that it cannot change."""
        if self._is_ours:
            return step
        interface = self.interface

        def observations(value: Tree) -> Tree:
            return (
                None
                if value is None
                else trees.map_tree(np.array, dense.dense(interface.observation, value, 1))
            )

        def allowed(value: Tree) -> np.ndarray | None:
            return None if value is None else np.array(interface.dense_mask(value, 1))

        def per_env(name: str, dtype: type) -> np.ndarray:
            values: np.ndarray = np.array(getattr(step, name), dtype)
            if values.shape != (self.num_envs,):
                raise ValueError(f"`Timestep.{name}` has shape {values.shape}: expected ({self.num_envs},).")
            return values

        flags = {name: per_env(name, bool) for name in ("is_first", "mask", "terminated", "truncated")}
        finals = observations(step.final_observations)
        ended = int((flags["terminated"] | flags["truncated"]).sum())
        given = 0 if finals is None else len(trees.flatten(finals)[0])
        if given != ended:
            raise ValueError(
                f"`Timestep.final_observations` has {given} rows: expected one for each of the {ended} "
                "episodes that ended."
            )
        return Timestep(
            observations(step.observations),
            rewards=per_env("rewards", np.float64),
            action_mask=allowed(step.action_mask),
            final_observations=finals if ended else None,
            final_action_mask=allowed(step.final_action_mask),
            final_info=step.final_info,
            costs=None if step.costs is None else per_env("costs", np.float64),
            **flags,
        )

    def _where(self, index: int) -> str:
        return f"{name_of_row(self.batch, index)}, step {self._steps}"
