"""The record of consecutive steps that envs and logs both produce, and the batch cut from it."""

from __future__ import annotations

from typing import Any

import numpy as np

from tfrnnpolicy.spaces import trees

# A dict of dense values. `Steps` have one leading axis, `[N, ...]`; a `Batch` has two, `[B, T, ...]`.
Steps = dict[str, Any]
Batch = dict[str, Any]

# What the policy is given at a step. `action_mask` is there only where actions are masked.
SEEN = ("observations", "action_mask", "is_first", "previous_action", "previous_reward")


def gather(steps: Steps, index: np.ndarray, mask: np.ndarray, loss_mask: np.ndarray) -> Batch:
    """Cuts windows out of flat steps. Rollouts, logs and replays all make their batches here.

    Args:
        steps: Fields of shape `[N, ...]`.
        index: `[..., T]`, the step in each slot of each window. Anything where `mask` is false.
        mask: `[..., T]`, the slots that hold a real observation.
        loss_mask: `[..., T]`, the real slots to learn from: neither burn-in nor lookahead.

    Returns:
        Every field as `[..., T, ...]`, with `mask`, `loss_mask` and `seq_lens` (real slots per window).
    """
    # Padded slots repeat a real step, so that they hold valid values even before the gate replaces them.
    index = np.where(mask, index, index[mask][0] if mask.any() else 0)
    batch = trees.rebucket(trees.map_tree(lambda array: array.take(index, axis=0), steps), index.ndim)
    return {**batch, "mask": mask, "loss_mask": loss_mask & mask, "seq_lens": mask.sum(-1, dtype=np.int32)}


def gather_with_history(
    steps: Steps, index: np.ndarray, previous: np.ndarray, mask: np.ndarray, loss_mask: np.ndarray
) -> Batch:
    """`gather` for stores that keep each action and reward once.

    `previous`, `[..., T]`, is the step before each slot's in its episode, or -1 at an episode's start. It
    gives `is_first`, `previous_action` and `previous_reward`.
    """
    batch = gather(steps, index, mask, loss_mask)
    before = np.where(mask, np.maximum(previous, 0), 0)
    batch["is_first"] = mask & (previous < 0)
    batch["previous_action"] = trees.map_tree(lambda array: array.take(before, axis=0), steps["actions"])
    batch["previous_reward"] = np.where(previous < 0, np.float32(0), steps["rewards"].take(before))
    return batch
