"""The served step: its names, its graph, and rows that do not depend on each other."""

import copy
import functools
import json
import re
from pathlib import Path

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from gymnasium.spaces import Box, Discrete
from support import CORES, assert_close, perturbed
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import tfrnnpolicy as trp
from tfrnnpolicy._internal import trees
from tfrnnpolicy.export import graph, runtime

load = functools.cache(runtime.load)


def good_inputs(case, rows=3):
    rng = np.random.default_rng(0)
    inputs = case.batch(case.members(rng, rows))
    return inputs | {"state": case.act(inputs, case.policy.initial_state(rows), greedy=True).state.numpy()}


def names(case, side):
    return [
        port["name"] for port in load(case.export("tf_saved_model")).description["signatures"]["sample"][side]
    ]


def assert_servable(folder):
    content = Path(folder, "saved_model.pb").read_bytes()
    (meta,) = SavedModel.FromString(content).meta_graphs
    ops = {node.op for node in graph.nodes(meta.graph_def)}
    assert "MatMul" in ops
    assert not [
        op for op in ops if any(word in op for word in ("Xla", "PyFunc", "Assert", "CheckNum", "Random"))
    ]
    assert b"_Xla" not in content
    assert b"CustomGradient" not in content
    for signature in meta.signature_def.values():
        for tensor in (*signature.inputs.values(), *signature.outputs.values()):
            assert tensor.tensor_shape.dim[0].size == -1


def test_leaves_are_named_by_their_paths(cases):
    actions = ["gear", "arm/0", "arm/1", "lamps"]
    assert names(cases("gru"), "inputs") == [
        *(
            "observation/Camera",
            "observation/body/0",
            "observation/body/1",
            "state",
            "is_first",
            "action_mask",
        ),
        *(f"previous_action/{name}" for name in actions),
        *("previous_reward", "seed"),
    ]
    assert names(cases("gru"), "outputs") == [
        *(f"action/{n}" for n in actions),
        "next_state",
        "log_prob",
        "valid",
    ]
    assert names(cases("linear"), "inputs")[:3] == [
        "observation",
        "observation/lengths_2",
        "observation/lengths",
    ]


@pytest.mark.slow
def test_exports_hold_only_standard_ops(case):
    assert_servable(case.export("tf_saved_model"))
    ops = {op["op_name"] for op in Interpreter(f"{case.export('litert')}/policy.tflite")._get_ops_details()}
    assert not [op for op in ops if op.startswith("Flex") or op in ("CUSTOM", "WHILE")]
    model = onnx.load(f"{case.export('onnx')}/policy.onnx")
    onnx.checker.check_model(model)
    assert {node.domain for node in model.graph.node} == {""}


def test_the_sample_request_is_strict_json_that_runs(case):
    folder = case.export("tf_saved_model")
    request = json.loads(Path(folder, "request.json").read_text(), parse_constant=pytest.fail)
    runner = load(folder)
    takes = runner.signatures[request["signature_name"]].inputs
    assert set(request["inputs"]) == {port.name for port in takes.ports}
    arrays = [np.array(request["inputs"][port.name]) for port in takes.ports]
    # TensorFlow Serving takes no 1 for true, and no 1.0 for 1.
    assert [a.dtype.kind for a in arrays] == [port.dtype.kind.replace("u", "i") for port in takes.ports]
    assert runner.run(takes.unflatten(arrays))["valid"].tolist() == [True]


