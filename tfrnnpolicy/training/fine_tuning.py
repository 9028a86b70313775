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
    """Whether a learner's policy came to its first env already trained, and after how many updates."""

    since_version = 3

    def __init__(self) -> None:
        super().__init__()
        self.first_update = self.add_state(-1, dtype="int64")

    @property
    def is_on(self) -> bool:
        return bool(tensors.read(self.first_update) >= 0)

    def begin(self, net: Network, updates: int) -> None:
        """Narrows the policy's exploration. `updates` counts those that the learner has made."""
        self.first_update.assign(updates)
        cap_deviations(net.action_head, _WIDEST_DEVIATION)


def warn_of_unheard_entries(net: Network, steps: Mapping[str, Tree], real: np.ndarray) -> None:
    """The statistics are held, so an entry that never varied before stays ignored."""
    if name := net.normalizer.newly_varying(steps, real):
        warn(
            f"`{name}` has entries that never varied in earlier training, and now do. A trained policy "
            "keeps its statistics, and so ignores them. To have it learn from them, first call "
            "`policy.adapt(trp.record(policy, env))`, which can make it worse for a while."
        )
