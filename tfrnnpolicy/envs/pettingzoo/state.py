"""A game's global state, as a part of each observation that only critics see."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Mapping
from typing import Any

from gymnasium import spaces

from tfrnnpolicy.envs.pettingzoo.game import ZooEnv, is_game

_KEY = "state"


class WithState:
    """Wraps a PettingZoo env, and adds `env.state()` to every observation, under the key "state".

    An observation that is no dict goes under "observation". `Policy.from_env` makes "state" one of the
    `critic_keys`, so the actions do not depend on it, and serving does not need it.

    Args:
        env: A turn-based or parallel env with `state()` and `state_space`.
    """

    critic_keys = (_KEY,)

    def __init__(self, env: ZooEnv):
        if not is_game(env):
            raise TypeError(
                f"`env`: expected a PettingZoo env, got {env!r:.80}. For a function that makes one, pass "
                "`lambda: WithState(make())`."
            )
        if not isinstance(getattr(env, "state_space", None), spaces.Space):
            raise ValueError(
                f"The env {env!s:.60} has no `state_space`: expected the Gymnasium space of `env.state()`. "
                "Set it, or leave `WithState` out."
            )
        self.env = env
        self._spaces = {agent: self._widened(env.observation_space(agent)) for agent in env.possible_agents}

    def __getattr__(self, name: str) -> Any:
        if name == "env":  # not set yet, as while it is unpickled
            raise AttributeError(name)
        return getattr(self.env, name)

    def observation_space(self, agent: Hashable) -> spaces.Dict:
        return self._spaces[agent]

    def reset(self, seed: int | None = None, **options: Any) -> Any:
        return self._with_state(self.env.reset(seed=seed, **options))

    def step(self, action: Any) -> Any:
        return self._with_state(self.env.step(action))

    def observe(self, agent: Hashable) -> Any:
        return _joined(self.env.observe(agent), self.env.state())

    def last(self, observe: bool = True) -> tuple[Any, ...]:
        observation, *rest = self.env.last(observe)
        return _joined(observation, self.env.state()), *rest

    def _with_state(self, result: Any) -> Any:
        """What a parallel env returned, with the state. A turn-based one returns nothing."""
        if hasattr(self.env, "agent_iter"):
            return result
        observations, *rest = result
        state = copy.deepcopy(self.env.state())
        return {agent: _joined(seen, state) for agent, seen in observations.items()}, *rest

    def _widened(self, space: spaces.Space[Any]) -> spaces.Dict:
        parts = dict(space.spaces) if isinstance(space, spaces.Dict) else {"observation": space}
        if _KEY in parts:
            raise ValueError(
                f"The observations already have the key {_KEY!r}. Leave `WithState` out, and to hide that "
                f"key from the actor, pass `critic_keys=[{_KEY!r}]` to the policy."
            )
        return spaces.Dict([*parts.items(), (_KEY, self.env.state_space)])


def _joined(observation: Any, state: Any) -> dict[str, Any] | None:
    if observation is None:
        return None
    return {
        **(observation if isinstance(observation, Mapping) else {"observation": observation}),
        _KEY: state,
    }
