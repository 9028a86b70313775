"""What all action distributions share: shape checks, reduction, and sampling from given noise."""

from __future__ import annotations

from typing import Any

import tensorflow as tf
import tensorflow_probability as tfp

from tfrnnpolicy import tensors
from tfrnnpolicy.tensors import Tensor

tfd = tfp.distributions


class ActionDistribution(tfd.AutoCompositeTensorDistribution):  # type: ignore[name-defined]
    """A distribution whose `log_prob`, `entropy` and KL have exactly the batch shape.

    Subclasses give `_layout`, `_score`, `_from_noise`, `_entropy`, `_kl` and `_mode`.
    """

    def __init__(self, dtype: Any, parameters: dict[str, Any], *, smooth: bool, name: str):
        super().__init__(
            dtype=dtype,
            reparameterization_type=tfd.FULLY_REPARAMETERIZED if smooth else tfd.NOT_REPARAMETERIZED,
            validate_args=False,
            allow_nan_stats=True,
            parameters={key: value for key, value in parameters.items() if key not in ("self", "__class__")},
            name=name,
        )

    def _layout(self) -> tuple[list[Any], list[Any]]:
        """The batch shape and the event shape, as `tensors.shape` gives them."""
        raise NotImplementedError

    def _score(self, value: Any) -> Tensor:
        """`log_prob` of a value whose shape is known to be right."""
        raise NotImplementedError

    def _from_noise(self, noise: Tensor) -> Any:
        """The sample that uniform numbers in (0, 1), `[..., *batch, _noise_size()]`, stand for."""
        raise NotImplementedError

    def _kl(self, other: Any) -> Tensor:
        raise NotImplementedError

    def _noise_size(self) -> int:
        return int(self.event_shape.num_elements())

    def _as_event(self, noise: Tensor) -> Tensor:
        return tf.reshape(noise, [*tensors.shape(noise)[:-1], *self._layout()[1]])

    def _sum_event(self, values: Tensor) -> Tensor:
        rank = len(self._layout()[1])
        return tf.reduce_sum(values, list(range(-rank, 0))) if rank else values

    def _batch_shape(self) -> Any:
        return _static(self._layout()[0])

    def _batch_shape_tensor(self) -> Tensor:
        return tf.convert_to_tensor(self._layout()[0], tf.int32)

    def _event_shape(self) -> Any:
        return _static(self._layout()[1])

    def _event_shape_tensor(self) -> Any:
        return tf.convert_to_tensor(self._layout()[1], tf.int32)

    def _sample_n(self, n: Tensor, seed: Any = None) -> Any:
        shape = [n, *self._layout()[0], self._noise_size()]
        noise = tf.random.stateless_uniform(shape, tfp.random.sanitize_seed(seed), minval=2.0**-25)
        return self._from_noise(noise)

    def _call_log_prob(self, value: Any, name: str, **kwargs: Any) -> Tensor:
        return self._score(self._checked(value))

    def _log_prob(self, value: Any) -> Tensor:
        return self.log_prob(value)

    def _checked(self, value: Any) -> Any:
        value = tf.convert_to_tensor(value)
        batch, event = self._layout()
        expected = [*batch, *event]
        check_shape(
            "The value",
            tensors.shape(value),
            expected,
            f"batch shape {_static(batch)} + event shape {_static(event)}",
        )
        return value if self.dtype.is_integer and value.dtype.is_floating else tf.cast(value, self.dtype)


@tfd.RegisterKL(ActionDistribution, ActionDistribution)
def _kl_divergence(first: ActionDistribution, second: ActionDistribution, name: str | None = None) -> Tensor:
    if type(first) is not type(second) or first.batch_shape.rank != second.batch_shape.rank:
        raise ValueError(f"KL needs two distributions of one kind and shape, got {first} and {second}.")
    ours, theirs = ([*batch, *event] for batch, event in (first._layout(), second._layout()))
    check_shape("The second distribution", theirs, ours, "those of the first")
    return first._kl(second)


def _static(sizes: list[Any]) -> Any:
    return tf.TensorShape([size if isinstance(size, int) else None for size in sizes])


def check_event_ndims(event_ndims: int, name: str, parameter: Tensor, own_axes: int = 0) -> int:
    """Returns `event_ndims`, if `parameter` has that many axes before its `own_axes` last ones."""
    if not 0 <= event_ndims <= len(parameter.shape) - own_axes:
        raise ValueError(
            f"`{name}` has shape {parameter.shape}: with `event_ndims={event_ndims}`, expected at least "
            f"{event_ndims + own_axes} axes. Add an axis, or lower `event_ndims`."
        )
    return event_ndims


def check_shape(what: str, found: list[Any], expected: list[Any], meaning: str) -> None:
    """Refuses a shape that does not end in `expected`: at once, or at run time where sizes are unknown."""
    trailing = found[max(len(found) - len(expected), 0) :]
    message = (
        f"{what} has shape {_static(found)}, and its trailing axes must be {_static(expected)} ({meaning}). "
        "It would broadcast and give wrong numbers. Reshape it; `x[..., None]` restores a dropped last axis."
    )
    if not _static(trailing).is_compatible_with(_static(expected)):
        raise ValueError(message)
    if not all(isinstance(size, int) for size in (*trailing, *expected)):
        tf.debugging.assert_equal(tf.stack(trailing), tf.stack(expected), message)
