"""Mistakes get an error that names the argument."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from support import CORES

import tfrnnpolicy as trp

BOX, TWO = spaces.Box(-9, 9, (2,)), spaces.Discrete(2)
SPACE = spaces.Dict(x=BOX, n=spaces.Discrete(3), items=spaces.Sequence(BOX))


def nested(depth):
    return functools.reduce(lambda space, _: spaces.Tuple([space]), range(depth), BOX)


class ShapelessCore(trp.cores.StepCore):
    def initial_state(self, batch_size):
        return tf.zeros([5])


class GrowingCore(trp.cores.StepCore):
    def initial_state(self, batch_size):
        return tf.zeros([batch_size, 1])

    def step(self, inputs, state):
        return inputs, inputs


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"action_space": spaces.Graph(BOX, None)}, "Graph, which cannot be an action"),
        ({"action_space": spaces.OneOf([BOX, TWO])}, "OneOf, which cannot be an action"),
        ({"observation_space": spaces.Dict(x=BOX, mission=spaces.Text(3))}, r"ignore_keys=\['mission'\]"),
        ({"observation_space": nested(17)}, "more than 16 levels"),
        ({"observation_space": (4,)}, "expected a Gymnasium"),
        ({"observation_space": spaces.Box(0, 1, (0,))}, "`observation` is empty"),
        ({"observation_space": spaces.Dict(x=BOX, action_mask=spaces.MultiBinary(3))}, "`action_mask`"),
        ({"action_space": spaces.Sequence(TWO)}, "cannot be an action"),
        ({"action_space": spaces.Box(0, 10**6, (2,), np.int64)}, "whole values"),
        ({"action_space": spaces.Dict()}, "is empty"),
        ({"action_space": BOX, "masked_actions": True}, "only discrete actions"),
        ({"units": 0}, "`units`"),
        ({"head_units": [4, 0.5]}, "`head_units`"),
        ({"activation": "rellu"}, "activation"),
        ({"set_pooling": "sum"}, "`set_pooling`"),
        ({"mask_value": "nothing"}, "`mask_value`"),
        ({"seed": -1}, "`seed`"),
        ({"core": keras.layers.LSTM(4)}, "`core`"),
        ({"core": ShapelessCore()}, "initial_state"),
        ({"core": GrowingCore()}, "GrowingCore.*state"),
        ({"encoder": {"y": keras.layers.Dense(2)}}, "`encoder` names 'y'"),
        ({"encoder": {"x": np.tanh}}, "Keras layer"),
        ({"encoder": keras.layers.Identity()}, "one tensor"),
        ({"ignore_keys": ["y"]}, "`ignore_keys` names 'y'"),
        ({"ignore_keys": ["x", "n"], "critic_keys": ["items"]}, "Nothing"),
        ({"observation_space": spaces.Tuple([BOX, BOX]), "ignore_keys": ["1"]}, "`ignore_keys`.*Dict"),
        ({"critic_keys": ["x"], "shared_memory": True}, "`critic_keys`"),
        ({"pointer": "x"}, r"one of \['items'\]"),
        ({"pointer": "items", "action_space": BOX}, "`pointer` needs a Discrete"),
        ({"pointer": "items", "previous_action": True}, "`previous_action`"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        trp.Policy(**{"observation_space": SPACE, "action_space": TWO, "units": 4, **options})


def test_an_encoder_that_pools_over_steps_is_refused():
    policy = trp.Policy(BOX, TWO, encoder=keras.layers.Lambda(lambda x: tf.reduce_sum(x, 0, keepdims=True)))
    with pytest.raises(ValueError, match="a row for each step"):
        policy.unroll(np.ones((1, 3, 2)))


def test_the_deepest_nest_works():
    policy = trp.Policy(nested(16), TWO, units=4)
    assert policy.unroll([[policy.observation_space.sample()]]).value.shape == (1, 1)


@pytest.fixture(scope="module")
def policy():
    return CORES["lstm"](spaces.Dict(x=BOX, n=spaces.Discrete(3)), TWO, previous_reward=True)


def changed(value, fill):
    value = np.array(value, float)
    value[1, 2] = fill
    return value


X, N = np.zeros((2, 3, 2)), np.zeros((2, 3), int)


@pytest.mark.parametrize("convert", [np.asarray, tf.constant], ids=["numpy", "tensor"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": X[0]}, r"`observation/x` has shape \[3, 2\]: expected \[batch, time, 2\]"),
        ({"x": X[..., :1]}, "`observation/x` has shape"),
        ({"x": X.astype(str)}, "`observation/x` has dtype"),
        ({"x": changed(X, np.nan)}, "`observation/x` holds nan at row 1, step 2"),
        ({"x": changed(X, 1e300)}, "`observation/x` holds inf at row 1, step 2"),
        ({"n": changed(N, 3)}, "`observation/n` holds 3 at row 1, step 2"),
        ({"n": changed(N, 0.5)}, "not a whole number at row 1, step 2"),
        ({"n": N + 2**32}, "`observation/n` holds"),
        ({"n": N[:, :2]}, "leading axes"),
        ({"x": X[:, :0], "n": N[:, :0], "previous_reward": N[:, :0]}, "at least one"),
        ({"previous_reward": changed(N, np.inf)}, "`previous_reward` holds inf at row 1, step 2"),
        ({"previous_reward": N[..., None]}, "`previous_reward` has shape"),
        ({"is_first": N[:1]}, "`is_first` has leading axes"),
        ({"state": np.zeros((3, 16))}, r"policy.initial_state\(2\)"),
        ({"state": changed(np.zeros((2, 16)), np.nan)}, "`state` holds NaN or infinity at row 1"),
        ({"state": np.zeros((2, 8))}, r"policy.initial_state\(2\)"),
    ],
)
def test_bad_steps(policy, convert, change, message):
    given = {name: convert(value) for name, value in {"x": X, "n": N, "previous_reward": N, **change}.items()}
    with pytest.raises((ValueError, TypeError), match=message):
        policy.unroll({"x": given.pop("x"), "n": given.pop("n")}, **given)


def test_is_first_overrides_a_state_that_is_not_finite(policy):
    step = {"x": X[:, 0], "n": N[:, 0]}
    decision = policy.act(step, np.full((2, 16), np.nan), is_first=[True, True], previous_reward=N[:, 0])
    assert np.isfinite(decision.state).all()


def test_mixed_precision_is_refused():
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        with pytest.raises(ValueError, match="float32"):
            trp.Policy(BOX, TWO)
    finally:
        keras.config.set_dtype_policy("float32")


def test_missing_inputs(policy):
    with pytest.raises(ValueError, match="uses `previous_reward`"):
        policy.unroll({"x": X, "n": N})
    with pytest.raises(ValueError, match="the key 'n'"):
        policy.unroll({"x": X}, previous_reward=N)


def test_acting_takes_any_batch_size_but_no_misshapen_state(policy):
    def act(rows, state):
        return policy.act({"x": np.zeros((rows, 2)), "n": [0] * rows}, state, previous_reward=[0] * rows)

    for rows in (4, 1, 7):
        assert act(rows, policy.initial_state(rows)).action.shape == (rows,)
    assert act(2, tf.Variable(policy.initial_state(2))).action.shape == (2,)
    for state in (None, policy.initial_state(4), (np.zeros((7, 8)),) * 2):
        with pytest.raises(ValueError, match=r"`state`.*policy.initial_state\(7\)"):
            act(7, state)
    with pytest.raises(ValueError, match=r"expected \[batch, 2\].*x\[None\]"):
        policy.act({"x": np.zeros(2), "n": 0}, policy.initial_state(1), previous_reward=0)
