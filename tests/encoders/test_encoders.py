"""Encoders: the built-in one for each space, users' own, and which keys each tower sees."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from support import CORES, assert_close, perturbed

import tfrnnpolicy as trp
from tfrnnpolicy.encoders.statistics import Moments

BOX, TWO = spaces.Box(-9, 9, (2,)), spaces.Discrete(2)


def outputs(policy, *steps):
    """Logits and value of each step, as an episode of its own."""
    result = policy.unroll([[step] for step in steps])
    return result.distribution.logits.numpy()[:, 0], result.value.numpy()[:, 0]


@pytest.mark.parametrize(
    ("space", "convolves"),
    [
        (spaces.Box(0, 255, (84, 84, 3), np.uint8), True),
        (spaces.Box(0, 255, (3, 20, 30), np.uint8), True),
        (spaces.Box(0, 255, (7, 7, 3), np.uint8), True),
        (spaces.Box(0, 1, (1, 1, 1)), True),
        (spaces.Box(0, 1, (3, 4)), False),
        (spaces.Box(0, 1, ()), False),
        (spaces.Discrete(100_000, start=-5), False),
        (spaces.MultiDiscrete([[900, 2], [3, 700]], start=[[1, 2], [3, 4]]), False),
        (spaces.MultiBinary((2, 8)), False),
    ],
    ids=str,
)
def test_each_space_has_an_encoder_that_tells_its_members_apart(space, convolves):
    policy = trp.Policy(space, TWO, units=8, seed=0)
    space.seed(0)
    samples = [space.sample() for _ in range(3)]
    policy.network.normalizer.update({"observations": np.array(samples), "rewards": None}, np.ones(3, bool))
    assert len(set(outputs(perturbed(policy, 0.05), *samples)[1])) == 3
    assert any(isinstance(layer, keras.layers.Conv2D) for layer in policy._flatten_layers()) == convolves


def test_key_order_changes_nothing():
    parts = [("b", BOX), ("a", spaces.Discrete(3))]
    first, second = (CORES["gru"](spaces.Dict(order), TWO) for order in (parts, parts[::-1]))
    assert_close(outputs(first, {"a": 1, "b": [2, 3]}), outputs(second, {"b": [2, 3], "a": 1}))


def test_encoders_by_key_get_raw_values():
    space = spaces.Dict(a=BOX, b=spaces.Tuple([BOX, spaces.Sequence(BOX)]))
    seen = {}

    def spy(key, pool=lambda x: x):
        return keras.layers.Lambda(lambda x: pool(seen.__setitem__(key, x) or x), output_shape=(2,))

    encoder = {"b/0": spy("box"), "b/1": spy("list", lambda items: items.values[:, 0])}
    policy = CORES["gru"](space, TWO, encoder=encoder)
    policy.network.normalizer.moments[1].update(np.array([[50.0, 60], [70, 80]]))
    outputs(policy, {"a": [0, 0], "b": ([1, 2], [[3, 4]])})
    assert seen["box"].numpy().tolist() == [[1, 2]]
    assert isinstance(seen["list"], trp.Padded) and seen["list"].values[0, 0].numpy().tolist() == [3, 4]


def test_a_separate_critic_has_its_own_copy_of_an_encoder():
    encoder = keras.Sequential([keras.layers.Dense(4, "tanh")])
    policy = perturbed(CORES["lstm"](BOX, TWO, encoder=encoder, shared_memory=False))
    with tf.GradientTape(persistent=True) as tape:
        result = policy.unroll(np.ones((1, 2, 2)))
        entropy = result.distribution.entropy()
    assert tape.gradient(result.value, encoder.trainable_weights) == [None, None]
    assert all(gradient.numpy().any() for gradient in tape.gradient(entropy, encoder.trainable_weights))


def test_ignored_keys_may_hold_anything_or_be_absent():
    space = spaces.Dict(x=BOX, mission=spaces.Text(9), more=spaces.Dict(y=BOX, z=BOX))
    policy = CORES["gru"](space, TWO, ignore_keys=["mission", "more/z"])
    full = {"x": [1, 2], "mission": "go", "more": {"y": [3, 4], "z": [np.nan, 0]}}
    assert_close(outputs(policy, full), outputs(policy, {"x": [1, 2], "more": {"y": [3, 4]}}))


@pytest.mark.parametrize("encoder", [None, {"secret": keras.layers.Dense(3)}])
def test_critic_keys_reach_the_value_alone(encoder):
    policy = CORES["lstm"](spaces.Dict(x=BOX, secret=BOX), TWO, critic_keys=["secret"], encoder=encoder)
    logits, values = outputs(perturbed(policy), *({"x": [1, 2], "secret": [n, 0]} for n in (-3, 3)))
    assert (logits[0] == logits[1]).all() and values[0] != values[1]


def test_an_observation_that_is_only_a_mask():
    policy = CORES["gru"](spaces.Dict(action_mask=spaces.MultiBinary(2)), TWO)
    assert policy.act({"action_mask": [[0, 1], [1, 0]]}, policy.initial_state(2)).action.tolist() == [1, 0]


def test_running_statistics_equal_numpy():
    values, moments = np.random.default_rng(0).normal(1000, [0.1, 30], (500, 2)), Moments(np.zeros(2))
    for chunk in np.split(values, [1, 1, 120]):
        moments.update(chunk)
    assert_close(moments.get_weights(), [500, values.mean(0), values.var(0)], 1e-4)


def test_summary_lists_the_parts(capsys):
    policy = CORES["lstm"](BOX, TWO, shared_memory=False, previous_reward=True)
    policy.summary()
    text, total = capsys.readouterr().out, sum(weight.numpy().size for weight in policy.trainable_weights)
    assert all(part in text for part in ("critic LSTM", "previous_reward", f"{total:,} weights"))
    with pytest.warns(UserWarning, match="Leave out `expand_nested`"):
        policy.summary(line_length=30, expand_nested=True)
    wrapped = capsys.readouterr().out
    assert max(map(len, wrapped.splitlines())) <= 30 < max(map(len, text.splitlines()))
    assert "".join(wrapped.split()) == "".join(text.split())
