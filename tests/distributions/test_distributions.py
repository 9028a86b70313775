"""Action distributions against NumPy and SciPy."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from scipy import integrate, special, stats
from support import assert_close

from tfrnnpolicy.distributions import Categorical, DiagonalNormal, Joint, SquashedNormal
from tfrnnpolicy.distributions.noise import row_noise

RNG = np.random.default_rng(0)
LOC, OTHER = RNG.normal(size=(2, 2, 3, 4)).astype("float32")
SCALE = RNG.uniform(0.3, 1.2, LOC.shape).astype("float32")
KINDS = {
    "categorical": lambda x: Categorical(x, LOC > -1, start=2),
    "multi": lambda x: Categorical(tf.reshape(x, [2, 3, 2, 2]), start=[0, 5], event_ndims=1),
    "normal": lambda x: DiagonalNormal(x, SCALE),
    "squashed": lambda x: SquashedNormal(x, SCALE, [-1, 0, -np.inf, 2], [1, np.inf, np.inf, 2]),
    "joint": lambda x: Joint({"b": Categorical(x), "a": (SquashedNormal(x, SCALE),)}),
}


def compiled(function, mode):
    return function if mode == "eager" else tf.function(function, jit_compile=mode == "xla", autograph=False)


@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_results_have_the_batch_shape_and_leave_a_tf_function(make):
    distribution = make(tf.constant(LOC))
    returned = compiled(make, "graph")(tf.constant(LOC))
    assert isinstance(returned, tfp.distributions.Distribution) and returned.batch_shape == (2, 3)
    samples = distribution.sample(5, seed=(1, 2))
    assert_close(returned.sample(5, seed=(1, 2)), samples)
    assert_close(returned.log_prob(samples), distribution.log_prob(samples))
    assert_close(compiled(lambda d: d.entropy(), "graph")(distribution), distribution.entropy())
    assert_close(distribution.prob(samples), np.exp(distribution.log_prob(samples)))
    assert_close(distribution.kl_divergence(returned), np.zeros((2, 3)))
    assert distribution.log_prob(samples).shape == (5, 2, 3)
    assert distribution.log_prob(distribution.mode()).shape == distribution.entropy().shape == (2, 3)
    with pytest.raises(ValueError, match="would broadcast"):
        distribution.log_prob(tf.nest.map_structure(lambda x: x[:1], distribution.mode()))


def test_a_dropped_event_axis_is_an_error():
    distribution = DiagonalNormal([[0.0538], [0.0651]], [[0.7865], [0.7792]])
    assert_close(distribution.log_prob([[1.2], [3.4]]), np.array([-1.7407, -9.8282]), 1e-4)
    with pytest.raises(ValueError, match=r"shape \(2,\).*\(2, 1\).*x\[\.\.\., None\]"):
        distribution.log_prob([1.2, 3.4])


def test_broadcasting_is_refused_when_shapes_are_known_only_at_run_time():
    score = tf.function(
        lambda loc, value: DiagonalNormal(loc, 1.0).log_prob(value),
        input_signature=[tf.TensorSpec([None, 1])] * 2,
        autograph=False,
    )
    with pytest.raises(tf.errors.InvalidArgumentError, match="would broadcast"):
        score(tf.zeros([3, 1]), tf.zeros([1, 1]))


def test_equal_batch_and_event_sizes_are_not_confused():
    distribution = DiagonalNormal(np.zeros((3, 3, 3)), 1.0)
    assert_close(distribution.log_prob(np.zeros((3, 3, 3))), np.full((3, 3), -2.756816))
    assert_close(distribution.entropy(), np.full((3, 3), 4.256816))


def test_normal_equals_scipy():
    ours, theirs = DiagonalNormal(LOC, SCALE), stats.norm(LOC, SCALE)
    assert_close(ours.log_prob(OTHER), theirs.logpdf(OTHER).sum(-1))
    assert_close((ours.entropy(), ours.mean(), ours.variance()), (theirs.entropy().sum(-1), *theirs.stats()))
    kl = np.log(2 / SCALE) + (SCALE**2 + (LOC - OTHER) ** 2) / 8 - 0.5
    assert_close(ours.kl_divergence(DiagonalNormal(OTHER, 2.0)), kl.sum(-1))
    assert stats.kstest(((ours.sample(500, seed=(0, 0)) - LOC) / SCALE).numpy().ravel(), "norm").pvalue > 1e-3


def test_categorical_equals_scipy():
    allowed = LOC > -1
    ours, other = Categorical(LOC, allowed, start=2), Categorical(OTHER, start=2)
    probs = special.softmax(np.where(allowed, LOC, -np.inf), -1)
    assert_close(ours.probs_parameter(), probs)
    assert_close(ours.log_prob(ours.mode()), np.log(probs.max(-1)))
    assert_close(ours.entropy(), stats.entropy(probs, axis=-1))
    assert_close(ours.kl_divergence(other), stats.entropy(probs, special.softmax(OTHER, -1), axis=-1))
    np.testing.assert_array_equal(np.isinf(other.kl_divergence(ours)), ~allowed.all(-1))
    frequencies = (ours.sample(20_000, seed=(0, 0)).numpy()[..., None] == np.arange(2, 6)).mean(0)
    assert_close(frequencies, probs, 0.015)
    assert not frequencies[~allowed].any()
    assert all(np.isneginf(ours.log_prob(np.full((2, 3), outside))).all() for outside in (1, 6, 2.5))


@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
def test_masked_logits_have_no_effect(mode):
    def measure(logits):
        with tf.GradientTape() as tape:
            tape.watch(logits)
            distribution = Categorical(logits, [1, 0, 1, 0])
            results = [
                distribution.entropy(),
                distribution.log_prob(2),
                distribution.kl_divergence(distribution),
            ]
            total = sum(results)
        return tf.stack(results), tape.gradient(total, logits), distribution.probs_parameter()

    measure = compiled(measure, mode)
    for hidden in (0.0, 1e38, np.inf, -np.inf, np.nan):
        results, gradient, probs = measure(tf.constant([0, hidden, 0, hidden]))
        assert_close((results, gradient), (np.array([0.693147, -0.693147, 0]), np.array([-0.5, 0, 0.5, 0])))
        assert not gradient.numpy()[1::2].any() and not probs.numpy()[1::2].any()


@pytest.mark.parametrize("logit", [-np.inf, -3e38, 3e38, np.inf, np.nan])
def test_extreme_logits_and_noise_never_pick_a_forbidden_choice(logit):
    distribution = Categorical([[0, logit, logit, 0]] * 2, [[0, 1, 1, 0]] * 2)
    assert distribution.from_noise(tf.constant([[2.0**-25], [1.0]])).numpy().tolist() in ([1, 1], [1, 2])
    assert distribution.mode().numpy().tolist() == [1, 1]


def test_squashed_normal_density_and_tails():
    assert_close(SquashedNormal([0.0], 1.0, -2, 2).log_prob([0.0]), -1.612086)
    actions = np.linspace(-0.99, 2.99, 41)[:, None].astype("float32")
    unit = (actions[:, 0].astype("float64") - 1) / 2
    density = stats.norm(0.4, 0.8).logpdf(np.arctanh(unit)) - np.log(2 * (1 - unit**2))
    assert_close(SquashedNormal([0.4], 0.8, -1, 3).log_prob(actions), density, 1e-4)

    locs, edge = np.linspace(-30, 30, 121)[:, None], np.arctanh(1 - 1e-4)
    both, one, ones = SquashedNormal(locs, 0.5), SquashedNormal(locs, 0.5, 1, np.inf), np.ones_like(locs)
    normal = stats.norm(locs[:, 0], 0.5)
    found = both.log_prob(-ones), both.log_prob(ones), one.log_prob(ones), one.log_prob(2 * ones)
    assert_close(found, (normal.logcdf(-edge), normal.logsf(edge), normal.logcdf(1), normal.logpdf(2)), 1e-4)


def test_squashed_normal_samples_and_entropy():
    distribution = SquashedNormal([0.4], 0.8, -1, 3)
    latents = np.arctanh((distribution.sample(5000, seed=(0, 0)).numpy()[:, 0] - 1) / 2)
    assert stats.kstest(latents, stats.norm(0.4, 0.8).cdf).pvalue > 1e-3
    normal = stats.norm(0.4, 0.8)
    slope = integrate.quad(lambda x: normal.pdf(x) * np.log(2 / np.cosh(x) ** 2), -10, 10)[0]
    assert_close(distribution.entropy(), normal.entropy() + slope, 1e-3)
    action, log_prob = distribution.smooth_sample(tf.constant([0.3]))
    assert_close(log_prob, distribution.log_prob(action))


def test_squashed_normal_refuses_what_it_cannot_compute():
    distribution = SquashedNormal([0.0], 1.0)
    for moment in (distribution.mean, distribution.stddev, distribution.variance):
        with pytest.raises(NotImplementedError):
            moment()
    with pytest.raises(ValueError, match="equal bounds"):
        distribution.kl_divergence(SquashedNormal([0.0], 1.0, -2, 2))


def test_a_saturated_action_scores_the_mass_of_its_tail():
    def draw():
        distribution = SquashedNormal([12.0], 0.1)
        action = distribution.sample(seed=(0, 0))
        return action, distribution.log_prob(action)

    action, log_prob = compiled(draw, "graph")()
    again = compiled(lambda value: SquashedNormal([12.0], 0.1).log_prob(value), "xla")(action.numpy())
    assert action.numpy().tolist() == [1]
    assert_close((log_prob, again), (0.0, 0.0))


@pytest.mark.parametrize(("low", "high"), [(-2, 2), (-2, np.inf), (-np.inf, 2), (-3.4e38, 3.4e38)])
def test_actions_on_the_bounds_have_finite_gradients(low, high):
    loc, scale = tf.constant([[0.0], [40.0], [-40.0]]), tf.constant([[1.0], [0.01], [7.0]])
    with tf.GradientTape() as tape:
        tape.watch([loc, scale])
        distribution = SquashedNormal(loc, scale, low, high)
        loss = (
            distribution.log_prob(np.tile([[[-2.0]], [[0.0]], [[2.0]]], (1, 3, 1))) + distribution.entropy()
        )
    assert all(np.isfinite(x).all() for x in (loss, *tape.gradient(loss, [loc, scale])))


def test_joint_sums_independent_parts():
    joint = Joint({"b": DiagonalNormal(LOC, SCALE), "a": DiagonalNormal(LOC, SCALE)})
    part, sample = joint.parts["a"], joint.sample(500, seed=(0, 0))
    assert_close(joint.log_prob(sample), part.log_prob(sample["a"]) + part.log_prob(sample["b"]))
    assert_close(joint.entropy(), 2 * part.entropy())
    assert abs(np.corrcoef(*(np.ravel(x - LOC) for x in sample.values()))[0, 1]) < 0.05
    with pytest.raises(ValueError, match="structure"):
        joint.log_prob({"a": LOC})


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: Categorical(LOC).kl_divergence(Categorical(LOC[:1])),
        lambda: Categorical(LOC).kl_divergence(Categorical(LOC[..., :1])),
        lambda: DiagonalNormal(LOC, 1.0).kl_divergence(SquashedNormal(LOC, 1.0)),
        lambda: Categorical(LOC, [1, 1, 0, 1]),
        lambda: Joint((Categorical(LOC), Categorical(LOC[:1]))),
        lambda: DiagonalNormal(0.0, 1.0),
        lambda: Categorical([0.0, 1.0], event_ndims=1),
    ],
)
def test_shapes_that_would_broadcast_are_refused(misuse):
    with pytest.raises(ValueError, match="shape"):
        misuse()


@pytest.mark.parametrize("column", [0, 1])
def test_row_noise_is_uniform_and_independent_for_consecutive_seeds(column):
    seeds = np.zeros((20_000, 2), "int32")
    seeds[:, column] = np.arange(-10_000, 10_000)
    noise = row_noise(seeds, 3).numpy()
    assert noise.min() > 0 and noise.max() < 1
    assert stats.kstest(noise.ravel(), "uniform").pvalue > 1e-3
    for pair in ((noise[:, 0], noise[:, 1]), (noise[1:, 0], noise[:-1, 0])):
        assert stats.chisquare(np.histogram2d(*pair, 10, [(0, 1)] * 2)[0].ravel()).pvalue > 1e-3
    np.testing.assert_array_equal(row_noise(seeds[7:8], 3), noise[7:8])
