"""Reinforcement-learning policies with memory, for TensorFlow and Keras 3."""

import typing as _typing

# These need only NumPy and Gymnasium, so that a server can run exports without TensorFlow.
from tfrnnpolicy import envs
from tfrnnpolicy._internal import checks as _checks
from tfrnnpolicy._internal.trees import Padded
from tfrnnpolicy.envs import EnvBatch
from tfrnnpolicy.policy.actor import Actor

# Not lazily: importing the classes registers them with Keras, and `load_model` depends on that.
if _typing.TYPE_CHECKING or not _checks.missing_dependencies():
    from tfrnnpolicy import cores, distributions, heads, losses, presets, returns
    from tfrnnpolicy._internal.compile_cache import cache_compilations
    from tfrnnpolicy.algorithms.bc import BC
    from tfrnnpolicy.algorithms.iql import IQL
    from tfrnnpolicy.algorithms.marwil import MARWIL
    from tfrnnpolicy.algorithms.ppo import PPO
    from tfrnnpolicy.algorithms.r2d2 import R2D2
    from tfrnnpolicy.algorithms.sac import SAC
    from tfrnnpolicy.evaluation.evaluate import evaluate, record
    from tfrnnpolicy.evaluation.memory_curve import memory_curve
    from tfrnnpolicy.games.snapshots import Snapshots
    from tfrnnpolicy.games.versus import Versus
    from tfrnnpolicy.logs.episodes import Episodes
    from tfrnnpolicy.losses import masked_mean
    from tfrnnpolicy.offline.actions import plot_actions
    from tfrnnpolicy.offline.estimate import EvaluateOnLogs, estimate_return
    from tfrnnpolicy.offline.learned_env import LearnedEnv
    from tfrnnpolicy.plotting import plot_history
    from tfrnnpolicy.policy.variants import GRUPolicy, LinearRecurrentPolicy, LSTMPolicy, TransformerPolicy
    from tfrnnpolicy.rollout.collector import Collector
    from tfrnnpolicy.toolkit import (
        Arrays,
        Batch,
        Critic,
        Gradients,
        Learner,
        Losses,
        Muon,
        Number,
        OffPolicyLearner,
        OnPolicyLearner,
        Policy,
        Setting,
        Unrolled,
    )
    from tfrnnpolicy.training.callbacks import EvaluateInEnv
    from tfrnnpolicy.training.sources.base import Minibatches, Source
else:

    def __getattr__(name: str) -> _typing.NoReturn:
        if name not in __all__:
            raise AttributeError(f"module 'tfrnnpolicy' has no attribute {name!r}")
        _checks.require_full_install(f"`tfrnnpolicy.{name}`")
        raise ImportError("tfrnnpolicy was imported before its dependencies were installed. Restart Python.")


__version__ = "0.3.0"

__all__ = [
    "BC",
    "IQL",
    "MARWIL",
    "PPO",
    "R2D2",
    "SAC",
    "Actor",
    "Arrays",
    "Batch",
    "Collector",
    "Critic",
    "EnvBatch",
    "Episodes",
    "EvaluateInEnv",
    "EvaluateOnLogs",
    "GRUPolicy",
    "Gradients",
    "LSTMPolicy",
    "LearnedEnv",
    "Learner",
    "LinearRecurrentPolicy",
    "Losses",
    "Minibatches",
    "Muon",
    "Number",
    "OffPolicyLearner",
    "OnPolicyLearner",
    "Padded",
    "Policy",
    "Setting",
    "Snapshots",
    "Source",
    "TransformerPolicy",
    "Unrolled",
    "Versus",
    "cache_compilations",
    "cores",
    "distributions",
    "envs",
    "estimate_return",
    "evaluate",
    "heads",
    "losses",
    "masked_mean",
    "memory_curve",
    "plot_actions",
    "plot_history",
    "presets",
    "record",
    "returns",
]
