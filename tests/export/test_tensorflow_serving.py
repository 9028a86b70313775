"""The compact signatures, warm-up records and the gRPC example, with TensorFlow Serving's own messages."""

import base64
import functools
import json
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import gymnasium as gym
import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Box, Dict, Discrete
from support import CORES, assert_close, perturbed
from tensorflow_serving.apis import predict_pb2, prediction_log_pb2, prediction_service_pb2_grpc

import tfrnnpolicy as trp


@functools.cache
def signatures(folder):
    return tf.saved_model.load(folder).signatures


def call(folder, signature, **inputs):
    outputs = signatures(folder)[signature](**{name: tf.constant(value) for name, value in inputs.items()})
    return {name: tensor.numpy() for name, tensor in outputs.items()}


def predict(folder, request):
    """What the server does with a `PredictRequest`."""
    inputs = {name: tf.make_ndarray(tensor) for name, tensor in request.inputs.items()}
    outputs = call(folder, request.model_spec.signature_name, **inputs)
    return predict_pb2.PredictResponse(outputs={name: tf.make_tensor_proto(x) for name, x in outputs.items()})


@pytest.fixture(scope="module")
def transformer(tmp_path_factory):
    """A Transformer of the default size for Pendulum, and its export."""
    policy = perturbed(trp.TransformerPolicy.from_env("Pendulum-v1", seed=0), scale=0.05)
    return policy, policy.export(tmp_path_factory.mktemp("transformer"), version=7)


def test_warm_up_records_run_every_signature(case):
    folder = case.export("tf_saved_model")
    records = tf.data.TFRecordDataset(f"{folder}/assets.extra/tf_serving_warmup_requests")
    logs = [prediction_log_pb2.PredictionLog.FromString(record.numpy()) for record in records]
    requests = {log.predict_log.request.model_spec.signature_name: log.predict_log.request for log in logs}
    assert sorted(requests) == sorted(signatures(folder))
    assert ("compact" in requests) == (case.name == "transformer")
    described = json.loads(Path(folder, "policy.json").read_text())["signatures"]
    for name, request in requests.items():
        sent = {key: tf.as_dtype(tensor.dtype).name for key, tensor in request.inputs.items()}
        assert sent == {port["name"]: port["dtype"] for port in described[name]["inputs"]}
        assert list(predict(folder, request).outputs["valid"].bool_val) == [True]


@pytest.mark.parametrize("signature", ["compact", "compact_sample"])
@pytest.mark.slow
def test_a_compact_signature_matches_the_live_policy(transformer, signature):
    (policy, folder), rng = transformer, np.random.default_rng(0)
    strings, state = [b""] * 3, policy.initial_state(3)
    for time in range(80):  # longer than both blocks reach back
        observation = rng.uniform(-1, 1, (3, 3)).astype("float32")
        first = np.array([time == 0, time % 50 == 0, time % 7 == 0])
        seed = {"seed": rng.integers(2**31, size=(3, 2), dtype="int32")} if "sample" in signature else {}
        found = call(folder, signature, observation=observation, state_bytes=strings, is_first=first, **seed)
        action, _, value, state = policy.act(observation, state, is_first=first, greedy=not seed, **seed)
        assert found["valid"].all()
        assert_close((found["action"], found["value"]), (action, value))
        strings = found["next_state_bytes"]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"shared_memory": False}, {"critic_keys": ["secret"]}])
