"""Whether the spaces of an env or a log fit those of a policy."""

from __future__ import annotations

from typing import Any

from gymnasium import spaces

from tfrnnpolicy.spaces import spec as specs
from tfrnnpolicy.spaces.interface import Interface
from tfrnnpolicy.spaces.serialize import space_to_json
from tfrnnpolicy.spaces.spec import Group, Spec

_DROPPED = ("Ignored", "Graph", "OneOf")


def check_fits(
    interface: Interface, observation_space: Any, action_space: Any, source: str, *, acts: bool = True
) -> None:
    """Refuses an env or log whose spaces the policy cannot work with. `acts`: action bounds matter."""
    theirs = specs.action_spec(action_space)
    # Logs may lack keys of some kinds, so a policy made from one must still fit the env that has them.
    parts = observation_space.spaces if isinstance(observation_space, spaces.Dict) else {}
    known = interface.observation.children if isinstance(interface.observation, Group) else {}
    ignored = [
        *interface.ignore_keys,
        *(key for key, part in parts.items() if space_to_json(part)["type"] in _DROPPED and key not in known),
    ]
    observed = specs.observation_spec(observation_space, ignored, interface.mask_key)
    problem = specs.difference(interface.observation, observed)
    if interface.pointer is None or not isinstance(action_space, spaces.Discrete):
        problem = problem or specs.difference(interface.action, theirs, bounds=acts)
    if not problem and interface.masked and _discrete_names(interface.action) != _discrete_names(theirs):
        problem = (
            f"its masks run over {_discrete_names(theirs)}, and ours over {_discrete_names(interface.action)}"
        )
    if problem:
        raise ValueError(
            f"{source} does not fit the policy: {problem}. Build the policy with `from_env` or "
            "`from_episodes`, or give it the same spaces."
        )


def _discrete_names(action: Spec) -> list[str]:
    return [leaf.name for leaf in specs.leaves(action) if leaf.discrete]
