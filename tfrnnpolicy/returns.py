"""Targets for values. All take and give `[B, T]`."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy.cores.scan import scan, time_major

__all__ = [
    "discounted_returns",
    "generalized_advantages",
    "has_target",
    "n_step_returns",
    "squash",
    "unsquash",
]


def generalized_advantages(
    rewards: np.ndarray,
    values: np.ndarray,
    next_values: np.ndarray,
    ended: np.ndarray,
    discount: float,
    trace: float,
    mask: np.ndarray | None = None,
) -> np.ndarray:
    """GAE: `A[t] = r[t] + discount * next_values[t] - values[t] + discount * trace * A[t + 1]`.

    The sum is cut where `ended`. `next_values` is 0 after a terminal step, and the value of the final
    observation after a truncated one. It passes over the holes in `mask`, such as the steps at which an agent
    waits: those have no advantage, are not discounted, and end nothing.
    """
    errors = rewards + discount * next_values - values
    carried = discount * trace * ~ended
    if mask is not None:
        errors = np.where(mask, errors, 0)
        carried = np.where(mask, carried, 1)
    advantages = np.empty_like(errors)
    later = 0.0
    for time in reversed(range(errors.shape[1])):
        advantages[:, time] = later = errors[:, time] + carried[:, time] * later
    return advantages if mask is None else np.where(mask, advantages, 0)


def _has_successor(batch: Mapping[str, Tensor]) -> Tensor:
    """Where the next slot holds the observation that this step led to."""
    return _next(batch["mask"] & ~batch["is_first"])


def has_target(batch: Mapping[str, Tensor]) -> Tensor:
    """The loss steps whose outcome is known: they terminate, or their next observation is there."""
    return batch["loss_mask"] & (batch["terminated"] | _has_successor(batch))


def n_step_returns(batch: Mapping[str, Tensor], values: Tensor, discount: float, steps: int) -> Tensor:
    """`G[t] = r[t] + ... + discount**(n - 1) * r[t + n - 1] + discount**n * values[t + n]`.

    `n` is `steps`, or less where the episode or the window ends sooner. Nothing follows a terminal step.
    """
    goes_on = _has_successor(batch)
    returns = values
    for _ in range(steps):
        returns = _back_up(batch["rewards"], batch["terminated"], goes_on, values, discount * _next(returns))
    return returns


def discounted_returns(
    batch: Mapping[str, Tensor], values: Tensor, discount: float, trace: float = 1.0
) -> Tensor:
    """`G[t] = r[t] + discount * (trace * G[t + 1] + (1 - trace) * values[t + 1])`, to the window's end.

    With a `trace` of 1, the value is used only at the window's last observation.
    """

    def retreat(later: Tensor, *step: Tensor) -> tuple[Tensor, list[Tensor]]:
        returns = _back_up(*step, discount * later)  # type: ignore[call-arg]
        return trace * returns + (1 - trace) * step[-1], [returns]

    steps = [time_major(x) for x in (batch["rewards"], batch["terminated"], _has_successor(batch), values)]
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
    """Each step's successor, and zeros after the last. NumPy stays NumPy."""
    if isinstance(values, np.ndarray):
        return np.concatenate([values[:, 1:], np.zeros_like(values[:, :1])], 1)
    return tf.concat([values[:, 1:], tf.zeros_like(values[:, :1])], 1)
