"""Logs that are already in memory: data frames, dicts of arrays, and RLDS datasets."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import GraphInstance

from tfrnnpolicy._internal.wording import errors_in
from tfrnnpolicy.logs.columns import Column, join_columns, take_rows
from tfrnnpolicy.logs.formats import arrow, layouts
from tfrnnpolicy.logs.formats.typed import TypedTable
from tfrnnpolicy.logs.load_options import LoadOptions
from tfrnnpolicy.logs.roles import is_usual
from tfrnnpolicy.logs.tables import ArrayTable, EpisodeTable, Table, block

FINAL = "final_observation"


def table_of(source: Any, options: LoadOptions) -> Table:
    """Of whatever `Episodes.load` takes beside a path."""
    if hasattr(source, "__arrow_c_stream__"):
        library = arrow.library("Reading a data frame")
        try:
            table = library.table(source)
        except (library.ArrowException, ValueError):
            if not hasattr(source, "reset_index"):
                raise
            source = _pandas_columns(source)
        else:
            return arrow.of(table, options)
    if isinstance(source, np.ndarray) and source.dtype.names:
        source = {name: source[name] for name in source.dtype.names}
    if isinstance(source, Mapping):
        arrays = ArrayTable.of(_columns(source))
        return layouts.recognized(TypedTable(arrays.shapes, arrays.load, options))
    if hasattr(source, "element_spec") and isinstance(source.element_spec, Mapping):
        return _rlds(source, options)
    raise TypeError(
        "`path`: expected a path, a pandas, Polars or Arrow table, a dict of columns or an RLDS dataset, "
        f"got {source!r:.80}. For a list of episodes, use `Episodes.from_list`."
    )


def episodes_table(episodes: Iterable[Any]) -> Table:
    """Of a dict of columns, or a data frame, for each episode."""
    tables = {}
    for number, episode in enumerate(episodes):
        if hasattr(episode, "__arrow_c_stream__"):
            episode = arrow.library("Reading a data frame").table(episode).to_pydict()
        if not isinstance(episode, Mapping):
            raise TypeError(
                f"Episode {number} is {episode!r:.80}: expected a dict of arrays or a data frame."
            )
        columns = _columns(episode)
        final = columns.pop(FINAL, None)
        name = next((name for name in columns if is_usual(name, "observation")), None)
        if final is not None:
            with errors_in(f"In episode {number}"):
                if name is None:
                    raise ValueError(f"`{FINAL}` needs the others under the name `observations`.")
                columns[name] = join_columns(name, [columns[name], _as_row(final, columns[name])])
        tables[number] = ArrayTable.of(columns)
    if not tables:
        raise ValueError("`episodes` is empty: expected at least one dict of arrays.")
    return layouts.with_next(EpisodeTable(tables))


def _pandas_columns(frame: Any) -> dict[str, Column]:
    """Of a frame that has no Arrow form: some column mixes numbers with text, or holds images."""
    if not frame.columns.is_unique:
        repeated = frame.columns[frame.columns.duplicated()].tolist()
        raise ValueError(f"The data frame has several columns named {repeated!s:.200}. Rename or drop them.")
    has_times = any(is_usual(str(name), "time") for name in frame.columns)
    is_timed = frame.index.dtype.kind == "M" and frame.index.name is None and not has_times
    if is_timed or any(frame.index.names):
        frame = frame.reset_index(names="timestamp" if is_timed else None)
    return {
        name: series.astype(object).where(series.notna(), None).tolist() for name, series in frame.items()
    }


def _rlds(dataset: Any, options: LoadOptions) -> Table:
    """Episodes whose `steps` are a dataset, or batched; or else a dataset of the steps themselves."""
    import tensorflow as tf  # The caller has, and reading other logs does not need it.

    if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise ValueError("The dataset never ends. Pass a part of it, with `dataset.take`.")

    def counted(values: Any) -> Any:
        arrays = tf.nest.map_structure(
            lambda x: x.to_list() if hasattr(x, "to_list") else np.asarray(x), values
        )
        options.reserve(sum(np.asarray(array).nbytes for array in tf.nest.flatten(arrays)))
        return arrays

    def steps_of(steps: Any) -> Mapping[str, Column]:
        if isinstance(steps, Mapping):
            return counted(steps)
        rows = [counted(step) for step in steps]
        return {name: _stacked([row[name] for row in rows]) for name in steps.element_spec}

    if "steps" not in dataset.element_spec:
        return ArrayTable.of(steps_of(dataset))
    table = episodes_table(steps_of(episode["steps"]) for episode in dataset)
    return layouts.without_rewards_if_absent(table, "reward")


def _stacked(rows: list[Any]) -> Column:
    if rows and isinstance(rows[0], Mapping):
        return {key: _stacked([row[key] for row in rows]) for key in rows[0]}
    return block(rows)


def _columns(given: Mapping[Any, Any]) -> dict[str, Column]:
    columns: dict[str, Column] = {}
    for name, value in given.items():
        if name in ("next", "collector") and hasattr(value, "items"):  # as TorchRL nests them
            columns |= {f"{name}/{key}": _array(part) for key, part in value.items()}
        else:
            columns[str(name)] = value if name == FINAL else _array(value)
    return columns


def _array(value: Any) -> Column:
    """Tensors and series as NumPy."""
    if isinstance(value, Mapping):
        return {key: _array(part) for key, part in value.items()}
    if not hasattr(value, "__array__"):
        return value
    array = np.asarray(value)
    return array.tolist() if array.dtype == object else array


def _as_row(member: Any, like: Column) -> Column:
    if isinstance(like, Mapping) and isinstance(member, GraphInstance):
        member = {key: () if part is None else part for key, part in member._asdict().items()}
    elif isinstance(like, Mapping) and isinstance(member, tuple):
        # A OneOf. Any value will do for the alternatives that it does not hold.
        index, held = member
        own = {"index": np.array([index]), str(index): _as_row(held, like[str(index)])}
        return take_rows(like, np.array([0])) | own
    if isinstance(like, Mapping):
        if not isinstance(member, Mapping) or like.keys() - member.keys():
            found = f"the keys {list(member)}" if isinstance(member, Mapping) else f"{member!r:.60}"
            raise ValueError(f"`{FINAL}` has {found}: expected the keys {list(like)}, as the steps have.")
        return {key: _as_row(member[key], part) for key, part in like.items()}
    if isinstance(member, Mapping) and isinstance(like, np.ndarray):
        raise ValueError(f"`{FINAL}` has the keys {list(member)}: expected an array, as the steps have.")
    if type(like) is tuple:
        return tuple(map(_as_row, member, like))
    return np.asarray(member)[None] if isinstance(like, np.ndarray) else [member]
