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
import workload as w

import tfrnnpolicy as trp
from tfrnnpolicy.envs.serial import SerialBatch
from tfrnnpolicy.training.updates import Updater

# As in sb3-contrib: observations go straight into the memory, and each head has one hidden layer.
NETWORK = {"encoder_units": [], "head_units": [64], "shortcut": False, "activation": "tanh", "seed": 0}


@functools.cache
def reference(variant: str) -> tuple[trp.PPO, str]:
    """A learner for a variant of the reference workload, and its env."""
    env, units = w.VARIANTS.get(variant, w.VARIANTS["lstm"])
    kind = trp.TransformerPolicy if variant == "transformer" else trp.LSTMPolicy
    options = {"num_layers": 2, "memory": 32} if variant == "transformer" else {}
    policy = kind.from_env(env, units=units, **options, **NETWORK)
    return trp.PPO(policy, rollout_length=w.ROLLOUT, update_epochs=w.EPOCHS, target_kl=None), env


def ppo(variant: str, rollouts: int = w.TURN_ROLLOUTS, on_rollout=None) -> dict:
    start, marks = time.perf_counter(), []
    learner, env = reference(variant)

    def mark(*_: object, **__: object) -> None:
        marks.append(time.perf_counter())
        if on_rollout:
            on_rollout(learner)

    learner.fit(
        env,
        env_steps=(1 + rollouts) * w.ENVS * w.ROLLOUT,
        num_envs=w.ENVS,
        batch_size=w.MINIBATCH // w.ROLLOUT,
        epochs=1,
        callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=mark)],
        verbose=0,
        seed=0,
    )
    return w.throughput(start, marks)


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


def where_time_goes() -> dict:
    """Milliseconds in each rollout of the reference workload."""
    spent, rollouts = collections.defaultdict(list), 30
    with (
        timed(SerialBatch, "receive", spent["envs"]),
        timed(trp.Collector, "_decide", spent["acting"]),
        timed(Updater, "update", spent["updates"]),
    ):
        first = iter([True])
        rate = ppo("lstm", rollouts, lambda _: next(first, False) and [s.clear() for s in spent.values()])
    parts = {name: 1e3 * sum(seconds) / rollouts for name, seconds in spent.items()}
    return {**parts, "other": 1e3 * w.ENVS * w.ROLLOUT / rate["steps_per_second"] - sum(parts.values())}


def envs_alone(steps: int = 1000) -> dict:
    envs = gym.make_vec(w.DISCRETE, w.ENVS, vectorization_mode="sync")
    envs.reset(seed=0)
    actions, start = np.random.default_rng(0).integers(2, size=(steps, w.ENVS)), time.perf_counter()
    for action in actions:
        envs.step(action)
    return {"steps_per_second": steps * w.ENVS / (time.perf_counter() - start)}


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


def until_solved(seed: str) -> dict:
    """Default settings, stopped by the shared test."""
    env, epochs = w.hidden_velocity_cartpole, 20
    test = trp.EvaluateInEnv(env, w.EPISODES, stop_at=w.GOAL, seed=1000)
    learner = trp.PPO(trp.LSTMPolicy.from_env(env, seed=int(seed)))
    history = learner.fit(env, epochs * w.EVERY, epochs=epochs, callbacks=[test], verbose=0, seed=int(seed))
    return {"env_steps": history.history["env_steps"][-1], "solved": test.best_return >= w.GOAL}


if __name__ == "__main__":
    harness.serve(
        {run.__name__: run for run in (ppo, envs_alone, until_solved, where_time_goes)}
        | {
            "cloning": lambda: w.cloning_rate(cloner()),
            "keras_cloning": lambda: w.cloning_rate(keras_cloner()),
        }
    )
