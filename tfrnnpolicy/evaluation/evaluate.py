"""Scoring a policy's episodes, and recording them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from tfrnnpolicy._internal import checks, lists, trees
from tfrnnpolicy._internal.wording import warn
from tfrnnpolicy.envs.opening import EnvLike
from tfrnnpolicy.evaluation.playing import playing
from tfrnnpolicy.games.match import OUTCOME_KEY
from tfrnnpolicy.games.versus import OpponentLike, Versus
from tfrnnpolicy.logs.build import build_store
from tfrnnpolicy.logs.episodes import Episodes
from tfrnnpolicy.logs.load_options import LoadOptions
from tfrnnpolicy.logs.log import Declared, EndMarks, Finals, Log
from tfrnnpolicy.rollout.collector import PolicyLike
from tfrnnpolicy.spaces import keys
from tfrnnpolicy.spaces.spec import MASK_KEY

_RECORDED = ("observations", "actions", "rewards", "terminated", "truncated", "action_mask")


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """Each episode's undiscounted return, its steps, and the `info_keys` of its end; `[episodes]`.

    Attributes:
        agents: In a game, whose episode each was; else None.
        outcomes: Against an opponent, 1 for each win, 0 for a draw and -1 for a loss; else None.
    """

    returns: np.ndarray
    lengths: np.ndarray
    info: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    agents: np.ndarray | None = None
    outcomes: np.ndarray | None = None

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

    @property
    def wins(self) -> int | None:
        """How many episodes were won, if there was an opponent. `draws` and `losses` are alike."""
        return self._count(1)

    @property
    def draws(self) -> int | None:
        return self._count(0)

    @property
    def losses(self) -> int | None:
        return self._count(-1)

    @property
    def by_agent(self) -> dict[str, Evaluation]:
        """The episodes of each agent of a game; empty for any other env."""
        names = [] if self.agents is None else dict.fromkeys(self.agents.tolist())
        return {name: Evaluation(**trees.take(vars(self), self.agents == name)) for name in names}

    def __str__(self) -> str:
        parts = self.by_agent
        lines = [f"  {name}: {_summary(part)}" for name, part in parts.items()] if len(parts) > 1 else []
        return "\n".join([_summary(self), *lines])

    def _count(self, outcome: int) -> int | None:
        return None if self.outcomes is None else int((self.outcomes == outcome).sum())


def evaluate(
    policy: PolicyLike,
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
    opponent: OpponentLike | None = None,
    verbose: int | str = "auto",
) -> Evaluation:
    """Scores a policy. Each env plays a fixed quota, since "the first to finish" would favour short episodes.

    Args:
        policy: A policy, the path of an export, or a function from an observation to an action. If the
            function has a `reset()`, that is called as each episode starts. By default it plays one env;
            with more, each further env gets a copy of it.
        env: A Gymnasium id, a function that makes an env, an env, or a vector env. An env may be
            PettingZoo's, or a `Versus`.
        episodes: How many episodes to play. In a game, each agent's counts as one.
        seed: Seeds env `i` with `seed + i`, and the sampling.
        greedy: Whether to take the likeliest action instead of sampling.
        num_envs: How many envs to make from an id or a function; by default up to 20.
        workers: How many processes step those. By default this one does.
        max_episode_steps: An episode that lasts longer is taken for one that never ends, and is an error.
        info_keys: Keys of `info` whose numbers are kept at the end of each episode.
        forget_every: If given, the memory is wiped whenever an episode's steps are a multiple of this.
        opponent: Short for `Versus(env, opponent)`, in which the policy plays one seat.
        verbose: 1 for a progress bar, 0 for none. "auto" shows one in a terminal.
    """
    if forget_every is not None:
        forget_every = checks.whole("forget_every", forget_every, "time steps")
    if opponent is not None:
        env = Versus(env, opponent)
    info_keys = checks.names("info_keys", info_keys)
    kept = (*info_keys, OUTCOME_KEY) if isinstance(env, Versus) else info_keys
    with playing(policy, env, episodes, seed, greedy, num_envs, workers, kept) as play:
        envs = play.collector.envs
        for _ in play.steps(max_episode_steps, checks.verbosity(verbose)):
            if forget_every is not None:
                envs.inputs["is_first"] = envs.lengths % forget_every == 0
    counted = play.counted_episodes()
    info = {key: np.array([episode.info[key] for episode in counted]) for key in kept}
    for key, values in info.items():
        warn_if_absent(key, (~np.isnan(values)).sum(), len(values))
    return Evaluation(
        np.array([episode.total_reward for episode in counted]),
        np.array([episode.length for episode in counted]),
        {key: info[key] for key in info_keys},
        np.array([envs.batch.agents[episode.env] for episode in counted]) if envs.batch.agents else None,
        info[OUTCOME_KEY].astype(int) if isinstance(env, Versus) else None,
    )


def record(
    policy: PolicyLike,
    env: EnvLike,
    episodes: int = 100,
    *,
    seed: int | None = None,
    greedy: bool = True,
    num_envs: int | None = None,
    workers: int | None = None,
    max_episode_steps: int = 1_000_000,
    all_keys: bool = False,
) -> Episodes:
    """Plays as `evaluate` does, and returns the episodes with their masks and final observations.

    In a game, an agent's episode that ends before its first action has no step to record, and does not count.

    Args:
        all_keys: Whether to keep the keys of the observation that the policy ignores, which a teacher or a
            critic may need. The other arguments are those of `evaluate`.
    """
    records, endings = [], []
    with playing(
        policy, env, episodes, seed, greedy, num_envs, workers, needs_steps=True, all_keys=all_keys
    ) as play:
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
            part["observations"][interface.mask_key] = interface.mask_as_observed(part["action_mask"])
    log = Log(
        steps["observations"],
        steps["actions"],
        steps["rewards"],
        EndMarks(steps["terminated"], steps["truncated"]),
        action_mask=steps.get("action_mask"),
        finals=Finals(last, finals["observations"], finals.get("action_mask")),
        declared=Declared(names=interface.names, mask_shapes=interface.mask_shapes),
    )
    seen = keys.without(envs.batch.observation_space, interface.ignore_keys)
    return Episodes(*build_store([log], LoadOptions(seen, envs.batch.action_space)))


def known_mean(values: Sequence[float] | np.ndarray) -> float:
    """The mean of the values that are not NaN, or else NaN."""
    known = [value for value in values if not np.isnan(value)]
    return float(np.mean(known)) if known else np.nan


def warn_if_absent(key: str, episodes_with_key: float, episodes: float) -> None:
    """Warns unless every episode ended with this key in its `info`."""
    if episodes and not episodes_with_key:
        warn(
            f"`info_keys` names {key!r}, which no episode had in the `info` of its last step. Check the "
            "spelling, and that the env reports it when an episode ends."
        )
    elif episodes_with_key < episodes:
        warn(
            f"`info_keys` names {key!r}, which only some episodes had in the `info` of their last step, so "
            "its mean is over those alone. If its absence means 0, have the env report 0."
        )


def _summary(found: Evaluation) -> str:
    score = "" if found.outcomes is None else f"{found.wins} won, {found.draws} drawn, {found.losses} lost; "
    return (
        f"{score}return {found.mean_return:.4g} (standard deviation {found.std_return:.3g}) over "
        f"{len(found.returns)} episodes of {found.mean_length:.4g} steps on average"
    ) + "".join(f", {key} {mean:.4g}" for key, mean in found.mean_info.items())
