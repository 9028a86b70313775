"""What is costly is done once: compiling equal models, and running frozen encoders."""

import collections
import itertools

import gymnasium as gym
import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from kit import BOX, Counter, batch_of, learner_for, logged, same, snapshot, tiny
from support import assert_close

import tfrnnpolicy as trp
from tfrnnpolicy._internal import shapes, sharing
from tfrnnpolicy._internal.compiled import Compiled
from tfrnnpolicy.network import frozen


def trial(seed, **settings):
    learner = learner_for("PPO", tiny(None, seed=seed), "xla", **settings)
    learner.fit(Counter, 64, num_envs=4, seed=seed, verbose=0)
    return learner


def test_a_later_trial_traces_nothing_and_trains_only_its_own_weights(monkeypatch):
    sharing._by_key.clear()
    expected = snapshot(trial(2, learning_rate=0.02, entropy_weight=0.5))
    sharing._by_key.clear()
    first = trial(1, learning_rate=0.01, entropy_weight=0.1)
    before = snapshot(first)
    monkeypatch.setattr(Compiled, "concrete", None)
    assert same(snapshot(trial(2, learning_rate=0.02, entropy_weight=0.5)), expected)
    assert same(snapshot(first), before)


def test_models_that_differ_in_more_than_their_weights_share_nothing():
    values = []
    for activation in ("relu", "tanh"):
        policy = tiny(None, activation=activation)
        with trp.Collector(policy, Counter, num_envs=2, seed=0) as collector:
            rollout = collector.collect(3)
        assert_close(rollout["value"], policy.unroll(rollout["observations"]).value)
        values.append(rollout["value"])
    assert not np.allclose(*values)


class Traced(Exception):
    """Ends a call before it compiles."""


VARIANTS = {
    "PPO": [{"clip": 0.1}, {"entropy_weight": 0.1}, {"entropy_weight": 0.2}, {"target_kl": None}],
    "SAC": [{"temperature": 0.3}, {"warmup_updates": 5}, {"behavior_weight": 2}, {"tune_temperature": False}],
    "IQL": [{"q_margin": 0.1}, {"discount": 0.5}, {"max_gradient_norm": None}],
    "R2D2": [{"discount": 0.5}, {"n_step": 3}, {"rescale_values": False}],
}


@pytest.fixture
def graphs(monkeypatch):
    """For each trace key, the names of the graphs that were traced under it. A name follows the content."""
    found = collections.defaultdict(list)

    def note(trace_key, shapes, traced):
        found[sharing._key(trace_key, shapes)].append(traced.name)
        raise Traced

    monkeypatch.setattr(sharing, "find", lambda *_: None)
    monkeypatch.setattr(sharing, "keep", note)
    return found


@pytest.mark.slow
def test_cores_and_action_bounds_with_equal_trace_keys_have_the_very_same_graph(graphs, xla):
    bounded = [spaces.Box(0, 1, (1,)), spaces.Box(0, 5, (1,)), spaces.Box(0, np.inf, (1,))]
    policies = [
        *(trp.GRUPolicy(BOX, bounded[0], units=8, horizon=horizon) for horizon in (2, 9)),
        *(trp.TransformerPolicy(BOX, bounded[0], units=8, num_heads=heads, num_layers=1) for heads in (1, 2)),
        *(trp.Policy(BOX, action, None, units=8) for action in bounded),
    ]
    for policy in policies:
        batch = {"observations": np.zeros((2, 3, 1)), "actions": np.full((2, 3, 1), 0.5)}
        with pytest.raises(Traced):
            learner_for("BC", policy, "xla").train_on_batch(batch)
    assert len(graphs) >= 5 and all(len(set(names)) == 1 for names in graphs.values())


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANTS)
def test_learners_with_equal_trace_keys_have_the_very_same_graph(name, graphs, xla):
    options = [{"seed": 1}, {"activation": "tanh"}, {"shortcut": False}, {"normalize_observations": False}]
    for option, settings in [*((one, {}) for one in [{}, *options]), *(({}, one) for one in VARIANTS[name])]:
        learner = learner_for(name, tiny(None, **option), "xla", **settings)
        with pytest.raises(Traced):
            learner.train_on_batch(batch_of(logged([3, 2])))
    assert all(len(set(names)) == 1 for names in graphs.values())
    assert max(map(len, graphs.values())) >= 3  # Seeds and numbers change no key.


