"""Gymnasium spaces as strict JSON, the form in which every stored file holds them."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces


def sample_to_json(value: Any) -> Any:
    """A member of a space in plain JSON."""
    if isinstance(value, spaces.GraphInstance):
        value = {key: part for key, part in value._asdict().items() if part is not None}
    if isinstance(value, dict):
        return {key: sample_to_json(part) for key, part in value.items()}
    return tuple(map(sample_to_json, value)) if isinstance(value, tuple) else np.asarray(value).tolist()


def space_to_json(space: Any) -> dict[str, Any]:
    """Describes a space. One that is not supported, and so must be ignored, keeps only its place."""
    if isinstance(space, spaces.Dict):
        # Pairs, since the order of keys is the order of a flat action mask.
        return {"type": "Dict", "spaces": [[key, space_to_json(part)] for key, part in space.spaces.items()]}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "spaces": [space_to_json(part) for part in space.spaces]}
    if isinstance(space, spaces.Sequence):
        return {"type": "Sequence", "space": space_to_json(space.feature_space), "stack": bool(space.stack)}
    if isinstance(space, spaces.Graph):
        edges = None if space.edge_space is None else space_to_json(space.edge_space)
        return {"type": "Graph", "nodes": space_to_json(space.node_space), "edges": edges}
    if isinstance(space, spaces.OneOf):
        return {"type": "OneOf", "spaces": [space_to_json(part) for part in space.spaces]}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    if isinstance(space, spaces.Box):
        fields = {"low": _bound(space.low), "high": _bound(space.high), "shape": list(space.shape)}
    elif isinstance(space, spaces.Discrete):
        fields = {"n": int(space.n), "start": int(space.start)}
    elif isinstance(space, spaces.MultiDiscrete):
        fields = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
    else:
        return {"type": "Ignored"}
    kind = next(k for k in (spaces.Box, spaces.Discrete, spaces.MultiDiscrete) if isinstance(space, k))
    return {"type": kind.__name__, **fields, "dtype": np.dtype(space.dtype).name}


def space_from_json(data: dict[str, Any]) -> spaces.Space[Any]:
    """The inverse of `space_to_json`."""
    match data["type"]:
        case "Dict":
            return spaces.Dict([(key, space_from_json(part)) for key, part in data["spaces"]])
        case "Tuple":
            return spaces.Tuple([space_from_json(part) for part in data["spaces"]])
        case "Sequence":
            return spaces.Sequence(space_from_json(data["space"]), stack=data["stack"])
        case "Graph":
            edges = data["edges"] and space_from_json(data["edges"])
            return spaces.Graph(space_from_json(data["nodes"]), edges)
        case "OneOf":
            return spaces.OneOf([space_from_json(part) for part in data["spaces"]])
        case "MultiBinary":
            return spaces.MultiBinary(data["n"])
        case "Box":
            shape, dtype = tuple(data["shape"]), np.dtype(data["dtype"])
            low, high = (np.array(data[end], object).astype(dtype) for end in ("low", "high"))
            low, high = (
                np.full(shape, end[0]) if end.size == 1 else end.reshape(shape) for end in (low, high)
            )
            return spaces.Box(low, high, shape, dtype.type)
        case "Discrete":
            other = {} if data["dtype"] == "int64" else {"dtype": data["dtype"]}
            return spaces.Discrete(data["n"], start=data["start"], **other)
        case "MultiDiscrete":
            return spaces.MultiDiscrete(data["nvec"], dtype=data["dtype"], start=data["start"])
        case "Ignored":
            return spaces.Text(1)
    raise ValueError(f"Unknown kind of space {data['type']!r}: the file is damaged or from a later release.")


def _bound(bound: np.ndarray) -> Any:
    flat = bound.reshape(-1)
    values = flat[:1] if (flat == flat[:1]).all() else flat
    return [value if np.isfinite(value) else str(value) for value in values.tolist()]
