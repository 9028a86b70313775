"""The tests' processes: `worker.py JOB FOLDER`. Each leaves its findings in `FOLDER/JOB-RANK.json`."""

import json
import os
import runpy
import signal
import sys
import time
from pathlib import Path

import gymnasium as gym
import keras
import numpy as np
import tensorflow as tf

import tfrnnpolicy as trp

ENV = "tfrnnpolicy/RecallCue-v0"
SPACES = gym.spaces.Box(-20, 20, (3,)), gym.spaces.Discrete(2)
EPOCHS, LAST_EPOCH_BEFORE_KILL = 6, 2


def weights(model):
    return np.concatenate([np.ravel(weight.numpy()) for weight in model.weights], dtype=float).tolist()


def refusal(call):
    try:
        call()
    except ValueError as error:
        return str(error)
    return "nothing was refused"


def episodes():
    rng, ends = np.random.default_rng(0), np.cumsum([9, 1, 2, 8, 3, 1, 7, 2, 9, 4])
    steps = ends[-1]
    columns = rng.normal(3, 2, (steps, 3)), rng.integers(2, size=steps), rng.normal(size=steps)
    terminated = np.isin(np.arange(1, steps + 1), ends)
    return trp.Episodes.from_arrays(*columns, terminated, observation_space=SPACES[0], action_space=SPACES[1])


def plain_learner(kind, strategy, **settings):
    """With SGD, whose steps show the size of a gradient as Adam's do not."""
    with strategy.scope():
        learner = kind(trp.LSTMPolicy(*SPACES, units=4, seed=0), **settings)
        learner.compile(keras.optimizers.SGD(0.1), jit_compile=False)
    return learner


def fixed_updates(strategy, rows=slice(None)):
    """Training whose outcome must not depend on the strategy. `rows` are this worker's in PPO's one batch."""
    rng = np.random.default_rng(0)
    batch = {name: rng.normal(size=(4, 6)) for name in ("advantages", "value_targets")}
    batch |= {"observations": rng.normal(size=(4, 6, 3)), "actions": rng.integers(2, size=(4, 6))}
    batch |= {"log_prob": np.full((4, 6), -0.7), "seq_lens": np.array([6, 5, 1, 2])}
    learner = plain_learner(trp.PPO, strategy, max_gradient_norm=None)
    before = weights(learner.policy)
    logs = learner.train_on_batch({name: array[rows] for name, array in batch.items()})
    found = {"ppo": {"change": np.subtract(weights(learner.policy), before).tolist(), "logs": logs}}
    for name, kind, limit in (("bc", trp.BC, None), ("marwil", trp.MARWIL, 0.1)):
        learner = plain_learner(kind, strategy, max_gradient_norm=limit)
        # Seven sequences in threes: shares are unequal, and the last batch leaves one replica nothing.
        logs = learner.fit(
            episodes(), epochs=2, batch_size=3, validation_split=0.3, seed=0, verbose=0
        ).history
        found[name] = {"change": np.subtract(weights(learner.policy), before).tolist(), "logs": logs}
    return found


def off_policy_refusals(strategy):
    with strategy.scope():
        policy = trp.Policy(*SPACES, units=4)
        return [refusal(lambda kind=kind: kind(policy)) for kind in (trp.SAC, trp.R2D2)]


def disagreements(strategy, rank):
    """Workers that see other observations, of which only the second asks to stop."""

    def shifted():
        return gym.wrappers.TransformObservation(gym.make(ENV), lambda x: x + 10 * rank, SPACES[0])

    with strategy.scope():
        learner = trp.PPO(trp.Policy(*SPACES, units=4, seed=rank), rollout_length=6, target_kl=1e-6)
        learner.compile(keras.optimizers.SGD(0.5), jit_compile=False)
        cloner = trp.BC(learner.policy)
    stop = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, _: setattr(learner, "stop_training", rank == 1 and epoch == 1)
    )
    history = learner.fit(shifted, 240, epochs=5, num_envs=4, callbacks=[stop], seed=0, verbose=0)
    (moments,) = learner.policy.network.normalizer.moments
    return {
        "weights": weights(learner),
        "history": shared(history),
        "updates": int(learner.optimizer.iterations.numpy()),
        "count": float(moments.count.numpy()),
        "mean": moments.mean.numpy().tolist(),
        "unequal_envs": refusal(lambda: learner.fit(shifted, 240, num_envs=4 + rank)),
        "unequal_logs": refusal(lambda: cloner.fit(episodes()[rank:])),
    }


