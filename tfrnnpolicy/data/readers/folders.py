"""Datasets that are a folder of files: LeRobot's, TorchRL's and those of Hugging Face's `datasets`."""

from __future__ import annotations

import json
import math
from pathlib import Path

import numpy as np

from tfrnnpolicy.data.log import Log
from tfrnnpolicy.data.readers import arrow, layouts
from tfrnnpolicy.data.readers.source import Request, decoding, natural_key
from tfrnnpolicy.data.readers.steps import read_table
from tfrnnpolicy.data.readers.tables import ArrayTable, JoinedTable, Table


def is_lerobot(folder: Path) -> bool:
    return (folder / "meta" / "info.json").is_file() and (folder / "data").is_dir()


def read_lerobot(folder: Path, request: Request) -> list[Log | Table]:
    """Steps are in `data/`. Cameras are videos or encoded images, and are left out."""
    with decoding("meta/info.json"):
        features = json.loads((folder / "meta" / "info.json").read_bytes())["features"]
        cameras = [name for name, found in features.items() if found["dtype"] in ("video", "image")]
        seen = [name for name in features if name.startswith("observation.") and name not in cameras]
    paths = sorted((folder / "data").rglob("[!.]*.parquet"), key=lambda path: natural_key(str(path)))
    if not paths or not (seen or "observation" in request.columns):
        raise ValueError("The LeRobot dataset has no steps in data/, or no observation but its cameras.")
    table = JoinedTable({str(path.relative_to(folder)): arrow.parquet_table(path, request) for path in paths})
    parts = {name.removeprefix("observation."): name for name in seen}
    table.layout = {"observation": parts, "time": None}
    table.notes = [f"Left out the cameras {', '.join(cameras)}."] if cameras else []
    log = read_table(layouts.without_rewards_if_absent(layouts.with_next(table), "next.reward"), request)
    for name, path in (
        {name: f"observation/{key}" for key, name in parts.items()} | {"action": "action"}
    ).items():
        if path.partition("/")[0] in request.columns:
            continue
        entries = features.get(name, {}).get("names")
        entries = next(iter(entries.values())) if isinstance(entries, dict) and len(entries) == 1 else entries
        if isinstance(entries, list) and len(entries) == math.prod(features[name]["shape"]):
            log.names[path] = {"entries": list(map(str, entries))}
    return [log]


def is_tensordict(folder: Path) -> bool:
    return (folder / "meta.json").is_file() and any(folder.glob("*.memmap"))


def read_tensordict(folder: Path, request: Request) -> list[Log | Table]:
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


def read_arrow_dataset(folder: Path, request: Request) -> list[Log | Table]:
    """What `Dataset.save_to_disk` writes, as `imitation` calls it."""
    shards = [arrow.open_ipc(path, request) for path in sorted(folder.glob("data-*.arrow"))]
    with decoding("the Arrow files"):
        table = arrow.library().concat_tables(shards)
    return [arrow.of(table, request)]
