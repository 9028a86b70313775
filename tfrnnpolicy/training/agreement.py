"""How near a policy's greedy actions come to logged ones, in the actions' own units."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from tfrnnpolicy._internal import lists, tensors, trees
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy.data.batch import Batch
from tfrnnpolicy.data.windows import Windows
from tfrnnpolicy.losses import masked_mean
from tfrnnpolicy.network.network import Network

_WINDOWS_TRIED = 32


def agreement(net: Network, batch: Batch) -> dict[str, Tensor]:
    """`action_accuracy`, the share of right discrete entries; `action_error`, the others' mean distance."""
    found: dict[str, list[Tensor]] = {}
    leading = tensors.shape(batch["mask"])
    for ours, logged in zip(
        tf.nest.flatten(net.unroll(batch).distribution.mode()), tf.nest.flatten(batch["actions"])
    ):
        name, values = (
            ("action_error", tf.abs(ours - logged))
            if ours.dtype.is_floating
            else ("action_accuracy", ours == logged)
        )
        found.setdefault(name, []).append(tf.reshape(tf.cast(values, tf.float32), [*leading, -1]))
    return {
        name: masked_mean(tf.reduce_mean(tf.concat(parts, -1), -1), batch["loss_mask"])
        for name, parts in found.items()
    }


def only_repeats(net: Network, windows: Windows) -> bool:
    """Whether, where the logged action changes, the policy nearly always stays with the one before."""
    if not net.interface.previous_action:
        return False
    batch = lists.padded(windows.batch(np.random.default_rng(0).permutation(len(windows))[:_WINDOWS_TRIED]))
    seen = net.gate(trees.map_tree(tf.constant, {**net.interface.select(batch), "mask": batch["mask"]}))
    greedy = net.forward(seen).distribution.mode()

    def distance(actions: Tree) -> np.ndarray:
        pairs = zip(tf.nest.flatten(actions), tf.nest.flatten(batch["previous_action"]))
        gaps = [
            np.abs(x - before) if before.dtype.kind == "f" else np.not_equal(x, before) for x, before in pairs
        ]
        return np.sum([gap.reshape(*batch["mask"].shape, -1).sum(-1) for gap in gaps], 0)

    logged = distance(batch["actions"])
    changes = batch["mask"] & ~batch["is_first"] & (logged > 0)
    return bool(changes.sum() >= 10 and distance(greedy)[changes].sum() < 0.25 * logged[changes].sum())
