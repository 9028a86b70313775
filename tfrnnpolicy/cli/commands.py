"""`evaluate`, `estimate`, `inspect` and `export`."""

from __future__ import annotations

import dataclasses
import os
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym

from tfrnnpolicy import plotting
from tfrnnpolicy._internal import files
from tfrnnpolicy.cli import resolving
from tfrnnpolicy.cli.animation import save_animation
from tfrnnpolicy.cli.run_folder import RunFolder
from tfrnnpolicy.evaluation import evaluate as evaluation
from tfrnnpolicy.evaluation.memory_curve import memory_curve
from tfrnnpolicy.export import description, exporter, runtime
from tfrnnpolicy.logs.episodes import Episodes
from tfrnnpolicy.offline.estimate import estimate_return
from tfrnnpolicy.policy.policy import Policy

# A command's outcome as text, and for `--json`.
Result = tuple[str, dict[str, Any]]


def evaluate(arguments: Namespace) -> Result:
    path = files.local_path(arguments.policy)
    policy = resolving.load_policy(path) if resolving.is_policy(path) else path
    make = _env_to_play(path, arguments)
    options = {"seed": arguments.seed, "greedy": not arguments.sample}
    if arguments.memory:
        plotting.check_path(arguments.memory)
    if arguments.animation:
        save_animation(policy, make, files.local_path(arguments.animation), **options)
    options["workers"] = arguments.workers
    found = evaluation.evaluate(policy, make, arguments.episodes, info_keys=arguments.info_keys, **options)
    lines = [str(found)]
    facts = {name: getattr(found, name) for name in ("mean_return", "std_return", "mean_length")}
    facts |= {"returns": found.returns.tolist(), "lengths": found.lengths.tolist(), "info": found.mean_info}
    if arguments.memory is not None:
        curve = memory_curve(policy, make, arguments.episodes, path=arguments.memory or None, **options)
        lines += ["", str(curve)]
        wiped = {steps: played.mean_return for steps, played in curve.wiped.items()}
        facts["memory"] = {"intact": curve.intact.mean_return, "wiped": wiped, "span": curve.span}
    lines += [f"Saved {file}" for file in (arguments.animation, arguments.memory) if file]
    return "\n".join(lines), {**facts, "animation": arguments.animation}


def _env_to_play(path: Path, arguments: Namespace) -> Callable[..., gym.Env[Any, Any]]:
    """The env that the command names; or else the run's own, with the command's options on top."""
    options, wrappers = dict(arguments.env_options), arguments.wrappers
    if arguments.env is not None:
        return resolving.env_maker(arguments.env, options, wrappers)
    folder = _run_folder_of(path)
    settings = None if folder is None else RunFolder(folder).read_settings()
    if folder is None or settings is None or os.path.isabs(settings["source"]):
        reason = "is not in a run folder" if settings is None else "was trained on a log"
        raise ValueError(f"{path} {reason}, so its env is not known. Name one: evaluate {path} ENV")
    stored = settings.get("wrappers", [])
    resolving.check_not_inside(folder, [settings["source"], *(name for name, _ in stored)])
    wrappers = [*stored, *wrappers]
    return resolving.env_maker(settings["source"], settings["source_options"] | options, wrappers)


def _run_folder_of(path: Path) -> Path | None:
    return next((one for one in (path, path.parent) if (one / resolving.SETTINGS_FILE).is_file()), None)


def estimate(arguments: Namespace) -> Result:
    path = files.local_path(arguments.policy)
    found = estimate_return(
        resolving.load_policy(path) if resolving.is_policy(path) else path,
        resolving.load_episodes(arguments.log, dict(arguments.load_options)),
        horizon=arguments.horizon,
        greedy=not arguments.sample,
        seed=arguments.seed,
    )
    return str(found), dataclasses.asdict(found)


def export(arguments: Namespace) -> Result:
    source, quantize = files.local_path(arguments.policy), arguments.quantize
    exporter.check_options(arguments.format, quantize, has_episodes=quantize is not None)
    policy = resolving.load_policy(source)
    episodes = _episodes_to_check_on(policy, source, arguments)
    path = policy.export(
        arguments.folder,
        arguments.format,
        arguments.version,
        quantize=quantize,
        episodes=episodes,
        batch_size=arguments.batch_size,
        probabilities=arguments.probabilities,
    )
    text, facts = f"Exported to {path}", {"path": path, "format": arguments.format}
    if quantize is None:
        return text, facts
    checked = description.read(Path(path))["quantization"]
    text += f", with {quantize} weights: {checked['changed_steps']:,} of {checked['steps']:,} actions changed"
    return text, {**facts, "quantization": checked}


