"""Dict and Tuple actions as one distribution."""

from __future__ import annotations

from typing import Any

import tensorflow as tf
import tensorflow_probability as tfp

from tfrnnpolicy._internal import framework
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy.distributions.base import ActionDistribution


class Joint(ActionDistribution):
    """Independent parts of one action. Values mirror `parts`, and each step has one `log_prob`.

    Args:
        parts: A nest of dicts and tuples around distributions of one batch shape.
    """

    def __init__(self, parts: Any, name: str = "Joint"):
        parameters = dict(locals())
        self._parts = framework.untracked(self, parts)
        shapes = [part.batch_shape for part in tf.nest.flatten(parts)]
        if not shapes or not all(shape.is_compatible_with(shapes[0]) for shape in shapes):
            raise ValueError(f"`parts`: expected distributions of one batch shape, got the shapes {shapes}.")
        super().__init__(self._each(lambda part: part.dtype), parameters, smooth=False, name=name)

    @classmethod
    def _parameter_properties(cls, dtype: Any, num_classes: int | None = None) -> dict[str, Any]:
        return {
            "parts": tfp.util.BatchedComponentProperties(event_ndims=lambda self: self._each(lambda _: 0))
        }

    @property
    def parts(self) -> Any:
        return self._parts

    def _each(self, function: Any, *values: Any) -> Any:
        return tf.nest.map_structure(function, self._parts, *values, check_types=False)

    def _total(self, function: Any, *values: Any) -> Tensor:
        return sum(tf.nest.flatten(self._each(function, *values)))

    def layout(self) -> tuple[list[Any], list[Any]]:
        return tf.nest.flatten(self._parts)[0].layout()[0], []

    def _event_shape(self) -> Any:
        return self._each(lambda part: part.event_shape)

    def _event_shape_tensor(self) -> Any:
        return self._each(lambda part: part.event_shape_tensor())

    def noise_size(self) -> int:
        return self._total(lambda part: part.noise_size())

    def checked(self, value: Any) -> Any:
        def check(parts: Any, value: Any) -> Any:
            if isinstance(parts, ActionDistribution):
                return parts.checked(value)
            if isinstance(parts, dict) and isinstance(value, dict) and set(parts) == set(value):
                return {key: check(part, value[key]) for key, part in parts.items()}
            if isinstance(parts, tuple) and isinstance(value, tuple | list) and len(parts) == len(value):
                return tuple(map(check, parts, value))
            raise ValueError(
                f"The value must have the structure of the action, {self.dtype}; got {value!r:.200}."
            )

        return check(self._parts, value)

    def score(self, value: Any) -> Tensor:
        return self._total(lambda part, value: part.score(value), value)

    def from_noise(self, noise: Tensor) -> Any:
        shares = iter(tf.split(noise, [part.noise_size() for part in tf.nest.flatten(self._parts)], -1))
        return self._each(lambda part: part.from_noise(next(shares)))

    def _mode(self) -> Any:
        return self._each(lambda part: part.mode())

    def _entropy(self) -> Tensor:
        return self._total(lambda part: part.entropy())

    def kl_to(self, other: Joint) -> Tensor:
        return self._total(lambda ours, theirs: ours.kl_divergence(theirs), other.parts)


def parts_of(distribution: ActionDistribution) -> list[ActionDistribution]:
    """The distribution of each array of the action, in the order of `tf.nest.flatten(action)`."""
    return tf.nest.flatten(distribution.parts) if isinstance(distribution, Joint) else [distribution]
