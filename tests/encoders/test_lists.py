"""Variable-size observations, set pooling and the pointer head."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from support import CORES, assert_close, perturbed

import tfrnnpolicy as trp
from tfrnnpolicy.envs import Dispatch

ITEM, TWO = spaces.Box(-9, 9, (2,)), spaces.Discrete(2)
VALUES = np.random.default_rng(0).normal(size=(2, 3, 5, 2)).astype("float32")
LENGTHS, SEQ_LENS = np.array([[0, 1, 5], [2, 0, 0]]), [3, 2]
NESTED = [[VALUES[b, t, : LENGTHS[b, t]].tolist() for t in range(SEQ_LENS[b])] for b in range(2)]


@pytest.fixture(scope="module", params=["max", "attention"])
def policy(request):
    return perturbed(CORES["gru"](spaces.Sequence(ITEM, stack=True), TWO, set_pooling=request.param))


def differentiate(policy, observations, seq_lens=None):
    with tf.GradientTape() as tape:
        result = policy.unroll(observations, seq_lens)
        loss = trp.masked_mean(result.value + result.distribution.entropy(), result.mask)
    return result.value[result.mask], result.state, tape.gradient(loss, policy.trainable_weights)


def test_every_form_of_the_same_data_agrees(policy):
    expected = differentiate(policy, NESTED)
    padded = trp.Padded(np.where((np.arange(5) < LENGTHS[..., None])[..., None], VALUES, np.nan), LENGTHS)
    ragged = tf.ragged.constant(NESTED, ragged_rank=2)
    items_only = tf.RaggedTensor.from_uniform_row_length(
        tf.RaggedTensor.from_tensor(VALUES.reshape(6, 5, 2), LENGTHS.ravel()), 3
    )
    for form in ([padded, SEQ_LENS], [ragged], [tf.ragged.constant(NESTED)], [items_only, SEQ_LENS]):
        assert_close(differentiate(policy, *form), expected)
    graph = tf.function(lambda ragged: differentiate(policy, ragged), autograph=False)
    assert_close(graph(ragged), expected)


def test_gradients_reach_the_items_of_a_ragged_tensor(policy):
    ragged = tf.ragged.constant(NESTED, ragged_rank=2)
    with tf.GradientTape() as tape:
        tape.watch(ragged.flat_values)
        value = policy.unroll(ragged).value
    assert tf.convert_to_tensor(tape.gradient(value, ragged.flat_values)).numpy().any(-1).all()


def test_a_row_depends_on_neither_its_batch_mates_nor_its_order(policy):
    together = policy.unroll(NESTED)
    for row in range(2):
        alone = policy.unroll([[items[::-1] for items in NESTED[row]]])
        assert_close(
            (alone.value[0], alone.state[0]), (together.value[row, : SEQ_LENS[row]], together.state[row])
        )


def test_an_empty_list_differs_from_a_list_of_zeros(policy):
    state = policy.unroll([[[]], [[[0, 0]]], [[[0, 0], [0, 0]]]]).state.numpy()
    assert np.abs(np.diff(state, axis=0)).max(-1).min() > 1e-3
    no_slots = trp.Padded(np.zeros((1, 1, 0, 2)), np.zeros((1, 1), int))
    assert_close(policy.unroll(no_slots).state, state[:1])


def test_acting_over_changing_sizes_traces_once(policy):
    for sizes in ([0, 1], [5], [0, 0, 0], [300, 2]):
        lists = tuple(np.ones((size, 2), "float32") for size in sizes)
        decision = policy.act(lists, policy.initial_state(len(sizes)), greedy=True)
        assert_close(decision.value, policy.unroll([[items] for items in lists]).value[:, 0])
    assert [len(step.traces) for step in policy._acting.steps.values()] == [1]


def test_one_graph_takes_batches_of_every_size(policy):
    signature = [tf.RaggedTensorSpec([None, None, None, 2], ragged_rank=2)]
    unroll = tf.function(
        lambda ragged: policy.unroll(ragged).value, input_signature=signature, autograph=False
    )
    for steps, size in ((4, 2), (4, 2), (7, 5), (1, 0)):
        nested = [[VALUES[0, 0, :size].tolist()] * steps]
        assert_close(
            unroll(tf.ragged.constant(nested, ragged_rank=2, inner_shape=(2,))), policy.unroll(nested).value
        )


def test_lists_of_lists_as_ragged_tensors():
    policy = perturbed(CORES["gru"](spaces.Sequence(spaces.Sequence(spaces.Discrete(3, start=1))), TWO))
    nested = [[[[1, 2], []], []], [[[3], [1, 1, 1, 2, 3], [2]]]]
    assert_close(differentiate(policy, tf.ragged.constant(nested)), differentiate(policy, nested))


@pytest.mark.parametrize(
    ("observations", "message"),
    [
        ([[[[1, 2, 3]]]], "`observation`"),
        ([[[[1, 2], [1]]]], "shape"),
        (tf.ragged.constant([[[[1.0, 2], [1]]]]), "shape"),
        ([[[[1, np.nan]]]], "nan at row 0, step 0"),
        (trp.Padded(VALUES, LENGTHS + 1), "length 6 at row 0, step 2"),
        (trp.Padded(VALUES, LENGTHS - 1), "length -1 at row 0, step 0"),
        (trp.Padded(tf.constant(VALUES), tf.constant(LENGTHS / 2)), "row 0, step 1"),
        (trp.Padded(VALUES, LENGTHS[0]), "lengths"),
        ([[np.zeros((100_001, 2))]], "at most 100000"),
    ],
)
def test_bad_lists(policy, observations, message):
    with pytest.raises(ValueError, match=message):
        policy.unroll(observations)


def test_a_length_beyond_the_width_is_refused_in_a_graph_too(policy):
    unroll = tf.function(
        lambda lengths: policy.unroll(trp.Padded(VALUES, lengths), SEQ_LENS), autograph=False
    )
    assert_close(unroll(tf.constant([[0, 1, 5], [2, 0, 99]])).state, policy.unroll(NESTED).state)
    with pytest.raises(tf.errors.InvalidArgumentError, match="width"):
        unroll(tf.constant(LENGTHS + 1))


@pytest.fixture(scope="module")
def pointer():
    env = Dispatch()
    return perturbed(CORES["lstm"](env.observation_space, env.action_space, pointer="jobs"))


def test_lists_masks_and_a_pointer_compile_with_xla(pointer):
    def run(observations):
        distribution = pointer.unroll(observations, SEQ_LENS).distribution
        return distribution.entropy(), distribution.mode()

    jobs = trp.Padded(np.tile(VALUES, 2), np.array([[3, 1, 5], [2, 4, -1]]))
    observations = {"jobs": jobs, "cue": np.ones((2, 3, 3)), "action_mask": np.tile([1, 0, 1, 1], (2, 3, 2))}
    assert_close(tf.function(run, jit_compile=True, autograph=False)(observations), run(observations))


@pytest.mark.parametrize("max_jobs", [3, 8, 40])
def test_a_pointer_picks_allowed_items_from_lists_of_any_length(pointer, max_jobs):
    env, state, seen, decisions = Dispatch(max_jobs), pointer.initial_state(1), [], []
    observation = env.reset(seed=0)[0]
    for step in range(env.length):
        *decision, state = pointer.act([observation], state, seed=step)
        seen.append(observation)
        decisions.append(decision)
        observation = env.step(decision[0][0])[0]
    actions, log_probs, _ = (np.stack(column, 1) for column in zip(*decisions))
    assert_close(pointer.unroll([seen]).distribution.log_prob(actions), log_probs)


def test_a_pointer_scores_items_by_their_content(pointer):
    observation = {"jobs": VALUES.reshape(-1, 4)[:11], "cue": np.ones(3), "action_mask": np.arange(16) != 2}
    order = np.random.default_rng(0).permutation(11)
    shuffled = {**observation, "jobs": observation["jobs"][order], "action_mask": order != 2}
    probs = pointer.unroll([[observation], [shuffled]]).distribution.probs_parameter().numpy()[:, 0]
    assert_close(probs[1, :11], probs[0, order])
    assert probs[0, 2] == 0 and not probs[:, 11:].any() and len(set(probs[0, :11])) > 5
    with pytest.raises(ValueError, match="empty at row 0"):
        pointer.act([{**observation, "jobs": []}], pointer.initial_state(1))
    with pytest.raises(ValueError, match="allows no action"):
        pointer.act([{**observation, "action_mask": np.arange(16) > 11}], pointer.initial_state(1))


def test_a_pointer_scores_items_through_the_users_encoders():
    space = spaces.Sequence(spaces.Dict(shown=ITEM, erased=ITEM))
    encoder = {"erased": keras.layers.Rescaling(0.0)}
    policy = perturbed(CORES["gru"](space, spaces.Discrete(4), pointer="", encoder=encoder))
    items = [{"shown": [1, 1], "erased": [1, 1]}, {"shown": [1, 1], "erased": [-5, 3]}]
    assert_close(policy.unroll([[items]]).distribution.probs_parameter()[0, 0, :2], np.array([0.5, 0.5]))
