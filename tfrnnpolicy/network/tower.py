"""An encoder with a memory: the part that a policy's actor and every critic have in common."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from tfrnnpolicy._internal import framework, tensors, trees
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy.encoders.action_scale import ActionRanges
from tfrnnpolicy.encoders.base import Style
from tfrnnpolicy.encoders.nested import EncodedItems, SetEncoder, encoder_for, items_encoder_for
from tfrnnpolicy.encoders.normalizer import Normalizer
from tfrnnpolicy.encoders.user import Encoded, UserEncoder
from tfrnnpolicy.heads import Features, HeadSpec
from tfrnnpolicy.network import copies
from tfrnnpolicy.network.added_actions import AddedActions
from tfrnnpolicy.spaces import dense
from tfrnnpolicy.spaces.interface import REWARD, Interface
from tfrnnpolicy.spaces.spec import Graph, Group, Items, Spec, leaves, walk

# A user's layer for the whole observation, a dict of them by key, or None.
Encoders: TypeAlias = keras.layers.Layer | Mapping[str, keras.layers.Layer] | None


@dataclasses.dataclass(frozen=True)
class Architecture:
    """The options of `Policy` that its layers are built from."""

    interface: Interface
    style: Style
    encoder_units: list[int]
    head_units: list[int]
    shortcut: bool
    shared_memory: bool
    normalize_observations: bool
    action_ranges: ActionRanges

    def head_spec(self) -> HeadSpec:
        return HeadSpec(self.interface.action_space, self.interface.action, self.head_units, self.style)


class Tower(keras.layers.Layer):
    """Encodes gated steps and passes them through a core. Its state is one float32 tensor, `[B, state_size]`.

    Args:
        architecture: The policy's options.
        spec: The part of the observation that this tower sees.
        core: A core, or None for no memory.
        encoder: A user's layer, a dict of them by key, or None.
        points: Whether to encode the items that a pointer picks from.
    """

    def __init__(
        self,
        architecture: Architecture,
        spec: Spec,
        core: keras.layers.Layer | None,
        encoder: Encoders,
        *,
        points: bool,
        name: str,
    ):
        super().__init__(name=name)
        interface, style = architecture.interface, architecture.style
        self.architecture = architecture
        self.spec = spec
        self.core = core
        self.sees_actions = interface.previous_action
        self.whole = encoder is not None and not isinstance(encoder, Mapping)
        custom = self.named_encoders(encoder)
        self.encoder = encoder_for(spec, style, custom) if leaves(spec) or self.whole else None
        self.item_encoder = None
        self.list_encoders = []
        pointed = [interface.holder(spec, key) for key in interface.lists_pointed_at] if points else []
        if pointed and interface.pointer is not None and isinstance(pointed[0], Items):
            # Stored policies give such a pointer an encoder apart from the one that pools the list.
            self.item_encoder = items_encoder_for(pointed[0], style, custom)
        else:
            inside = framework.sublayers(self.encoder) if pointed else []
            # In reverse, so that of a list of lists the outer one stays.
            pooled = {one.key: one.items for one in reversed(inside) if isinstance(one, SetEncoder)}
            self.list_encoders = [
                pooled[part.name] if part.name in pooled else items_encoder_for(part, style, custom)
                for part in pointed
            ]
        self.added_actions: AddedActions | None = None
        self.hidden = [style.dense(units) for units in architecture.encoder_units]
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

    def named_encoders(self, encoder: Encoders) -> dict[str, keras.layers.Layer]:
        """What a user gave as `encoder`, by the name of the node that each layer encodes."""
        return _by_node(encoder, self.architecture.interface.observation)

    def user_encoders(self) -> list[UserEncoder]:
        return [layer for layer in framework.sublayers(self) if isinstance(layer, UserEncoder)]

    def step_encoders(self) -> list[UserEncoder]:
        """The users' encoders that are run once for each step, and not on each item of a list."""
        names = _outside_lists(self.spec)
        inside = framework.sublayers(self.encoder) if self.encoder is not None else []
        return [one for one in inside if isinstance(one, UserEncoder) and one.key in names]

    def features_of(self, encoder: UserEncoder, batch: Mapping[str, Tree]) -> Tensor:
        """What one of `step_encoders` makes of a gated batch, `[B * T, F]`."""
        raw = self._with_mask(batch, self._observations(batch))
        for key in _outside_lists(self.spec)[encoder.key]:
            raw = raw[key]
        return encoder.encode(raw, None, None)

    def start_from(self, core: keras.layers.Layer | None, encoders: Mapping[str, keras.layers.Layer]) -> None:
        """Makes this tower's copies of users' layers compute what these originals do.

        What a core learns stays independent, so that two critics err differently.
        """
        if core is not None:
            copies.copy_state(core, self.core, trained_too=False)
        for encoder in self.user_encoders():
            original = encoders.get(encoder.key)
            if original is not None and original.built:
                copies.copy_state(original, encoder.layer, trained_too=True)
                copies.check_copy(original, encoder)

    def follow(self, original: Tower, *, values: bool) -> None:
        """Freezes what has since been frozen in another tower; with `values`, takes over its frozen state."""
        theirs = {encoder.key: encoder.layer for encoder in original.user_encoders()}
        pairs = [(theirs[ours.key], ours.layer) for ours in self.user_encoders() if ours.key in theirs]
        if self.core is not None:
            pairs.append((original.core, self.core))
        for layer, copy in pairs:
            if values:
                copies.copy_state(layer, copy, trained_too=False)
            if self.trainable:
                copies.copy_trainability(layer, copy)

    def run(
        self, batch: Mapping[str, Tree], normalizer: Normalizer, state: Tensor, *, acting: bool = False
    ) -> tuple[Features, list[Tensor]]:
        """Maps a gated batch `[B, T, ...]` and a state to features, and the columns of the next state."""
        interface, leading = self.architecture.interface, tensors.shape(batch["mask"])
        real = None if acting else tf.reshape(batch["mask"], [-1])
        raw = self._observations(batch)
        scaled = normalizer.scale(self.spec, raw)
        encoders = self.list_encoders if self.item_encoder is None else [self.item_encoder]
        lists: dict[Any, EncodedItems] = {
            key: encoder.encode(interface.holder(raw, key), interface.holder(scaled, key), real)
            for key, encoder in zip(interface.lists_pointed_at, encoders)
        }
        if self.list_encoders:
            for key in lists:
                # What is pointed at is also what is pooled, so it is encoded only once.
                scaled = _replaced(scaled, interface.list_paths[key], lists[key])
        observed = self._observation_features(batch, raw, scaled, real)
        values = tf.concat([*observed, *self._history_features(batch, normalizer)], -1)
        for layer in self.hidden:
            values = layer(values)
        if self.added_actions is not None and "previous_action" in batch:
            values += self.added_actions.projected(self.previous_action_features(batch, normalizer))
        columns = []
        if self.core is not None:
            inputs, before = tensors.split_axis(values, leading), _unpacked(self.core, state)
            outputs, after = self.core(inputs, before, batch["is_first"], batch["mask"])
            outputs, columns = tensors.merge_axes(outputs), _columns(after)
            if sum(column.shape[1] for column in columns) != self.state_size:
                raise ValueError(
                    f"{type(self.core).__name__} returned a state of shapes {_shapes(after)}: expected those "
                    f"of the state it was given, {_shapes(before)}."
                )
            values = tf.concat([outputs, values], -1) if self.architecture.shortcut else outputs
        items, present = lists.get(interface.pointer, (None, None))
        return Features(values, leading, normalizer.action_scale, items, present, lists), columns

    def previous_action_features(self, batch: Mapping[str, Tree], normalizer: Normalizer) -> Tensor:
        """`[B * T, F]`; zeros at an episode's start."""
        action = trees.map_tree(tensors.merge_axes, batch["previous_action"])
        parts = dense.map_leaves(normalizer.action_scale.features, self.architecture.interface.action, action)
        return _zero_at_starts(batch, tf.concat(trees.flatten(parts), -1))

    def _observations(self, batch: Mapping[str, Tree]) -> Tree:
        return trees.map_tree(tensors.merge_axes, _visible(self.spec, batch["observations"]))

    def _with_mask(self, batch: Mapping[str, Tree], raw: Tree) -> Tree:
        """A user's encoder of the whole observation sees the mask in it too."""
        interface = self.architecture.interface
        if not (self.whole and interface.mask_in_observation):
            return raw
        return {**raw, interface.mask_key: _allowed(batch)}

    def _observation_features(
        self, batch: Mapping[str, Tree], raw: Tree, scaled: Tree, real: Tensor
    ) -> list[Tensor]:
        interface = self.architecture.interface
        features = []
        if interface.mask_in_observation and not self.whole and not interface.lists_pointed_at:
            features.append(_allowed(batch))
        if "encoded" in batch:
            for encoder in self.step_encoders():
                known = (
                    None if encoder.layer.trainable_weights else batch["encoded"].get(encoder.fingerprint())
                )
                if known is not None:
                    path = _outside_lists(self.spec)[encoder.key]
                    scaled = _replaced(scaled, path, Encoded(tensors.merge_axes(known)))
        if self.encoder is not None:
            features.append(self.encoder.encode(self._with_mask(batch, raw), scaled, real))
        return features

    def _history_features(self, batch: Mapping[str, Tree], normalizer: Normalizer) -> list[Tensor]:
        """The previous action and reward, if they are inputs; zeros at an episode's start."""
        history = [self.previous_action_features(batch, normalizer)] if self.sees_actions else []
        if self.architecture.interface.previous_reward:
            reward = normalizer.scale(REWARD, tf.reshape(batch["previous_reward"], [-1, 1]))
            history.append(_zero_at_starts(batch, reward))
        return history


