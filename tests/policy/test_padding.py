"""The gate: where the mask comes from, and what encoders see on padded steps."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from support import CORES, assert_close, perturbed

import tfrnnpolicy as trp

BOX, TWO = spaces.Box(-9, 9, (2,)), spaces.Discrete(2)
STEPS = np.random.default_rng(0).normal(size=(2, 4, 2)).astype("float32")
REAL = np.arange(4) < np.array([[4], [1]])


class Recorder(keras.layers.Layer):
    """An encoder that keeps what it was given, and divides by `divisor` of it."""

    def __init__(self, divisor):
        super().__init__()
        self.divisor, self.dense, self.seen = divisor, keras.layers.Dense(3), lambda: None
        self.built = True

    def call(self, steps, training=None):
        self.seen = lambda: (tf.nest.map_structure(np.asarray, steps), training)
        return self.dense(tf.ones_like(self.divisor(steps))) / self.divisor(steps)


def gradients(policy, *arguments, **options):
    with tf.GradientTape() as tape:
        result = policy.unroll(*arguments, **options)
        loss = trp.masked_mean(result.value + result.distribution.entropy(), result.mask)
    return [loss, *tape.gradient(loss, policy.trainable_weights)]


@pytest.fixture(scope="module")
def policy():
    return perturbed(CORES["lstm"](BOX, TWO))


def test_means_run_over_real_steps():
    assert trp.masked_mean([[1.0, 2, 3], [6, np.nan, 1e30]], tf.sequence_mask([3, 1])) == 3
    assert trp.masked_mean([[np.nan]], [[False]]) == 0
    with pytest.raises(ValueError, match="one value for each step"):
        trp.masked_mean(np.ones((2, 3, 1)), np.ones((2, 3)))


def test_the_one_gate_is_a_keras_masking_layer(policy):
    assert sum(isinstance(layer, keras.layers.Masking) for layer in policy._flatten_layers()) == 1
    np.testing.assert_array_equal(policy.unroll(STEPS, [4, 1]).mask, REAL)


def test_an_empty_row_adds_nothing(policy):
    assert_close(gradients(policy, STEPS, [3, 0]), gradients(policy, STEPS[:1, :3]))


def test_a_real_step_of_zeros_counts(policy):
    steps = STEPS * np.array([1, 0, 1, 1])[:, None]
    result = policy.unroll(steps)
    assert result.mask.numpy().all()
    assert np.abs(result.state - policy.unroll(steps[:, [0, 2, 3]]).state).max() > 1e-3


@pytest.mark.parametrize(
    "seq_lens", [[5, 2], [-1, 2], [2.5, 1], [4, 2, 1], 3, [[4, 2]], REAL[:, 1], ["a", "b"]]
)
def test_bad_seq_lens(policy, seq_lens):
    with pytest.raises(ValueError, match="`seq_lens`"):
        policy.unroll(STEPS, seq_lens)


def test_bad_seq_lens_in_a_graph(policy):
    unroll = tf.function(lambda seq_lens: policy.unroll(STEPS, seq_lens))
    assert_close(unroll(tf.constant([4, 1])).state, policy.unroll(STEPS, [4, 1]).state)
    with pytest.raises(tf.errors.InvalidArgumentError, match="`seq_lens`"):
        unroll(tf.constant([5, 1]))


def test_mask_and_seq_lens_must_agree(policy):
    assert_close(policy.unroll(STEPS, [4, 1], mask=REAL).state, policy.unroll(STEPS, mask=REAL).state)
    with pytest.raises(ValueError, match="disagree"):
        policy.unroll(STEPS, [4, 2], mask=REAL)
    with pytest.raises(ValueError, match="`mask` has shape"):
        policy.unroll(STEPS, mask=REAL[:, :3])


def test_ragged_rows_give_their_own_lengths(policy):
    rows = [STEPS[0], STEPS[1, :1]]
    for ragged in (rows, tf.ragged.constant([row.tolist() for row in rows])):
        assert_close(gradients(policy, ragged), gradients(policy, STEPS, [4, 1]))
    with pytest.raises(ValueError, match="`seq_lens`"):
        policy.unroll(rows, [4, 2])


def test_a_mask_attached_by_keras_is_used(policy):
    attached = keras.layers.Masking(-7.0)(np.where(REAL[..., None], STEPS, -7.0))
    np.testing.assert_array_equal(policy.unroll(attached).mask, REAL)
    assert policy.unroll(attached, [4, 4]).mask.numpy().all()


@pytest.mark.parametrize("value", [0.0, -1.0, np.nan])
def test_mask_value(value):
    space = spaces.Dict(box=BOX, choice=spaces.Discrete(3), items=spaces.Sequence(BOX, stack=True))
    policy = CORES["gru"](space, TWO, mask_value=value)
    box = np.where(REAL[..., None], STEPS, value)
    steps = {"box": box, "choice": np.where(REAL, 1, value), "items": box[:, :, None]}
    np.testing.assert_array_equal(policy.unroll(steps).mask, REAL)
    assert_close(gradients(policy, steps), gradients(policy, steps, [4, 1]))


@pytest.mark.filterwarnings("error::UserWarning")
def test_an_encoder_with_a_residual_a_reshape_and_dropout():
    step = keras.Input((2,))
    hidden = keras.layers.Dropout(0.5)(keras.layers.Dense(2)(step)) + step
    policy = CORES["lstm"](BOX, TWO, encoder=keras.Model(step, keras.layers.Reshape((1, 2))(hidden)))
    attached = keras.layers.Masking()(STEPS * REAL[..., None])
    assert_close(
        gradients(policy, np.where(REAL[..., None], STEPS, np.nan), [4, 1]), gradients(policy, attached)
    )


@pytest.mark.parametrize("given", [None, {"count": [3.0], "action_mask": [0, 1]}])
def test_encoders_see_the_padding_observation(given):
    space = spaces.Dict(count=spaces.Box(0, 5, (1,)), action_mask=spaces.MultiBinary(2))
    encoder = Recorder(lambda steps: steps["count"] * tf.reduce_sum(steps["action_mask"], -1, keepdims=True))
    policy = CORES["lstm"](space, TWO, encoder=encoder, padding_observation=given)
    steps = {"count": 2.0 * REAL[..., None], "action_mask": np.repeat(REAL[..., None], 2, -1)}
    assert all(np.isfinite(x).all() for x in gradients(policy, steps, [4, 1]))
    seen, training = encoder.seen()
    expected = given or {"count": [1.0], "action_mask": [1, 1]}
    assert {key: value[-1].tolist() for key, value in seen.items()} == expected
    assert {key: value.tolist() for key, value in policy.padding_observation.items()} == expected
    assert training is False and policy.padding_observation in space


@pytest.mark.parametrize("given", [None, (), (7, 8)])
def test_empty_slots_of_a_list_hold_members_of_the_space(given):
    encoder = Recorder(lambda items: tf.cast(tf.reduce_min(items.values, 1, keepdims=True), tf.float32))
    space = spaces.Sequence(spaces.Discrete(4, start=5))
    policy = CORES["gru"](space, TWO, encoder=encoder, padding_observation=given)
    assert all(np.isfinite(x).all() for x in gradients(policy, [[[6], []], [[5, 6, 8]]]))
    seen = encoder.seen()[0]
    assert seen.values.min() >= 5
    assert tuple(seen.values[-1, : seen.lengths[-1]]) == ((5,) if given is None else given)


def test_empty_slots_of_nested_lists_repeat_the_padding_observation():
    encoder = Recorder(lambda items: tf.cast(tf.reduce_min(items.values.lengths, 1, True), tf.float32))
    space = spaces.Sequence(spaces.Sequence(spaces.Discrete(9)))
    policy = CORES["gru"](space, TWO, encoder=encoder, padding_observation=((5,), (6, 7, 8, 6, 7)))
    assert all(np.isfinite(x).all() for x in gradients(policy, [[[[8]], []]], [1]))
    assert encoder.seen()[0].values.values.min() == 5
    assert policy.padding_observation == ((5,), (6, 7, 8, 6, 7))


@pytest.mark.parametrize(
    "given",
    [
        {"x": [0, 0, 0], "action_mask": [1, 1]},
        {"x": [0, 10], "action_mask": [1, 1]},
        {"x": [0, np.nan], "action_mask": [1, 1]},
        {"x": [0, 0], "action_mask": [0, 0]},
        {"x": [0, 0]},
        [0, 0],
    ],
)
def test_the_padding_observation_is_checked(given):
    with pytest.raises(ValueError, match="`padding_observation`"):
        trp.Policy(spaces.Dict(x=BOX, action_mask=spaces.MultiBinary(2)), TWO, padding_observation=given)
