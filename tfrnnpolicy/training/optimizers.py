"""Keras' optimisers and their wrappers, treated alike."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from typing import TypeAlias

import keras
import numpy as np
import tensorflow as tf

from tfrnnpolicy._internal import fingerprints, tensors
from tfrnnpolicy._internal.tensors import Tensor

Optimizer: TypeAlias = keras.optimizers.Optimizer
# For each objective, the gradient of each variable that it trains.
Gradients = list[list[tuple[Tensor, keras.Variable]]]


def innermost(optimizer: Optimizer) -> list[Optimizer]:
    """The optimisers that change weights: this one, or those that it wraps."""
    if hasattr(optimizer, "inner_optimizer"):
        return innermost(optimizer.inner_optimizer)
    if hasattr(optimizer, "optimizers"):
        return [inner for each in optimizer.optimizers for inner in innermost(each)]
    return [optimizer]


def rate_variables(optimizer: Optimizer) -> list[keras.Variable]:
    """The learning rates that can be set: not those that follow a Keras schedule of their own."""
    rates = (inner.learning_rate for inner in innermost(optimizer))
    return [rate for rate in rates if isinstance(rate, keras.Variable)]


def learning_rate(optimizer: Optimizer) -> float:
    """The present rate; of a `MultiOptimizer`, that of its first part."""
    rate = innermost(optimizer)[0].learning_rate
    return float(tensors.read(rate) if isinstance(rate, keras.Variable) else rate)


def stock_options(optimizer: Optimizer) -> Hashable | None:
    """The class and the options of a plain, stock optimiser; None if those do not say all that it does."""
    is_plain = innermost(optimizer) == [optimizer] and rate_variables(optimizer)
    # Weight decay can exclude variables, which its config does not show.
    if not (is_plain and fingerprints.is_stock(optimizer)) or optimizer.weight_decay:
        return None
    kind: type = type(optimizer)
    options = {name: x for name, x in optimizer.get_config().items() if name not in ("name", "learning_rate")}
    return kind, repr(options)


@contextlib.contextmanager
def scaled_rate(optimizer: Optimizer, factor: float) -> Iterator[float]:
    """Multiplies the learning rate within a block, and gives it. Callbacks see and set the base rate."""
    rates = rate_variables(optimizer) if factor != 1 else []
    bases = [tensors.read(rate) for rate in rates]
    try:
        for rate, base in zip(rates, bases):
            rate.value.assign(np.float32(base * factor), read_value=False)
        yield float(np.float32(bases[0] * factor)) if rates else learning_rate(optimizer)
    finally:
        for rate, base in zip(rates, bases):
            rate.value.assign(base, read_value=False)


def clip_and_apply(
    optimizer: Optimizer, gradients: Gradients, limit: Tensor, variables: Sequence[keras.Variable]
) -> Tensor:
    """Clips each objective's gradient to the norm `limit`, if that is not None, and applies their sum.

    A gradient that is not finite changes nothing: no weight, no momentum and no count.

    Args:
        optimizer: It has scaled the losses, if it does that.
        gradients: Of the scaled losses.
        limit: A scalar, or None.
        variables: All that the optimiser was built for.

    Returns:
        The norm of the whole gradient, before clipping.
    """
    scale = tf.convert_to_tensor(optimizer.scale_loss(tf.ones(())))
    norms = [tf.linalg.global_norm([tf.cast(g, tf.float32) / scale for g, _ in group]) for group in gradients]
    summed: dict[int, tuple[Tensor, keras.Variable]] = {}
    for group, norm in zip(gradients, norms):
        factor = 1.0 if limit is None else limit / tf.maximum(norm, limit)
        for gradient, variable in group:
            clipped = gradient * tf.cast(factor, gradient.dtype)
            earlier = summed.get(id(variable))
            summed[id(variable)] = (clipped if earlier is None else earlier[0] + clipped, variable)
    if hasattr(getattr(optimizer, "inner_optimizer", optimizer), "optimizers"):
        # A `MultiOptimizer` insists on a gradient for every variable.
        summed = {id(variable): (tf.zeros_like(variable), variable) for variable in variables} | summed
    norm = tf.norm(tf.stack(norms))

    def apply() -> None:
        optimizer.apply(*map(list, zip(*summed.values())))

    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        # It skips such a gradient itself, and tries a smaller scale. That is no failure until none is left.
        apply()
        return tf.where(tf.math.is_finite(norm) | (scale <= 1), norm, 0.0)
    tf.cond(tf.math.is_finite(norm), apply, lambda: None)
    return norm
