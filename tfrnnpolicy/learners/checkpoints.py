"""Checkpoints: one `.npz` of plain arrays and a JSON header, replaced whole after each epoch."""

from __future__ import annotations

import dataclasses
import json
import shutil
import zipfile
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tfrnnpolicy import files
from tfrnnpolicy.storable import all_or_nothing

if TYPE_CHECKING:
    from tfrnnpolicy.learners.base import Learner
    from tfrnnpolicy.learners.loop import Run

FORMAT, FORMAT_VERSION, FILE_NAME = "tfrnnpolicy checkpoint", 1, "checkpoint.npz"


@dataclasses.dataclass
class Position:
    """How far a call to `fit` has come."""

    epoch: int = 0
    done: int = 0  # env steps
    stopped: bool = False  # nothing is left to do: a callback ended the call, or a later call has begun
    history: dict[str, list[float]] = dataclasses.field(default_factory=dict)


class Checkpoints:
    """The checkpoint of one folder, for the learner's `call`-th `fit`.

    Calls are counted, so that a script with several can be rerun: those already finished return at once.
    """

    def __init__(self, learner: Learner, folder: files.PathLike, call: int):
        self.learner, self.path, self.call = learner, Path(folder) / FILE_NAME, call
        self.histories: dict[str, Any] = {}

    def save(self, run: Run, position: Position) -> None:
        if not self.learner._cluster.is_chief:
            return
        self.histories[str(self.call)] = {key: list(map(float, row)) for key, row in position.history.items()}
        header = {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "model": self._identity(),
            "call": self.call,
        }
        header |= {"epoch": position.epoch, "done": position.done, "stopped": position.stopped}
        arrays = {f"variables/{i}": variable.numpy() for i, variable in enumerate(self._variables())}
        if run.replay is not None and self.learner._settings["checkpoint_replay"]:
            arrays |= {f"replay/{name}": array for name, array in run.replay.to_arrays().items()}
        text = json.dumps({**header, "histories": self.histories})
        with files.staged(self.path) as draft:
            np.savez(draft, header=np.frombuffer(text.encode(), np.uint8), **arrays)

    def restore(self, run: Run) -> Position:
        """Loads the checkpoint, if there is one. If it cannot be used, nothing changes."""
        cluster, position = self.learner._cluster, Position()
        if self.path.exists():
            try:
                position = self._load(run)
            except (
                ValueError,
                KeyError,
                TypeError,
                OSError,
                EOFError,
                zipfile.BadZipFile,
                zlib.error,
            ) as error:
                raise ValueError(
                    f"Cannot resume from {self.path}: {error}. To start afresh, use another `checkpoint_dir`."
                ) from error
        if cluster.total(position.epoch) != cluster.workers * position.epoch or (
            cluster.total(position.epoch**2) != cluster.workers * position.epoch**2
        ):
            raise ValueError(f"Workers see different checkpoints in {self.path.parent}. Use a shared folder.")
        if cluster.is_chief:
            for leftover in self.path.parent.glob(f".{FILE_NAME}.*.partial"):
                shutil.rmtree(leftover, ignore_errors=True)
        return position

    def _load(self, run: Run) -> Position:
        if not zipfile.is_zipfile(self.path):
            raise ValueError("it is damaged, or not a tfrnnpolicy checkpoint")
        with np.load(self.path, allow_pickle=False) as stored:
            header = json.loads(stored["header"].tobytes()) if "header" in stored else {}
            if not isinstance(header, dict) or header.get("format") != FORMAT:
                raise ValueError("it is not a tfrnnpolicy checkpoint")
            files.check_format_version("it", header.get("format_version"), FORMAT_VERSION)
            self.histories = header["histories"]
            if header["call"] < self.call:
                return Position()  # an earlier call's; the live learner is at least as far
            arrays = {name: stored[name] for name in stored.files}
        for key, ours in self._identity().items():
            if header["model"].get(key) != ours:
                raise ValueError(
                    f"it is of another model: its {key} is {header['model'].get(key)}, and ours {ours}"
                )
        variables = self._variables()
        found = [array.shape for name, array in arrays.items() if name.startswith("variables/")]
        if found != [tuple(variable.shape) for variable in variables]:
            raise ValueError(
                f"it is of another architecture or optimiser: it holds {len(found)} arrays of "
                f"{sum(int(np.prod(shape)) for shape in found):,} numbers, and this learner {len(variables)} of "
                f"{sum(int(np.prod(variable.shape)) for variable in variables):,}"
            )
        replay = {name.removeprefix("replay/"): x for name, x in arrays.items() if name.startswith("replay/")}
        later = header["call"] > self.call
        with all_or_nothing(variables):
            for index, variable in enumerate(variables):
                variable.assign(arrays[f"variables/{index}"])
            if replay and run.replay is not None and not later and not len(run.replay):
                run.replay.from_arrays(replay)
        history = self.histories.get(str(self.call), {})
        return Position(header["epoch"], header["done"], header["stopped"] or later, history)

    def _variables(self) -> list[Any]:
        return [*self.learner.weights, *self.learner.optimizer.variables]

    def _identity(self) -> dict[str, str]:
        learner = self.learner
        parts = {"learner": learner, "core": learner.policy.core, "optimizer": learner.optimizer}
        return {name: type(part).__name__ for name, part in parts.items()}
