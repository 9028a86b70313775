"""The units of observations, rewards and actions do not matter."""

import functools
import itertools

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from kit import CHOICE, LEARNERS, batch_of, fix_outputs, learner_for, logged, tiny
from support import assert_close, perturbed

import tfrnnpolicy as trp
from tfrnnpolicy.training.critic import QValues

FREE = spaces.Box(-np.inf, np.inf, (2,))
# (factor on observations, their shift, factor on rewards, factor on actions)
UNITS = {"tiny": (1e-6, 0, 1e-8, 1e-6), "huge": (1e6, 0, 1e6, 1e6), "shifted": (1, 1e6, 1e-6, 1e6)}
_REPLAY = {"updates_per_step": 1 / 8, "warmup_steps": 128, "discount": 0.5, "learning_rate": 0.005}
BUDGETS = {
    "PPO": (
        {"update_epochs": 4, "discount": 0.5, "learning_rate": 0.01},
        {"env_steps": 4096, "num_envs": 32},
    ),
    "BC": ({"learning_rate": 0.02}, {"epochs": 15}),
    "IQL": ({"learning_rate": 0.02, "discount": 0.5}, {"epochs": 15}),
    "MARWIL": ({"learning_rate": 0.02, "beta": 3, "discount": 0.5}, {"epochs": 15}),
    "SAC": (_REPLAY, {"env_steps": 1536, "sequence_length": 2, "burn_in": 0}),
    "R2D2": (_REPLAY, {"env_steps": 1536, "sequence_length": 2, "burn_in": 0}),
}


class Sign(gym.Env):
    """Two steps, each paid if the action has the sign of the first of two features. Chance earns half."""

    observation_space = FREE

    def __init__(self, units, continuous):
        self.factor, self.shift, self.pay, size = units
        self.action_space = spaces.Box(-size, size, (1,)) if continuous else CHOICE

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        reward = self.pay * float((np.ravel(action)[0] > 0) == (self.sign > 0))
        self.steps += 1
        return self.observe(), reward, self.steps == 2, False, {}

    def observe(self):
        self.sign = self.np_random.choice([-1, 1])
        return np.float32(self.shift + self.factor * np.array([self.sign, self.np_random.integers(-2, 3)]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "units", "continuous"),
    [
        (name, units, continuous)
        for name, units, continuous in itertools.product(LEARNERS, UNITS, [False, True])
        if not (continuous and name == "R2D2") and (units != "shifted" or not continuous)
    ],
)
def test_every_learner_solves_a_small_task_in_any_units(name, units, continuous):
    env, (options, sizes) = functools.partial(Sign, UNITS[units], continuous), BUDGETS[name]
    best, policy, source = 2 * UNITS[units][2], tiny(None, env(), units=16), env
    if "epochs" in sizes:
        source = trp.record(policy, env, 600, greedy=False, seed=0)
        source = source[source.returns > 0.9 * best] if name == "BC" else source
    learner_for(name, policy, "graph", **options).fit(source, **sizes, verbose=0, seed=0)
    assert trp.evaluate(policy, env, 100, seed=1).mean_return > 0.95 * best


@functools.cache
def reference():
    return perturbed(trp.GRUPolicy(FREE, CHOICE, units=4, seed=0))


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(st.floats(-6, 6), st.floats(-100, 100))
def test_an_adapted_policy_gives_the_same_outputs_in_any_units(power, shift):
    policy, seen = reference(), np.random.default_rng(0).normal(size=(3, 8, 2))
    values = []
    for observations in (seen, (seen + shift) * 10**power):
        policy.adapt(observations)
        values.append(policy.unroll(observations).value)
    assert_close(*values, 1e-3)


def test_adapt_takes_every_form_and_leaves_padding_out():
    seen, lengths = np.random.default_rng(0).normal(5, 3, (3, 4, 2)), np.array([4, 1, 2])
    real = np.arange(4) < lengths[:, None]
    padded = {"observations": np.where(real[..., None], seen, np.nan), "seq_lens": lengths}
    episodes = trp.Episodes.from_arrays(
        seen[real], np.arange(7) % 2, np.zeros(7), np.isin(range(7), [3, 4, 6])
    )
    ragged = tf.RaggedTensor.from_tensor(seen, lengths)
    policy = trp.Policy(FREE, CHOICE, units=4)
    (moments,) = policy.network.normalizer.moments
    for data in (
        seen[real],
        padded,
        ragged,
        episodes,
        episodes.to_dataset(2, 1),
        tf.data.Dataset.from_tensor_slices(padded).batch(2),
    ):
        policy.adapt(100 * seen)
        policy.adapt(data)
        assert_close(moments.weights, [7.0, seen[real].mean(0), seen[real].var(0)])
    with pytest.raises(ValueError, match=r"holds nan at index \[1, 1\]"):
        policy.adapt(padded["observations"])
    with pytest.raises(ValueError, match="expected Episodes, or observations"):
        policy.adapt(np.zeros((3, 5)))


@pytest.mark.parametrize("space", [spaces.Box(0, 100, (1,)), spaces.Box(-np.inf, np.inf, (1,))])
def test_a_new_policy_tells_large_observations_apart(space):
    learner = learner_for("BC", trp.Policy(space, CHOICE, units=16, seed=0), "graph", learning_rate=0.02)
    batch = {"observations": np.array([[[20.0]], [[90.0]]]), "actions": [[0], [1]]}
    for _ in range(150):
        learner.train_on_batch(batch)
    assert learner.policy.unroll(batch["observations"]).distribution.mode().numpy().tolist() == [[0], [1]]


