"""Playing whole episodes, to score a policy or to record them."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
from gymnasium import spaces

from tfrnnpolicy._internal import checks, files, lists, trees
from tfrnnpolicy.data.assemble import Settings, assemble
from tfrnnpolicy.data.batch import Steps
from tfrnnpolicy.data.episodes import Episodes
from tfrnnpolicy.data.log import Log
from tfrnnpolicy.envs.checked import Finished
from tfrnnpolicy.envs.opening import EnvLike, opened
from tfrnnpolicy.policy.policy import Policy
from tfrnnpolicy.rollout.collector import Collector
from tfrnnpolicy.spaces.spec import MASK_KEY

_MAX_ENVS = 20
_RECORDED = ("observations", "actions", "rewards", "terminated", "truncated", "action_mask")
# An env without a time limit is suspected of never ending once an episode is this long.
_SUSPICIOUS_LENGTH = 5_000


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """Each episode's undiscounted return, its steps, and the `info_keys` of its end; `[episodes]`."""

    returns: np.ndarray
    lengths: np.ndarray
    info: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)

    @property
    def mean_return(self) -> float:
        return float(self.returns.mean())

    @property
    def std_return(self) -> float:
        return float(self.returns.std())

    @property
    def mean_length(self) -> float:
        return float(self.lengths.mean())

    @property
    def mean_info(self) -> dict[str, float]:
        """Each key's mean over the episodes that gave it."""
        return {key: known_mean(values) for key, values in self.info.items()}

    def __str__(self) -> str:
        return (
            f"return {self.mean_return:.4g} +/- {self.std_return:.3g} over {len(self.returns)} episodes "
            f"of {self.mean_length:.4g} steps on average"
        ) + "".join(f", {key} {mean:.4g}" for key, mean in self.mean_info.items())


def evaluate(
    policy: Policy | files.PathLike,
    env: EnvLike,
    episodes: int = 100,
    *,
    seed: int | None = None,
    greedy: bool = True,
    num_envs: int | None = None,
    workers: int | None = None,
    max_episode_steps: int = 1_000_000,
    info_keys: Sequence[str] = (),
    forget_every: int | None = None,
    verbose: int | str = "auto",
) -> Evaluation:
    """Scores a policy. Each env plays a fixed quota, since "the first to finish" would favour short episodes.

    Args:
        policy: A policy, or the path of an export.
        env: A Gymnasium id, a function that makes an env, an env, or a vector env.
        episodes: How many episodes to play.
        seed: Seeds env `i` with `seed + i`, and the sampling.
        greedy: Whether to take the likeliest action instead of sampling.
        num_envs: How many envs to make from an id or a function; by default up to 20.
        workers: How many processes step those. By default this one does.
        max_episode_steps: An episode that lasts longer is taken for one that never ends, and is an error.
        info_keys: Keys of `info` whose numbers are kept at the end of each episode.
        forget_every: If given, the memory is wiped whenever an episode's steps are a multiple of this.
        verbose: 1 for a progress bar, 0 for none. "auto" shows one in a terminal.
    """
    if forget_every is not None:
        forget_every = checks.whole("forget_every", forget_every, "time steps")
    with _playing(policy, env, episodes, seed, greedy, num_envs, workers, info_keys) as play:
        envs = play.collector.envs
        for _ in play.steps(max_episode_steps, checks.verbosity(verbose)):
            if forget_every is not None:
                envs.inputs["is_first"] = envs.lengths % forget_every == 0
    counted = play.counted_episodes()
    info = {key: np.array([episode.info[key] for episode in counted]) for key in envs.info_keys}
    warn_of_absent_keys(info)
    returns = np.array([episode.total_reward for episode in counted])
    return Evaluation(returns, np.array([episode.length for episode in counted]), info)


