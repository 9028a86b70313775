"""Trying a user's head out, so that a wrong one fails with its name and not inside a loss."""

from __future__ import annotations

from typing import NoReturn

import numpy as np
import tensorflow as tf

from tfrnnpolicy._internal import trees
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy.distributions import ActionDistribution
from tfrnnpolicy.heads.base import Head
from tfrnnpolicy.spaces import dense
from tfrnnpolicy.spaces.interface import Interface


def check_distribution(
    head: Head, distribution: ActionDistribution, interface: Interface, batch: dict[str, Tensor]
) -> None:
    """Raises unless what `head` gave for a batch `[B, T, ...]` of real steps keeps the contract."""
    real = np.asarray(batch["mask"])

    def refuse(problem: str) -> NoReturn:
        raise ValueError(f"The head {type(head).__name__} breaks the contract of `Head`: {problem}")

    def check_per_step(method: str, values: Tensor) -> None:
        if getattr(values, "shape", None) != real.shape:
            refuse(
                f"its distribution's `{method}` has shape {getattr(values, 'shape', None)}: expected "
                f"[B, T] = {list(real.shape)}. Sum over the action's own axes, as `sum_event` does."
            )

    def check_action(method: str, action: Tree) -> None:
        given = trees.map_tree(np.asarray, action)
        try:
            checked = dense.dense(interface.action, given, 2)
            if interface.pointer is None:
                dense.check_values(interface.action, checked, real, lambda *_: "a trial step", bounds=True)
                steps = {**trees.map_tree(np.asarray, batch), "actions": checked}
                interface.check_allowed(steps, real, lambda *_: "a trial step")
        except (ValueError, TypeError) as error:
            refuse(f"its distribution's `{method}` gives no legal action [B, T, ...]. {error}")
        found, expected = (trees.map_tree(lambda array: array.dtype.name, tree) for tree in (given, checked))
        if found != expected:
            refuse(f"its distribution's `{method}` gives {found}: expected {expected}.")
        check_per_step("score", distribution.score(action))

    if not isinstance(distribution, ActionDistribution):
        refuse(f"`distribution` gave a {type(distribution).__name__}: expected an `ActionDistribution`.")
    batch_shape = tuple(np.asarray(distribution.batch_shape_tensor()).tolist())
    if batch_shape != real.shape:
        refuse(
            f"its distribution has the batch shape {batch_shape}: expected [B, T] = "
            f"{list(real.shape)}. Compute its parameters from `features.values`."
        )
    check_action("mode", distribution.mode())
    for level in (0.01, 0.5, 0.99):
        noise = tf.fill([*real.shape, distribution.noise_size()], level)
        check_action("from_noise", distribution.from_noise(noise))
    check_per_step("entropy", distribution.entropy())
