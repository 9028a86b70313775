"""From whatever a user gives as an env to an `EnvBatch`."""

from __future__ import annotations

import abc
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import gymnasium as gym
from gymnasium.vector import VectorEnv

from tfrnnpolicy._internal import checks
from tfrnnpolicy._internal.wording import counted
from tfrnnpolicy.envs.env_batch import EnvBatch
from tfrnnpolicy.envs.pettingzoo.agents import AgentEnvs, unwrapped
from tfrnnpolicy.envs.pettingzoo.game import is_game
from tfrnnpolicy.envs.plain import PlainEnvs
from tfrnnpolicy.envs.raw import RawEnvs
from tfrnnpolicy.envs.raw_batch import RawBatch
from tfrnnpolicy.envs.vector import VectorBatch
from tfrnnpolicy.envs.workers import Workers


class EnvFactory(abc.ABC):
    """Stands for envs that it can open itself, anew for each use."""

    @abc.abstractmethod
    def open(self, num_envs: int | None, default: int, workers: int | None) -> EnvBatch:
        """Takes the arguments of `open_envs`."""


class PettingZooEnv(Protocol):
    """A turn-based or a parallel env."""

    possible_agents: list[Any]

    def close(self) -> None: ...


_Env = gym.Env[Any, Any] | PettingZooEnv
EnvLike = str | Callable[[], _Env] | _Env | VectorEnv[Any, Any, Any] | EnvBatch | EnvFactory

# Packages that register envs when imported, by the start of their ids.
_PROVIDERS = {"popgym-": "popgym", "MiniGrid-": "minigrid"}


@contextlib.contextmanager
def opened(
    env: EnvLike, num_envs: int | None = None, default: int = 1, *, workers: int | None = None
) -> Iterator[EnvBatch]:
    """`open_envs` for the length of a block. A caller's own `EnvBatch` stays open."""
    batch = open_envs(env, num_envs, default, workers=workers)
    with contextlib.nullcontext() if batch is env else contextlib.closing(batch):
        yield batch


def open_envs(
    env: EnvLike, num_envs: int | None = None, default: int = 1, *, workers: int | None = None
) -> EnvBatch:
    """Any kind of env as an `EnvBatch`. Closing it closes only the envs that were made here.

    Args:
        env: A Gymnasium id, a function that makes an env, an env, a vector env or an `EnvBatch`. An
            env may be PettingZoo's, or a `Versus`.
        num_envs: How many to make from an id or a function. A game counts once, whatever its agents.
        default: How many if `num_envs` is None.
        workers: How many processes step them. By default, or if 0, this one does.
    """
    count = checks.whole("num_envs", default if num_envs is None else num_envs, "envs")
    workers = checks.whole("workers", workers or 0, "processes", 0)
    if isinstance(env, EnvFactory):
        return env.open(num_envs, default, workers)
    if isinstance(env, EnvBatch | VectorEnv | gym.Env) or is_game(env):
        batch = _around(env)
        given = batch.num_envs // batch.rows_per_env
        if workers or num_envs not in (None, given):
            name, value = ("workers", workers) if workers else ("num_envs", num_envs)
            raise ValueError(
                f"`{name}` is {value}, but `env` is already {counted(given, 'env')}. "
                f"Pass its id or a function that makes it, or leave `{name}` out."
            )
        return batch
    if not (isinstance(env, str) or callable(env)):
        raise TypeError(
            f"`env`: expected a Gymnasium id, a function that makes an env, an env or a vector env, "
            f"got {env!r:.80}."
        )
    if workers > count:
        raise ValueError(
            f"`workers` is {workers}, and there are only {count} envs to share out. Pass at most "
            f"`workers={count}`, or `num_envs={workers}`."
        )
    make = functools.partial(_make_raw, env)
    with contextlib.ExitStack() as cleanup:
        raw = Workers(make, count, workers) if workers else make(count)
        cleanup.callback(raw.close)
        batch = RawBatch(raw, owned=True)
        cleanup.pop_all()
    return batch


def _make_raw(env: str | Callable[[], Any], count: int) -> RawEnvs:
    with contextlib.ExitStack() as cleanup:
        made = [cleanup.enter_context(contextlib.closing(make_env(env))) for _ in range(count)]
        if len({id(unwrapped(one)) for one in made}) < count:
            raise ValueError(
                "The function given as `env` returned the same env twice: it must make a new one."
            )
        group = AgentEnvs(made) if is_game(made[0]) else PlainEnvs(made)
        cleanup.pop_all()
    return group


def make_env(env: str | Callable[[], Any], **options: Any) -> Any:
    """Makes one env from its id, with `options`, or from a function."""
    if not isinstance(env, str):
        made = env()
        if not (isinstance(made, gym.Env) or is_game(made)):
            raise TypeError(
                f"The function given as `env` returned {made!r:.80}: expected one `gymnasium.Env`, or "
                "one PettingZoo env."
            )
        return made
    for prefix, package in _PROVIDERS.items():
        if env.startswith(prefix) and env not in gym.registry:
            checks.require(package, "tasks", f"The env {env}")
    return gym.make(env, **options)


def _around(env: Any) -> EnvBatch:
    if isinstance(env, EnvBatch):
        return env
    if is_game(env):
        return RawBatch(AgentEnvs([env]), owned=False)
    return VectorBatch(env) if isinstance(env, VectorEnv) else RawBatch(PlainEnvs([env]), owned=False)
