"""Plain envs and the three autoreset modes of vector envs, reduced to one way of stepping."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv
from gymnasium.vector.utils import iterate

from tfrnnpolicy import checks
from tfrnnpolicy.spaces import dense, masks
from tfrnnpolicy.spaces.spec import MASK_KEY, Spec, action_spec, holds_mask
from tfrnnpolicy.spaces.trees import Tree

EnvLike = str | Callable[[], gym.Env[Any, Any]] | gym.Env[Any, Any] | VectorEnv[Any, Any, Any]

# Packages that register envs when imported, by the start of their ids.
_PROVIDERS = {"popgym-": "popgym", "MiniGrid-": "minigrid"}


class Raw(NamedTuple):
    """One step of N envs, as they gave it."""

    observations: list[Any]  # to act on next
    masks: list[Any]  # for those observations; None where an env gave none
    rewards: Any
    terminated: Any
    truncated: Any
    finals: dict[int, tuple[Any, Any]]  # the last observation and mask of each episode that ended


class Backend:
    """N envs. `idle` marks those whose next step only resets them, and so is no transition."""

    observation_space: gym.Space[Any]
    action_space: gym.Space[Any]
    num_envs: int
    can_idle = False
    mask_source: str | None = None  # "observation", "info" or "method"; found by `reset`
    idle: np.ndarray

    def reset(self, seed: int | None) -> tuple[list[Any], list[Any]]:
        """Starts new episodes everywhere, env `i` with `seed + i`. Returns their observations and masks."""
        raise NotImplementedError

    def step(self, action: Spec, actions: Tree) -> Raw:
        raise NotImplementedError

    def close(self) -> None:
        """Closes the envs that were made here; the caller's own stay open."""

    def _find_masks(self, in_info: bool, have_method: Callable[[], Sequence[bool]]) -> None:
        found = "observation" if holds_mask(self.observation_space) else "info" if in_info else None
        methods = [] if found else list(have_method())
        if any(methods) and not all(methods):
            raise ValueError(
                f"`action_masks()` is missing at env {methods.index(False)}, step 0: expected it in every "
                "env or in none."
            )
        self.mask_source = "method" if any(methods) else found


def open_envs(env: EnvLike, num_envs: int | None, default: int) -> Backend:
    """Wraps an id or a function that makes an env, to which `num_envs` applies, or an env or vector env."""
    count = checks.whole("num_envs", default if num_envs is None else num_envs, "envs")
    if isinstance(env, gym.Env | VectorEnv):
        backend = VectorBackend(env) if isinstance(env, VectorEnv) else ListBackend([env], owned=False)
        if num_envs not in (None, backend.num_envs):
            raise ValueError(
                f"`num_envs` is {num_envs}, but `env` is already {backend.num_envs} env(s). "
                "Pass its id or a function that makes it, or leave `num_envs` out."
            )
        return backend
    if not (isinstance(env, str) or callable(env)):
        raise TypeError(
            f"`env`: expected a Gymnasium id, a function that makes an env, an env or a vector env, "
            f"got {env!r:.80}."
        )
    with contextlib.ExitStack() as cleanup:
        made = [cleanup.enter_context(contextlib.closing(make_env(env))) for _ in range(count)]
        if len({id(one.unwrapped) for one in made}) < count:
            raise ValueError(
                "The function given as `env` returned the same env twice: it must make a new one."
            )
        cleanup.pop_all()
    return ListBackend(made, owned=True)


def make_env(env: str | Callable[[], Any], **options: Any) -> gym.Env[Any, Any]:
    """Makes one env from its id, with `options`, or from a function."""
    if not isinstance(env, str):
        made = env()
        if not isinstance(made, gym.Env):
            raise TypeError(
                f"The function given as `env` returned {made!r:.80}: expected one `gymnasium.Env`."
            )
        return made
    for prefix, package in _PROVIDERS.items():
        if env.startswith(prefix) and env not in gym.registry:
            checks.require(package, "tasks", f"The env {env}")
    return gym.make(env, **options)


