"""tfrnnpolicy on the workloads that peers run too."""

import collections
import contextlib
import functools
import time
from unittest import mock

import gymnasium as gym
import harness
import keras
import numpy as np
import psutil
import workload as w

import tfrnnpolicy as trp

# As in sb3-contrib: observations go straight into the memory, and each head has one hidden layer.
NETWORK = {"encoder_units": [], "head_units": [64], "shortcut": False, "activation": "tanh", "seed": 0}


def atari_cnn() -> keras.Model:
    layers = keras.layers
    convolutions = [
        layers.Conv2D(*sizes, activation="relu") for sizes in ((32, 8, 4), (64, 4, 2), (64, 3, 1))
    ]
    scaled = [layers.Permute((2, 3, 1)), layers.Rescaling(1 / 255)]
    return keras.Sequential([*scaled, *convolutions, layers.Flatten(), layers.Dense(512, "relu")])


@functools.cache
def reference(name: str, variant: str = "") -> tuple[trp.PPO, object]:
    """A learner for a workload, and its env. `variant` may be "overlap" or "transformer"."""
    work = w.WORKLOADS[name]
    env = (
        gym.make_vec(work.env, work.envs, vectorization_mode="vector_entry_point")
        if work.native
        else work.env
    )
    kind = trp.TransformerPolicy if variant == "transformer" else trp.LSTMPolicy
    options = {"num_layers": 2, "memory": 32} if variant == "transformer" else {}
    if work.pixels:
        options |= {"encoder": atari_cnn(), "normalize_observations": False}
    policy = kind.from_env(env, units=work.units, **options, **NETWORK)
    # Adam and a fixed entropy bonus, as the peers have them.
    options = {"learning_rate": 1e-3, "entropy_weight": 0.003}
    if variant == "overlap":
        options["overlap"] = True
    learner = trp.PPO(
        policy, rollout_length=work.rollout, update_epochs=work.passes, target_kl=None, **options
    )
    learner.compile(keras.optimizers.Adam(1e-3, epsilon=1e-6))
    return learner, env


def ppo(name: str, variant: str = "", rollouts: int = w.TURN_ROLLOUTS, on_rollout=None) -> dict:
    start, marks, work = time.perf_counter(), [], w.WORKLOADS[name]
    learner, env = reference(name, variant)

    def mark(*_: object, **__: object) -> None:
        marks.append(time.perf_counter())
        learner.stop_training = len(marks) > rollouts
        if on_rollout:
            on_rollout(learner)

    # Stopped before its end, since with `overlap` the last round collects nothing.
    learner.fit(
        env,
        env_steps=(3 + rollouts) * work.envs * work.rollout,
        num_envs=work.envs,
        batch_size=work.minibatch // work.rollout,
        epochs=1,
        callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=mark)],
        verbose=0,
        seed=0,
    )
    return w.throughput(work, start, marks)


class Slow(gym.Wrapper):
    """CartPole that computes for 1 ms or sleeps for 5 ms in each step."""

    def __init__(self, kind: str):
        super().__init__(gym.make("CartPole-v1"))
        self.kind = kind

    def step(self, action):
        if self.kind == "sleeping":
            time.sleep(0.005)
        else:
            until = time.thread_time() + 0.001
            while time.thread_time() < until:
                pass
        return super().step(action)


def slow_envs(kind: str, workers: str) -> dict:
    """PPO on 16 slow envs, in this process if `workers` is 0."""
    start, marks, make = time.perf_counter(), [], functools.partial(Slow, kind)
    mark = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: marks.append(time.perf_counter())
    )
    learner = trp.PPO(trp.LSTMPolicy.from_env(make, seed=0), rollout_length=32, target_kl=None)
    learner.fit(make, 1536, workers=int(workers) or None, callbacks=[mark], verbose=0, seed=0)
    return w.throughput(w.Workload(make, rollout=32), start, marks)


def sweep(trials: int = 200) -> dict:
    """For each trial, the seconds from making its policy to the end of its first rollout's updates."""
    seconds, memory, mappings, process = [], [], [], psutil.Process()
    for trial in range(trials):
        start = time.perf_counter()
        policy = trp.LSTMPolicy.from_env("CartPole-v1", seed=trial)
        learner = trp.PPO(policy)
        learner.fit("CartPole-v1", 1024, verbose=0, seed=trial)
        seconds.append(time.perf_counter() - start)
        memory.append(process.memory_info().rss / 1e6)
        if trial in (9, trials - 1):
            mappings.append(len(process.memory_maps(grouped=False)))
    later = {"median": float(np.median(seconds[1:])), "longest": max(seconds[1:])}
    return {"first": seconds[0], **later, "mb": memory[9::10], "mappings": mappings}


def first_update(cache: str) -> dict:
    """CPU seconds from the end of the imports to the end of the first updates, with every default."""
    start = time.process_time()
    trp.cache_compilations(cache)
    trp.PPO(trp.LSTMPolicy.from_env("CartPole-v1", seed=0)).fit("CartPole-v1", 1024, verbose=0, seed=0)
    return {"cpu_seconds": time.process_time() - start}


