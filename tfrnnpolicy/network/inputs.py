"""From what a caller passes, tensors included, to checked dense inputs and their mask."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tfrnnpolicy._internal import framework, tensors, trees
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy._internal.trees import Padded, Tree
from tfrnnpolicy.network.gate import Gate
from tfrnnpolicy.spaces import conversion, dense, masks
from tfrnnpolicy.spaces.spec import Group, Items, Leaf, Spec


def sequences(
    gate: Gate,
    given: Mapping[str, Any],
    seq_lens: Any,
    mask: Any,
    decides: Any = None,
    *,
    starts: bool = False,
) -> dict[str, Any]:
    """Dense tensors `[B, T, ...]` of a policy's inputs, with `mask`. Known values are checked.

    `decides`, `[B, T]`, narrows the real steps that need a legal action: a final observation needs none.
    With `starts`, each row's first real step is marked as the first of an episode.
    """
    ragged: list[Any] = []
    batch = conversion.convert(
        gate.interface, given, 2, functools.partial(to_dense, seq_lens=ragged), to_mask, tf
    )
    batch = trees.map_tree(tf.convert_to_tensor, batch)
    if mask is None and seq_lens is None and not ragged:
        attached = map(framework.attached_mask, tf.nest.flatten(given["observations"]))
        mask = next((found for found in attached if found is not None and len(found.shape) == 2), None)
    batch["mask"] = real_steps(gate, batch["observations"], batch["is_first"], seq_lens, mask, ragged)
    if starts:
        batch["is_first"] = batch["mask"] & (tf.cumsum(tf.cast(batch["mask"], tf.int32), 1) == 1)
    _check_values(gate, batch, lambda row, step: f"row {row}, step {step}", decides)
    return batch


def real_steps(
    gate: Gate, observations: Tree, like: Tensor, seq_lens: Any, mask: Any, ragged: list[Any]
) -> Tensor:
    """The mask, of the shape of the booleans `like`, `[B, T]`. `ragged`: the lengths of any ragged inputs."""
    size, steps = tensors.shape(like)
    if tf.executing_eagerly() and any(not np.array_equal(lengths, ragged[0]) for lengths in ragged):
        raise ValueError(
            f"Parts of the input disagree on the rows' lengths: {[list(map(int, n)) for n in ragged]}."
        )
    if seq_lens is not None:
        seq_lens = _checked_lengths(seq_lens, size, ragged[0] if ragged else steps)
    if mask is not None:
        mask = _checked_mask(mask, like, seq_lens)
    elif seq_lens is not None or ragged:
        mask = tf.sequence_mask(ragged[0] if seq_lens is None else seq_lens, steps)
    mask = gate.compute_mask(observations, mask)
    return tf.ones_like(like) if mask is None else mask


def single_steps(gate: Gate, given: Mapping[str, Any], mask: Any) -> dict[str, Any]:
    """Dense values `[B, ...]` of a policy's inputs, with `mask`: NumPy when running eagerly, else tensors."""
    if tf.executing_eagerly():
        batch = trees.map_tree(
            np.asarray, conversion.convert(gate.interface, given, 1, to_dense, to_mask, np)
        )
        batch["mask"] = np.ones_like(batch["is_first"])
    else:
        batch = trees.map_tree(
            tf.convert_to_tensor, conversion.convert(gate.interface, given, 1, to_dense, to_mask, tf)
        )
        batch["mask"] = tf.ones_like(batch["is_first"])
    if mask is not None:
        mask = _checked_mask(mask, batch["is_first"], None)
        batch["mask"] = mask.numpy() if tf.executing_eagerly() else mask
    _check_values(gate, batch, lambda row: f"row {row}")
    return batch


def for_statistics(batch: Mapping[str, Tree]) -> dict[str, Tree]:
    """A NumPy batch with `rewards` wherever it tells them, if only through `previous_reward`."""
    if "rewards" in batch or "previous_reward" not in batch:
        return dict(batch)
    return {**batch, "rewards": np.where(batch["is_first"], 0, batch["previous_reward"])}


