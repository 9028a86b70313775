"""Minari datasets in its hdf5, arrow and parquet formats, read without Minari or the env that made them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import io
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tfrnnpolicy._internal import checks, trees
from tfrnnpolicy._internal.wording import errors_in
from tfrnnpolicy.data.store import offsets_of
from tfrnnpolicy.logs.columns import Column, count_rows, marked
from tfrnnpolicy.logs.formats import arrow, hdf5, layouts
from tfrnnpolicy.logs.formats.reading import decoding
from tfrnnpolicy.logs.inference import supported_part
from tfrnnpolicy.logs.load_options import LoadOptions
from tfrnnpolicy.logs.log import Declared, EndMarks, Finals, Log
from tfrnnpolicy.logs.tables import ArrayTable, EpisodeTable, Table
from tfrnnpolicy.spaces.serialize import space_from_json
from tfrnnpolicy.spaces.spec import MASK_KEY, Group, Leaf, Spec, action_spec, holds_mask, observation_spec

# Gives one episode's array at a path such as ("observations", "pos"), or None. Integers index tuples.
_Fetch = Callable[[tuple[Any, ...]], np.ndarray | None]
_JPEG = b"\xff\xd8\xff"
_PER_STEP = ("rewards", "terminations", "truncations")


def is_dataset(folder: Path) -> bool:
    """Whether this is a dataset's `data` folder."""
    metadata = folder / "metadata.json"
    return metadata.is_file() and any(
        key in metadata.read_bytes() for key in (b'"data_format"', b'"env_spec"')
    )


def read(path: Path, options: LoadOptions) -> Iterator[Log | Table]:
    options.refuse_table_options("a Minari dataset")
    folder = path if path.is_dir() else path.parent
    with decoding("metadata.json"):
        metadata = json.loads((folder / "metadata.json").read_bytes())
        data_format = metadata.get("data_format", "hdf5")
        count = int(metadata["total_episodes"]) if "total_episodes" in metadata else None
        stated = [metadata.get(f"{name}_space") for name in ("observation", "action")]
        found = [space_from_json(_translate(json.loads(text))) for text in stated if text]
    checks.one_of("data_format", data_format, ("hdf5", "arrow", "parquet"))
    count = _count_episodes(folder, data_format, options) if count is None else count
    if count < 1:
        raise ValueError("The dataset has no episodes: expected at least one.")
    given = [options.observation_space, options.action_space]
    observation_space, action_space = found if len(found) == 2 else given
    if observation_space is None or action_space is None:
        yield from _without_spaces(folder, count, data_format, options)
        return
    observation, action = observation_spec(supported_part(observation_space, [])), action_spec(action_space)
    mask_path = ("observations" if holds_mask(observation_space) else "infos", MASK_KEY)
    in_hdf5 = data_format == "hdf5"

    episodes, finals = [], []
    fetchers = _hdf5_episodes(folder, count, options) if in_hdf5 else _arrow_episodes(folder, count, options)
    for index, fetch in enumerate(fetchers):
        with errors_in(f"In episode {index}"):
            seen = {"observations": _read_tree(observation, ("observations",), fetch, options)}
            if (mask := fetch(mask_path)) is not None:
                seen[MASK_KEY] = mask
            done = {name: _required(fetch, (name,)) for name in _PER_STEP}
            done["actions"] = _read_tree(action, ("actions",), fetch, options)
            # The table formats fill these up to the length of the observations.
            done = done if in_hdf5 else trees.take(done, slice(-1))
            episodes.append({**trees.take(seen, slice(-1)), **done})
            finals.append(trees.take(seen, slice(-1, None)))
            if not count_rows(episodes[-1]) or episodes[-1].keys() != episodes[0].keys():
                raise ValueError("Expected at least one step, and action masks in all episodes or in none.")
    last = offsets_of([len(episode["rewards"]) for episode in episodes])[1:] - 1
    steps, final = trees.concatenate(episodes), trees.concatenate(finals)
    yield Log(
        steps["observations"],
        steps["actions"],
        steps["rewards"],
        EndMarks(steps["terminations"], steps["truncations"], marked(last[-1] + 1, last)),
        action_mask=steps.get(MASK_KEY),
        finals=Finals(last, final["observations"], final.get(MASK_KEY)),
        declared=Declared(observation_space, action_space),
    )


def _count_episodes(folder: Path, data_format: str, options: LoadOptions) -> int:
    if data_format != "hdf5":
        return sum(path.name.isdigit() for path in folder.iterdir())
    with hdf5.open_arrays(folder / "main_data.hdf5", dataclasses.replace(options)) as table:
        return len({name.partition("/")[0] for name in table.names if name.startswith("episode_")})


def _without_spaces(folder: Path, count: int, data_format: str, options: LoadOptions) -> Iterator[Table]:
    """Minari would make the env that `env_spec` names, which runs code. The spaces are inferred instead."""
    advice = "Pass its env's `observation_space=` and `action_space=`."
    with contextlib.ExitStack() as files:
        if data_format == "hdf5":
            table = layouts.recognized(
                files.enter_context(hdf5.open_arrays(folder / "main_data.hdf5", options))
            )
        else:
            table = _arrow_table(folder, count, options)
        table.count("rewards")
        if any(_holds_jpeg(table.column(name)) for name in table.names if name.startswith("observations")):
            raise ValueError(f"The dataset states no spaces, which are needed to unpack its images. {advice}")
        table.notes = [
            f"The dataset states no spaces, and its env is not made, since that runs code. {advice}"
        ]
        yield table


