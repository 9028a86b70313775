"""A head for actions whose later parts depend on the earlier ones."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfrnnpolicy._internal import framework, tensors
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy.distributions import ActionDistribution, Chain
from tfrnnpolicy.encoders.action_scale import ActionScale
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
            Later parts then see that item, and not its number.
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
        for name, given in (("pointers", pointers), ("mask_by", mask_by)):
            if not isinstance(given, Mapping | None):
                raise TypeError(f"`{name}`: expected a dict by the action's keys, got {given!r:.80}.")
        self.order = framework.untracked(self, _keys(order))
        self.pointers = framework.untracked(self, {str(part): key for part, key in (pointers or {}).items()})
        self.mask_by = framework.untracked(
            self, {str(part): _keys(earlier) for part, earlier in (mask_by or {}).items()}
        )

    def indexing(self, action: Spec, mask_shapes: MaskShapes) -> dict[str, list[str]]:
        """Checks the head against an action, and gives the earlier parts that index each part's mask."""
        parts = mask_tables.parts(action)
        if not parts or sorted(self.order) != sorted(parts):
            raise ValueError(
                f"`Conditional` got the order {self.order}: expected each key of a Dict or Tuple of arrays "
                f"once, and the action is {describe(action)}."
            )
        for key in self.pointers:
            if key not in parts or not parts[key].is_one_choice or parts[key].low != 0:
                raise ValueError(
                    f"`pointers` names {key!r}: expected a Discrete part that starts at 0, and the action is "
                    f"{describe(action)}."
                )
        return mask_tables.indexing(action, self.order, self.mask_by, mask_shapes)

    def create(self, spec: HeadSpec) -> None:
        assert isinstance(spec.action, Group)
        leaves = mask_tables.parts(spec.action)
        mask_by = self.indexing(spec.action, mask_tables.shapes_of(spec.action))
        self.action = spec.action
        self.hidden = spec.hidden_layers()
        self.part_layers = []
        heard = 0
        for name in self.order:
            part = _Part(leaves[name], name in self.pointers, tuple(leaves[one] for one in mask_by[name]))
            self.part_layers.append(_PartLayers(part, spec, heard))
            heard += spec.style.units if part.points else width(part.leaf)
        self.activation = keras.activations.get(spec.style.activation)

    def distribution(self, features: Features, action_mask: Tensor) -> Chain:
        context = through(self.hidden, features.flat)
        masks = {} if action_mask is None else mask_tables.by_part(self.action, action_mask)
        inputs = {}
        for name, layers in zip(self.order, self.part_layers):
            key = layers.part.key
            listed = features.lists[self.pointers[name]] if layers.part.points else None
            inputs[key] = layers.inputs(context, features.leading, listed)
            if key in masks:
                inputs[key]["mask"] = tf.cast(masks[key], tf.float32)
        parts = tuple(layers.part for layers in self.part_layers)
        return Chain(_Rule(self.action, parts, self.activation, features.action_scale), inputs)

    def get_config(self) -> dict[str, Any]:
        own = {"order": self.order, "pointers": self.pointers, "mask_by": self.mask_by}
        return {**super().get_config(), **own}


@dataclasses.dataclass(frozen=True)
class _Part:
    """One array of the action: whether it points into a list, and the parts that index its mask."""

    leaf: Leaf
    points: bool
    mask_by: tuple[Leaf, ...]

    @property
    def key(self) -> Hashable:
        return self.leaf.path[-1]


class _PartLayers(keras.layers.Layer):
    """The weights of one part, which hears `heard` features of the earlier choices."""

    def __init__(self, part: _Part, spec: HeadSpec, heard: int):
        super().__init__()
        units, leaf = spec.style.units, part.leaf
        self.part = part
        self.from_context = keras.layers.Dense(
            units, kernel_initializer=keras.initializers.Orthogonal(2**0.5)
        )
        # A choice is a single 1 among zeros, so it needs large weights to be heard beside the context.
        start = "orthogonal" if heard >= units else keras.initializers.RandomNormal(stddev=0.5)
        self.from_earlier = self.add_weight(shape=(heard, units), initializer=start) if heard else None
        self.output_layer = small_output(1 if part.points else width(leaf), use_bias=not part.points)
        self.output_layer.build((None, units))
        if part.points:
            self.to_query = self.add_weight(shape=(units, 2 * units), initializer="orthogonal")
            self.to_key = keras.layers.Dense(units, kernel_initializer="orthogonal")
        self.deviation = None if leaf.discrete else self.add_weight(shape=leaf.shape, initializer="zeros")
        self.built = True

    def inputs(
        self, context: Tensor, leading: Sequence[Any], listed: tuple[Tensor, Tensor] | None
    ) -> dict[str, Tensor]:
        """All that does not depend on the earlier choices, `[B, T, ...]`, and the weights for what does.

        The weights are read now, so that a distribution stays as it is when the policy learns.
        """
        per_step = {"context": self.from_context(context)}
        weights = {
            "from_earlier": self.from_earlier,
            "kernel": self.output_layer.kernel,
            "bias": self.output_layer.bias,
            "deviation": self.deviation,
        }
        if listed is not None:
            items, present = listed
            per_step["items"] = items
            per_step["keys"] = _on_last_axis(self.to_key, items)
            per_step["present"] = tf.cast(present, tf.float32)
            weights["to_query"] = self.to_query
        read = {name: tf.convert_to_tensor(weight) for name, weight in weights.items() if weight is not None}
        return read | {name: tensors.split_axis(values, leading) for name, values in per_step.items()}


