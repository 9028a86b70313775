"""Uniform noise that depends on each row's own seed and on nothing else."""

from __future__ import annotations

import tensorflow as tf

from tfrnnpolicy._internal.tensors import Tensor

_LOW_BITS = 0xFFFFFFFF


def row_noise(seeds: Tensor, size: int) -> Tensor:
    """Hashes `seeds`, int32 `[B, 2]`, into uniform numbers in (0, 1), `[B, size]`.

    TensorFlow's stateless generators take one seed for the whole batch, and mapping them over rows is slow.
    """
    words = tf.cast(seeds, tf.int64) & _LOW_BITS
    columns = _mix(tf.range(1, size + 1, dtype=tf.int64))
    bits = _mix(_mix(_mix(words[:, :1] ^ 0x9E3779B9) ^ columns) ^ _mix(words[:, 1:] ^ 0x7F4A7C15))
    return (tf.cast(tf.bitwise.right_shift(bits, 9), tf.float32) + 0.5) * 2.0**-23


def _mix(word: Tensor) -> Tensor:
    # A 32-bit xorshift-multiply permutation; the factors are below 2**31, so that int64 cannot overflow.
    for shift, factor in ((16, 0x21F0AAAD), (15, 0x735A2D97)):
        word = ((word ^ tf.bitwise.right_shift(word, shift)) * factor) & _LOW_BITS
    return word ^ tf.bitwise.right_shift(word, 15)
