"""Known troubles that a run's logs can show, each with what to try."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tfrnnpolicy.cores import Transformer
from tfrnnpolicy.policy.policy import Policy
from tfrnnpolicy.spaces.spec import leaves

History = Mapping[str, Sequence[float]]

# A shorter run has not had the time to show anything.
_LEAST_EPOCHS = 4
_COLLAPSED_SHARE = 0.02  # of the most entropy that discrete actions can have
_COLLAPSED_NATS = 3.0  # below the start, for each continuous entry
_LEAST_EXPLAINED = 0.1
_FAR_LONGER = 10
_FAR_BELOW = 0.25  # of the return's size
_CLEAR_GAIN = 5  # times the usual change between epochs
_SLUMP = 0.4  # of the gain


def hints(
    history: History, policy: Policy, sequence_length: int | None, episode_length: float, *, greedy: bool
) -> list[str]:
    """A sentence or two for each trouble.

    Args:
        history: The logs of each epoch.
        policy: The one that was trained.
        sequence_length: How far gradients reached back, if known.
        episode_length: The mean of late episodes, or NaN.
        greedy: Whether any `eval_return` is of greedy play.
    """
    if len(history.get("loss", ())) < _LEAST_EPOCHS:
        return []
    found = [
        *_entropy_collapsed(history, policy),
        *_critic_is_blind(history),
        *_updates_are_cut_short(history),
        *_ended_in_a_slump(history),
        *_episodes_are_out_of_reach(policy, sequence_length, episode_length),
    ]
    return [*found, *_greedy_play_is_worse(history)] if greedy else found


def _known(history: History, name: str) -> np.ndarray:
    values = np.asarray(history.get(name, ()), float)
    return values[~np.isnan(values)]


def _entropy_collapsed(history: History, policy: Policy) -> Iterator[str]:
    entropy, action = _known(history, "entropy"), policy.network.interface.action
    if "env_steps" not in history or len(entropy) < _LEAST_EPOCHS:
        return
    continuous = sum(leaf.size for leaf in leaves(action) if not leaf.discrete)
    if continuous:
        floor = float(policy.network.log_action_size()) - _COLLAPSED_NATS * continuous
    else:
        floor = _COLLAPSED_SHARE * sum(math.log(n) for leaf in leaves(action) for n in leaf.choices)
    # Late in a run, certainty is what success looks like.
    if (entropy[len(entropy) // 4 :] < floor).all():
        yield (
            f"The entropy collapsed early, to {entropy[-1]:.2g}, and the policy stopped exploring. If the "
            "task is not solved, raise `entropy_weight` (in SAC, `target_entropy`), or lower `learning_rate`."
        )


def _critic_is_blind(history: History) -> Iterator[str]:
    explained = _known(history, "explained_variance")
    if len(explained) >= _LEAST_EPOCHS and explained[len(explained) // 4 :].max() < _LEAST_EXPLAINED:
        yield (
            f"The critic explains next to nothing of the returns (`explained_variance` {explained[-1]:.2g}), "
            "so advantages are mostly noise. Check that observations show what rewards depend on, and try a "
            "lower `discount` or `gae_lambda`."
        )


def _updates_are_cut_short(history: History) -> Iterator[str]:
    stopped = _known(history, "stopped_early")
    if len(stopped) and stopped.mean() > 0.5:
        yield (
            f"The KL limit cut short the updates of {stopped.mean():.0%} of the rollouts. Lower "
            "`learning_rate` or `update_epochs`, or raise `target_kl`."
        )


def _ended_in_a_slump(history: History) -> Iterator[str]:
    returns = _known(history, "episode_return")
    if "eval_return" in history or len(returns) < _LEAST_EPOCHS:
        return
    best, last = returns.max(), returns[-1]
    gain = np.sort(returns)[-2] - returns[0]  # The best epoch alone may be luck.
    if gain > _CLEAR_GAIN * np.median(np.abs(np.diff(returns))) and best - last > _SLUMP * gain > 0:
        yield (
            f"The return reached {best:.4g}, and ended at {last:.4g}. To keep the best weights of a run, "
            "pass `callbacks=[trp.EvaluateInEnv(env)]`."
        )


def _episodes_are_out_of_reach(policy: Policy, sequence_length: int | None, length: float) -> Iterator[str]:
    core = policy.core
    if core is not None and sequence_length and length > _FAR_LONGER * sequence_length:
        yield (
            f"Episodes last about {length:,.0f} steps, and gradients reach back {sequence_length}. If "
            "something must be remembered for longer, raise `sequence_length` (in PPO, `rollout_length` too)."
        )
    if isinstance(core, Transformer) and length > _FAR_LONGER * (
        reach := core.num_layers * (core.memory - 1)
    ):
        yield (
            f"Episodes last about {length:,.0f} steps, and attention reaches back {reach}. If something must "
            "be remembered for longer, raise the Transformer's `memory`."
        )


def _greedy_play_is_worse(history: History) -> Iterator[str]:
    sampled, greedy = _known(history, "episode_return")[-3:], _known(history, "eval_return")[-3:]
    if len(sampled) and len(greedy) and sampled.min() - greedy.max() > _FAR_BELOW * abs(sampled.mean()):
        yield (
            f"Greedy play returns {greedy.mean():.4g}, and sampled play {sampled.mean():.4g}: the policy "
            "relies on chance, perhaps to get out of loops. Serve it with `greedy=False`, or give it "
            "`previous_action=True`."
        )
