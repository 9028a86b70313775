"""A plain function from an observation to an action, as a player: the controller that is in use today."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import cloudpickle
import keras
import numpy as np

from tfrnnpolicy._internal import trees
from tfrnnpolicy._internal.wording import errors_in
from tfrnnpolicy.data.batch import Steps
from tfrnnpolicy.envs.env_batch import EnvBatch
from tfrnnpolicy.rollout.noise import ActionNoise
from tfrnnpolicy.rollout.players import Decided
from tfrnnpolicy.spaces import dense
from tfrnnpolicy.spaces.interface import Interface
from tfrnnpolicy.spaces.spec import Leaf, holds_mask

# If it has a `reset()`, that is called as each episode starts.
Controller = Callable[[Any], Any]


def is_controller(player: object) -> bool:
    return callable(player) and not isinstance(player, keras.layers.Layer)


class ControllerPlayer:
    """A controller may keep state, and so plays one env. Any further env gets a copy of it."""

    as_state = staticmethod(np.asarray)

    def __init__(self, controller: Controller, envs: EnvBatch):
        has_masks = holds_mask(envs.observation_space)
        self.interface = Interface(envs.observation_space, envs.action_space, masked=has_masks)
        pickled = cloudpickle.dumps(controller) if envs.num_envs > 1 else b""
        self._controllers = [controller, *(cloudpickle.loads(pickled) for _ in range(envs.num_envs - 1))]
        self._idle_action = dense.default_member(self.interface.action)

    def initial_state(self, rows: int) -> np.ndarray:
        return np.zeros((rows, 1), np.float32)

    def refresh(self, rows: int) -> None:
        """It has no weights."""

    def encode(self, inputs: Steps) -> None:
        """It takes raw observations."""

    def decide(self, inputs: Steps, noise: ActionNoise | None) -> Decided:
        interface, rows = self.interface, len(self._controllers)
        # Without noise, only a value is wanted, and a call would disturb the controller's state.
        acts = inputs.get("mask", np.ones(rows, bool)) & (noise is not None)
        observations = dense.to_samples(interface.observation, inputs["observations"])
        chosen = [self._idle_action] * rows
        for row in np.flatnonzero(acts).tolist():
            controller, observation = self._controllers[row], observations[row]
            if interface.masked:
                allowed = inputs["action_mask"][row].astype(np.int8)
                observation[interface.mask_key] = interface.mask_as_observed(allowed)
            if inputs["is_first"][row] and hasattr(controller, "reset"):
                controller.reset()
            chosen[row] = self._shaped(controller(observation))
        with errors_in("The function given as `policy`"):
            actions = trees.map_tree(np.array, dense.from_samples(interface.action, chosen))
            dense.check_values(interface.action, actions, acts, "env {}".format, bounds=True)
            interface.check_allowed({**inputs, "actions": actions}, acts, "env {}".format)
        unknown = np.full(rows, np.nan, np.float32)
        return actions, unknown, unknown, inputs["state"]

    def _shaped(self, action: Any) -> Any:
        """One number will do for a Box of one entry."""
        spec = self.interface.action
        return (
            np.reshape(action, spec.shape)
            if isinstance(spec, Leaf) and spec.size == np.size(action) == 1
            else action
        )
