"""Seeding initial weights and sampling."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator

import numpy as np

from tfrnnpolicy._internal import checks

_SAMPLING_STREAM = 1


@contextlib.contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """Seeds Keras' initialisers, which draw from `random`, and leaves its global stream as it was."""
    with checks.GLOBAL_RANDOM_LOCK:
        if seed is None:
            yield
            return
        outside = random.getstate()
        random.seed(checks.seed(seed))
        try:
            yield
        finally:
            random.setstate(outside)


def sampling_generator(seed: int | None) -> np.random.Generator:
    """The noise that actions are drawn with. An env seeded alike must not draw the same numbers."""
    return np.random.default_rng([checks.seed(seed), _SAMPLING_STREAM])
