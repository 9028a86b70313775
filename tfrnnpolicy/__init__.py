"""Reinforcement-learning policies with memory, for TensorFlow and Keras 3."""

from tfrnnpolicy import cores, distributions, envs, heads, losses, presets, returns
from tfrnnpolicy._internal.trees import Padded
from tfrnnpolicy.algorithms.bc import BC
from tfrnnpolicy.algorithms.iql import IQL
from tfrnnpolicy.algorithms.marwil import MARWIL
from tfrnnpolicy.algorithms.ppo import PPO
from tfrnnpolicy.algorithms.r2d2 import R2D2
from tfrnnpolicy.algorithms.sac import SAC
from tfrnnpolicy.data.episodes import Episodes
from tfrnnpolicy.envs import EnvBatch
from tfrnnpolicy.losses import masked_mean
from tfrnnpolicy.offline.actions import plot_actions
from tfrnnpolicy.offline.estimate import EvaluateOnLogs, estimate_return
from tfrnnpolicy.offline.learned_env import LearnedEnv
from tfrnnpolicy.plotting import plot_history
from tfrnnpolicy.policy.actor import Actor
from tfrnnpolicy.policy.variants import GRUPolicy, LinearRecurrentPolicy, LSTMPolicy, TransformerPolicy
from tfrnnpolicy.rollout.collector import Collector
from tfrnnpolicy.rollout.evaluation import evaluate, record
from tfrnnpolicy.rollout.memory import memory_curve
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

__version__ = "0.1.0"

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
    "Source",
    "TransformerPolicy",
    "Unrolled",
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