def test_shapes_do_not_multiply_with_the_number_of_lists():
    def lists(sizes):
        return {i: trp.Padded(np.zeros((1, shapes.bucket(n), 2)), np.array([n])) for i, n in enumerate(sizes)}

    widths = {
        tuple(part.values.shape[1] for part in shapes.even_widths(lists(sizes), 1).values())
        for sizes in itertools.product((1, 7, 15, 30), repeat=3)
    }
    assert len(widths) == 4


class Frames(gym.Env):
    observation_space = spaces.Box(0, 255, (6, 6, 1), np.uint8)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.np_random.integers(256, size=(6, 6, 1), dtype=np.uint8), {}

    def step(self, action):
        self.time += 1
        frame = self.np_random.integers(256, size=(6, 6, 1), dtype=np.uint8)
        return frame, float(action), self.time == 8, False, {}


FRAMES_SEEN = []


@keras.saving.register_keras_serializable("tests")
class Counting(keras.layers.Layer):
    def call(self, frames):
        FRAMES_SEEN.append(frames.shape[0] or 0)
        assert frames.dtype == tf.float32
        return frames / 255


def with_frozen_encoder():
    start = keras.initializers.GlorotUniform(0)
    encoder = keras.Sequential([Counting(), keras.layers.Conv2D(2, 3, kernel_initializer=start)])
    encoder.trainable = False
    return tiny(None, env=Frames(), encoder=encoder)


@pytest.mark.parametrize("name", ["PPO", "SAC", "BC"])
def test_a_frozen_encoder_runs_about_once_a_frame_and_changes_no_result(name, monkeypatch, xla):
    episodes = trp.record(tiny(None, env=Frames()), Frames, 16, greedy=False, seed=0)

    def run():
        learner = learner_for(name, with_frozen_encoder(), **({"update_epochs": 4} if name == "PPO" else {}))
        learner._get_ready()
        FRAMES_SEEN.clear()
        if name == "PPO":
            learner.fit(Frames, 128, num_envs=16, seed=0, verbose=0)
        else:
            learner.fit(episodes, epochs=4, seed=0, verbose=0)
        return sum(FRAMES_SEEN), snapshot(learner)

    count, weights = run()
    monkeypatch.setattr(frozen.FrozenEncoders, "__bool__", lambda _: False)
    plain_count, plain_weights = run()
    assert 128 <= count <= 160 and plain_count >= 4 * 128
    assert_close(weights, plain_weights, 1e-4)


def test_a_frozen_encoder_serves_a_compiled_rollout_as_it_does_an_eager_one(xla):
    def values(mode):
        with trp.Collector(policy, Frames, num_envs=2, seed=0, mode=mode) as collector:
            return collector.collect(3)["value"]

    policy = with_frozen_encoder()
    assert_close(values("auto"), values("eager"))


def test_pixels_stay_bytes_through_the_gate_and_have_exact_statistics():
    policy = tiny(None, env=Frames())
    frames = np.random.default_rng(0).integers(200, 256, size=(3, 5, 6, 6, 1), dtype=np.uint8)
    real = tf.ones((3, 5), bool)
    gated = policy.network.gate({"observations": tf.constant(frames), "mask": real, "is_first": real})
    assert gated["observations"].dtype == tf.uint8
    policy.adapt(frames)
    (moments,) = policy.network.normalizer.moments
    assert_close([moments.mean[0, 0, 0], moments.variance[0, 0, 0]], [frames.mean(), frames.var()])


def test_learners_with_an_optimizer_of_their_own_share_one_compilation(xla, monkeypatch):
    class Own(keras.optimizers.SGD):
        pass

    names, name_by_content = [], sharing.name_by_content
    monkeypatch.setattr(
        sharing, "name_by_content", lambda one: names.append(name_by_content(one)) or names[-1]
    )
    for seed, nesterov in ((0, False), (1, False), (0, True)):
        learner = trp.BC(tiny(None, seed=seed))
        learner.compile(Own(0.1, momentum=0.5, nesterov=nesterov))
        learner.train_on_batch(batch_of(logged([3, 2])))
    assert names[0] == names[1] != names[2]
