"""From the words of a command to envs, logs and policies."""

from __future__ import annotations

import functools
import inspect
import os
import sys
import zipfile
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
import keras

from tfrnnpolicy.data.episodes import Episodes
from tfrnnpolicy.envs.opening import make_env
from tfrnnpolicy.export import description, runtime
from tfrnnpolicy.policy.policy import Policy

# In a run folder.
POLICY_FILE, SETTINGS_FILE = "policy.keras", "settings.json"


def env_maker(name: str, options: Mapping[str, Any]) -> Callable[..., gym.Env[Any, Any]]:
    """A function that makes the env. The module of `module:id` may lie in the working folder."""
    if ":" in name and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    return functools.partial(make_env, name, **options)


def load_episodes(path: str, options: Mapping[str, Any]) -> Episodes:
    check_options("--load-option", options, [Episodes.load], ["path", "observation_space", "action_space"])
    return Episodes.load(path, **options)


def is_policy(path: Path) -> bool:
    """Whether it names a `.keras` file or a run folder."""
    return path.suffix == ".keras" or (path / SETTINGS_FILE).is_file()


def is_export(path: Path) -> bool:
    """Whether it is an export, a folder of versions, or an export's model file."""
    if path.is_dir():
        return (path / description.FILE).is_file() or any(path.glob(f"[0-9]*/{description.FILE}"))
    return path.name in (description.FILE, *(module.FILE for module in runtime.FORMATS.values()))


def load_policy(path: Path) -> Policy:
    """The policy of a run folder, or of a saved policy or learner."""
    if not is_policy(path):
        raise ValueError(f"{path} is not a policy: expected a run folder or a .keras file.")
    file = path / POLICY_FILE if path.is_dir() else path
    if not file.is_file():
        advice = " Its run has not finished: repeat the `train` command." * path.is_dir()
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
