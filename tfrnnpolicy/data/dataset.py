"""Windows as a `tf.data.Dataset`, for users who write their own training loop."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from tfrnnpolicy._internal import lists, trees
from tfrnnpolicy._internal.trees import Padded, Tree
from tfrnnpolicy.data.batch import BURN_IN_STEPS, Arrays
from tfrnnpolicy.data.windows import Windows


def make_dataset(windows: Windows, batch_size: int, shuffle: bool, seed: int | None) -> Any:
    """One pass over all windows for each iteration, in a new order each time if `shuffle`."""
    import tensorflow as tf  # Reading and checking logs does not need it.

    rng = np.random.default_rng(seed)

    def batch_of(rows: np.ndarray) -> Arrays:
        batch = lists.padded(windows.batch(rows))
        if windows.burn_in:
            batch[BURN_IN_STEPS] = batch["loss_mask"].argmax(1).astype(np.int32)
        return batch

    def batches() -> Iterator[Arrays]:
        order = rng.permutation(len(windows)) if shuffle else np.arange(len(windows))
        for start in range(0, len(order), batch_size):
            yield batch_of(order[start : start + batch_size])

    def signature(tree: Tree, leading: tuple[int | None, ...]) -> Tree:
        if isinstance(tree, Padded):
            return Padded(signature(tree.values, (*leading, None)), signature(tree.lengths, leading))
        if isinstance(tree, dict):
            return {key: signature(part, leading) for key, part in tree.items()}
        if isinstance(tree, tuple):
            return tuple(signature(part, leading) for part in tree)
        return tf.TensorSpec((*leading, *tree.shape[len(leading) :])[: tree.ndim], tree.dtype)

    example = batch_of(np.zeros(1, int))
    specs = signature(example, (None, example["mask"].shape[1]))
    # The generator yields flat tuples, which TensorFlow converts the same way whatever the nesting.
    dataset = tf.data.Dataset.from_generator(
        lambda: (tuple(trees.flatten(batch)) for batch in batches()),
        output_signature=tuple(trees.flatten(specs)),
    )
    nested = dataset.map(tf.autograph.experimental.do_not_convert(lambda *flat: trees.unflatten(specs, flat)))
    return nested.apply(tf.data.experimental.assert_cardinality(-(-len(windows) // batch_size)))