class ListBackend(Backend):
    """Envs stepped one after another, which costs far less than a `SyncVectorEnv` does."""

    def __init__(self, envs: list[gym.Env[Any, Any]], *, owned: bool):
        self.envs, self.owned, self.num_envs = envs, owned, len(envs)
        self.observation_space, self.action_space = envs[0].observation_space, envs[0].action_space
        self.idle = np.zeros(len(envs), bool)

    def reset(self, seed: int | None) -> tuple[list[Any], list[Any]]:
        starts = [env.reset(seed=None if seed is None else seed + i) for i, env in enumerate(self.envs)]
        in_info = any(MASK_KEY in info for _, info in starts)
        self._find_masks(in_info, lambda: [env.has_wrapper_attr("action_masks") for env in self.envs])
        if self.mask_source == "method":
            self.methods = [env.get_wrapper_attr("action_masks") for env in self.envs]
        return [start[0] for start in starts], [self._mask(i, *start) for i, start in enumerate(starts)]

    def step(self, action: Spec, actions: Tree) -> Raw:
        results = [env.step(one) for env, one in zip(self.envs, dense.to_samples(action, actions))]
        observations, rewards, terminated, truncated, infos = map(list, zip(*results))
        found = [None] * self.num_envs
        if self.mask_source:
            found = list(map(self._mask, range(self.num_envs), observations, infos))
        finals = {}
        for index in range(self.num_envs) if any(terminated) or any(truncated) else ():
            if terminated[index] or truncated[index]:
                # Copied, since some envs reuse one buffer for every observation.
                finals[index] = copy.deepcopy(observations[index]), copy.deepcopy(found[index])
                observations[index], info = self.envs[index].reset()
                found[index] = self._mask(index, observations[index], info)
        return Raw(observations, found, rewards, terminated, truncated, finals)

    def close(self) -> None:
        for env in self.envs if self.owned else []:
            env.close()

    def _mask(self, index: int, observation: Any, info: Mapping[str, Any]) -> Any:
        if self.mask_source == "method":
            return self.methods[index]()
        return (observation if self.mask_source == "observation" else info).get(MASK_KEY)


class VectorBackend(Backend):
    """A Gymnasium vector env in any autoreset mode."""

    def __init__(self, env: VectorEnv[Any, Any, Any]):
        self.env, self.num_envs = env, env.num_envs
        self.observation_space, self.action_space = env.single_observation_space, env.single_action_space
        # Before Gymnasium 1.4, `metadata` is shared by all vector envs over one class.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get(
            "autoreset_mode", "NextStep"
        )
        self.mode = AutoresetMode(mode)
        self.can_idle = self.mode == AutoresetMode.NEXT_STEP

    def reset(self, seed: int | None) -> tuple[list[Any], list[Any]]:
        self.idle = np.zeros(self.num_envs, bool)
        started = self._restart(seed)
        inner = self.env.unwrapped
        if self.can_idle and isinstance(inner, AsyncVectorEnv) and not inner.shared_memory:
            # Its workers do not forget a pending autoreset on `reset`; one step clears it.
            action = action_spec(self.action_space)
            blank = np.ones(sum(masks.choices(action)), bool)
            allowed = np.stack([blank if m is None else masks.dense_mask(action, m, 0) for m in started[1]])
            self.step(action, masks.first_allowed(action, allowed))
            started = self._restart(seed)
        return started

    def step(self, action: Spec, actions: Tree) -> Raw:
        batch, rewards, terminated, truncated, info = self.env.step(dense.to_space_dtypes(action, actions))
        observations, found = self._split(batch, info)
        ended = np.logical_or(terminated, truncated)
        rows = np.flatnonzero(ended).tolist()
        if self.mode == AutoresetMode.SAME_STEP:
            finals = {row: (info["final_obs"][row], self._final_mask(info, row)) for row in rows}
        else:
            finals = {row: copy.deepcopy((observations[row], found[row])) for row in rows}
        if self.mode == AutoresetMode.DISABLED and rows:
            found = copy.deepcopy(found)
            observations, fresh = self._split(*self.env.reset(options={"reset_mask": ended}))
            found = [new if restarted else old for new, old, restarted in zip(fresh, found, ended)]
        if self.can_idle:
            self.idle = ended
        return Raw(observations, found, rewards, terminated, truncated, finals)

    def _restart(self, seed: int | None) -> tuple[list[Any], list[Any]]:
        batch, info = self.env.reset(seed=seed)
        call = getattr(self.env.unwrapped, "call", None)
        self._find_masks(MASK_KEY in info, lambda: call("has_wrapper_attr", "action_masks") if call else [])
        return self._split(batch, info)

    def _split(self, batch: Any, info: Mapping[str, Any]) -> tuple[list[Any], list[Any]]:
        observations = list(iterate(self.env.observation_space, batch))
        if self.mask_source == "observation":
            return observations, [observation[MASK_KEY] for observation in observations]
        if self.mask_source == "method":
            return observations, list(self.env.unwrapped.call("action_masks"))  # type: ignore[attr-defined]
        return observations, [_info_row(info, MASK_KEY, row) for row in range(self.num_envs)]

    def _final_mask(self, info: Mapping[str, Any], row: int) -> Any:
        if self.mask_source == "observation":
            return info["final_obs"][row][MASK_KEY]
        return _info_row(info.get("final_info", {}), MASK_KEY, row)


def _info_row(info: Mapping[str, Any], key: str, row: int) -> Any:
    """One env's entry in a batched info. An absent entry is None here, where Gymnasium leaves zeros."""
    if key not in info or (f"_{key}" in info and not info[f"_{key}"][row]):
        return None
    value = info[key]
    if isinstance(value, Mapping):
        return {name: _info_row(value, name, row) for name in value if not name.startswith("_")}
    return value[row]