@pytest.mark.parametrize("constant", [20.0, 0.0, 0.1, 1e-7, 3e8])
def test_a_sensor_that_never_moved_changes_nothing_when_it_does(constant):
    policy, rng = reference(), np.random.default_rng(0)
    policy.adapt(np.stack([rng.normal(size=70_000), np.full(70_000, constant)], 1).astype("float32"))
    more = np.float32([[0.5, constant]] * 9)
    policy.network.normalizer.update({"observations": more}, np.ones(9, bool))
    assert_close(*(policy.unroll([[[0.5, reading]]]).value for reading in (constant, constant - 0.001)), 0)


def test_variation_that_float32_cannot_hold_is_named():
    seen = np.stack([np.arange(40.0), 1.7e9 + 10 * np.random.default_rng(0).normal(size=40)], 1)
    lost = functools.partial(pytest.warns, UserWarning, match="Entry 1 of `observation` varies by too little")
    with lost():
        trp.Episodes.from_arrays(seen, np.arange(40) % 2, np.zeros(40), np.ones(40, bool))
    rows = itertools.cycle(seen)
    env = gym.wrappers.TransformObservation(Sign((1, 0, 1, 1), False), lambda _: next(rows), FREE)
    with lost():
        trp.evaluate(reference(), env, 20)


@pytest.mark.parametrize(
    ("low", "high", "centre", "size"),
    [(0, np.inf, 1e5, 1e4), (-1e6, 1e6, 0.2, 0.3), (0, 1e6, 2.0, 0.3), (-np.inf, np.inf, 0, 1e-6)],
)
def test_cloning_finds_the_units_of_the_actions(low, high, centre, size):
    seen = np.random.default_rng(0).normal(size=(512, 2))
    actions = centre + size * seen[:, :1]
    space = spaces.Box(low, high, (1,))
    episodes = trp.Episodes.from_arrays(seen, actions, np.zeros(512), np.ones(512, bool), action_space=space)
    learner = learner_for(
        "BC", trp.Policy.from_episodes(episodes, units=16, seed=0), "graph", learning_rate=0.01
    )
    learner.fit(episodes, epochs=30, verbose=0, seed=0)
    found = learner.policy.predict(seen[:, None], batch_size=512, verbose=0)[:, 0]
    assert np.sqrt(np.mean(np.square(found - actions))) < 0.1 * actions.std()


def test_a_trained_policy_keeps_the_units_of_its_actions():
    def episodes(size):
        seen = np.random.default_rng(0).normal(size=(8, 2))
        return trp.Episodes.from_arrays(seen, size * seen, np.zeros(8), np.ones(8, bool), action_space=FREE)

    learner = learner_for("BC", trp.Policy(FREE, FREE, units=4, seed=0), learning_rate=0)
    found = []
    for size in (50, 1):
        learner.fit(episodes(size), epochs=1, verbose=0)
        found.append(learner.policy.unroll([[[1.0, 1.0]]]).distribution.stddev())
    assert_close(*found, 0)
    assert np.min(found) > 10


def test_discrete_sac_takes_the_mean_of_the_minima():
    learner = learner_for("SAC", tiny(None), temperature=1e-9, behavior_weight=0)
    fix_outputs(learner.policy.network, [0, 0], 0)
    for critic, scores in zip(learner.q_networks, ([1, 0], [0, 1])):
        for layer, bias in ((critic.scores.output_layer, scores), (critic.base.output_layer, [0])):
            layer.set_weights([0 * layer.kernel, np.float32(bias)])
    assert learner.test_on_batch(batch_of(logged([3])))["actor_loss"] == pytest.approx(0, abs=1e-6)


def test_the_expected_minimum_of_several_choices_is_unbiased_in_value_and_gradient():
    rng = np.random.default_rng(0)
    logits, scores = (
        tf.Variable(np.float32(rng.normal(size=(1, 1, 2, 3)))),
        np.float32(rng.normal(size=(2, 2, 3))),
    )
    with tf.GradientTape(persistent=True) as tape:
        distribution = trp.distributions.Categorical(logits, event_ndims=1)
        exact = estimated = 0.0
        for action in itertools.product(range(3), repeat=2):
            probability = distribution.prob([[action]])
            chosen = scores[:, [0, 1], action]
            exact += probability * chosen.sum(1).min()
            opinions = [
                QValues(own.sum(), [(own.sum() + table - own[:, None])[None, None]])
                for own, table in zip(chosen, scores)
            ]
            estimated += tf.stop_gradient(probability) * trp.Critic.expected_minimum(opinions, distribution)
    assert_close([estimated, tape.gradient(estimated, logits)], [exact, tape.gradient(exact, logits)])


def test_keys_that_spell_the_same_path_have_their_own_statistics():
    policy = trp.Policy(spaces.Dict([("a/b", FREE), ("a", spaces.Dict(b=FREE))]), CHOICE, units=4)
    seen = np.random.default_rng(0).normal(size=(64, 2))
    observations = {"a/b": seen, "a": {"b": 1000 + 50 * seen}}
    policy.adapt(observations)
    scaled = policy.network.normalizer.scale(
        policy.network.interface.observation, tf.nest.map_structure(np.float32, observations)
    )
    assert_close(scaled["a/b"], scaled["a"]["b"], 1e-3)
