"""What `fit` says at the end of a run that went badly, and what to try.

A hint needs a symptom in the returns or the actions. A critic that explains nothing, say, is named only as a
possible cause of such a symptom, since a solved task shows the same.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence

import keras
import numpy as np

from tfrnnpolicy._internal.wording import warn
from tfrnnpolicy.cores import Transformer
from tfrnnpolicy.policy.policy import Policy
from tfrnnpolicy.spaces import dense
from tfrnnpolicy.spaces.spec import leaves
from tfrnnpolicy.training.agreement import only_repeats
from tfrnnpolicy.training.callbacks import EvaluateInEnv
from tfrnnpolicy.training.play_record import PlayRecord
from tfrnnpolicy.training.sources.base import Source
from tfrnnpolicy.training.sources.envs import EnvSource
from tfrnnpolicy.training.sources.logged import EpisodeSource

# A shorter run has not had the time to show anything.
_LEAST_EPOCHS = 4
_LEAST_EPISODES = 8  # at each end of the run
_CLEAR_ERRORS = 3  # standard errors by which the late returns must beat the early ones
_PLATEAU = 0.1  # of the whole gain, made in the second half
_NEAR_BEST = 0.02  # of the mean return
_NARROW_ACTIONS = 0.1  # of the bounds' width
_FAR_OUT = 10  # times worse at the start than at the end
_CLEAR_GAIN = 5  # times the usual change between epochs
_SLUMP = 0.4  # of the gain
_FAR_BELOW = 0.25  # of the return's size
_COLLAPSED_SHARE = 0.02  # of the most entropy that discrete actions can have
_COLLAPSED_NATS = 3.0  # below the start, for each continuous entry
_LEAST_EXPLAINED = 0.1
_FAR_LONGER = 10
_OVER_LIMIT = 1.25  # times `cost_limit`

_LONG_HORIZON = 500  # time steps, well above PPO's usual one
_LONG_NOISE = 30  # time steps


@dataclasses.dataclass(frozen=True)
class Run:
    """A finished call to `fit`.

    Attributes:
        history: The metrics of each epoch.
        policy: The policy that was trained.
        sequence_length: How many time steps gradients reached back, if known.
        episode_length: The mean time steps of late episodes, or NaN.
        play: For a run on envs, its first and last episodes; else None.
        evaluated_greedily: Whether any `eval_return` is of greedy play.
        cost_limit: The learner's, if it has one; like `discount` and `noise_horizon`.
    """

    history: Mapping[str, Sequence[float]]
    policy: Policy
    sequence_length: int | None
    episode_length: float
    play: PlayRecord | None = None
    evaluated_greedily: bool = True
    cost_limit: float | None = None
    discount: float = 0.0
    noise_horizon: int = 1

    def log(self, name: str) -> np.ndarray:
        """A metric's value in each epoch that has one."""
        values = np.asarray(self.history.get(name, ()), float)
        return values[~np.isnan(values)]


def hints_after_fit(
    learner: keras.Model, source: Source, callbacks: Sequence[keras.callbacks.Callback]
) -> list[str]:
    """The hints for a call to `fit` that has just ended."""
    history = learner.history.history
    episode_length = history.get("episode_length", [math.nan])[-1]
    if isinstance(source, EpisodeSource):
        episode_length = source.plan.real_steps / source.plan.episodes
        if only_repeats(learner.policy.network, source.windows):
            warn(
                "The policy does little but repeat `previous_action`, which predicts the log well and "
                "controls nothing. Build it without `previous_action`: IQL's critic sees that either way."
            )
    greedy = all(callback.greedy for callback in callbacks if isinstance(callback, EvaluateInEnv))
    play = source.play if isinstance(source, EnvSource) else None
    names = ("cost_limit", "discount", "noise_horizon")
    settings = {name: getattr(learner, name) for name in names if hasattr(learner, name)}
    return hints(
        Run(history, learner.policy, source.sequence_length, episode_length, play, greedy, **settings)
    )


def hints(run: Run) -> list[str]:
    """A sentence or two for each trouble that the run shows."""
    if len(run.history.get("loss", ())) < _LEAST_EPOCHS:
        return []
    if run.play is None:
        return list(_memory_is_too_short(run))
    if run.cost_limit is not None:  # The return may rightly fall.
        return list(_costs_too_much(run, run.cost_limit))
    slump = list(_ended_in_a_slump(run))
    stalled = [] if slump else list(_stalled(run, run.play))
    causes = [
        *_entropy_collapsed(run),
        *_critic_is_blind(run),
        *_kl_limit_binds(run),
        *_memory_is_too_short(run),
    ]
    return [*stalled, *slump, *(causes if stalled else []), *_greedy_play_is_worse(run)]


