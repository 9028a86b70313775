"""TensorFlow Probability distributions over actions, which reduce over event axes and never broadcast."""

from tfrnnpolicy.distributions.base import ActionDistribution
from tfrnnpolicy.distributions.categorical import Categorical
from tfrnnpolicy.distributions.chain import Chain
from tfrnnpolicy.distributions.joint import Joint, parts_of
from tfrnnpolicy.distributions.mixture import NormalMixture
from tfrnnpolicy.distributions.normal import DiagonalNormal, SquashedNormal

__all__ = [
    "ActionDistribution",
    "Categorical",
    "Chain",
    "DiagonalNormal",
    "Joint",
    "NormalMixture",
    "SquashedNormal",
    "parts_of",
]
