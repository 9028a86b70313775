"""A policy's options: their checks, their warnings and their stored form."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import gymnasium as gym
import keras
import numpy as np

from tfrnnpolicy._internal import checks
from tfrnnpolicy.encoders.base import MESSAGE_ROUNDS
from tfrnnpolicy.encoders.images import LEAST_FRAME_SIDE, has_many_channels_first, picture_axes
from tfrnnpolicy.heads import Conditional, Head, Independent, Pointer
from tfrnnpolicy.network.network import Network
from tfrnnpolicy.spaces.serialize import sample_to_json, space_from_json, space_to_json
from tfrnnpolicy.spaces.spec import Graph, Items, MaskShapes, action_spec, leaves, walk

_LAYERS = ("core", "encoder", "action_head")


def keys(given: Sequence[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


def widths(name: str, given: Sequence[int] | int | None, units: int) -> list[int]:
    if given is None:
        return [units]
    listed = [given] if isinstance(given, int) else given
    return [checks.whole(name, width, "the features of each layer") for width in listed]


def head(action_head: Head | None, pointer: str | None) -> Head:
    if action_head is None:
        return Independent(name="action_head") if pointer is None else Pointer(pointer, name="action_head")
    if not isinstance(action_head, Head):
        raise TypeError(f"`action_head`: expected a `tfrnnpolicy.heads.Head`, got {action_head!r:.80}.")
    if pointer is not None:
        raise ValueError("`pointer` is short for an `action_head`, and both were given. Pass only one.")
    return action_head


def conditions(
    head: Head, action_space: gym.Space[Any], mask_shapes: MaskShapes | None, *, masked: bool
) -> dict[str, Any]:
    """What an `Interface` must know of an action whose parts are chosen in turn."""
    if not masked and (mask_shapes or (isinstance(head, Conditional) and head.mask_by)):
        raise ValueError(
            f"`{'mask_shapes' if mask_shapes else 'mask_by'}` describes action masks, and the policy takes "
            "none. Pass `masked_actions=True`, or leave it out."
        )
    if isinstance(head, Conditional):
        mask_by = head.indexing(action_spec(action_space), mask_shapes or {})
        return {"mask_by": mask_by, "pointers": dict(head.pointers)}
    if mask_shapes:
        raise ValueError(
            f"The masks of {list(mask_shapes)} are tables by other choices, which only a conditional head "
            "can obey. Pass `action_head=trp.heads.Conditional([...])`, with the action's keys in order."
        )
    return {}


def option_warnings(net: Network, convolve_frames: bool | None, *, masks_were_stated: bool) -> Iterator[str]:
    """A sentence for each part of the observation that is probably not meant to be treated as it will be."""
    for key in [] if masks_were_stated else net.interface.likely_mask_keys():
        yield (
            f"The observation's key {key!r} looks like an action mask, but only 'action_mask' is taken for "
            f"one, so illegal actions may be chosen. Pass `mask_key={key!r}` to obey it, or "
            "`masked_actions=False` if it is none."
        )
    style, nodes = net.architecture.style, list(walk(net.interface.observation))
    if style.item_attention and not any(isinstance(node, Items) for node in nodes):
        yield "`item_attention` has no effect: the observation holds no Sequence and no Graph."
    if style.message_rounds != MESSAGE_ROUNDS and not any(isinstance(node, Graph) for node in nodes):
        yield "`message_rounds` has no effect: the observation holds no Graph."
    frames = [
        leaf
        for leaf in leaves(net.interface.observation)
        if picture_axes(leaf, True) and not picture_axes(leaf, False) and not net.has_own_encoder(leaf)
    ]
    if convolve_frames and not frames:
        yield (
            "`convolve_frames` has no effect: the built-in encoders see no Box of rank 2 or 4 whose sides "
            f"are at least {LEAST_FRAME_SIDE}."
        )
    for leaf in frames:
        if convolve_frames is None and (leaf.dtype == np.uint8 or leaf.size >= 64 * 64):
            yield (
                f"`{leaf.name}`, of shape {leaf.shape}, looks like a picture and is flattened into "
                f"{leaf.size:,} inputs. Pass `convolve_frames=True` for a CNN, or False to keep it flat."
            )
    for leaf in leaves(net.interface.observation):
        if convolve_frames is None and has_many_channels_first(leaf) and not net.has_own_encoder(leaf):
            channels, height, width = leaf.shape
            yield (
                f"`{leaf.name}`, of shape {leaf.shape}, is taken for a picture of {channels} x {height} with "
                f"{width} channels. If its channels come first, wrap the env in "
                f"`gymnasium.wrappers.ReshapeObservation(env, {(channels, 1, height, width)})` and pass "
                "`convolve_frames=True`. If they come last, pass `convolve_frames=False`."
            )


def config_of(net: Network, padding_observation: Any) -> dict[str, Any]:
    """The arguments of `Policy` that give this network, as JSON."""
    layers = {name: keras.saving.serialize_keras_object(getattr(net.given(), name)) for name in _LAYERS}
    return plain_config(net, padding_observation) | layers


def plain_config(net: Network, padding_observation: Any) -> dict[str, Any]:
    """Those of them that are no layers."""
    architecture, interface, gate = net.architecture, net.interface, net.gate
    limits = {name.partition("/")[2]: limit for name, limit in interface.max_action_change.items()}
    return {
        "observation_space": space_to_json(interface.observation_space),
        "action_space": space_to_json(interface.action_space),
        **vars(architecture.style),
        "encoder_units": architecture.encoder_units,
        "head_units": architecture.head_units,
        "shortcut": architecture.shortcut,
        "shared_memory": architecture.shared_memory,
        "normalize_observations": architecture.normalize_observations,
        "padding_observation": sample_to_json(padding_observation) if gate.has_given_padding else None,
        "mask_value": None if gate.mask_value is None else repr(float(gate.mask_value)),
        "masked_actions": interface.masked,
        "mask_key": interface.mask_key,
        "previous_action": interface.previous_action,
        "previous_reward": interface.previous_reward,
        "ignore_keys": list(interface.ignore_keys),
        "critic_keys": list(interface.critic_keys),
        **({"mask_shapes": interface.mask_shapes} if interface.mask_shapes else {}),
        **({"action_range": architecture.action_ranges} if architecture.action_ranges else {}),
        **({"max_action_change": limits} if limits else {}),
        **({"names": interface.names} if interface.names else {}),
    }


def from_config(config: dict[str, Any], custom_objects: Any) -> dict[str, Any]:
    """The inverse of `config_of`, for any format version."""
    options = {"convolve_frames": False, **config}
    for name in ("observation_space", "action_space"):
        options[name] = space_from_json(options[name])
    for name in options.keys() & _LAYERS:
        options[name] = keras.saving.deserialize_keras_object(options[name], custom_objects)
    if options["mask_value"] is not None:
        options["mask_value"] = float(options["mask_value"])
    return options