# Symptoms.


def _stalled(run: Run, play: PlayRecord) -> Iterator[str]:
    """The one best description of a run that made too little progress, if this run did."""
    threshold = play.reward_threshold
    early, late = play.early_and_late()
    first, last = (np.array([episode.total_reward for episode in part]) for part in (early, late))
    returns = run.log("episode_return")
    # If episodes are few and long, the late ones reach far back into the run. So the last epoch counts too.
    reached = max([last.mean() if late else -math.inf, *returns[-1:]])
    if threshold is not None and reached >= threshold:
        return
    if _has_found_no_reward(play):
        yield (
            f"Every step paid {play.lowest_reward:.4g}, so there was nothing to learn from. To find sparse "
            f"rewards, {_how_to_explore(run)}."
        )
        return
    if len(late) < _LEAST_EPISODES or not play.should_improve:
        return
    start, end = first.mean(), last.mean()
    if end - start <= _CLEAR_ERRORS * math.sqrt((first.var() + last.var()) / len(last)):
        yield (
            f"The return did not clearly rise: it went from {start:.4g} to {end:.4g}. Train for longer, and "
            "check that the reward tells good play from bad. If rewards are sparse, "
            f"{_how_to_explore(run)}."
        )
        return
    if last.max() - end <= _NEAR_BEST * abs(end) and threshold is None:
        return  # Every episode goes as well as the best one.

    mostly_terminates = np.mean(play.terminations) > 0.5
    early_length, late_length = (np.mean([episode.length for episode in part]) for part in (early, late))
    if _has_plateau(returns, start) and mostly_terminates and end > 0 and late_length > 2 * early_length:
        higher_discount = max(1 - 1 / max(4 * late_length, _LONG_HORIZON), (1 + run.discount) / 2)
        yield (
            f"The return levelled off at {end:.4g}, and episodes still end by termination, after about "
            f"{late_length:,.0f} steps. If that is a failure, the policy may not see it coming: train for "
            f"longer, or pass `discount={higher_discount:.5f}`. If it is a time limit, have the env "
            "return `truncated` instead."
        )
    elif threshold is not None and reached < (start + threshold) / 2:
        remedy = "Train for longer."
        if _has_plateau(returns, start, threshold):
            remedy = f"It rose too slowly to get there. To leave a local optimum, {_how_to_explore(run)}."
        yield (
            f"The return ended at {reached:.4g}, far below the {threshold:.4g} at which the env counts as "
            f"solved. {remedy}"
        )
    elif start < -_FAR_OUT * abs(end):
        yield from _bounds_are_too_wide(run, play, start)


def _has_found_no_reward(play: PlayRecord) -> bool:
    """A trained policy that is paid in every step, as for a pole that stays up, has found its reward."""
    is_constant = play.lowest_reward == play.highest_reward and not play.has_terminated
    return is_constant and (play.should_improve or play.lowest_reward <= 0)


def _how_to_explore(run: Run) -> str:
    if run.noise_horizon < _LONG_NOISE:
        return f"pass `noise_horizon={_LONG_NOISE}` to the learner, so that exploration keeps going one way"
    return "reward progress, or start with `BC` on a few demonstrations"


