"""A wrapper for envs whose action mask sometimes allows nothing."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from tfrnnpolicy.spaces.masks import choices
from tfrnnpolicy.spaces.spec import MASK_KEY, action_spec


class UnmaskDeadEnds(gym.Wrapper[Any, Any, Any, Any], gym.utils.RecordConstructorArgs):
    """Allows every choice wherever the action mask allows none. The env must then accept any action.

    Args:
        env: It gives masks in its observations, in its `info` or by `action_masks()`.
        mask_key: The key of the observation that holds the mask, if one does.
    """

    def __init__(self, env: gym.Env[Any, Any], mask_key: str = MASK_KEY):
        gym.utils.RecordConstructorArgs.__init__(self, mask_key=mask_key)
        gym.Wrapper.__init__(self, env)
        self._mask_key = mask_key
        self._run_ends = np.cumsum(choices(action_spec(env.action_space)))
        if env.has_wrapper_attr("action_masks"):
            self.action_masks = lambda: self._unmasked(env.get_wrapper_attr("action_masks")())

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observation, info = self.env.reset(seed=seed, options=options)
        return self._under(self._mask_key, observation), self._under(MASK_KEY, info)

    def step(self, action: Any) -> Any:
        observation, *outcome, info = self.env.step(action)
        return self._under(self._mask_key, observation), *outcome, self._under(MASK_KEY, info)

    def _under(self, key: str, holder: Any) -> Any:
        has_mask = isinstance(holder, Mapping) and holder.get(key) is not None
        return {**holder, key: self._unmasked(holder[key])} if has_mask else holder

    def _unmasked(self, mask: Any) -> Any:
        if mask is None:
            return None
        if isinstance(mask, Mapping):
            return {key: self._unmasked(part) for key, part in mask.items()}
        if isinstance(mask, tuple):
            return tuple(map(self._unmasked, mask)) if any(map(np.ndim, mask)) else self._unmasked(list(mask))
        mask = np.array(mask)
        is_flat = mask.shape == (self._run_ends[-1],)
        for run in np.split(mask, self._run_ends[:-1]) if is_flat else [mask]:
            run[~run.any(-1)] = 1
        return mask
