"""The folder that `train` fills."""

from __future__ import annotations

import contextlib
import csv
import io
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tfrnnpolicy._internal import compat, files
from tfrnnpolicy.cli import resolving
from tfrnnpolicy.export import description
from tfrnnpolicy.plotting import epochs_of
from tfrnnpolicy.policy.policy import Policy
from tfrnnpolicy.spaces.serialize import space_from_json, space_to_json
from tfrnnpolicy.training import checkpoint_file
from tfrnnpolicy.training.checkpoints import ResumeError

# A run keeps the version that it began with, since that says which defaults its learner has.
_FORMAT_VERSION = 3
# All that may change when a run is resumed.
_ADJUSTABLE = (
    "fit_options.env_steps",
    "fit_options.epochs",
    "fit_options.workers",
    "fit_options.checkpoint_seconds",
    "learner_options.learning_rate",
)
_FILES = {
    "settings": resolving.SETTINGS_FILE,
    "metrics": "metrics.csv",
    "plot": "curve.png",
    "checkpoint": checkpoint_file.FILE_NAME,
    "policy": resolving.POLICY_FILE,
    "export": "export",
    "tensorboard": "tensorboard",
}


class RunFolder:
    """Its settings, metrics and other files.

    Attributes:
        paths: Of each file, by its role.
    """

    def __init__(self, folder: Path):
        self.folder = folder
        self.paths = {role: folder / name for role, name in _FILES.items()}
        self._version = _FORMAT_VERSION

    @contextlib.contextmanager
    def claimed(self, settings: Mapping[str, Any]) -> Iterator[None]:
        """Makes this process its one writer, if it is new or holds an earlier part of this same run."""
        if self.folder.is_file():
            self.read_settings()
        files.check_writable("--run", self.paths["settings"])
        with files.sole_writer(self.folder):
            files.remove_drafts(self.folder)
            if any(self.folder.iterdir()):
                self._check_settings(json.loads(json.dumps(settings)))
            yield

    def read_settings(self) -> dict[str, Any]:
        file = self.paths["settings"]
        try:
            stored = json.loads(file.read_bytes())
            version = stored.pop("format_version")
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            raise ValueError(
                f"{self.folder} exists, and is not a run folder: it has no readable {file.name}. Pass "
                "another --run."
            ) from None
        files.check_format_version(str(file), version, _FORMAT_VERSION)
        if self.paths["checkpoint"].exists():
            self._version = version
        return stored

    def earlier_preset_options(self, name: str) -> Mapping[str, float] | None:
        """The preset's `learner_options` when this run began, if they have changed since."""
        if self.paths["checkpoint"].exists():
            self.read_settings()
        return compat.EARLIER_PRESETS.get((self._version, name))

    def learner_options(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Those of these settings, with any default that has changed since the claimed run began."""
        earlier = compat.EARLIER_DEFAULTS.get((self._version, settings.get("learner", "")), {})
        return {**earlier, **settings.get("learner_options", {})}

    def write_settings(self, settings: Mapping[str, Any]) -> None:
        _write(
            self.paths["settings"],
            json.dumps({"format_version": self._version, **settings}, indent=2) + "\n",
        )

    def write_metrics(self, history: Mapping[str, list[float]]) -> None:
        """Rewritten whole, so that after a resume it holds each epoch once."""
        rows: dict[int, dict[str, float]] = {}
        for name, values in history.items():
            for epoch, value in zip(epochs_of(history, name).tolist(), values):
                rows.setdefault(epoch, {"epoch": epoch})[name] = value
        text = io.StringIO()
        writer = csv.DictWriter(text, ["epoch", *history], lineterminator="\n")
        # A spreadsheet would run a key of `info` that starts like a formula.
        writer.writerow({name: f"'{name}" if name[:1] in "=+-@\t\r" else name for name in writer.fieldnames})
        writer.writerows(rows[epoch] for epoch in sorted(rows))
        _write(self.paths["metrics"], text.getvalue())

    def check_spaces(self, policy: Policy) -> None:
        """Refuses spaces that differ from the export's, which a version 1 checkpoint cannot tell."""
        if not (self.paths["checkpoint"].exists() and (self.paths["export"] / description.FILE).exists()):
            return
        exported = description.read(self.paths["export"])["interface"]
        for name in ("observation_space", "action_space"):
            ours = getattr(policy, name)
            if exported[name] != json.loads(json.dumps(space_to_json(ours))):
                cause = f"its {name} is {space_from_json(exported[name])}, and ours {ours}"
                raise ResumeError(self.paths["checkpoint"], cause)

    def _check_settings(self, settings: dict[str, Any]) -> None:
        before, now = (
            _flat({**one, "learner_options": self.learner_options(one)})
            for one in (self.read_settings(), settings)
        )
        changes = [
            f"{key} was {before.get(key, 'not set')} and is now {now.get(key, 'not set')}"
            for key in {**before, **now}
            if before.get(key) != now.get(key) and key not in _ADJUSTABLE
        ]
        if changes and self.paths["checkpoint"].exists():
            raise ValueError(
                f"{self.folder} holds a run with other settings: {'; '.join(changes)}. Only --env-steps, "
                "--epochs, --workers and the learning rate may change when a run is resumed. To start "
                "afresh, pass another --run."
            )


def _flat(settings: dict[str, Any]) -> dict[str, str]:
    flat: dict[str, str] = {}
    for key, value in settings.items():
        parts = {f"{key}.{name}": x for name, x in value.items()} if isinstance(value, dict) else {key: value}
        flat |= {name: json.dumps(part) for name, part in parts.items()}
    return flat


def _write(path: Path, text: str) -> None:
    with files.staged(path) as draft:
        draft.write_text(text, "utf-8")
