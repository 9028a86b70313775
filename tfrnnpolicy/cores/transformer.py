"""A causal Transformer over a sliding window, with a key/value cache for each row."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfrnnpolicy._internal import checks, tensors
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy.cores.base import Core
from tfrnnpolicy.cores.blocks import FeedForward, linear, normalize

# Adam moves a weight by about the learning rate per update; a logit must move by several units.
_BIAS_GAIN = 8.0


@keras.saving.register_keras_serializable("tfrnnpolicy")
class Transformer(Core):
    """Pre-norm attention blocks with relative positions.

    Acting and training attend to the same steps, and the cost is linear in the sequence length.

    Args:
        units: The width.
        num_layers: The number of blocks.
        num_heads: Attention heads in each block; must divide `units`.
        memory: The steps that each block attends to, the present one included.
    """

    def __init__(
        self, units: int = 64, num_layers: int = 2, num_heads: int = 4, memory: int = 32, **kwargs: Any
    ):
        super().__init__(**kwargs)
        self.units = checks.whole("units", units, "features")
        self.num_layers = checks.whole("num_layers", num_layers, "layers")
        self.num_heads = checks.whole("num_heads", num_heads, "attention heads")
        self.memory = checks.whole("memory", memory, "time steps, the present one included", 2)
        if units % num_heads:
            raise ValueError(f"`units` must be a multiple of `num_heads`, got {units} and {num_heads}.")

    def build(self, input_shape: Any) -> None:
        self.embed = linear(self.units)
        self.start = self.add_weight(
            shape=(self.units,), initializer=keras.initializers.RandomNormal(stddev=0.5)
        )
        self.blocks = [_Block(self.units, self.num_heads, self.memory) for _ in range(self.num_layers)]

    def initial_state(self, batch_size: Any) -> tuple[Tensor, ...]:
        """How many cached steps are real, `[B, 1]`; then each block's keys and values, oldest first."""
        cache = tf.zeros([batch_size, self.memory - 1, 2 * self.units])
        return (tf.zeros([batch_size, 1]), *[cache] * self.num_layers)

    def call(self, inputs: Tensor, state: Any, is_first: Tensor, mask: Tensor) -> tuple[Tensor, Any]:
        filled, *caches = state
        window = _Window(self.memory, filled, is_first & mask, mask)
        values = self.embed(tensors.merge_axes(window.pack(inputs)))
        values += tf.reshape(window.starts, [-1, 1]) * self.start
        final = [window.filled]
        for block, cache in zip(self.blocks, caches):
            values, cache = block.run(values, cache, window)
            final.append(cache)
        return window.unpack(tensors.split_axis(normalize(values), tensors.shape(mask))), tuple(final)

    def get_config(self) -> dict[str, Any]:
        names = ("units", "num_layers", "num_heads", "memory")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}


def state_bases(core: Transformer) -> list[np.ndarray]:
    """For each part of the state, orthonormal columns `[width, rank]` that span its last axis.

    A step's keys and values are one affine map of `units` numbers, so they need about half their width.
    """
    maps = [np.vstack([block.key_value.kernel, block.key_value.bias]) for block in core.blocks]
    return [np.eye(1), *(np.linalg.qr(matrix.T.astype(float))[0] for matrix in maps)]


