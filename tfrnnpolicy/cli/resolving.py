"""From the words of a command to envs, logs and policies."""

from __future__ import annotations

import importlib
import inspect
import os
import re
import sys
import zipfile
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import keras

from tfrnnpolicy.envs.opening import make_env
from tfrnnpolicy.export import description, formats
from tfrnnpolicy.logs.episodes import Episodes
from tfrnnpolicy.logs.load_options import RewardFunction
from tfrnnpolicy.policy.policy import Policy

# In a run folder.
POLICY_FILE = "policy.keras"
SETTINGS_FILE = "settings.json"

# How the command spells the arguments of `Episodes.load` that its errors advise.
_LOAD_FLAGS = {
    "columns": "--column ROLE=NAME",
    "choices": "--choices PART=A,B",
    "reward": "--reward MODULE:FUNCTION",
    "missing": "--missing POLICY",
    "missing_values": "--missing-values A,B",
    "time_format": "--time-format FORMAT",
    "time_limit": "--time-limit N",
    "header": "--header A,B",
}

# A wrapper's name, and its keyword arguments.
Wrapper = tuple[str, Mapping[str, Any]]


def env_maker(
    name: str, options: Mapping[str, Any], wrappers: Sequence[Wrapper] = ()
) -> Callable[..., gym.Env[Any, Any]]:
    """A function that makes the env. Its module, or a wrapper's, may lie in the working folder."""
    names = [name, *(wrapper for wrapper, _ in wrappers)]
    if any(":" in one for one in names):
        _import_from_working_folder()
    layers = [(_wrapper_class(wrapper), arguments) for wrapper, arguments in wrappers]

    def make(**more: Any) -> gym.Env[Any, Any]:
        env = make_env(name, **{**options, **more})
        for kind, arguments in layers:
            env = kind(env, **arguments)
        return env

    return make


def _import_from_working_folder() -> None:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def check_not_inside(run: Path, names: Sequence[str]) -> None:
    """Refuses any `module:name` whose code would come from the run folder: its files are never executed."""
    for name in names:
        module = name.rpartition(":")[0]
        if module and Path(*module.split(".")).resolve().is_relative_to(run.resolve()):
            raise ValueError(
                f"The settings of {run} name the module {module!r}, which would be imported from that "
                "folder. If you trust it, name the env and any --wrapper yourself."
            )


def _wrapper_class(name: str) -> type[gym.Wrapper[Any, Any, Any, Any]]:
    module, _, attribute = name.rpartition(":")
    found = getattr(importlib.import_module(module or "gymnasium.wrappers"), attribute, None)
    if not (isinstance(found, type) and issubclass(found, gym.Wrapper)):
        raise ValueError(
            f"--wrapper: expected a class of gymnasium.wrappers, such as TimeLimit, or module:Class of a "
            f"gymnasium.Wrapper, got {name!r}."
        )
    return found


def is_log(source: str) -> bool:
    """Whether it exists, or is plainly meant as a path, so that a missing file is not reported as an env."""
    return Path(source).exists() or bool(re.search(r"^[./~]|\.[A-Za-z]\w*$", source))


def load_episodes(path: str, options: Mapping[str, Any]) -> Episodes:
    check_options("--load-option", options, [Episodes.load], ["path", "observation_space", "action_space"])
    if isinstance(options.get("reward"), str):
        options = {**options, "reward": _reward_function(options["reward"])}
    try:
        return Episodes.load(path, **options)
    except ValueError as error:
        if flags := [flag for name, flag in _LOAD_FLAGS.items() if f"`{name}=" in str(error)]:
            error.args = (f"{error} In this command, write {' or '.join(flags)}.",)
        raise


def _reward_function(name: str) -> RewardFunction:
    module, _, attribute = name.rpartition(":")
    _import_from_working_folder()
    found = getattr(importlib.import_module(module), attribute, None) if module else None
    if not callable(found):
        raise ValueError(
            f"--reward: expected module:function, such as plant:reward for a function in plant.py, got "
            f"{name!r}. To name a column, write --column reward=NAME."
        )
    return found


def is_policy(path: Path) -> bool:
    """Whether it names a `.keras` file or a run folder."""
    return path.suffix == ".keras" or (path / SETTINGS_FILE).is_file()


def is_export(path: Path) -> bool:
    """Whether it is an export, a folder of versions, or an export's model file."""
    if path.is_dir():
        return (path / description.FILE).is_file() or any(path.glob(f"[0-9]*/{description.FILE}"))
    return path.name in (description.FILE, *formats.MODEL_FILES)


def load_policy(path: Path) -> Policy:
    """The policy of a run folder, or of a saved policy or learner."""
    if not is_policy(path):
        raise ValueError(f"{path} is not a policy: expected a run folder or a .keras file.")
    file = path / POLICY_FILE if path.is_dir() else path
    if not file.is_file():
        advice = " Its run has not finished: repeat the `train` command." if path.is_dir() else ""
        raise FileNotFoundError(f"There is no policy at {file}.{advice}")
    try:
        model = keras.saving.load_model(file, compile=False)
    except (KeyError, OSError, TypeError, ValueError, zipfile.BadZipFile) as error:
        reason = f"{error!s:.300}" if zipfile.is_zipfile(file) else "it is damaged, or not a Keras file."
        raise ValueError(f"Cannot open {file}: {reason}") from error
    policy = getattr(model, "policy", model)
    if not isinstance(policy, Policy):
        raise ValueError(f"{file} holds a {type(model).__name__}: expected a tfrnnpolicy policy or learner.")
    return policy


def check_options(flag: str, given: Collection[str], receivers: list[Any], reserved: Collection[str]) -> None:
    """Refuses a name that none of `receivers` takes, or that the command fills in itself."""
    parameters = [one for receiver in receivers for one in inspect.signature(receiver).parameters.values()]
    known = {one.name for one in parameters if one.kind != one.VAR_KEYWORD} - {"self", *reserved}
    for name in given:
        if name not in known:
            raise ValueError(f"{flag}: expected one of {', '.join(sorted(known))}; got {name!r}.")
