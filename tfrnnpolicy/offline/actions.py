"""A policy's actions beside the logged ones."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from tfrnnpolicy import plotting
from tfrnnpolicy._internal import checks, files, lists, trees
from tfrnnpolicy.data.episodes import Episodes
from tfrnnpolicy.data.windows import Windows
from tfrnnpolicy.policy.adapting import checked_store
from tfrnnpolicy.policy.policy import Policy
from tfrnnpolicy.spaces import dense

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
    panels = []
    for (leaf, logged, _), (_, ours, _) in zip(
        *(
            dense.real_leaves(interface.action, actions, batch["mask"])
            for actions in (batch["actions"], predicted)
        )
    ):
        names = {**store.names.get(leaf.name, {}), **interface.names.get(leaf.name, {})}
        labels = names.get("entries") or [
            f"{leaf.name}[{i}]" if leaf.size > 1 else leaf.name for i in range(leaf.size)
        ]
        for label, *curves in zip(labels, logged.reshape(length, -1).T, ours.reshape(length, -1).T):
            panels.append(plotting.ActionPanel(label, *curves, names.get("choices")))
    return plotting.plot_action_panels(panels[:_MOST_ENTRIES], path)
