"""What the tests share: a tiny policy for each core, and helpers to compare nests of arrays."""

import functools

import gymnasium as gym
import keras
import numpy as np
import tensorflow as tf

import tfrnnpolicy as trp

GYMNASIUM_1_4 = tuple(map(int, gym.__version__.split(".")[:2])) >= (1, 4)
# Before it, a graph's nodes and edges can only be a `Box` or a `Discrete`.
NESTED_GRAPHS = GYMNASIUM_1_4


@keras.saving.register_keras_serializable("tests")
class QuarterCore(trp.cores.StepCore):
    """A user's core. Its state starts at 0.25, so code that resets to zeros gives itself away."""

    def __init__(self, units=8, **kwargs):
        super().__init__(**kwargs)
        self.units = units

    def build(self, input_shape):
        # Made here and not in `__init__`, so that the policy's `seed` covers them.
        self.candidate = keras.layers.Dense(self.units, "tanh")
        self.gate = keras.layers.Dense(self.units, "sigmoid")

    def initial_state(self, batch_size):
        return tf.fill([batch_size, self.units], 0.25)

    def step(self, inputs, state):
        both = tf.concat([inputs, state], -1)
        state += self.gate(both) * (self.candidate(both) - state)
        return state, state

    def get_config(self):
        return {**super().get_config(), "units": self.units}


def _user_policy(observation_space, action_space, *, units, **options):
    return trp.Policy(observation_space, action_space, QuarterCore(units), units=units, **options)


def _tiny(make, **defaults):
    return functools.partial(make, units=8, seed=0, **defaults)


# Each maps `(observation_space, action_space, **options)` to a tiny policy. Options override the defaults.
CORES = {
    "lstm": _tiny(trp.LSTMPolicy),
    "gru": _tiny(trp.GRUPolicy),
    "transformer": _tiny(trp.TransformerPolicy, num_layers=1, num_heads=2, memory=4),
    "linear": _tiny(trp.LinearRecurrentPolicy, horizon=16),
    "user": _tiny(_user_policy),
}


def perturbed(model, scale=0.3, seed=0):
    """Adds noise to the trainable weights, since a fresh policy gives nearly one output for any input."""
    rng = np.random.default_rng(seed)
    for weight in model.trainable_weights:
        weight.assign(weight.numpy() + rng.normal(0, scale, weight.shape).astype("float32"))
    return model


def assert_close(found, expected, tolerance=1e-5):
    """Two nests hold finite arrays of equal shapes and nearly equal values."""
    found, expected = tf.nest.flatten(found), tf.nest.flatten(expected)
    assert len(found) == len(expected) > 0
    for ours, theirs in zip(found, expected):
        ours, theirs = (np.asarray(tf.convert_to_tensor(x), "float64") for x in (ours, theirs))
        assert np.isfinite(ours).all()
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance, strict=True)
