"""The mixture of normals against SciPy, and its head through training and export."""

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from kit import BOX, learner_for
from scipy import integrate, special, stats
from support import CORES, assert_close, perturbed

import tfrnnpolicy as trp
from tfrnnpolicy.distributions import DiagonalNormal, NormalMixture, SquashedNormal

LOGITS = np.log(np.float32([0.3, 0.7]))
LOC, SCALE = np.float32([[-2], [1.5]]), np.float32([[0.2], [0.8]])


def density(x):
    return np.exp(LOGITS) @ stats.norm.pdf(x, LOC[:, 0], SCALE[:, 0])


def test_log_probabilities_equal_scipys_and_never_broadcast():
    rng = np.random.default_rng(0)
    logits, loc = rng.normal(size=(2, 3, 4)), rng.normal(size=(2, 3, 4, 5))
    scale, value = rng.uniform(0.5, 1, loc.shape), rng.normal(size=(2, 3, 5)).astype("float32")
    mixture = NormalMixture(logits, DiagonalNormal(loc, scale))
    each = stats.norm.logpdf(value[:, :, None], loc, scale).sum(-1)
    assert_close(mixture.log_prob(value), special.logsumexp(special.log_softmax(logits, -1) + each, -1))
    with pytest.raises(ValueError, match="would broadcast"):
        mixture.log_prob(value[:1])


def test_samples_entropy_and_mode():
    mixture = NormalMixture(LOGITS, DiagonalNormal(LOC, SCALE))
    samples = mixture.sample(4000, seed=(0, 0)).numpy()[:, 0]
    cdf = np.vectorize(lambda x: np.exp(LOGITS) @ stats.norm.cdf(x, LOC[:, 0], SCALE[:, 0]))
    assert stats.kstest(samples, cdf).statistic < 0.03
    entropy = integrate.quad(lambda x: special.entr(density(x)), -8, 8, points=[-2, 1.5])[0]
    assert mixture.entropy().numpy() == pytest.approx(entropy, abs=0.01)
    # The lighter component is the denser, and the mean lies where nothing does.
    assert density(-2) > density(1.5) and mixture.mode().numpy() == [-2]


def test_a_squashed_mixture_sums_to_one_within_its_bounds():
    mixture = NormalMixture(LOGITS, SquashedNormal(LOC / 4, SCALE, [2], [5]))
    grid = np.linspace(2.001, 4.999, 3000, dtype="float32")
    assert np.trapezoid(mixture.prob(grid[:, None]), grid) == pytest.approx(1, abs=0.01)


def test_cloning_two_answers_gives_one_of_them_and_not_their_mean():
    rng, found = np.random.default_rng(0), {}
    actions = np.float32(rng.choice([-0.8, 0.8], (400, 1)) + rng.normal(0, 0.05, (400, 1)))
    logs = trp.Episodes.from_arrays(
        rng.normal(size=(400, 1)),
        actions,
        np.zeros(400),
        np.arange(400) % 10 == 9,
        action_space=spaces.Box(-1, 1, (1,)),
    )
    for name, head in (("mixture", trp.heads.Mixture(2)), ("normal", None)):
        policy = trp.Policy.from_episodes(logs, units=8, action_head=head, seed=0)
        learner_for("BC", policy, "graph", learning_rate=0.02).fit(logs, epochs=150, verbose=0, seed=0)
        found[name] = np.abs(policy.unroll(tf.zeros([1, 1, 1])).distribution.mode().numpy().item())
    assert found["mixture"] == pytest.approx(0.8, abs=0.1) and found["normal"] < 0.4


@pytest.mark.parametrize("format", ["tf_saved_model", "litert", "onnx"])
@pytest.mark.slow
def test_an_export_takes_the_same_mode(format, tmp_path):
    action = spaces.Dict(turn=spaces.Box(-1, 3, (2,)), gear=spaces.Discrete(3))
    policy = perturbed(CORES["gru"](BOX, action, action_head=trp.heads.Mixture(3)))
    observations = np.random.default_rng(0).normal(size=(1, 8, 1)).astype("float32")
    expected = policy.unroll(observations).distribution.mode()
    actor = trp.Actor(policy.export(tmp_path / "export", format))
    found = [actor(observation)["turn"] for observation in observations[0]]
    assert_close(np.array(found), expected["turn"][0], 1e-4)


def test_it_is_refused_for_choices():
    with pytest.raises(ValueError, match="`Mixture` needs a continuous action"):
        trp.Policy(BOX, spaces.Discrete(2), action_head=trp.heads.Mixture())
