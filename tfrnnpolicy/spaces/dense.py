"""The one ragged-to-dense step: from values as envs and users give them to dense arrays, and back."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from tfrnnpolicy._internal import trees
from tfrnnpolicy._internal.lists import Packed
from tfrnnpolicy._internal.trees import Padded, Tree
from tfrnnpolicy._internal.wording import warn
from tfrnnpolicy.spaces import graphs
from tfrnnpolicy.spaces.spec import MAX_ITEMS, NOT_WHOLE, Graph, Group, Items, Leaf, OneOf, Spec, describe

# The least number of values from which to judge whether float32 can hold their variation.
PRECISION_SAMPLE = 32


def from_samples(spec: Spec, samples: Sequence[Any]) -> Tree:
    """Stacks N members of the space into a dense value, `[N, ...]`."""
    if isinstance(spec, Leaf):
        if not len(samples):
            return np.zeros((0, *spec.shape), spec.dtype)
        return _leaf(spec, samples, 1, given_one_by_one=True)
    if isinstance(spec, Group):
        return spec.pack(
            {
                key: from_samples(child, [member(spec, sample, key) for sample in samples])
                for key, child in spec.children.items()
            }
        )
    lists = [items_of(spec, sample) for sample in samples]
    lengths = np.array([len(items) for items in lists], np.int32)
    check_list_size(spec, int(lengths.max(initial=0)))
    filled = [items for items in lists if len(items)]
    if filled and all(isinstance(items, np.ndarray) and items.dtype != object for items in filled):
        elements = trees.concatenate([dense(spec.element, items, 1) for items in filled])
    else:
        elements = from_samples(spec.element, list(itertools.chain.from_iterable(filled)))
    return Packed(elements, lengths).padded()


def dense(spec: Spec, value: Any, rank: int, seq_lens: list[np.ndarray] | None = None) -> Tree:
    """Converts a batch with `rank` leading axes, in any accepted form, to the dense form.

    Args:
        spec: What one step is.
        value: Arrays in the space's structure, nested lists of members of the space, or a mix. A `Sequence`
            may be `Padded`.
        rank: 1 for `[B, ...]`, 2 for `[B, T, ...]`.
        seq_lens: If given, rows may differ in length; they are padded and their lengths appended here.
    """
    if isinstance(spec, Group) and isinstance(value, Mapping if spec.is_dict else tuple):
        return spec.pack(
            {
                key: dense(child, member(spec, value, key), rank, seq_lens)
                for key, child in spec.children.items()
            }
        )
    if isinstance(spec, Items) and isinstance(value, Padded):
        values = dense(spec.element, value.values, rank + 1)
        return Padded(values, _lengths(spec, value.lengths, trees.flatten(values)[0].shape[: rank + 1]))
    if isinstance(spec, Leaf) and (not isinstance(value, list | tuple) or rank == 1):
        return _leaf(spec, value, rank)
    if rank == 0:
        return trees.take(from_samples(spec, [value]), 0)
    rows = _rows(spec, value)
    if rank == 1:
        return from_samples(spec, rows)
    parts = [dense(spec, row, rank - 1) for row in rows]
    if not parts:
        raise ValueError(f"`{spec.name}` is empty: expected at least one row.")
    lengths = np.array([len(trees.flatten(part)[0]) for part in parts], np.int32)
    if lengths.min() != lengths.max():
        if seq_lens is None:
            raise ValueError(f"`{spec.name}` has rows of lengths {lengths.tolist()}: expected equal lengths.")
        seq_lens.append(lengths)
    return trees.stack(parts)


def to_samples(spec: Spec, tree: Tree) -> list[Any]:
    """Splits a dense value `[N, ...]` into N members of the space, in the space's own dtypes."""
    if isinstance(spec, Leaf):
        array = tree.astype(spec.space.dtype)
        return list(array) if spec.discrete or spec.shape else [array[i, ...] for i in range(len(array))]
    if isinstance(spec, Group):
        columns = [to_samples(child, tree[key]) for key, child in spec.children.items()]
        return [_member_of(spec, dict(zip(spec.children, row))) for row in zip(*columns)]
    lists = [trees.take(tree.values, (row, slice(length))) for row, length in enumerate(tree.lengths)]
    if spec.stacked:
        return [_stacked(spec.element, items) for items in lists]
    return [tuple(to_samples(spec.element, items)) for items in lists]


def _stacked(spec: Spec, items: Tree) -> Any:
    """Dense items `[N, ...]` as Gymnasium stacks them: arrays by key, and a tuple of what is no array."""
    if type(spec) is Group:
        return spec.pack({key: _stacked(part, items[key]) for key, part in spec.children.items()})
    return np.asarray(items, spec.space.dtype) if isinstance(spec, Leaf) else tuple(to_samples(spec, items))


