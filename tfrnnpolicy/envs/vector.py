"""A Gymnasium vector env, in any of its three autoreset modes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, iterate

from tfrnnpolicy._internal import trees
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy._internal.wording import warn
from tfrnnpolicy.envs.built_in import BuiltInBatch
from tfrnnpolicy.envs.env_batch import COST_KEY, Timestep
from tfrnnpolicy.envs.raw import check_step_result, find_mask, mask_source_of, reset_env
from tfrnnpolicy.spaces import dense, mask_tables, masks
from tfrnnpolicy.spaces.spec import MASK_KEY

# A dict of batched entries, or after `DictInfoToList` a dict for each env.
Info = Mapping[str, Any] | Sequence[Mapping[str, Any]]

_NAME_THE_MODE = (
    "Set `env.metadata = {**env.metadata, 'autoreset_mode': mode}`, where `mode` is 'SameStep' if the step "
    "that ends an episode also resets the env, 'NextStep' if the step after it does, or 'Disabled'."
)


class VectorBatch(BuiltInBatch):
    """The env's batches stay arrays, apart from lists. Closing the batch leaves the env open."""

    def __init__(self, env: VectorEnv[Any, Any, Any]):
        super().__init__(
            env.num_envs,
            # Some libraries give only the spaces of one env, under the names of the batched ones.
            getattr(env, "single_observation_space", env.observation_space),
            getattr(env, "single_action_space", env.action_space),
        )
        self.env = env
        named = _named_mode(env)
        self._mode_is_assumed = named is None
        self.mode = AutoresetMode(named or AutoresetMode.NEXT_STEP)
        self.can_idle = self.mode == AutoresetMode.NEXT_STEP
        self.env_id = getattr(env.spec, "id", None)
        self.time_limit = getattr(env.spec, "max_episode_steps", None)
        self.reward_threshold = getattr(env.spec, "reward_threshold", None)
        self.env_class = next((type(simulator).__name__ for simulator in self._simulators()[1:]), None)

    def reset(self, seed: int | None) -> Timestep:
        self._claim_simulators()
        batch, found = self._start(seed)
        self._idle = self._nowhere
        self._acted_on = self._dense_observations(batch)
        return Timestep(
            self._acted_on,
            is_first=self._everywhere,
            mask=self._everywhere,
            rewards=np.zeros(self.num_envs),
            terminated=self._nowhere,
            truncated=self._nowhere,
            action_mask=self._dense_masks(found, self._everywhere),
        )

    def send(self, actions: Tree) -> None:
        self._actions = actions
        self._steps += 1

    def receive(self) -> Timestep:
        result = self._step(self._actions)
        batch, rewards, terminated, truncated, info = result
        terminated, truncated = (np.array(flags, bool).reshape(-1) for flags in (terminated, truncated))
        paid = self._convert.rewards(rewards, self.num_envs)
        if self._mode_is_assumed:
            self._test_assumed_mode(paid, terminated | truncated, info)
        was_idle = self._idle
        ended = (terminated | truncated) & ~was_idle
        if self.mode == AutoresetMode.NEXT_STEP:
            self._idle = ended
        observations = self._dense_observations(batch)
        step = Timestep(
            observations, ended | was_idle, ~self._idle, paid, terminated & ended, truncated & ended
        )
        if self._extras.costs:
            infos = [_entry(info, "final_info", row) for row in range(self.num_envs)]
            step.costs = self._convert.costs(
                [
                    last.get(COST_KEY) if last else _entry(info, COST_KEY, row)
                    for row, last in enumerate(infos)
                ]
            )
        found = self._masks(batch, info)
        stale = ended if self.mode != AutoresetMode.SAME_STEP else self._nowhere
        step.action_mask = self._dense_masks(found, ~stale)
        if ended.any():
            self._add_finals(step, info, np.flatnonzero(ended).tolist())
            if self.mode == AutoresetMode.DISABLED:
                self._restart_ended(step, ended)
        self._acted_on = step.observations
        return step

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        return list(self._reaching("call")(name, *args, **kwargs))

    def set_attr(self, name: str, value: Any) -> None:
        self.call("get_wrapper_attr", name)  # raises for a mistyped name, which would be set and never read
        self._reaching("set_attr")(name, [value] * self.num_envs)

    def _reaching(self, method: str) -> Callable[..., Any]:
        if not hasattr(self.env.unwrapped, method):
            raise NotImplementedError(
                f"{type(self.env.unwrapped).__name__} has no `{method}` that reaches single envs. "
                "Use the vector env itself, which is this batch's `.env`."
            )
        return getattr(self.env.unwrapped, method)

    def _step(self, actions: Tree) -> tuple[Any, Any, Any, Any, Info]:
        # Copied, since envs and wrappers may write into their actions.
        result = self.env.step(trees.map_tree(np.array, dense.to_space_dtypes(self._convert.action, actions)))
        check_step_result(result)
        return result

    def _start(self, seed: int | None) -> tuple[Any, Any]:
        batch, found = self._reset_all(seed)
        inner = self.env.unwrapped
        # Until a policy says how masks that are tables are read, no action is known to be legal.
        has_tables = isinstance(found, list) and mask_tables.shapes_in(self._convert.action, found[0])
        can_act = not has_tables or mask_tables.shapes_of(self._convert.action)
        if self.can_idle and isinstance(inner, AsyncVectorEnv) and not inner.shared_memory and can_act:
            # Its workers do not forget a pending autoreset on `reset`; one step clears it.
            self._step(self._legal_actions(found))
            batch, found = self._reset_all(seed)
        return batch, found

    def _legal_actions(self, found: Any) -> Tree:
        if self.mask_source is None:
            return masks.first_allowed(
                self._convert.action, np.ones((self.num_envs, sum(masks.choices(self._convert.action))))
            )
        allowed = masks.dense_mask(self._convert.action, found, 1, any_width=True)
        conditions = self._convert.interface and self._convert.interface.conditions
        return (
            conditions.first_allowed(allowed)
            if conditions
            else masks.first_allowed(self._convert.action, allowed)
        )

    def _reset_all(self, seed: int | None) -> tuple[Any, Any]:
        batch, info = reset_env(self.env, seed=seed)
        in_info = any(_entry(info, MASK_KEY, row) is not None for row in range(self.num_envs))
        self._own_mask_method = next(
            (layer.action_masks for layer in _layers(self.env) if hasattr(layer, "action_masks")), None
        )
        self.mask_source = mask_source_of(
            self.observation_space, self._extras.mask_key, in_info=in_info, has_method=False
        )
        if self.mask_source is None and self._has_mask_method():
            self.mask_source = "method"
        return batch, self._masks(batch, info)

    def _has_mask_method(self) -> bool:
        if self._own_mask_method is not None:
            return True
        methods = self.call("has_wrapper_attr", "action_masks") if hasattr(self.env.unwrapped, "call") else []
        if any(methods) and not all(methods):
            raise ValueError(
                f"`action_masks()` is missing at {self._where(methods.index(False))}: expected it in every "
                "env or in none."
            )
        return any(methods)

    def _first_masks(self) -> Any:
        return self._start(None)[1]

    def _simulators(self) -> list[object]:
        inner = self.env.unwrapped
        return [inner, *(env.unwrapped for env in getattr(inner, "envs", ()) if isinstance(env, gym.Env))]

    def _dense_observations(self, rows: Any) -> Tree:
        if not self._convert.is_checking_precision:
            try:
                return trees.map_tree(np.array, dense.dense(self._convert.observation, rows, 1))
            except (ValueError, TypeError):
                pass  # row by row, the error names the env
        split = list(iterate(batch_space(self.observation_space, self.num_envs), rows))
        if len(split) != self.num_envs:
            raise ValueError(
                f"The vector env gave {len(split)} observations: expected one from each of its "
                f"{self.num_envs} envs. Step them all together, with a `batch_size` of `num_envs`."
            )
        return self._convert.observations(split)

    def _masks(self, batch: Any, info: Info) -> Any:
        """The envs' masks, as `_dense_masks` takes them."""
        if self.mask_source == "observation":
            found = batch[self._extras.mask_key]
            space = self.observation_space[self._extras.mask_key]  # type: ignore[index]
            return found if _is_block(found) else list(iterate(batch_space(space, self.num_envs), found))
        if self.mask_source == "method":
            found = self._own_mask_method() if self._own_mask_method else self.call("action_masks")
            return found if _is_block(found) else list(found)
        if self.mask_source is None:
            return None
        if (
            isinstance(info, Mapping)
            and _is_block(info.get(MASK_KEY))
            and np.all(info.get(f"_{MASK_KEY}", True))
        ):
            return info[MASK_KEY]
        return [_entry(info, MASK_KEY, row) for row in range(self.num_envs)]

    def _add_finals(self, step: Timestep, info: Info, ended: list[int]) -> None:
        keys = self._extras.info_keys

        def last_info(row: int) -> dict[str, Any]:
            return {key: _entry(info, key, row) for key in keys}

        if self.mode != AutoresetMode.SAME_STEP:
            step.final_observations = trees.take(step.observations, ended)
            step.final_action_mask = trees.take(step.action_mask, ended)
            step.final_info = self._convert.info([last_info(row) for row in ended] if keys else [], keys)
            return
        final_infos = [_entry(info, "final_info", row) or last_info(row) for row in ended]
        step.final_info = self._convert.info(final_infos, keys)
        finals = [_final_observation(info, row) for row in ended]
        if any(final is None for final in finals):
            step.final_observations = trees.take(self._acted_on, ended)
            if (step.truncated & ~step.terminated).any():
                warn(
                    "The vector env truncated an episode and gave no `info['final_obs']`, so the observation "
                    "before stands in for the final one. Return the real one under that key."
                )
            return
        step.final_observations = self._convert.observations(finals, ended)
        found = [
            find_mask(self.mask_source, self._extras.mask_key, *last) for last in zip(finals, final_infos)
        ]
        step.final_action_mask = self._dense_masks(found, None, ended)

    def _restart_ended(self, step: Timestep, ended: np.ndarray) -> None:
        batch, info = reset_env(self.env, options={"reset_mask": ended.copy()})
        step.observations = self._dense_observations(batch)
        fresh = self._dense_masks(self._masks(batch, info), ended)
        if fresh is not None and step.action_mask is not None:
            step.action_mask = np.where(ended[:, None], fresh, step.action_mask)

    def _test_assumed_mode(self, rewards: np.ndarray, ended: np.ndarray, info: Info) -> None:
        """Without a named mode, the next step is taken to reset, for as long as the env acts like that."""
        if any(_final_observation(info, row) is not None for row in np.flatnonzero(ended).tolist()):
            self.mode = AutoresetMode.SAME_STEP
            self._mode_is_assumed = False
        elif (self._idle & (ended | (rewards != 0))).any():
            raise ValueError(
                "The vector env names no autoreset mode, and the step after an episode's end was more than a "
                f"reset. {_NAME_THE_MODE}"
            )
        elif self._idle.any():
            warn(
                "The vector env names no autoreset mode, so the step after an episode's end is taken for its "
                f"reset, and left out. {_NAME_THE_MODE}"
            )


