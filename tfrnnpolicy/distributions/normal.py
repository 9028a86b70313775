"""Normal distributions over Box actions: unbounded, and squashed into bounds."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfrnnpolicy._internal import tensors
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy.distributions.base import ActionDistribution, check_event_ndims, parameter, read

_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
# An action within this share of the half-range from a bound is on it: float32 cannot invert tanh there.
_EDGE = 1e-4
_BEYOND = math.atanh(1 - _EDGE)
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(15)


class DiagonalNormal(ActionDistribution):
    """Independent normals.

    Args:
        loc: The means, `[*batch, *event]`.
        scale: The standard deviations, broadcast to `loc`.
        event_ndims: The number of event axes.
    """

    def __init__(self, loc: Any, scale: Any, event_ndims: int = 1, name: str = "DiagonalNormal"):
        self._set_up(dict(locals()))

    def _set_up(self, parameters: dict[str, Any]) -> None:
        self._given_loc = parameter(parameters["loc"])
        self._given_scale = parameter(parameters["scale"])
        self._event_ndims = check_event_ndims(parameters["event_ndims"], "loc", self._given_loc)
        tf.broadcast_static_shape(self._given_scale.shape, self._given_loc.shape)  # raises if it cannot be
        super().__init__(tf.float32, parameters, smooth=True, name=parameters["name"])

    @classmethod
    def _parameter_properties(cls, dtype: Any, num_classes: int | None = None) -> dict[str, Any]:
        return dict.fromkeys(
            ("loc", "scale"), tfp.util.ParameterProperties(event_ndims=lambda self: self._event_ndims)
        )

    @property
    def loc(self) -> Tensor:
        return read(self._given_loc)

    @property
    def scale(self) -> Tensor:
        scale = read(self._given_scale)
        if scale.shape.is_compatible_with(self._given_loc.shape):
            return scale
        return tf.broadcast_to(scale, tensors.shape(self._given_loc))

    @property
    def event_ndims(self) -> int:
        return self._event_ndims

    def layout(self) -> tuple[list[Any], list[Any]]:
        sizes = tensors.shape(self._given_loc)
        return sizes[: len(sizes) - self._event_ndims], sizes[len(sizes) - self._event_ndims :]

    def _latent(self, noise: Tensor) -> Tensor:
        return self.loc + self.scale * tf.math.ndtri(self.as_event(noise))

    def _log_density(self, latent: Tensor) -> Tensor:
        return -0.5 * tf.square((latent - self.loc) / self.scale) - tf.math.log(self.scale) - _HALF_LOG_TWO_PI

    def score(self, value: Tensor) -> Tensor:
        return self.sum_event(self._log_density(value))

    def from_noise(self, noise: Tensor) -> Tensor:
        return self._latent(noise)

    def smooth_sample(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        latent = self._latent(noise)
        return latent, self.sum_event(self._log_density(latent))

    def _mode(self) -> Tensor:
        return self.loc

    def _mean(self) -> Tensor:
        return self.loc

    def _stddev(self) -> Tensor:
        return self.scale

    def _entropy(self) -> Tensor:
        return self.sum_event(tf.math.log(self.scale) + (0.5 + _HALF_LOG_TWO_PI))

    def kl_to(self, other: DiagonalNormal) -> Tensor:
        ratio, gap = self.scale / other.scale, (self.loc - other.loc) / other.scale
        return self.sum_event(0.5 * (tf.square(ratio) + tf.square(gap) - 1) - tf.math.log(ratio))


class SquashedNormal(DiagonalNormal):
    """Independent normals, each brought into its bounds: by tanh between two, by clipping at a single one.

    An action on a bound scores the mass of the tail beyond it, so `log_prob` is finite for every action in
    the Box and depends on nothing but the action. `mode` is the squashed `loc`. `entropy` (by quadrature) and
    KL are those of the smooth densities, which leave out that the tails are lumped.

    Args:
        loc: The means before squashing, `[*batch, *event]`.
        scale: The standard deviations before squashing.
        low: The lower bounds, broadcast to `[*event]`; may be -inf.
        high: The upper bounds; may be inf.
        event_ndims: The number of event axes.
        name: Its name in graphs.
        squash: Booleans, broadcast to `[*event]`. Where false, an entry is clipped even between two bounds.
    """

    def __init__(
        self,
        loc: Any,
        scale: Any,
        low: Any = -1.0,
        high: Any = 1.0,
        event_ndims: int = 1,
        name: str = "SquashedNormal",
        squash: Any = True,
    ):
        parameters = dict(locals())
        self._low = tf.cast(low, tf.float32)
        self._high = tf.cast(high, tf.float32)
        self._squash = tf.cast(squash, tf.bool)
        self._set_up(parameters)

    @classmethod
    def _parameter_properties(cls, dtype: Any, num_classes: int | None = None) -> dict[str, Any]:
        bounds = dict.fromkeys(("low", "high", "squash"), tfp.util.ParameterProperties(event_ndims=None))
        return super()._parameter_properties(dtype) | bounds

    @property
    def low(self) -> Tensor:
        return self._low

    @property
    def high(self) -> Tensor:
        return self._high

    @property
    def squash(self) -> Tensor:
        return self._squash

    def _box(self) -> tuple[Tensor, Tensor, Tensor]:
        """Which entries tanh applies to, and finite bounds: -1 and 1 for the others."""
        # Bounds near the float32 maximum are a common way to write "unbounded".
        squashed = self._squash & (self._low > -1e30) & (self._high < 1e30) & (self._low < self._high)
        return squashed, tf.where(squashed, self._low, -1.0), tf.where(squashed, self._high, 1.0)

    def _into_bounds(self, latent: Tensor) -> Tensor:
        squashed, low, high = self._box()
        inside = tf.where(squashed, (low + high) / 2 + (high - low) / 2 * tf.tanh(latent), latent)
        return tf.minimum(tf.maximum(inside, self._low), self._high)

    def _snap(self, latent: Tensor) -> Tensor:
        squashed, low, high = self._box()
        return tf.where(
            squashed & (tf.abs(latent) >= _BEYOND), tf.where(latent < 0, low, high), self._into_bounds(latent)
        )

    def _log_slope(self, latent: Tensor) -> Tensor:
        """log d(action)/d(latent)."""
        squashed, low, high = self._box()
        log_sech_squared = 2 * (math.log(2) - latent - tf.nn.softplus(-2 * latent))
        return tf.where(squashed, log_sech_squared + tf.math.log((high - low) / 2), 0.0)

    def score(self, value: Tensor) -> Tensor:
        return self.sum_event(self._scores_and_latents(value)[0])

    def _scores_and_latents(self, value: Tensor) -> tuple[Tensor, Tensor]:
        """Each entry's log-probability, and its value before squashing."""
        squashed, low, high = self._box()
        half = (high - low) / 2
        margin = tf.where(squashed, _EDGE * half, 0.0)
        at_low, at_high = value - self._low <= margin, self._high - value <= margin
        # Distances to the bounds are exact in float32, where 1 - tanh**2 is not.
        above, below = (tf.math.log(tf.maximum(gap, _EDGE * half)) for gap in (value - low, high - value))
        latent = tf.where(squashed, (above - below) / 2, value)
        inside = self._log_density(latent) - tf.where(squashed, above + below - tf.math.log(half), 0.0)
        edge = tf.where(squashed, tf.where(at_low, -_BEYOND, _BEYOND), value)
        tail = _log_cdf(tf.where(at_low, 1.0, -1.0) * (edge - self.loc) / self.scale)
        return tf.where(at_low & at_high, 0.0, tf.where(at_low | at_high, tail, inside)), latent

    def from_noise(self, noise: Tensor) -> Tensor:
        return self._snap(self._latent(noise))

    def smooth_sample(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        latent = self._latent(noise)
        return self._into_bounds(latent), self.sum_event(self._log_density(latent) - self._log_slope(latent))

    def _mode(self) -> Tensor:
        return self._snap(self.loc)

    def _mean(self) -> Tensor:
        raise NotImplementedError("A squashed normal's mean has no closed form. Use `mode`, or sample.")

    def _stddev(self) -> Tensor:
        raise NotImplementedError("A squashed normal's deviation has no closed form. Use `scale`, or sample.")

    def kl_to(self, other: Any) -> Tensor:
        for bounds in ((self._low, other.low), (self._high, other.high), (self._squash, other.squash)):
            ours, theirs = map(tf.get_static_value, bounds)
            if ours is not None and theirs is not None and np.any(ours != theirs):
                raise ValueError(f"KL needs two squashed normals with equal bounds, got {ours} and {theirs}.")
        return super().kl_to(other)

    def _entropy(self) -> Tensor:
        axes = (-1,) + (1,) * len(self.loc.shape)
        nodes, weights = (
            array.astype("float32").reshape(axes) for array in (_NODES, _WEIGHTS / _WEIGHTS.sum())
        )
        slope = tf.reduce_sum(weights * self._log_slope(self.loc + self.scale * nodes), 0)
        return super()._entropy() + self.sum_event(slope)


class LimitedNormal(SquashedNormal):
    """A `SquashedNormal` of targets, each of which is clipped to within `change` of the `previous` action.

    An action at that limit scores the mass of all the targets beyond it. One past the limit, which only a log
    can hold, is scored as a target. `entropy` and KL are those of the targets.

    Args:
        previous: `[*batch, *event]`.
        change: Likewise; infinite where there is no limit.
        loc: As in `SquashedNormal`, like the remaining arguments.
    """

    def __init__(
        self,
        previous: Any,
        change: Any,
        loc: Any,
        scale: Any,
        low: Any = -np.inf,
        high: Any = np.inf,
        event_ndims: int = 1,
        name: str = "LimitedNormal",
        squash: Any = True,
    ):
        parameters = {key: value for key, value in locals().items() if key != "__class__"}
        self._previous, self._change = parameter(previous), parameter(change)
        self._low, self._high = tf.cast(low, tf.float32), tf.cast(high, tf.float32)
        self._squash = tf.cast(squash, tf.bool)
        self._set_up(parameters)

    @classmethod
    def _parameter_properties(cls, dtype: Any, num_classes: int | None = None) -> dict[str, Any]:
        inherited = super()._parameter_properties(dtype)
        return inherited | dict.fromkeys(("previous", "change"), inherited["loc"])

    @property
    def previous(self) -> Tensor:
        return self._previous

    @property
    def change(self) -> Tensor:
        return self._change

    def score(self, value: Tensor) -> Tensor:
        scores, latent = self._scores_and_latents(value)
        reach, rounding = self._reach()
        at_limit = tf.abs(tf.abs(value - self._previous) - reach) <= 4 * rounding
        is_inside = (value > self._low) & (value < self._high)
        tail = _log_cdf(tf.where(value < self._previous, 1.0, -1.0) * (latent - self.loc) / self.scale)
        return self.sum_event(tf.where(at_limit & is_inside, tail, scores))

    def from_noise(self, noise: Tensor) -> Tensor:
        return self._limited(super().from_noise(noise))

    def smooth_sample(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        target, log_density = super().smooth_sample(noise)
        return self._limited(target), log_density

    def _mode(self) -> Tensor:
        return self._limited(super()._mode())

    def _reach(self) -> tuple[Tensor, Tensor]:
        """The limit, less what float32 may add to it; and that amount."""
        rounding = 2.0**-22 * (tf.abs(self._previous) + tf.where(self._change < np.inf, self._change, 0.0))
        return tf.maximum(self._change - rounding, 0.0), rounding

    def _limited(self, target: Tensor) -> Tensor:
        """The gradient passes the limit, or a target beyond it could never learn to turn back."""
        reach = self._reach()[0]
        near = tf.minimum(tf.maximum(target, self._previous - reach), self._previous + reach)
        action = tf.minimum(tf.maximum(near, self._low), self._high)
        return tf.stop_gradient(action) + (target - tf.stop_gradient(target))


# log(erfc(x) / t) + x**2 as a polynomial in t = 1 / (1 + x / 2), fitted when the module loads.
_GRID = np.linspace(0.08, 1, 400)
_TAIL = np.polyfit(_GRID, [math.log(math.erfc(2 / t - 2) / t) + (2 / t - 2) ** 2 for t in _GRID], 10).astype(
    "float32"
)


def _log_cdf(z: Tensor) -> Tensor:
    """The log of the standard normal's CDF, in ops that LiteRT and ONNX have, and finite for any `z`."""
    x = tf.where(z < 0, -z, z) * math.sqrt(0.5)
    t = 1 / (1 + x / 2)
    log_tail = tf.math.log(t / 2) - tf.square(x) + tf.math.polyval(list(_TAIL), t)
    return tf.where(z < 0, log_tail, tf.math.log(1 - tf.exp(log_tail)))