def checked_state(state: Any, size: int, batch: Mapping[str, Any]) -> Tensor:
    """A caller's state as float32 `[B, size]`. It must be finite wherever a real step goes on from it."""
    rows = batch["mask"].shape[0]
    expected, shape = tf.TensorShape([rows, size]), getattr(state, "shape", None)
    if shape is None or not expected.is_compatible_with(shape):
        found = f"is a {type(state).__name__}" if shape is None else f"has shape {tuple(shape)}"
        raise ValueError(
            f"`state` {found}: expected shape {expected}, a row for each row of the observations. "
            f"Get one from `policy.initial_state({rows or 'batch_size'})`, or pass the `.state` "
            "of the call before."
        )
    state = tensors.as_float(state, expected)
    if not tf.executing_eagerly() or np.isfinite(state).all():
        return state
    real, first = (np.reshape(batch[name], (len(state), -1)) for name in ("mask", "is_first"))
    used = (real & (np.cumsum(real & first, 1) == 0)).any(1)
    bad = np.flatnonzero(used & ~np.isfinite(state).all(1))
    if bad.size:
        raise ValueError(
            f"`state` holds NaN or infinity at row {bad[0]}: expected finite numbers. Start that row afresh "
            "with `is_first`, and check that the policy's weights are finite."
        )
    return state


def to_dense(spec: Spec, value: Any, rank: int, seq_lens: list[Any] | None = None) -> Tree:
    """`spaces.dense.dense`, extended to tensors and `tf.RaggedTensor`s, which stay differentiable."""
    if isinstance(spec, Group) and isinstance(value, Mapping if spec.is_dict else tuple):
        parts = {key: dense.member(spec, value, key) for key in spec.children}
        return spec.pack(
            {key: to_dense(spec.children[key], part, rank, seq_lens) for key, part in parts.items()}
        )
    if not _holds_tensor(value):
        return dense.dense(spec, value, rank, seq_lens)
    if isinstance(spec, Items):
        return _items(spec, value, rank, seq_lens)
    if not isinstance(spec, Leaf):
        raise ValueError(f"`{spec.name}`: expected a {'dict' if spec.is_dict else 'tuple'}, got a tensor.")
    if isinstance(value, tf.RaggedTensor):
        value = _unragged(spec, value, rank, seq_lens)
    if not (value.dtype.is_floating or value.dtype.is_integer or value.dtype.is_bool):
        raise TypeError(f"`{spec.name}` has dtype {value.dtype.name}: expected numbers, as in {spec.space}.")
    if value.shape.rank is not None:
        dense.check_shape(spec, value.shape.as_list(), rank)
    value = tf.ensure_shape(value, [None] * rank + list(spec.shape))
    return _whole(value) if spec.discrete else tf.cast(value, tf.float32)


def to_mask(action: Spec, value: Any, rank: int, *, any_width: bool) -> Any:
    """`spaces.masks.dense_mask`, extended to tensors."""
    if isinstance(value, tf.RaggedTensor):
        value = value.to_tensor()
    if not _holds_tensor(value):
        return masks.dense_mask(action, value, rank, any_width=any_width)
    if tf.executing_eagerly():
        return masks.dense_mask(action, trees.map_tree(np.asarray, value), rank, any_width=any_width)
    if isinstance(action, Group) and isinstance(value, Mapping | tuple):
        pairs = [(child, value[key]) for key, child in action.children.items() if masks.choices(child)]
        for child, part in pairs:
            masks.check_table(child, part, rank)
        return tf.concat([to_mask(child, part, rank, any_width=False) for child, part in pairs], -1)
    parts = [tf.cast(part, tf.float32) > 0 for part in trees.flatten(value)]
    flat = tf.concat(
        [
            tf.reshape(p, [*tensors.shape(p)[:rank], p.shape[rank:].num_elements() or -1])
            if p.shape.rank > rank + 1
            else p
            for p in parts
        ],
        -1,
    )
    masks.check_width(action, flat.shape.as_list(), rank, any_width=any_width)
    return flat


def _whole(value: Any) -> Tensor:
    """`value` as int32, with `NOT_WHOLE` wherever the cast would change it."""
    value = tf.convert_to_tensor(value.to_tensor() if isinstance(value, tf.RaggedTensor) else value)
    cast = tf.cast(value, tf.int32)
    if value.dtype in (tf.int32, tf.bool):
        return cast
    return tf.where(tf.cast(cast, value.dtype) == value, cast, dense.NOT_WHOLE)