def record(
    policy: Policy | files.PathLike,
    env: EnvLike,
    episodes: int = 100,
    *,
    seed: int | None = None,
    greedy: bool = True,
    num_envs: int | None = None,
    workers: int | None = None,
    max_episode_steps: int = 1_000_000,
) -> Episodes:
    """Plays as `evaluate` does, and returns the episodes with their masks and final observations."""
    records, endings = [], []
    with _playing(policy, env, episodes, seed, greedy, num_envs, workers) as play:
        envs = play.collector.envs
        rows = np.arange(envs.num_envs)
        for step, counted in play.steps(max_episode_steps):
            kept = {name: step[name] for name in _RECORDED if name in step}
            records.append(lists.packed(trees.take({**kept, "env": rows}, counted)))
            if (ended := counted & (step["terminated"] | step["truncated"])).any():
                endings.append(lists.packed(trees.take({**envs.final_inputs(ended), "env": rows}, ended)))
    steps, finals = (
        trees.take(joined, np.argsort(joined["env"], kind="stable"))
        for joined in map(lists.concatenate, (records, endings))
    )
    last = np.flatnonzero(steps["terminated"] | steps["truncated"])
    interface = envs.interface
    if interface.mask_in_observation and interface.mask_key != MASK_KEY:
        # To a log, that key is an observation like any other.
        for part in (steps, finals):
            part["observations"][interface.mask_key] = part["action_mask"]
    log = Log(
        **{name: steps[name] for name in ("observations", "actions", "rewards", "terminated", "truncated")},
        action_mask=steps.get("action_mask"),
        final_steps=last,
        final_observations=finals["observations"],
        final_action_mask=finals.get("action_mask"),
        names=interface.names,
        mask_shapes=interface.mask_shapes,
    )
    seen = _without(envs.batch.observation_space, interface.ignore_keys)
    return Episodes(*assemble([log], Settings(seen, envs.batch.action_space, None, "env")))


def known_mean(values: Sequence[float] | np.ndarray) -> float:
    """The mean of the values that are not NaN, or else NaN."""
    known = [value for value in values if not np.isnan(value)]
    return float(np.mean(known)) if known else np.nan


def warn_of_absent_keys(info: Mapping[str, Sequence[float] | np.ndarray]) -> None:
    for key, values in info.items():
        if len(values) and np.isnan(values).all():
            warnings.warn(
                f"`info_keys` names {key!r}, which no episode had in the `info` of its last step. Check the "
                "spelling, and that the env reports it when an episode ends.",
                stacklevel=3,
            )


class _Play:
    """A collector whose envs each have a quota of episodes."""

    def __init__(self, collector: Collector, episodes: int):
        count = collector.envs.num_envs
        self.collector = collector
        self.quotas = (episodes + np.arange(count)[::-1]) // count

    def steps(self, limit: int, verbose: int = 0) -> Iterator[tuple[Steps, np.ndarray]]:
        """Yields each step's record, and which of its rows count towards a quota."""
        envs, left, total = self.collector.envs, self.quotas.copy(), int(self.quotas.sum())
        bar = keras.utils.Progbar(total, verbose=verbose, unit_name="episode") if verbose else None
        suspicious = None if envs.batch.time_limit else _SUSPICIOUS_LENGTH
        for step in self.collector.steps():
            counted = step["mask"] & (left > 0)
            yield step, counted
            left -= counted & (step["terminated"] | step["truncated"])
            if bar is not None:
                bar.update(total - int(left.sum()))
            if not left.any():
                return
            ages = envs.lengths * (left > 0)
            if ages.max() >= limit:
                raise RuntimeError(
                    f"An episode in env {ages.argmax()} has not ended after `max_episode_steps`={limit} "
                    "steps. Wrap the env in `gymnasium.wrappers.TimeLimit`, or raise the limit."
                )
            if ages.max() == suspicious:
                suspicious = None
                warnings.warn(
                    f"An episode has not ended after {ages.max():,} steps, and the env names no time limit. "
                    "If it never ends, wrap it in `gymnasium.wrappers.TimeLimit`; otherwise this goes on "
                    f"until `max_episode_steps`={limit:,}.",
                    stacklevel=3,
                )

    def counted_episodes(self) -> list[Finished]:
        """Each env's first episodes, up to its quota."""
        by_env: list[list[Finished]] = [[] for _ in self.quotas]
        for episode in self.collector.envs.finished:
            by_env[episode.env].append(episode)
        return [episode for played, quota in zip(by_env, self.quotas) for episode in played[:quota]]


@contextlib.contextmanager
def _playing(
    policy: Policy | files.PathLike,
    env: EnvLike,
    episodes: int,
    seed: int | None,
    greedy: bool,
    num_envs: int | None,
    workers: int | None,
    info_keys: Sequence[str] = (),
) -> Iterator[_Play]:
    episodes = checks.whole("episodes", episodes, "episodes")
    with opened(env, num_envs, min(episodes, _MAX_ENVS), workers=workers) as batch:
        yield _Play(Collector(policy, batch, seed=seed, greedy=greedy, info_keys=info_keys), episodes)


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