def map_leaves(function: Callable[..., Any], spec: Spec, tree: Tree) -> Tree:
    """Applies `function(leaf, array)` to each leaf's array, and keeps list lengths as they are."""
    if isinstance(spec, Items):
        return Padded(map_leaves(function, spec.element, tree.values), tree.lengths)
    if isinstance(spec, Group):
        return spec.pack({key: map_leaves(function, part, tree[key]) for key, part in spec.children.items()})
    return function(spec, tree)


def real_nodes(spec: Spec, tree: Tree, real: np.ndarray) -> Iterator[tuple[Spec, Tree, np.ndarray]]:
    """Yields each node, parents first, with its value and which of its leading positions are real.

    Those are within `real`, within a list's length, and of the alternative that a OneOf holds.
    """
    yield spec, tree, real
    if isinstance(spec, Items) and isinstance(tree, Packed):
        chosen = tree[real]
        yield from real_nodes(spec.element, chosen.real_items(), np.ones(chosen.lengths.sum(), bool))
    elif isinstance(spec, Items):
        slots = np.arange(trees.flatten(tree.values)[0].shape[real.ndim])
        yield from real_nodes(spec.element, tree.values, real[..., None] & (slots < tree.lengths[..., None]))
    elif isinstance(spec, Group):
        for key, child in spec.children.items():
            yield from real_nodes(child, tree[key], spec.real_in(key, tree, real))


def real_leaves(spec: Spec, tree: Tree, real: np.ndarray) -> Iterator[tuple[Leaf, np.ndarray, np.ndarray]]:
    """The arrays among `real_nodes`."""
    for node, value, counted in real_nodes(spec, tree, real):
        if isinstance(node, Leaf):
            yield node, value, counted


def to_space_dtypes(spec: Spec, tree: Tree) -> Tree:
    """A dense value in the dtypes that the space declares, as a vector env takes it."""
    return map_leaves(lambda leaf, array: np.asarray(array, leaf.space.dtype), spec, tree)


def default_sample(spec: Spec) -> Tree:
    """One harmless dense member, `[...]`: ones clipped to the bounds, and one-item lists."""
    if isinstance(spec, Items):
        return Padded(trees.map_tree(lambda x: x[None], default_sample(spec.element)), np.ones((), np.int32))
    if isinstance(spec, Group):
        parts = {key: default_sample(child) for key, child in spec.children.items()}
        if isinstance(spec, Graph):
            parts["edge_links"].values[:] = 0  # from its one node to itself
        return spec.pack(parts)
    return np.asarray(np.clip(np.ones(spec.shape), spec.low, spec.high), spec.dtype)


@functools.lru_cache(maxsize=256)
def default_member(spec: Spec) -> Any:
    """That as a member of the space."""
    return to_samples(spec, trees.stack([default_sample(spec)]))[0]


class MissingValueError(ValueError):
    """A step holds NaN."""


class NotInSpaceError(ValueError):
    """A step holds a choice that its space lacks, or a number outside its bounds."""


def check_values(
    spec: Spec, tree: Tree, real: np.ndarray, where: Callable[..., str], *, bounds: bool = False
) -> None:
    """Refuses NaN, infinity and discrete values outside the space, wherever `real` is true.

    Args:
        spec: What one step is.
        tree: A dense value.
        real: Booleans with the shape of its leading axes.
        where: Turns the leading indices of a bad step into words, such as "env 3, step 17".
        bounds: Whether Box entries must lie within their bounds too, as actions must.
    """
    for leaf, array, counted in real_nodes(spec, tree, real):
        if not isinstance(leaf, Leaf):
            if isinstance(leaf, Graph):
                graphs.check_links(leaf, array, counted, lambda *index: where(*index[: real.ndim]))
            continue
        good = np.asarray((array >= leaf.low) & (array <= leaf.high) if leaf.discrete else np.isfinite(array))
        if leaf.dtype != array.dtype and leaf.dtype == np.uint8:
            _as_bytes(leaf, np.nan_to_num(array[counted]))
        if bounds:
            good = np.asarray(good & (array >= leaf.low) & (array <= leaf.high))
        if np.count_nonzero(good) == good.size:
            continue
        bad = counted & ~good.reshape(*counted.shape, -1).all(-1)
        if bad.any():
            index = tuple(int(i) for i in np.argwhere(bad)[0])
            value = array[index][~good[index]].flat[0]
            found = "a value that is not a whole number" if leaf.discrete and value == NOT_WHOLE else value
            expected = f"a member of {leaf.space}" if leaf.discrete or bounds else "finite float32 numbers"
            kind = (
                MissingValueError
                if np.isnan(value)
                else NotInSpaceError
                if leaf.discrete or bounds
                else ValueError
            )
            raise kind(
                f"`{leaf.name}` holds {found} at {where(*index[: real.ndim])}: expected {expected}. "
                "Correct the value or the space."
            )


