"""A user's layers and optimisers do in a learner what they do in a plain Keras model."""

import os
import subprocess
import sys
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from keras import layers, optimizers, regularizers
from kit import BOX, CHOICE, LEARNERS, Counter, batch_of, learner_for, logged, tiny
from support import assert_close

import tfrnnpolicy as trp
from tfrnnpolicy._internal import framework
from tfrnnpolicy.encoders.user import UserEncoder

RNG = np.random.default_rng(0)
LENGTHS = np.array([4, 1, 3])
REAL = np.arange(4) < LENGTHS[:, None]
SEEN = RNG.normal(3, 2, (3, 4, 2)).astype("float32")
DONE = RNG.integers(3, size=(3, 4))
BATCH = {"observations": np.where(REAL[..., None], SEEN, np.nan), "actions": DONE, "seq_lens": LENGTHS}
PAIR = spaces.Box(-np.inf, np.inf, (2,))


class Summing(layers.Layer):
    """Adds a loss that grows with the number of rows."""

    def call(self, values):
        self.add_loss(0.1 * tf.reduce_sum(tf.square(values)))
        return values


def adapted():
    normalization = layers.Normalization()
    normalization.adapt(SEEN.reshape(-1, 2))
    return normalization


def frozen():
    return layers.Dense(3, trainable=False)


ENCODERS = {
    "kernel regulariser": lambda: [layers.Dense(3, kernel_regularizer=regularizers.L2(0.5))],
    "activity regulariser": lambda: [layers.Dense(3, activity_regularizer=regularizers.L2(0.5))],
    "add_loss": lambda: [layers.Dense(3), Summing()],
    "constraint": lambda: [layers.Dense(3, kernel_constraint=keras.constraints.MaxNorm(0.1))],
    "frozen": lambda: [frozen(), layers.Dense(3)],
    "adapted": lambda: [adapted(), layers.Dense(3)],
}


def by_name():
    routes = keras.optimizers.OptimizerMap(optimizers.SGD(0.3))
    routes[".*bias.*"] = optimizers.Adam(0.1)
    return optimizers.MultiOptimizer(routes)


OPTIMIZERS = {
    "adamw": lambda: optimizers.AdamW(0.05, weight_decay=0.3),
    "momentum and clipping": lambda: optimizers.SGD(0.3, momentum=0.9, global_clipnorm=0.1),
    "schedule": lambda: optimizers.RMSprop(optimizers.schedules.ExponentialDecay(0.05, 1, 0.5)),
    "accumulation": lambda: optimizers.SGD(0.3, gradient_accumulation_steps=2),
    "fixed loss scale": lambda: optimizers.SGD(0.3, loss_scale_factor=64.0),
    "loss scale wrapper": lambda: optimizers.LossScaleOptimizer(optimizers.SGD(0.3)),
    "several": by_name,
}


