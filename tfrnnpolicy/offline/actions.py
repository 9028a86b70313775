"""A policy's actions beside the logged ones."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from tfrnnpolicy import plotting
from tfrnnpolicy._internal import checks, files, lists, trees
from tfrnnpolicy.data.windows import Windows
from tfrnnpolicy.logs.episodes import Episodes
from tfrnnpolicy.policy.adapting import checked_store
from tfrnnpolicy.policy.policy import Policy
from tfrnnpolicy.spaces import dense
from tfrnnpolicy.spaces.names import PartNames

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_ENTRIES = 8


def plot_actions(
    policy: Policy,
    episodes: Episodes,
    path: files.PathLike | None = None,
    *,
    episode: int = 0,
    steps: int = 500,
) -> Figure:
    """Draws an episode's logged actions, and the greedy ones that the policy would take in their place.

    Args:
        policy: It sees the logged steps, not the results of its own actions.
        episodes: The log.
        path: If given, the picture is saved there.
        episode: Its index.
        steps: The most to draw, from its start. Of a large action, the first eight entries are drawn.
    """
    interface = policy.network.interface
    store = checked_store(interface, episodes[episode], "`episodes`")
    length = min(int(store.lengths[0]), checks.whole("steps", steps, "time steps"))
    batch = lists.padded(Windows(store, length).batch(np.array([0])))
    predicted = trees.map_tree(np.asarray, policy.unroll(**interface.select(batch)).distribution.mode())
    logged_parts = dense.real_leaves(interface.action, batch["actions"], batch["mask"])
    predicted_parts = dense.real_leaves(interface.action, predicted, batch["mask"])
    panels = []
    for (leaf, logged, _), (_, ours, _) in zip(logged_parts, predicted_parts):
        names = store.names.get(leaf.name, PartNames()) | interface.names.get(leaf.name, PartNames())
        numbered = [f"{leaf.name}[{i}]" for i in range(leaf.size)] if leaf.size > 1 else [leaf.name]
        for entry, label in enumerate(names.get("entries") or numbered):
            logged_entry, our_entry = (actions.reshape(length, -1)[:, entry] for actions in (logged, ours))
            panels.append(plotting.ActionPanel(label, logged_entry, our_entry, names.get("choices")))
    return plotting.plot_action_panels(panels[:_MOST_ENTRIES], path)
