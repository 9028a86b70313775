"""`.keras` files, weights files, seeds, and what importing the package leaves alone."""

import json
import random
import subprocess
import sys
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from support import CORES, assert_close, perturbed

import tfrnnpolicy as trp

BOX, TWO = spaces.Box(-np.inf, np.inf, (2,)), spaces.Discrete(2)
STEPS = np.random.default_rng(0).normal(size=(2, 3, 2))


@keras.saving.register_keras_serializable("tests")
class SumOfItems(keras.layers.Layer):
    def __init__(self, units, **kwargs):
        super().__init__(**kwargs)
        self.dense = keras.layers.Dense(units)

    def build(self, shape):
        self.dense.build(shape.values)

    def call(self, items):
        present = tf.sequence_mask(items.lengths, tf.shape(items.values)[1], tf.float32)
        return tf.reduce_sum(self.dense(items.values) * present[..., None], 1)

    def get_config(self):
        return {**super().get_config(), "units": self.dense.units}


def reloaded(policy, tmp_path):
    policy.save(tmp_path / "policy.keras")
    loaded = keras.saving.load_model(tmp_path / "policy.keras")
    assert type(loaded) is type(policy)
    assert (loaded.action_space, loaded.masked_actions) == (policy.action_space, policy.masked_actions)
    assert_close(loaded.get_weights(), policy.get_weights(), 0)
    return loaded


def results(policy, observations, **options):
    result = policy.unroll(observations, **options)
    return result.distribution.entropy(), result.value, result.state


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("core", [*CORES, None])
def test_round_trip(core, tmp_path):
    make = CORES[core] if core else trp.Policy
    policy = perturbed(make(BOX, spaces.Box(0, np.inf, (1,)), shared_memory=False, activation="tanh"))
    policy.network.normalizer.update({"observations": 3 * STEPS + 1, "rewards": None}, np.ones((2, 3), bool))
    loaded = reloaded(policy, tmp_path)
    assert_close(results(loaded, STEPS), results(policy, STEPS), 0)
    assert loaded.get_config() == policy.get_config()


def test_round_trip_with_every_option(tmp_path):
    space = spaces.Dict(
        jobs=spaces.Sequence(BOX, stack=True),
        pair=spaces.Tuple([BOX, spaces.Sequence(spaces.Discrete(3))]),
        secret=BOX,
        mission=spaces.Text(5),
        action_mask=spaces.MultiBinary(2),
    )
    step = {"jobs": [[1, 2], [3, 4]], "pair": ([5, 6], [2]), "secret": [7, 8], "action_mask": [0, 1]}
    policy = CORES["transformer"](
        space,
        TWO,
        encoder={"jobs": SumOfItems(3), "pair/0": keras.Sequential([keras.layers.Dense(2)])},
        encoder_units=[],
        head_units=[4, 3],
        shortcut=False,
        set_pooling="attention",
        normalize_observations=False,
        padding_observation=step,
        mask_value=np.nan,
        pointer="jobs",
        previous_reward=True,
        ignore_keys=["mission"],
        critic_keys=["secret"],
        name="everything",
    )
    loaded = reloaded(perturbed(policy), tmp_path)
    np.testing.assert_equal(loaded.padding_observation, policy.padding_observation)
    assert loaded.padding_observation["jobs"].tolist() == step["jobs"] and loaded.name == "everything"
    options = {"seq_lens": [1], "previous_reward": [[1, 2]]}
    assert_close(results(loaded, [[step] * 2], **options), results(policy, [[step] * 2], **options), 0)


def test_round_trip_with_integer_keys(tmp_path):
    policy = trp.Policy(spaces.Dict({1: TWO, 2: TWO}), TWO, padding_observation={1: 0, 2: 1})
    assert reloaded(policy, tmp_path).padding_observation == {1: 0, 2: 1}


