"""Keys such as "arm/camera", by which options name a part of the observation."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from gymnasium import spaces

from tfrnnpolicy.spaces.spec import Graph, Group, Items, Spec


def check_hidden(option: str, space: Any, path: str) -> None:
    """Refuses a key that cannot be taken out of the space: all but those of Dicts."""
    for key in path.split("/"):
        while isinstance(space, spaces.Sequence):
            space = space.feature_space
        parent, parts = space, _parts(space)
        if key not in parts:
            known = list(parts) or f"none, as it is {space}"
            raise ValueError(
                f"`{option}` names {path!r}, which the observation lacks. Its keys there are {known}."
            )
        space = parts[key]
    if not isinstance(parent, spaces.Dict):
        raise ValueError(
            f"`{option}` names {path!r}, a part of a {type(parent).__name__}: expected a key of a Dict. "
            "Use a Dict."
        )


def lists_in(spec: Spec, path: tuple[Any, ...] = ()) -> dict[str, tuple[Any, ...]]:
    """By the keys that an action can point into, the path to each list or graph in a dense value."""
    key = spec.name.partition("/")[2]
    if isinstance(spec, Items | Graph):
        return {key: path}
    children = spec.children if type(spec) is Group else {}
    return {
        name: found
        for step, part in children.items()
        for name, found in lists_in(part, (*path, step)).items()
    }


def _parts(space: Any) -> dict[str, Any]:
    if isinstance(space, spaces.Graph):
        return {"nodes": space.node_space} | ({} if space.edge_space is None else {"edges": space.edge_space})
    if isinstance(space, spaces.Tuple | spaces.OneOf):
        return {str(number): part for number, part in enumerate(space.spaces)}
    return dict(space.spaces) if isinstance(space, spaces.Dict) else {}


def without(space: Any, paths: Collection[str]) -> Any:
    """The space less the keys at these paths, such as those that a policy ignores."""

    def inside(key: Any) -> list[str]:
        return [path.partition("/")[2] for path in paths if path.startswith(f"{key}/")]

    if isinstance(space, spaces.Dict):
        return spaces.Dict(
            [(key, without(part, inside(key))) for key, part in space.items() if key not in paths]
        )
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([without(part, inside(index)) for index, part in enumerate(space)])
    if isinstance(space, spaces.Sequence):
        return spaces.Sequence(without(space.feature_space, paths), stack=space.stack)
    return space
