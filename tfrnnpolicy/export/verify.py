"""Checking an export against the live network, before anyone else can see it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tfrnnpolicy._internal import trees
from tfrnnpolicy.distributions import ActionDistribution
from tfrnnpolicy.export.compact import CompactState
from tfrnnpolicy.export.runtime import Runner
from tfrnnpolicy.export.signature import COMPACT, NEXT_STATE_BYTES, STATE_BYTES
from tfrnnpolicy.export.step import chooser, probabilities, runs_critic
from tfrnnpolicy.network.network import Network
from tfrnnpolicy.spaces.probes import random_inputs

# The rows and the list width of each step that is tried. The first is large, so that threads share it out.
_STEPS = ((32, 40), (4, 3), (4, 5), (4, 2), (1, 4))
# Relative to the largest value. These catch a wrong conversion, and let any runtime's rounding pass.
_TOLERANCE, _LOG_PROB_TOLERANCE = 2e-4, 2e-3
_NOT_FINITE = "The policy holds or gives NaN or infinity, so it is not exported. Has training diverged?"


def verify(net: Network, runner: Runner, *, exact: bool = True) -> None:
    """Raises unless every signature agrees with `net`, with resets, empty lists, NaN padding and bad rows.

    A quantised export is not `exact`: all but its numbers are checked here, and `decisions` checks those.
    """
    # A ReLU or an argmax can swallow NaN, so the outputs alone would not tell.
    if not all(np.isfinite(weight.numpy()).all() for weight in net.weights):
        raise ValueError(_NOT_FINITE)
    random = np.random.default_rng(0)
    for name in runner.signatures:
        run = _with_plain_state(net, runner, name) if name in COMPACT else runner.run
        state, tried = net.initial_state(_STEPS[0][0]).numpy(), False
        for rows, width in _STEPS:
            inputs = random_inputs(runner.interface, random, rows, width)
            if rows == 1:
                # A user's encoder may be undefined on random input, but not on its padding observation.
                inputs |= example(net)
            inputs["state"] = state[:rows]
            if "seed" in runner.signatures[name].inputs.tree:
                inputs["seed"] = random.integers(2**31, size=(rows, 2), dtype="int32")
            try:
                outputs = run(inputs)
                spoiled = run({**inputs, "state": inputs["state"] * np.nan})
            except Exception as error:  # each runtime has errors of its own
                raise _failure(runner, f"it does not run ({error!s:.300})") from error
            problem, usable = _difference(net, inputs, outputs, exact)
            if problem:
                raise _failure(runner, problem)
            if not np.array_equal(spoiled["valid"], outputs["valid"] & inputs["is_first"]):
                raise _failure(runner, "it does not flag exactly the rows whose state is NaN")
            state, tried = outputs["next_state"], tried or usable
        if not tried:
            raise ValueError(_NOT_FINITE)


def example(net: Network) -> dict[str, Any]:
    """Good inputs of one row at the start of an episode, with the padding observation."""
    inputs = trees.stack([net.gate.padding()])
    return inputs | {"is_first": np.ones(1, bool), "state": np.zeros((1, net.state_size), "float32")}


def _with_plain_state(net: Network, runner: Runner, name: str) -> Callable[[dict[str, Any]], dict[str, Any]]:
    """A compact signature, made to take and give the state as the others do."""
    compact = CompactState(net)

    def run(inputs: dict[str, Any]) -> dict[str, Any]:
        with tf.device("CPU"):
            outputs = runner.run({**inputs, STATE_BYTES: compact.encode(inputs["state"]).numpy()}, name)
            return {**outputs, "next_state": compact.decode(outputs[NEXT_STATE_BYTES]).numpy()}

    return run


def _difference(
    net: Network, inputs: dict[str, Any], outputs: dict[str, Any], exact: bool
) -> tuple[str | None, bool]:
    """What is wrong with `outputs`, if anything; and whether the live network gave any finite row."""
    scores, probs = [], []

    def choose(distribution: ActionDistribution, inputs: Mapping[str, Any]) -> Any:
        # The export's own action is scored: next to a bound, its last bit moves `log_prob` by a lot.
        theirs = trees.map_tree(lambda array: tf.constant(array[:, None]), outputs["action"])
        scores.append(distribution.score(theirs)[:, 0])
        if "probabilities" in outputs:
            probs.append(np.asarray(probabilities(net.interface, distribution, theirs)))
        return chooser(inputs)(distribution, inputs)

    with tf.device("CPU"):  # a GPU may multiply at a lower precision
        decision = net.step(trees.map_tree(tf.constant, inputs), choose, critic=runs_critic(net))
    action, own_score, value, state, score = trees.map_tree(np.asarray, (*decision, scores[0]))
    parts = trees.flatten((action, own_score, value, state))
    rows = np.all([np.isfinite(part).reshape(len(state), -1).all(1) for part in parts], 0)
    if not outputs["valid"][rows].all():
        return "`valid` is false for good input", False
    # Between equally good choices, either will do.
    tied = np.isclose(score, own_score, rtol=0, atol=1e-5)
    expected = {"next_state": state, "value": value, "action": action, "log_prob": score}
    expected |= {"probabilities": probs[0]} if probs else {}
    for name in filter(outputs.__contains__, expected):
        pairs: list[tuple[np.ndarray, np.ndarray]] = []
        trees.map_tree(lambda *pair, add=pairs.append: add(pair), expected[name], outputs[name])
        for ours, theirs in pairs:
            if ours.shape != theirs.shape:
                return f"`{name}` has shape {theirs.shape}, expected {ours.shape}", False
            discrete = ours.dtype.kind == "i"
            counted = rows & ~tied if discrete else rows
            gap = np.abs(ours[counted] - theirs[counted]).max(initial=0)
            tolerance = _LOG_PROB_TOLERANCE if name == "log_prob" else _TOLERANCE
            size = np.abs(ours[counted & np.isfinite(score)]).max(initial=1)
            if exact and not gap <= (0 if discrete else tolerance * size):
                return f"`{name}` differs from the live policy's by {gap:.3g}", False
    return None, bool(rows.any())


def _failure(runner: Runner, problem: str) -> ValueError:
    return ValueError(
        f"The {runner.format!r} export failed its check and was not published: {problem}. Look for a "
        "custom layer that is random, keeps state of its own or uses an op that this format lacks."
    )
