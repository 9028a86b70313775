"""An optimiser that learns memory tasks in far fewer updates than Adam does."""

from __future__ import annotations

import math

import keras
import tensorflow as tf

from tfrnnpolicy._internal import framework
from tfrnnpolicy._internal.tensors import Tensor

# Each Newton-Schulz step maps a singular value x to a x + b x^3 + c x^5. Three bring most of them near 1.
_STEPS = ((4.08, -6.89, 2.93), (3.95, -6.3, 2.64), (3.44, -4.775, 2.03))
# A matrix with a shorter side has few directions to even out.
_LEAST_SIDE = 16
# The root mean square of a step over the learning rate, about as in Adam.
_STEP_SIZE = 0.3


@keras.saving.register_keras_serializable("tfrnnpolicy")
class Muon(keras.optimizers.Adam):
    """Muon (Jordan et al. 2024) for matrices, whose momentum it makes orthogonal, and Adam for the rest.

    Unlike `keras.optimizers.Muon` it has Adam's arguments and variables, so either loads the other's weights.
    """

    def update_step(self, gradient: Tensor, variable: keras.Variable, learning_rate: Tensor) -> None:
        if len(variable.shape) != 2 or min(variable.shape) < _LEAST_SIDE:
            super().update_step(gradient, variable, learning_rate)
            return
        gradient = tf.cast(tf.convert_to_tensor(gradient), variable.dtype)  # an embedding's is sparse
        momentum = framework.momentum_of(self, variable)
        latest = self.beta_1 * momentum + (1 - self.beta_1) * gradient
        self.assign(momentum, latest)
        direction = _orthogonalized(self.beta_1 * latest + (1 - self.beta_1) * gradient)
        size = tf.cast(learning_rate, variable.dtype) * _STEP_SIZE * math.sqrt(max(variable.shape))
        self.assign_sub(variable, size * direction)


def _orthogonalized(matrix: Tensor) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:
        return tf.transpose(_orthogonalized(tf.transpose(matrix)))
    matrix /= tf.norm(matrix) + 1e-12
    for first, third, fifth in _STEPS:
        gram = tf.matmul(matrix, matrix, transpose_b=True)
        matrix = first * matrix + (third * gram + fifth * gram @ gram) @ matrix
    return matrix
