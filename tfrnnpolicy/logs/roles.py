"""Which of a file's columns play which role: by their usual names, or as `columns=` says."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tfrnnpolicy._internal import checks
from tfrnnpolicy.spaces.names import OBSERVATION_NAMES, plain

# A column's name, a list of names whose values go side by side, or a dict of selections.
Selection = Any
Roles = Mapping[str, Selection]

# The usual names of each role, best first, without regard to case, spaces, punctuation or a plural s.
USUAL_NAMES = {
    "observation": OBSERVATION_NAMES,
    "action": ("action", "act"),
    "reward": ("reward", "rew"),
    "terminated": ("terminated", "termination", "terminal", "is_terminal", "is_terminated"),
    "truncated": ("truncated", "truncation", "timeout", "is_truncated"),
    "done": ("done", "is_done"),
    "episode_end": ("episode_terminal", "episode_end"),
    "is_last": ("is_last",),
    "episode_start": ("episode_start", "is_first"),
    "episode": (
        "episode_id",
        "eps_id",
        "episode",
        "episode_index",
        "ep",
        "trajectory_id",
        "trajectory",
        "traj_id",
        "mdp_id",
    ),
    "env": ("env_id", "env_index", "env_idx", "env"),
    "step": (
        "t",
        "step",
        "timestep",
        "step_index",
        "step_id",
        "frame_index",
        "sequence_number",
        "transition_number",
    ),
    "time": ("timestamp", "datetime", "time", "date"),
    "next_observation": (
        "next_observation",
        "next_obs",
        "new_obs",
        "obs_next",
        "next_state",
        "next_state_feature",
    ),
    "action_mask": ("action_mask", "infos/action_mask", "info/action_mask"),
}
FLAGS = ("terminated", "truncated", "done", "episode_end", "is_last", "episode_start")
_VECTORS = ("observation", "action", "next_observation", "action_mask")
# The roles that take more than one column's name: what else, and how an error says so.
_FORMS: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(_VECTORS, (object, ", a list of names or a dict of those")),
    "time": (str | list | tuple, ", or a list such as ['Date', 'Time']"),
}
# The columns of a historian's long format, which has a row for each sensor and time.
_TAG_NAMES = (
    "tag",
    "tagname",
    "name",
    "variable",
    "signal",
    "sensor",
    "metric",
    "point",
    "channel",
    "parameter",
)
_VALUE_NAMES = ("value", "val", "reading")
_NUMBERED = re.compile(r"(.*?)[\W_]*(\d{1,9})\W*")


def check_columns(columns: Any) -> dict[str, Selection]:
    """The user's `columns=`, keyed by role. A usual name, such as "observations", stands for its role."""
    if not isinstance(columns, Mapping | None):
        raise TypeError(f"`columns`: expected a dict such as {{'reward': 'profit'}}, got {columns!r:.60}.")
    roles = {
        plain(name) + s: role for role, names in USUAL_NAMES.items() for name in names for s in ("", "s")
    }
    checked = {}
    for key, selection in (columns or {}).items():
        role = checks.one_of("a key of columns", roles.get(plain(str(key)), key), USUAL_NAMES)
        kinds, forms = _FORMS.get(role, (str, ""))
        if selection is not None and not (_well_formed(selection) and isinstance(selection, kinds)):
            raise TypeError(f"`columns[{key!r}]`: expected a column's name{forms}, got {selection!r:.60}.")
        checked[role] = selection
    return checked


def assign_roles(names: Sequence[str], columns: Mapping[str, Selection]) -> dict[str, Selection]:
    """The selection, in the file's own spelling, of every role that is found."""
    roles = {role: _resolve(selection, names) for role, selection in columns.items() if selection is not None}
    if "observation" in roles and "next_observation" not in columns:
        # A column of the usual name need not match an observation that the user put together.
        roles["next_observation"] = _next_of(roles["observation"], names)
    for role, usual in USUAL_NAMES.items():
        if role not in roles and role not in columns:
            taken = set(used(roles))
            free = [name for name in names if name not in taken]
            spellings = [name + s for name in usual for s in ("", "s")]
            roles[role] = next(
                filter(None, (_find(name, free, role in _VECTORS) for name in spellings)), None
            )
            if not roles[role] and role.endswith("observation"):
                roles[role] = next(filter(None, (_prefixed(name, free) for name in spellings)), None)
    found = {role: selection for role, selection in roles.items() if selection}
    if isinstance(found.get("observation"), list) and isinstance(found.get("next_observation"), list):
        # Columns such as `obs_x` and `next_obs_x` pair up by name, in whatever order they lie.
        paired = _next_of(found["observation"], names) if "next_observation" not in columns else None
        found["next_observation"] = paired or found["next_observation"]
    return found


def count_known(names: Sequence[str], columns: Mapping[str, Selection]) -> int:
    """How many of `names` mean something, which tells a header from a title."""
    known = {plain(name) + s for usual in USUAL_NAMES.values() for name in usual for s in ("", "s")}
    known |= {plain(name) for name in used(columns)}
    return sum(plain(name) in known or plain(name).rstrip("0123456789") in known for name in names)


