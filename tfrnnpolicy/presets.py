"""Named settings, each of which produced a published result."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import keras

from tfrnnpolicy import checks
from tfrnnpolicy.data.episodes import Episodes
from tfrnnpolicy.learners.base import Learner
from tfrnnpolicy.learners.bc import BC
from tfrnnpolicy.learners.marwil import MARWIL
from tfrnnpolicy.learners.ppo import PPO
from tfrnnpolicy.learners.r2d2 import R2D2
from tfrnnpolicy.learners.sac import SAC
from tfrnnpolicy.policies import GRUPolicy, LinearRecurrentPolicy, LSTMPolicy, TransformerPolicy
from tfrnnpolicy.policy import Policy
from tfrnnpolicy.stepping.backends import EnvLike

__all__ = ["Preset", "get", "names"]

CORES: dict[str, type[Policy]] = {
    "lstm": LSTMPolicy,
    "gru": GRUPolicy,
    "transformer": TransformerPolicy,
    "linear": LinearRecurrentPolicy,
    "none": Policy,
}
LEARNERS: dict[str, Any] = {"ppo": PPO, "bc": BC, "marwil": MARWIL, "sac": SAC, "r2d2": R2D2}


@dataclasses.dataclass(frozen=True)
class Preset:
    """A policy, a learner and a call to `fit`. Vary one with `dataclasses.replace`.

    Attributes:
        env: The id of the env that it was made for.
        core: "lstm", "gru", "transformer", "linear" or "none".
        learner: "ppo", "bc", "marwil", "sac" or "r2d2".
        policy_options: Arguments of the policy.
        learner_options: Arguments of the learner.
        fit_options: Arguments of `fit`.
    """

    env: str
    core: str = "lstm"
    learner: str = "ppo"
    policy_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    learner_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    fit_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def build(self, env: EnvLike | Episodes | None = None, *, seed: int | None = None) -> Learner:
        """An untrained learner around a new policy, for `env` or a log, or else for the preset's own env."""
        kind = CORES[checks.one_of("core", self.core, CORES)]
        make: Any = kind.from_episodes if isinstance(env, Episodes) else kind.from_env
        policy = make(self.env if env is None else env, seed=seed, **self.policy_options)
        return LEARNERS[checks.one_of("learner", self.learner, LEARNERS)](policy, **self.learner_options)

    def train(
        self, env: EnvLike | None = None, *, seed: int | None = None, **fit_options: Any
    ) -> tuple[Policy, keras.callbacks.History]:
        """Builds and fits. `fit_options` add to the preset's own, or replace them."""
        learner = self.build(env, seed=seed)
        history = learner.fit(
            self.env if env is None else env, seed=seed, **{**self.fit_options, **fit_options}
        )
        return learner.policy, history


def names() -> list[str]:
    """The names that `get` takes."""
    return list(_PRESETS)


def get(name: str) -> Preset:
    """The preset of this name."""
    return _PRESETS[checks.one_of("name", name, _PRESETS)]


_PRESETS = {
    "cartpole": Preset("tfrnnpolicy/CartPoleNoVelocity-v0", fit_options={"env_steps": 98_304}),
}
