"""`policy.fit` honours each argument as a plain Keras model does, or refuses it."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from kit import BOX, CHOICE, same, tiny
from support import assert_close, perturbed

import tfrnnpolicy as trp

X, Y = np.ones((10, 4, 1), "float32"), (np.arange(40).reshape(10, 4) % 10 == 0).astype(int)


def compiled(policy, optimizer=None, **options):
    policy.compile(optimizer or keras.optimizers.Adam(0.05), jit_compile=False, **options)
    return policy


@pytest.mark.parametrize("as_dataset", [False, True])
def test_class_weight_weighs_each_step_by_its_action(as_dataset):
    policy = compiled(tiny(None))
    data = [tf.data.Dataset.from_tensors((X, Y)).repeat(10)] if as_dataset else [X, Y, 10]
    policy.fit(*data, epochs=8 if as_dataset else 80, class_weight={0: 1, 1: 9}, verbose=0)
    assert abs(policy.unroll(X).distribution.probs_parameter()[0, 0, 1] - 0.5) < 0.05
    weighted = policy.evaluate(X, Y, sample_weight=np.full(10, 2.0), verbose=0)
    assert_close(policy.fit(X, Y, sample_weight=np.full(10, 2.0), verbose=0).history["loss"][0], weighted)


def test_class_weight_leaves_the_validation_split_unweighted():
    policy = compiled(tiny(None))
    history = policy.fit(X, Y, class_weight={1: 9}, validation_split=0.5, verbose=0).history
    assert_close(history["val_loss"][0], policy.evaluate(X[5:], Y[5:], verbose=0))


def test_class_weight_is_refused_where_it_has_no_meaning():
    with pytest.raises(ValueError, match="needs a Discrete action"):
        compiled(trp.Policy(BOX, BOX)).fit(X, X, class_weight={0: 2})
    with pytest.raises(ValueError, match=r"has the keys \[2\]"):
        compiled(tiny(None)).fit(X, Y, class_weight={2: 2})


def test_lists_of_episodes_work_wherever_arrays_do():
    lengths = [4, 2, 3]
    x, y = ([row[:length] for row, length in zip(data, lengths)] for data in (X, Y))
    padded = {"observations": X[:3], "seq_lens": lengths}
    policy = compiled(perturbed(tiny()), keras.optimizers.SGD(0.0))
    history = policy.fit({"observations": x}, y, validation_data=(x, y), verbose=0).history
    assert_close([*history["loss"], *history["val_loss"]], [policy.evaluate(padded, Y[:3], verbose=0)] * 2)
    nested = compiled(trp.Policy(spaces.Dict(a=BOX), CHOICE, seed=0))
    expected = nested.evaluate({"observations": {"a": X[:3]}, "seq_lens": lengths}, Y[:3], verbose=0)
    assert_close(nested.evaluate({"a": x}, y, verbose=0), expected)


def test_muon_trains_an_embedding():
    policy = trp.Policy(spaces.Discrete(20), CHOICE, encoder=keras.layers.Embedding(20, 16), seed=0)
    losses = compiled(policy, trp.Muon(0.02)).fit(3 * Y, Y, epochs=30, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 2


@pytest.mark.skipif(not hasattr(keras.optimizers, "MultiOptimizer"), reason="this Keras has none")
def test_a_multi_optimizer_trains_each_part_at_its_own_rate():
    policy = perturbed(tiny())
    head = set(map(id, policy.network.action_head.weights))
    moving, still = keras.optimizers.SGD(0.1), keras.optimizers.SGD(0.0)
    optimizer = keras.optimizers.MultiOptimizer(lambda variable: moving if id(variable) in head else still)
    before = [part.get_weights() for part in (policy.core, policy.network.action_head)]
    compiled(policy, optimizer).fit(X, Y, verbose=0)
    assert same(before[0], policy.core.get_weights())
    assert not same(before[1], policy.network.action_head.get_weights())


def test_a_first_step_that_goes_on_from_a_state_does_not_see_its_own_label():
    policy = perturbed(tiny(previous_action=True))
    x = {"observations": X[:2], "state": np.asarray(policy.initial_state(2))}
    first_steps = policy.unroll_episodes(x, np.array([[0] * 4, [1] * 4])).distribution.logits[:, 0]
    assert_close(first_steps[0], first_steps[1])


def test_weights_count_when_the_actions_come_in_x():
    seen, actions = np.zeros((2, 3, 1), "float32"), np.array([[0, 1, 1], [0, 0, 0]])
    policy = trp.Policy(spaces.Box(-1, 1, (1,)), spaces.Discrete(2), units=4, seed=0)
    policy.compile(keras.optimizers.SGD(0.0), jit_compile=False)
    x, expected = {"observations": seen, "actions": actions}, np.log(2) * (4 + 2 * 9) / 6
    for data in (x, tf.data.Dataset.from_tensors(x)):
        assert policy.fit(data, class_weight={1: 9}, verbose=0).history["loss"] == pytest.approx(
            [expected], 1e-2
        )
    assert policy.evaluate(x, sample_weight=1.0 + 8 * actions, verbose=0) == pytest.approx(expected, 1e-2)
