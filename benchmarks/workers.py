"""PPO with two workers against one, each pinned to a core, on an env that costs 1 ms of CPU a step.

Run `python benchmarks/workers.py` on a quiet Linux machine with two cores or more. Every worker trains the
default LSTM policy on 16 envs of its own. The two set-ups take turns, each turn is timed after its first
rollout, and each figure is the median over the rounds.
"""

import contextlib
import json
import os
import socket
import statistics
import subprocess
import sys
import time

import gymnasium as gym

ROUNDS, TIMED_ROLLOUTS = 3, 4
STEP_SECONDS, NUM_ENVS, ROLLOUT_LENGTH = 1e-3, 16, 64


class Costly(gym.Wrapper):
    """Keeps the core busy, as a simulator would; sleeping would leave it to the learner."""

    def step(self, action):
        end = time.thread_time() + STEP_SECONDS
        result = self.env.step(action)
        while time.thread_time() < end:
            pass
        return result


def serve() -> None:
    """A worker: takes one turn for each line on stdin, and answers with a line of JSON."""
    import keras
    import tensorflow as tf

    import tfrnnpolicy as trp

    def make() -> gym.Env:
        return Costly(gym.make("tfrnnpolicy/CartPoleNoVelocity-v0"))

    alone = not json.loads(os.environ["TF_CONFIG"])
    strategy = tf.distribute.get_strategy() if alone else tf.distribute.MultiWorkerMirroredStrategy()
    with contextlib.nullcontext() if alone else strategy.scope():
        # Without `target_kl`, every rollout is followed by the same number of updates.
        learner = trp.PPO(
            trp.LSTMPolicy.from_env(make, seed=0), rollout_length=ROLLOUT_LENGTH, target_kl=None
        )
    stride, ends = strategy.num_replicas_in_sync * NUM_ENVS * ROLLOUT_LENGTH, []
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: ends.append(time.perf_counter())
    )
    for _ in sys.stdin:
        ends.clear()
        steps = stride * (1 + TIMED_ROLLOUTS)
        learner.fit(make, steps, epochs=1, num_envs=NUM_ENVS, callbacks=[clock], seed=0, verbose=0)
        rate = stride * TIMED_ROLLOUTS / (ends[-1] - ends[0])
        # An update sums one float32 vector: the gradient, the logged terms and the count of real steps.
        terms = 0 if alone else len(learner._updater._names)
        floats = sum(weight.numpy().size for weight in learner.trainable_weights) + terms + 1
        print(json.dumps({"rate": rate, "bytes": 4 * floats}), flush=True)


def start(cores: list[int], stack: contextlib.ExitStack) -> list[subprocess.Popen]:
    """One worker on each core. They end with `stack`."""
    with contextlib.ExitStack() as held:
        ports = [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in cores]
    cluster, workers = {"worker": [f"127.0.0.1:{port}" for port in ports]}, []
    for index, core in enumerate(cores):
        config = {"cluster": cluster, "task": {"type": "worker", "index": index}} if len(cores) > 1 else {}
        env = os.environ | {"TF_CONFIG": json.dumps(config), "no_grpc_proxy": "127.0.0.1"}
        env |= {"CUDA_VISIBLE_DEVICES": "-1", "TF_CPP_MIN_LOG_LEVEL": "2"}
        command = ["taskset", "-c", str(core), sys.executable, __file__, "--serve"]
        worker = subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        workers.append(stack.enter_context(worker))
        stack.callback(worker.kill)
    return workers


def turn(workers: list[subprocess.Popen]) -> dict[str, float]:
    for worker in workers:
        print(file=worker.stdin, flush=True)
    answers = [worker.stdout.readline() for worker in workers]
    if not all(answers):
        raise RuntimeError("A worker has stopped; its error is above.")
    return json.loads(answers[0])


def run() -> dict:
    cores = sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2:
        raise RuntimeError("This benchmark needs two cores.")
    with contextlib.ExitStack() as stack:
        one, two = start(cores[:1], stack), start(cores, stack)
        rounds = [(turn(one), turn(two)) for _ in range(ROUNDS)]
    rates = [(single["rate"], pair["rate"]) for single, pair in rounds]
    return {
        "one_worker_steps_per_second": statistics.median(single for single, _ in rates),
        "two_workers_steps_per_second": statistics.median(pair for _, pair in rates),
        "ratio": statistics.median(pair / single for single, pair in rates),
        "ratios": [pair / single for single, pair in rates],
        # In a ring of two, each worker sends the vector's worth once. gRPC's own headers are not counted.
        "bytes_sent_per_update": rounds[0][1]["bytes"],
    }


if __name__ == "__main__":
    if sys.argv[1:] == ["--serve"]:
        serve()
    else:
        print(json.dumps(run()))
