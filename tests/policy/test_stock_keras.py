"""A policy under Keras' own `fit`, in functional models, with stock cells and with users' heads."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from keras import layers
from kit import BOX, CHOICE, LEARNERS, batch_of, learner_for, logged, tiny
from support import assert_close, perturbed

import tfrnnpolicy as trp
from tfrnnpolicy.envs import Dispatch

RNG = np.random.default_rng(0)
LENGTHS = np.array([4, 1, 3, 2])
REAL = np.arange(4) < LENGTHS[:, None]
SEEN = RNG.normal(5, 2, (4, 4, 1)).astype("float32")
DONE = RNG.integers(2, size=(4, 4))
X = {"observations": np.where(REAL[..., None], SEEN, np.nan), "seq_lens": LENGTHS}
Y = np.where(REAL, DONE, -1)
EPISODES = trp.Episodes.from_arrays(
    SEEN[REAL], DONE[REAL], np.zeros(10), np.isin(range(10), np.cumsum(LENGTHS) - 1), action_space=CHOICE
)
FORMS = {
    "padded": lambda: (X, Y),
    "ragged": lambda: (
        tf.RaggedTensor.from_tensor(SEEN, LENGTHS),
        tf.RaggedTensor.from_tensor(DONE, LENGTHS),
    ),
    "lists": lambda: tuple([row[:n].tolist() for row, n in zip(array, LENGTHS)] for array in (SEEN, DONE)),
    "dataset": lambda: (tf.data.Dataset.from_tensor_slices((X, Y)).batch(4), None),
    "episodes": lambda: (EPISODES.to_dataset(shuffle=False), None),
}


@pytest.mark.filterwarnings("ignore:.*shuffle")
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.slow
def test_stock_fit_is_behaviour_cloning(form):
    policy, twin = (perturbed(tiny("linear", previous_action=True)) for _ in range(2))
    learner = trp.BC(twin, max_gradient_norm=None, learning_rate_schedule="constant")
    learner.compile(keras.optimizers.SGD(0.1), run_eagerly=True)
    policy.compile(keras.optimizers.SGD(0.1))
    found = policy.fit(*FORMS[form](), epochs=2, verbose=0).history["loss"]
    assert_close(found, learner.fit(EPISODES, epochs=2, verbose=0).history["loss"])
    assert_close(policy.get_weights(), twin.get_weights(), 1e-4)
    assert policy.evaluate(*FORMS[form](), verbose=0) == pytest.approx(
        learner.evaluate(EPISODES)["loss"], 1e-4
    )


@pytest.mark.parametrize("form", ["padded", "ragged", "lists"])
def test_predict_gives_what_an_actor_does(form):
    policy = tiny("transformer")
    policy.adapt(EPISODES)
    found, actor = policy.predict(FORMS[form]()[0], batch_size=2, verbose=0), trp.Actor(policy)
    assert found.shape == (4, 4) and found.dtype == np.int64 and len(set(found[REAL])) == 2
    for row, length in enumerate(LENGTHS):
        actor.reset()
        assert found[row, :length].tolist() == [actor(seen) for seen in SEEN[row, :length]]


@pytest.mark.parametrize(
    "loss",
    [None, "sparse_categorical_crossentropy", keras.losses.SparseCategoricalCrossentropy(from_logits=True)],
)
def test_a_stock_loss_and_metrics_see_only_real_steps(loss):
    policy = perturbed(trp.GRUPolicy(BOX, spaces.Discrete(2, start=5), units=4, seed=0))
    policy.compile("adam", loss, metrics=["accuracy"])
    distribution = policy.unroll(SEEN).distribution
    expected = {
        "loss": -distribution.log_prob(DONE + 5).numpy()[REAL].mean(),
        "accuracy": (distribution.mode().numpy() == DONE + 5)[REAL].mean(),
    }
    assert_close(policy.evaluate(X, Y + 5, batch_size=4, return_dict=True, verbose=0), expected)


@pytest.mark.slow
def test_a_users_loss_on_continuous_actions_with_sample_weights(tmp_path):
    policy = perturbed(trp.GRUPolicy(BOX, spaces.Box(-1, 1, (1,)), units=4, seed=0))
    policy.compile("adam", "mse", metrics=["mae"])
    wanted, weights = np.tanh(SEEN - 5), np.array([1.0, 0.0, 2.0, 1.0])
    errors = policy.predict(X, verbose=0) - wanted
    found = policy.evaluate(X, wanted, sample_weight=weights, return_dict=True, verbose=0)
    assert_close(
        found,
        {"loss": (weights[:, None] * errors[..., 0] ** 2)[REAL].mean(), "mae": np.abs(errors[REAL]).mean()},
    )
    first, last = policy.fit(X, wanted, epochs=20, verbose=0).history["loss"][::19]
    policy.save(tmp_path / "policy.keras")
    loaded = keras.saving.load_model(tmp_path / "policy.keras")
    assert last < first and loaded.evaluate(X, wanted, verbose=0) == pytest.approx(
        policy.evaluate(X, wanted, verbose=0)
    )
    assert np.isfinite(policy.train_on_batch(X, wanted)).all() and policy.predict_on_batch(X).shape == (
        4,
        4,
        1,
    )


def test_structured_spaces_go_through_stock_fit():
    policy = tiny("gru", Dispatch(4), pointer="jobs")
    dataset = trp.record(policy, lambda: Dispatch(4), 4, greedy=False, seed=0).to_dataset(shuffle=False)
    policy.compile("adam", metrics=["accuracy"])
    assert np.isfinite(policy.fit(dataset, shuffle=False, verbose=0).history["loss"]).all()
    assert policy.predict(dataset, verbose=0).shape[0] == 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda policy: policy.fit(X), "`y` is missing"),
        (lambda policy: policy.fit(X, Y[:, :3]), "leading axes"),
        (lambda policy: policy.fit(X["observations"], DONE), "holds nan at row 1, step 1"),
        (lambda policy: policy.fit(X, Y + 1), "holds 2 at row"),
        (lambda policy: policy.fit(EPISODES), r"`BC\(policy\)`"),
        (lambda policy: policy.evaluate("CartPole-v1"), r"`trp.evaluate\(policy, env\)`"),
        (lambda policy: policy.quantize("int8"), "format='litert'"),
        (lambda policy: tiny(None).fit(X, Y), r"Call `policy.compile"),
    ],
)
def test_a_wrong_call_names_the_right_one(call, message):
    policy = tiny(None)
    policy.compile("adam")
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        call(policy)


def test_a_policy_in_a_functional_model_behind_masking(tmp_path):
    policy, steps = perturbed(tiny("gru")), keras.Input((None, 1))
    outputs = policy(layers.Masking(-9.0)(steps))
    model = keras.Model(steps, {"chosen": outputs.prediction, "guess": layers.Dense(1)(outputs.features)})
    padded = np.where(REAL[..., None], SEEN, -9)
    expected = policy.unroll(SEEN, LENGTHS)
    assert_close(keras.Model(steps, outputs.state)(padded), expected.state)
    model.compile(
        "sgd",
        {"chosen": "sparse_categorical_crossentropy", "guess": "mse"},
        loss_weights={"chosen": 1, "guess": 0},
    )
    before = policy.get_weights()
    loss = model.fit(padded, {"chosen": DONE, "guess": SEEN}, verbose=0).history["loss"]
    assert loss == pytest.approx([-expected.distribution.log_prob(DONE).numpy()[REAL].mean()], 1e-4)
    assert not np.array_equal(before[-5], policy.get_weights()[-5]) or not np.array_equal(
        before[6], policy.get_weights()[6]
    )
    model.save(tmp_path / "model.keras")
    assert_close(keras.saving.load_model(tmp_path / "model.keras")(padded), model(padded))


@pytest.mark.filterwarnings("ignore:.*does not support masking")
@pytest.mark.parametrize("functional", [True, False])
def test_a_core_behind_masking_is_keras_lstm(functional, tmp_path):
    core, stock, steps = trp.cores.LSTM(3), layers.LSTM(3, return_sequences=True), keras.Input((None, 1))
    if functional:
        model = keras.Model(steps, core(layers.Masking(-9.0)(steps)))
    else:
        model = keras.Sequential([steps, layers.Masking(-9.0), core])
    plain = keras.Sequential([steps, layers.Masking(-9.0), stock])
    stock.set_weights(core.get_weights())
    holes = np.array([[1, 0, 1, 1], [0, 1, 1, 0], [1, 1, 0, 0], [1, 1, 1, 1]], bool)
    padded = np.where(holes[..., None], SEEN, -9)
    model.compile("sgd", "mse")
    # Keras' own LSTM drops the mask in some versions, so weights keep the padding out of its loss.
    plain.compile("sgd", keras.losses.MeanSquaredError("mean_with_sample_weight"))
    found = model.fit(padded, np.ones((4, 4, 3)), epochs=2, verbose=0)
    expected = plain.fit(padded, np.ones((4, 4, 3)), sample_weight=holes * 1.0, epochs=2, verbose=0)
    assert_close(found.history, expected.history)
    model.save(tmp_path / "model.keras")
    assert_close(
        keras.saving.load_model(tmp_path / "model.keras")(padded).numpy()[holes], plain(padded).numpy()[holes]
    )


CELLS = {
    "lstm": lambda: layers.LSTMCell(3),
    "gru": lambda: layers.GRUCell(3),
    "simple": lambda: layers.SimpleRNNCell(3),
    "stacked": lambda: layers.StackedRNNCells([layers.GRUCell(2), layers.LSTMCell(3)]),
}


@pytest.mark.parametrize("kind", CELLS)
@pytest.mark.slow
def test_a_stock_cell_is_a_core(kind, tmp_path):
    cell = CELLS[kind]()
    policy = trp.Policy(BOX, CHOICE, cell, encoder_units=[], shortcut=False, normalize_observations=False)
    expected = layers.RNN(cell, return_sequences=True)(SEEN, mask=REAL)
    outputs = policy.unroll(X["observations"], LENGTHS)
    assert len(outputs) == 4
    assert_close(outputs.features.numpy()[REAL], expected.numpy()[REAL])
    before = cell.get_weights()
    learner_for("SAC", policy, "graph" if kind == "stacked" else "eager").train_on_batch(
        batch_of(logged([3]))
    )
    learner_for("BC", policy, "xla" if kind == "lstm" else "eager").train_on_batch(batch_of(logged([3])))
    assert not np.array_equal(before[0], cell.get_weights()[0])
    policy.save(tmp_path / "policy.keras")
    assert_close(
        keras.saving.load_model(tmp_path / "policy.keras")(SEEN).value, policy(SEEN, training=True).value
    )
    if kind == "lstm":
        assert trp.Actor(policy.export(tmp_path / "export", "litert"))([5.0]) == trp.Actor(policy)([5.0])


def test_the_pointer_is_an_ordinary_head():
    by_name, by_head = (
        tiny("gru", Dispatch(4), **how)
        for how in ({"pointer": "jobs"}, {"action_head": trp.heads.Pointer("jobs")})
    )
    assert_close(by_name.get_weights(), by_head.get_weights(), 0)
    with pytest.raises(ValueError, match="both were given"):
        tiny("gru", Dispatch(4), pointer="jobs", action_head=trp.heads.Independent())


def test_a_deviation_that_depends_on_the_state_learns_the_noise():
    seen = RNG.choice([-1.0, 1.0], (512, 1))
    actions = np.where(seen > 0, 1.0, 0.1) * RNG.normal(size=(512, 1))
    episodes = trp.Episodes.from_arrays(seen, actions, np.zeros(512), np.ones(512, bool), action_space=BOX)
    policy = trp.Policy(
        BOX, BOX, units=8, action_head=trp.heads.Independent(state_dependent_deviation=True), seed=0
    )
    learner_for("BC", policy, "graph", learning_rate=0.03).fit(episodes, epochs=15, verbose=0, seed=0)
    assert policy.unroll([[[-1.0], [1.0]]]).distribution.stddev().numpy().ravel() == pytest.approx(
        [0.1, 1], 0.2
    )


class Plain(trp.heads.Head):
    def __init__(self, make=trp.distributions.Categorical, **kwargs):
        super().__init__(**kwargs)
        self.make = make

    def create(self, spec):
        self.logits = layers.Dense(int(spec.action_space.n))

    def distribution(self, features, action_mask):
        return self.make(self.logits(features.values), action_mask)

    def get_config(self):
        return {"name": self.name}


@pytest.mark.parametrize("name", LEARNERS)
def test_a_users_head_trains_in_every_learner(name):
    head = Plain()
    learner = learner_for(name, tiny(None, action_head=head, masked_actions=True))
    before = head.get_weights()
    learner.train_on_batch(batch_of(logged([5], masked=True)))
    assert not np.array_equal(before[1], head.get_weights()[1])


class Unsummed(trp.distributions.Categorical):
    def entropy(self):
        return self.probs_parameter()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda logits, mask: logits, "expected an `ActionDistribution`"),
        (
            lambda logits, mask: trp.distributions.Categorical(logits[:, 0]),
            r"batch shape \(2,\): expected \[B, T\]",
        ),
        (lambda logits, mask: trp.distributions.Categorical(logits), "which its own mask.*forbids"),
        (
            lambda logits, mask: trp.distributions.Categorical(logits, mask, start=3),
            "expected a member of Discrete",
        ),
        (Unsummed, r"`entropy` has shape \(2, 3, 2\)"),
    ],
)
def test_a_head_that_breaks_the_contract_is_named(make, message):
    with pytest.raises(ValueError, match=f"The head Plain breaks the contract.*{message}"):
        tiny(None, action_head=Plain(make), masked_actions=True)
