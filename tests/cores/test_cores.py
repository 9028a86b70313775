"""The built-in cores against Keras' layers and plain NumPy loops."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from support import CORES, assert_close, perturbed

from tfrnnpolicy import GRUPolicy, cores

RNG = np.random.default_rng(0)
INPUTS = RNG.normal(size=(2, 11, 3)).astype("float32")
WEIGHTING = RNG.normal(size=(2, 11, 4)).astype("float32")
MASK = np.array([[1] * 11, [1, 0, 1, 1, 0, 0, 1, 1, 1, 1, 0]], bool)
FIRST = np.arange(11) == np.array([[7], [3]])


def built(core):
    keras.utils.set_random_seed(0)
    core(INPUTS, core.initial_state(2), tf.constant(FIRST), tf.constant(MASK))
    return perturbed(core)


def with_gradients(function, weights):
    inputs = tf.constant(INPUTS)
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        outputs = tf.where(MASK[..., None], function(inputs), 0.0)
        loss = tf.reduce_sum(outputs * WEIGHTING)
    return outputs, tape.gradient(loss, [inputs, *weights])


@pytest.mark.filterwarnings("ignore:.*does not support masking")  # Keras says so of its own layers
@pytest.mark.parametrize("num_layers", [1, 2])
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_gated_cores_equal_keras(kind, num_layers):
    core = built(getattr(cores, kind)(4, num_layers))
    layers = [getattr(keras.layers, kind)(4, return_sequences=True) for _ in range(num_layers)]
    for index, layer in enumerate(layers):
        layer.build((2, 11, 4 if index else 3))
        layer.set_weights(core.get_weights()[3 * index : 3 * index + 3])
    mask = tf.constant(MASK)

    def theirs(values):
        for layer in layers:
            values = layer(values, mask=mask)
        return values

    assert_close(
        with_gradients(lambda x: core(x, core.initial_state(2), mask & False, mask)[0], core.weights),
        with_gradients(theirs, [weight for layer in layers for weight in layer.weights]),
    )


@pytest.mark.parametrize(("horizon", "lifetimes"), [(2, [2, 2, 2]), (200, [2, 20, 200])])
def test_a_new_gru_forgets_over_the_lifetimes_of_its_horizon(horizon, lifetimes):
    saved = GRUPolicy(spaces.Box(-1, 1, (1,)), spaces.Discrete(2), units=3, horizon=horizon).get_config()
    core = GRUPolicy.from_config(saved).core
    core.recurrent_kernels[0].assign(np.zeros((3, 9)))
    silence, real = tf.zeros([1, 5, core.kernels[0].shape[0]]), tf.ones([1, 5], bool)
    outputs, _ = core(silence, ((tf.ones([1, 3]),),), ~real, real)
    assert_close(outputs[0, -1], (1 - 1 / np.array(lifetimes)) ** 5)


def dense(read, layer, x):
    return x @ read(layer.kernel) + read(layer.bias)


def norm(x):
    return x / np.sqrt(np.mean(x**2) + 0.1)


def feed_forward(read, block, x):
    hidden = np.maximum(dense(read, block.feed_forward.expand, norm(x)), 0)
    return x + dense(read, block.feed_forward.contract, hidden)


def transformer_step(read, core, inputs, first, memories):
    x = dense(read, core.embed, inputs) + first * read(core.start)
    size = core.units // core.num_heads
    for index, block in enumerate(core.blocks):
        seen = memories[index] = [*memories.get(index, []), dense(read, block.key_value, norm(x))]
        keys, values = np.reshape(seen[-core.memory :], (-1, 2, core.num_heads, size)).transpose(1, 2, 0, 3)
        attended = []
        for head, query in enumerate(dense(read, block.query, norm(x)).reshape(-1, size) / size**0.5):
            by_age = 8 * read(block.age_bias)[head, 0]
            weights = np.exp(keys[head] @ query + by_age[-len(keys[head]) :])
            attended.extend(weights @ values[head] / weights.sum())
        x = feed_forward(read, block, x + dense(read, block.mix, np.array(attended)))
    return norm(x)


def linear_step(read, core, inputs, first, memories):
    x = dense(read, core.embed, inputs) + first * read(core.start)
    for index, block in enumerate(core.blocks):
        angle = np.pad(read(block.angle) + 2 * np.arctan(0.3 * dense(read, block.turn, norm(x))), (0, 2))
        gate, written = dense(read, block.gate, norm(x)), dense(read, block.write, norm(x))
        rate = np.exp(read(block.log_rate)) / (1 + np.exp(-gate))
        kept = np.exp(-rate + 1j * angle) * memories.get(index, 0)
        h = memories[index] = kept + written * np.sqrt(2 * rate / (1 + 2 * rate) + 1e-6)
        x = feed_forward(read, block, x + dense(read, block.read, norm(np.concatenate([h.real, h.imag]))))
    return norm(x)


@pytest.mark.parametrize(
    ("make", "step"),
    [
        (lambda: cores.Transformer(4, 2, 2, memory=3), transformer_step),
        (lambda: cores.Transformer(4, 1, 1, memory=16), transformer_step),
        (lambda: cores.LinearRecurrent(4, 2, horizon=8), linear_step),
    ],
    ids=["short memory", "long memory", "linear"],
)
def test_residual_cores_equal_numpy_loops(make, step):
    core = built(make())

    def loop(inputs, *weights):
        values, outputs = dict(zip(map(id, core.weights), weights)), np.zeros(WEIGHTING.shape)
        for row in range(2):
            memories = {}
            for time in np.flatnonzero(MASK[row]):
                first = FIRST[row, time]
                memories = {} if first else memories
                outputs[row, time] = step(lambda w: values[id(w)], core, inputs[row, time], first, memories)
        return outputs

    flags = tf.constant(FIRST), tf.constant(MASK)
    outputs, gradients = with_gradients(lambda x: core(x, core.initial_state(2), *flags)[0], core.weights)
    point = [array.astype("float64") for array in (INPUTS, *core.get_weights())]
    assert_close(outputs, loop(*point))
    rng = np.random.default_rng(1)
    for index, gradient in enumerate(gradients):
        direction = rng.normal(size=point[index].shape)
        up, down = (
            loop(*point[:index], point[index] + size * direction, *point[index + 1 :])
            for size in (1e-6, -1e-6)
        )
        assert_close(np.sum(gradient * direction), np.sum((up - down) * WEIGHTING) / 2e-6, 1e-3)


@pytest.fixture(scope="module")
def transformer():
    return perturbed(CORES["transformer"](spaces.Box(-9, 9, (3,)), spaces.Discrete(2), num_layers=2))


def test_transformer_passes_steps_and_chunks_agree(transformer):
    observations = np.random.default_rng(0).normal(size=(2, 20, 3))
    whole = transformer.unroll(observations)
    for size in (1, 3):
        # No slot is filled, so what the cache holds must not matter.
        state, values = np.full(whole.state.shape, 1e30), []
        state[:, 0] = 0
        for start in range(0, 20, size):
            _, value, state, _ = transformer.unroll(observations[:, start : start + size], state=state)
            values.append(value)
        assert_close((tf.concat(values, 1), state), (whole.value, whole.state))


def test_transformer_is_causal(transformer):
    expected = transformer.unroll(INPUTS[:, :6]).value[:, :3]
    for later, seq_lens in ((1e6, None), (np.nan, [3, 3])):
        changed = np.where(np.arange(6)[:, None] < 3, INPUTS[:, :6], later)
        assert_close(transformer.unroll(changed, seq_lens).value[:, :3], expected)