def _zero_at_starts(batch: Mapping[str, Tree], features: Tensor) -> Tensor:
    return tf.where(tf.reshape(batch["is_first"], [-1, 1]), 0.0, features)


def _allowed(batch: Mapping[str, Tree]) -> Tensor:
    return tf.cast(tensors.merge_axes(batch["action_mask"]), tf.float32)


def _outside_lists(spec: Spec, path: tuple[Any, ...] = ()) -> dict[str, tuple[Any, ...]]:
    """The keys that lead to each node that is not inside a list, by the node's name."""
    found = {spec.name: path}
    if type(spec) is Group:
        for key, child in spec.children.items():
            found |= _outside_lists(child, (*path, key))
    return found


def _replaced(tree: Tree, path: tuple[Any, ...], value: Tree) -> Tree:
    if not path:
        return value
    parts = dict(tree) if isinstance(tree, dict) else dict(enumerate(tree))
    return parts | {path[0]: _replaced(parts[path[0]], path[1:], value)}


def _unpacked(core: keras.layers.Layer, state: Tensor) -> Tree:
    with tf.init_scope():
        like = core.initial_state(1)
    parts = tf.nest.flatten(like)
    columns = tf.split(state, [part.shape.num_elements() for part in parts], 1)
    shaped = [tf.cast(tf.reshape(c, [-1, *part.shape[1:]]), part.dtype) for c, part in zip(columns, parts)]
    return tf.nest.pack_sequence_as(like, shaped)


