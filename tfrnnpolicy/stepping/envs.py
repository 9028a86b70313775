"""Envs as a policy sees them: checked dense inputs, and one record for each step."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any, NamedTuple

import numpy as np

from tfrnnpolicy.spaces import dense, masks, trees
from tfrnnpolicy.spaces.interface import REWARD, Interface
from tfrnnpolicy.spaces.spec import MASK_KEY, action_spec
from tfrnnpolicy.spaces.trees import Tree
from tfrnnpolicy.stepping.backends import Backend

_REWARD = dataclasses.replace(REWARD, name="reward")


class Finished(NamedTuple):
    """An episode that has ended."""

    env: int
    total_reward: float
    length: int


class Envs:
    """Steps N envs for a policy with the given interface. Nothing bad that an env gives gets past it.

    Attributes:
        inputs: What to act on next, dense NumPy `[N, ...]`: all inputs of the interface, `previous_action`
            and `previous_reward` even if unused, and `mask`, false for an env whose next step only resets it.
        finished: The episodes that have ended, in order. Callers may clear it.
    """

    def __init__(self, backend: Backend, interface: Interface, seed: int | None):
        interface.check_fits(backend.observation_space, backend.action_space, "`env`")
        self.backend, self.interface, self.num_envs = backend, interface, backend.num_envs
        self.action = action_spec(backend.action_space)
        self.finished: list[Finished] = []
        self._returns, self._lengths = np.zeros(self.num_envs), np.zeros(self.num_envs, np.int64)
        self._steps, self._never = 0, np.zeros(self.num_envs, bool)
        self._never.flags.writeable = False
        observations, found = backend.reset(seed)
        if interface.masked and backend.mask_source is None:
            raise ValueError(
                f"The policy's actions are masked, but `env` gives no mask: expected "
                f"`observation[{MASK_KEY!r}]`, `info[{MASK_KEY!r}]` or `env.action_masks()`."
            )
        default = dense.default_sample(self.action)
        self.inputs = {
            **self._observe(observations, found, ~backend.idle, decides=True),
            "is_first": np.ones(self.num_envs, bool),
            "previous_action": trees.stack([default] * self.num_envs),
            "previous_reward": np.zeros(self.num_envs, np.float32),
        }

    def step(self, actions: Tree) -> dict[str, Any]:
        """Takes dense actions `[N, ...]`. Returns the inputs acted on, with the actions and what followed."""
        real = self.inputs["mask"]
        raw = self.backend.step(self.action, actions)
        self._steps += 1
        paid = self._rewards(raw.rewards, real)
        rewards, terminated, truncated = paid.astype(np.float32), self._never, self._never
        if raw.finals:
            terminated = np.array(raw.terminated, bool)
            # An episode that terminates at its time limit has no future to bootstrap from.
            truncated = np.array(raw.truncated, bool) & ~terminated
        record = dict(
            self.inputs, actions=actions, rewards=rewards, terminated=terminated, truncated=truncated
        )

        self._returns += paid
        self._lengths += real
        for index in raw.finals:
            self.finished.append(Finished(index, float(self._returns[index]), int(self._lengths[index])))
            self._returns[index], self._lengths[index] = 0, 0
        self._latest = raw
        self.inputs = self._observe(raw.observations, raw.masks, ~self.backend.idle, decides=True)
        self.inputs |= {
            "is_first": self._lengths == 0,
            "previous_action": actions,
            "previous_reward": rewards,
        }
        return record

    def final_inputs(self, ended: np.ndarray) -> dict[str, Any]:
        """Like `inputs`, but real only in the rows `ended`, which hold the last step's final observations."""
        observations, found = list(self._latest.observations), list(self._latest.masks)
        for index in np.flatnonzero(ended):
            observations[index], found[index] = self._latest.finals[int(index)]
        final = self._observe(observations, found, ended, decides=False)
        return {**self.inputs, **final, "is_first": np.zeros(self.num_envs, bool)}

    def _rewards(self, given: Any, real: np.ndarray) -> np.ndarray:
        """Float64 `[N]`. The full check costs as much as an env's step, so plainly good rewards skip it."""
        with contextlib.suppress(ValueError):
            paid = np.array(given)
            if paid.dtype == np.float64 and paid.ndim == 1 and paid.dot(paid) < 1e70:
                return paid
        rewards = self._converted(dense.from_samples, _REWARD, given)
        dense.check_values(_REWARD, rewards, real, self._where)
        return rewards.astype(np.float64)

    def _observe(self, observations: list[Any], found: list[Any], real: np.ndarray, *, decides: bool) -> Any:
        interface = self.interface
        inputs = {"observations": self._converted(dense.from_samples, interface.observation, observations)}
        dense.check_values(interface.observation, inputs["observations"], real, self._where)
        if interface.masked:
            for index in [index for index, mask in enumerate(found) if mask is None]:
                if decides and real[index]:
                    raise ValueError(
                        f"`{MASK_KEY}` is missing at {self._where(index)}: expected a mask with every "
                        "observation that is acted on, from `reset` as from `step`."
                    )
                found = [*found[:index], np.ones(sum(masks.choices(self.action)), bool), *found[index + 1 :]]
            inputs["action_mask"] = self._converted(self._dense_masks, self.action, found)
        if decides:
            interface.check_choices(inputs, real, self._where)
        return {**inputs, "mask": real}

    def _dense_masks(self, action: Any, found: list[Any]) -> np.ndarray:
        if self.interface.pointer is None:
            return masks.dense_mask(action, found, 1)
        mask, size = masks.dense_mask(action, found, 1, any_width=True), sum(masks.choices(action))
        masks.check_width(action, (len(mask), max(mask.shape[1], size)), 1)
        return trees.grow(mask, (len(mask), size))

    def _converted(self, convert: Any, spec: Any, rows: list[Any]) -> Any:
        """`convert(spec, rows)`, with an error that names the first env at fault."""
        try:
            return convert(spec, rows)
        except (ValueError, TypeError):
            for index, row in enumerate(rows):
                try:
                    convert(spec, [row])
                except (ValueError, TypeError) as error:
                    raise type(error)(f"At {self._where(index)}: {error}") from None
            raise

    def _where(self, index: int) -> str:
        return f"env {index}, step {self._steps}"
