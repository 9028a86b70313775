"""What an action head is given, and what it must give."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import keras

from tfrnnpolicy._internal import tensors
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy.distributions import ActionDistribution
from tfrnnpolicy.encoders.action_scale import ActionScale
from tfrnnpolicy.encoders.base import Style
from tfrnnpolicy.spaces.spec import Spec


@dataclasses.dataclass(frozen=True)
class HeadSpec:
    """What a head is made for.

    Attributes:
        action_space: The policy's.
        action: That space as a tree of arrays, which the built-in heads walk.
        hidden_units: The widths that the policy asks of each head's hidden layers.
        style: The policy's `units` and `activation`.
    """

    action_space: gym.Space[Any]
    action: Spec
    hidden_units: Sequence[int]
    style: Style

    def hidden_layers(self) -> list[keras.layers.Dense]:
        """New hidden layers, as the policy's options describe them."""
        return [self.style.dense(units) for units in self.hidden_units]


@dataclasses.dataclass(frozen=True)
class Features:
    """What a policy has made of `N = B * T` steps.

    Attributes:
        flat: `[N, F]`. Dense layers export to fewer ops on this than on `values`.
        leading: `[B, T]`, each an int or a scalar tensor.
        action_scale: The units of continuous actions.
        items: `[N, width, units]`, the encoded items of the list that the head's `pointer` names; or None.
        present: `[N, width]`, which of those slots hold an item.
        lists: The same two for each list that a part of the action points into, by its key.
    """

    flat: Tensor
    leading: Sequence[Any]
    action_scale: ActionScale
    items: Tensor = None
    present: Tensor = None
    lists: Mapping[str, tuple[Tensor, Tensor]] = dataclasses.field(default_factory=dict)

    @property
    def values(self) -> Tensor:
        """`[B, T, F]`."""
        return tensors.split_axis(self.flat, self.leading)


class Head(keras.layers.Layer):
    """The last layers of a policy. A subclass defines `create` and `distribution`.

    Attributes:
        pointer: The key of a list in the observation, if the action is the index of one of its items.
    """

    pointer: str | None = None

    def create(self, spec: HeadSpec) -> None:
        """Makes the head's layers and weights. The policy calls it once."""
        raise NotImplementedError(f"{type(self).__name__} must define `create(spec)`.")

    def distribution(self, features: Features, action_mask: Tensor) -> ActionDistribution:
        """The distribution of each step's action, with batch shape `[B, T]`.

        Args:
            features: Finite on every step, padded ones too.
            action_mask: Booleans `[B, T, choices]`, true where a choice is allowed; None without masks.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `distribution(features, action_mask)`.")


def created(head: Head, spec: HeadSpec) -> Head:
    """`head`, with its layers made."""
    if head.built:
        raise ValueError(f"`action_head` {head.name!r} already belongs to a policy. Make a new one for each.")
    head.create(spec)
    head.built = True
    return head


def through(layers: Sequence[keras.layers.Layer], values: Tensor) -> Tensor:
    for layer in layers:
        values = layer(values)
    return values


def small_output(units: int, *, use_bias: bool = True) -> keras.layers.Dense:
    """An output layer that starts near zero, so that training starts from an even policy."""
    start = keras.initializers.Orthogonal(0.01)
    return keras.layers.Dense(units, use_bias=use_bias, kernel_initializer=start)
