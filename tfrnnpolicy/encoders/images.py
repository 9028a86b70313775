"""Which Boxes are pictures, and their encoder."""

from __future__ import annotations

import keras
import numpy as np
import tensorflow as tf

from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy.encoders.base import Encoder, Style
from tfrnnpolicy.spaces.spec import Leaf

# A Box of rank 2 or 4 with a shorter side is taken for a table.
LEAST_FRAME_SIDE = 16


def picture_axes(leaf: Leaf, convolve_frames: bool) -> tuple[int, int] | None:
    """The axes of height and width, if a Box is a picture. Its other axes are channels.

    Any Box of rank 3 is one. With `convolve_frames`, so are a grey frame and a stack of coloured ones.
    """
    shape, rank = leaf.shape, len(leaf.shape)
    if leaf.discrete or rank not in (2, 3, 4):
        return None
    channels_first = rank == 2 or shape[-3] <= 4 < shape[-1]
    axes = (rank - 2, rank - 1) if channels_first else (rank - 3, rank - 2)
    if rank == 3 or (convolve_frames and min(shape[axis] for axis in axes) >= LEAST_FRAME_SIDE):
        return axes
    return None


def has_many_channels_first(leaf: Leaf) -> bool:
    """Whether a Box that is read as `[height, width, channels]` looks more like stacked colour frames."""
    if len(leaf.shape) != 3 or picture_axes(leaf, False) != (0, 1):
        return False
    return leaf.shape[0] < min(leaf.shape[1:]) >= LEAST_FRAME_SIDE


class ImageEncoder(Encoder):
    """Strided convolutions down to at most 8 x 8; a small grid keeps its resolution."""

    def __init__(self, leaf: Leaf, axes: tuple[int, int], style: Style):
        super().__init__()
        channels = [axis for axis in range(len(leaf.shape)) if axis not in axes]
        self.order = [0, *(axis + 1 for axis in (*axes, *channels))]
        height, width = (leaf.shape[axis] for axis in axes)
        self.picture_shape = [height, width, leaf.size // (height * width)]
        side = max(height, width)
        strides = [4] if side > 48 else []
        while side / np.prod(strides) > 8:
            strides.append(2)
        self.convolutions = [
            keras.layers.Conv2D(
                filters=32 if index else 16,
                kernel_size=2 * stride,
                strides=stride,
                padding="same",
                data_format="channels_last",
                activation="relu",
                kernel_initializer="he_normal",
            )
            for index, stride in enumerate(strides or [1])
        ]
        self.output_layer = style.dense()

    def encode(self, raw: Tree, scaled: Tree, real: Tensor) -> Tensor:
        values = scaled if self.order == sorted(self.order) else tf.transpose(scaled, list(self.order))
        values = tf.reshape(values, [-1, *self.picture_shape])
        for convolution in self.convolutions:
            is_grid = convolution.built and convolution.strides == (1, 1)
            values = _as_product(convolution, values) if is_grid else convolution(values)
        return self.output_layer(tf.reshape(values, [-1, values.shape[1:].num_elements()]))


def _as_product(convolution: keras.layers.Conv2D, grid: Tensor) -> Tensor:
    """A 2 x 2 convolution of a small grid as one matmul, which keeps the whole model fast under XLA."""
    _, height, width, channels = grid.shape
    padded = tf.pad(grid, [[0, 0], [0, 1], [0, 1], [0, 0]])
    patches = [padded[:, row : row + height, column : column + width] for row in (0, 1) for column in (0, 1)]
    products = tf.reshape(tf.concat(patches, -1), [-1, 4 * channels]) @ tf.reshape(
        convolution.kernel, [4 * channels, -1]
    )
    return tf.reshape(tf.nn.relu(products + convolution.bias), [-1, height, width, convolution.filters])
