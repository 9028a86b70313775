"""Targets for values. All take and give `[B, T]`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tfrnnpolicy.cores.scan import scan, time_major
from tfrnnpolicy.tensors import Tensor


def generalized_advantages(
    rewards: np.ndarray,
    values: np.ndarray,
    next_values: np.ndarray,
    ended: np.ndarray,
    discount: float,
    trace: float,
) -> np.ndarray:
    """GAE: `A[t] = r[t] + discount * next_values[t] - values[t] + discount * trace * A[t + 1]`.

    The sum is cut where `ended`. `next_values` is 0 after a terminal step, and the value of the final
    observation after a truncated one.
    """
    errors, carried = rewards + discount * next_values - values, discount * trace * ~ended
    advantages, later = np.empty_like(errors), 0.0
    for time in reversed(range(errors.shape[1])):
        advantages[:, time] = later = errors[:, time] + carried[:, time] * later
    return advantages


def has_successor(batch: Mapping[str, Any]) -> Tensor:
    """Where the next slot holds the observation that this step led to."""
    return _next(batch["mask"] & ~batch["is_first"])


def has_target(batch: Mapping[str, Any]) -> Tensor:
    """The loss steps whose outcome is known: they terminate, or their next observation is there."""
    return batch["loss_mask"] & (batch["terminated"] | has_successor(batch))


def n_step_returns(batch: Mapping[str, Any], values: Tensor, discount: float, steps: int) -> Tensor:
    """`G[t] = r[t] + ... + discount**(n - 1) * r[t + n - 1] + discount**n * values[t + n]`.

    `n` is `steps`, or less where the episode or the window ends sooner. Nothing follows a terminal step.
    """
    returns, goes_on = values, has_successor(batch)
    for _ in range(steps):
        returns = _back_up(batch["rewards"], batch["terminated"], goes_on, values, discount * _next(returns))
    return returns


def discounted_returns(batch: Mapping[str, Any], values: Tensor, discount: float) -> Tensor:
    """`n_step_returns` as far as the window reaches: the value is used only at its last observation."""

    def retreat(later: Tensor, *step: Tensor) -> tuple[Tensor, list[Tensor]]:
        returns = _back_up(*step, discount * later)  # type: ignore[call-arg]
        return returns, [returns]

    steps = [time_major(x) for x in (batch["rewards"], batch["terminated"], has_successor(batch), values)]
    return time_major(scan(retreat, tf.zeros_like(values[:, 0]), steps, reverse=True)[1][0])


def squash(values: Tensor, epsilon: float = 1e-3) -> Tensor:
    """R2D2's value rescaling: `h(x) = sign(x) * (sqrt(|x| + 1) - 1) + epsilon * x`."""
    return values / (tf.sqrt(tf.abs(values) + 1) + 1) + epsilon * values


def unsquash(values: Tensor, epsilon: float = 1e-3) -> Tensor:
    """The inverse of `squash`, in a form that does not cancel in float32."""
    slope = 1 + 2 * epsilon
    root = 2 * tf.abs(values) / (slope + tf.sqrt(slope**2 + 4 * epsilon * tf.abs(values)))
    return tf.sign(values) * root * (root + 2)


def _back_up(rewards: Tensor, terminated: Tensor, goes_on: Tensor, values: Tensor, later: Tensor) -> Tensor:
    return tf.where(terminated, rewards, tf.where(goes_on, rewards + later, values))


def _next(values: Tensor) -> Tensor:
    return tf.concat([values[:, 1:], tf.zeros_like(values[:, :1])], 1)
