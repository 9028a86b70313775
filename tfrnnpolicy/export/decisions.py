"""Checking that a quantised export decides as the live network does, on real episodes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfrnnpolicy._internal import lists, trees
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy.data.store import Store, offsets_of
from tfrnnpolicy.data.windows import Windows
from tfrnnpolicy.distributions import ActionDistribution
from tfrnnpolicy.export.graph import tensor_spec
from tfrnnpolicy.export.runtime import Runner
from tfrnnpolicy.export.signature import GREEDY
from tfrnnpolicy.network.network import Network
from tfrnnpolicy.spaces.spec import leaves

# Rounding tips near ties, so a few decisions may change a little. None may change clearly, since the one
# step that wins an episode can be among a thousand that do not matter.
_MOST_CHANGED = 0.01
# A choice is a near tie if the live policy gives it at least this share of its own choice's probability.
_NEAR_TIE = 0.9
# Shares of the range that a continuous entry covers in the episodes: it has changed; it has changed clearly.
_MOVED, _MOVED_FAR = 0.01, 0.05
_EPISODES_AT_ONCE = 64


class _Steps(NamedTuple):
    """What the two made of N steps."""

    live: Tree  # actions [N, ...]
    exported: Tree
    logged: Tree
    odds: np.ndarray  # [N], the live probability of the export's choices over that of its own
    valid: np.ndarray  # [N], from the export


def check_decisions(net: Network, runner: Runner, store: Store, quantize: str) -> dict[str, int]:
    """Replays episodes through both, each with its own memory, and raises if the export decides otherwise.

    Returns:
        The counts of `episodes`, of `steps`, and of the `changed_steps` among those.
    """
    steps = _Steps(*trees.concatenate([tuple(found) for found in _replayed(net, runner, store)]))
    changed, clearly = ~steps.valid, ~steps.valid | (steps.odds < _NEAR_TIE)
    for leaf, *arrays in zip(leaves(net.interface.action), *map(trees.flatten, steps[:3])):
        live, exported, logged = (array.reshape(len(array), -1) for array in arrays)
        if leaf.discrete:
            changed |= (live != exported).any(1)
            continue
        # The floor is for an entry that never varies.
        span = np.maximum(np.ptp(np.concatenate([live, logged]), axis=0), 1e-3 * np.abs(live).max(0))
        changed |= (np.abs(live - exported) > _MOVED * span).any(1)
        clearly |= (np.abs(live - exported) > _MOVED_FAR * span).any(1)
    if clearly.any() or changed.mean() > _MOST_CHANGED:
        remedy = "Try `quantize='float16'`, or leave" if quantize == "int8" else "Leave"
        raise ValueError(
            f"`quantize={quantize!r}` changes the policy's decisions, so the export was not published: "
            f"{changed.sum():,} of the {len(changed):,} actions in `episodes` changed, {clearly.sum():,} of "
            f"them clearly. Expected at most {_MOST_CHANGED:.0%}, and none clearly. {remedy} `quantize` out."
        )
    return {"episodes": len(store.lengths), "steps": len(changed), "changed_steps": int(changed.sum())}


def _replayed(net: Network, runner: Runner, store: Store) -> Iterator[_Steps]:
    windows, starts, live_step = Windows(store, 1), offsets_of(store.lengths), _live_step(net, runner)
    names = [*runner.interface.input_names, "actions"]
    longest_first = np.argsort(-store.lengths)
    for first in range(0, len(longest_first), _EPISODES_AT_ONCE):
        episodes = longest_first[first : first + _EPISODES_AT_ONCE]
        ours = theirs = np.zeros((len(episodes), net.state_size), "float32")
        for time in range(store.lengths[episodes[0]]):
            episodes = episodes[store.lengths[episodes] > time]
            batch = lists.padded(windows.batch(starts[episodes] + time))
            inputs = trees.take({name: batch[name] for name in names}, np.s_[:, 0])
            outputs = runner.run({**inputs, "state": theirs[: len(episodes)]})
            action, odds, ours = live_step({**inputs, "state": ours[: len(episodes)]}, outputs["action"])
            theirs = outputs["next_state"]
            logged = trees.map_tree(lambda _, array: array, action, inputs["actions"])  # in our keys' order
            yield _Steps(action, outputs["action"], logged, odds, outputs["valid"])


def _live_step(net: Network, runner: Runner) -> Callable[[Mapping[str, Any], Tree], Tree]:
    """From a step's inputs and the export's action to the live action, the odds and the next state."""
    _, takes, gives = runner.signatures[GREEDY]
    like = gives.tree["action"]
    ports = [*takes.ports, *trees.flatten(like)]

    def step(*arrays: Any) -> Tree:
        theirs, odds = trees.unflatten(like, arrays[len(takes.ports) :]), []

        def choose(distribution: ActionDistribution, _: Mapping[str, Any]) -> Tree:
            own = distribution.mode()
            chosen = trees.map_tree(lambda a, b: b[:, None] if b.dtype.is_integer else a, own, theirs)
            odds.append(tf.exp(distribution.score(chosen) - distribution.score(own))[:, 0])
            return own

        with tf.device("CPU"):  # a GPU may multiply at a lower precision
            decision = net.step(takes.unflatten(arrays[: len(takes.ports)]), choose, critic=False)
        return trees.flatten(trees.map_tree(lambda _, x: x, like, decision.action)), odds[0], decision.state

    traced = tf.function(step, autograph=False).get_concrete_function(*map(tensor_spec, ports))

    def run(inputs: Mapping[str, Any], theirs: Tree) -> Tree:
        arrays = [*takes.flatten(inputs), *trees.flatten(theirs)]
        given = [tf.constant(np.asarray(array, port.dtype)) for array, port in zip(arrays, ports)]
        action, odds, state = traced(*given)
        return trees.unflatten(like, [part.numpy() for part in action]), odds.numpy(), state.numpy()

    return run
