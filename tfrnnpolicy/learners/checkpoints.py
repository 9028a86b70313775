"""Checkpoints: one `.npz` of plain arrays and a JSON header, replaced whole after each epoch."""

from __future__ import annotations

import dataclasses
import json
import math
import shutil
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any
from zipfile import BadZipFile, is_zipfile

import numpy as np

from tfrnnpolicy import files
from tfrnnpolicy.storable import all_or_nothing

if TYPE_CHECKING:
    from tfrnnpolicy.learners.base import Learner
    from tfrnnpolicy.learners.loop import Run

FORMAT, FORMAT_VERSION, FILE_NAME = "tfrnnpolicy checkpoint", 1, "checkpoint.npz"

# `zipfile` raises RuntimeError for a method or flag that it lacks, which one flipped bit can ask for.
_UNREADABLE = (ValueError, LookupError, TypeError, OSError, EOFError, RuntimeError, BadZipFile, zlib.error)


@dataclasses.dataclass
class Position:
    """How far a call to `fit` has come."""

    epoch: int = 0
    done: int = 0  # env steps
    stopped: bool = False  # nothing is left to do: a callback ended the call, or a later call has begun
    history: dict[str, list[float]] = dataclasses.field(default_factory=dict)


class Checkpoints:
    """The checkpoint of one folder, for the learner's present call to `fit`.

    Calls are counted, so that a script with several can be rerun: those already finished return at once.
    """

    def __init__(self, learner: Learner, folder: files.PathLike):
        self.learner, self.path, self.call = learner, Path(folder) / FILE_NAME, learner._fit_calls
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
        arrays = {
            f"{name}/{index}": variable.numpy()
            for name, variables in self._variables().items()
            for index, variable in enumerate(variables)
        }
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
            except _UNREADABLE as error:
                raise ValueError(
                    f"Cannot resume from {self.path}: {error}. To start afresh, use another `checkpoint_dir`."
                ) from error
        if not cluster.agrees(position.epoch, position.done):
            raise ValueError(f"Workers see different checkpoints in {self.path.parent}. Use a shared folder.")
        if cluster.is_chief:
            for leftover in self.path.parent.glob(f".{FILE_NAME}.*.partial"):
                shutil.rmtree(leftover, ignore_errors=True)
        return position

    def _load(self, run: Run) -> Position:
        if not is_zipfile(self.path):
            raise ValueError("it is damaged, or not a tfrnnpolicy checkpoint")
        with np.load(self.path, allow_pickle=False) as stored:
            header = json.loads(stored["header"].tobytes()) if "header" in stored else {}
            if not isinstance(header, dict) or header.get("format") != FORMAT:
                raise ValueError("it is not a tfrnnpolicy checkpoint")
            files.check_format_version("it", header.get("format_version"), FORMAT_VERSION)
            self._check_identity(header["model"], "learner", "core")
            self.histories = header["histories"]
            if header["call"] < self.call:
                return Position()  # an earlier call's; the live learner is at least as far
            # A later call may have compiled another optimiser, and will load that and the replay itself.
            later = header["call"] > self.call
            history = self.histories.get(str(self.call), {})
            position = Position(header["epoch"], header["done"], header["stopped"] or later, history)
            groups = self._variables()
            if later:
                del groups["optimizer"]
            else:
                self._check_identity(header["model"], "optimizer")
            with all_or_nothing([variable for group in groups.values() for variable in group]):
                for name, variables in groups.items():
                    _assign(name, variables, list(_group(stored, name).values()))
                if "replay/sizes" in stored and not later and run.replay is not None and not len(run.replay):
                    run.replay.from_arrays(_group(stored, "replay"))
        return position

    def _check_identity(self, found: dict[str, str], *keys: str) -> None:
        ours = self._identity()
        for key in keys:
            if found[key] != ours[key]:
                raise ValueError(f"it is of another model: its {key} is {found[key]}, and ours {ours[key]}")

    def _variables(self) -> dict[str, list[Any]]:
        return {"weights": self.learner.weights, "optimizer": self.learner.optimizer.variables}

    def _identity(self) -> dict[str, str]:
        learner = self.learner
        parts = {"learner": learner, "core": learner.policy.core, "optimizer": learner.optimizer}
        return {name: type(part).__name__ for name, part in parts.items()}


def _group(stored: Any, group: str) -> dict[str, np.ndarray]:
    return {name.partition("/")[2]: stored[name] for name in stored.files if name.startswith(f"{group}/")}


def _assign(group: str, variables: list[Any], arrays: list[np.ndarray]) -> None:
    found, ours = [array.shape for array in arrays], [tuple(variable.shape) for variable in variables]
    if found != ours:
        raise ValueError(
            f"it is of another architecture: it holds {len(found)} arrays of {sum(map(math.prod, found)):,} "
            f"numbers for the {group}, and this learner {len(ours)} of {sum(map(math.prod, ours)):,}"
        )
    for variable, array in zip(variables, arrays):
        variable.assign(array)
