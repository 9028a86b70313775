"""Reinforcement-learning policies with memory, for TensorFlow and Keras 3."""

from tfrnnpolicy import cores, distributions, envs
from tfrnnpolicy.actor import Actor
from tfrnnpolicy.data.episodes import Episodes
from tfrnnpolicy.masking import masked_mean
from tfrnnpolicy.policies import GRUPolicy, LinearRecurrentPolicy, LSTMPolicy, TransformerPolicy
from tfrnnpolicy.policy import Policy
from tfrnnpolicy.spaces.trees import Padded

__version__ = "0.1.0"

__all__ = [
    "Actor",
    "Episodes",
    "GRUPolicy",
    "LSTMPolicy",
    "LinearRecurrentPolicy",
    "Padded",
    "Policy",
    "TransformerPolicy",
    "cores",
    "distributions",
    "envs",
    "masked_mean",
]
