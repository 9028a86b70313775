"""What a policy takes and gives, apart from any network: shared by policies, exports and env stepping."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from tfrnnpolicy._internal import trees
from tfrnnpolicy._internal.trees import Padded, Tree
from tfrnnpolicy.spaces import dense, keys, mask_tables, masks
from tfrnnpolicy.spaces import spec as specs
from tfrnnpolicy.spaces.conditions import Conditions
from tfrnnpolicy.spaces.mask_tables import MaskBy
from tfrnnpolicy.spaces.names import Names, checked_names
from tfrnnpolicy.spaces.serialize import space_from_json, space_to_json
from tfrnnpolicy.spaces.spec import MASK_KEY, Group, Items, Leaf, MaskShapes, Spec, leaves

REWARD = Leaf(
    "previous_reward",
    "Box()",
    False,
    (),
    np.dtype("float32"),
    np.array(-np.inf),
    np.array(np.inf),
    ("reward",),
)
FLAG = Leaf("is_first", "a boolean", True, (), np.dtype("int32"), np.array(0), np.array(1))
_MASK_NAMES = re.compile("mask|legal|valid|avail|allow|feasible", re.IGNORECASE)


@dataclasses.dataclass(frozen=True, eq=False)
class Interface:
    """The spaces of a policy, and the options that decide what its inputs are.

    Its *inputs* are a dict of dense values: `observations`, `is_first` and, where the policy uses them,
    `action_mask`, `previous_action` and `previous_reward`.
    """

    observation_space: spaces.Space[Any]
    action_space: spaces.Space[Any]
    masked: bool = False
    previous_action: bool = False
    previous_reward: bool = False
    pointer: str | None = None
    ignore_keys: tuple[str, ...] = ()
    critic_keys: tuple[str, ...] = ()
    mask_key: str = MASK_KEY
    names: Names = dataclasses.field(default_factory=dict)
    # For an action whose parts are chosen in turn; and the lists that some of those point into.
    mask_by: MaskBy = dataclasses.field(default_factory=dict)
    pointers: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # By the name of each continuous part that has a limit: its entries' limits, as nested lists.
    max_action_change: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, given in (("ignore_keys", self.ignore_keys), ("critic_keys", self.critic_keys)):
            for key in given:
                keys.check_hidden(name, self.observation_space, key)
        holds_mask = specs.holds_mask(self.observation_space, self.mask_key)
        if self.mask_key != MASK_KEY and not holds_mask:
            raise ValueError(
                f"`mask_key` is {self.mask_key!r}: expected a key of the observation, which is "
                f"{self.observation_space}."
            )
        if not specs.leaves(self.actor_observation) and not holds_mask:
            raise ValueError(f"Nothing of `observation_space` ({self.observation_space}) is left to act on.")
        for node in (*specs.walk(self.observation), *specs.walk(self.action)):
            if isinstance(node, Leaf) and not node.size:
                raise ValueError(f"`{node.name}` is empty ({node.space}). Remove it from the space.")
            if isinstance(node, Items) and not specs.leaves(node):
                raise ValueError(f"The items of `{node.name}` hold nothing. Ignore the whole list instead.")
        if self.masked and not masks.choices(self.action):
            raise ValueError(
                f"Actions are masked, but `action_space` is {self.action_space}: only discrete actions can "
                "be masked. Pass `masked_actions=False` to leave the mask unused."
            )
        if not self.masked and holds_mask and self.mask_key not in self.ignore_keys:
            raise ValueError(
                f"`masked_actions` is false, but observations hold {self.mask_key!r}. To leave the mask "
                f"unused, pass `ignore_keys=[{self.mask_key!r}]`."
            )
        hidden = tuple(f"observation/{key}/" for key in self.ignore_keys)
        seen = {name: part for name, part in self.names.items() if not f"{name}/".startswith(hidden)}
        object.__setattr__(self, "names", checked_names(seen, self.observation, self.action))
        if self.lists_pointed_at:
            self._check_pointers()
        if self.pointer is None and self.mask_in_observation:
            shape = self.observation_space[self.mask_key].shape  # type: ignore[index]
            if shape is not None and len(shape) == 1:
                masks.check_width(self.action, shape, 0)

    @functools.cached_property
    def observation(self) -> Spec:
        return specs.observation_spec(self.observation_space, self.ignore_keys, self.mask_key)

    @functools.cached_property
    def actor_observation(self) -> Spec:
        """The observation without the keys that the critic alone sees."""
        hidden = (*self.ignore_keys, *self.critic_keys)
        return specs.observation_spec(self.observation_space, hidden, self.mask_key)

    @functools.cached_property
    def action(self) -> Spec:
        return specs.action_spec(self.action_space, self.mask_shapes)

    @functools.cached_property
    def mask_shapes(self) -> MaskShapes:
        return mask_tables.shapes_by(specs.action_spec(self.action_space), self.mask_by)

    @functools.cached_property
    def conditions(self) -> Conditions | None:
        """What reads the masks, if the action's parts are chosen in turn and some choice may be illegal."""
        is_limited = self.masked or self.pointers
        return Conditions(self.action, self.mask_by) if self.mask_by and is_limited else None

    @functools.cached_property
    def list_paths(self) -> dict[str, tuple[Any, ...]]:
        return keys.lists_in(self.observation)

    @property
    def lists_pointed_at(self) -> list[str]:
        return list(dict.fromkeys(self.pointers.values())) if self.pointer is None else [self.pointer]

    @property
    def mask_size(self) -> int:
        return sum(masks.choices(self.action))

    @property
    def mask_width(self) -> int | None:
        """The width of a flat action mask; None if it follows the length of a pointer's list."""
        return self.mask_size if self.pointer is None else None

    @property
    def mask_in_observation(self) -> bool:
        holds_mask = specs.holds_mask(self.observation_space, self.mask_key)
        return self.masked and holds_mask and self.mask_key not in self.ignore_keys

    @property
    def has_continuous_action(self) -> bool:
        return not all(leaf.discrete for leaf in leaves(self.action))

    @property
    def takes_previous_action(self) -> bool:
        """Whether that is an input: for the network to see, or only to limit the next action."""
        return self.previous_action or bool(self.max_action_change)

    @property
    def input_names(self) -> list[str]:
        """The keys of its inputs."""
        optional = {
            "action_mask": self.masked,
            "previous_action": self.takes_previous_action,
            "previous_reward": self.previous_reward,
        }
        return [*filter(optional.get, optional), "observations", "is_first"]

    @property
    def key_order(self) -> list[str]:
        """The names of the observation's arrays and the action's, in the order of their weights."""
        return [leaf.name for spec in (self.observation, self.action) for leaf in specs.leaves(spec)]

    def likely_mask_keys(self) -> list[str]:
        """Keys of an unmasked policy's observation that are named and shaped like an action mask."""
        if self.masked or not isinstance(self.observation, Group) or not self.mask_size:
            return []
        return [
            key
            for key, part in self.observation.children.items()
            if isinstance(part, Leaf) and part.size == self.mask_size and _MASK_NAMES.search(str(key))
        ]

    def without_critic(self) -> Interface:
        """The interface for acting alone, where critic-only keys need not be given."""
        return dataclasses.replace(self, ignore_keys=(*self.ignore_keys, *self.critic_keys), critic_keys=())

    def pointed(self, observations: Tree, key: str | None = None) -> Padded:
        """The list that a pointer picks from, in dense observations; of a graph, its nodes."""
        found = self.holder(observations, key)
        return found["nodes"] if isinstance(found, dict) else found

    def holder(self, tree: Tree, key: str | None = None) -> Tree:
        """That list or its whole graph, in dense observations or their spec. `key` defaults to `pointer`."""
        for step in self.list_paths[(self.pointer or "") if key is None else key]:
            tree = (tree.children if isinstance(tree, Group) else tree)[step]
        return tree

    def dense_mask(self, masks_given: Any, rank: int) -> np.ndarray:
        """Action masks, in any form that envs give, as flat booleans with `rank` leading axes."""
        return masks.dense_mask(self.action, masks_given, rank, any_width=self.mask_width is None)

    def mask_as_observed(self, mask: np.ndarray) -> Tree:
        """Flat masks `[..., M]` in the structure that the observation's space gives them."""
        space = self.observation_space[self.mask_key]  # type: ignore[index]
        if not (isinstance(self.action, Group) and isinstance(space, spaces.Dict | spaces.Tuple)):
            return mask
        tables = mask_tables.as_tables(self.action, mask)
        return tables if isinstance(space, spaces.Dict) else tuple(tables.values())

    def select(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The entries of `inputs` that this policy uses. One that is missing or None is an error."""
        names = self.input_names
        for name in names:
            if inputs.get(name) is None:
                remedy = (
                    "Pass the mask that came with each observation"
                    if name == "action_mask"
                    else "Pass it; any value will do where `is_first` is true"
                )
                raise ValueError(f"This policy uses `{name}`, and none was given. {remedy}.")
        return {name: inputs[name] for name in names}

    def check(self, inputs: Mapping[str, Any], real: np.ndarray, where: Callable[..., str]) -> None:
        """Refuses bad values in dense NumPy inputs, on the steps where `real` is true."""
        dense.check_lengths(self.observation, inputs["observations"], real, where)
        dense.check_values(self.observation, inputs["observations"], real, where)
        if self.takes_previous_action:
            dense.check_values(self.action, inputs["previous_action"], real & ~inputs["is_first"], where)
        if self.previous_reward:
            dense.check_values(REWARD, inputs["previous_reward"], real & ~inputs["is_first"], where)

    def check_choices(self, inputs: Mapping[str, Any], real: np.ndarray, where: Callable[..., str]) -> None:
        """Refuses a real decision with no legal action."""
        mask = inputs.get("action_mask")
        if self.conditions is not None:
            self.conditions.check_choices(*self._conditioned(inputs, real, where))
            return
        if self.pointer is not None:
            lengths = self.pointed(inputs["observations"]).lengths
            empty = real & (lengths <= 0)
            if empty.any():
                raise ValueError(
                    f"The list that the action points into is empty at {where(*np.argwhere(empty)[0])}: "
                    "expected at least one item. Add an item that stands for doing nothing."
                )
            mask = None if mask is None else mask & (np.arange(mask.shape[-1]) < lengths[..., None])
        if mask is not None:
            masks.check_choices(self.action, mask, real, where)

    def check_allowed(self, steps: Mapping[str, Any], real: np.ndarray, where: Callable[..., str]) -> None:
        """Refuses real `actions`, members of their space, that their masks or their lists rule out."""
        if self.conditions is not None:
            actions = trees.take(steps["actions"], real)
            self.conditions.check_allowed(actions, *self._conditioned(steps, real, where))
        elif self.masked:
            masks.check_allowed(self.action, steps["actions"], steps["action_mask"], real, where)

    def to_json(self) -> dict[str, Any]:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        if self.mask_key == MASK_KEY:
            del fields["mask_key"]  # so that earlier releases can read it
        fields = {name: value for name, value in fields.items() if value != {}}
        return fields | {name: space_to_json(fields[name]) for name in ("observation_space", "action_space")}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Interface:
        fields = {name: tuple(value) if isinstance(value, list) else value for name, value in data.items()}
        fields |= {name: space_from_json(data[name]) for name in ("observation_space", "action_space")}
        return cls(**fields)  # type: ignore[arg-type]

    def _conditioned(
        self, steps: Mapping[str, Any], real: np.ndarray, where: Callable[..., str]
    ) -> tuple[np.ndarray, dict[str, np.ndarray], Callable[[int], str]]:
        """What `Conditions` needs of the real steps: their masks, their lists' lengths, and their names."""
        mask = steps["action_mask"][real] if self.masked else np.ones((real.sum(), self.mask_size), bool)
        lengths = {
            part: self.pointed(steps["observations"], key).lengths[real]
            for part, key in self.pointers.items()
        }
        return mask, lengths, lambda row: where(*np.argwhere(real)[row].tolist())

    def _check_pointers(self) -> None:
        lists = list(keys.lists_in(self.actor_observation))
        for key in self.lists_pointed_at:
            if key not in lists:
                raise ValueError(
                    f"`{'pointers' if self.pointers else 'pointer'}`: expected the key of a Sequence or a "
                    f"Graph, one of {lists}, got {key!r}."
                )
        is_index = isinstance(self.action_space, spaces.Discrete) and self.action_space.start == 0
        if self.pointer is not None and not is_index:
            raise ValueError(f"`pointer` needs a Discrete action that starts at 0, got {self.action_space}.")
        if self.previous_action:
            raise ValueError(
                "`previous_action` cannot be used with a pointer: an index into an earlier list means "
                "nothing. Put what matters about the chosen item into the observation."
            )
