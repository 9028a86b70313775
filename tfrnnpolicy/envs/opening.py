"""From whatever a user gives as an env to an `EnvBatch`."""

from __future__ import annotations

import abc
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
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

WORKER_TIMEOUT = 600.0  # seconds


class EnvFactory(abc.ABC):
    """Stands for envs that it can open itself, anew for each use."""

    @abc.abstractmethod
    def open(
        self, num_envs: int | None, default: int, workers: int | None, worker_timeout: float = WORKER_TIMEOUT
    ) -> EnvBatch:
        """Takes the arguments of `open_envs`."""


class PettingZooEnv(Protocol):
    """A turn-based or a parallel env."""

    possible_agents: list[Any]

    def close(self) -> None: ...


_Env = gym.Env[Any, Any] | PettingZooEnv
_Maker = str | Callable[[], _Env]
EnvLike = _Maker | Sequence[_Maker] | _Env | VectorEnv[Any, Any, Any] | EnvBatch | EnvFactory

# Packages that register envs when imported, by the start of their ids.
_PROVIDERS = {"popgym-": "popgym", "MiniGrid-": "minigrid"}


@contextlib.contextmanager
def opened(
    env: EnvLike,
    num_envs: int | None = None,
    default: int = 1,
    *,
    workers: int | None = None,
    worker_timeout: float = WORKER_TIMEOUT,
) -> Iterator[EnvBatch]:
    """`open_envs` for the length of a block. A caller's own `EnvBatch` stays open."""
    batch = open_envs(env, num_envs, default, workers=workers, worker_timeout=worker_timeout)
    with contextlib.nullcontext() if batch is env else contextlib.closing(batch):
        yield batch


def open_envs(
    env: EnvLike,
    num_envs: int | None = None,
    default: int = 1,
    *,
    workers: int | None = None,
    worker_timeout: float = WORKER_TIMEOUT,
) -> EnvBatch:
    """Any kind of env as an `EnvBatch`. Closing it closes only the envs that were made here.

    Args:
        env: A Gymnasium id, a function that makes an env, a list of those with one for each env, an env, a
            vector env or an `EnvBatch`. An env may be PettingZoo's, or a `Versus`.
        num_envs: How many to make from an id or a function. A game counts once, whatever its agents.
        default: How many if `num_envs` is None.
        workers: How many processes step them. By default, or if 0, this one does.
        worker_timeout: The seconds that such a process may take to step all its envs once.
    """
    if isinstance(env, EnvFactory):
        return env.open(num_envs, default, workers, worker_timeout)
    if isinstance(env, EnvBatch | VectorEnv):
        batch = env if isinstance(env, EnvBatch) else VectorBatch(env)
        _check_already_open(batch.num_envs // batch.rows_per_env, num_envs, workers)
        return batch
    raw, owned = open_raw(env, num_envs, default, workers, worker_timeout)
    with contextlib.ExitStack() as cleanup:
        if owned:
            cleanup.callback(raw.close)
        batch = RawBatch(raw, owned=owned)
        cleanup.pop_all()
    return batch


def open_raw(
    env: Any, num_envs: int | None, default: int, workers: int | None, worker_timeout: float
) -> tuple[RawEnvs, bool]:
    """The raw envs for any `env` of `open_envs` but a vector env, and whether they were made here."""
    if isinstance(env, RawBatch):
        _check_already_open(env.num_envs // env.rows_per_env, num_envs, workers)
        return env.raw, False
    if isinstance(env, gym.Env) or is_game(env):
        _check_already_open(1, num_envs, workers)
        return _grouped([env]), False
    makers = _makers(env, num_envs, default)
    workers = checks.whole("workers", workers or 0, "processes", 0)
    if workers > len(makers):
        raise ValueError(
            f"`workers` is {workers}, and there are only {len(makers)} envs to share out. Pass at most "
            f"`workers={len(makers)}`, or `num_envs={workers}`."
        )
    make = functools.partial(_make_raw, makers)
    if workers:
        timeout = checks.within("worker_timeout", worker_timeout, 0.001)
        return Workers(make, len(makers), workers, timeout), True
    return make(range(len(makers))), True


def _check_already_open(count: int, num_envs: int | None, workers: int | None) -> None:
    if workers or num_envs not in (None, count):
        name, value = ("workers", workers) if workers else ("num_envs", num_envs)
        raise ValueError(
            f"`{name}` is {value}, but `env` is already {counted(count, 'env')}. "
            f"Pass its id or a function that makes it, or leave `{name}` out."
        )


def _makers(env: Any, num_envs: int | None, default: int) -> list[_Maker]:
    """An id or a function for each env."""
    if isinstance(env, str) or callable(env):
        return [env] * checks.whole("num_envs", default if num_envs is None else num_envs, "envs")
    if isinstance(env, list | tuple) and env and all(isinstance(one, str) or callable(one) for one in env):
        if num_envs not in (None, len(env)):
            raise ValueError(f"`num_envs` is {num_envs}, but `env` lists {len(env)}. Leave `num_envs` out.")
        return list(env)
    remedy = ""
    if hasattr(env, "env_method"):
        remedy = (
            " In place of a Stable-Baselines3 `VecEnv`, pass the list of functions that it was made from."
        )
    raise TypeError(
        "`env`: expected a Gymnasium id, a function that makes an env, a list of those, an env or a vector "
        f"env, got {env!r:.80}.{remedy}"
    )


def _grouped(envs: list[Any]) -> RawEnvs:
    return AgentEnvs(envs) if is_game(envs[0]) else PlainEnvs(envs)


def _make_raw(makers: Sequence[_Maker], numbers: range) -> RawEnvs:
    with contextlib.ExitStack() as cleanup:
        made = [cleanup.enter_context(contextlib.closing(make_env(makers[number]))) for number in numbers]
        if len({id(unwrapped(one)) for one in made}) < len(made):
            raise ValueError(
                "The function given as `env` returned the same env twice: it must make a new one."
            )
        group = _grouped(made)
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
