"""Each hint is given for the logs that show its trouble, and for no others."""

import math

import numpy as np
import pytest

import tfrnnpolicy as trp
from tfrnnpolicy.training.hints import hints

ENV = "tfrnnpolicy/CartPoleNoVelocity-v0"
HEALTHY = {
    "loss": [1.0] * 8,
    "env_steps": list(range(8)),
    "entropy": [0.69, 0.6, 0.5, 0.4, 0.3, 0.1, 0.01, 0.001],
    "explained_variance": [0.0, 0.0, 0.05, 0.3, 0.6, 0.8, 0.9, 0.9],
    "stopped_early": [1, 1, 0, 0, 0, 0, 0, 0],
    "episode_return": [math.nan, 20, 200, 480, 300, 500, 490, 500],
}


@pytest.fixture(scope="module")
def policy():
    return trp.LSTMPolicy.from_env(ENV, units=4, seed=0)


def test_a_healthy_run_gets_none(policy):
    assert hints(HEALTHY, policy, 128, 500, greedy=True) == []


@pytest.mark.parametrize(
    "logs, words",
    [
        ({"entropy": [0.69, 0.2] + [0.005] * 6}, "entropy collapsed early, to 0.005"),
        ({"explained_variance": [0.5, 0.5] + [0.04] * 6}, "`explained_variance` 0.04"),
        ({"stopped_early": [1, 1, 1, 1, 1, 1, 0, 0]}, "75% of the rollouts"),
        ({"episode_return": [20, 480, 490, 500, 495, 498, 400, 150]}, "reached 500, and ended at 150"),
        ({"eval_return": [100] * 8}, "Greedy play returns 100"),
    ],
)
def test_each_trouble_gets_its_own(policy, logs, words):
    (hint,) = hints(HEALTHY | logs, policy, 128, 500, greedy=True)
    assert words in hint


def test_noise_is_seldom_taken_for_a_slump(policy):
    flat = np.random.default_rng(0).normal(size=(200, 20))
    found = [hints({"loss": row, "episode_return": row}, policy, 128, 500, greedy=True) for row in flat]
    assert sum(map(len, found)) <= 4


def test_episodes_beyond_the_reach_of_gradients_or_attention(policy):
    (gradients,) = hints(HEALTHY, policy, 16, 500, greedy=True)
    assert "gradients reach back 16" in gradients
    short_sighted = trp.TransformerPolicy.from_env(ENV, units=8, memory=4, num_layers=2, seed=0)
    (attention,) = hints(HEALTHY, short_sighted, 128, 500, greedy=True)
    assert "attention reaches back 6" in attention


def test_fit_prints_and_keeps_them(capsys):
    learner = trp.PPO(trp.LSTMPolicy.from_env(ENV, units=4, seed=0), rollout_length=64)
    history = learner.fit(ENV, 1024, epochs=4, num_envs=4, sequence_length=1, verbose=2, seed=0)
    (hint,) = (hint for hint in history.hints if "gradients reach back 1." in hint)
    assert f"Hint: {hint}" in capsys.readouterr().out
