"""`evaluate`, `inspect` and `export`."""

from __future__ import annotations

import dataclasses
from argparse import Namespace
from pathlib import Path
from typing import Any

from tfrnnpolicy.cli import sources
from tfrnnpolicy.cli.animation import save_animation
from tfrnnpolicy.export import runtime
from tfrnnpolicy.rollout import evaluation

# A command's outcome as text, and for `--json`.
Result = tuple[str, dict[str, Any]]


def evaluate(arguments: Namespace) -> Result:
    path = Path(arguments.policy)
    policy = sources.load_policy(path) if sources.is_policy(path) else path
    make = sources.env_maker(arguments.env, dict(arguments.env_options))
    options = {"seed": arguments.seed, "greedy": not arguments.sample}
    if arguments.animation:
        save_animation(policy, make, Path(arguments.animation), **options)
    found = evaluation.evaluate(policy, make, arguments.episodes, **options)
    facts = {name: getattr(found, name) for name in ("mean_return", "std_return", "mean_length")}
    facts |= {"returns": found.returns.tolist(), "lengths": found.lengths.tolist()}
    saved = f"\nSaved {arguments.animation}" if arguments.animation else ""
    return f"{found}{saved}", {**facts, "animation": arguments.animation}


def export(arguments: Namespace) -> Result:
    policy = sources.load_policy(Path(arguments.policy))
    path = policy.export(arguments.folder, arguments.format, arguments.version)
    return f"Exported to {path}", {"path": path, "format": arguments.format}


def inspect(arguments: Namespace) -> Result:
    path = Path(arguments.path)
    if sources.is_policy(path):
        return _inspect_policy(path)
    return _inspect_export(path) if sources.is_export(path) else _inspect_log(arguments)


def _inspect_log(arguments: Namespace) -> Result:
    episodes = sources.load_episodes(arguments.path, dict(arguments.load_options))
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
    policy, lines = sources.load_policy(path), list[str]()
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