@contextlib.contextmanager
def timed(owner: type, method: str, seconds: list[float]):
    original = getattr(owner, method)

    def wrapper(*arguments, **options):
        start = time.perf_counter()
        result = original(*arguments, **options)
        seconds.append(time.perf_counter() - start)
        return result

    with mock.patch.object(owner, method, wrapper):
        yield


def where_time_goes(name: str) -> dict:
    """Milliseconds in each rollout of a workload, and the updates' share of one core's matmul rate."""
    from tfrnnpolicy.envs import raw_batch, vector
    from tfrnnpolicy.training.updates import Updater

    spent, rollouts, work = collections.defaultdict(list), 20, w.WORKLOADS[name]
    with (
        timed(vector.VectorBatch if work.native else raw_batch.RawBatch, "receive", spent["envs"]),
        timed(trp.Collector, "_decide", spent["acting"]),
        timed(Updater, "run_updates", spent["updates"]),
    ):
        first = iter([True])
        rate = ppo(name, "", rollouts, lambda _: next(first, False) and [s.clear() for s in spent.values()])
    parts = {part: 1e3 * sum(seconds) / rollouts for part, seconds in spent.items()}
    steps = work.envs * work.rollout
    # A weight takes part in one multiplication and addition forwards, and in two backwards.
    flops = 6 * sum(x.numpy().size for x in reference(name, "")[0].trainable_weights) * steps * work.passes
    other = 1e3 * steps / rate["steps_per_second"] - sum(parts.values())
    return {**parts, "other": other, "update_gflops": flops / parts["updates"] / 1e6}


def sac_update(env_steps: int = 2048) -> dict:
    """SAC's defaults on HalfCheetah, once it has compiled: the time of an update, and its share of all."""
    from tfrnnpolicy.training.updates import Updater

    learner, seconds = trp.SAC(trp.LSTMPolicy.from_env("HalfCheetah-v5", seed=0)), []
    run = functools.partial(learner.fit, "HalfCheetah-v5", env_steps, verbose=0, seed=0)
    run()
    made, start = int(learner.optimizer.iterations), time.perf_counter()
    with timed(Updater, "run_updates", seconds):
        run()
    total = time.perf_counter() - start
    return {
        "update_ms": 1e3 * sum(seconds) / (int(learner.optimizer.iterations) - made),
        "update_share": sum(seconds) / total,
        "steps_per_second": env_steps / total,
    }


def matmul_rate() -> dict:
    """Of NumPy on matrices of 1,024 x 1,024, with as many threads as the environment gives it."""
    matrix, seconds = np.ones((1024, 1024), "float32"), []
    for _ in range(20):
        start = time.perf_counter()
        matrix @ matrix
        seconds.append(time.perf_counter() - start)
    return {"gflops": 2 * 1024**3 / float(np.median(seconds)) / 1e9}


def envs_alone(steps: int = 1000) -> dict:
    envs = gym.make_vec(w.DISCRETE, 16, vectorization_mode="sync")
    envs.reset(seed=0)
    actions, start = np.random.default_rng(0).integers(2, size=(steps, 16)), time.perf_counter()
    for action in actions:
        envs.step(action)
    return {"steps_per_second": steps * 16 / (time.perf_counter() - start)}


@functools.cache
def cloner():
    size, steps, features, _ = w.CLONING
    observations, targets = w.cloning_data()
    ends = np.arange(targets.size) % steps == steps - 1
    logs = trp.Episodes.from_arrays(
        observations.reshape(-1, features), targets.ravel(), np.zeros(ends.size), ends
    )
    learner = trp.BC(trp.LSTMPolicy.from_episodes(logs, **{**NETWORK, "activation": "relu"}))
    run = functools.partial(learner.fit, logs, epochs=1, batch_size=size, verbose=0)
    run()
    return run


@functools.cache
def keras_cloner():
    size, _, _, actions = w.CLONING
    head = [keras.layers.Dense(64, "relu"), keras.layers.Dense(actions)]
    plain = keras.Sequential([keras.layers.LSTM(64, return_sequences=True), *head])
    plain.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    run = functools.partial(plain.fit, *w.cloning_data(), batch_size=size, verbose=0)
    run()
    return run


def until_solved(name: str, seed: str) -> dict:
    """Default settings, stopped by the shared test."""
    goal = w.GOALS[name]
    test = trp.EvaluateInEnv(goal.env, goal.episodes, stop_at=goal.mean_return, seed=1000)
    learner = trp.PPO(trp.LSTMPolicy.from_env(goal.env, seed=int(seed)))
    history = learner.fit(
        goal.env, goal.budget, epochs=goal.budget // goal.every, callbacks=[test], verbose=0, seed=int(seed)
    )
    return {"env_steps": history.history["env_steps"][-1], "best_return": test.best_return}


if __name__ == "__main__":
    harness.serve(
        {
            run.__name__: run
            for run in (
                ppo,
                first_update,
                envs_alone,
                until_solved,
                where_time_goes,
                sac_update,
                matmul_rate,
                slow_envs,
                sweep,
            )
        }
        | {
            "cloning": lambda: w.cloning_rate(cloner()),
            "keras_cloning": lambda: w.cloning_rate(keras_cloner()),
        }
    )
