"""`max_action_change`: each continuous action stays near the one before it in its episode."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tfrnnpolicy._internal import tensors, trees
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy.distributions import ActionDistribution, DiagonalNormal, Joint, NormalMixture, SquashedNormal
from tfrnnpolicy.distributions.normal import LimitedNormal
from tfrnnpolicy.spaces import dense
from tfrnnpolicy.spaces.interface import Interface
from tfrnnpolicy.spaces.spec import Leaf, Spec, leaves

# For all continuous entries of the action, or by the keys of its Boxes.
ActionChange = ArrayLike | Mapping[str, ArrayLike]
# JSON has no infinity, so this stands for an entry without a limit.
_NO_LIMIT = 1e30


def checked_limits(action: Spec, given: ActionChange | None) -> dict[str, Any]:
    """A policy's `max_action_change`, as `Interface` holds it."""
    if given is None:
        return {}
    boxes = {leaf.name.partition("/")[2]: leaf for leaf in leaves(action) if not leaf.discrete}
    if not boxes:
        raise ValueError("`max_action_change` needs a continuous action. For choices, use an action mask.")
    if isinstance(given, Mapping):
        by_key = {str(key): limits for key, limits in given.items()}
    elif len(boxes) > 1 and np.shape(given) == (sum(leaf.size for leaf in boxes.values()),):
        parts = np.split(np.asarray(given), np.cumsum([leaf.size for leaf in boxes.values()])[:-1])
        by_key = {key: part.reshape(leaf.shape) for (key, leaf), part in zip(boxes.items(), parts)}
    else:
        by_key = dict.fromkeys(boxes, given)
    if (unknown := by_key.keys() - boxes.keys()) or not by_key:
        raise ValueError(
            f"`max_action_change` names {sorted(unknown)}: expected some of the Boxes {list(boxes)}."
        )
    return {boxes[key].name: _checked_limit(boxes[key], limits) for key, limits in by_key.items()}


def limited(
    distribution: ActionDistribution, interface: Interface, batch: Mapping[str, Tree]
) -> ActionDistribution:
    """The head's distribution `[B, T]`, kept within the limits of the gated batch's `previous_action`."""
    is_free = batch["is_first"] | ~batch["mask"]

    def limit(leaf: Leaf, part: ActionDistribution, previous: Tensor) -> ActionDistribution:
        if leaf.name not in interface.max_action_change:
            return part
        limits = np.array(interface.max_action_change[leaf.name], np.float32)
        limits = np.where(limits < _NO_LIMIT, limits, np.float32(np.inf))
        return _limited_part(part, previous, tf.where(tensors.expand_like(is_free, previous), np.inf, limits))

    specs = dense.map_leaves(lambda leaf, _: leaf, interface.action, dense.default_sample(interface.action))
    if isinstance(specs, Leaf):
        return limit(specs, distribution, batch["previous_action"])
    if not isinstance(distribution, Joint):
        raise _refusal(distribution)
    return Joint(trees.map_tree(limit, specs, distribution.parts, batch["previous_action"]))


def too_fast(interface: Interface, steps: Mapping[str, Tree], is_first: np.ndarray) -> np.ndarray:
    """`[N - 1]`: where the next of N consecutive logged actions breaks a limit within its episode."""
    found = np.zeros(len(is_first) - 1, bool)
    for leaf, actions, _ in dense.real_leaves(interface.action, steps["actions"], is_first):
        if leaf.name in interface.max_action_change:
            excess = np.abs(np.diff(actions, axis=0)) - np.float32(interface.max_action_change[leaf.name])
            found |= (excess > 1e-5 * np.abs(actions[1:])).reshape(len(found), leaf.size).any(1)
    return found & ~is_first[1:]


def _checked_limit(leaf: Leaf, given: ArrayLike) -> Any:
    try:
        limits = np.broadcast_to(np.asarray(given, np.float32), leaf.shape)
        if (limits > 0).all():
            return np.minimum(limits, _NO_LIMIT).tolist()
    except (TypeError, ValueError):
        pass
    raise ValueError(
        f"`max_action_change`: expected a positive number, or one for each entry of `{leaf.name}`, of shape "
        f"{leaf.shape}; got {given!r:.80}. For an entry without a limit, pass `np.inf`."
    )


def _limited_part(part: ActionDistribution, previous: Tensor, change: Tensor) -> ActionDistribution:
    if type(part) is NormalMixture:
        for_each = (tf.expand_dims(tensor, 2) for tensor in (previous, change))
        return NormalMixture(part.logits, _limited_part(part.components, *for_each))
    if type(part) is SquashedNormal:
        bounds = {"low": part.low, "high": part.high, "squash": part.squash}
        return LimitedNormal(previous, change, part.loc, part.scale, event_ndims=part.event_ndims, **bounds)
    if type(part) is DiagonalNormal:
        return LimitedNormal(previous, change, part.loc, part.scale, event_ndims=part.event_ndims)
    raise _refusal(part)


def _refusal(distribution: ActionDistribution) -> TypeError:
    return TypeError(
        f"`max_action_change` cannot limit a {type(distribution).__name__}: expected normals, as the default "
        "`action_head` and `heads.Mixture` give. Use one of those."
    )