def _costs_too_much(run: Run, limit: float) -> Iterator[str]:
    costs = run.log("episode_cost")
    if len(costs) and (late := costs[-max(len(costs) // 5, 1) :].mean()) > _OVER_LIMIT * limit:
        yield (
            f"The last episodes cost {late:.3g} on average, and `cost_limit` is {limit:g}. Train for "
            "longer, and check that some policy can keep the limit."
        )


def _has_plateau(returns: np.ndarray, start: float, goal: float | None = None) -> bool:
    """Whether the last quarter of the epochs gained little on the second quarter.

    That is judged against the way from `start` to `goal`, or else to the last quarter.
    """
    if len(returns) < _LEAST_EPOCHS:
        return False
    _, second, _, fourth = (part.mean() for part in np.array_split(returns, 4))
    return bool(fourth - second < _PLATEAU * ((fourth if goal is None else goal) - start))


def _bounds_are_too_wide(run: Run, play: PlayRecord, start: float) -> Iterator[str]:
    network = run.policy.network
    scale = network.normalizer.action_scale
    rounds = [dense.real_leaves(network.interface.action, actions, real) for actions, real in play.actions]
    for parts in zip(*rounds):
        leaf = parts[0][0]
        if leaf.discrete or not np.all(scale.units(leaf).spans_bounds):
            continue
        taken = np.concatenate([actions[real] for _, actions, real in parts])
        low, high = np.quantile(taken, [0.1, 0.9], axis=0)
        # One entry is enough: others may stay wide because the env caps them.
        is_narrow = (high - low) / (leaf.high - leaf.low) < _NARROW_ACTIONS
        if is_narrow.any():
            low, high = low[is_narrow].min(), high[is_narrow].max()
            yield (
                f"The bounds of `{leaf.name}` look far wider than its useful values. The first episodes "
                f"returned {start:.4g}, and {is_narrow.sum()} of its {leaf.size} entries end up mostly "
                f"between {low:.3g} and {high:.3g}, within bounds of {leaf.low.min():.4g} and "
                f"{leaf.high.max():.4g}. Build the policy with `action_range=(low, high)` around the values "
                "that you expect, to explore there first."
            )


def _ended_in_a_slump(run: Run) -> Iterator[str]:
    returns = run.log("episode_return")
    if "eval_return" in run.history or len(returns) < _LEAST_EPOCHS:
        return
    best, last = returns.max(), returns[-1]
    gain = np.sort(returns)[-2] - returns[0]  # The best epoch alone may be luck.
    if gain > _CLEAR_GAIN * np.median(np.abs(np.diff(returns))) and best - last > _SLUMP * gain > 0:
        yield (
            f"The return reached {best:.4g}, and ended at {last:.4g}. To keep the best weights of a run, "
            "pass `callbacks=[trp.EvaluateInEnv(env)]`."
        )


def _greedy_play_is_worse(run: Run) -> Iterator[str]:
    sampled, greedy = run.log("episode_return")[-3:], run.log("eval_return")[-3:]
    if not (run.evaluated_greedily and len(sampled) and len(greedy)):
        return
    if sampled.min() - greedy.max() > _FAR_BELOW * abs(sampled.mean()):
        has_previous_action = run.policy.network.interface.previous_action
        remedy = "" if has_previous_action else ", or give it `previous_action=True`"
        yield (
            f"Greedy play returns {greedy.mean():.4g}, and sampled play {sampled.mean():.4g}: the policy "
            f"relies on chance, perhaps to get out of loops. Serve it with `greedy=False`{remedy}."
        )


# Possible causes.


def _entropy_collapsed(run: Run) -> Iterator[str]:
    entropy, action = run.log("entropy"), run.policy.network.interface.action
    if len(entropy) < _LEAST_EPOCHS:
        return
    continuous = sum(leaf.size for leaf in leaves(action) if not leaf.discrete)
    if continuous:
        floor = float(run.policy.network.log_action_size()) - _COLLAPSED_NATS * continuous
    else:
        floor = _COLLAPSED_SHARE * sum(math.log(n) for leaf in leaves(action) for n in leaf.choices)
    if (entropy[len(entropy) // 4 :] < floor).all():
        yield (
            f"The entropy collapsed early, to {entropy[-1]:.2g}, and the policy stopped exploring. Raise "
            "`entropy_weight` (in SAC, `target_entropy`), or lower `learning_rate`."
        )


def _critic_is_blind(run: Run) -> Iterator[str]:
    explained = run.log("explained_variance")
    if run.play is not None and run.play.lowest_reward == run.play.highest_reward:
        return  # There may be nothing to explain.
    if len(explained) >= _LEAST_EPOCHS and explained[len(explained) // 4 :].max() < _LEAST_EXPLAINED:
        yield (
            f"The critic explains next to nothing of the returns (`explained_variance` {explained[-1]:.2g}), "
            "so advantages are mostly noise. Check that observations show what rewards depend on, and try a "
            "lower `discount`."
        )


def _kl_limit_binds(run: Run) -> Iterator[str]:
    stopped = run.log("stopped_early")
    if len(stopped) and stopped.mean() > 0.5:
        yield (
            f"The KL limit cut short the updates of {stopped.mean():.0%} of the rollouts. Lower "
            "`learning_rate` or `update_epochs`, or raise `target_kl`."
        )


def _memory_is_too_short(run: Run) -> Iterator[str]:
    core, length = run.policy.core, run.episode_length
    if core is not None and run.sequence_length and length > _FAR_LONGER * run.sequence_length:
        yield (
            f"Episodes last about {length:,.0f} steps, and gradients reach back {run.sequence_length}. If "
            "something must be remembered for longer, raise `sequence_length` (in PPO, `rollout_length` too)."
        )
    if isinstance(core, Transformer):
        reach = core.num_layers * (core.memory - 1)
        if length > _FAR_LONGER * reach:
            yield (
                f"Episodes last about {length:,.0f} steps, and attention reaches back {reach}. If something "
                "must be remembered for longer, raise the Transformer's `memory`."
            )