def assert_trains_as_keras_does(make_layers, make_optimizer, **how):
    """The plain model sees the real steps alone, as independent rows."""
    keras.utils.set_random_seed(0)
    encoder = keras.Sequential([keras.Input((2,)), *make_layers()])
    policy = trp.Policy(PAIR, spaces.Discrete(3), encoder=encoder, encoder_units=[], head_units=[])
    plain = keras.Sequential([keras.Input((2,)), *make_layers(), layers.Dense(3)])
    ours = [*encoder.weights, *policy.network.action_head.weights]
    plain.set_weights([weight.numpy() for weight in ours])
    plain.compile(make_optimizer(), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    learner = trp.BC(policy, max_gradient_norm=None)
    learner.compile(make_optimizer(), **how)
    for _ in range(3):
        plain.reset_metrics()
        assert learner.train_on_batch(BATCH)["loss"] == pytest.approx(
            plain.train_on_batch(SEEN[REAL], DONE[REAL]), 1e-4
        )
    assert_close(ours, plain.weights, 1e-4)


@pytest.mark.filterwarnings("ignore:Running without XLA")
@pytest.mark.parametrize("kind", ENCODERS)
def test_layers(kind):
    assert_trains_as_keras_does(ENCODERS[kind], lambda: optimizers.SGD(0.01))


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_optimizers(kind):
    assert_trains_as_keras_does(
        ENCODERS["kernel regulariser"], OPTIMIZERS[kind], jit_compile=kind == "loss scale wrapper"
    )


@pytest.mark.parametrize(
    "wrap",
    [optimizers.LossScaleOptimizer, lambda inner: optimizers.MultiOptimizer(optimizers.OptimizerMap(inner))],
)
def test_a_wrapped_optimizer_follows_the_schedule_and_the_clipping(wrap):
    def weights(optimizer):
        learner = trp.BC(tiny(None), max_gradient_norm=0.05)
        learner.compile(optimizer, jit_compile=False)
        learner.fit(logged([3, 2]), epochs=4, verbose=0, seed=0)
        return learner.policy.get_weights()

    assert_close(weights(wrap(optimizers.SGD(0.5))), weights(optimizers.SGD(0.5)))


@pytest.mark.parametrize("option", ["kernel_regularizer", "activity_regularizer"])
@pytest.mark.parametrize("name", LEARNERS)
@pytest.mark.slow
def test_layer_losses_count_in_every_learner_and_padding_adds_nothing(name, option):
    def loss(strength, steps):
        dense = layers.Dense(2, kernel_initializer="ones", **{option: regularizers.L2(strength)})
        learner = learner_for(name, tiny(None, encoder=dense))
        before = dense.kernel.numpy()
        return learner.train_on_batch(batch_of(logged([3]), steps))["loss"], dense.kernel.numpy() - before

    (plain, _), (short, change), (padded, _) = loss(0.0, 3), loss(100.0, 3), loss(100.0, 9)
    each = 200 if option == "kernel_regularizer" else 200 * (0 + 1 + 4) / 3
    assert short - plain == pytest.approx(each * {"SAC": 3, "IQL": 2}.get(name, 1), 1e-3)
    assert padded == pytest.approx(short) and (change < 0).all()


class Projection(layers.Layer):
    """Keeps its state outside its weights and its config."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.matrix = np.random.default_rng().normal(size=(1, 3)).astype("float32")

    def call(self, values):
        return values @ self.matrix


def looked_up():
    lookup = layers.IntegerLookup(output_mode="one_hot")
    lookup.adapt(np.array([7, 7, 2, 1]))
    return [layers.Lambda(lambda x: tf.cast(x[:, 0], tf.int64)), lookup]


def shifted():
    normalization = layers.Normalization()
    normalization.adapt(np.array([[5.0], [9.0]]))
    return [normalization, layers.Dense(3)]


def encoders_of(learner):
    return [layer.layer for layer in framework.sublayers(learner) if isinstance(layer, UserEncoder)]


def assert_copies_agree(learner, encoder, count):
    probe = tf.constant([[1.0], [2.0], [7.0]])
    found = [copy(probe) for copy in encoders_of(learner)]
    assert len(found) == count
    assert_close(found, [encoder(probe)] * count)


@pytest.mark.parametrize("make", [lambda: [frozen()], shifted, looked_up, lambda: [Projection()]])
@pytest.mark.parametrize(("name", "count"), [("SAC", 6), ("R2D2", 4)])
def test_every_copy_of_an_encoder_computes_what_the_original_does(name, count, make):
    encoder = keras.Sequential(make())
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*does not compute")
        assert_copies_agree(
            learner_for(name, tiny(None, encoder=encoder, shared_memory=False)), encoder, count
        )


def test_copies_follow_an_encoder_that_is_loaded_frozen_and_adapted_later():
    normalization, dense = layers.Normalization(), layers.Dense(3)
    encoder = keras.Sequential([normalization, dense])
    learner = learner_for("SAC", tiny(None, encoder=encoder, shared_memory=False))
    before = learner.policy.act([[2.0]], learner.policy.initial_state(1)).value
    dense.set_weights([np.ones((1, 3)), np.ones(3)])
    dense.trainable = False
    normalization.adapt(np.array([[5.0], [9.0]]))
    learner.train_on_batch(batch_of(logged([3])))
    assert_copies_agree(learner, encoder, 6)
    after = learner.policy.act([[2.0]], learner.policy.initial_state(1)).value
    assert after != before and after == pytest.approx(
        learner.policy.unroll([[[2.0]]]).value.numpy()[0], abs=1e-5
    )


def test_a_copy_that_differs_is_named():
    class Closure(layers.Layer):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            factor = np.random.default_rng().normal()
            self.scale = lambda values: factor * values

        def call(self, values):
            return self.scale(values)

    with pytest.warns(UserWarning, match="does not compute what the original does"):
        tiny(None, encoder=Closure(), shared_memory=False)


def test_a_checkpoint_brings_back_what_a_layer_derives_from_its_weights(tmp_path):
    def run(values):
        normalization = layers.Normalization()
        normalization.adapt(np.array(values))
        learner = learner_for("BC", tiny(None, encoder=normalization))
        learner.fit(logged([3]), epochs=1, checkpoint_dir=tmp_path, verbose=0, seed=0)
        return learner.policy.unroll([[[2.0]]]).value

    assert_close(run([[5.0], [9.0]]), run([[-1.0], [0.0]]))


def test_freezing_takes_effect_and_thawing_asks_for_compile():
    dense = layers.Dense(2)
    learner, batch = learner_for("BC", tiny(None, encoder=dense), "graph"), batch_of(logged([3]))
    learner.train_on_batch(batch)
    dense.trainable, before = False, dense.kernel.numpy()
    learner.train_on_batch(batch)
    assert np.array_equal(dense.kernel.numpy(), before)
    learner.compile(jit_compile=False)
    learner.train_on_batch(batch)
    dense.trainable = True
    with pytest.raises(ValueError, match="Call `compile` again"):
        learner.train_on_batch(batch)


class Centring(layers.Layer):
    def call(self, values):
        return 9 * (values - tf.reduce_mean(values, 0))


class Counting(layers.Layer):
    def build(self, _):
        self.calls = self.add_weight((), "zeros", trainable=False)

    def call(self, values):
        self.calls.assign_add(1)
        return values


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (layers.BatchNormalization, "Use LayerNormalization"),
        (layers.Normalization, "Call its `adapt` first"),
        (lambda: layers.Dropout(0.5), "adds no noise here"),
        (Counting, "keeps a state from call to call"),
        (Centring, "mixes the rows"),
    ],
)
def test_what_a_layer_cannot_do_here_is_said(layer, message):
    with pytest.warns(UserWarning, match=message):
        learner_for("BC", tiny(None, encoder=layer())).fit(logged([3]), epochs=1, verbose=0)


def test_a_loss_that_a_core_adds_is_named():
    core = layers.SimpleRNNCell(4, activity_regularizer=regularizers.L2(1.0))
    with pytest.warns(UserWarning, match="that loss is left out"):
        learner_for("BC", trp.Policy(BOX, CHOICE, core)).train_on_batch(batch_of(logged([3])))


def test_ordinary_layers_draw_no_warning():
    encoder = keras.Sequential([layers.Dense(3), layers.LayerNormalization()])
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        learner_for("SAC", tiny(None, encoder=encoder)).fit(logged([3]), epochs=1, verbose=0)


@pytest.mark.parametrize("on_env", [False, True])
def test_backup_and_restore_goes_on_where_it_stopped(on_env, tmp_path):
    def run(stop):
        def note(epoch, _):
            if epoch == stop:
                raise KeyboardInterrupt
            epochs.append(epoch)

        epochs, learner = [], learner_for("PPO" if on_env else "BC", tiny(None))
        callbacks = [
            keras.callbacks.BackupAndRestore(tmp_path / "backup"),
            keras.callbacks.LambdaCallback(on_epoch_begin=note),
        ]
        learner.fit(
            *((Counter(), 32) if on_env else (logged([3]),)), epochs=4, callbacks=callbacks, verbose=0
        )
        return epochs, learner.optimizer.iterations.numpy()

    with pytest.raises(KeyboardInterrupt):
        run(3)
    assert run(None) == ([3], 4)


def test_validation_sees_the_averaged_weights_that_a_callback_swaps_in():
    def validated(*callbacks):
        learner = trp.BC(tiny(None))
        learner.compile(optimizers.SGD(1.0, use_ema=True, ema_momentum=0.5), run_eagerly=True)
        history = learner.fit(
            logged([5]), epochs=3, validation_data=logged([5]), callbacks=callbacks, verbose=0, seed=0
        )
        return history.history["val_loss"][-1], learner.evaluate(logged([5]))["loss"]

    (swapped, averaged), (plain, _) = validated(keras.callbacks.SwapEMAWeights()), validated()
    assert swapped == pytest.approx(averaged) and swapped != pytest.approx(plain, 1e-5)


@pytest.mark.parametrize("variable", [tf.Variable, keras.Variable])
def test_distributions_read_variables_lazily(variable):
    first, second = variable(np.float32([0.0, 1.0])), variable(np.float32([1.0, 2.0]))
    cases = [
        (trp.distributions.Categorical(first), 1, [first]),
        (trp.distributions.DiagonalNormal(first, second), [0.5, 0.5], [first, second]),
        (trp.distributions.SquashedNormal(first, second), [0.5, 0.5], [first, second]),
    ]
    for distribution, value, sources in cases:
        with tf.GradientTape() as tape:
            before = distribution.log_prob(value)
        assert all(np.abs(gradient).sum() > 0 for gradient in tape.gradient(before, sources))
        first.assign_add([1.0, 0.0])
        assert distribution.log_prob(value) != before


def test_sharded_weights_are_refused_with_the_reason(tmp_path):
    with pytest.raises(ValueError, match="`max_shard_size` is not supported, since"):
        tiny(None).save_weights(tmp_path / "policy.weights.json", max_shard_size=0.1)


@pytest.mark.slow
def test_another_backend_is_named():
    script = "import tfrnnpolicy as trp; trp.LSTMPolicy.from_env('CartPole-v1')"
    done = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | {"KERAS_BACKEND": "jax"},
        capture_output=True,
        text=True,
    )
    assert "KERAS_BACKEND=tensorflow" in done.stderr.splitlines()[-1]
