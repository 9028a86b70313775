"""What a checkpoint holds of a run, and when it may be resumed."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import keras
import numpy as np

from tfrnnpolicy._internal import compat, files, fingerprints, versions
from tfrnnpolicy._internal.storable import all_or_nothing
from tfrnnpolicy._internal.wording import warn
from tfrnnpolicy.policy.options import plain_config
from tfrnnpolicy.policy.policy import weight_seed_of
from tfrnnpolicy.spaces.serialize import space_from_json
from tfrnnpolicy.training import checkpoint_file, optimizers
from tfrnnpolicy.training.checkpoint_file import FILE_NAME
from tfrnnpolicy.training.learner import LearnerBase, internals_of
from tfrnnpolicy.training.metrics import RunningMeans
from tfrnnpolicy.training.muon import Muon
from tfrnnpolicy.training.sources.base import Source, State

_LAYERS = ("core", "encoder", "action_head")


class ResumeError(ValueError):
    """A checkpoint cannot be resumed.

    Attributes:
        cause: Why, as a clause.
        weights_fit: Whether only the data differ, so that its weights could still be trained on.
    """

    def __init__(self, path: Path, cause: str, *, weights_fit: bool = False):
        remedy = "To start afresh, use another `checkpoint_dir`."
        if weights_fit:
            call = f"learner.load_checkpoint({str(path.parent)!r})"
            remedy += f" To train on from its weights, also call `{call}` first."
        super().__init__(f"Cannot resume from {path}: {cause}. {remedy}")
        self.cause = cause
        self.weights_fit = weights_fit


@dataclasses.dataclass
class Position:
    """How far a call to `fit` has come. Its source keeps its own place within the epoch.

    Attributes:
        epoch: The one under way, or else the next.
        means: The metrics of that epoch so far.
        history: The metrics of this call's finished epochs.
        other_histories: Those of the script's other calls, by each call's number.
        stopped: Whether a callback has ended the call.
        resumed: Whether it comes from a checkpoint.
        superseded: Whether the checkpoint is of a later call, so that nothing is left to do here.
        callbacks: The state of each callback that has any.
        metrics: The values of the compiled metrics' variables.
    """

    epoch: int = 0
    means: RunningMeans = dataclasses.field(default_factory=RunningMeans)
    history: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    other_histories: dict[str, dict[str, list[float]]] = dataclasses.field(default_factory=dict)
    stopped: bool = False
    resumed: bool = False
    superseded: bool = False
    callbacks: dict[str, State] = dataclasses.field(default_factory=dict)
    metrics: list[np.ndarray] = dataclasses.field(default_factory=list)

    def go_to(self, epoch: int) -> None:
        """Moves to the start of an epoch."""
        self.epoch, self.means, self.metrics = epoch, RunningMeans(), []

    def pad_history(self, names: Iterable[str]) -> None:
        """Gives a new metric NaN for the epochs before a resume, so that the history's rows line up."""
        finished_epochs = len(self.history.get("loss", []))
        for name in names:
            if finished_epochs and name not in self.history and not name.startswith("val_"):
                self.history[name] = [math.nan] * finished_epochs


