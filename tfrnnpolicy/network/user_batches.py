"""A user's own batch, converted and checked."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tfrnnpolicy._internal import shapes, trees
from tfrnnpolicy.data.batch import PER_SEQUENCE, SEEN, Arrays
from tfrnnpolicy.network import inputs
from tfrnnpolicy.network.gate import Gate
from tfrnnpolicy.spaces import dense
from tfrnnpolicy.spaces.interface import FLAG, REWARD, Interface

_FLAGS = ("terminated", "truncated", "loss_mask")


def checked_batch(gate: Gate, given: Any, fields: Collection[str]) -> Arrays:
    """A user's batch `[B, T, ...]` in dense NumPy form, with `fields` and the policy's inputs checked."""
    needed = ["observations", "actions", *(name for name in fields if name != "truncated")]
    if not isinstance(given, Mapping) or any(name not in given for name in needed):
        found = f"the keys {list(given)}" if isinstance(given, Mapping) else f"a {type(given).__name__}"
        raise ValueError(
            f"A batch must be a dict with {needed}, and `seq_lens` or `mask` if it is padded; got {found}. "
            "`Episodes.to_dataset` makes such batches."
        )
    interface, seen = gate.interface, {name: given.get(name) for name in SEEN}
    seq_lens = given.get("seq_lens") if given.get("mask") is None else None
    batch = inputs.sequences(gate, seen, seq_lens, given.get("mask"), given.get("loss_mask"))
    batch["actions"] = inputs.to_dense(interface.action, given["actions"], 2, [])
    for name in (*fields, "loss_mask"):
        leaf = dataclasses.replace(FLAG if name in _FLAGS else REWARD, name=name)
        default = batch["mask"] if name == "loss_mask" else np.zeros(batch["mask"].shape, bool)
        batch[name] = inputs.to_dense(leaf, given.get(name, default), 2, [])
    batch = trees.map_tree(np.asarray, batch)
    real = batch["mask"]
    for name in ("actions", *fields, "loss_mask"):
        if any(array.shape[:2] != real.shape for array in trees.flatten(batch[name])):
            raise ValueError(f"`{name}`: expected the leading axes {list(real.shape)} of the observations.")
        if name != "actions":
            dense.check_values(dataclasses.replace(REWARD, name=name), batch[name], real, _where)
        if name in _FLAGS:
            batch[name] = (batch[name] != 0) & real
    check_actions(interface, batch, real if interface.pointer is None else batch["loss_mask"], _where)
    interface.check_allowed(batch, batch["loss_mask"], _where)
    return {**_other_fields(given, batch), **shapes.rebucket(batch, 2)}


def _other_fields(given: Mapping[str, Any], batch: Arrays) -> Arrays:
    """Whatever else holds numbers for each step, which a user's own losses may read."""
    found = {}
    for name in given.keys() - {*batch, *SEEN, *PER_SEQUENCE}:
        value = given[name].to_tensor() if isinstance(given[name], tf.RaggedTensor) else given[name]
        array = np.asarray(value) if hasattr(value, "shape") else np.zeros(())
        if array.shape[:2] == batch["mask"].shape and array.dtype.kind in "biuf":
            found[name] = array.astype(np.float32) if array.dtype.kind == "f" else array
    return dict(sorted(found.items()))


def check_actions(
    interface: Interface, steps: Mapping[str, Any], real: np.ndarray, where: Callable[..., str]
) -> None:
    """Refuses an action outside the policy's space, or a pointer outside its list, where `real` is true."""
    actions = steps["actions"]
    if interface.pointer is None:
        dense.check_values(interface.action, actions, real, where, bounds=True)
        return
    outside = real & ((actions < 0) | (actions >= interface.pointed(steps["observations"]).lengths))
    if outside.any():
        raise ValueError(
            f"The action at {where(*np.argwhere(outside)[0])} points outside its list: expected the index of "
            f"an item, got {actions[outside][0]}."
        )


def _where(row: int, step: int) -> str:
    return f"row {row}, step {step} of the batch"