@pytest.mark.parametrize(
    ("core", "name", "bad"),
    [
        ("lstm", "observation", np.nan),
        ("lstm", "observation", -np.inf),
        ("lstm", "state", np.nan),
        ("transformer", "state", np.inf),
        ("gru", "observation/body/1", 3),
        ("gru", "previous_reward", np.nan),
        ("gru", "previous_action/gear", 2),
        ("gru", "previous_action/arm/1", np.inf),
        ("gru", "action_mask", np.arange(12) >= 3),
        ("user", "observation", 2000),
        ("user", "observation", -1),
        ("user", "action_mask", False),
        ("transformer", "observation/jobs/size", np.nan),
        ("transformer", "observation/jobs/kind", 3),
        ("transformer", "observation/jobs/lengths", 0),
        ("transformer", "observation/jobs/lengths", 1000),
        ("transformer", "action_mask", False),
        ("linear", "observation/lengths", -1),
    ],
)
def test_a_bad_row_is_flagged_and_disturbs_no_other(cases, format, core, name, bad):
    case = cases(core)
    runner, inputs = load(case.export(format)), good_inputs(case)
    spoiled, takes = copy.deepcopy(inputs), runner.signatures["serving_default"].inputs
    takes.flatten(spoiled)[[port.name for port in takes.ports].index(name)][1] = bad
    found, expected = runner.run(spoiled), runner.run(inputs)
    assert found["valid"].tolist() == [True, False, True]
    assert all(np.isfinite(array).all() for array in trees.flatten(found))
    assert_close(trees.take(found, [0, 2]), trees.take(expected, [0, 2]), 0)
    kept = case.policy.initial_state(1)[0] if name == "state" else inputs["state"][1]
    assert_close(found["next_state"][1], kept, 0)


@pytest.mark.parametrize(
    ("core", "name", "cut"),
    [
        ("lstm", "observation", np.s_[:, :1]),
        ("lstm", "observation", np.s_[:1]),
        ("lstm", "state", np.s_[:, :1]),
        ("lstm", "is_first", np.s_[:1]),
        ("user", "action_mask", np.s_[:, :1]),
        ("gru", "previous_reward", np.s_[:1]),
        ("transformer", "observation/jobs/size", np.s_[..., :1]),
        ("transformer", "observation/jobs/size", np.s_[:, :1]),
        ("transformer", "observation/jobs/lengths", np.s_[:1]),
    ],
)
def test_an_input_of_the_wrong_shape_is_an_error_or_not_valid(cases, format, core, name, cut):
    case = cases(core)
    runner = load(case.export(format))
    takes = runner.signatures["serving_default"].inputs
    arrays = takes.flatten(good_inputs(case))
    wrong = [array[cut] if port.name == name else array for port, array in zip(takes.ports, arrays)]
    try:
        valid = runner.run(takes.unflatten(wrong))["valid"]
    except Exception as error:  # each runtime has its own
        assert re.search("(?i)shape|dimensions", str(error))
    else:
        assert not valid.any()
    assert runner.run(takes.unflatten(arrays))["valid"].all()


def test_tensorflows_own_loader_does_not_broadcast_either(cases):
    step = tf.saved_model.load(cases("lstm").export("tf_saved_model")).signatures["serving_default"]
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"\[1,1\]"):
        step(observation=tf.constant([[0.5]]), state=tf.zeros([1, 16]), is_first=tf.constant([True]))


def test_is_first_ignores_the_state_and_the_step_before(case, format):
    runner, inputs = load(case.export(format)), good_inputs(case)
    fresh = {**inputs, "is_first": np.ones(3, bool), "state": case.policy.initial_state(3).numpy()}
    junk = {"state": inputs["state"] * np.nan, "previous_reward": np.full(3, np.nan)}
    junk["previous_action"] = trees.map_tree(lambda array: array + 100, inputs.get("previous_action"))
    found = runner.run(fresh | junk)
    assert found["valid"].all()
    assert_close(found, runner.run(fresh), 0)


def test_a_bad_first_step_still_resets_to_the_cores_own_initial_state(cases, format):
    case = cases("user")
    inputs = good_inputs(case) | {"is_first": np.ones(3, bool), "observations": np.full(3, -1)}
    assert (load(case.export(format)).run(inputs)["next_state"] == 0.25).all()


def test_lists_may_be_zero_wide(cases, format):
    case = cases("linear")
    runner, state = load(case.export(format)), good_inputs(case)["state"]
    inputs = case.batch([((), {})] * 3)
    expected = case.act(inputs, state, greedy=True)
    inner = trp.Padded(np.zeros((3, 0, 0, 2)), np.zeros((3, 0)))
    found = runner.run({**inputs, "state": state, "observations": trp.Padded(inner, np.zeros(3))})
    assert found["valid"].all()
    assert_close((found["action"], found["next_state"]), (expected.action, expected.state))


