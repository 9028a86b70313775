"""The harmless inputs that stand in for a padded step."""

from __future__ import annotations

from typing import Any

import numpy as np

from tfrnnpolicy._internal import trees
from tfrnnpolicy._internal.trees import Padded, Tree
from tfrnnpolicy.spaces import dense, masks
from tfrnnpolicy.spaces.interface import Interface
from tfrnnpolicy.spaces.spec import Group, Leaf, Spec


def padding_step(interface: Interface, observation: Any = None) -> dict[str, Tree]:
    """Dense inputs without leading axes, around a user's `observation` or else the default one."""
    values = {
        "observations": dense.default_sample(interface.observation),
        "is_first": np.zeros((), bool),
        "previous_action": dense.default_sample(interface.action),
        "previous_reward": np.zeros((), "float32"),
        "action_mask": np.ones(interface.mask_size, bool),
    }
    if observation is not None:
        try:
            values |= _given(interface, observation)
        except (ValueError, TypeError) as error:
            raise ValueError(f"`padding_observation` must be one member of the space. {error}") from None
    return interface.select(values)


def _given(interface: Interface, observation: Any) -> dict[str, Tree]:
    values = {"observations": dense.from_samples(interface.observation, [observation])}
    real, where = np.ones(1, bool), lambda _: "the padding step"
    dense.check_values(interface.observation, values["observations"], real, where, bounds=True)
    if interface.mask_in_observation:
        mask = masks.dense_mask(interface.action, [observation.get(interface.mask_key)], 1)
        if interface.conditions is None:
            masks.check_choices(interface.action, mask, real, where)
        else:
            interface.conditions.check_choices(mask, {}, where)
        values["action_mask"] = mask
    values = trees.map_tree(lambda array: array[0, ...], values)
    return {**values, "observations": _without_blanks(interface.observation, values["observations"])}


def _without_blanks(spec: Spec, member: Tree) -> Tree:
    """A dense member whose unused list slots repeat the last item, since encoders see those slots too."""
    if isinstance(spec, Group):
        return spec.pack({key: _without_blanks(child, member[key]) for key, child in spec.children.items()})
    if isinstance(spec, Leaf):
        return member

    def join(*arrays: np.ndarray) -> np.ndarray:
        widest = np.max([array.shape for array in arrays], 0)
        return np.stack(
            [np.pad(a, [(0, n) for n in widest - a.shape], "edge") if a.ndim else a for a in arrays]
        )

    items = [_without_blanks(spec.element, trees.take(member.values, i)) for i in range(member.lengths)]
    return Padded(trees.map_tree(join, *(items or [dense.default_sample(spec.element)])), member.lengths)
