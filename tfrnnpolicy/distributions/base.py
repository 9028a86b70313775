"""What all action distributions share: shape checks, reduction, and sampling from given noise."""

from __future__ import annotations

from typing import Any, Self

import keras
import tensorflow as tf
import tensorflow_probability as tfp

from tfrnnpolicy._internal import tensors
from tfrnnpolicy._internal.tensors import Tensor

tfd = tfp.distributions


class ActionDistribution(tfd.AutoCompositeTensorDistribution):  # type: ignore[name-defined]
    """A distribution whose `log_prob`, `entropy` and KL have exactly the batch shape.

    A subclass defines `layout`, `score`, `from_noise`, `mode` and `entropy`. It inherits `sample`, and a
    `log_prob` that checks shapes.

    Args:
        dtype: Of its values: `tf.int32` for choices, else `tf.float32`.
        parameters: The constructor's arguments, which TFP needs to copy or slice a distribution.
        smooth: Whether `from_noise` is differentiable in the parameters, as SAC needs it.
        name: Its name in graphs.
    """

    def __init__(
        self,
        dtype: Any = tf.float32,
        parameters: dict[str, Any] | None = None,
        *,
        smooth: bool = False,
        name: str | None = None,
    ):
        given = {key: value for key, value in (parameters or {}).items() if key not in ("self", "__class__")}
        super().__init__(
            dtype=dtype,
            reparameterization_type=tfd.FULLY_REPARAMETERIZED if smooth else tfd.NOT_REPARAMETERIZED,
            validate_args=False,
            allow_nan_stats=True,
            parameters=given,
            name=name or type(self).__name__,
        )

    def layout(self) -> tuple[list[Any], list[Any]]:
        """The sizes of the batch axes and of the event axes: ints where known, else scalar tensors."""
        raise self._missing("layout()")

    def score(self, value: Any) -> Tensor:
        """`log_prob` of a value whose shape is known to be right, `[*batch]`."""
        raise self._missing("score(value)")

    def from_noise(self, noise: Tensor) -> Any:
        """The sample that uniform numbers in (0, 1), `[..., *batch, noise_size()]`, stand for."""
        raise self._missing("from_noise(noise)")

    def noise_size(self) -> int:
        """How many uniform numbers one sample takes: by default, one for each entry of the event."""
        return int(self.event_shape.num_elements())

    def smooth_sample(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """A sample and its log-density, both differentiable everywhere, as SAC needs them."""
        if self.reparameterization_type != tfd.FULLY_REPARAMETERIZED:
            raise TypeError(
                f"{type(self).__name__} has no differentiable samples, which SAC needs. Leave `action_head` "
                "out, or use PPO or IQL. If the distribution is your own and its `from_noise` is "
                "differentiable, pass `smooth=True` to `ActionDistribution.__init__`."
            )
        sample = self.from_noise(noise)
        return sample, self.score(sample)

    def given(self, action: Any) -> ActionDistribution:
        """The distribution of each part after the earlier parts of `action`, `[*batch, ...]`.

        It gives `action` the same `log_prob`. Only a `Chain` has earlier parts, so any other is unchanged.
        """
        return self

    def kl_to(self, other: Self) -> Tensor:
        """`kl_divergence` to a distribution that is known to have the same class and shape. Optional."""
        raise self._missing("kl_to(other)")

    def as_event(self, noise: Tensor) -> Tensor:
        """Reshapes the last axis of `noise` to the event shape."""
        return tf.reshape(noise, [*tensors.shape(noise)[:-1], *self.layout()[1]])

    def sum_event(self, values: Tensor) -> Tensor:
        """Sums `[..., *event]` over the event axes."""
        rank = len(self.layout()[1])
        return tf.reduce_sum(values, list(range(-rank, 0))) if rank else values

    def _missing(self, method: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} must define `{method}`.")

    def _batch_shape(self) -> Any:
        return _static(self.layout()[0])

    def _batch_shape_tensor(self) -> Tensor:
        return tf.convert_to_tensor(self.layout()[0], tf.int32)

    def _event_shape(self) -> Any:
        return _static(self.layout()[1])

    def _event_shape_tensor(self) -> Any:
        return tf.convert_to_tensor(self.layout()[1], tf.int32)

    def _sample_n(self, n: Tensor, seed: Any = None) -> Any:
        shape = [n, *self.layout()[0], self.noise_size()]
        noise = tf.random.stateless_uniform(shape, tfp.random.sanitize_seed(seed), minval=2.0**-25)
        return self.from_noise(noise)

    def _call_log_prob(self, value: Any, name: str, **kwargs: Any) -> Tensor:
        return self.score(self.checked(value))

    def _log_prob(self, value: Any) -> Tensor:
        return self.log_prob(value)

    def checked(self, value: Any) -> Any:
        """`value` as a tensor, if its shape ends in the batch shape and the event shape."""
        value = tf.convert_to_tensor(value)
        batch, event = self.layout()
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
    ours, theirs = ([*batch, *event] for batch, event in (first.layout(), second.layout()))
    check_shape("The second distribution", theirs, ours, "those of the first")
    return first.kl_to(second)


def _static(sizes: list[Any]) -> Any:
    return tf.TensorShape([size if isinstance(size, int) else None for size in sizes])


def parameter(value: Any, dtype: tf.DType = tf.float32) -> Tensor:
    """A tensor, or a variable as it is: read at each use, it is differentiable wherever it was passed in."""
    if isinstance(value, keras.Variable):
        value = value.value
    if isinstance(value, tf.Variable | tfp.util.DeferredTensor):
        return value
    return tf.cast(tf.convert_to_tensor(value, dtype_hint=dtype), dtype)


def read(value: Tensor, dtype: tf.DType = tf.float32) -> Tensor:
    """The present value of a `parameter`."""
    return tf.cast(tf.convert_to_tensor(value), dtype)


def check_event_ndims(event_ndims: int, name: str, tensor: Tensor, own_axes: int = 0) -> int:
    """Returns `event_ndims`, if `tensor` has that many axes before its `own_axes` last ones."""
    if not 0 <= event_ndims <= len(tensor.shape) - own_axes:
        raise ValueError(
            f"`{name}` has shape {tensor.shape}: with `event_ndims={event_ndims}`, expected at least "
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