def _holds_jpeg(column: Column) -> bool:
    if isinstance(column, Mapping):
        return any(map(_holds_jpeg, column.values()))
    first = column[0] if isinstance(column, list | np.ndarray) else None
    return isinstance(first, bytes | np.ndarray) and bytes(first)[: len(_JPEG)] == _JPEG


def _arrow_table(folder: Path, count: int, options: LoadOptions) -> EpisodeTable:
    episodes = {}
    for index, fetch in enumerate(_arrow_episodes(folder, count, options)):
        columns = {name: trees.take(fetch((name,)), slice(-1)) for name in ("actions", *_PER_STEP)}
        columns |= {"observations": fetch(("observations",)), MASK_KEY: fetch(("infos", MASK_KEY))}
        episodes[index] = ArrayTable.of(
            {name: column for name, column in columns.items() if column is not None}
        )
    return EpisodeTable(episodes)


def _translate(space: dict[str, Any]) -> dict[str, Any]:
    """Minari's JSON for a space as ours."""
    match space["type"]:
        case "Dict":
            return {**space, "spaces": [[key, _translate(part)] for key, part in space["subspaces"].items()]}
        case "Tuple":
            return {**space, "spaces": [_translate(part) for part in space["subspaces"]]}
        case "Text":
            return {"type": "Ignored"}
    return space


def _read_tree(spec: Spec, path: tuple[Any, ...], fetch: _Fetch, options: LoadOptions) -> Any:
    if isinstance(spec, Group):
        return spec.pack(
            {key: _read_tree(part, (*path, key), fetch, options) for key, part in spec.children.items()}
        )
    assert isinstance(spec, Leaf), "Minari has no Sequence spaces"
    array = _required(fetch, path)
    image = spec.dtype == np.uint8 and len(spec.shape) > 1
    # Pixels can begin like a JPEG too, but only they have the space's size.
    if image and array.size != len(array) * spec.size and bytes(array[0][:3]) == _JPEG:
        return _decode_images(spec, array, options)
    if array.size != len(array) * spec.size:
        raise ValueError(f"`{spec.name}` has shape {list(array.shape)}: expected members of {spec.space}.")
    return array.reshape(len(array), *spec.shape)


def _required(fetch: _Fetch, path: tuple[Any, ...]) -> np.ndarray:
    array = fetch(path)
    if array is None or not array.ndim:
        raise ValueError(f"`{'/'.join(map(str, path))}` is missing: the dataset is incomplete.")
    return array


def _decode_images(leaf: Leaf, frames: np.ndarray, options: LoadOptions) -> np.ndarray:
    library = checks.require("PIL.Image", "logs", "Reading Minari's images")
    options.reserve(len(frames) * leaf.size)
    images = np.empty((len(frames), *leaf.shape), np.uint8)
    for row, frame in enumerate(frames):
        with decoding(f"the image in row {row}"), library.open(io.BytesIO(frame), formats=["JPEG"]) as image:
            if image.size != (leaf.shape[1], leaf.shape[0]):
                raise ValueError(f"its size is {image.size} and its space is {leaf.space}")
            images[row] = np.asarray(image).reshape(leaf.shape)
    return images


def _hdf5_episodes(folder: Path, count: int, options: LoadOptions) -> Iterator[_Fetch]:
    with hdf5.open_arrays(folder / "main_data.hdf5", options) as table:
        names = set(table.names)

        def fetch(index: int, path: tuple[Any, ...]) -> np.ndarray | None:
            name = "/".join(
                [f"episode_{index}", *(f"_index_{key}" if isinstance(key, int) else key for key in path)]
            )
            return table.load(name) if name in names else None

        yield from (functools.partial(fetch, index) for index in range(count))


def _arrow_episodes(folder: Path, count: int, options: LoadOptions) -> Iterator[_Fetch]:
    library = arrow.library("Reading Minari's arrow and parquet formats")

    def load(path: Path) -> Any:
        if path.suffix != ".parquet":
            return arrow.open_ipc(path, options)
        table = arrow.parquet_table(path, options)
        return library.table({name: library.chunked_array(table.chunks(name)) for name in table.names})

    def fetch(array: Any, path: tuple[Any, ...]) -> np.ndarray | None:
        for key in map(str, path):
            if not library.types.is_struct(array.type) or array.type.get_field_index(key) < 0:
                return None
            array = array.field(key)
        return arrow.to_column("/".join(map(str, path)), [array], "row {}".format, options)

    for index in range(count):
        tables = [load(path) for path in sorted((folder / str(index)).glob("part-*"))]
        with decoding(f"episode {index}"):
            rows = library.concat_tables(tables).to_struct_array().combine_chunks()
        yield functools.partial(fetch, rows)
