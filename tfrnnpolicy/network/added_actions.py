"""Telling a critic's memory the previous action, without changing the shape of any weight that is trained."""

from __future__ import annotations

import numpy as np

from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy._internal.versions import AddedState

_SIZE = 0.5  # about that of the features to which the actions are added


class AddedActions(AddedState):
    """A fixed projection of the previous action, which is added to the encoded observation.

    A wider input would do the same, but stored critics and their optimisers would no longer fit. For those
    critics the projection is 0.

    Args:
        features: The number of the action's features.
        width: That of the encoded observation.
    """

    since_version = 3

    def __init__(self, features: int, width: int):
        super().__init__()
        # Cosines of different frequencies are orthogonal, so the memory can tell the features apart.
        waves = _SIZE * np.cos(np.pi * np.outer(np.arange(1, features + 1), np.arange(width) + 0.5) / width)
        self.projection = self.add_state(waves, in_older_files=np.zeros_like(waves))

    def projected(self, features: Tensor) -> Tensor:
        """Maps `[N, features]` to `[N, width]`."""
        return features @ self.projection
