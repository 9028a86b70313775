"""Seeding the initial weights of layers."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator

from tfrnnpolicy._internal import checks


@contextlib.contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """Seeds Keras' initialisers, which draw from `random`, and leaves its global stream as it was."""
    if seed is None:
        yield
        return
    outside = random.getstate()
    random.seed(checks.seed(seed))
    try:
        yield
    finally:
        random.setstate(outside)
