"""Exports as others use them: from a process without tfrnnpolicy, from C and from the command line."""

import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from support import CORES, assert_close
from tensorflow.python.tools import saved_model_cli

import tfrnnpolicy as trp
from tfrnnpolicy._internal import trees
from tfrnnpolicy.export.step import signature_of

STEPS = 200
SERVED = [
    ("tf_saved_model", "sample"),
    *((f, "serving_default") for f in ("tf_saved_model", "litert", "onnx")),
]


def named(ports, values):
    return {
        port.name: np.asarray(array, port.dtype) for port, array in zip(ports.ports, ports.flatten(values))
    }


def record(case, batches, name):
    """What a client sends on each step, less the state, and what the live policy answers."""
    _, takes, gives = signature_of(case.policy.network, name)
    rng, state, sent, answers = np.random.default_rng(1), case.policy.initial_state(3), [], []
    for inputs in batches:
        seed = rng.integers(-(2**31), 2**31, (3, 2), "int32")
        options = {"seed": seed} if name == "sample" else {"greedy": True}
        action, log_prob, value, state = case.act(inputs, state, **options)
        sent.append(named(takes, {**inputs, "seed": seed, "state": state}))
        del sent[-1]["state"]
        outputs = {"action": action, "log_prob": log_prob, "value": value, "next_state": state}
        answers.append(named(gives, {**outputs, "valid": np.ones(3, bool)}))
    return sent, answers


def rescored(case, batches, outputs):
    """The live policy's `log_prob`, `[T, B]`, of a client's own samples."""
    gives, rows = signature_of(case.policy.network, "sample").outputs, outputs["valid"].shape[1]
    inputs = trees.take(trees.stack(batches, 1), slice(rows))
    actions = gives.unflatten([outputs[port.name].swapaxes(0, 1) for port in gives.ports])["action"]
    return case.policy.unroll(inputs.pop("observations"), **inputs).distribution.log_prob(actions).numpy().T


@pytest.fixture(scope="module")
def replayed(cases, tmp_path_factory):
    """By core, format and signature: the inputs, the live answers, and those at batch 1 and 3 of a client."""
    jobs, expected, given = {}, {}, {}
    for case in map(cases, CORES):
        rng = np.random.default_rng(0)
        batches = given[case.name] = [
            case.batch(case.members(rng, 3)) | {"is_first": (rng.random(3) < 0.05) | (step == 0)}
            for step in range(STEPS)
        ]
        recorded = {name: record(case, batches, name) for name in ("serving_default", "sample")}
        for format, name in SERVED:
            sent, expected[case.name, format, name] = recorded[name]
            jobs[case.name, format, name] = (case.export(format), name, sent)
    file = tmp_path_factory.mktemp("client") / "jobs.pickle"
    file.write_bytes(pickle.dumps(jobs))
    subprocess.run([sys.executable, Path(__file__).with_name("client.py"), file], check=True)
    results = pickle.loads(file.read_bytes())
    return {key: (given[key[0]], expected[key], found) for key, found in results.items()}


@pytest.mark.parametrize(("format", "signature"), SERVED)
@pytest.mark.slow
def test_a_client_without_the_library_matches_the_live_policy(replayed, case, format, signature):
    batches, answers, results = replayed[case.name, format, signature]
    for rows in (1, 3):
        found, expected = trees.stack(results[rows]), trees.take(trees.stack(answers), np.s_[:, :rows])
        assert set(found) == set(expected)
        assert len(found["valid"]) == STEPS
        if case.name == "gru":
            # A squashed action can lie next to a bound, where its last bit moves `log_prob`.
            expected["log_prob"] = rescored(case, batches, found)
        if "value" not in found:
            # The critic rests, so only the actor's share of the state moves.
            size = case.policy.network.actor.state_size
            for outputs in (found, expected):
                outputs["next_state"] = outputs["next_state"][..., :size]
        assert_close(found, expected)


def test_saved_model_cli_shows_readable_names(cases, capsys):
    for name in ("serving_default", "sample"):
        saved_model_cli._show_inputs_outputs(cases("transformer").export("tf_saved_model"), "serve", name)
    shown = capsys.readouterr().out
    observation = ["observation/clock", "observation/jobs/size", "observation/jobs/lengths"]
    for name in [*observation, "state", "is_first", "action_mask", "seed"]:
        assert f"inputs['{name}']" in shown
    for name in ["action", "next_state", "log_prob", "value", "valid"]:
        assert f"outputs['{name}']" in shown
    assert "args_" not in shown
    assert "unknown_rank" not in shown


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler")
def test_the_c_program_plays_an_episode(cases, tmp_path):
    case, program = cases("lstm"), tmp_path / "cartpole"
    script = Path(__file__).parents[2] / "examples/c_client/build.sh"
    subprocess.run(["sh", script, program], env={**os.environ, "PYTHON": sys.executable}, check=True)
    output = subprocess.run([program, case.export("tf_saved_model")], stdout=subprocess.PIPE, check=True)
    *steps, total = (line.split() for line in output.stdout.decode().splitlines())
    assert total == ["return", str(len(steps))]

    env, actor, ended = gym.make("CartPole-v1"), trp.Actor(case.policy), False
    env.reset(seed=0)
    observation = env.unwrapped.state = np.array([0.01, 0, -0.02, 0])
    for position, angle, action in steps:
        assert not ended
        assert_close([float(position), float(angle)], list(observation[[0, 2]]))
        assert int(action) == actor(observation[[0, 2]])
        observation, _, terminated, truncated, _ = env.step(int(action))
        ended = terminated or truncated
    assert ended
