"""Checking every value of a log, a few megabytes at a time."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator

import numpy as np
from gymnasium import spaces

from tfrnnpolicy._internal import trees
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy.data.batch import Steps
from tfrnnpolicy.logs.columns import Where, shifted
from tfrnnpolicy.logs.convert import item_places
from tfrnnpolicy.spaces import dense, graphs, masks
from tfrnnpolicy.spaces.spec import MASK_KEY, Graph, Group, Items, Spec, leaves, observation_spec

REWARD = dataclasses.replace(observation_spec(spaces.Box(-np.inf, np.inf, ())), name="reward")
MISSING_ADVICE = "For missing values, pass `missing='previous'` or `missing='drop'`."
_CHUNK_BYTES = 1 << 22


def check_steps(observation: Spec, action: Spec, steps: Steps, where: Where, *, from_table: bool) -> None:
    """Refuses NaN, infinity, values outside their space, and actions that their masks forbid."""
    missing = MISSING_ADVICE if from_table else ""
    with _advising(missing, dense.MissingValueError):
        check_values(observation, steps["observations"], where)
        check_values(REWARD, steps["rewards"], where)
        with _advising(
            "If other values stand for the choices, list them in `choices=`.", dense.NotInSpaceError
        ):
            check_values(action, steps["actions"], where)
    with _advising("If actions were logged before the env's scaling, pass `action_scale=`."):
        check_values(action, steps["actions"], where, bounds=True)
    # Only a policy's head says how a mask that is a table is read, so those are checked against it.
    if MASK_KEY not in steps or any(leaf.mask_axes for leaf in leaves(action)):
        return
    with _advising("If the masks were only advice, load the log with `columns={'action_mask': None}`."):
        for (actions, allowed), real, place in _chunks((steps["actions"], steps[MASK_KEY]), where):
            masks.check_choices(action, allowed, real, place)
            masks.check_allowed(action, actions, allowed, real, place)


def check_values(spec: Spec, values: Tree, where: Where, *, bounds: bool = False) -> None:
    """`dense.check_values` for all rows of a packed value."""
    if isinstance(spec, Group):
        for key, child in spec.children.items():
            check_values(child, values[key], where, bounds=bounds)
        if isinstance(spec, Graph):
            graphs.check_links(spec, values, np.ones(len(values["nodes"]), bool), where)
    elif isinstance(spec, Items):
        check_values(spec.element, values.real_items(), item_places(values.lengths, where))
    else:
        for chunk, real, place in _chunks(values, where):
            dense.check_values(spec, chunk, real, place, bounds=bounds)


def _chunks(values: Tree, where: Where) -> Iterator[tuple[Tree, np.ndarray, Where]]:
    arrays = trees.flatten(values)
    count = len(arrays[0])
    stride = max(1, _CHUNK_BYTES * count // max(sum(array.nbytes for array in arrays), 1))
    for start in range(0, count, stride):
        real = np.ones(min(stride, count - start), bool)
        yield trees.take(values, slice(start, start + stride)), real, shifted(where, start)


@contextlib.contextmanager
def _advising(advice: str, kind: type[ValueError] = ValueError) -> Iterator[None]:
    """Adds advice to errors of one kind."""
    try:
        yield
    except kind as error:
        if not advice:
            raise
        raise ValueError(f"{error} {advice}") from None
