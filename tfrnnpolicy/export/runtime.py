"""Running an export of any format on batches of dense NumPy inputs. It needs only that format's runtime."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tfrnnpolicy._internal import files
from tfrnnpolicy.export import description as descriptions
from tfrnnpolicy.export.forked import watched
from tfrnnpolicy.export.formats import FORMATS, MODEL_FILES
from tfrnnpolicy.export.signature import COMPACT, GREEDY, OPTIONAL_OUTPUTS, SAMPLE, Call, Signature, signature
from tfrnnpolicy.spaces.familiar import Ranges
from tfrnnpolicy.spaces.interface import Interface


class Runner:
    """A policy's served step. It holds no state.

    Attributes:
        format: A key of `FORMATS`, or "live".
        interface: What it takes and gives, without critic-only keys.
        state_size: The floats in each row of the state.
        description: The export's `policy.json`; empty for a live network.
        familiar_ranges: Gives the ranges of the observations that the policy was trained on.
        version: The export's, if its folder is named by one.
    """

    def __init__(
        self,
        format: str,
        interface: Interface,
        signatures: list[Signature],
        prepare: Callable[[Signature], Call],
        description: dict[str, Any],
    ):
        self.format, self.interface, self.description = format, interface, description
        self.signatures = {found.name: found for found in signatures}
        self.state_size: int = signatures[0].inputs.tree["state"].shape[1]
        self.familiar_ranges: Callable[[], Ranges] = lambda: description.get("familiar", {})
        self.version: int | None = None
        self._prepare = prepare
        self._calls: dict[str, Call] = {}

    def prepare(self, name: str) -> Call:
        """Makes a signature ready, which its first run would do otherwise."""
        if name not in self.signatures:
            raise ValueError(
                f"An export in the format {self.format!r} only acts greedily. To sample, use the live policy "
                "or export it as 'tf_saved_model'."
            )
        if name not in self._calls:
            if self.format in ("live", "tf_saved_model"):
                self._calls[name] = watched(watched(self._prepare)(self.signatures[name]))
            else:
                self._calls[name] = self._prepare(self.signatures[name])
        return self._calls[name]

    def run(self, inputs: Mapping[str, Any], name: str | None = None) -> dict[str, Any]:
        """All outputs of one step. Bad rows raise nothing: see `valid`.

        Args:
            inputs: The interface's dense inputs `[B, ...]`, `state` `[B, state_size]` and, to sample, `seed`
                `[B, 2]`. Other entries are ignored.
            name: The signature; by default `SAMPLE` if there is a seed, and else `GREEDY`.
        """
        name = name or (GREEDY if inputs.get("seed") is None else SAMPLE)
        call = self._calls.get(name) or self.prepare(name)
        _, takes, gives = self.signatures[name]
        arrays = [np.asarray(array, port.dtype) for array, port in zip(takes.flatten(inputs), takes.ports)]
        return gives.unflatten(call(arrays))


def load(path: files.PathLike, *, default_threads: bool = False) -> Runner:
    """Opens an export: its folder, its model file, or a folder of versions, of which the highest is taken."""
    folder = newest_export(files.local_path(path))
    description = descriptions.read(folder)
    try:
        format = FORMATS[description["format"]]
        interface = Interface.from_json(description["interface"])
        given = {port["name"] for port in description["signatures"][GREEDY]["outputs"]}
        names = [*format.signatures, *(name for name in COMPACT if name in description["signatures"])]
        batch_size = description.get("batch_size")
        found = [
            signature(name, interface, description["state_size"], given & {*OPTIONAL_OUTPUTS}, batch_size)
            for name in names
        ]
        if any(description["signatures"][name]["inputs"] != inputs.to_json() for name, inputs, _ in found):
            raise ValueError("the spaces and the inputs disagree")
    except (KeyError, TypeError, ValueError, AttributeError, AssertionError) as error:
        raise descriptions.damaged(folder, f"{descriptions.FILE} makes no sense ({error!r:.200})") from error
    model = descriptions.read_model(folder / format.file, description)

    def prepare(one: Signature) -> Call:
        call = format.read(model, one, default_threads)
        return call if batch_size is None else _row_by_row(call)

    runner = Runner(description["format"], interface, found, prepare, description)
    runner.version = int(name) if (name := folder.resolve().name).isdecimal() else None
    return runner


def _row_by_row(call: Call) -> Call:
    """A signature of one row, for any number of rows."""

    def for_each_row(arrays: list[np.ndarray]) -> list[np.ndarray]:
        rows = [call([array[row : row + 1] for array in arrays]) for row in range(len(arrays[0]))]
        return [np.concatenate(parts) for parts in zip(*rows)]

    return for_each_row


def newest_export(path: Path) -> Path:
    """The folder that a path of an export stands for."""
    if not path.exists():
        raise FileNotFoundError(f"There is no export at {path}. Pass the path that `policy.export` returned.")
    if not path.is_dir():
        if path.name in (descriptions.FILE, *MODEL_FILES):
            return path.parent
        raise ValueError(
            f"{path} is a file: expected the folder that `policy.export` returned. A `.keras` file is opened "
            "with `keras.saving.load_model`."
        )
    versions = [entry for entry in path.iterdir() if entry.name.isdecimal() and entry.is_dir()]
    if versions and not (path / descriptions.FILE).exists():
        return max(versions, key=lambda entry: int(entry.name))
    return path