class _Window:
    """Which step may attend to which, worked out once for all blocks.

    Real steps are first moved to the front of each row, so that distance in the array is distance in time.
    The *timeline* is the cached steps and then the window's own. Queries are cut into chunks of `memory`,
    each of which needs only its own keys and those of the chunk before.
    """

    def __init__(self, memory: int, filled: Tensor, is_first: Tensor, mask: Tensor):
        self.past, self.mask = memory - 1, mask
        self.size, self.steps = tensors.shape(mask)
        self.single = tensors.is_one(self.steps)
        self.whole = isinstance(self.steps, int) and self.steps <= memory
        self.chunk = self.steps if self.whole else memory
        self.chunks = (self.steps + self.chunk - 1) // self.chunk

        real = tf.cast(mask, tf.int32)
        self.count = tf.reduce_sum(real, 1, keepdims=True)
        if not self.single:
            self.places = tf.where(mask, tf.cumsum(real, 1), self.count + tf.cumsum(1 - real, 1)) - 1
            self.sources = tf.argsort(self.places, 1)
        self.starts = self.pack(tf.cast(is_first, tf.float32))

        # Steps are numbered by episode: 0 goes on from the cache, and -1 marks an empty cache slot.
        episodes = self.starts if self.single else tf.cumsum(self.starts, 1)
        cached = np.arange(self.past, 0, -1, dtype="float32") <= filled
        self.cached = cached & (self.starts[:, :1] < 1)
        timeline = tf.concat([tf.cast(self.cached, tf.float32) - 1, episodes], 1)
        distance = np.arange(self.chunk)[:, None] + self.past - np.arange(self.past + self.chunk)
        same = tf.equal(tf.expand_dims(self.queries(episodes), 2), tf.expand_dims(self.keys(timeline), 1))
        self.hidden = tf.expand_dims(
            tf.where(same & (distance >= 0) & (distance <= self.past), 0.0, -1e30), 1
        )
        self.kept = tf.equal(self.latest(timeline), episodes[:, -1:])
        self.filled = tf.reduce_sum(tf.cast(self.kept, tf.float32), 1, keepdims=True)

    def pack(self, values: Tensor) -> Tensor:
        return values if self.single else _permute(values, self.sources, self.places)

    def unpack(self, values: Tensor) -> Tensor:
        return values if self.single else _permute(values, self.places, self.sources)

    def queries(self, values: Tensor) -> Tensor:
        """`[B, T, ...]` to `[B * chunks, chunk, ...]`."""
        padded = tensors.resize(values, 1, self.chunks * self.chunk)
        return tf.reshape(padded, [self.size * self.chunks, self.chunk, *values.shape[2:]])

    def keys(self, timeline: Tensor) -> Tensor:
        """`[B, past + T, ...]` to `[B * chunks, past + chunk, ...]`."""
        if self.whole:
            return timeline
        return tf.concat([self.queries(timeline)[:, : self.past], self.queries(timeline[:, self.past :])], 1)

    def latest(self, timeline: Tensor) -> Tensor:
        """The last `past` real steps of the timeline."""
        if self.single:
            return tensors.where(self.mask[:, 0], timeline[:, 1:], timeline[:, :-1])
        return tf.gather(timeline, self.count + tf.range(self.past), batch_dims=1)

    def by_key(self, by_age: Tensor) -> Tensor:
        """Spreads scores `[heads, 1, memory]`, oldest first, over the keys: `[heads, chunk, keys]`."""
        if self.single:
            return by_age
        # Rows one longer than they are read back, so that each lands one column further right.
        width = self.past + self.chunk
        flat = tf.tile(tensors.resize(by_age[:, 0], 1, width + 1), [1, self.chunk])
        return tf.reshape(flat[:, : self.chunk * width], [-1, self.chunk, width])


class _Block(keras.layers.Layer):
    def __init__(self, units: int, heads: int, memory: int):
        super().__init__()
        self.units, self.heads = units, heads
        self.query, self.key_value, self.mix = linear(units, 0.5), linear(2 * units), linear(units)
        self.feed_forward = FeedForward(units)
        # Heads start with spans from the last step or two up to the whole memory.
        ages = np.abs(np.arange(memory - 1, -1, -1) - 1)
        slopes = np.geomspace(2, 0.25 / memory, heads) if heads > 1 else np.array([0.25 / memory])
        start = keras.initializers.Constant(-slopes[:, None, None] * ages / _BIAS_GAIN)
        self.age_bias = self.add_weight(shape=(heads, 1, memory), initializer=start)
        self.built = True

    def run(self, values: Tensor, cache: Tensor, window: _Window) -> tuple[Tensor, Tensor]:
        """Maps values `[B * T, units]` and a cache `[B, memory - 1, 2 * units]` to their successors."""
        leading, normalized = [window.size, window.steps], normalize(values)
        queries = tensors.split_axis(self.query(normalized), leading) * (self.units // self.heads) ** -0.5
        own = tensors.split_axis(self.key_value(normalized), leading)
        timeline = tf.concat([tensors.where(window.cached, cache, 0), own], 1)

        queries = self._by_head(window.queries(queries))
        keys, contents = map(self._by_head, tf.split(window.keys(timeline), 2, -1))
        scores = tf.matmul(queries, keys, transpose_b=True) + window.by_key(_BIAS_GAIN * self.age_bias)
        attended = tf.transpose(tf.nn.softmax(scores + window.hidden) @ contents, [0, 2, 1, 3])
        attended = tf.reshape(attended, [window.size, window.chunks * window.chunk, self.units])
        values += self.mix(tensors.merge_axes(tensors.resize(attended, 1, window.steps)))
        return self.feed_forward(values), tensors.where(window.kept, window.latest(timeline), 0)

    def _by_head(self, values: Tensor) -> Tensor:
        split = tf.reshape(values, [*tensors.shape(values)[:2], self.heads, self.units // self.heads])
        return tf.transpose(split, [0, 2, 1, 3])


def _permute(values: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
    """Reorders each row's steps. The gradient is a gather too, where TensorFlow's own would scatter."""

    @tf.custom_gradient
    def permute(values: Tensor) -> tuple[Tensor, Any]:
        return tf.gather(values, order, batch_dims=1), lambda upstream: tf.gather(
            upstream, inverse, batch_dims=1
        )

    return permute(values)