def test_an_unregistered_layer_loads_through_custom_objects(tmp_path):
    class Doubler(keras.layers.Layer):
        def call(self, steps):
            return 2 * steps

    policy = CORES["gru"](BOX, TWO, encoder=Doubler(), shared_memory=False)
    policy.save(tmp_path / "policy.keras")
    loaded = keras.saving.load_model(tmp_path / "policy.keras", custom_objects={"Doubler": Doubler})
    assert_close(results(loaded, STEPS), results(policy, STEPS), 0)


def test_a_newer_format_is_refused(tmp_path):
    trp.Policy(BOX, TWO).save(tmp_path / "old.keras")
    with zipfile.ZipFile(tmp_path / "old.keras") as old, zipfile.ZipFile(tmp_path / "new.keras", "w") as new:
        stored = json.loads(old.read("config.json"))
        stored["config"]["format_version"] += 1
        for name in old.namelist():
            new.writestr(name, json.dumps(stored) if name == "config.json" else old.read(name))
    with pytest.raises(ValueError, match="Upgrade tfrnnpolicy"):
        keras.saving.load_model(tmp_path / "new.keras")


def test_weights_load_whole_or_not_at_all(tmp_path):
    source, path = perturbed(CORES["gru"](BOX, TWO)), tmp_path / "gru.weights.h5"
    source.save_weights(path)
    fitting, other = CORES["gru"](BOX, TWO), CORES["gru"](BOX, spaces.Discrete(3))
    fitting.load_weights(path)
    assert_close(fitting.get_weights(), source.get_weights(), 0)
    before = other.get_weights()
    with pytest.raises(ValueError, match="could not be loaded"):
        other.load_weights(path)
    assert_close(other.get_weights(), before, 0)


def test_saving_refuses_a_wrong_suffix_and_an_unwanted_overwrite(tmp_path):
    policy, path = trp.Policy(BOX, TWO), tmp_path / "policy.keras"
    path.write_text("precious")
    with pytest.raises(FileExistsError):
        policy.save(path, overwrite=False)
    with pytest.raises(ValueError, match="policy.export"):
        policy.save(tmp_path / "policy")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["precious"]


@pytest.mark.parametrize("core", ["lstm", "transformer"])
def test_seed_fixes_the_weights_and_nothing_else(core):
    def weights(seed):
        return np.concatenate([w.ravel() for w in CORES[core](BOX, TWO, seed=seed).get_weights()]).tolist()

    outside = random.getstate()
    assert weights(1) == weights(1) != weights(2)
    assert random.getstate() == outside
    unseeded = []
    for _ in range(2):
        keras.utils.set_random_seed(3)
        unseeded.append(weights(None))
    assert unseeded[0] == unseeded[1] != weights(None)


SETTINGS = """
import logging, os, random
import keras, numpy as np, tensorflow as tf, tensorflow_probability as tfp

def settings():
    return [
        dict(os.environ), random.getstate(), np.random.get_state()[1].tolist(), np.geterr(),
        logging.root.level, tf.get_logger().level,
        tf.config.functions_run_eagerly(), tf.config.optimizer.get_jit(),
        tf.config.threading.get_intra_op_parallelism_threads(), keras.config.dtype_policy().name,
    ]

before = settings()
import tfrnnpolicy as trp
assert settings() == before
tf.config.threading.set_inter_op_parallelism_threads(1)  # raises once the runtime has started
"""
USE = """
import keras, tensorflow as tf, tensorflow_probability as tfp
policy = trp.LSTMPolicy.from_env("CartPole-v1", units=4)
assert keras.__version__.startswith("3.") and isinstance(policy, tf.keras.Model)
assert isinstance(policy.unroll(tf.ones([1, 2, 4])).distribution, tfp.distributions.Distribution)
"""


@pytest.mark.parametrize("start", [SETTINGS, "import tfrnnpolicy as trp"], ids=["after", "before"])
@pytest.mark.slow
def test_import_before_or_after_keras_and_tfp(start):
    run = subprocess.run([sys.executable, "-c", start + USE], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-2000:]
