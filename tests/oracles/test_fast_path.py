"""The compiled path gives what eager TensorFlow gives, and steps aside where it cannot."""

import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from kit import BOX, CHOICE, Counter, batch_of, learner_for, logged, same, snapshot, tiny, updater_of
from oracles import fast_path
from support import assert_close

import tfrnnpolicy as trp
from tfrnnpolicy._internal import framework
from tfrnnpolicy.envs import Dispatch

pytestmark = pytest.mark.usefixtures("xla")


def test_acting_agrees_with_eager_tensorflow():
    fast_path.check_acting(fast_path.HOST, [fast_path.HOST])


@pytest.mark.parametrize("name", fast_path.LEARNERS)
@pytest.mark.slow
def test_updates_agree_with_eager_tensorflow(name):
    fast_path.check_updates(name, fast_path.HOST, [fast_path.HOST])


@pytest.mark.slow
@pytest.mark.parametrize("job", ["oracle", "training"])
def test_on_a_device_that_copies_its_inputs(job):
    env = os.environ | {
        "TF_XLA_FLAGS": "--tf_xla_enable_xla_devices",
        "PYTHONPATH": str(Path(__file__).parents[1]),
    }
    command = [sys.executable, fast_path.__file__, job]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-4000:]


def test_logs_with_their_keys_in_another_order_have_the_same_loss():
    rng = np.random.default_rng(0)
    parts = fast_path.observations(rng, (24,), fast_path.ORDERS[0])
    logs = [
        trp.Episodes.from_arrays(
            {key: parts[key] for key in order},
            (parts["pos"][:, 0] > 0).astype(int),
            np.zeros(24),
            np.arange(24) % 4 == 3,
            observation_space=spaces.Dict([(key, fast_path.SPACE[key]) for key in order]),
            action_space=spaces.Discrete(3),
        )
        for order in fast_path.ORDERS
    ]
    learner = trp.BC(fast_path.new_policy(fast_path.HOST, trp.Policy), learning_rate=0)
    first, second = (learner.fit(log, epochs=1, verbose=0).history["loss"] for log in logs)
    assert first == pytest.approx(second, 1e-5)


def test_weights_are_refused_by_a_policy_with_its_keys_in_another_order(tmp_path):
    first, second = (
        trp.Policy(spaces.Dict([(key, BOX) for key in order]), CHOICE, units=4) for order in fast_path.ORDERS
    )
    first.save_weights(tmp_path / "first.weights.h5")
    with pytest.raises(ValueError, match="keys in the file's order"):
        second.load_weights(tmp_path / "first.weights.h5")


def test_without_tensorflows_internals_training_takes_the_public_path(monkeypatch):
    def train():
        learner = trp.PPO(tiny(None), rollout_length=8, update_epochs=1)
        learner.fit(Counter(), 16, verbose=0, seed=0)
        return learner.policy.get_weights()

    expected = train()
    monkeypatch.setitem(sys.modules, "tensorflow.python.framework.ops", None)
    framework.has_direct_calls.cache_clear()
    try:
        assert not framework.has_direct_calls()
        monkeypatch.undo()
        assert_close(train(), expected)
    finally:
        framework.has_direct_calls.cache_clear()


class Ragged(keras.layers.Layer):
    def call(self, items):
        return tf.reduce_sum(tf.RaggedTensor.from_tensor(items.values, items.lengths), 1)


class Longest(keras.layers.Layer):
    def call(self, items):
        slots = tf.range(tf.reduce_max(items.lengths))
        present = tf.cast(slots < items.lengths[:, None], tf.float32)
        return tf.reduce_sum(tf.gather(items.values, slots, axis=1) * present[..., None], 1)


class Indexing(keras.layers.Layer):
    def call(self, items):
        return items.values[:, tf.maximum(items.lengths[0] - 1, 0)]


class Looping(keras.layers.Layer):
    def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(2)

    def call(self, items):
        values = self.dense(items.values)
        start = (0, tf.zeros_like(values[:, 0]))
        longest = tf.reduce_max(items.lengths)
        return tf.while_loop(lambda i, _: i < longest, lambda i, total: (i + 1, total + values[:, i]), start)[
            1
        ]


class Declining(keras.layers.Layer):
    def __init__(self):
        super().__init__()
        self.supports_jit = False

    def call(self, items):
        return items.values[:, 0]


@pytest.mark.filterwarnings("ignore:.*without XLA")
@pytest.mark.parametrize("encoder", [Longest, Indexing])
def test_a_layer_whose_shapes_depend_on_the_data_trains_as_it_does_eagerly(encoder):
    """XLA takes an input that decides a shape or an index for a constant."""
    found = []
    for eager in (False, True):
        learner = trp.PPO(tiny(None, Dispatch(4), encoder={"jobs": encoder()}), rollout_length=4)
        learner.compile(keras.optimizers.SGD(0.1), run_eagerly=eager)
        learner.fit(lambda: Dispatch(4), 16, num_envs=2, verbose=0, seed=0)
        found.append(np.concatenate([np.ravel(weight) for weight in learner.policy.get_weights()]))
    np.testing.assert_allclose(*found, atol=1e-4)


@pytest.mark.parametrize("encoder", [Ragged, Looping, Declining])
def test_what_xla_cannot_compile_warns_and_runs_without_it(encoder):
    policy = tiny(None, Dispatch(4), encoder={"jobs": encoder()})
    learner = trp.PPO(policy, rollout_length=4, update_epochs=1)
    with pytest.warns(UserWarning, match="without XLA"):
        history = learner.fit(lambda: Dispatch(4), 8, num_envs=2, verbose=0, seed=0)
        assert len(trp.evaluate(policy, lambda: Dispatch(4), 2, seed=0).returns) == 2
    assert np.isfinite(history.history["loss"]).all() and learner.optimizer.iterations.numpy() == 1


def test_convolutions_stay_out_of_xla_on_a_cpu(recwarn):
    learner = trp.BC(trp.Policy(spaces.Box(0, 255, (9, 9, 3), np.uint8), CHOICE, units=4))
    learner.train_on_batch({"observations": np.ones((1, 2, 9, 9, 3)), "actions": [[0, 1]]})
    assert updater_of(learner).compiled_updates.mode == "graph"
    assert not [one for one in recwarn if "XLA" in str(one.message)]


class Reciprocal(keras.layers.Layer):
    def call(self, observation):
        return 1 / observation


@pytest.mark.parametrize(
    ("name", "mode"), [("BC", "xla"), ("MARWIL", "eager"), ("SAC", "graph"), ("R2D2", "eager")]
)
def test_a_gradient_that_is_not_finite_moves_nothing(name, mode):
    learner = learner_for(name, tiny(None, encoder=Reciprocal(), activation="tanh"), "xla")
    optimizer = keras.optimizers.AdamW(0.1, weight_decay=0.5, use_ema=True)
    learner.compile(optimizer, run_eagerly=mode == "eager", jit_compile=mode == "xla")
    bad = batch_of(logged([3]))
    learner.train_on_batch({**bad, "observations": bad["observations"] + 1})
    before = snapshot(learner)
    with pytest.raises(FloatingPointError, match="was not applied"):
        learner.train_on_batch(bad)
    assert same(before, snapshot(learner))
