"""Specs: a Gymnasium space reduced to arrays, lists and groups of those, which all other code walks."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

MASK_KEY = "action_mask"
MAX_DEPTH = 16
MAX_ITEMS = 100_000
# The most values that an entry of an integer Box action may take; each gets a logit.
MAX_WHOLE_ACTIONS = 4096
# Stands for a discrete entry that was not a whole number: harmless on padding, refused on a real step.
NOT_WHOLE = np.iinfo(np.int32).min


@dataclasses.dataclass(frozen=True, eq=False)
class Leaf:
    """An array of fixed shape. Discrete entries run from `low` to `high`, both included."""

    name: str
    space: Any
    discrete: bool
    shape: tuple[int, ...]
    dtype: np.dtype[Any]  # of the dense form: int32 if discrete, uint8 for a uint8 Box, else float32
    low: np.ndarray
    high: np.ndarray
    path: tuple[Hashable, ...] = ()  # its keys, which tell "a/b" from "a": {"b"} as the name does not
    mask_axes: tuple[int, ...] = ()  # of a Discrete action whose mask is a table: the axes before its own

    @property
    def bounded(self) -> np.ndarray:
        """Which entries lie between two bounds. Bounds near float32's limit are a way to write "none"."""
        return (self.low > -1e30) & (self.high < 1e30) & (self.low < self.high)

    @property
    def is_one_choice(self) -> bool:
        return self.discrete and not self.shape

    @property
    def size(self) -> int:
        return int(math.prod(self.shape))

    @property
    def choices(self) -> np.ndarray:
        """How many values each discrete entry can take, `[size]`."""
        return (self.high - self.low + 1).reshape(-1)


@dataclasses.dataclass(frozen=True, eq=False)
class Items:
    """A list of varying length."""

    name: str
    element: Spec
    stacked: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
    """A dict, or a tuple keyed by position."""

    name: str
    children: dict[Any, Spec]
    is_dict: bool

    def pack(self, values: dict[Any, Any]) -> Any:
        """The dict or tuple that holds one value for each child."""
        return values if self.is_dict else tuple(values.values())

    def real_in(self, key: Any, value: Any, real: Any) -> Any:
        """Where one part of a dense value counts, if the value does where `real` is true."""
        return real


@dataclasses.dataclass(frozen=True, eq=False)
class Graph(Group):
    """A dict of lists: `nodes`, `edge_links` between their numbers, and `edges` if those have features."""


@dataclasses.dataclass(frozen=True, eq=False)
class OneOf(Group):
    """A dict of an `index`, and of every alternative under its number. Only the one at `index` counts."""

    def real_in(self, key: Any, value: Any, real: Any) -> Any:
        return real if key == "index" else real & (value["index"] == int(key))


Spec = Leaf | Items | Group
# The shapes of the masks that are tables, by the key of their part of the action: `{"target": [U, T]}`.
MaskShapes = Mapping[str, Sequence[int]]


def observation_spec(
    space: spaces.Space[Any], ignore: Collection[str] = (), mask_key: str = MASK_KEY
) -> Spec:
    """The spec of an observation, less its ignored keys (paths like "a/b") and its action mask.

    A mask in the observation is split off, so that masks travel one way wherever they came from.
    """
    return _spec(
        space, "observation", {f"observation/{key}" for key in (*ignore, mask_key)}, ("observation",)
    )


def action_spec(space: spaces.Space[Any], mask_shapes: MaskShapes | None = None) -> Spec:
    """The spec of an action: a nest of discrete spaces and Boxes. Integer Boxes are discrete."""
    spec = _spec(space, "action", (), ("action",))
    for node in walk(spec):
        if isinstance(node, Graph | OneOf):
            raise ValueError(
                f"`{node.name}` is a {type(node).__name__}, which cannot be an action. Use a Dict of its "
                "parts, with `heads.Conditional` if later parts depend on earlier ones."
            )
        if isinstance(node, Items):
            raise ValueError(
                f"`{node.name}` is a Sequence, which cannot be an action. To pick one item of an observed "
                "list, use a Discrete action and `pointer=`."
            )
    if not leaves(spec):
        raise ValueError(f"`action_space` is empty ({space}): expected at least one part.")
    if not mask_shapes or not isinstance(spec, Group):
        return spec
    children = {
        key: dataclasses.replace(part, mask_axes=tuple(mask_shapes[str(key)][:-1]))
        if isinstance(part, Leaf) and str(key) in mask_shapes
        else part
        for key, part in spec.children.items()
    }
    return dataclasses.replace(spec, children=children)


