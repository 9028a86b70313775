"""The file that `Episodes.save` writes: an npz archive of plain arrays and one JSON header."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from tfrnnpolicy._internal import files, lists, trees
from tfrnnpolicy.data.store import Store
from tfrnnpolicy.logs.formats.reading import decoding
from tfrnnpolicy.logs.load_options import LoadOptions
from tfrnnpolicy.logs.log import Declared, EndMarks, Finals, Log
from tfrnnpolicy.logs.tables import ArrayTable
from tfrnnpolicy.spaces import dense
from tfrnnpolicy.spaces.names import checked_names
from tfrnnpolicy.spaces.serialize import space_from_json, space_to_json
from tfrnnpolicy.spaces.spec import Spec, action_spec, observation_spec

HEADER = "tfrnnpolicy_episodes"
FORMAT_VERSION = 2


def write(store: Store, path: files.PathLike) -> None:
    header = {
        "format_version": FORMAT_VERSION,
        "observation_space": space_to_json(store.observation_space),
        "action_space": space_to_json(store.action_space),
        "masked": "action_mask" in store.steps,
        "names": store.names,
        "is_timed": store.is_timed,
        "mask_shapes": store.mask_shapes,
    }
    arrays: dict[str, Any] = {
        HEADER: np.frombuffer(json.dumps(header).encode(), np.uint8),
        "final_steps": np.cumsum(store.lengths)[store.has_final] - 1,
    }
    for name, tree in {
        **store.in_order(),
        **{f"final_{key}": tree for key, tree in store.finals.items()},
    }.items():
        parts = trees.flatten(lists.to_stored(tree))
        arrays.update(zip(_names(name, len(parts)), parts))
    # A stream, since NumPy would add ".npz" to a name.
    with files.staged(path) as draft, open(draft, "wb") as stream:
        np.savez(stream, allow_pickle=False, **arrays)


def read(table: ArrayTable, options: LoadOptions) -> Log:
    options.refuse_table_options("saved episodes")
    text = table.load(HEADER).tobytes()
    with decoding("the header"):
        header = json.loads(text)
        version = header.get("format_version")
    files.check_format_version("The episode file", version, FORMAT_VERSION)
    with decoding("the header"):
        observation_space, action_space = (
            space_from_json(header[f"{n}_space"]) for n in ("observation", "action")
        )
        masked = header["masked"]
        observation, action = observation_spec(observation_space), action_spec(action_space)
        mask_shapes = {key: list(map(int, shape)) for key, shape in header.get("mask_shapes", {}).items()}
        names = checked_names(header.get("names"), observation, action)

    def array(name: str) -> np.ndarray:
        if name not in table.names:
            raise ValueError(f"The array `{name}` is missing: the episode file is damaged.")
        return table.load(name)

    def tree(name: str, spec: Spec) -> Any:
        like = dense.default_sample(spec)
        stored = trees.unflatten(like, [array(part) for part in _names(name, len(trees.flatten(like)))])
        with decoding(f"`{name}`"):
            return stored if version == 1 else lists.from_stored(stored)  # version 1 padded its lists

    return Log(
        tree("observations", observation),
        tree("actions", action),
        array("rewards"),
        EndMarks(array("terminated"), array("truncated")),
        action_mask=array("action_mask") if masked else None,
        finals=Finals(
            array("final_steps"),
            tree("final_observations", observation),
            array("final_action_mask") if masked else None,
        ),
        declared=Declared(observation_space, action_space, names, mask_shapes),
        start_time=0.0 if header.get("is_timed") else None,
    )


def _names(field: str, count: int) -> list[str]:
    """Numbers name the parts of a nest, since its keys may hold any character."""
    return [field] if count == 1 else [f"{field}/{i}" for i in range(count)]