def pivot_advice(names: Sequence[str]) -> str:
    """How to load a table of these columns, if they are those of the long format; else ""."""
    tags, values = ([name for name in names if plain(name) in words] for words in (_TAG_NAMES, _VALUE_NAMES))
    others = [name for name in names if name not in (*tags, *values)]
    if not (tags and values and others):
        return ""
    index = next((name for name in others if is_usual(name, "time")), others[0])
    return (
        f"The table has a row for each reading, named in {tags[0]!r}: expected a row for each step. Read it "
        f"with pandas, and load `frame.pivot(index={index!r}, columns={tags[0]!r}, values={values[0]!r})`."
    )


def is_usual(name: str, role: str) -> bool:
    """Whether a column is named after its role, perhaps with a number, and so has no name of its own."""
    return plain(name).rstrip("0123456789") in (
        plain(usual) + s for usual in USUAL_NAMES[role] for s in ("", "s")
    )


def used(selection: Selection) -> Iterator[str]:
    """Every column's name in a selection."""
    if isinstance(selection, str):
        yield selection
    elif selection is not None:
        for part in selection.values() if isinstance(selection, Mapping) else selection:
            yield from used(part)


def _well_formed(selection: Any) -> bool:
    if isinstance(selection, Mapping):
        return bool(selection) and all(map(_well_formed, selection.values()))
    if isinstance(selection, list | tuple):
        return bool(selection) and all(isinstance(name, str) for name in selection)
    return isinstance(selection, str)


def _resolve(selection: Selection, names: Sequence[str], families: bool = True) -> Selection:
    if isinstance(selection, Mapping):
        return {key: _resolve(part, names) for key, part in selection.items()}
    if not isinstance(selection, str):
        return [_resolve(name, names, families=False) for name in selection]
    found = selection if names.count(selection) == 1 else _find(selection, names, families)
    if found is None:
        problem = f"`columns` names {selection!r}, and the log has only {list(names)!s:.400}."
        raise ValueError(f"{problem} {pivot_advice(names)}".strip())
    return found


def _next_of(observation: Selection, names: Sequence[str]) -> Selection:
    """The same selection with "next" before each name, if all those columns exist."""
    if isinstance(observation, str):
        return _find(f"next_{observation}", names, families=False)
    parts = observation if isinstance(observation, dict) else dict(enumerate(observation))
    found = {key: _next_of(part, names) for key, part in parts.items()}
    if not all(found.values()):
        return None
    return found if isinstance(observation, dict) else list(found.values())


def _find(wanted: str, names: Sequence[str], families: bool) -> Selection:
    """The column `obs`, or else with `families` the columns `obs_0`, `obs_1` or `obs.pos`, `obs.speed`."""
    same = [name for name in names if plain(name) == plain(wanted)]
    if len(same) > 1:
        raise ValueError(f"The columns {same} have the same name: rename all but the one to use.")
    if same or not families:
        return same[0] if same else None
    matches = [match for name in names if (match := _NUMBERED.fullmatch(name))]
    numbered = sorted((int(match[2]), match[0]) for match in matches if plain(match[1]) == plain(wanted))
    if numbered:
        numbers = [number for number, _ in numbered]
        if numbers[0] > 1 or numbers != list(range(numbers[0], numbers[0] + len(numbers))):
            raise ValueError(
                f"The columns {[name for _, name in numbered]!s:.400} skip or repeat a number: "
                "expected each of 0, 1, 2, ... once. If none is missing, list them in `columns=`."
            )
        return [name for _, name in numbered]
    return _nested(wanted, names)


def _nested(wanted: str, names: Sequence[str]) -> Selection:
    depth = len(re.split(r"[./]", wanted))
    paths = [re.split(r"[./]", name) for name in names]
    keys = [
        path[depth] for path in paths if len(path) > depth and plain("".join(path[:depth])) == plain(wanted)
    ]
    stems = dict.fromkeys(match[1] if (match := _NUMBERED.fullmatch(key)) else key for key in keys)
    parts = {}
    for stem in stems:
        # `joint_0`, `joint_1` are one vector, but `camera2` alone is a key.
        members = [key for key in dict.fromkeys(keys) if plain(key).rstrip("0123456789") == plain(stem)]
        key = members[0] if len(members) == 1 else stem
        parts[key.strip()] = _find(f"{wanted}/{key}", names, True) if key else None
    return parts if parts and all(parts.values()) else None


def _prefixed(prefix: str, names: Sequence[str]) -> Selection:
    """Such as `obs_x`, `obs_speed`, in the file's order."""
    pattern = re.compile(r"\W*" + prefix.replace("_", "[ _-]*") + r"[ _-]+(?!next)\w", re.IGNORECASE)
    return [name for name in names if pattern.match(name)]
