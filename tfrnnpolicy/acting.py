"""The compiled forms of a network's single step."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tfrnnpolicy import checks, network, tensors
from tfrnnpolicy.compiled import Compiled, Mode
from tfrnnpolicy.distributions import ActionDistribution
from tfrnnpolicy.distributions.noise import row_noise
from tfrnnpolicy.network import Choose, Decision, Network
from tfrnnpolicy.spaces import dense, trees
from tfrnnpolicy.spaces.trees import Padded, Tree


def sample_by_seed(distribution: ActionDistribution, inputs: Mapping[str, Any]) -> Any:
    """Samples with `inputs["seed"]`, int32 `[B, 2]`."""
    return network.sample(distribution, {"noise": row_noise(inputs["seed"], distribution._noise_size())})


class Acting:
    """Keeps a network's traced steps, so that no caller pays for tracing twice."""

    def __init__(self, net: Network):
        self.net = net
        self.steps: dict[Any, Compiled] = {}

    def compiled(
        self, choose: Choose, mode: Mode, *, critic: bool = True, any_shape: bool = False
    ) -> Compiled:
        """`Network.step` as a function from inputs to a tuple like `Decision`.

        XLA is faster but compiles anew for each shape; `any_shape` makes one graph serve them all.
        """
        key = (choose, mode, critic, any_shape)
        if key not in self.steps:
            step = functools.partial(self.net.step, choose=choose, critic=critic)
            self.steps[key] = Compiled(step, mode, self.free_shapes if any_shape else None)
        return self.steps[key]

    def decide(self, inputs: dict[str, Any], *, greedy: bool, seed: Any, critic: bool = True) -> Decision:
        """One step on checked inputs. Eagerly it gives NumPy, with the action in the space's own dtypes."""
        choose = network.greedy if greedy else sample_by_seed
        if not greedy:
            inputs["seed"] = _row_seeds(seed, inputs["is_first"])
        if not tf.executing_eagerly():
            return self.net.step(inputs, choose, critic=critic)
        *results, state = self.compiled(choose, "graph", critic=critic, any_shape=True)(inputs)
        action, log_prob, value = trees.map_tree(lambda tensor: tensor.numpy(), tuple(results))
        return Decision(
            dense.to_space_dtypes(self.net.blueprint.interface.action, action), log_prob, value, state
        )

    def free_shapes(self, inputs: dict[str, Any]) -> Tree:
        """Specs for `inputs` in which the batch size and the width of every list are free."""
        specs = {name: _free(value, 1) for name, value in inputs.items()}
        if self.net.blueprint.interface.pointer is not None and "action_mask" in specs:
            specs["action_mask"] = tf.TensorSpec([None, None], tf.bool)
        return specs


def _free(tree: Tree, rank: int) -> Tree:
    if isinstance(tree, Padded):
        return Padded(_free(tree.values, rank + 1), _free(tree.lengths, rank))
    if isinstance(tree, dict):
        return {key: _free(part, rank) for key, part in tree.items()}
    if isinstance(tree, tuple):
        return tuple(_free(part, rank) for part in tree)
    return tf.TensorSpec([None] * rank + list(tree.shape[rank:]), tree.dtype)


def _row_seeds(seed: Any, like: Any) -> Any:
    """Int32 `[B, 2]`, from one seed, from a seed for each row, or at random."""
    eager = tf.executing_eagerly()
    if seed is None and not eager:
        return tf.random.uniform([tensors.shape(like)[0], 2], 0, 2**31 - 1, tf.int32)
    if not tf.is_tensor(seed):
        seed = np.asarray(checks.seed(seed) % (2**31 - 1) if np.ndim(seed) == 0 else seed)
    shape = tf.TensorShape(seed.shape)
    if not tf.as_dtype(seed.dtype).is_integer or (
        shape.rank and not shape.is_compatible_with([like.shape[0], 2])
    ):
        raise ValueError(
            f"`seed`: expected an int or integers of shape [{like.shape[0]}, 2], got {seed!r:.80}."
        )
    if eager:
        rows = np.arange(len(like))
        return (np.asarray(seed) if shape.rank else np.stack([0 * rows + int(seed), rows], 1)).astype(
            np.int32
        )
    seed, rows = tf.cast(seed, tf.int32), tf.range(tensors.shape(like)[0])
    return seed if shape.rank else tf.stack([0 * rows + seed, rows], 1)
