"""The served step: a network's step that flags bad rows, since an error would fail the whole batch."""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfrnnpolicy._internal import fingerprints, tensors, trees, versions
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy.distributions import ActionDistribution, Categorical, Joint, parts_of
from tfrnnpolicy.export.signature import Signature, signature
from tfrnnpolicy.network import acting, network
from tfrnnpolicy.network.network import Choose, Network
from tfrnnpolicy.spaces import dense, masks
from tfrnnpolicy.spaces.conditions import Conditions
from tfrnnpolicy.spaces.interface import Interface
from tfrnnpolicy.spaces.spec import Graph, Group, Items, Leaf, OneOf, Spec, leaves


def runs_critic(net: Network) -> bool:
    """Whether `value` can be had from what a client sends."""
    return not net.interface.critic_keys


def weights_id(net: Network) -> int:
    """A number that tells these weights from others, from 2 to 2**24 - 1 so that float32 holds it."""
    # Version 3 added only the seen ranges, on which no state depends.
    return 2 + fingerprints.weights_checksum(versions.weights_in_version(net, 2)) % (2**24 - 2)


def usual_outputs(net: Network) -> tuple[str, ...]:
    """Those of the optional outputs that a signature has by default."""
    return ("log_prob", "value") if runs_critic(net) else ("log_prob",)


def signature_of(
    net: Network, name: str, optional: Collection[str] | None = None, batch_size: int | None = None
) -> Signature:
    optional = usual_outputs(net) if optional is None else optional
    return signature(name, net.interface.without_critic(), net.state_size, optional, batch_size)


def probabilities(interface: Interface, distribution: ActionDistribution, action: Tree) -> Tensor:
    """`[B, choices]`, laid out as an action mask is, from a distribution and its action, each `[B, 1]`."""
    given = distribution.given(action)
    parts = given.parts if isinstance(given, Joint) else given
    columns = []
    for leaf in leaves(interface.action):
        if leaf.discrete:
            part = functools.reduce(operator.getitem, _keys_of(interface.action, leaf), parts)
            probs = part.probs_parameter()
            flat = tf.reshape(probs, [tensors.shape(probs)[0], -1])
            if not interface.lists_pointed_at or leaf.shape:
                # An entry with fewer choices than its widest neighbour is padded.
                real = np.flatnonzero(np.arange(leaf.choices.max()) < leaf.choices[:, None])
                flat = tf.gather(flat, real.astype(np.int32), axis=1)
            columns.append(
                flat if interface.pointer is not None else tensors.resize(flat, 1, int(leaf.choices.sum()))
            )
    return tf.concat(columns, 1)


def _keys_of(spec: Spec, leaf: Leaf) -> list[Any]:
    if not isinstance(spec, Group):
        return []
    key, child = next((key, child) for key, child in spec.children.items() if leaf in leaves(child))
    return [key, *_keys_of(child, leaf)]


def chooser(inputs: Mapping[str, Any]) -> Choose:
    return acting.sample_by_seed if "seed" in inputs else network.greedy


def served_step(net: Network, inputs: Mapping[str, Any], outputs: Collection[str]) -> dict[str, Any]:
    """Maps the inputs of a signature to its `outputs`, which are always finite. With `seed` it samples.

    A row that is not `valid` keeps its state, or starts afresh if it was reset or the state itself was bad.
    """
    # LiteRT cannot select among bytes, as the gate would.
    inputs = trees.map_tree(lambda x: tf.cast(x, tf.float32) if x.dtype == tf.uint8 else x, dict(inputs))
    interface, first = net.interface, inputs["is_first"]
    continues = ~first & _finite(inputs["state"])
    state = tensors.where(continues, inputs["state"], net.initial_state(tensors.shape(first)[0]))
    valid = _all([first | continues, *_input_checks(interface, inputs)])
    scores: dict[str, Tensor] = {}
    logits: list[Tensor] = []

    def choose(distribution: ActionDistribution, given: Mapping[str, Tensor]) -> Tree:
        action = chooser(inputs)(distribution, given)
        logits.extend(part.logits for part in parts_of(distribution) if isinstance(part, Categorical))
        if "probabilities" in outputs:
            scores["probabilities"] = probabilities(interface, distribution, action)
        return action

    # A bad row's results are discarded below. The gate must clean it first only if it could fail a lookup.
    looks_up = net.user_layers() or any(leaf.discrete for leaf in leaves(interface.observation))
    gated = {"mask": valid} if looks_up or first.shape[0] != 1 else {}
    action, log_prob, value, following = net.step(
        {**inputs, "state": state, **gated}, choose, critic=runs_critic(net)
    )
    scores |= {name: score for name, score in (("log_prob", log_prob), ("value", value)) if name in outputs}
    # Finite input can still overflow on its way through.
    floats = [
        part
        for part in trees.flatten((action, scores.get("log_prob"), scores.get("value"), following))
        if part.dtype.is_floating
    ]
    if "log_prob" not in outputs:  # It would show a logit that has overflowed, and so do these.
        floats += logits
    valid &= _finite(tf.concat([tf.reshape(x, [-1, x.shape[1:].num_elements()]) for x in floats], 1))
    keep = functools.partial(tensors.where, valid)
    return {
        "action": trees.map_tree(keep, action, _fallback_action(interface, inputs)),
        "next_state": keep(following, state),
        **{name: keep(score, 0) for name, score in scores.items()},
        "valid": valid,
    }