class Checkpoints:
    """The checkpoint of one folder, for a learner's present call to `fit`.

    Calls are counted, so that a script with several can be rerun: those already finished return at once.
    """

    def __init__(self, learner: LearnerBase, folder: files.PathLike, call: int):
        self.learner = learner
        self.cluster = internals_of(learner).cluster
        self.path = files.local_path(folder) / FILE_NAME
        self.call = call
        self._policy = _describe_policy(learner.policy)
        self._data: dict[str, str] = {}
        self._earlier_data: dict[str, dict[str, str]] = {}  # of the script's earlier calls, by number
        self._given_rates: list[float] = []

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Makes the chief the folder's one writer for the length of a block."""
        files.check_writable("checkpoint_dir", self.path)
        if not self.cluster.is_chief:
            yield
            return
        with files.sole_writer(self.path.parent):
            files.remove_drafts(self.path.parent, FILE_NAME)
            yield

    def snapshot(self, source: Source, position: Position) -> State | None:
        """The run's present state, for `write`; None except on the chief."""
        if not self.cluster.is_chief:
            return None
        history = {name: list(map(float, values)) for name, values in position.history.items()}
        return {
            "model": self._classes(),
            "policy": self._policy,
            "data": self._data,
            "earlier_data": self._earlier_data,
            "policy_seed": weight_seed_of(self.learner.policy),
            "call": self.call,
            "epoch": position.epoch,
            "stopped": position.stopped,
            "histories": {**position.other_histories, str(self.call): history},
            "sums": dict(position.means.sums),
            "steps": position.means.steps,
            "learning_rates": self._given_rates,
            "weights": [weight.numpy() for weight in self.learner.weights],
            "optimizer": [variable.numpy() for variable in self.learner.optimizer.variables],
            "metrics": position.metrics,
            "callbacks": position.callbacks,
            "source": source.get_state(),
        }

    def write(self, snapshot: State | None) -> None:
        if snapshot is not None:
            checkpoint_file.write(self.path, snapshot)

    def restore(self, source: Source, seed: int | None) -> Position:
        """Loads the checkpoint into the learner and the source, if there is one. `seed` is that of `fit`."""
        self._data = source.identity() | ({} if seed is None else {"`seed`": str(seed)})
        self._given_rates = _rates_of(self.learner)
        position = Position()
        if self.path.exists():
            with self._as_resume_error():
                position = self._resume(checkpoint_file.read(self.path), source)
        if not self.cluster.agrees(position.epoch, int(self.learner.optimizer.iterations.numpy())):
            raise ValueError(f"Workers see different checkpoints in {self.path.parent}. Use a shared folder.")
        return position

    def load_weights(self) -> None:
        """Loads the weights, statistics and counters alone."""
        if not self.path.exists():
            raise FileNotFoundError(
                f"There is no checkpoint at {self.path}. Pass a `checkpoint_dir` of `fit`."
            )
        with self._as_resume_error(), all_or_nothing(self.learner):
            stored = checkpoint_file.read(self.path)
            self._check_model(stored)
            self._assign_weights(stored)

    def _resume(self, stored: State, source: Source) -> Position:
        self._check_model(stored)
        histories = stored["histories"]
        data_by_call = stored.get("earlier_data", {}) | {str(stored["call"]): stored["data"]}
        self._earlier_data = {call: data for call, data in data_by_call.items() if int(call) < self.call}
        if stored["call"] < self.call:
            # The checkpoint is of an earlier call, and the live learner is at least as far.
            return Position(other_histories=histories)
        if changes := _changes(data_by_call.get(str(self.call), {}), self._data):
            raise ResumeError(self.path, f"it is of other data: {changes}", weights_fit=True)
        self._warn_of_other_seed(stored.get("policy_seed"))
        if stored["call"] == self.call:
            self._keep_stored_adam(stored)
        history = histories.get(str(self.call), {})
        optimizer = self.learner.optimizer
        with all_or_nothing(self.learner, optimizer.variables):
            self._assign_weights(stored)
            if stored["call"] > self.call:
                # That call may have compiled another optimiser, and will load that and the rest itself.
                return Position(history=history, resumed=True, superseded=True)
            self._check_class(stored, "optimizer")
            _assign("optimizer", optimizer.variables, stored["optimizer"])
            # Keep the stored rate, which a callback may have lowered, unless the script now gives another.
            if stored["learning_rates"] != self._given_rates:
                for rate, given in zip(optimizers.rate_variables(optimizer), self._given_rates):
                    rate.assign(given)
            source.set_state(stored["source"])
        return Position(
            stored["epoch"],
            RunningMeans(stored["sums"], stored["steps"]),
            history,
            histories,
            stopped=stored["stopped"],
            resumed=True,
            callbacks=stored["callbacks"],
            metrics=stored["metrics"],
        )

    def _warn_of_other_seed(self, theirs: int | None) -> None:
        ours = weight_seed_of(self.learner.policy)
        if None not in (theirs, ours) and theirs != ours:
            warn(
                f"This policy has `seed={ours}`, and is given the weights in {self.path}, of a policy with "
                f"`seed={theirs}`. For a run of its own, give each seed its own `checkpoint_dir`."
            )

    def _keep_stored_adam(self, stored: State) -> None:
        """A run that began with Adam, the default of earlier releases, goes on with Adam."""
        learner, internals = self.learner, internals_of(self.learner)
        stored_rate = compat.rate_of_adam(stored)
        if stored_rate is None or not (internals.has_default_optimizer and type(learner.optimizer) is Muon):
            return
        if learner.learning_rate == internals.default_rate:
            learner.learning_rate = stored_rate
        adam = keras.saving.serialize_keras_object(
            LearnerBase.default_optimizer(learner, learner.learning_rate)
        )
        learner.compile_from_config(learner.get_compile_config() | {"optimizer": adam})
        self._given_rates = _rates_of(learner)

    def _assign_weights(self, stored: State) -> None:
        version = stored["format_version"]
        _assign("weights", versions.weights_in_version(self.learner, version), stored["weights"])
        versions.behave_as_version(self.learner, version)

    def _check_model(self, stored: State) -> None:
        self._check_class(stored, "learner")
        self._check_class(stored, "core")
        theirs, ours = dict(stored["policy"]), dict(self._policy)
        for name in theirs.keys() & _LAYERS:
            theirs[name], ours[name] = _with_changed_options(theirs[name], ours[name])
        if changes := _changes(theirs, ours):
            raise ValueError(f"it is of another architecture, or of other spaces: {changes}")

    def _check_class(self, stored: State, part: str) -> None:
        theirs, ours = stored["model"][part], self._classes()[part]
        if theirs != ours:
            raise ValueError(f"it is of another model: its {part} is {theirs}, and ours {ours}")

    def _classes(self) -> dict[str, str]:
        parts = {
            "learner": self.learner,
            "core": self.learner.policy.core,
            "optimizer": self.learner.optimizer,
        }
        return {name: type(part).__name__ for name, part in parts.items()}

    @contextlib.contextmanager
    def _as_resume_error(self) -> Iterator[None]:
        try:
            yield
        except ResumeError:
            raise
        except checkpoint_file.UNREADABLE as error:
            raise ResumeError(self.path, str(error)) from error