def _episodes_to_check_on(policy: Policy, path: Path, arguments: Namespace) -> Episodes | None:
    """Those of the log or the env that `--check-on` names, or else of the run's own."""
    source, load_options = arguments.check_on, dict(arguments.load_options)
    for_env = arguments.env_options or arguments.wrappers or arguments.episodes is not None
    if arguments.quantize is None:
        if source or load_options or for_env:
            raise ValueError(
                "`--check-on` and its options are for `--quantize`. Add that, or leave them out."
            )
        return None
    if source is None:
        folder = _run_folder_of(path)
        settings = None if folder is None else RunFolder(folder).read_settings()
        if settings is None:
            raise ValueError(f"{path} is not in a run folder. Name an env or a log with `--check-on`.")
        if os.path.isabs(settings["source"]):
            source, load_options = settings["source"], settings["source_options"] | load_options
    is_log = source is not None and resolving.is_log(source)
    has_options_of_other_kind = for_env if is_log else load_options
    if has_options_of_other_kind:
        flags = "`--episodes`, `--env-option` and `--wrapper`" if is_log else "`--load-option`"
        raise ValueError(f"The check is on {'a log' if is_log else 'an env'}: leave out {flags}.")
    if is_log:
        return resolving.load_episodes(source, load_options)
    make = _env_to_play(path, Namespace(**vars(arguments), env=source))
    return evaluation.record(policy, make, 20 if arguments.episodes is None else arguments.episodes, seed=0)


def inspect(arguments: Namespace) -> Result:
    path = files.local_path(arguments.path)
    if resolving.is_policy(path):
        return _inspect_policy(path)
    return _inspect_export(path) if resolving.is_export(path) else _inspect_log(arguments)


def _inspect_log(arguments: Namespace) -> Result:
    episodes = resolving.load_episodes(arguments.path, dict(arguments.load_options))
    plan = episodes.plan(arguments.sequence_length, arguments.batch_size, arguments.burn_in or 0)
    return f"{episodes}\n\n{plan}", {
        "kind": "log",
        "episodes": len(episodes),
        "num_steps": episodes.num_steps,
        "mean_return": float(episodes.returns.mean()),
        **_spaces(episodes),
        "masked_actions": episodes.masked,
        "notes": episodes.notes,
        "plan": {**dataclasses.asdict(plan), "steps_per_epoch": plan.steps_per_epoch},
    }


def _inspect_policy(path: Path) -> Result:
    policy, lines = resolving.load_policy(path), list[str]()
    policy.summary(print_fn=lines.append)
    return "\n".join(lines), {
        "kind": "policy",
        "class": type(policy).__name__,
        **_spaces(policy),
        "masked_actions": policy.masked_actions,
        "state_size": policy.initial_state(1).shape[1],
        "trainable_weights": sum(weight.numpy().size for weight in policy.trainable_weights),
    }


def _inspect_export(path: Path) -> Result:
    runner = runtime.load(path)
    signatures, spaces = runner.description["signatures"], _spaces(runner.interface)
    lines = [f"An export in the format {runner.format}"]
    lines += [f"  {name.replace('_', ' '):<19}{space}" for name, space in spaces.items()]
    for name, sides in signatures.items():
        rows = [(side.removesuffix("s"), port) for side, ports in sides.items() for port in ports]
        width = max(len(port["name"]) for _, port in rows)
        lines += ["", f"Signature {name}"]
        for side, port in rows:
            shape = ", ".join(["B", *("?" if size is None else str(size) for size in port["shape"][1:])])
            lines.append(f"  {side:<8}{port['name']:<{width}}  {port['dtype']} [{shape}]")
    facts = {"kind": "export", "format": runner.format, **spaces, "state_size": runner.state_size}
    return "\n".join(lines), {**facts, "signatures": signatures}


def _spaces(holder: Any) -> dict[str, str]:
    return {"observation_space": str(holder.observation_space), "action_space": str(holder.action_space)}
