"""Datasets that are a folder of files: LeRobot's, TorchRL's and those of Hugging Face's `datasets`."""

from __future__ import annotations

import json
import math
from pathlib import Path

import numpy as np

from tfrnnpolicy.logs.columns import natural_key
from tfrnnpolicy.logs.formats import arrow, layouts
from tfrnnpolicy.logs.formats.reading import decoding
from tfrnnpolicy.logs.load_options import LoadOptions
from tfrnnpolicy.logs.log import Log
from tfrnnpolicy.logs.tables import ArrayTable, JoinedTable, Table
from tfrnnpolicy.spaces.names import Names


def is_lerobot(folder: Path) -> bool:
    return (folder / "meta" / "info.json").is_file() and (folder / "data").is_dir()


def read_lerobot(folder: Path, options: LoadOptions) -> list[Log | Table]:
    """Steps are in `data/`. Cameras are videos or encoded images, and are left out."""
    with decoding("meta/info.json"):
        features = json.loads((folder / "meta" / "info.json").read_bytes())["features"]
        cameras = [name for name, found in features.items() if found["dtype"] in ("video", "image")]
        seen = [name for name in features if name.startswith("observation.") and name not in cameras]
    paths = sorted((folder / "data").rglob("[!.]*.parquet"), key=lambda path: natural_key(str(path)))
    if not paths or not (seen or "observation" in options.columns):
        raise ValueError("The LeRobot dataset has no steps in data/, or no observation but its cameras.")
    table = JoinedTable({str(path.relative_to(folder)): arrow.parquet_table(path, options) for path in paths})
    parts = {name.removeprefix("observation."): name for name in seen}
    table.layout = {"observation": parts, "time": None}
    table.notes = [f"Left out the cameras {', '.join(cameras)}."] if cameras else []
    entry_names: Names = {}
    paths_by_name = {name: f"observation/{key}" for key, name in parts.items()} | {"action": "action"}
    for name, path in paths_by_name.items():
        entries = features.get(name, {}).get("names")
        if isinstance(entries, dict) and len(entries) == 1:
            (entries,) = entries.values()
        is_chosen_by_user = path.partition("/")[0] in options.columns
        if (
            not is_chosen_by_user
            and isinstance(entries, list)
            and len(entries) == math.prod(features[name]["shape"])
        ):
            entry_names[path] = {"entries": list(map(str, entries))}
    table.entry_names = entry_names
    return [layouts.without_rewards_if_absent(layouts.with_next(table), "next.reward")]


def is_tensordict(folder: Path) -> bool:
    return (folder / "meta.json").is_file() and any(folder.glob("*.memmap"))


def read_tensordict(folder: Path, options: LoadOptions) -> list[Log | Table]:
    """What `TensorDict.memmap` writes. The arrays stay on the disk."""
    arrays: dict[str, np.ndarray] = {}
    for path in sorted(folder.rglob("*.memmap")):
        name = path.relative_to(folder).with_suffix("").as_posix()
        with decoding(f"`{name}`"):
            found = json.loads((path.parent / "meta.json").read_bytes())[path.stem]
            dtype = np.dtype(found["dtype"].removeprefix("torch."))
            if dtype.kind not in "biuf":
                raise ValueError(f"its dtype is {dtype}")
            arrays[name] = np.memmap(path, dtype, "r", shape=tuple(found["shape"]))
    if (folder / "storage_metadata.json").is_file():
        arrays = _written_rows(folder, arrays)
    return [layouts.recognized(ArrayTable.of(arrays))]


def _written_rows(folder: Path, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A replay buffer's storage is a ring, `[capacity]` or `[capacity, envs]`, which may not be full."""
    writer = folder.parent / "writer" / "metadata.json"
    with decoding("the replay buffer's metadata"):
        capacity, *envs = json.loads((folder / "meta.json").read_bytes())["shape"]
        count = json.loads((folder / "storage_metadata.json").read_bytes())["len"]
        oldest = json.loads(writer.read_bytes()).get("cursor", 0) if writer.is_file() else 0
        count //= math.prod(envs)
        rows = np.roll(np.arange(count), -oldest) if count == capacity and oldest else slice(count)
        return {name: array[rows].swapaxes(0, len(envs)) for name, array in arrays.items()}


def is_arrow_dataset(folder: Path) -> bool:
    return (folder / "state.json").is_file() and any(folder.glob("data-*.arrow"))


def read_arrow_dataset(folder: Path, options: LoadOptions) -> list[Log | Table]:
    """What `Dataset.save_to_disk` writes, as `imitation` calls it."""
    shards = [arrow.open_ipc(path, options) for path in sorted(folder.glob("data-*.arrow"))]
    with decoding("the Arrow files"):
        table = arrow.library().concat_tables(shards)
    return [arrow.of(table, options)]