def _columns(state: Tree) -> list[Tensor]:
    parts = tf.nest.flatten(state)
    return [tf.reshape(tf.cast(part, tf.float32), [-1, part.shape[1:].num_elements()]) for part in parts]


def _shapes(state: Tree) -> list[Any]:
    return [part.shape.as_list() for part in tf.nest.flatten(state)]


def _visible(spec: Spec, value: Tree) -> Tree:
    """`value` without the keys that `spec` lacks."""
    if isinstance(spec, Group):
        return spec.pack({key: _visible(child, value[key]) for key, child in spec.children.items()})
    if isinstance(spec, Items):
        return trees.Padded(_visible(spec.element, value.values), value.lengths)
    return value


def _by_node(encoder: Encoders, spec: Spec) -> dict[str, keras.layers.Layer]:
    if encoder is None:
        return {}
    given = encoder if isinstance(encoder, Mapping) else {"": encoder}
    links = [node.children["edge_links"].name for node in walk(spec) if isinstance(node, Graph)]
    known = [node.name.partition("/")[2] for node in walk(spec) if node.name not in links]
    for key, layer in given.items():
        if str(key) not in known:
            raise ValueError(f"`encoder` names {key!r}: expected one of the observation's keys, {known[1:]}.")
        if not isinstance(layer, keras.layers.Layer):
            raise TypeError(
                f"`encoder`: expected a Keras layer or a dict of them, got {layer!r}. "
                "To leave a key out, use `ignore_keys=`."
            )
    return {f"observation/{key}".rstrip("/"): layer for key, layer in given.items()}