def _rates_of(learner: LearnerBase) -> list[float]:
    return [float(rate.numpy()) for rate in optimizers.rate_variables(learner.optimizer)]


def _describe_policy(policy: keras.Model) -> dict[str, str]:
    """Each option that decides what the policy's weights mean, as JSON."""
    config = plain_config(policy.network, policy.padding_observation)
    for name, given in zip(_LAYERS, policy.network.given()):
        layers = given.items() if isinstance(given, Mapping) else [("", given)]
        config[name] = {
            str(key): fingerprints.layer_options(layer) for key, layer in layers if layer is not None
        }
    return {name: json.dumps(value, sort_keys=True) for name, value in config.items()}


def _with_changed_options(before: str, now: str) -> tuple[str, str]:
    """Two descriptions of layers, with only the options to which both give a value, and not the same.

    So a checkpoint outlives an upgrade that adds an option to a layer, be it ours or Keras's.
    """
    theirs, ours = json.loads(before), json.loads(now)
    for key in theirs.keys() & ours.keys():
        for (_, old), (_, new) in zip(theirs[key], ours[key]):
            changed = {name for name in old.keys() & new.keys() if old[name] != new[name]}
            for options in (old, new):
                for name in options.keys() - changed:
                    del options[name]
    return json.dumps(theirs), json.dumps(ours)


def _changes(before: Mapping[str, str], now: Mapping[str, str]) -> str:
    def shown(name: str, text: str) -> str:
        return f"{space_from_json(json.loads(text)) if name.endswith('_space') else text!s:.200}"

    return "; ".join(
        f"its {name} is {shown(name, before[name])}, and ours {shown(name, now[name])}"
        for name in before
        if name in now and before[name] != now[name]
    )


def _assign(group: str, variables: list[keras.Variable], arrays: list[np.ndarray]) -> None:
    found = [array.shape for array in arrays]
    ours = [tuple(variable.shape) for variable in variables]
    if found != ours:
        raise ValueError(
            f"it is of another architecture: it holds {len(found)} arrays of {sum(map(math.prod, found)):,} "
            f"numbers for the {group}, and this learner {len(ours)} of {sum(map(math.prod, ours)):,}"
        )
    for variable, array in zip(variables, arrays):
        variable.assign(array)
