"""`train`, and the run folder that it fills."""

from __future__ import annotations

import dataclasses
import json
import re
import sys
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras

from tfrnnpolicy import presets
from tfrnnpolicy._internal import checks, files
from tfrnnpolicy.cli import sources
from tfrnnpolicy.cli.commands import Result
from tfrnnpolicy.plotting import plot_history
from tfrnnpolicy.policy.policy import Policy
from tfrnnpolicy.training.checkpoint_file import FILE_NAME as CHECKPOINT_FILE
from tfrnnpolicy.training.learner import Learner

_FORMAT_VERSION = 1
_DEFAULT_ENV_STEPS = 100_000
_FIT_FLAGS = ("env_steps", "num_envs", "epochs", "sequence_length", "batch_size", "burn_in")
# All that may change when a run is resumed.
_BUDGET = ("fit_options.env_steps", "fit_options.epochs")
_FILES = {
    "settings": sources.SETTINGS_FILE,
    "metrics": "metrics.csv",
    "plot": "curve.png",
    "checkpoint": CHECKPOINT_FILE,
    "policy": sources.POLICY_FILE,
    "export": "export",
}


def train(arguments: Namespace) -> Result:
    from_log = arguments.source is not None and _is_log(arguments.source)
    preset = _preset(arguments, from_log)
    flag, unused = ("env", arguments.env_options) if from_log else ("load", arguments.load_options)
    if unused:
        raise ValueError(
            f"--{flag}-option does not apply to {'a log' if from_log else 'an env'}. Leave it out."
        )
    options = dict(arguments.load_options + arguments.env_options)
    name = Path(preset.env).stem if from_log else re.split("[:/]", preset.env)[-1]
    folder = Path(arguments.run or f"runs/{name}-{preset.learner}-{preset.core}")
    paths = {role: folder / file for role, file in _FILES.items()}
    settings = {"format_version": _FORMAT_VERSION, **vars(preset), "source_options": options}
    settings = {"source": settings.pop("env"), **settings, "seed": arguments.seed}
    settings_text = json.dumps(settings, indent=2) + "\n"
    _check_folder(folder, json.loads(settings_text))

    source: Any = (sources.load_episodes if from_log else sources.env_maker)(preset.env, options)
    learner = preset.build(source, seed=arguments.seed)
    # Nothing is written until `fit` has accepted its arguments.
    writer = keras.callbacks.LambdaCallback(
        on_train_begin=lambda _: _write(paths["settings"], settings_text),
        on_epoch_begin=lambda *_: _write_metrics(paths["metrics"], learner.history.history),
    )
    verbose = 0 if arguments.quiet else 1 if sys.stderr.isatty() else 2
    history = learner.fit(
        source,
        **preset.fit_options,
        callbacks=[writer],
        checkpoint_dir=folder,
        seed=arguments.seed,
        verbose=verbose,
    ).history
    _write_metrics(paths["metrics"], history)
    learner.policy.save(paths["policy"])
    learner.policy.export(paths["export"])
    try:
        plot_history(history, paths["plot"], title=f"{preset.learner.upper()} on {name}")
    except ImportError as error:
        print(f"No plot was drawn. {error}", file=sys.stderr)
        del paths["plot"]

    last = {key: float(values[-1]) for key, values in history.items()}
    lines = [f"Trained for {len(history['loss'])} epoch(s). In the last:"]
    lines += [f"  {key:<16}{value:,.{0 if key == 'env_steps' else 4}f}" for key, value in last.items()]
    lines += ["Files", *(f"  {role:<16}{path}" for role, path in paths.items())]
    facts = {"run": str(folder), "epochs": len(history["loss"]), "metrics": last}
    return "\n".join(lines), {**facts, "files": {role: str(path) for role, path in paths.items()}}


def _is_log(source: str) -> bool:
    """Whether it exists, or is plainly meant as a path, so that a missing file is not reported as an env."""
    return Path(source).exists() or bool(re.search(r"^[./~]|\.[A-Za-z]\w*$", source))