def recall(strategy, rank, folder, on_epoch_end):
    """A user's script. Files go to a folder for each worker, which shows who wrote them."""
    with strategy.scope():
        learner = trp.PPO(
            trp.LSTMPolicy.from_env(ENV, units=16, seed=0), rollout_length=12, learning_rate=0.01
        )
    own = folder / f"files-{rank}"
    own.mkdir(exist_ok=True)
    callbacks = [
        keras.callbacks.CSVLogger(own / "log.csv"),
        keras.callbacks.LambdaCallback(on_epoch_end=on_epoch_end),
    ]
    history = learner.fit(
        ENV,
        11_520,
        epochs=EPOCHS,
        callbacks=callbacks,
        checkpoint_dir=folder / "checkpoint",
        seed=0,
        verbose=2,
    )
    learner.policy.save(own / "policy.keras")
    learner.policy.export(own / "export")
    exported = learner.policy.export(folder / "served")
    served = sorted(path.name for path in Path(exported).iterdir())
    return {"weights": weights(learner), "history": shared(history), "served": served}


def shared(history):
    """The logs that all workers agree on: each has its own clock."""
    return {name: values for name, values in history.history.items() if name != "steps_per_second"}


def own_learner(strategy, folder):
    """An example's learner, as it stands."""
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/a2c.py"))
    with strategy.scope():
        learner = example["A2C"](trp.Policy.from_env(ENV, units=4, seed=0), rollout_length=6)
        learner.compile(jit_compile=False)
    before = weights(learner.policy)
    history = learner.fit(ENV, 96, num_envs=4, checkpoint_dir=folder / "own", seed=0, verbose=0)
    return {"before": before, "after": weights(learner.policy), "history": shared(history)}


def hang(folder, report):
    """The second worker's env never returns."""
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    rank = strategy.cluster_resolver.task_id
    report(rank, {})

    def stuck(reward):
        while rank == 1 and not (folder / "gave-up").exists():
            time.sleep(0.2)
        return reward

    with strategy.scope():
        learner = trp.PPO(trp.Policy.from_env(ENV, units=4, seed=0), rollout_length=6)
        learner.compile(jit_compile=False)
    try:
        learner.fit(lambda: gym.wrappers.TransformReward(gym.make(ENV), stuck), 96, worker_timeout=15)
    finally:
        (folder / "gave-up").touch()


def first(folder, report):
    """Checks, and then a run in which the second worker is killed."""
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    rank = strategy.cluster_resolver.task_id
    found = {
        **fixed_updates(strategy, slice(2 * rank, 2 * rank + 2)),
        "refusals": off_policy_refusals(strategy),
        "own": own_learner(strategy, folder),
    }
    report(rank, {**found, "disagreements": disagreements(strategy, rank)})

    def die(epoch, _):
        if rank == 1 and epoch == LAST_EPOCH_BEFORE_KILL:
            os.kill(os.getpid(), signal.SIGKILL)

    recall(strategy, rank, folder, die)


def restart(folder, report):
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    rank, epochs = strategy.cluster_resolver.task_id, []
    report(rank, {**recall(strategy, rank, folder, lambda epoch, _: epochs.append(epoch)), "epochs": epochs})


def stock_fit(strategy):
    """The weights and the losses after `policy.fit`, by default and with a compiled loss, on uneven rows."""
    rng, found = np.random.default_rng(0), []
    x = {"observations": rng.normal(size=(4, 3, 1)).astype("f"), "seq_lens": np.array([3, 3, 1, 2])}
    y = rng.integers(2, size=(4, 3))
    for loss in (None, "sparse_categorical_crossentropy"):
        with strategy.scope():
            policy = trp.Policy(gym.spaces.Box(-9, 9, (1,)), gym.spaces.Discrete(2), units=4, seed=0)
            policy.compile(keras.optimizers.SGD(0.5), loss, metrics=["accuracy"])
        history = policy.fit(x, y, epochs=2, batch_size=4, shuffle=False, verbose=0).history
        found += history["loss"] + history["accuracy"]
        found += np.concatenate([np.ravel(weight) for weight in policy.get_weights()]).tolist()
    return found


def mirrored(folder, report):
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    found = {**fixed_updates(strategy), "refusals": off_policy_refusals(strategy), "copies": []}
    found["stock_fit"] = [stock_fit(one) for one in (strategy, tf.distribute.get_strategy())]
    # With XLA and Adam, and all inside the scope; one device is what a script gets without `TF_CONFIG`.
    for each in (strategy, tf.distribute.MirroredStrategy(["CPU:0"])):
        with each.scope():
            learner = trp.PPO(trp.Policy.from_env(ENV, units=4, seed=0), rollout_length=6)
            learner.fit(ENV, 48, num_envs=4, seed=0, verbose=0)
            learner.policy.export(folder / "export")
        copies = [each.experimental_local_results(weight.value) for weight in learner.policy.weights]
        found["copies"] += [np.concatenate([np.ravel(x) for x in copy]).tolist() for copy in zip(*copies)]
    report(0, {**found, "foreign_optimizer": refusal(lambda: learner.compile(keras.optimizers.SGD()))})


if __name__ == "__main__":
    job, folder = sys.argv[1], Path(sys.argv[2])
    jobs = {"first": first, "restart": restart, "mirrored": mirrored, "hang": hang}
    jobs[job](folder, lambda rank, found: (folder / f"{job}-{rank}.json").write_text(json.dumps(found)))
