"""An action whose parts are chosen in turn, each knowing the earlier ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from tfrnnpolicy._internal import framework
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy.distributions.base import ActionDistribution
from tfrnnpolicy.distributions.categorical import Categorical
from tfrnnpolicy.distributions.joint import Joint

# Up to this many combinations of the earlier parts are all tried. Of more, a few are drawn.
_MOST_COMBINATIONS, _DRAWS = 64, 16

# The value or the distribution of each part, by its key.
Values = dict[Hashable, Tensor]
Parts = dict[Hashable, ActionDistribution]


class Rule(Protocol):
    """How a chain's parts follow from its tensors. It holds no tensor itself."""

    @property
    def order(self) -> Sequence[Hashable]:
        """The parts' keys, in the order in which they are chosen."""

    def __call__(self, key: Hashable, inputs: Tree, earlier: Values) -> ActionDistribution:
        """One part's distribution after the values `[..., *batch, *event]` of all the earlier ones."""

    def pack(self, parts: Mapping[Hashable, Any]) -> Tree:
        """The dict or tuple of an action, from its parts."""


class Chain(ActionDistribution):
    """`log_prob` is the exact sum over the parts, and `mode` takes the likeliest value of each in turn.

    `entropy` and KL average the sum of the parts' own over the earlier choices. They are exact if all parts
    but the last are Discrete, with at most 64 combinations, and are otherwise a mean over 16 fixed draws.

    Args:
        rule: Gives each part's distribution.
        inputs: A nest of all the tensors that `rule` needs, so that the chain can leave a `tf.function`.
    """

    def __init__(self, rule: Rule, inputs: Tree, name: str = "Chain"):
        parameters = dict(locals())
        self._rule = rule
        self._inputs = framework.untracked(self, inputs)
        parts, _ = self._walk(lambda _, part: part.mode())
        self._greedy = Joint(rule.pack(parts))
        super().__init__(self._greedy.dtype, parameters, smooth=False, name=name)

    @classmethod
    def _parameter_properties(cls, dtype: Any, num_classes: int | None = None) -> dict[str, Any]:
        return {}

    def layout(self) -> tuple[list[Any], list[Any]]:
        return self._greedy.layout()

    def noise_size(self) -> int:
        return self._greedy.noise_size()

    def checked(self, value: Tree) -> Tree:
        return self._greedy.checked(value)

    def given(self, action: Tree) -> Joint:
        return Joint(self._rule.pack(self._parts_along(self.checked(action))))

    def score(self, value: Tree) -> Tensor:
        return sum(part.score(value[key]) for key, part in self._parts_along(value).items())

    def from_noise(self, noise: Tensor) -> Tree:
        sizes = [self._greedy.parts[key].noise_size() for key in self._rule.order]
        shares = dict(zip(self._rule.order, tf.split(noise, sizes, -1)))
        _, values = self._walk(lambda key, part: part.from_noise(shares[key]))
        return self._rule.pack(values)

    def kl_to(self, other: Chain) -> Tensor:
        if tuple(other._rule.order) != tuple(self._rule.order):
            raise ValueError("KL needs two chains whose parts are chosen in the same order.")
        paths, weights = self._paths()
        theirs = other._parts_along(paths)
        terms = sum(ours.kl_to(theirs[key]) for key, ours in self._parts_along(paths).items())
        # After a forbidden choice the term may be infinite.
        return tf.reduce_sum(weights * tf.where(weights > 0, terms, 0.0), 0)

    def _event_shape(self) -> Any:
        return self._greedy.event_shape

    def _event_shape_tensor(self) -> Any:
        return self._greedy.event_shape_tensor()

    def _mode(self) -> Tree:
        return self._greedy.mode()

    def _entropy(self) -> Tensor:
        paths, weights = self._paths()
        return tf.reduce_sum(weights * sum(part.entropy() for part in self._parts_along(paths).values()), 0)

    def _walk(self, choose: Callable[[Hashable, ActionDistribution], Tensor]) -> tuple[Parts, Values]:
        parts: Parts = {}
        values: Values = {}
        for key in self._rule.order:
            parts[key] = self._rule(key, self._inputs, dict(values))
            values[key] = choose(key, parts[key])
        return parts, values

    def _parts_along(self, action: Tree) -> Parts:
        """The action's last part is not read, and may be absent."""
        order = self._rule.order
        return {
            key: self._rule(key, self._inputs, {earlier: action[earlier] for earlier in order[:place]})
            for place, key in enumerate(order)
        }

    def _paths(self) -> tuple[Tree, Tensor]:
        """Values `[P, *batch, ...]` of all parts but the last, and weights `[P, *batch]` that sum to 1."""
        batch = self.layout()[0]
        ones = [1] * len(batch)
        earlier = {key: self._greedy.parts[key] for key in self._rule.order[:-1]}
        sizes = [
            part.logits.shape[-1]
            for part in earlier.values()
            if isinstance(part, Categorical) and not part.event_ndims
        ]
        count = math.prod(sizes)
        if len(sizes) < len(earlier) or count > _MOST_COMBINATIONS:
            noise = _even_noise(self.noise_size()).reshape(_DRAWS, *ones, -1)
            draws = self.from_noise(tf.broadcast_to(noise, [_DRAWS, *batch, self.noise_size()]))
            return draws, tf.fill([_DRAWS, *batch], 1 / _DRAWS)
        combinations = np.indices(sizes).astype(np.int32).reshape(len(sizes), count, *ones)
        paths = {
            key: tf.broadcast_to(numbers + part.start, [count, *batch])
            for (key, part), numbers in zip(earlier.items(), combinations)
        }
        parts = self._parts_along(paths)
        log_weights = sum((parts[key].score(paths[key]) for key in paths), tf.zeros([count, *batch]))
        return paths, tf.exp(log_weights)


def _even_noise(size: int) -> np.ndarray:
    """A Latin hypercube, `[draws, size]`: each column covers (0, 1) evenly, in an order of its own."""
    levels = (np.arange(_DRAWS, dtype=np.float32) + 0.5) / _DRAWS
    return np.random.default_rng(0).permuted(np.tile(levels[:, None], size), axis=0)