def holds_mask(space: spaces.Space[Any], mask_key: str = MASK_KEY) -> bool:
    """Whether observations of `space` carry the action mask."""
    return isinstance(space, spaces.Dict) and mask_key in space.spaces


def _spec(space: Any, name: str, skip: Collection[str], path: tuple[Hashable, ...]) -> Spec:
    if len(path) > MAX_DEPTH + 1:
        raise ValueError(f"`{name}` is nested more than {MAX_DEPTH} levels deep. Flatten the space.")
    if isinstance(space, spaces.Dict | spaces.Tuple):
        is_dict = isinstance(space, spaces.Dict)
        parts = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        children = {
            key: _spec(part, f"{name}/{key}", skip, (*path, key))
            for key, part in parts
            if not (is_dict and f"{name}/{key}" in skip)
        }
        return Group(name, children, is_dict)
    if isinstance(space, spaces.Sequence):
        element = _spec(space.feature_space, name, skip, (*path, ...))
        return Items(name, element, bool(space.stack))
    if isinstance(space, spaces.Graph):
        links = spaces.MultiDiscrete([MAX_ITEMS, MAX_ITEMS], dtype=np.int32)
        lists = {"nodes": space.node_space, "edges": space.edge_space, "edge_links": links}
        children = {
            key: _spec(spaces.Sequence(part, stack=True), f"{name}/{key}", skip, (*path, key))
            for key, part in lists.items()
            if part is not None
        }
        return Graph(name, children, True)
    if isinstance(space, spaces.OneOf):
        named = {
            "index": spaces.Discrete(len(space.spaces)),
            **{str(i): x for i, x in enumerate(space.spaces)},
        }
        return OneOf(
            name, {key: _spec(x, f"{name}/{key}", skip, (*path, key)) for key, x in named.items()}, True
        )
    return dataclasses.replace(_leaf(space, name, is_action=path[0] == "action"), path=path)


def _leaf(space: Any, name: str, *, is_action: bool) -> Leaf:
    if isinstance(space, spaces.Box):
        return _whole_box(space, name) if is_action and space.dtype.kind != "f" else _box(space, name)
    if isinstance(space, spaces.Discrete):
        return _discrete(space, name, space.start, space.n)
    if isinstance(space, spaces.MultiDiscrete):
        return _discrete(space, name, space.start, space.nvec)
    if isinstance(space, spaces.MultiBinary):
        return _discrete(space, name, 0, 2)
    root, _, key = name.partition("/")
    remedy = (
        f"Leave it out with `ignore_keys=[{key!r}]`, or convert" if root != "action" and key else "Convert"
    )
    raise ValueError(
        f"`{name}` is a {type(space).__name__}, which is not supported: expected a Gymnasium Box, Discrete, "
        f"MultiDiscrete, MultiBinary, Sequence, Graph, OneOf, Dict or Tuple. {remedy} it with an env wrapper."
    )


def _box(space: spaces.Box, name: str) -> Leaf:
    with np.errstate(over="ignore"):
        low, high = space.low.astype(np.float32), space.high.astype(np.float32)
        # Rounded inwards, so that a float32 action on a bound still lies in a float64 Box.
        low = np.where((low < space.low) & np.isfinite(low), np.nextafter(low, np.float32(np.inf)), low)
        high = np.where(
            (high > space.high) & np.isfinite(high), np.nextafter(high, np.float32(-np.inf)), high
        )
    dtype = np.dtype(np.uint8 if space.dtype == np.uint8 else np.float32)
    return Leaf(name, space, False, tuple(space.shape), dtype, low, high)


