"""Correlated exploration noise lasts as long as it says, and leaves the policy's distribution as it is."""

import numpy as np
import pytest
from kit import ONLINE, Counter, learner_for, tiny, watch

from tfrnnpolicy.rollout.noise import ActionNoise


def test_draws_are_uniform_and_each_env_has_its_own_horizon():
    noise = ActionNoise(np.random.default_rng(0))
    noise.horizon = 16
    draws = np.stack([noise.draw((3, 50)) for _ in range(4000)])
    assert draws.dtype == np.float32 and draws.min() >= 0 and draws.max() < 1
    for env, horizon in enumerate([1, 4, 16]):
        series = draws[:, env]
        np.testing.assert_allclose(np.quantile(series, [0.1, 0.5, 0.9]), [0.1, 0.5, 0.9], atol=0.015)
        # The correlation of the ranks of two normal variables (Pearson 1907).
        expected = 6 / np.pi * np.arcsin((1 - 1 / horizon) / 2)
        assert np.corrcoef(series[1:].ravel(), series[:-1].ravel())[0, 1] == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("name", ONLINE)
def test_a_learner_repeats_its_actions_for_longer(name):
    def share_repeated(horizon):
        taken = []

        class Watched(Counter):
            def step(self, action):
                taken.append(action)
                return super().step(action)

        settings = {} if name == "PPO" else {"warmup_steps": 10_000}
        learner = learner_for(name, tiny(None), noise_horizon=horizon, **settings)
        watch(learner, update=False)
        learner.fit(Watched(1000), 256, epochs=1, verbose=0, seed=0)
        return np.mean(np.diff(taken) == 0)

    assert share_repeated(1) < 0.65 < 0.8 < share_repeated(30)
