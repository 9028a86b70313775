"""The printed summary of logged episodes."""

from __future__ import annotations

from collections.abc import Sequence

from tfrnnpolicy._internal.wording import counted
from tfrnnpolicy.data.store import Store


def summarize(store: Store, notes: Sequence[str]) -> str:
    """Counts, ranges and spaces as a table, and then the notes."""
    lengths, returns = store.lengths, store.returns()
    terminated = int(store.terminated.sum())
    rows = {
        "length": f"mean {lengths.mean():,.1f} steps, from {lengths.min():,} to {lengths.max():,}",
        "return": f"mean {returns.mean():,.6g}, from {returns.min():,.6g} to {returns.max():,.6g}",
        "ends": f"{terminated:,} terminated, {len(lengths) - terminated:,} truncated",
        "final observation": f"known for {counted(int(store.has_final.sum()), 'episode')}",
        "observation space": store.observation_space,
        "action space": store.action_space,
        "action masks": "yes" if "action_mask" in store.steps else "no",
    }
    lines = [f"{counted(len(lengths), 'episode')}, {counted(int(lengths.sum()), 'step')}"]
    lines += [f"  {name:<19}{value}" for name, value in rows.items()]
    for name, part in store.names.items():
        lines += [f"  {name} {kind}: {listed!s:.300}" for kind, listed in part.items()]
    if notes:
        lines += ["Notes", *(f"  - {note}" for note in notes)]
    return "\n".join(lines)