@dataclasses.dataclass(frozen=True)
class _Rule:
    """The `Chain`'s rule. Earlier values may have axes before `[B, T]`, as samples do."""

    action: Group
    parts: tuple[_Part, ...]
    activation: Callable[[Tensor], Tensor]
    action_scale: ActionScale

    @property
    def order(self) -> list[Hashable]:
        return [part.key for part in self.parts]

    def pack(self, parts: Mapping[Hashable, Any]) -> Tree:
        return self.action.pack({key: parts[key] for key in self.action.children})

    def __call__(self, key: Hashable, inputs: Tree, earlier: dict[Hashable, Tensor]) -> ActionDistribution:
        part, own = self.parts[self.order.index(key)], inputs[key]
        leaf, hidden = part.leaf, own["context"]
        if earlier:
            heard = [
                self._heard(one, inputs[one.key], earlier[one.key]) for one in self.parts[: len(earlier)]
            ]
            hidden += _times(tf.concat(heard, -1), own["from_earlier"])
        hidden = self.activation(hidden)
        leading = tensors.shape(hidden)[:-1]
        outputs = _item_scores(own, hidden) if part.points else _times(hidden, own["kernel"]) + own["bias"]
        if not leaf.discrete:
            loc = tf.reshape(outputs, [*leading, *leaf.shape])
            return normal(leaf, loc, own["deviation"], self.action_scale)

        allowed = own.get("mask")
        if allowed is not None:
            for index in part.mask_by:
                *shape, size = tensors.shape(allowed)
                rows = tf.reshape(allowed, [*shape, width(index), size // width(index)])
                allowed = _row(rows, tf.cast(earlier[index.path[-1]], tf.int32) - index.low)
        if part.points:
            outputs, present = (_fitted(values, width(leaf)) for values in (outputs, own["present"]))
            allowed = present if allowed is None else allowed * present
        if allowed is not None:
            allowed = allowed + tf.zeros_like(outputs) > 0
        return categorical(leaf, outputs, allowed, leading)

    def _heard(self, part: _Part, own: dict[str, Tensor], value: Tensor) -> Tensor:
        """What later parts hear of one part's value, `[..., B, T, F]`."""
        leaf = part.leaf
        value = tf.cast(value, tf.int32 if leaf.discrete else tf.float32)
        if part.points:
            return _row(own["items"], value)
        leading = tensors.shape(value)[: len(value.shape) - len(leaf.shape)]
        flat = self.action_scale.features(leaf, tf.reshape(value, [-1, *leaf.shape]))
        return tensors.split_axis(flat, leading)


def _keys(given: Sequence[str | int] | str) -> list[str]:
    return [given] if isinstance(given, str) else [str(key) for key in given]


def _item_scores(own: dict[str, Tensor], hidden: Tensor) -> Tensor:
    """As `Pointer` finds them, `[..., width]`."""
    shift, gain = tf.split(tf.expand_dims(_times(hidden, own["to_query"]), -2), 2, -1)
    return tf.squeeze(_times(tf.nn.relu(own["keys"] * (1 + gain) + shift), own["kernel"]), -1)


def _on_last_axis(function: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
    """A function of matrices, on any leading axes. It exports to fewer ops so."""
    *leading, size = tensors.shape(values)
    return tensors.split_axis(function(tf.reshape(values, [-1, size])), leading)


def _times(values: Tensor, kernel: Tensor) -> Tensor:
    return _on_last_axis(lambda matrix: matrix @ kernel, values)


def _row(rows: Tensor, index: Tensor) -> Tensor:
    """Of `[..., n, F]`, the row at `index`, `[...]`; zeros where there is none."""
    picked = tf.expand_dims(index, -1) == tf.range(tensors.shape(rows)[-2])
    return tf.reduce_sum(tf.expand_dims(tf.cast(picked, tf.float32), -1) * rows, -2)


def _fitted(per_slot: Tensor, choices: int) -> Tensor:
    """From the slots of a list to the choices of the action that points into it."""
    return tensors.reshape(tensors.resize(per_slot, -1, choices), [*tensors.shape(per_slot)[:-1], choices])
