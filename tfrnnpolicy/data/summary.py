"""The printed summary of logged episodes."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tfrnnpolicy.data.log import counted

if TYPE_CHECKING:
    from tfrnnpolicy.data.episodes import Episodes


def summarize(episodes: Episodes) -> str:
    """Counts, ranges and spaces as a table, and then the notes."""
    lengths, returns, terminated = episodes.lengths, episodes.returns, int(episodes.terminated.sum())
    rows = {
        "length": f"mean {lengths.mean():,.1f} steps, from {lengths.min():,} to {lengths.max():,}",
        "return": f"mean {returns.mean():,.6g}, from {returns.min():,.6g} to {returns.max():,.6g}",
        "ends": f"{terminated:,} terminated, {len(episodes) - terminated:,} truncated",
        "final observation": f"known for {counted(int(episodes._store.has_final.sum()), 'episode')}",
        "observation space": episodes.observation_space,
        "action space": episodes.action_space,
        "action masks": "yes" if episodes.masked else "no",
    }
    lines = [f"{counted(len(episodes), 'episode')}, {counted(episodes.num_steps, 'step')}"]
    lines += [f"  {name:<19}{value}" for name, value in rows.items()]
    if episodes.notes:
        lines += ["Notes", *(f"  - {note}" for note in episodes.notes)]
    return "\n".join(lines)
