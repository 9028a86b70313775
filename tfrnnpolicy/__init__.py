"""Reinforcement-learning policies with memory, for TensorFlow and Keras 3."""

from tfrnnpolicy import cores, distributions, envs, presets
from tfrnnpolicy.actor import Actor
from tfrnnpolicy.callbacks import EvaluateInEnv
from tfrnnpolicy.data.episodes import Episodes
from tfrnnpolicy.learners.bc import BC
from tfrnnpolicy.learners.marwil import MARWIL
from tfrnnpolicy.learners.ppo import PPO
from tfrnnpolicy.learners.r2d2 import R2D2
from tfrnnpolicy.learners.sac import SAC
from tfrnnpolicy.masking import masked_mean
from tfrnnpolicy.plotting import plot_history
from tfrnnpolicy.policies import GRUPolicy, LinearRecurrentPolicy, LSTMPolicy, TransformerPolicy
from tfrnnpolicy.policy import Policy
from tfrnnpolicy.rollout.evaluation import evaluate, record
from tfrnnpolicy.spaces.trees import Padded

__version__ = "0.1.0"

__all__ = [
    "BC",
    "MARWIL",
    "PPO",
    "R2D2",
    "SAC",
    "Actor",
    "Episodes",
    "EvaluateInEnv",
    "GRUPolicy",
    "LSTMPolicy",
    "LinearRecurrentPolicy",
    "Padded",
    "Policy",
    "TransformerPolicy",
    "cores",
    "distributions",
    "envs",
    "evaluate",
    "masked_mean",
    "plot_history",
    "presets",
    "record",
]
