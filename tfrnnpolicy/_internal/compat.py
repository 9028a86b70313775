"""What earlier format versions stored or assumed, apart from their weights, which `versions.py` handles."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

_VERSION_1_RATE = 1e-3  # PPO's default, which checkpoints of that version do not hold
VERSION_1_PPO = {
    "rollout_length": 64,
    "update_epochs": 4,
    "discount": 0.99,
    "gae_lambda": 0.9,
    "entropy_weight": 0.003,
    "learning_rate": _VERSION_1_RATE,
}
_EARLIER_SAC: Mapping[str, float | str] = {
    "updates_per_step": 0.125,
    "warmup_steps": 1000,
    "discount": 0.97,
    "target_rate": 0.02,
    "learning_rate": 2e-3,
    "learning_rate_schedule": "constant",
}
# By format version and learner: the defaults that have since changed. A run folder resumes with its own.
EARLIER_DEFAULTS: Mapping[tuple[int, str], Mapping[str, float | str]] = {
    (1, "ppo"): VERSION_1_PPO,
    (1, "marwil"): {"gae_lambda": 1},
    (2, "ppo"): {"discount": 0.98, "gae_lambda": 0.85},
    (1, "sac"): _EARLIER_SAC,
    (2, "sac"): _EARLIER_SAC,
    (2, "iql"): {"learning_rate": 2e-3, "q_margin": 0.7},
}
# By format version and preset: the learner's options, where those have since changed.
EARLIER_PRESETS: Mapping[tuple[int, str], Mapping[str, float]] = {
    (2, "repeat-previous-hard"): {"gae_lambda": 0.5}
}


def rate_of_adam(checkpoint: Mapping[str, Any]) -> float | None:
    """The learning rate that a checkpoint's run was given, if its optimiser was Adam."""
    if checkpoint["model"]["optimizer"] != "Adam":
        return None
    first_defaults = EARLIER_DEFAULTS.get((1, checkpoint["model"]["learner"].lower()), {})
    return float((checkpoint["learning_rates"] or [first_defaults.get("learning_rate", _VERSION_1_RATE)])[0])


def checkpoint_from_version_1(header: dict[str, Any], stored: np.lib.npyio.NpzFile) -> dict[str, Any]:
    """A checkpoint of format version 1 in today's form."""

    def group(prefix: str) -> dict[str, np.ndarray]:
        return {
            name.partition("/")[2]: stored[name] for name in stored.files if name.startswith(f"{prefix}/")
        }

    source = {"done": header["done"]}
    if "replay/sizes" in stored:
        source["replay"] = group("replay")
    return {
        **header,
        "weights": list(group("weights").values()),
        "optimizer": list(group("optimizer").values()),
        "source": source,
        "policy": {},
        "data": {},
        "callbacks": {},
        "sums": {},
        "steps": 0.0,
        "metrics": [],
        "learning_rates": None,
    }
