"""The time of one acting step of an LSTM-64 at batch 1: `Actor` in each format, and sb3-contrib's `predict`.

Run `python benchmarks/latency.py` on a quiet machine. Contenders take turns, and each figure is the median
over the rounds. All act greedily on CartPole's position and angle, carry their state and return an action.

`python benchmarks/latency.py --serving` needs no peer. It gives the CPU time of 1,000 episodes in one batch
and in single calls, and the bytes that a step of the default Transformer moves over a network.
"""

import base64
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import gymnasium as gym
import numpy as np

PEER_PYTHON = Path(__file__).resolve().parents[1] / ".peers/sb3/bin/python"
PEER = "sb3_contrib"
FORMATS = ("tf_saved_model", "litert", "onnx")
OBSERVATION_SPACE, ACTION_SPACE = gym.spaces.Box(-5, 5, (2,)), gym.spaces.Discrete(2)
ROUNDS, WARM_UP, STEPS = 3, 200, 2000
EPISODES, BATCH_ROUNDS, BATCH_STEPS = 1000, 7, 5


def measure(step: Callable[[np.ndarray], object]) -> dict[str, float]:
    """The median and the 99th percentile of a step's time, in microseconds."""
    times = []
    for observation in np.random.default_rng(0).uniform(-1, 1, (WARM_UP + STEPS, 2)).astype("float32"):
        start = time.perf_counter()
        step(observation)
        times.append(time.perf_counter() - start)
    return {f"p{q}_us": float(np.percentile(times[WARM_UP:], q)) * 1e6 for q in (50, 99)}


def measure_peer() -> dict[str, float]:
    """Runs in the peer's own environment."""
    import torch
    from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy

    torch.set_num_threads(1)  # a step this small is not worth sharing out
    policy = RecurrentActorCriticPolicy(OBSERVATION_SPACE, ACTION_SPACE, lambda _: 0.0, lstm_hidden_size=64)
    state, continues = None, np.zeros(1, bool)

    def step(observation: np.ndarray) -> object:
        nonlocal state
        action, state = policy.predict(observation, state, continues, deterministic=True)
        return action

    return measure(step)


def make_actors() -> dict:
    import tfrnnpolicy as trp

    policy = trp.LSTMPolicy(OBSERVATION_SPACE, ACTION_SPACE, units=64, seed=0)
    with tempfile.TemporaryDirectory() as folder:
        actors = {name: trp.Actor(policy.export(Path(folder, name), name)) for name in FORMATS}
    return actors | {"live": trp.Actor(policy)}


def measure_batch(actor) -> dict[str, float]:
    """CPU milliseconds for one step of 1,000 episodes: in 1,000 calls, in one, and the second's share."""
    observations = np.random.default_rng(0).uniform(-1, 1, (EPISODES, 2)).astype("float32")
    state, singles, batches = actor.initial_state(EPISODES), [], []
    for _ in range(BATCH_ROUNDS):
        start = time.process_time()
        for observation in observations:
            actor(observation)
        singles.append(time.process_time() - start)
        start = time.process_time()
        for _ in range(BATCH_STEPS):
            state = actor.act(observations, state).state
        batches.append((time.process_time() - start) / BATCH_STEPS)
    single, batch = statistics.median(singles) * 1e3, statistics.median(batches) * 1e3
    return {"single_ms": round(single, 2), "batch_ms": round(batch, 2), "share": round(batch / single, 3)}


def measure_wire() -> dict[str, dict[str, int]]:
    """By signature, the bytes of a request and its reply, once the Transformer's memory is full."""
    import tensorflow as tf
    from tensorflow_serving.apis import predict_pb2

    import tfrnnpolicy as trp

    def as_json(tensors: dict) -> int:
        def plain(array: np.ndarray) -> list:
            is_bytes = array.dtype == object
            return [{"b64": base64.b64encode(row).decode()} for row in array] if is_bytes else array.tolist()

        return len(json.dumps({name: plain(tensor.numpy()) for name, tensor in tensors.items()}))

    def as_protos(tensors: dict) -> dict:
        return {name: tf.make_tensor_proto(tensor.numpy()) for name, tensor in tensors.items()}

    policy, sizes = trp.TransformerPolicy(OBSERVATION_SPACE, ACTION_SPACE, seed=0), {}
    with tempfile.TemporaryDirectory() as folder:
        signatures = tf.saved_model.load(policy.export(Path(folder, "export"))).signatures
    starts = {"serving_default": ("state", policy.initial_state(1)), "compact": ("state_bytes", [b""])}
    for name, (key, state) in starts.items():
        for step, observation in enumerate(np.random.default_rng(0).uniform(-1, 1, (40, 1, 2))):
            given = {"observation": observation.astype("float32"), "is_first": [step == 0], key: state}
            inputs = {port: tf.constant(value) for port, value in given.items()}
            outputs = signatures[name](**inputs)
            state = outputs[f"next_{key}"]
        sizes[name] = {
            "json_request": as_json(inputs),
            "json_reply": as_json(outputs),
            "grpc_request": predict_pb2.PredictRequest(inputs=as_protos(inputs)).ByteSize(),
            "grpc_reply": predict_pb2.PredictResponse(outputs=as_protos(outputs)).ByteSize(),
        }
    return sizes


def run_serving() -> dict:
    batch = {name: measure_batch(actor) for name, actor in make_actors().items()}
    return {"batch": batch, "wire_bytes": measure_wire()}


def run() -> dict:
    """For each contender `p50_us` and `p99_us`; for ours also `speedup`, the peer's p50 over its own."""
    if not PEER_PYTHON.exists():
        raise SystemExit(f"sb3-contrib's environment ({PEER_PYTHON}) is missing. Run `make peers`.")
    actors = make_actors()
    rounds = []
    for _ in range(ROUNDS):
        output = subprocess.run([PEER_PYTHON, __file__, "--peer"], stdout=subprocess.PIPE, check=True).stdout
        rounds.append({PEER: json.loads(output)} | {name: measure(actor) for name, actor in actors.items()})
    results = {
        name: {key: round(statistics.median(found[name][key] for found in rounds), 1) for key in figures}
        for name, figures in rounds[0].items()
    }
    for name in actors:
        results[name]["speedup"] = round(results[PEER]["p50_us"] / results[name]["p50_us"], 2)
    return results


if __name__ == "__main__":
    print(json.dumps({"": run, "--peer": measure_peer, "--serving": run_serving}[" ".join(sys.argv[1:])]()))