def member(spec: Group, value: Any, key: Any) -> Any:
    """`value[key]`, with an error that names the part that is missing."""
    if isinstance(spec, Graph) and isinstance(value, spaces.GraphInstance):
        if "edges" not in spec.children and value.edges is not None and list(value.edges):
            raise ValueError(
                f"`{spec.name}` has `edges`, and its space has no `edge_space`. Give it one, or pass "
                "`edges=None` for links without features."
            )
        found = getattr(value, key)
        return () if found is None else found
    if isinstance(spec, OneOf) and isinstance(value, tuple | list | np.ndarray) and len(value) == 2:
        index, held = value
        if key == "index":
            return index
        return held if np.array_equal(index, int(key)) else default_member(spec.children[key])
    if spec.is_dict:
        if isinstance(value, Mapping) and key in value:
            return value[key]
        if isinstance(value, Mapping) and str(key) in value:  # JSON turns every key into a string
            return value[str(key)]
        given = f"the keys {list(value)}" if isinstance(value, Mapping) else f"a {type(value).__name__}"
        other = {Graph: "a GraphInstance or ", OneOf: "a pair (index, value) or "}.get(type(spec), "")
        raise ValueError(f"`{spec.name}`: expected {other}a dict with the key {key!r}, got {given}.")
    if not hasattr(value, "__len__") or isinstance(value, Mapping) or len(value) != len(spec.children):
        raise ValueError(f"`{spec.name}`: expected a tuple of {len(spec.children)} parts, got {value!r:.80}.")
    return value[key]


def check_shape(leaf: Leaf, shape: Sequence[int | None], rank: int) -> None:
    """Refuses an array that is not `rank` leading axes and then the leaf's shape."""
    if len(shape) != rank + len(leaf.shape) or any(
        found not in (None, wanted) for found, wanted in zip(shape[rank:], leaf.shape)
    ):
        axes = [*["batch", "time", *["items"] * rank][:rank], *leaf.shape]
        raise ValueError(
            f"`{leaf.name}` has shape {list(shape)}: expected [{', '.join(map(str, axes))}], since one value "
            f"is {describe(leaf)}. Add a missing axis with `x[None]`, or correct the space."
        )


def check_list_size(spec: Items, size: int) -> None:
    if size > MAX_ITEMS:
        raise ValueError(f"`{spec.name}` holds {size} items: expected at most {MAX_ITEMS}. Shorten the list.")


def _leaf(leaf: Leaf, value: Any, rank: int, *, given_one_by_one: bool = False) -> np.ndarray:
    try:
        array = np.asarray(value)
        if array.dtype == object:
            array = np.array(array.tolist())
    except ValueError:
        shapes = sorted({np.asarray(part, object).shape for part in value})
        raise ValueError(
            f"`{leaf.name}` mixes values of the shapes {shapes}: expected each to have shape {leaf.shape}."
        ) from None
    if array.dtype.kind not in "biuf":
        raise TypeError(f"`{leaf.name}` has dtype {array.dtype}: expected numbers, as in {leaf.space}.")
    if array.shape == (0,) and rank == 1:
        array = array.reshape(0, *leaf.shape)
    if array.shape[rank:] != leaf.shape or array.ndim < rank:
        if given_one_by_one:  # The user never saw the axis along which the values were stacked.
            raise ValueError(_wrong_shape(leaf, array.shape[1:]))
        check_shape(leaf, array.shape, rank)
    if array.dtype == leaf.dtype:
        return array
    with np.errstate(invalid="ignore", over="ignore"):
        cast = array.astype(leaf.dtype)
        if leaf.dtype == np.float32:
            _warn_if_rounded(leaf, array, cast)
            return cast
        if (cast == array).all():
            return cast
        if leaf.discrete:
            return np.where(cast == array, cast, NOT_WHOLE)
        # Sequences may hold padding, and NaN must reach `check_values`. The gate rounds what is left here.
        return _as_bytes(leaf, array) if rank < 2 and np.isfinite(array).all() else array.astype(np.float32)


def _wrong_shape(leaf: Leaf, shape: tuple[int, ...]) -> str:
    # Any other reshaping would scramble the entries.
    only_ones_differ = [size for size in shape if size != 1] == [size for size in leaf.shape if size != 1]
    remedy = f"Pass `np.reshape(x, {leaf.shape})`" if only_ones_differ else "Pass a value of that shape"
    return (
        f"`{leaf.name}` has shape {list(shape)}: expected {list(leaf.shape)}, since one value is "
        f"{describe(leaf)}. {remedy}, or correct the space."
    )


