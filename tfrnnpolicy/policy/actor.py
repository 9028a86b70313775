"""One env's caller of a policy, live or exported, which carries the memory from step to step."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, NoReturn

import gymnasium as gym
import numpy as np

from tfrnnpolicy._internal import files, trees
from tfrnnpolicy._internal.seeds import sampling_generator
from tfrnnpolicy.export import runtime
from tfrnnpolicy.export.signature import GREEDY, SAMPLE
from tfrnnpolicy.policy.policy import Policy, acting_of
from tfrnnpolicy.spaces import dense, masks
from tfrnnpolicy.spaces.interface import REWARD

_FIRST, _LATER = np.ones(1, bool), np.zeros(1, bool)


class Actor:
    """Acts in one env, and keeps the policy's state between calls. Call `reset` as each episode starts.

    Args:
        policy: A `Policy`, whose later training it follows, or the path of an export in any format. In a
            folder of versions it takes the highest. Critic-only keys are not needed.
        greedy: Whether to take the likeliest action. A live policy and a SavedModel can also sample.
        seed: Seeds the sampling.
    """

    def __init__(self, policy: Policy | files.PathLike, *, greedy: bool = True, seed: int | None = None):
        if isinstance(policy, Policy):
            self._runner = runtime.live(acting_of(policy))
        elif isinstance(policy, str | os.PathLike):
            self._runner = runtime.load(policy)
        else:
            raise TypeError(
                f"`policy`: expected a Policy or the path of an export, got {policy!r:.80}. "
                "For a learner, pass its `.policy`."
            )
        self._runner.prepare(GREEDY if greedy else SAMPLE)
        self._interface = self._runner.interface
        self._random = None if greedy else sampling_generator(seed)
        self.reset()

    @property
    def observation_space(self) -> gym.Space[Any]:
        return self._interface.observation_space

    @property
    def action_space(self) -> gym.Space[Any]:
        return self._interface.action_space

    def reset(self) -> None:
        """Forgets the episode so far."""
        self._is_first = _FIRST
        self._state = np.zeros((1, self._runner.state_size), "float32")
        self._action = trees.stack([dense.default_sample(self._interface.action)])

    def __call__(
        self,
        observation: Any,
        *,
        action_mask: Any = None,
        previous_action: Any = None,
        previous_reward: Any = None,
    ) -> Any:
        """The action for `env.step`. A call that raises leaves the state as it was.

        Args:
            observation: As one env gives it, without a batch axis.
            action_mask: Its mask, if actions are masked and the observation does not hold it.
            previous_action: What the env executed last, if the policy uses it; by default our last action.
            previous_reward: What the env paid last, if the policy uses it. Not needed on a first step.
        """
        interface = self._interface
        first = self._is_first is _FIRST
        inputs = {
            "observations": dense.from_samples(interface.observation, [observation]),
            "state": self._state,
            "is_first": self._is_first,
        }
        if interface.masked or action_mask is not None:
            inputs["action_mask"] = self._mask(observation, action_mask)
        if interface.previous_action:
            own = first or previous_action is None
            inputs["previous_action"] = (
                self._action if own else dense.from_samples(interface.action, [previous_action])
            )
        if interface.previous_reward:
            if previous_reward is None and not first:
                raise ValueError(
                    "This policy uses `previous_reward`, and none was given. Pass the last step's reward."
                )
            inputs["previous_reward"] = dense.from_samples(REWARD, [0.0 if first else previous_reward])
        if self._random is not None:
            inputs["seed"] = self._random.integers(2**31, size=(1, 2), dtype="int32")
        outputs = self._runner.run(inputs)
        # The step checks values faster than Python could, so they are looked at only to word an error.
        if not outputs["valid"][0]:
            self._refuse(inputs)
        self._state = outputs["next_state"]
        self._action = outputs["action"]
        self._is_first = _LATER
        return dense.to_samples(interface.action, self._action)[0]

    def _mask(self, observation: Any, given: Any) -> np.ndarray:
        interface = self._interface
        if not interface.masked:
            raise ValueError(
                "`action_mask` was given to a policy that takes none. "
                "Build the policy with `masked_actions=True`."
            )
        if given is None and interface.mask_in_observation and isinstance(observation, Mapping):
            given = observation.get(interface.mask_key)
        if given is None:
            raise ValueError(
                "This policy uses `action_mask`, and none was given. "
                "Pass the mask that came with the observation."
            )
        return masks.dense_mask(interface.action, given, 0, any_width=interface.pointer is not None)[None]

    def _refuse(self, inputs: dict[str, Any]) -> NoReturn:
        real, where = np.ones(1, bool), lambda _: "this step"
        self._interface.check(inputs, real, where)
        self._interface.check_choices(inputs, real, where)
        raise ValueError(
            "The policy gives NaN or infinity for this observation, which is itself finite. Look for huge "
            "values in it, and check that training has not diverged."
        )
