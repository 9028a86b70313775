"""Playing whole episodes, to score a policy or to record them."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from tfrnnpolicy import checks, files, network
from tfrnnpolicy.data.assemble import Settings, assemble
from tfrnnpolicy.data.episodes import Episodes
from tfrnnpolicy.data.log import Log
from tfrnnpolicy.export import runtime
from tfrnnpolicy.policy import Policy
from tfrnnpolicy.rollout.collector import Collector
from tfrnnpolicy.spaces import trees
from tfrnnpolicy.stepping.backends import EnvLike, open_envs
from tfrnnpolicy.stepping.envs import Envs

_MAX_ENVS = 20


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """The undiscounted return and the length in steps of each episode, `[episodes]`."""

    returns: np.ndarray
    lengths: np.ndarray

    @property
    def mean_return(self) -> float:
        return float(self.returns.mean())

    @property
    def std_return(self) -> float:
        return float(self.returns.std())

    @property
    def mean_length(self) -> float:
        return float(self.lengths.mean())

    def __str__(self) -> str:
        return (
            f"return {self.mean_return:.4g} +/- {self.std_return:.3g} over {len(self.returns)} episodes "
            f"of {self.mean_length:.4g} steps on average"
        )


def evaluate(
    policy: Policy | files.PathLike,
    env: EnvLike,
    episodes: int = 100,
    *,
    seed: int | None = None,
    greedy: bool = True,
    num_envs: int | None = None,
    max_episode_steps: int = 1_000_000,
) -> Evaluation:
    """Scores a policy. Each env plays a fixed quota, since "the first to finish" would favour short episodes.

    Args:
        policy: A policy, or the path of an export.
        env: A Gymnasium id, a function that makes an env, an env, or a vector env.
        episodes: How many episodes to play.
        seed: Seeds env `i` with `seed + i`, and the sampling.
        greedy: Whether to take the likeliest action instead of sampling.
        num_envs: How many envs to make from an id or a function; by default up to 20.
        max_episode_steps: An episode that lasts longer is taken for one that never ends, and is an error.
    """
    with _Play(policy, env, episodes, seed, greedy, num_envs) as play:
        for _ in play.steps(max_episode_steps):
            pass
    counts = np.zeros(play.envs.num_envs, int)
    counted = []
    for episode in sorted(play.envs.finished, key=lambda episode: episode.env):
        counts[episode.env] += 1
        counted += [episode] * bool(counts[episode.env] <= play.quotas[episode.env])
    return Evaluation(np.array([e.total_reward for e in counted]), np.array([e.length for e in counted]))


def record(
    policy: Policy | files.PathLike,
    env: EnvLike,
    episodes: int = 100,
    *,
    seed: int | None = None,
    greedy: bool = True,
    num_envs: int | None = None,
    max_episode_steps: int = 1_000_000,
) -> Episodes:
    """Plays as `evaluate` does, and returns the episodes with their masks and final observations."""
    records = []
    with _Play(policy, env, episodes, seed, greedy, num_envs) as play:
        for step, counted in play.steps(max_episode_steps):
            ended = step["terminated"] | step["truncated"]
            following = play.envs.final_inputs(ended) if ended.any() else play.envs.inputs
            records.append({**step, "mask": counted, "following": following})
    stacked = trees.stack(records, axis=1)
    steps = trees.take(stacked, stacked["mask"])
    last = np.flatnonzero(steps["terminated"] | steps["truncated"])
    finals, backend = trees.take(steps["following"], last), play.envs.backend
    log = Log(
        **{name: steps[name] for name in ("observations", "actions", "rewards", "terminated", "truncated")},
        action_mask=steps.get("action_mask"),
        final_steps=last,
        final_observations=finals["observations"],
        final_action_mask=finals.get("action_mask"),
    )
    seen = _without(backend.observation_space, play.envs.interface.ignore_keys)
    return Episodes(*assemble([log], Settings(seen, backend.action_space, None, "env")))


def _without(space: Any, paths: Collection[str]) -> Any:
    """The space less the keys that the policy ignores, which were never converted."""

    def inside(key: Any) -> list[str]:
        return [path.partition("/")[2] for path in paths if path.startswith(f"{key}/")]

    if isinstance(space, spaces.Dict):
        return spaces.Dict(
            [(key, _without(part, inside(key))) for key, part in space.items() if key not in paths]
        )
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([_without(part, inside(index)) for index, part in enumerate(space)])
    if isinstance(space, spaces.Sequence):
        return spaces.Sequence(_without(space.feature_space, paths), stack=space.stack)
    return space


class _Play(contextlib.AbstractContextManager["_Play"]):
    def __init__(
        self, policy: Any, env: EnvLike, episodes: int, seed: int | None, greedy: bool, num_envs: Any
    ):
        episodes, seed = checks.whole("episodes", episodes, "episodes"), checks.seed(seed)
        live = isinstance(policy, Policy)
        if not (live or isinstance(policy, str | os.PathLike)):
            raise TypeError(f"`policy`: expected a Policy or the path of an export, got {policy!r:.80}.")
        exported = None if live else runtime.load(policy)
        with contextlib.ExitStack() as cleanup:
            backend = cleanup.enter_context(
                contextlib.closing(open_envs(env, num_envs, min(episodes, _MAX_ENVS)))
            )
            self.envs = Envs(backend, exported.interface if exported else policy._interface, seed)
            self._cleanup = cleanup.pop_all()
        self.quotas = (episodes + np.arange(backend.num_envs)[::-1]) // backend.num_envs
        rng = np.random.default_rng(seed)
        if exported:
            self._step = _export_step(exported, self.envs, None if greedy else rng)
        else:
            step = policy._acting.compiled(network.greedy if greedy else network.sample, "auto")
            self._step = Collector(policy, self.envs, step, rng).step

    def steps(self, limit: int) -> Iterator[tuple[dict[str, Any], np.ndarray]]:
        """Yields each step's record, and which of its rows count towards a quota."""
        left, age = self.quotas.copy(), np.zeros_like(self.quotas)
        while left.any():
            step = self._step()
            counted, ended = step["mask"] & (left > 0), step["terminated"] | step["truncated"]
            yield step, counted
            left, age = left - (counted & ended), (age + counted) * ~ended
            if age.max() >= limit:
                raise RuntimeError(
                    f"An episode in env {age.argmax()} has not ended after `max_episode_steps`={limit} "
                    "steps. Wrap the env in `gymnasium.wrappers.TimeLimit`, or raise the limit."
                )

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()


def _export_step(exported: Any, envs: Envs, rng: np.random.Generator | None) -> Callable[[], dict[str, Any]]:
    state = np.zeros((envs.num_envs, exported.state_size), np.float32)

    def step() -> dict[str, Any]:
        nonlocal state
        seeds = {} if rng is None else {"seed": rng.integers(2**31, size=(envs.num_envs, 2), dtype=np.int32)}
        actions, state = exported.step({**envs.inputs, **seeds, "state": state})
        return envs.step(actions)

    return step