def _as_bytes(leaf: Leaf, array: np.ndarray) -> np.ndarray:
    """The nearest uint8 values, which are all that replays, logs and exports can hold of a uint8 Box."""
    rounded = np.clip(np.round(array), 0, 255).astype(np.uint8)
    if (rounded != array).any():
        warn(
            f"`{leaf.name}` is declared with the dtype uint8, and holds values that are no whole numbers "
            "from 0 to 255. They are rounded to the nearest such number. To keep them, declare the Box "
            "with `dtype=np.float32`."
        )
    return rounded


def _warn_if_rounded(leaf: Leaf, array: np.ndarray, cast: np.ndarray) -> None:
    """Names an entry whose variation is lost in float32, such as a time stamp."""
    count = array.size // max(leaf.size, 1)
    if count < PRECISION_SAMPLE or not leaf.name.startswith("observation"):
        return
    stride = count // PRECISION_SAMPLE
    exact, rounded = (values.reshape(count, leaf.size)[::stride] for values in (array, cast))
    error = np.abs(exact - rounded).max(0)
    spread = np.ptp(exact.astype(np.float64), axis=0)
    # Variation within float64's own rounding is no signal.
    lost = (spread > 1e-13 * np.abs(rounded[0])) & (error > 0.05 * spread) & np.isfinite(error)
    if lost.any():
        warn(
            f"Entry {lost.argmax()} of `{leaf.name}` varies by too little for its size: policies compute in "
            "float32, which rounds much of that away. Subtract its offset, in the env or the log."
        )


def _member_of(spec: Group, parts: dict[Any, Any]) -> Any:
    if isinstance(spec, Graph):
        if not len(parts["edge_links"]):
            return spaces.GraphInstance(parts["nodes"], None, None)
        return spaces.GraphInstance(parts["nodes"], parts.get("edges"), parts["edge_links"])
    return (parts["index"], parts[str(parts["index"])]) if isinstance(spec, OneOf) else spec.pack(parts)


def _rows(spec: Spec, value: Any) -> Sequence[Any]:
    if isinstance(value, Mapping | str | spaces.GraphInstance) or not hasattr(value, "__len__"):
        raise ValueError(
            f"`{spec.name}`: expected a list or array with one {describe(spec)} in each row, "
            f"got {value!r:.80}."
        )
    return value


def items_of(spec: Items, sample: Any) -> Sequence[Any]:
    """The items of one list, whether it comes stacked or item by item."""
    element = spec.element
    if isinstance(sample, Padded):
        return to_samples(element, dense(element, sample.values, 1))[: int(sample.lengths)]
    if isinstance(element, Group) and (
        isinstance(sample, Mapping)
        or (spec.stacked and not element.is_dict and isinstance(sample, tuple) and sample)
    ):
        return to_samples(element, dense(element, sample, 1))
    return _rows(spec, sample)


def _lengths(spec: Items, lengths: Any, shape: tuple[int, ...]) -> np.ndarray:
    array = np.asarray(lengths)
    check_list_size(spec, shape[-1])
    if array.shape != shape[:-1] or array.dtype.kind not in "iuf":
        raise ValueError(
            f"The lengths of `{spec.name}` are {array.dtype} of shape {list(array.shape)}: "
            f"expected integers of shape {list(shape[:-1])}."
        )
    with np.errstate(invalid="ignore"):
        cast = array.astype(np.int32)
    return np.where(cast == array, cast, NOT_WHOLE)


def check_lengths(spec: Spec, tree: Tree, real: np.ndarray, where: Callable[..., str]) -> None:
    """Refuses a `Padded` whose lengths exceed its width on a real step: nothing is cut off silently."""
    if isinstance(spec, Group):
        for key, child in spec.children.items():
            check_lengths(child, tree[key], spec.real_in(key, tree, real), where)
    elif isinstance(spec, Items):
        width, rank = trees.flatten(tree.values)[0].shape[real.ndim], real.ndim
        bad = real & ((tree.lengths < 0) | (tree.lengths > width))
        if bad.any():
            index = tuple(int(i) for i in np.argwhere(bad)[0])
            raise ValueError(
                f"`{spec.name}` has length {tree.lengths[index]} at {where(*index)}: expected a whole number "
                f"from 0 to {width}, the width of its values."
            )
        inside = real[..., None] & (np.arange(width) < tree.lengths[..., None])
        check_lengths(spec.element, tree.values, inside, lambda *index: where(*index[:rank]))
