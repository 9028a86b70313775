"""A head for actions whose later parts depend on the earlier ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfrnnpolicy._internal import tensors
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy.distributions import ActionDistribution, Categorical, Chain
from tfrnnpolicy.heads.base import Features, Head, HeadSpec, small_output, through
from tfrnnpolicy.heads.independent import categorical, normal, width
from tfrnnpolicy.spaces import mask_tables
from tfrnnpolicy.spaces.spec import Group, Leaf, MaskShapes, Spec, describe


@keras.saving.register_keras_serializable("tfrnnpolicy")
class Conditional(Head):
    """Chooses the parts of a Dict or Tuple action one after another. Each sees the earlier choices.

    Args:
        order: All the action's keys, in the order in which they are chosen.
        pointers: For each Discrete part that picks an item, the key of its list or graph in the observation.
            Later parts then see that item, and not only its number.
        mask_by: For a part whose mask is a table, the earlier parts that index its first axes. It is needed
            only where their sizes do not tell.
    """

    def __init__(
        self,
        order: Sequence[str | int],
        pointers: Mapping[str | int, str] | None = None,
        mask_by: Mapping[str | int, Sequence[str | int]] | None = None,
        **kwargs: Any,
    ):
        super().__init__(**kwargs)
        config = {
            "order": list(map(str, order)),
            "pointers": {str(part): key for part, key in (pointers or {}).items()},
            "mask_by": {str(part): list(map(str, earlier)) for part, earlier in (mask_by or {}).items()},
        }
        self._config: Any = lambda: config  # a closure, so that Keras does not track and rewrap them

    @property
    def pointers(self) -> dict[str, str]:
        return dict(self._config()["pointers"])

    def settle(self, action: Spec, mask_shapes: MaskShapes | None) -> dict[str, list[str]]:
        """Checks the head against an action, and returns which parts index each mask.

        None: there are no masks.
        """
        config, parts = self._config(), mask_tables.parts(action)
        if sorted(config["order"]) != sorted(parts) or not all(
            isinstance(part, Leaf) for part in parts.values()
        ):
            raise ValueError(
                f"`Conditional` got the order {config['order']}: expected each key of a Dict or Tuple of "
                f"arrays once, and the action is {describe(action)}."
            )
        for key in self.pointers:
            part = parts.get(key)
            if not (isinstance(part, Leaf) and part.discrete and not part.shape and part.low == 0):
                raise ValueError(
                    f"`pointers` names {key!r}: expected a Discrete part of the action that starts at 0."
                )
        config["mask_by"] = mask_tables.indexing(
            action, config["order"], config["mask_by"], mask_shapes or {}
        )
        return {key: list(earlier) for key, earlier in config["mask_by"].items()}

    def create(self, spec: HeadSpec) -> None:
        assert isinstance(spec.action, Group)
        self.action = spec.action
        self.hidden = spec.hidden_layers()
        parts = mask_tables.parts(spec.action)
        self.steps = [_Step(parts[key], spec, points=key in self.pointers) for key in self._config()["order"]]

    def distribution(self, features: Features, action_mask: Tensor) -> Chain:
        config, keys = self._config(), {str(key): key for key in self.action.children}
        order = [keys[name] for name in config["order"]]
        steps = dict(zip(order, self.steps))
        context = tensors.split_axis(through(self.hidden, features.flat), features.leading)
        tables = {} if action_mask is None else mask_tables.by_part(self.action, action_mask)
        lists = {
            keys[name]: [tensors.split_axis(part, features.leading) for part in features.lists[key]]
            for name, key in self.pointers.items()
        }

        def part(key: Any, earlier: dict[Any, Tensor]) -> ActionDistribution:
            told = [steps[one].told(value, features, lists.get(one)) for one, value in earlier.items()]
            # Earlier values may have leading axes of their own, as samples do.
            spread = context + tf.zeros_like(told[-1][..., :1]) if told else context
            allowed = tables.get(key)
            for one in map(keys.__getitem__, config["mask_by"][str(key)] if allowed is not None else ()):
                allowed = _row(allowed, earlier[one] - steps[one].leaf.low, width(steps[one].leaf))
            return steps[key].distribution(tf.concat([spread, *told], -1), allowed, features, lists.get(key))

        return Chain(
            part, order, lambda parts: self.action.pack({key: parts[key] for key in self.action.children})
        )

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **self._config()}


class _Step(keras.layers.Layer):
    """The layers of one part."""

    def __init__(self, leaf: Spec, spec: HeadSpec, *, points: bool):
        super().__init__()
        assert isinstance(leaf, Leaf)
        self.leaf = leaf
        self.hidden = spec.style.dense()
        self.query = (
            keras.layers.Dense(2 * spec.style.units, kernel_initializer="orthogonal") if points else None
        )
        self.key = keras.layers.Dense(spec.style.units, kernel_initializer="orthogonal") if points else None
        self.output_layer = small_output(1 if points else width(leaf))
        self.deviation = None if leaf.discrete else self.add_weight(shape=leaf.shape, initializer="zeros")
        self.built = True

    def told(self, value: Tensor, features: Features, listed: Sequence[Tensor] | None) -> Tensor:
        """What later parts hear of this one's value, `[..., B, T, F]`."""
        leading = tensors.shape(value)[: len(value.shape) - len(self.leaf.shape)]
        if listed is None:
            flat = features.action_scale.features(self.leaf, tf.reshape(value, [-1, *self.leaf.shape]))
            return tensors.split_axis(flat, leading)
        items = listed[0]
        picked = tf.expand_dims(value, -1) == tf.range(tensors.shape(items)[-2], dtype=value.dtype)
        return tf.reduce_sum(tf.cast(picked, tf.float32)[..., None] * items, -2)

    def distribution(
        self, seen: Tensor, allowed: Tensor, features: Features, listed: Sequence[Tensor] | None
    ) -> ActionDistribution:
        leading, hidden = tensors.shape(seen)[:-1], _applied(self.hidden, seen)
        if listed is None:
            outputs = _applied(self.output_layer, hidden)
        else:
            items, present = listed
            shift, gain = tf.split(tf.expand_dims(_applied(self.query, hidden), -2), 2, -1)
            scores = _applied(self.output_layer, tf.nn.relu(_applied(self.key, items) * (1 + gain) + shift))[
                ..., 0
            ]
            count = width(self.leaf)
            outputs = tensors.reshape(tensors.resize(scores, -1, count), [*leading, count])
            inside = tf.range(count) < tf.reduce_sum(tf.cast(present, tf.int32), -1, keepdims=True)
            allowed = inside if allowed is None else allowed & inside
        if not self.leaf.discrete:
            return normal(
                self.leaf,
                tf.reshape(outputs, [*leading, *self.leaf.shape]),
                self.deviation,
                features.action_scale,
            )
        if allowed is not None:
            allowed = tf.cast(allowed, tf.float32) + tf.zeros_like(outputs) > 0
        return (
            categorical(self.leaf, outputs, allowed, leading)
            if self.leaf.shape
            else Categorical(outputs, allowed, self.leaf.low)
        )


def _applied(layer: keras.layers.Dense, values: Tensor) -> Tensor:
    """On any leading axes. A dense layer exports to fewer ops on a matrix."""
    *leading, size = tensors.shape(values)
    return tf.reshape(layer(tf.reshape(values, [-1, size])), [*leading, layer.units])


def _row(table: Tensor, index: Tensor, rows: int) -> Tensor:
    """Row `index`, `[..., B, T]`, of a flat table `[..., B, T, rows * width]`."""
    *leading, size = tensors.shape(table)
    shaped = tf.reshape(tf.cast(table, tf.float32), [*leading, rows, size // rows])
    picked = tf.cast(tf.expand_dims(index, -1) == tf.range(rows, dtype=index.dtype), tf.float32)
    return tf.reduce_sum(shaped * picked[..., None], -2) > 0