def _whole_box(space: spaces.Box, name: str) -> Leaf:
    counts = space.high.astype("float64") - space.low + 1
    if counts.max(initial=0) > MAX_WHOLE_ACTIONS:
        raise ValueError(
            f"`{name}` is {space}: expected at most {MAX_WHOLE_ACTIONS:,} whole values in each entry. Narrow "
            "its bounds, or give the env a float Box and round in `gymnasium.wrappers.TransformAction`."
        )
    return _discrete(space, name, space.low, counts)


def _discrete(space: Any, name: str, start: Any, count: Any) -> Leaf:
    shape = tuple(space.shape)
    low = np.broadcast_to(np.asarray(start, np.int64), shape)
    high = np.asarray(low + np.asarray(count, np.int64) - 1)
    if np.abs([low, high]).max(initial=0) >= 2**24:
        raise ValueError(f"`{name}` is {space}: expected values below 2**24 in size. Use a Box instead.")
    return Leaf(name, space, True, shape, np.dtype(np.int32), low.astype(np.int32), high.astype(np.int32))


def walk(spec: Spec) -> Iterator[Spec]:
    """Every node, parents first, in the space's own order."""
    yield spec
    if isinstance(spec, Items):
        yield from walk(spec.element)
    elif isinstance(spec, Group):
        for child in spec.children.values():
            yield from walk(child)


def leaves(spec: Spec) -> list[Leaf]:
    return [node for node in walk(spec) if isinstance(node, Leaf)]


def has_lists(spec: Spec) -> bool:
    return any(isinstance(node, Items) for node in walk(spec))


def describe(spec: Spec) -> str:
    """A short form for messages and summaries."""
    if isinstance(spec, Items):
        return f"Sequence({describe(spec.element)})"
    if isinstance(spec, Graph):
        lists = {key: part for key, part in spec.children.items() if isinstance(part, Items)}
        kinds = [f"{key}: {describe(part.element)}" for key, part in lists.items() if key != "edge_links"]
        return f"Graph({', '.join(kinds)})"
    if isinstance(spec, OneOf):
        return f"OneOf({', '.join(describe(part) for key, part in spec.children.items() if key != 'index')})"
    if isinstance(spec, Group):
        parts = [
            (f"{key}: " if spec.is_dict else "") + describe(child) for key, child in spec.children.items()
        ]
        return f"{'Dict' if spec.is_dict else 'Tuple'}({', '.join(parts)})"
    return str(spec.space) if spec.discrete else f"Box{list(spec.shape)}"


def difference(ours: Spec, theirs: Spec, *, bounds: bool = False) -> str | None:
    """Says where `theirs` does not fit `ours`, or None. With `bounds`, our Boxes must lie within theirs."""
    unlike = f"`{ours.name}` is {describe(theirs)}, and the policy expects {describe(ours)}"
    if isinstance(ours, Items) and isinstance(theirs, Items):
        return difference(ours.element, theirs.element, bounds=bounds)
    if isinstance(ours, Group) and isinstance(theirs, Group):
        if set(ours.children) != set(theirs.children) or type(ours) is not type(theirs):
            return unlike
        found = (
            difference(child, theirs.children[key], bounds=bounds) for key, child in ours.children.items()
        )
        return next(filter(None, found), None)
    if not (isinstance(ours, Leaf) and isinstance(theirs, Leaf)):
        return unlike
    if (ours.discrete, ours.shape) != (theirs.discrete, theirs.shape):
        return unlike
    if ours.discrete and not (
        np.array_equal(ours.low, theirs.low) and np.array_equal(ours.high, theirs.high)
    ):
        return unlike
    if bounds and (np.any(ours.low < theirs.low) or np.any(ours.high > theirs.high)):
        return f"`{ours.name}` is {theirs.space}, and the policy acts in the wider {ours.space}"
    return None