def _holds_tensor(value: Any) -> bool:
    # Lists and tuples of members are NumPy's to walk; only the structure of a dense value is searched.
    if isinstance(value, Mapping | tuple):
        return any(map(_holds_tensor, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, tf.Tensor | tf.RaggedTensor | tf.Variable)


def _items(spec: Items, value: Any, rank: int, seq_lens: list[Any] | None) -> Padded:
    if isinstance(value, Padded):
        values, lengths = to_dense(spec.element, value.values, rank + 1, seq_lens), _whole(value.lengths)
    else:
        values, some = to_dense(spec.element, value, rank + 1, seq_lens), trees.flatten(value)[0]
        if isinstance(some, tf.RaggedTensor) and some.ragged_rank >= rank:
            lengths = _whole(some.row_lengths(rank))
        else:
            *leading, width = tensors.shape(trees.flatten(values)[0])[: rank + 1]
            lengths = tf.fill(leading, width)
    some = trees.flatten(values)[0]
    dense.check_list_size(spec, some.shape[rank] or 0)
    if not lengths.shape.is_compatible_with(some.shape[:rank]):
        raise ValueError(
            f"The lengths of `{spec.name}` have shape {lengths.shape}: expected {some.shape[:rank]}."
        )
    return Padded(values, lengths)


def _unragged(leaf: Leaf, value: Any, rank: int, seq_lens: list[Any] | None) -> Tensor:
    if value.shape.rank != rank + len(leaf.shape):
        dense.check_shape(leaf, value.shape.as_list(), rank)
    if seq_lens is not None:
        seq_lens.append(tf.cast(value.row_lengths(1), tf.int32))
    # `tf.ragged.constant` makes even the fixed axes ragged; `to_tensor` would pad or cut them silently.
    for axis, size in enumerate(leaf.shape, rank):
        found = value.nested_row_lengths()[axis - 1] if axis <= value.ragged_rank else value.shape[axis]
        _require(
            tf.reduce_all(found == size), f"`{leaf.name}`: expected every element to have shape {leaf.shape}."
        )
    return value.to_tensor(shape=[None] * rank + list(leaf.shape))


def _require(condition: Tensor, message: str) -> None:
    known = tf.get_static_value(condition)
    if known is None:
        tf.debugging.Assert(condition, [message])
    elif not known:
        raise ValueError(message)


def _checked_lengths(seq_lens: Any, size: Any, steps: Any) -> Tensor:
    lengths = tf.convert_to_tensor(seq_lens if tf.is_tensor(seq_lens) else np.asarray(seq_lens))
    known, most = tf.get_static_value(lengths), tf.get_static_value(steps)
    message = (
        f"`seq_lens`: expected one whole number for each of the {tf.get_static_value(size)} rows, from 0 to "
        f"the number of time steps ({most}), got {lengths if known is None else known.tolist()}. "
        "It counts the real steps of each row."
    )
    numeric = lengths.dtype.is_integer or lengths.dtype.is_floating
    if not numeric or not lengths.shape.is_compatible_with([size if isinstance(size, int) else None]):
        raise ValueError(message)
    whole = _whole(lengths)
    if known is not None and most is not None and isinstance(size, int):
        _require(np.all((known == np.round(known)) & (known >= 0) & (known <= most)), message)
    else:
        _require(tf.reduce_all((whole >= 0) & (whole <= steps)) & (tf.size(whole) == size), message)
    return whole


def _checked_mask(mask: Any, like: Any, seq_lens: Tensor) -> Tensor:
    mask = tf.cast(mask if tf.is_tensor(mask) else np.asarray(mask), tf.bool)
    if not mask.shape.is_compatible_with(like.shape):
        raise ValueError(f"`mask` has shape {mask.shape}: expected {like.shape}, true on each real step.")
    if seq_lens is not None:
        counts = tf.reduce_sum(tf.cast(mask, tf.int32), 1)
        _require(tf.reduce_all(counts == seq_lens), "`mask` and `seq_lens` disagree. Pass only one of them.")
    return mask


def _check_values(gate: Gate, batch: dict[str, Any], where: Any, decides: Any = None) -> None:
    if 0 in tuple(batch["mask"].shape):
        raise ValueError(
            f"The observations have leading axes {list(batch['mask'].shape)}: expected at least one step."
        )
    if tf.executing_eagerly():
        known = trees.map_tree(np.asarray, batch)
        gate.interface.check(known, known["mask"], where)
        deciding = known["mask"] if decides is None else known["mask"] & np.asarray(decides, bool)
        gate.interface.check_choices(known, deciding, where)
    else:
        _require_lengths(gate.interface.observation, batch["observations"], batch["mask"])


def _require_lengths(spec: Spec, value: Tree, real: Tensor) -> None:
    """`dense.check_lengths` inside a graph."""
    if isinstance(spec, Group):
        for key, child in spec.children.items():
            _require_lengths(child, value[key], spec.real_in(key, value, real))
    elif isinstance(spec, Items):
        lengths = tf.where(real, value.lengths, 0)
        width = tensors.shape(trees.flatten(value.values)[0])[len(real.shape)]
        message = f"`{spec.name}`: expected whole lengths from 0 to the width of its values."
        _require(tf.reduce_all((lengths >= 0) & (lengths <= width)), message)
        _require_lengths(spec.element, value.values, tf.sequence_mask(lengths, width))
