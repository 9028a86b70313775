"""The one loop in which a policy acts in envs."""

from __future__ import annotations

from typing import Any

import numpy as np

from tfrnnpolicy.compiled import Compiled
from tfrnnpolicy.policy import Policy
from tfrnnpolicy.spaces import trees
from tfrnnpolicy.stepping.envs import Envs


class Collector:
    """Carries a policy's state through N envs, one compiled step at a time. It uses the present weights.

    Attributes:
        state: The policy's state before the next step.
        rng: The source of the noise that actions are sampled from.
        extras: More inputs `[N, ...]` for the step's way of choosing, such as an epsilon for each env.
    """

    def __init__(self, policy: Policy, envs: Envs, step: Compiled, rng: np.random.Generator):
        self.envs, self.rng, self.extras = envs, rng, dict[str, np.ndarray]()
        self.state = policy.initial_state(envs.num_envs)
        self._step = step
        self._names = [*policy._interface.padding(), *["mask"] * envs.backend.can_idle]
        self._noise_shape = (envs.num_envs, policy._interface.noise_size)

    def step(self) -> dict[str, Any]:
        """Acts once in every env. Returns the record of `Envs.step`, with `log_prob` and `value`, `[N]`."""
        noise = self.rng.random(self._noise_shape, np.float32)
        actions, log_prob, value, self.state = self._run(self.envs.inputs, noise)
        record = self.envs.step(trees.map_tree(lambda tensor: tensor.numpy(), actions))
        record["log_prob"], record["value"] = log_prob.numpy(), value.numpy()
        return record

    def value(self, inputs: dict[str, Any]) -> np.ndarray:
        """The value, `[N]`, of seeing `inputs` next with the present memory, which stays as it is."""
        return self._run(inputs, np.full(self._noise_shape, 0.5, np.float32))[2].numpy()

    def _run(self, inputs: dict[str, Any], noise: np.ndarray) -> Any:
        return self._step(
            {**{n: inputs[n] for n in self._names}, **self.extras, "noise": noise, "state": self.state}
        )
