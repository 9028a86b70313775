"""What a learner minimises, and its gradients."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Self

import keras
import tensorflow as tf

from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy.losses import masked_mean

Variables = Sequence[keras.Variable]


@dataclasses.dataclass(frozen=True)
class _Term:
    values: Tensor
    weight: Tensor
    variables: Variables | None
    in_loss: bool


class Objective(NamedTuple):
    """A scalar to minimise, and the variables that it trains; None for all."""

    value: Tensor
    variables: Variables | None


class Losses:
    """Named terms, each a number for every step. Their means over the batch's `loss_mask` are minimised.

    `losses[name]` gives a term's values.

    Attributes:
        priorities: For a prioritised replay, how much each sequence has to teach, `[B]`; or None.
    """

    def __init__(self) -> None:
        self._terms: dict[str, _Term] = {}
        self.priorities: Tensor = None

    def add(
        self,
        name: str,
        values: Tensor,
        weight: float | Tensor = 1.0,
        *,
        variables: Variables | None = None,
        in_loss: bool = True,
    ) -> Self:
        """Adds a term, and returns these losses.

        Args:
            name: Its mean is logged under this name, without the weight. The log `loss` is always the sum.
            values: `[B, T]`. What padded steps hold does not count.
            weight: A scalar. 0 only logs the term.
            variables: If given, the term trains only these, and its gradient is clipped by itself.
            in_loss: Whether it counts in the log `loss`. It is minimised either way.
        """
        if name in self._terms:
            raise ValueError(f"The losses already have a term {name!r}. Give this one another name.")
        values = tf.cast(values, tf.float32)
        if values.shape.rank != 2:
            raise ValueError(_wrong_shape(name, values, "[B, T]"))
        if tf.TensorShape(getattr(weight, "shape", ())).rank:
            raise ValueError(f"The weight of {name!r} must be a scalar. Multiply the values by it instead.")
        self._terms[name] = _Term(values, weight, variables, in_loss)
        return self

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._terms:
            raise KeyError(f"The losses have no term {name!r}: expected one of {list(self._terms)}.")
        return self._terms[name].values

    def reduce(self, mask: Tensor, extra: Sequence[Tensor] = ()) -> tuple[list[Objective], dict[str, Tensor]]:
        """The objectives and the metrics, over the steps of `mask`. `extra` are scalar losses."""
        logs = {}
        shared = [tf.cast(loss, tf.float32) for loss in extra]
        total = sum(shared, tf.zeros(()))
        objectives = []
        for name, term in self._terms.items():
            if not term.values.shape.is_compatible_with(mask.shape):
                raise ValueError(_wrong_shape(name, term.values, f"[B, T] = {mask.shape.as_list()}"))
            logs[name] = masked_mean(term.values, mask)
            if isinstance(term.weight, int | float) and term.weight == 0:
                continue
            weighted = tf.math.multiply_no_nan(logs[name], tf.cast(term.weight, tf.float32))
            total += weighted if term.in_loss else 0.0
            if term.variables is None:
                shared.append(weighted)
            else:
                objectives.append(Objective(weighted, term.variables))
        if shared:
            objectives.append(Objective(tf.add_n(shared), None))
        return objectives, {**logs, "loss": total}


def _wrong_shape(name: str, values: Tensor, expected: str) -> str:
    return (
        f"The loss term {name!r} has shape {values.shape.as_list()}: expected {expected}, one number for "
        "each step. Sum over any further axes, and leave the mean over steps to the learner, which skips "
        "padding."
    )
