"""An encoder with a memory: the part that a policy's actor and every critic have in common."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import keras
import tensorflow as tf

from tfrnnpolicy import tensors
from tfrnnpolicy.encoders.layers import ItemEncoder, Style, action_features, encoder_for
from tfrnnpolicy.encoders.normalizer import Normalizer
from tfrnnpolicy.heads import Features
from tfrnnpolicy.spaces import trees
from tfrnnpolicy.spaces.interface import REWARD, Interface
from tfrnnpolicy.spaces.spec import MASK_KEY, Group, Items, Spec, leaves, walk
from tfrnnpolicy.tensors import Tensor


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """Everything that a tower and its heads are built from, apart from their layers."""

    interface: Interface
    style: Style
    encoder_units: list[int]
    head_units: list[int]
    shortcut: bool


class Tower(keras.layers.Layer):
    """Encodes gated steps and passes them through a core. Its state is one float32 tensor, `[B, state_size]`.

    Args:
        blueprint: The policy's settings.
        spec: The part of the observation that this tower sees.
        core: A core, or None for no memory.
        encoder: A user's layer, a dict of them by key, or None.
        points: Whether to encode the items that a pointer picks from.
    """

    def __init__(self, blueprint: Blueprint, spec: Spec, core: Any, encoder: Any, *, points: bool, name: str):
        super().__init__(name=name)
        self.blueprint, self.spec, self.core = blueprint, spec, core
        interface, style = blueprint.interface, blueprint.style
        self.whole = encoder is not None and not isinstance(encoder, Mapping)
        custom = _by_node(encoder, interface.observation)
        self.encoder = encoder_for(spec, style, custom) if leaves(spec) or self.whole else None
        points = points and interface.pointer is not None
        self.item_encoder = ItemEncoder(interface.pointed(spec), style, custom) if points else None
        self.hidden = [style.dense(units) for units in blueprint.encoder_units]
        parts = [] if core is None else tf.nest.flatten(core.initial_state(2))
        if not all(tf.is_tensor(part) and part.shape[:1] == [2] for part in parts):
            raise ValueError(
                f"`core.initial_state(2)` gave {parts!r:.200}: expected tensors of shape [2, ...]."
            )
        self.state_size = sum(part.shape[1:].num_elements() for part in parts)
        self.built = True

    def initial_state(self, batch_size: Any) -> list[Tensor]:
        """The columns of the initial state, each `[B, n]`."""
        return [] if self.core is None else _columns(self.core.initial_state(batch_size))

    def run(
        self, batch: Mapping[str, Any], normalizer: Normalizer, state: Tensor
    ) -> tuple[Features, list[Tensor]]:
        """Maps a gated batch `[B, T, ...]` and a state to features, and the columns of the next state."""
        interface, leading = self.blueprint.interface, tensors.shape(batch["mask"])
        raw = trees.map_tree(tensors.merge_axes, _visible(self.spec, batch["observations"]))
        scaled = normalizer.scale(self.spec, raw)
        values = tf.concat(self._inputs(batch, raw, scaled, normalizer), -1)
        for layer in self.hidden:
            values = layer(values)
        columns = []
        if self.core is not None:
            inputs, before = tensors.split_axis(values, leading), self._unpacked(state)
            outputs, after = self.core(inputs, before, batch["is_first"], batch["mask"])
            outputs, columns = tensors.merge_axes(outputs), _columns(after)
            if sum(column.shape[1] for column in columns) != self.state_size:
                raise ValueError(
                    f"{type(self.core).__name__} returned a state of shapes {_shapes(after)}: expected those "
                    f"of the state it was given, {_shapes(before)}."
                )
            values = tf.concat([outputs, values], -1) if self.blueprint.shortcut else outputs
        if self.item_encoder is None:
            return Features(values, leading), columns
        items, present = self.item_encoder.encode(interface.pointed(raw), interface.pointed(scaled))
        return Features(values, leading, items, present), columns

    def _inputs(
        self, batch: Mapping[str, Any], raw: Any, scaled: Any, normalizer: Normalizer
    ) -> list[Tensor]:
        interface, inputs = self.blueprint.interface, []
        if interface.mask_in_observation:
            allowed = tf.cast(tensors.merge_axes(batch["action_mask"]), tf.float32)
            if self.whole:
                raw = {**raw, MASK_KEY: allowed}
            elif interface.pointer is None:
                inputs.append(allowed)
        if self.encoder is not None:
            inputs.append(self.encoder.encode(raw, scaled))
        history: list[Tensor] = []
        if interface.previous_action:
            action = trees.map_tree(tensors.merge_axes, batch["previous_action"])
            trees.map_leaves(
                lambda leaf, x: history.append(action_features(leaf, x)), interface.action, action
            )
        if interface.previous_reward:
            history.append(normalizer.scale(REWARD, tf.reshape(batch["previous_reward"], [-1, 1])))
        if history:
            inputs.append(tf.where(tf.reshape(batch["is_first"], [-1, 1]), 0.0, tf.concat(history, -1)))
        return inputs

    def _unpacked(self, state: Tensor) -> Any:
        with tf.init_scope():
            like = self.core.initial_state(1)
        parts = tf.nest.flatten(like)
        columns = tf.split(state, [part.shape.num_elements() for part in parts], 1)
        shaped = [
            tf.cast(tf.reshape(c, [-1, *part.shape[1:]]), part.dtype) for c, part in zip(columns, parts)
        ]
        return tf.nest.pack_sequence_as(like, shaped)


def clone(layers: Any) -> Any:
    """Layers of the same configuration with new weights: of one layer, a dict of them, or None."""
    if isinstance(layers, Mapping):
        return {key: clone(layer) for key, layer in layers.items()}
    if layers is None:
        return None
    inner = {type(layer).__name__: type(layer) for layer in layers._flatten_layers()}
    try:
        # While `load_model` runs, Keras makes all copies of a layer one object, but only on that thread.
        with ThreadPoolExecutor(1) as thread:
            config = thread.submit(keras.saving.serialize_keras_object, layers).result()
        # Safe mode guards against files; this config comes from a live layer.
        return keras.saving.deserialize_keras_object(config, inner, safe_mode=False)
    except (NotImplementedError, TypeError, ValueError) as error:
        raise ValueError(
            f"A critic needs its own copy of the layer {layers.name!r}, which could not be rebuilt from its "
            f"config. Give it a `get_config` that returns its constructor's arguments. ({error})"
        ) from error


def _columns(state: Any) -> list[Tensor]:
    parts = tf.nest.flatten(state)
    return [tf.reshape(tf.cast(part, tf.float32), [-1, part.shape[1:].num_elements()]) for part in parts]


def _shapes(state: Any) -> list[Any]:
    return [part.shape.as_list() for part in tf.nest.flatten(state)]


def _visible(spec: Spec, value: Any) -> Any:
    """`value` without the keys that `spec` lacks."""
    if isinstance(spec, Group):
        return spec.pack({key: _visible(child, value[key]) for key, child in spec.children.items()})
    if isinstance(spec, Items):
        return trees.Padded(_visible(spec.element, value.values), value.lengths)
    return value


def _by_node(encoder: Any, spec: Spec) -> dict[str, Any]:
    if encoder is None:
        return {}
    given = encoder if isinstance(encoder, Mapping) else {"": encoder}
    known = [node.name.partition("/")[2] for node in walk(spec)]
    for key, layer in given.items():
        if str(key) not in known:
            raise ValueError(f"`encoder` names {key!r}: expected one of the observation's keys, {known[1:]}.")
        if not isinstance(layer, keras.layers.Layer):
            raise TypeError(
                f"`encoder`: expected a Keras layer or a dict of them, got {layer!r}. "
                "To leave a key out, use `ignore_keys=`."
            )
    return {f"observation/{key}".rstrip("/"): layer for key, layer in given.items()}
