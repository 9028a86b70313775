"""Exports with `batch_size=1`, in TensorFlow Lite Micro's real runtime and as plain C."""

import ctypes
import json
import shutil
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from support import assert_close, perturbed

import tfrnnpolicy as trp
from tfrnnpolicy.export import flatbuffer

SEEN = spaces.Box(-5, 5, (3,))
ACTIONS = {
    "discrete": (spaces.Discrete(3), {}),
    "masked": (spaces.Discrete(4), {"masked_actions": True, "previous_action": True}),
    "continuous": (spaces.Box(0, 100, (2,)), {}),
}
CORES = {"lstm": trp.LSTMPolicy, "gru": trp.GRUPolicy, "linear": trp.LinearRecurrentPolicy}


def check_against_live(policy, step):
    """200 steps with resets. `step` maps the inputs by name to the outputs by name."""
    rng, interface = np.random.default_rng(0), policy.network.interface
    ours, theirs = policy.initial_state(1), np.zeros((1, policy.network.state_size), "float32")
    action = np.zeros((1, *policy.action_space.shape), interface.action.dtype)
    for time in range(200):
        given = {"is_first": np.array([time == 0 or rng.random() < 0.05])}
        if interface.masked:
            given["action_mask"] = ((rng.random(4) < 0.5) | (np.arange(4) == rng.integers(4)))[None]
        if interface.takes_previous_action:
            given["previous_action"] = action
        seen = rng.normal(size=(1, 3)).astype("float32")
        expected, _, _, ours = policy.act(seen, ours, greedy=True, **given)
        outputs = step({"observation": seen, "state": theirs, **given})
        action, theirs = outputs["action"], outputs["next_state"]
        assert outputs["valid"].all()
        assert_close([action, theirs], [expected, np.asarray(ours)], 1e-4)
    assert not step({"observation": seen * np.nan, "state": theirs, **given})["valid"].any()


def on_microcontroller(folder, arena_bytes):
    runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    content = Path(folder, "policy.tflite").read_bytes()
    interpreter = runtime.Interpreter.from_bytes(content, arena_size=arena_bytes)
    ports = json.loads(Path(folder, "policy.json").read_text())["signatures"]["serving_default"]

    def step(inputs):
        for number, port in enumerate(ports["inputs"]):
            interpreter.set_input(inputs[port["name"]], number)
        interpreter.invoke()
        return {port["name"]: interpreter.get_output(number) for number, port in enumerate(ports["outputs"])}

    return step


@pytest.mark.parametrize(
    ("core", "kind"),
    [
        pytest.param(core, kind, marks=[] if (core, kind) == ("lstm", "masked") else [pytest.mark.slow])
        for core in CORES
        for kind in ACTIONS
    ],
)
def test_a_microcontroller_acts_as_the_live_policy_does(core, kind, tmp_path):
    space, options = ACTIONS[kind]
    policy = perturbed(CORES[core](SEEN, space, seed=0, **options), 0.05)
    path = policy.export(tmp_path, "litert", batch_size=1)
    check_against_live(policy, on_microcontroller(path, 32_000 if core == "lstm" else 64_000))
    if (core, kind) == ("lstm", "discrete"):
        assert len(flatbuffer.parse(Path(path, "policy.tflite").read_bytes()).subgraphs[0].operators) < 64


def test_switches_and_probabilities_run_there_too(tmp_path):
    seen = spaces.Dict(x=SEEN, switches=spaces.MultiBinary(2))
    policy = perturbed(trp.GRUPolicy(seen, spaces.MultiDiscrete([2, 3]), units=4, seed=0))
    path = policy.export(tmp_path, "litert", batch_size=1, probabilities=True)
    given = {"x": np.float32([[1, 2, 3]]), "switches": np.int32([[0, 1]])}
    start = {"state": np.zeros((1, policy.network.state_size), "float32"), "is_first": np.array([True])}
    found = on_microcontroller(path, 32_000)({f"observation/{key}": x for key, x in given.items()} | start)
    actor = trp.Actor(path)
    assert_close(found["probabilities"], actor.act(given, actor.initial_state(1)).probabilities)


class Power(keras.layers.Layer):
    def call(self, values):
        return tf.pow(2.0, values)


@pytest.mark.parametrize(
    ("space", "options", "words"),
    [
        (SEEN, {"encoder": Power()}, "no op for POW"),
        (spaces.Sequence(SEEN), {}, "`observation` is a list"),
        (spaces.Box(0, 255, (4,), np.uint8), {}, "uint8 `observation`"),
    ],
)
def test_what_cannot_run_there_is_refused_by_name(space, options, words, tmp_path):
    with pytest.raises(ValueError, match=words):
        trp.Policy(space, spaces.Discrete(2), units=4, **options).export(tmp_path, "litert", batch_size=1)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_onnx_export_becomes_plain_c(tmp_path):
    policy = perturbed(trp.LSTMPolicy(SEEN, spaces.Discrete(3), units=16, seed=0), 0.2)
    path = policy.export(tmp_path / "export", "onnx", batch_size=1)
    generator = Path(sys.executable).with_name("emx-onnx-cgen")
    subprocess.run(
        [generator, "compile", "--model-name", "policy", f"{path}/policy.onnx", tmp_path / "policy.c"],
        check=True,
    )
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", tmp_path / "policy.so", tmp_path / "policy.c", "-lm"], check=True
    )
    function = ctypes.CDLL(str(tmp_path / "policy.so")).policy
    ports = json.loads(Path(path, "policy.json").read_text())["signatures"]["serving_default"]

    def step(inputs):
        outputs = {port["name"]: np.zeros(port["shape"], port["dtype"]) for port in ports["outputs"]}
        arrays = [*(inputs[port["name"]] for port in ports["inputs"]), *outputs.values()]
        function(*(ctypes.c_void_p(array.ctypes.data) for array in arrays))
        return outputs

    check_against_live(policy, step)
