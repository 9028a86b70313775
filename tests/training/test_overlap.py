"""With `overlap`, envs are played by weights that are exactly one rollout old."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from kit import ONLINE, Counter, batch_of, learner_for, logged, same, snapshot, tiny, watch

import tfrnnpolicy as trp


@pytest.mark.parametrize("name", ONLINE)
@pytest.mark.slow
def test_a_run_repeats_from_its_seed_and_differs_from_one_without(name):
    def run(overlap):
        learner = learner_for(name, tiny(None), "graph", overlap=overlap, learning_rate=0.05)
        history = learner.fit(Counter, 640, num_envs=16, epochs=1, seed=0, verbose=0).history
        assert history["env_steps"] == [640]
        return snapshot(learner), int(learner.optimizer.iterations)

    (first, updates), (again, _), (plain, plain_updates) = run(True), run(True), run(False)
    assert same(first, again) and not same(first, plain)
    assert updates == plain_updates


def test_each_rollout_is_played_by_the_weights_from_before_the_last_updates():
    policy = tiny(None, normalize_observations=False)
    learner = learner_for("PPO", policy, "graph", overlap=True, learning_rate=0.05)
    weights = []
    calls = watch(learner, before=lambda *_: weights.append(policy.get_weights()))
    learner.fit(Counter, 4 * 32, num_envs=4, epochs=1, seed=0, verbose=0)
    for number, (windows, *_) in enumerate(calls):
        gaps = []
        for values in weights:
            policy.set_weights(values)
            scores = policy.unroll(windows["observations"]).distribution.log_prob(windows["actions"])
            gaps.append(np.abs(scores - windows["log_prob"]).max())
        assert np.flatnonzero(np.array(gaps) < 1e-6).tolist() == [max(number - 1, 0)]


def test_the_loss_is_clipped_around_the_newer_policy_and_weighted_by_the_older():
    learner = trp.PPO(tiny(), clip=0.2)
    batch = batch_of(logged([6]))
    outputs = learner.policy.unroll(batch["observations"])
    now = outputs.distribution.log_prob(batch["actions"]).numpy()
    proximal = now + np.float32([0.5, -0.5, 0.1, -0.1, 0.5, -0.5])
    batch = {name: tf.constant(value) for name, value in {**batch, "proximal_log_prob": proximal}.items()}
    ratio, advantages = np.exp(now - proximal), batch["advantages"].numpy()
    expected = -np.exp(proximal + 0.7) * np.minimum(ratio * advantages, ratio.clip(0.8, 1.2) * advantages)
    np.testing.assert_allclose(learner.compute_losses(batch, outputs)["policy_loss"], expected, rtol=1e-5)


def test_an_env_that_raises_leaves_no_update_running():
    class Breaks(Counter):
        steps = 0

        def step(self, action):
            self.steps += 1
            if self.steps > 28:
                raise KeyError("broken")
            return super().step(action)

    learner = learner_for("PPO", tiny(None), "graph", overlap=True)
    seen = []
    count = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: seen.append(1))
    with pytest.raises(KeyError, match="broken"):
        learner.fit(Breaks, 320, num_envs=4, epochs=1, callbacks=[count], verbose=0)
    assert (len(seen), int(learner.optimizer.iterations)) == (2, 3)


@pytest.mark.slow
def test_a_snapshot_of_large_weights_outlasts_updates_under_xla(xla):
    policy = tiny(None, units=128)
    assert max(weight.numpy().size for weight in policy.weights) > 4096  # too large to be packed
    learner, batch = learner_for("PPO", policy, "xla", learning_rate=0.05), batch_of(logged([3, 2]))
    with trp.Collector(policy, Counter, seed=0) as collector:
        before = collector.collect(4)["value"]
        collector.take_snapshot()
        learner.train_on_batch(batch)
        assert np.array_equal(collector.collect(4)["value"], before)
        assert not np.allclose(collector.collect(4)["value"], before)