def test_a_sample_depends_on_its_own_row_and_seed_alone(cases):
    case = cases("user")
    runner = load(case.export("tf_saved_model"))
    inputs = trees.take(good_inputs(case), np.zeros(4000, int))
    inputs["action_mask"][:] = [True, False, True, True]
    inputs["seed"] = np.stack([np.arange(4000), np.zeros(4000)], 1)
    outputs = runner.run(inputs)
    rows = np.random.default_rng(0).permutation(4000)[:50]
    assert np.array_equal(runner.run(trees.take(inputs, rows))["action"], outputs["action"][rows])
    actions, first, counts = np.unique(outputs["action"], return_index=True, return_counts=True)
    assert actions.tolist() == [0, 2, 3]
    np.testing.assert_allclose(counts / 4000, np.exp(outputs["log_prob"][first]), atol=0.03)


class Applies(keras.layers.Layer):
    """A user's encoder that applies a function."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def call(self, values):
        return self.function(values)


def with_encoder(function):
    options = {"units": 8, "encoder": Applies(function), "activation": "linear", "seed": 0}
    return perturbed(trp.Policy(Box(-1, 1, (2,)), Discrete(2), **options))


def test_a_users_asserts_xla_and_gradients_are_left_out_and_overflow_is_flagged(tmp_path):
    @tf.function(jit_compile=True)
    def compiled(values):
        return tf.debugging.check_numerics(tf.custom_gradient(lambda x: (tf.exp(x), tf.identity))(values), "")

    def encode(values):
        tf.debugging.assert_less(values, 50.0)
        return compiled(values)

    folder = with_encoder(encode).export(tmp_path / "export")
    assert_servable(folder)
    inputs = {"observations": [[1, 1], [1e3, 1e3]], "state": np.zeros((2, 1)), "is_first": [True, True]}
    outputs = runtime.load(folder).run(inputs)
    assert outputs["valid"].tolist() == [True, False]
    assert all(np.isfinite(array).all() for array in outputs.values())


def test_litert_flags_overflow_too(tmp_path):
    runner = runtime.load(with_encoder(tf.exp).export(tmp_path / "export", "litert"))
    inputs = {"observations": [[1, 1], [1e3, 1e3]], "state": np.zeros((2, 1)), "is_first": [True, True]}
    assert runner.run(inputs)["valid"].tolist() == [True, False]


@pytest.mark.parametrize(
    ("format", "function", "message"),
    [
        ("litert", tf.math.erfinv, "'litert' cannot hold.*Erfinv"),
        ("onnx", tf.math.lgamma, "'onnx' cannot hold.*Lgamma"),
        ("tf_saved_model", lambda x: tf.reshape(tf.numpy_function(np.abs, [x], x.dtype), [-1, 2]), "PyFunc"),
        (
            "tf_saved_model",
            lambda x: x + tf.random.normal(tf.shape(x), seed=0) + tf.random.normal([]),
            "check",
        ),
        ("tf_saved_model", lambda x: x * np.nan, "diverged"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(tmp_path, format, function, message):
    with pytest.raises(ValueError, match=message):
        with_encoder(function).export(tmp_path / "export", format)
    assert not list(tmp_path.iterdir())


def test_weights_that_are_not_finite_are_refused(tmp_path):
    policy = CORES["lstm"](Discrete(2), Discrete(2))
    policy.trainable_weights[0].assign(policy.trainable_weights[0] * np.nan)
    with pytest.raises(ValueError, match="diverged"):
        policy.export(tmp_path / "export")


def test_an_lstm_of_64_units_is_small(tmp_path):
    folder = Path(CORES["lstm"](Box(-5, 5, (4,)), Discrete(2), units=64).export(tmp_path / "export"))
    assert sum(file.stat().st_size for file in folder.iterdir()) < 400_000
