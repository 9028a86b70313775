"""Padding changes nothing in any learner, and every form of a batch trains alike."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from kit import (
    BOX,
    CHOICE,
    LEARNERS,
    OFFLINE,
    batch_of,
    fix_outputs,
    learner_for,
    logged,
    restore,
    same,
    snapshot,
    tiny,
    updater_of,
    watch,
)
from support import CORES, assert_close, perturbed

import tfrnnpolicy as trp

HISTORY = {"masked_actions": True, "previous_action": True, "previous_reward": True}


def fills(lengths=(4, 1)):
    """One batch with every padded field set to 0, then 1e30, then NaN, and padded action masks all false."""
    batch = batch_of(logged(lengths, masked=True))
    padded, lengths = ~batch.pop("mask"), batch.pop("seq_lens")
    del batch["loss_mask"]
    for fill in (0, 1e30, np.nan):
        filled = {name: value.astype("float32") for name, value in batch.items()}
        for name, value in filled.items():
            value[padded] = 0 if name == "action_mask" else fill
        yield {**filled, "seq_lens": lengths}


def assert_alike(learner, inputs, train):
    """Training from one start on each input gives the same logs, weights, statistics and optimiser state."""
    start, results = snapshot(learner), []
    for given in inputs:
        restore(learner, start)
        results.append((train(given), snapshot(learner)))
        assert_close(results[-1], results[0], 1e-5)
    assert not same(start, results[0][1])


def fit(learner, batch):
    dataset = tf.data.Dataset.from_tensors(batch)
    return learner.fit(dataset, epochs=1, validation_data=dataset, verbose=0, seed=0).history


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("name", LEARNERS)
def test_fills_change_no_update(name, core):
    learner = learner_for(name, perturbed(tiny(core, **HISTORY)))
    assert_alike(learner, fills(), learner.train_on_batch)


@pytest.mark.parametrize("name", OFFLINE)
def test_fills_change_no_statistic_or_validation_log(name):
    learner = learner_for(name, perturbed(tiny(None, **HISTORY)))
    assert_alike(learner, fills(), lambda batch: fit(learner, batch))


def test_fills_change_nothing_under_xla():
    learner = learner_for("MARWIL", perturbed(tiny("gru", **HISTORY, encoder_units=[], head_units=[])), "xla")
    assert_alike(learner, fills(), learner.train_on_batch)


@pytest.mark.parametrize("name", LEARNERS)
def test_an_empty_row_and_more_padding_add_nothing(name):
    learner, batch = learner_for(name, perturbed(tiny())), batch_of(logged([3]), 20)
    wider = {key: np.concatenate([value, np.zeros_like(value)]) for key, value in batch.items()}
    assert_close(learner.test_on_batch(wider), learner.test_on_batch(batch_of(logged([3]))))


def test_logged_means_weigh_real_steps_alike():
    policy, batch = tiny(None), batch_of(logged([3, 1]))
    fix_outputs(policy.network, [0, 0], 0)
    batch["value_targets"] = batch["rewards"] = np.sqrt([[2, 4, 6], [12, 0, 0]], dtype="float32")
    assert learner_for("PPO", policy).test_on_batch(batch)["value_loss"] == pytest.approx(3)
    learner = learner_for("MARWIL", policy, discount=0, learning_rate=0)
    learner.optimizer.iterations.assign(1)  # so that rewards keep their scale
    rows = tf.data.Dataset.from_tensor_slices(batch).batch(1)
    assert learner.fit(rows, epochs=1, verbose=0).history["value_loss"] == pytest.approx([3])


def test_statistics_count_real_steps_once():
    learner = learner_for("BC")
    learner.fit(logged([5, 2]).to_dataset(2, 4, 2, lookahead=1), epochs=1, verbose=0)
    (moments,) = learner.policy.network.normalizer.moments
    assert_close([moments.count, moments.mean, moments.variance], [7.0, np.array([3.0]), np.array([4.0])])


def test_a_real_zero_observation_counts():
    learner, batch = learner_for("BC", perturbed(tiny())), batch_of(logged([3]))
    batch["observations"][0, 1] = 0
    expected = -learner.policy.unroll(batch["observations"]).distribution.log_prob(batch["actions"]).numpy()
    assert learner.test_on_batch(batch)["loss"] == pytest.approx(expected.mean(), 1e-5)


@pytest.mark.parametrize("name", OFFLINE)
def test_a_log_trains_alike_padded_to_5_and_to_20(name):
    learner, episodes = learner_for(name, perturbed(tiny())), logged([5, 2])

    def train(steps):
        return learner.fit(episodes, epochs=1, sequence_length=steps, verbose=0, seed=0).history

    assert_alike(learner, [5, 20], train)


def test_marwil_at_beta_0_is_cloning():
    policy, batch = perturbed(tiny()), batch_of(logged([5, 2]))
    found = learner_for("MARWIL", policy, beta=0).test_on_batch(batch)["policy_loss"]
    assert found == pytest.approx(learner_for("BC", policy).test_on_batch(batch)["loss"])


class Share(keras.layers.Layer):
    """Divides by the number of allowed actions, which a zero observation would make NaN."""

    def call(self, observation):
        return observation["x"] / tf.reduce_sum(observation["action_mask"], -1, keepdims=True)


def test_a_users_encoder_never_sees_zeros():
    space = spaces.Dict(x=BOX, action_mask=spaces.MultiBinary(2))
    learner = learner_for("SAC", CORES["gru"](space, CHOICE, encoder=Share()))
    batches = [{**batch, "observations": {"x": batch["observations"]}} for batch in fills()]
    assert_alike(learner, batches[::2], learner.train_on_batch)


def test_burn_in_warms_the_memory_and_takes_no_gradient():
    # Only burn-in steps observe 0, so only they could train that row of the embedding.
    table = keras.layers.Embedding(2, 4, embeddings_initializer=keras.initializers.RandomNormal(0, 1, seed=0))
    learner = learner_for("BC", perturbed(CORES["gru"](CHOICE, CHOICE, encoder=table)))
    seen = np.array([[0, 0, 1, 1], [0, 1, 1, 1], [1, 1, 1, 1]])
    batch, before = {"observations": seen, "actions": seen, "loss_mask": seen}, table.embeddings.numpy()
    batch["burn_in_steps"] = (seen == 0).sum(1)
    expected = -learner.policy.unroll(seen).distribution.log_prob(seen).numpy()[seen > 0].mean()
    assert learner.train_on_batch(batch)["loss"] == pytest.approx(expected, 1e-5)
    assert (table.embeddings.numpy() != before).any(1).tolist() == [False, True]


def test_nested_ragged_and_padded_lists_train_alike():
    space = spaces.Sequence(spaces.Box(-9, 9, (2,)), stack=True)
    learner = learner_for("BC", perturbed(CORES["gru"](space, CHOICE)))
    lists = [[[[1.0, 2.0], [3.0, 4.0]], []], [[[5.0, 6.0]]]]
    ragged, rest = tf.ragged.constant(lists, ragged_rank=2), {"actions": np.array([[0, 1], [1, 0]])}
    padded = trp.Padded(ragged.to_tensor(np.nan), np.array([[2, 0], [1, 0]]))
    batches = [
        {"observations": ragged, **rest},
        {"observations": padded, "seq_lens": np.array([2, 1]), **rest},
    ]
    assert_alike(learner, batches, lambda batch: fit(learner, batch))
    assert_alike(learner, [*batches, {"observations": lists, **rest}], learner.train_on_batch)


def test_batches_of_changing_sizes_are_all_consumed():
    learner = learner_for("BC", CORES["gru"](spaces.Sequence(BOX, stack=True), CHOICE), "graph")
    signature = {"observations": tf.TensorSpec([2, None, None, 1]), "actions": tf.TensorSpec([2, None])}

    def batches():
        for steps, items in [(4, 2), (4, 2), (7, 5)]:
            yield {"observations": np.ones((2, steps, items, 1)), "actions": np.ones((2, steps))}

    calls = watch(learner)
    learner.fit(tf.data.Dataset.from_generator(batches, output_signature=signature), epochs=1, verbose=0)
    assert [windows["loss_mask"].sum() for windows, *_ in calls] == [8, 8, 14]
    assert learner.optimizer.iterations.numpy() == 3 and len(updater_of(learner).compiled_updates.traces) == 2