def _named_mode(env: VectorEnv[Any, Any, Any]) -> AutoresetMode | str | None:
    outer, inner = (
        (getattr(layer, "metadata", None) or {}).get("autoreset_mode") for layer in (env, env.unwrapped)
    )
    if outer != inner:
        return outer or inner  # A wrapper has changed the mode.
    # Vector envs of one class often share their `metadata`, which then shows the mode of the last one made.
    return getattr(env.unwrapped, "autoreset_mode", None) or inner


def _layers(env: Any) -> Iterator[Any]:
    """A vector env's wrappers, outermost first, and then the env itself."""
    while isinstance(env, gym.vector.VectorWrapper):
        yield env
        env = env.env
    yield env


def _is_block(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype != object


def _final_observation(info: Info, row: int) -> Any:
    """Under Gymnasium's key, or that of its releases before 1.0, or that of Stable-Baselines3."""
    found = (_entry(info, key, row) for key in ("final_obs", "final_observation", "terminal_observation"))
    return next((final for final in found if final is not None), None)


def _entry(info: Info, key: str, row: int) -> Any:
    """One env's entry in an info. An absent entry is None here, where Gymnasium leaves zeros."""
    if not isinstance(info, Mapping):
        return info[row].get(key)
    if key not in info or (f"_{key}" in info and not info[f"_{key}"][row]):
        return None
    value = info[key]
    if isinstance(value, Mapping):
        return {name: _entry(value, name, row) for name in value if not str(name).startswith("_")}
    return value[row]
