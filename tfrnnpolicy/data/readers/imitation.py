"""The `imitation` library's layout: episodes end to end, each with one more observation than actions."""

from __future__ import annotations

import numpy as np

from tfrnnpolicy.data import boundaries
from tfrnnpolicy.data.log import Log, marked
from tfrnnpolicy.data.readers.source import Request
from tfrnnpolicy.data.readers.table import ArrayTable


def fits(table: ArrayTable) -> bool:
    return {"obs", "acts", "indices", "terminal"} <= set(table.names)


def read(table: ArrayTable, request: Request) -> Log:
    request.refuse_columns("a file from `imitation`")
    count, splits = table.count("acts"), table.load("indices").reshape(-1)
    last = np.append(splits, count).astype(np.int64) - 1
    if (np.diff(last, prepend=-1) < 1).any() or (last[:-1] + 1 != splits).any():
        raise ValueError(f"`indices` is {splits!s:.80}: expected rising whole numbers from 1 to {count - 1}.")
    for name, expected in (("obs", count + len(last)), ("terminal", len(last))):
        if table.count(name) != expected:
            raise ValueError(
                f"`{name}` has {table.count(name)} rows: expected {expected} for {len(last)} episodes of "
                f"{count} steps in all."
            )
    observations = table.load("obs")
    is_final = marked(len(observations), last + np.arange(1, len(last) + 1))
    terminal = boundaries.flags("terminal", table.load("terminal"), "episode {}".format)
    notes = ["Ignored `infos`, which are pickled."] if "infos" in table.names else []
    if "rews" not in table.names:
        notes.append("The log has no rewards, so all are 0.")
    return Log(
        observations=observations[~is_final],
        actions=table.load("acts"),
        rewards=table.load("rews") if "rews" in table.names else np.zeros(count, np.float32),
        terminated=marked(count, last[terminal]),
        ends=marked(count, last),
        final_steps=last,
        final_observations=observations[is_final],
        notes=notes,
    )
