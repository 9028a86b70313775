"""Named settings, each of which produced a published result."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

import keras

from tfrnnpolicy._internal import checks
from tfrnnpolicy._internal.compat import VERSION_1_PPO
from tfrnnpolicy.algorithms.bc import BC
from tfrnnpolicy.algorithms.iql import IQL
from tfrnnpolicy.algorithms.marwil import MARWIL
from tfrnnpolicy.algorithms.ppo import PPO
from tfrnnpolicy.algorithms.r2d2 import R2D2
from tfrnnpolicy.algorithms.sac import SAC
from tfrnnpolicy.envs.opening import EnvLike
from tfrnnpolicy.logs.episodes import Episodes
from tfrnnpolicy.policy.policy import Policy
from tfrnnpolicy.policy.variants import GRUPolicy, LinearRecurrentPolicy, LSTMPolicy, TransformerPolicy
from tfrnnpolicy.training.fit import Learner

__all__ = ["Preset", "get", "names"]

CORES: dict[str, type[Policy]] = {
    "lstm": LSTMPolicy,
    "gru": GRUPolicy,
    "transformer": TransformerPolicy,
    "linear": LinearRecurrentPolicy,
    "none": Policy,
}
LEARNERS: dict[str, type[Learner]] = {
    "ppo": PPO,
    "bc": BC,
    "marwil": MARWIL,
    "sac": SAC,
    "r2d2": R2D2,
    "iql": IQL,
}


@dataclasses.dataclass(frozen=True)
class Preset:
    """A policy, a learner and a call to `fit`. Vary one with `dataclasses.replace`.

    Attributes:
        env: The id of the env that it was made for.
        core: "lstm", "gru", "transformer", "linear" or "none".
        learner: "ppo", "bc", "marwil", "iql", "sac" or "r2d2".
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
    """A copy of the preset of this name."""
    return copy.deepcopy(_PRESETS[checks.one_of("name", name, _PRESETS)])


def _immediate_reward(
    task: str, episode: int, env_steps: int, num_envs: int = 16, **options: float
) -> Preset:
    """For a POPGym task that pays for each answer at once, and whose course no answer changes.

    Later rewards are then only noise in an action's advantage, so the discount is 0. A rollout is one
    episode, so that every gradient reaches back to the episode's start.
    """
    learning = {
        **VERSION_1_PPO,
        "discount": 0.0,
        "rollout_length": episode,
        "update_epochs": 2,
        "target_kl": None,
    }
    learning |= {"entropy_weight": 0.05, "learning_rate": 2e-3, **options}
    rollout = num_envs * episode
    fitting = {"env_steps": env_steps // rollout * rollout, "num_envs": num_envs}
    return Preset(f"popgym-{task}-v0", "linear", learner_options=learning, fit_options=fitting)


# Most were tuned around the settings that were PPO's defaults in format version 1.
_PRESETS = {
    "cartpole": Preset(
        "tfrnnpolicy/CartPoleNoVelocity-v0", learner_options=VERSION_1_PPO, fit_options={"env_steps": 98_304}
    ),
    "pendulum": Preset(
        "tfrnnpolicy/PendulumNoVelocity-v0",
        learner_options={
            **VERSION_1_PPO,
            "discount": 0.95,
            "rollout_length": 200,
            "update_epochs": 8,
            "entropy_weight": 0.02,
        },
        fit_options={"env_steps": 297_600, "sequence_length": 20},
    ),
    "position-only-cartpole-easy": Preset(
        "popgym-PositionOnlyCartPoleEasy-v0",
        learner_options=VERSION_1_PPO,
        fit_options={"env_steps": 299_008},
    ),
    "repeat-previous-easy": _immediate_reward("RepeatPreviousEasy", 51, 200_000),
    "repeat-first-easy": _immediate_reward("RepeatFirstEasy", 51, 500_000),
    "repeat-previous-medium": _immediate_reward("RepeatPreviousMedium", 103, 600_000),
    "repeat-previous-hard": Preset(
        "popgym-RepeatPreviousHard-v0",
        "transformer",
        policy_options={"memory": 64, "num_layers": 1},
        # At the usual `value_weight`, some seeds never learn to attend as far back as the card.
        learner_options={"gae_lambda": 0.5, "value_weight": 0.02},
        fit_options={"env_steps": 499_712},
    ),
    "count-recall-easy": _immediate_reward(
        "CountRecallEasy", 51, 1_000_000, num_envs=32, entropy_weight=0.08
    ),
    "autoencode-easy": _immediate_reward(
        "AutoencodeEasy", 103, 3_000_000, entropy_weight=0.01, value_weight=0.25
    ),
    "tmaze-100": Preset(
        "tfrnnpolicy/TMaze100-v0",
        "linear",
        learner_options={**VERSION_1_PPO, "rollout_length": 101, "update_epochs": 2, "learning_rate": 2e-3},
        fit_options={"env_steps": 969_600},
    ),
}
