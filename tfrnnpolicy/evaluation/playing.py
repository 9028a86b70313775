"""Playing a given number of whole episodes, without favouring the short ones."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

import keras
import numpy as np

from tfrnnpolicy._internal import checks
from tfrnnpolicy._internal.wording import bar_verbosity, warn
from tfrnnpolicy.data.batch import Steps
from tfrnnpolicy.envs.checked import Finished
from tfrnnpolicy.envs.opening import EnvLike, opened
from tfrnnpolicy.rollout.collector import Collector, PolicyLike
from tfrnnpolicy.rollout.controllers import is_controller
from tfrnnpolicy.spaces.interface import Interface

_MAX_ENVS = 20
# An env without a time limit is suspected of never ending once an episode is this long.
_SUSPICIOUS_LENGTH = 5_000


class Play:
    """A collector whose envs each have a quota of episodes, which they fill in the order that those begin.

    Args:
        collector: Before its first step.
        episodes: In all. In games, each agent's counts as one.
        needs_steps: Whether to pass over an agent's episode that ends before its first action.
    """

    def __init__(self, collector: Collector, episodes: int, *, needs_steps: bool = False):
        self.collector = collector
        self.episodes = episodes
        self._needs_steps = needs_steps
        self._size = collector.envs.batch.rows_per_env
        count = collector.envs.num_envs // self._size
        # Whole games are shared out, so that the agents who begin them are not counted more often.
        games, rest = divmod(episodes, self._size)
        self._left = (games + np.arange(count)[::-1]) // count * self._size
        self._left[games % count] += rest
        self._counts = np.zeros(collector.envs.num_envs, bool)  # whether a row's present episode does
        self._ages = np.zeros(count, int)  # steps since an episode that counts began or ended
        self._counted: list[Finished] = []

    def steps(self, limit: int, verbose: int = 0) -> Iterator[tuple[Steps, np.ndarray]]:
        """Yields each step's record, and which of its rows count towards a quota."""
        envs = self.collector.envs
        bar = keras.utils.Progbar(self.episodes, verbose=bar_verbosity(verbose), unit_name="episode")
        suspicious = None if envs.batch.time_limit else _SUSPICIOUS_LENGTH
        limited = (
            "give the game a limit" if envs.batch.agents else "wrap it in `gymnasium.wrappers.TimeLimit`"
        )
        self._update_counts()
        for step in self.collector.steps():
            yield step, step["mask"] & self._counts
            self._ages += 1
            self._update_counts()
            if verbose:
                bar.update(len(self._counted))
            if len(self._counted) == self.episodes:
                return
            ages = self._ages * ((self._left > 0) | self._counts.reshape(-1, self._size).any(1))
            if ages.max() >= limit:
                raise RuntimeError(
                    f"An episode in env {ages.argmax()} has not ended after `max_episode_steps`={limit} "
                    f"steps. If the env never ends, {limited}; otherwise raise the limit."
                )
            if ages.max() == suspicious:
                suspicious = None
                warn(
                    f"An episode has not ended after {ages.max():,} steps, and the env names no time limit. "
                    f"If it never ends, {limited}; otherwise this goes on until "
                    f"`max_episode_steps`={limit:,}."
                )

    def counted_episodes(self) -> list[Finished]:
        """Each env's first episodes, up to its quota."""
        return sorted(self._counted, key=lambda episode: episode.env)

    def _update_counts(self) -> None:
        """Notes the episodes that have just ended, and those that are about to begin."""
        envs = self.collector.envs
        for episode in envs.finished:
            if not (episode.length or self._needs_steps):
                self._begin(episode.env)
            if self._counts[episode.env]:
                self._counts[episode.env] = False
                self._ages[episode.env // self._size] = 0
                self._counted.append(episode)
        envs.finished.clear()
        for row in np.flatnonzero(envs.inputs["mask"] & (envs.lengths == 0)).tolist():
            self._begin(row)

    def _begin(self, row: int) -> None:
        env = row // self._size
        if self._left[env]:
            self._left[env] -= 1
            self._ages[env] = 0
            self._counts[row] = True


class _AllKeysCollector(Collector):
    """Also reads the keys that the policy ignores, as far as any policy could read them."""

    def _env_interface(self) -> Interface:
        interface = super()._env_interface()
        for key in interface.ignore_keys:
            others = tuple(other for other in interface.ignore_keys if other != key)
            with contextlib.suppress(TypeError, ValueError):  # such as Text, or an unused mask
                interface = dataclasses.replace(interface, ignore_keys=others)
        return interface


@contextlib.contextmanager
def playing(
    policy: PolicyLike,
    env: EnvLike,
    episodes: int,
    seed: int | None,
    greedy: bool,
    num_envs: int | None,
    workers: int | None,
    info_keys: Sequence[str] = (),
    *,
    needs_steps: bool = False,
    all_keys: bool = False,
) -> Iterator[Play]:
    """Opens the envs for the length of a block. The arguments are those of `evaluate` and `record`."""
    episodes = checks.whole("episodes", episodes, "episodes")
    if is_controller(policy) and not greedy:
        raise ValueError("`greedy=False` cannot make a function sample. Add noise inside the function.")
    default = min(episodes, workers or 1 if is_controller(policy) else _MAX_ENVS)
    if workers and num_envs is None and not isinstance(env, list | tuple):
        workers = min(checks.whole("workers", workers, "processes", 0), default)  # any more would be idle
    with opened(env, num_envs, default, workers=workers) as batch:
        kind = _AllKeysCollector if all_keys else Collector
        collector = kind(policy, batch, seed=seed, greedy=greedy, info_keys=info_keys)
        yield Play(collector, episodes, needs_steps=needs_steps)
