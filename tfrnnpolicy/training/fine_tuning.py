"""Going on in an env with a policy that was trained elsewhere, without undoing what it knows."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from tfrnnpolicy._internal import tensors
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy._internal.versions import AddedState
from tfrnnpolicy._internal.wording import warn
from tfrnnpolicy.heads.independent import cap_deviations
from tfrnnpolicy.network.network import Network

# In the network's own units, where a new policy starts at 0.6. A cloned one is as wide as its log's
# controllers differ, which says nothing of how far it is safe to explore.
_WIDEST_DEVIATION = 0.2


class FineTuning(AddedState):
    """Whether a learner's policy came to its first env already trained.

    Attributes:
        updates: -1 if it did not. Otherwise a learner may count its updates here, safe from `compile`.
    """

    since_version = 3

    def __init__(self) -> None:
        super().__init__()
        self.updates = self.add_state(-1, dtype="int64")

    @property
    def is_on(self) -> bool:
        return bool(tensors.read(self.updates) >= 0)

    def begin(self, net: Network) -> None:
        """Narrows the policy's exploration."""
        self.updates.assign(0)
        if not cap_deviations(net.action_head, _WIDEST_DEVIATION) and net.interface.has_continuous_action:
            warn(
                f"The policy's head, {type(net.action_head).__name__}, computes its own deviations, so they "
                "cannot be narrowed for fine-tuning. It explores as widely as it was trained to. On a real "
                "plant, check that first with `trp.evaluate(policy, env, greedy=False)` in a `LearnedEnv`."
            )


def warn_of_unheard_entries(net: Network, steps: Mapping[str, Tree], real: np.ndarray) -> None:
    """The statistics are held, so an entry that never varied before stays ignored."""
    if name := net.normalizer.newly_varying(steps, real):
        warn(
            f"`{name}` has entries that never varied in earlier training, and now do. A trained policy "
            "keeps its statistics, and so ignores them. To have it learn from them, first call "
            "`policy.adapt(trp.record(policy, env))`, which can make it worse for a while."
        )
