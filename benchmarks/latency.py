"""The time of one acting step of an LSTM-64 at batch 1: `Actor` in each format, and sb3-contrib's `predict`.

Run `python benchmarks/latency.py` on a quiet machine. Contenders take turns, and each figure is the median
over the rounds. All act greedily on CartPole's position and angle, carry their state and return an action.
"""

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


def run() -> dict:
    """For each contender `p50_us` and `p99_us`; for ours also `speedup`, the peer's p50 over its own."""
    if not PEER_PYTHON.exists():
        raise SystemExit(f"sb3-contrib's environment ({PEER_PYTHON}) is missing. Run `make peers`.")
    import tfrnnpolicy as trp

    policy = trp.LSTMPolicy(OBSERVATION_SPACE, ACTION_SPACE, units=64, seed=0)
    with tempfile.TemporaryDirectory() as folder:
        actors = {name: trp.Actor(policy.export(Path(folder, name), name)) for name in FORMATS}
    actors["live"] = trp.Actor(policy)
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
    print(json.dumps(measure_peer() if sys.argv[1:] == ["--peer"] else run()))