def test_a_critic_with_its_own_memory_is_sent_only_if_it_runs(tmp_path, options):
    space, rng = Dict(seen=Box(-1, 1, (2,)), secret=Box(-1, 1, (1,))), np.random.default_rng(0)
    policy = perturbed(CORES["transformer"](space, Discrete(3), **options))
    folder, strings, state = policy.export(tmp_path / "export"), [b""], policy.initial_state(1)
    runs = "critic_keys" not in options
    for time in range(6):
        observation = {key: rng.uniform(-1, 1, (1, *box.shape)).astype("f") for key, box in space.items()}
        sent = {f"observation/{key}": x for key, x in observation.items() if runs or key == "seen"}
        found = call(folder, "compact", state_bytes=strings, is_first=[time == 0], **sent)
        _, log_prob, value, state = policy.act(observation, state, is_first=[time == 0], greedy=True)
        assert_close((found["log_prob"], found.get("value", value)), (log_prob, value))
        strings = found["next_state_bytes"]
    assert len(strings[0]) == 4 + (1 + runs) * 4 * (1 + 3 * 9)  # 3 cached steps of 8 units and a bias


def test_a_compact_state_is_over_seven_times_smaller_in_json(transformer):
    (_, folder), rng = transformer, np.random.default_rng(0)
    state, strings = np.zeros((1, 7937), "float32"), [b""]
    for time in range(32):
        step = {"observation": rng.uniform(-1, 1, (1, 3)).astype("float32"), "is_first": [time == 0]}
        state = call(folder, "serving_default", state=state, **step)["next_state"]
        strings = call(folder, "compact", state_bytes=strings, **step)["next_state_bytes"]
    compact = json.dumps([{"b64": base64.b64encode(strings[0]).decode()}])
    assert len(json.dumps(state.tolist())) > 7 * len(compact)


def test_a_damaged_or_foreign_string_spoils_only_its_own_row(transformer):
    _, folder = transformer
    step = {"observation": np.ones((6, 3), "float32"), "is_first": [True] * 6}
    good = call(folder, "compact", state_bytes=[b""] * 6, **step)["next_state_bytes"][0]
    other_weights, nan = np.float32(5).tobytes() + good[4:], good[:-4] + np.float32(np.nan).tobytes()
    strings = [good, b"", good[:-1], good + b"more", other_weights, nan]
    found = call(folder, "compact", state_bytes=strings, **{**step, "is_first": [False] * 6})
    assert found["valid"].tolist() == [True] + [False] * 5
    assert call(folder, "compact", state_bytes=strings, **step)["valid"].all()


def test_the_grpc_example_plays_as_the_policy_does(transformer):
    policy, folder = transformer
    asked = set()

    class Server(prediction_service_pb2_grpc.PredictionServiceServicer):
        def Predict(self, request, context):
            asked.add((request.model_spec.name, request.model_spec.version.value))
            return predict(folder, request)

    server = grpc.server(ThreadPoolExecutor(1))
    prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(Server(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    play = runpy.run_path(str(Path(__file__).parents[2] / "examples/grpc_client/client.py"))["play"]
    make = functools.partial(gym.make, "Pendulum-v1", max_episode_steps=40)
    server.start()
    try:
        with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
            total = play(channel, "pendulum", 7, make(), seed=0)
    finally:
        server.stop(None).wait()
    assert asked == {("pendulum", 7)}
    assert total == pytest.approx(trp.evaluate(policy, make, 1, seed=0).mean_return, rel=1e-5)


def test_a_masked_export_is_a_keras_layer_that_takes_the_mask_first(cases):
    layer = keras.layers.TFSMLayer(cases("user").export("tf_saved_model"), call_endpoint="serving_default")
    others = {"observation": np.int32([5] * 4), "state": np.zeros((4, 8), "float32")}
    outputs = layer(np.eye(4, dtype=bool), is_first=np.ones(4, bool), **others)
    assert outputs["action"].numpy().tolist() == [0, 1, 2, 3]


def test_an_export_is_a_keras_layer(cases):
    case, observation = cases("lstm"), np.float32([[1, -2]])
    layer = keras.layers.TFSMLayer(case.export("tf_saved_model"), call_endpoint="serving_default")
    outputs = layer(np.array([True]), observation=observation, state=np.zeros((1, 16), "float32"))
    expected = case.policy.act(observation, case.policy.initial_state(1), greedy=True)
    assert_close((outputs["action"], outputs["next_state"]), (expected.action, expected.state))
