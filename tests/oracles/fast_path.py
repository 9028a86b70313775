"""Random call sequences through the compiled path and through eager TensorFlow, which must agree.

`test_fast_path.py` runs them on the CPU. As a script, it runs them on TensorFlow's stand-in accelerator,
which must be asked for before TensorFlow starts.
"""

import contextlib
import functools
import sys

import keras
import numpy as np
import tensorflow as tf
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from kit import updater_of
from support import assert_close, perturbed

import tfrnnpolicy as trp
from tfrnnpolicy._internal.bundled import BundledStep
from tfrnnpolicy.network import network
from tfrnnpolicy.policy.policy import acting_of
from tfrnnpolicy.training.sources.base import Minibatches

HOST, ACCELERATOR = "/device:CPU:0", "/device:XLA_CPU:0"
LEARNERS = ["PPO", "BC", "MARWIL", "SAC", "R2D2"]
# Parts of one shape, so that nothing but their keys tells them apart.
SPACE = spaces.Dict([(key, spaces.Box(-9, 9, (2,))) for key in ("pos", "goal")])
ORDERS = [("pos", "goal"), ("goal", "pos")]
QUICK = settings(max_examples=4, deadline=None, derandomize=True, database=None)


def calls(shapes, scopes):
    """Sequences of (shape, key order, the caller's device, a seed for the values)."""
    one = st.tuples(
        st.sampled_from(shapes), st.sampled_from(ORDERS), st.sampled_from(scopes), st.integers(0, 99)
    )
    return st.lists(one, min_size=3, max_size=5)


def new_policy(device, core=trp.GRUPolicy):
    with tf.device(device):
        return perturbed(core(SPACE, spaces.Discrete(3), units=4, encoder_units=[], head_units=[], seed=0))


def observations(rng, shape, order):
    return {key: rng.normal(size=(*shape, 2)).astype("float32") for key in order}


def check_acting(device, scopes):
    policy, twin = new_policy(device), new_policy(HOST)

    @QUICK
    @given(calls([(2,), (3,)], scopes), st.booleans())
    def check(sequence, on_device):
        for (rows,), order, scope, seed in sequence:
            rng = np.random.default_rng(seed)
            twin.set_weights(perturbed(policy, 0.05, seed).get_weights())
            inputs = {
                "observations": observations(rng, (rows,), order),
                "is_first": rng.random(rows) < 0.3,
                "state": rng.normal(size=(rows, 4)).astype("float32"),
                "noise": rng.random((rows, 1), "float32"),
            }
            with tf.device(scope):
                # A step for very many envs stays on the accelerator.
                found = acting_of(policy).for_rollouts(network.sample, "auto", 10**9 if on_device else rows)(
                    inputs
                )
                decided = policy.act(
                    inputs["observations"], inputs["state"], is_first=inputs["is_first"], greedy=True
                )
            tensors = tf.nest.map_structure(tf.constant, inputs)
            assert_close(list(found), list(twin.network.step(tensors, network.sample)))
            assert_close(list(decided), list(twin.network.step(tensors, network.greedy)))

    check()


def check_updates(name, device, scopes):
    def new_learner(place, **how):
        with tf.device(place):
            learner = getattr(trp, name)(new_policy(place, trp.Policy))
            learner.compile(keras.optimizers.SGD(0.1), **how)
        return learner

    compiled, eager = new_learner(device), new_learner(HOST, run_eagerly=True)
    compiled.set_weights(eager.get_weights())

    @QUICK
    @given(calls([(2, 3), (1, 4)], scopes))
    def check(sequence):
        for shape, order, scope, seed in sequence:
            rng = np.random.default_rng(seed)
            # One shape has one order, or every pair would take its seconds to compile.
            order = ORDERS[0] if shape == (1, 4) else order
            numbers = ("rewards", "log_prob", "advantages", "value_targets")
            batch = {field: -rng.random(shape, "float32") for field in numbers}
            batch |= {flag: rng.random(shape) < 0.2 for flag in ("terminated", "truncated", "is_first")}
            batch |= {"mask": np.ones(shape, bool), "loss_mask": np.ones(shape, bool)}
            batch |= {
                "observations": observations(rng, shape, order),
                "actions": rng.integers(3, size=shape, dtype="int32"),
            }
            results = []
            for learner, where in ((compiled, scope), (eager, HOST)):
                with tf.device(where):
                    learner._get_ready()
                    logs = updater_of(learner).update(Minibatches(batch), in_fit=False).result()
                results.append([logs, learner.get_weights()])
            assert_close(*results, 1e-4)

    check()
    assert updater_of(compiled).compiled_updates.mode == "auto"


def check_training():
    """PPO learns on the accelerator, and everything that it is asked afterwards equals the CPU's answer."""
    with tf.device(ACCELERATOR):
        policy = trp.Policy.from_env("CartPole-v1", units=32, seed=0)
        learner = trp.PPO(policy, **{**trp.presets.get("cartpole").learner_options, "learning_rate": 3e-3})
        returns = learner.fit("CartPole-v1", 20_480, verbose=0, seed=0).history["episode_return"]
    assert returns[-1] > 100, returns
    assert "XLA_CPU" in updater_of(learner).compiled_updates.device
    steps = [step for step in acting_of(policy).steps.values() if isinstance(step, BundledStep)]
    assert steps and all(step.device == HOST for step in steps)
    twin = trp.Policy.from_env("CartPole-v1", units=32)
    twin.set_weights(policy.get_weights())
    answers = []
    for player, scope in (
        (policy, functools.partial(tf.device, ACCELERATOR)),
        (twin, contextlib.nullcontext),
    ):
        with scope():
            episodes = trp.record(player, "CartPole-v1", 2, seed=0)
            cloner = trp.BC(player)
            losses = [
                cloner.test_on_batch(batch) for batch in episodes.to_dataset(20, 1, shuffle=False).take(3)
            ]
            answers.append([trp.evaluate(player, "CartPole-v1", 4, seed=1).returns, episodes.returns, losses])
    assert_close(*answers, 1e-4)
    assert len({logs["loss"] for logs in losses}) == 3


if __name__ == "__main__":
    both = [HOST, ACCELERATOR]
    if sys.argv[1] == "training":
        check_training()
    else:
        check_acting(ACCELERATOR, both)
        for learner_name in LEARNERS:
            check_updates(learner_name, ACCELERATOR, both)
