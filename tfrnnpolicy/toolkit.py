"""The public names from which a learner is written. The built-in algorithms may import nothing else."""

from tfrnnpolicy.data.batch import Arrays, Batch
from tfrnnpolicy.network.network import Unrolled
from tfrnnpolicy.policy.policy import Policy
from tfrnnpolicy.training.critic import Critic
from tfrnnpolicy.training.fit import Learner
from tfrnnpolicy.training.muon import Muon
from tfrnnpolicy.training.objective import Losses
from tfrnnpolicy.training.off_policy import OffPolicyLearner
from tfrnnpolicy.training.on_policy import OnPolicyLearner
from tfrnnpolicy.training.optimizers import Gradients
from tfrnnpolicy.training.settings import Number, Setting

__all__ = [
    "Arrays",
    "Batch",
    "Critic",
    "Gradients",
    "Learner",
    "Losses",
    "Muon",
    "Number",
    "OffPolicyLearner",
    "OnPolicyLearner",
    "Policy",
    "Setting",
    "Unrolled",
]
