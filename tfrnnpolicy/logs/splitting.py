"""Holding out a part of a log for validation."""

from __future__ import annotations

import numpy as np

from tfrnnpolicy._internal import checks
from tfrnnpolicy._internal.wording import counted
from tfrnnpolicy.data.store import Store
from tfrnnpolicy.logs.columns import marked


def split(store: Store, validation_fraction: float, seed: int | None, by: str | None) -> tuple[Store, Store]:
    """The training and the validation part. `Episodes.split` describes the arguments."""
    fraction = checks.within("validation_fraction", validation_fraction, 0, 1)
    default = "time" if store.is_timed or len(store.lengths) < 2 else "episode"
    by = checks.one_of("by", by or default, ["episode", "time"])
    total, unit = (store.num_steps, "step") if by == "time" else (len(store.lengths), "episode")
    if fraction in (0, 1) or total < 2:
        raise ValueError(
            f"Cannot hold out {fraction:g} of {counted(total, unit)}: a split by {by} needs at least two "
            f"{unit}s, and a fraction above 0 and below 1."
        )
    count = min(max(round(fraction * total), 1), total - 1)
    if by == "episode":
        held_out = marked(total, np.random.default_rng(seed).permutation(total)[:count])
    else:
        store = store.cut(np.array([total - count]))
        held_out = np.cumsum(store.lengths) > total - count
    return store.select(np.flatnonzero(~held_out)), store.select(np.flatnonzero(held_out))
