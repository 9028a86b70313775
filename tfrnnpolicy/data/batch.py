"""The record of consecutive steps that envs and logs both produce, and the batch cut from it."""

from __future__ import annotations

from typing import NoReturn

import numpy as np

from tfrnnpolicy._internal import trees
from tfrnnpolicy._internal.trees import Tree

# Dicts of dense NumPy values. `Steps` have one leading axis, `[N, ...]`; `Arrays` have two, `[B, T, ...]`.
Steps = dict[str, Tree]
Arrays = dict[str, Tree]

# What the policy is given at a step. `action_mask` is there only where actions are masked.
SEEN = ("observations", "action_mask", "is_first", "previous_action", "previous_reward")
# In a user's batch: how many of each sequence's first steps only warm up the memory, `[B]`.
BURN_IN_STEPS = "burn_in_steps"
# The fields that have no time axis.
PER_SEQUENCE = ("state", "seq_lens", BURN_IN_STEPS)


class Batch(dict[str, Tree]):
    """What a learner's losses see: tensors `[B, T, ...]` by name, with harmless values on padded steps.

    | Key | Holds |
    |---|---|
    | `observations`, `actions` | In the structure of their spaces |
    | `rewards`, `terminated`, `truncated` | What followed each action |
    | `is_first` | True on an episode's first step |
    | `mask` | True on real steps |
    | `loss_mask` | True on the real steps that losses count: not on the later ones that targets look at |
    | `action_mask`, `previous_action`, `previous_reward` | If the policy takes them |
    | `state`, `burn_in` | If there are any: the memory `[B, S]` to start from, and a batch of earlier steps |

    A source or a learner may add fields of its own, as PPO does with `advantages`.
    """

    def __missing__(self, name: str) -> NoReturn:
        raise KeyError(
            f"The batch has no field {name!r}: expected one of {sorted(self)}. To add your own, override the "
            "learner's `prepare_batch`, or put it into the batches that you pass."
        )

    @property
    def observations(self) -> Tree:
        return self["observations"]

    @property
    def actions(self) -> Tree:
        return self["actions"]

    @property
    def rewards(self) -> Tree:
        return self["rewards"]

    @property
    def mask(self) -> Tree:
        return self["mask"]

    @property
    def loss_mask(self) -> Tree:
        return self["loss_mask"]


def gather(steps: Steps, index: np.ndarray, mask: np.ndarray, loss_mask: np.ndarray) -> Arrays:
    """Cuts windows out of flat steps. Rollouts, logs and replays all make their batches here.

    Args:
        steps: Fields of shape `[N, ...]`, with `Packed` lists.
        index: `[..., T]`, the step in each slot of each window. Anything where `mask` is false.
        mask: `[..., T]`, the slots that hold a real observation.
        loss_mask: `[..., T]`, the real slots to learn from: neither burn-in nor lookahead.

    Returns:
        Every field as `[..., T, ...]`, with `mask`, `loss_mask` and `seq_lens` (real slots per window).
    """
    # Padded slots repeat a real step, so that they hold valid values even before the gate replaces them.
    index = np.where(mask, index, index[mask][0] if mask.any() else 0)
    batch = trees.map_tree(lambda array: array.take(index, axis=0), steps)
    return {**batch, "mask": mask, "loss_mask": loss_mask & mask, "seq_lens": mask.sum(-1, dtype=np.int32)}


def gather_with_history(
    steps: Steps, index: np.ndarray, previous: np.ndarray, mask: np.ndarray, loss_mask: np.ndarray
) -> Arrays:
    """`gather` for stores that keep each action and reward once.

    `previous`, `[..., T]`, is the step before each slot's in its episode, or -1 at an episode's start. It
    gives `is_first`, `previous_action` and `previous_reward`.
    """
    batch = gather(steps, index, mask, loss_mask)
    before = np.where(mask & (previous >= 0), previous, index[mask][0] if mask.any() else 0)
    batch["is_first"] = mask & (previous < 0)
    batch["previous_action"] = trees.map_tree(lambda array: array.take(before, axis=0), steps["actions"])
    batch["previous_reward"] = np.where(previous < 0, np.float32(0), steps["rewards"].take(before))
    return batch