def _fallback_action(interface: Interface, inputs: Mapping[str, Any]) -> Tree:
    """The action of a bad row. Under `max_action_change` it is the previous one, so that nothing jumps."""
    default = dense.default_sample(interface.action)
    if not interface.max_action_change:
        return default
    previous = inputs["previous_action"]
    is_known = _all([~inputs["is_first"], *_member_checks(interface.action, previous, 1)])
    return trees.map_tree(functools.partial(tensors.where, is_known), previous, default)


def _input_checks(interface: Interface, inputs: Mapping[str, Any]) -> list[Tensor]:
    """What `Interface.check` and `check_choices` refuse, as booleans `[B]` that are true for good rows."""
    first, mask = inputs["is_first"], inputs.get("action_mask")
    found = _member_checks(interface.actor_observation, inputs["observations"], 1)
    if interface.takes_previous_action:
        found += [first | good for good in _member_checks(interface.action, inputs["previous_action"], 1)]
    if interface.previous_reward:
        found.append(first | _finite(inputs["previous_reward"]))
    if interface.pointer is not None:
        lengths = interface.pointed(inputs["observations"]).lengths
        found.append(lengths > 0)
        if mask is not None:
            allowed = _with_a_slot(tf.cast(mask, tf.float32), 1) > 0
            found.append(tf.reduce_any(allowed & _inside(lengths, tensors.shape(allowed)[1]), 1))
    elif interface.conditions is not None:
        found += _condition_checks(interface, interface.conditions, inputs)
    elif mask is not None:
        sizes = masks.choices(interface.action)
        runs = np.repeat(np.eye(len(sizes), dtype="float32"), sizes, 0)
        found.append(_every(tf.cast(mask, tf.float32) @ runs > 0, 1))
    return found


def _member_checks(spec: Spec, value: Tree, rank: int) -> list[Tensor]:
    """Booleans over the `rank` leading axes of a dense value, all true where it is a member of its space."""
    if isinstance(spec, Group):
        found = _link_checks(value, rank) if isinstance(spec, Graph) else []
        for key, child in spec.children.items():
            checks = _member_checks(child, value[key], rank)
            is_alternative = isinstance(spec, OneOf) and key != "index"
            found += [good | (value["index"] != int(key)) for good in checks] if is_alternative else checks
        return found
    if isinstance(spec, Items):
        width = tensors.shape(trees.flatten(value.values)[0])[rank]
        items = trees.map_tree(lambda array: _with_a_slot(array, rank), value.values)
        outside = ~_inside(value.lengths, tensors.maximum(width, 1))
        found = [_every(good | outside, rank) for good in _member_checks(spec.element, items, rank + 1)]
        return [(value.lengths >= 0) & (value.lengths <= width), *found]
    if spec.discrete:
        return [_every((value >= spec.low) & (value <= spec.high), rank)]
    return [] if spec.dtype == np.uint8 else [_finite(value, rank)]


def _link_checks(graph: Tree, rank: int) -> list[Tensor]:
    links, counts = graph["edge_links"]
    links = _with_a_slot(links, rank)
    exists = tf.reduce_max(links, -1) < tf.expand_dims(graph["nodes"].lengths, -1)
    found = [_every(exists | ~_inside(counts, tensors.shape(links)[rank]), rank)]
    return [*found, graph["edges"].lengths == counts] if "edges" in graph else found


def _condition_checks(
    interface: Interface, conditions: Conditions, inputs: Mapping[str, Any]
) -> list[Tensor]:
    observations = inputs["observations"]
    lengths = {part: interface.pointed(observations, key).lengths for part, key in interface.pointers.items()}
    if interface.masked:
        mask = tf.cast(inputs["action_mask"], tf.float32)
    else:
        mask = tf.ones([tensors.shape(inputs["is_first"])[0], interface.mask_size])
    found = [_every(stuck < 1, 1) for stuck in conditions.dead_ends(mask, lengths, keras.ops).values()]
    return found + [counts <= conditions.widths[part] for part, counts in lengths.items()]


def _with_a_slot(values: Tensor, axis: int) -> Tensor:
    # LiteRT and ONNX Runtime cannot reduce over an empty axis.
    return tensors.resize(values, axis, tensors.maximum(tensors.shape(values)[axis], 1))


def _inside(lengths: Tensor, width: Any) -> Tensor:
    return tf.range(width) < tf.expand_dims(lengths, -1)


def _finite(values: Tensor, rank: int = 1) -> Tensor:
    # LiteRT has no IsFinite, and a comparison with NaN is false.
    return _every(tf.abs(values) < np.inf, rank)


def _every(flags: Tensor, rank: int) -> Tensor:
    axes = list(range(rank, len(flags.shape)))
    return tf.reduce_all(flags, axes) if axes else flags


def _all(flags: list[Tensor]) -> Tensor:
    return functools.reduce(operator.and_, flags)