def _preset(arguments: Namespace, from_log: bool) -> presets.Preset:
    """The named preset, or the defaults, with the command's own choices on top."""
    if arguments.preset is not None:
        base = presets.get(checks.one_of("--preset", arguments.preset, presets.names()))
    elif arguments.source is None:
        raise ValueError(f"Give an env id, a log, or --preset with one of: {', '.join(presets.names())}.")
    elif from_log:
        base = presets.Preset(arguments.source, learner="bc")
    else:
        base = presets.Preset(arguments.source, fit_options={"env_steps": _DEFAULT_ENV_STEPS})
    flags = {name: getattr(arguments, name) for name in _FIT_FLAGS if getattr(arguments, name) is not None}
    preset = dataclasses.replace(
        base,
        env=str(Path(arguments.source).expanduser().resolve()) if from_log else arguments.source or base.env,
        core=checks.one_of("--core", arguments.core or base.core, presets.CORES),
        learner=checks.one_of("--learner", arguments.learner or base.learner, presets.LEARNERS),
        policy_options={**base.policy_options, **dict(arguments.policy_options)},
        learner_options={**base.learner_options, **dict(arguments.learner_options)},
        fit_options={**base.fit_options, **dict(arguments.fit_options), **flags},
    )
    policy, learner = presets.CORES[preset.core], presets.LEARNERS[preset.learner]
    if not from_log and "envs" not in learner.learns_from:
        raise ValueError(f"--learner {preset.learner} learns from a log, and there is no file {preset.env}.")
    ours = ["observation_space", "action_space", "core", "encoder", "policy", "source", "seed"]
    ours += ["callbacks", "checkpoint_dir", "verbose", "prefill", "validation_data"]
    sources.check_options("--policy-option", preset.policy_options, [policy.__init__, Policy.__init__], ours)
    sources.check_options("--learner-option", preset.learner_options, [learner.__init__], ours)
    sources.check_options("--fit-option", preset.fit_options, [Learner.fit], ours)
    return preset


def _check_folder(folder: Path, settings: dict[str, Any]) -> None:
    """Refuses a folder that holds anything but an earlier part of this same run."""
    file = folder / sources.SETTINGS_FILE
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    try:
        stored = json.loads(file.read_bytes())
        version = stored["format_version"]
    except (OSError, ValueError, KeyError, TypeError):
        raise ValueError(
            f"{folder} exists, and is not a run folder: it has no readable {file.name}. Pass another --run."
        ) from None
    files.check_format_version(str(file), version, _FORMAT_VERSION)
    before, now = _flat(stored), _flat(settings)
    changes = [
        f"{key} was {before.get(key, 'not set')} and is now {now.get(key, 'not set')}"
        for key in {**before, **now}
        if before.get(key) != now.get(key) and key not in _BUDGET
    ]
    if changes and (folder / CHECKPOINT_FILE).exists():
        raise ValueError(
            f"{folder} holds a run with other settings: {'; '.join(changes)}. Only --env-steps and --epochs "
            "may change when a run is resumed. To start afresh, pass another --run."
        )


def _flat(settings: dict[str, Any]) -> dict[str, str]:
    flat: dict[str, str] = {}
    for key, value in settings.items():
        parts = {f"{key}.{name}": x for name, x in value.items()} if isinstance(value, dict) else {key: value}
        flat |= {name: json.dumps(part) for name, part in parts.items()}
    return flat


def _write_metrics(path: Path, history: Mapping[str, list[float]]) -> None:
    """Rewritten whole, so that after a resume it holds each epoch once."""
    rows: list[list[Any]] = [["epoch", *history]]
    rows += [[epoch, *row] for epoch, row in enumerate(zip(*history.values()), 1)]
    _write(path, "".join(",".join(map(str, row)) + "\n" for row in rows))


def _write(path: Path, text: str) -> None:
    with files.staged(path) as draft:
        draft.write_text(text, "utf-8")
