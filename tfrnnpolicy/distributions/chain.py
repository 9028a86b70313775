"""An action whose parts are chosen in turn, each knowing the earlier ones."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfrnnpolicy._internal import tensors
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy.distributions.base import ActionDistribution
from tfrnnpolicy.distributions.categorical import Categorical
from tfrnnpolicy.distributions.joint import Joint

# The distribution of one part, by its key and the values `[..., *batch, ...]` of all the earlier ones.
Part = Callable[[Any, dict[Any, Tensor]], ActionDistribution]
_MOST_PATHS = 64


class Chain(ActionDistribution):
    """`log_prob` is the exact sum over the parts, and `mode` takes the likeliest value of each in turn.

    `entropy` and KL are sums over the parts too. A part's term is averaged exactly over the earlier choices
    if those are Discrete and have at most 64 combinations, and is otherwise taken after their `mode`.

    Args:
        part: Gives each part's distribution.
        order: The keys, in the order in which they are chosen.
        pack: Makes an action from a dict of its parts.
    """

    def __init__(
        self, part: Part, order: Sequence[Any], pack: Callable[[dict[Any, Any]], Any], name: str = "Chain"
    ):
        self._part, self._order, self._pack = part, tuple(order), pack
        greedy: dict[Any, Tensor] = {}
        parts = {}
        for key in order:
            parts[key] = part(key, dict(greedy))
            greedy[key] = parts[key].mode()
        # Closures, so that TensorFlow does not wrap the dicts.
        self._greedy, self._greedy_parts = lambda: greedy, lambda: parts
        self._like = Joint(pack(parts))
        super().__init__(self._like.dtype, {"name": name}, smooth=False, name=name)

    def layout(self) -> tuple[list[Any], list[Any]]:
        return self._like.layout()

    def noise_size(self) -> int:
        return self._like.noise_size()

    def checked(self, value: Any) -> Any:
        return self._like.checked(value)

    def score(self, value: Any) -> Tensor:
        return sum(
            self._part(key, {one: value[one] for one in self._order[:place]}).score(value[key])
            for place, key in enumerate(self._order)
        )

    def from_noise(self, noise: Tensor) -> Any:
        chosen: dict[Any, Tensor] = {}
        sizes = [part.noise_size() for part in self._greedy_parts().values()]
        for key, share in zip(self._order, tf.split(noise, sizes, -1)):
            chosen[key] = self._part(key, dict(chosen)).from_noise(share)
        return self._pack(chosen)

    def kl_to(self, other: Chain) -> Tensor:
        return self._expected(lambda key, earlier, ours: ours.kl_to(other.given(key, earlier)))

    def given(self, key: Any, earlier: dict[Any, Tensor]) -> ActionDistribution:
        """The distribution of one part, after these values `[*batch, ...]` of all the earlier ones."""
        return self._part(key, earlier)

    def _event_shape(self) -> Any:
        return self._like.event_shape

    def _event_shape_tensor(self) -> Any:
        return self._like.event_shape_tensor()

    def _mode(self) -> Any:
        return self._pack(self._greedy())

    def _entropy(self) -> Tensor:
        return self._expected(lambda key, earlier, ours: ours.entropy())

    def _expected(self, term: Callable[[Any, dict[Any, Tensor], ActionDistribution], Tensor]) -> Tensor:
        batch, parts = self.layout()[0], self._greedy_parts()
        total, weights = 0.0, tf.ones([1, *batch])
        for place, key in enumerate(self._order):
            before = [parts[one] for one in self._order[:place]]
            if not _can_enumerate(before):
                total += term(key, {one: self._greedy()[one] for one in self._order[:place]}, parts[key])
                continue
            paths = np.array(
                list(itertools.product(*(range(one.logits.shape[-1]) for one in before))), np.int32
            )
            earlier = {
                name: tf.broadcast_to(column.reshape(-1, *[1] * len(batch)) + one.start, [len(paths), *batch])
                for name, one, column in zip(self._order, before, paths.T)
            }
            ours = self._part(key, earlier)
            total += tf.reduce_sum(weights * tf.where(weights > 0, term(key, earlier, ours), 0.0), 0)
            if _can_enumerate([*before, parts[key]]):
                joint = weights[..., None] * ours.probs_parameter()
                weights = tensors.merge_axes(
                    tf.transpose(joint, [0, len(batch) + 1, *range(1, len(batch) + 1)])
                )
        return total


def _can_enumerate(parts: Sequence[ActionDistribution]) -> bool:
    is_discrete = all(isinstance(part, Categorical) and not part.event_ndims for part in parts)
    return is_discrete and math.prod(part.logits.shape[-1] for part in parts) <= _MOST_PATHS
