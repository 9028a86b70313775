"""`train`."""

from __future__ import annotations

import dataclasses
import re
import shlex
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import keras

from tfrnnpolicy import presets
from tfrnnpolicy._internal import checks, files
from tfrnnpolicy._internal.wording import counted
from tfrnnpolicy.cli import resolving
from tfrnnpolicy.cli.commands import Result
from tfrnnpolicy.cli.run_folder import RunFolder
from tfrnnpolicy.offline.estimate import EvaluateOnLogs
from tfrnnpolicy.plotting import plot_history
from tfrnnpolicy.policy.policy import Policy
from tfrnnpolicy.training.checkpoints import ResumeError
from tfrnnpolicy.training.fit import Learner

_DEFAULT_ENV_STEPS = 100_000
_FIT_FLAGS = ("env_steps", "num_envs", "workers", "epochs", "sequence_length", "batch_size", "burn_in")


def train(arguments: Namespace) -> Result:
    from_log = arguments.source is not None and resolving.is_log(arguments.source)
    preset = _preset(arguments, from_log)
    _refuse_unused(arguments, from_log)
    name = Path(preset.env).stem if from_log else re.split("[:/]", preset.env)[-1]
    run = RunFolder(files.local_path(arguments.run or f"runs/{name}-{preset.learner}-{preset.core}"))
    if arguments.preset is not None and (earlier := run.earlier_preset_options(arguments.preset)):
        preset = dataclasses.replace(preset, learner_options={**earlier, **dict(arguments.learner_options)})
    settings = _settings(arguments, preset)
    with run.claimed(settings):
        preset = dataclasses.replace(preset, learner_options=run.learner_options(settings))
        learner, history = _fit(arguments, preset, run, settings, from_log)
        run.write_metrics(history)
        learner.policy.save(run.paths["policy"])
        learner.policy.export(run.paths["export"])
        try:
            plot_history(history, run.paths["plot"], title=f"{preset.learner.upper()} on {name}")
        except ImportError as error:
            print(f"No plot was drawn. {error}", file=sys.stderr)

    paths = {role: str(path) for role, path in run.paths.items() if path.exists()}
    last = {key: float(values[-1]) for key, values in history.items()}
    width = max(map(len, last)) + 2
    lines = [f"Trained for {counted(len(history['loss']), 'epoch')}. In the last:"]
    lines += [f"  {key:<{width}}{_number(value)}" for key, value in last.items()]
    lines += ["Files", *(f"  {role:<{width}}{path}" for role, path in paths.items())]
    facts = {"run": str(run.folder), "epochs": len(history["loss"]), "metrics": last, "files": paths}
    return "\n".join(lines), facts


def _fit(
    arguments: Namespace, preset: presets.Preset, run: RunFolder, settings: dict[str, Any], from_log: bool
) -> tuple[Learner, dict[str, list[float]]]:
    options = settings["source_options"]
    source: Any
    if from_log:
        source = resolving.load_episodes(preset.env, options)
    else:
        source = resolving.env_maker(preset.env, options, arguments.wrappers)
    if arguments.start_from is None:
        learner = preset.build(source, seed=arguments.seed)
    else:
        policy = resolving.load_policy(files.local_path(arguments.start_from))
        learner = presets.LEARNERS[preset.learner](policy, **preset.learner_options)
    # Nothing is written until `fit` has accepted its arguments.
    callbacks = [
        keras.callbacks.LambdaCallback(
            on_train_begin=lambda _: run.write_settings(settings),
            on_epoch_begin=lambda *_: run.write_metrics(learner.history.history),
        )
    ]
    if arguments.evaluate_on_logs:
        callbacks.insert(0, EvaluateOnLogs(source, seed=arguments.seed))
    if arguments.tensorboard:
        checks.require("tensorboard", "tensorboard", "--tensorboard")
        callbacks.append(keras.callbacks.TensorBoard(str(run.paths["tensorboard"]), write_graph=False))
    try:
        run.check_spaces(learner.policy)
        history = learner.fit(
            source,
            **preset.fit_options,
            callbacks=callbacks,
            checkpoint_dir=run.folder,
            seed=arguments.seed,
            verbose=0 if arguments.quiet else 1,
        )
    except ResumeError as error:
        remedy = "To start afresh, pass another --run."
        if run.paths["policy"].exists():
            remedy += f" To train on from its policy, also pass --start-from {shlex.quote(str(run.folder))}"
            remedy += "." if error.weights_fit else ", which needs data that fit that policy's spaces."
        raise ValueError(f"Cannot resume {run.folder}: {error.cause}. {remedy}") from error
    return learner, history.history


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _refuse_unused(arguments: Namespace, from_log: bool) -> None:
    for_envs = {
        "--env-option": arguments.env_options,
        "--wrapper": arguments.wrappers,
        "--info-key": arguments.info_keys,
    }
    for_logs = {f"The log option `{name}`": True for name, _ in arguments.load_options}
    for_logs["--evaluate-on-logs"] = arguments.evaluate_on_logs
    for flag, given in (for_envs if from_log else for_logs).items():
        if given:
            raise ValueError(f"{flag} does not apply to {'a log' if from_log else 'an env'}. Leave it out.")
    if arguments.start_from is not None and (arguments.core or arguments.policy_options):
        raise ValueError("--start-from brings its own policy. Leave out --core and --policy-option.")


def _settings(arguments: Namespace, preset: presets.Preset) -> dict[str, Any]:
    """What `settings.json` holds."""
    settings = dataclasses.asdict(preset)
    settings = {"source": settings.pop("env"), **settings}
    settings["source_options"] = dict(arguments.load_options + arguments.env_options)
    settings["seed"] = arguments.seed
    if arguments.wrappers:
        settings["wrappers"] = arguments.wrappers
    if arguments.evaluate_on_logs:
        settings["evaluate_on_logs"] = True
    if arguments.start_from is not None:
        settings["start_from"] = str(files.local_path(arguments.start_from).resolve())
    return settings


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
    if arguments.info_keys:
        flags["info_keys"] = arguments.info_keys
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
    ours = ["observation_space", "action_space", "core", "encoder", "action_head", "policy", "source", "seed"]
    ours += ["callbacks", "checkpoint_dir", "verbose", "prefill", "validation_data"]
    resolving.check_options(
        "--policy-option", preset.policy_options, [policy.__init__, Policy.__init__], ours
    )
    resolving.check_options("--learner-option", preset.learner_options, [learner.__init__], ours)
    resolving.check_options("--fit-option", preset.fit_options, [Learner.fit], ours)
    return preset
