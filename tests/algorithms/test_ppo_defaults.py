"""What PPO works out from its data: the horizon, the centre of its values, and the entropy's floor."""

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kit import BOX, Counter, batch_of, fix_outputs, learner_for, logged, tiny, watch
from support import assert_close

import tfrnnpolicy as trp
from tfrnnpolicy import returns
from tfrnnpolicy.training.reward_statistics import RewardStatistics


@pytest.mark.parametrize(("length", "horizon"), [(4, 50), (128, 128), (512, 512), (10**6, 1000)])
def test_the_horizon_is_the_episode_length_within_its_limits(length, horizon):
    learner = learner_for("PPO", tiny(None), rollout_length=512)
    watch(learner, update=False)
    learner.fit(Counter(length), 512, verbose=0, seed=0)
    assert learner.discount == pytest.approx(1 - 1 / horizon)
    assert learner.gae_lambda == pytest.approx(1 - 1 / np.clip(horizon / 20, 4, 10))


@pytest.mark.parametrize(("first", "then", "horizon"), [(300, 10, 200), (150, 10, 150), (250, 300, 250)])
def test_the_horizon_is_200_moved_into_the_range_of_lengths(first, then, horizon):
    env, learner = Counter(first), learner_for("PPO", tiny(None), rollout_length=128)
    watch(learner, update=False)
    learner.fit(env, 384, verbose=0, seed=0)  # An episode spans several rollouts.
    env.length = then
    learner.fit(env, 384, verbose=0, seed=0)
    assert learner._reward_statistics.length_range == (min(first, then), max(first, then))
    assert learner.discount == pytest.approx(1 - 1 / horizon)


@pytest.mark.parametrize(("gae_lambda", "actor", "critic"), [(None, 0.9, 0.95), (0.5, 0.5, 0.5)])
def test_the_critics_trace_is_longer_unless_one_is_given(gae_lambda, actor, critic):
    learner = learner_for("PPO", tiny(None), rollout_length=400, gae_lambda=gae_lambda, scale_rewards=False)
    calls = watch(learner, update=False)
    fix_outputs(learner.policy.network, [0, 0], 0)
    learner.fit(Counter(400), 400, verbose=0, seed=0)
    batch = calls[0][0]

    def sums(trace):
        return np.array(
            [batch["rewards"][0, t:] @ ((1 - 1 / 400) * trace) ** np.arange(400 - t) for t in range(400)]
        )

    assert_close(batch["value_targets"][0], sums(critic))
    assert_close(batch["advantages"][0], (sums(actor) - sums(actor).mean()) / sums(actor).std())


def test_a_given_discount_is_kept_and_none_hands_it_back(tmp_path):
    learner = trp.PPO(tiny(None), discount=0.96)
    assert learner.discount == pytest.approx(0.96)
    learner.discount = None
    learner.save(tmp_path / "learner.keras")
    config = keras.saving.load_model(tmp_path / "learner.keras").get_config()
    assert learner.discount == 0.999 and config["discount"] is None and config["gae_lambda"] is None


@given(st.integers(0, 2**31), st.sampled_from([0.0, 0.9, 0.999]), st.sampled_from([-1e3, 0.0, 5.0]))
def test_centering_shifts_every_value_alike_and_so_changes_no_advantage(seed, discount, mean):
    rng = np.random.default_rng(seed)
    (rewards, values, following), draws = rng.normal(size=(3, 3, 12)), rng.random((3, 12))
    rewards, terminated, ended = rewards + mean, draws < 0.15, draws < 0.3
    rollout = {"rewards": rewards, "terminated": terminated, "mask": draws < 1}
    centered, _ = RewardStatistics().centered(rollout, discount, np.asarray)
    shift = rewards.mean() / (1 - discount * (1 - terminated.mean()))

    def advantages(paid, offset):
        later = np.where(terminated, 0, following - offset)
        return returns.generalized_advantages(paid, values - offset, later, ended, discount, 0.9)

    assert centered.mean() == pytest.approx(0, abs=1e-9)
    np.testing.assert_allclose(advantages(centered, shift), advantages(rewards, 0), 1e-4, 1e-3)


def test_the_value_loss_is_divided_as_the_advantages_were():
    policy, batch = tiny(None), batch_of(logged([6, 3]))
    fix_outputs(policy.network, [0, 0], 0.5)
    batch["advantage_deviation"] = np.full(batch["mask"].shape, 0.25, "float32")
    expected = 0.5 * np.square(0.5 - batch["value_targets"][batch["mask"]]).mean() / 0.25
    assert_close(learner_for("PPO", policy).test_on_batch(batch)["value_loss"], expected)


@pytest.mark.parametrize(
    ("likelier", "remaining", "weight"), [(0.6, 1.0, 0), (0.95, 1.0, 0.1), (0.95, 0.5, 0), (0.99, 0.5, 0.05)]
)
def test_the_entropy_is_rewarded_only_below_its_falling_floor(likelier, remaining, weight):
    policy, batch = tiny(None), batch_of(logged([6, 3]))
    fix_outputs(policy.network, np.log([likelier, 1 - likelier]), 0)
    batch["remaining"] = np.full(batch["mask"].shape, remaining, "float32")
    logs = learner_for("PPO", policy, value_weight=0, barrier_weight=0).test_on_batch(batch)
    assert logs["loss"] == pytest.approx(logs["policy_loss"] - weight * logs["entropy"], abs=1e-5)


def test_passing_the_default_learning_rate_changes_nothing():
    def trained(**settings):
        learner = learner_for("PPO", tiny(None, units=16), **settings)
        learner.fit(Counter(), 16, verbose=0, seed=0)
        return np.concatenate([np.ravel(weight) for weight in learner.policy.get_weights()])

    np.testing.assert_array_equal(trained(), trained(learning_rate=0.005))
    assert not np.array_equal(trained(), trained(learning_rate=0.004))


def test_updates_pause_while_every_episode_is_flawless():
    env = Counter(4)
    learner = learner_for("PPO", tiny(None), learning_rate_schedule="constant")

    def rates(ends):
        env.ends = ends
        return learner.fit(env, 24, epochs=3, verbose=0, seed=0).history["learning_rate"]

    survives, fails = (False, True), (True, False)
    assert min(rates(survives)) > 0  # Nothing worse has been seen, so this may be a reward yet to be found.
    assert min(rates(fails)) > 0
    assert max(rates(survives)) == 0
    assert min(rates(fails)) > 0


class Wandering(Counter):
    """Pays -1 on every step, so that no action is better than another."""

    def step(self, action):
        return *super().step(action)[:1], -1.0, False, self.count == self.length, {}

    def observe(self):
        return self.np_random.normal(size=1).astype("float32"), {}


def test_while_rewards_never_vary_unusual_observations_are_paid():
    learner = learner_for("PPO", tiny(None), gae_lambda=0)
    calls = watch(learner, update=False)
    fix_outputs(learner.policy.network, [0, 0], 0)
    learner.fit(Wandering, 256, seed=0, verbose=0)
    seen, advantages = calls[-1][0]["observations"][..., 0], calls[-1][0]["advantages"]
    assert np.corrcoef(np.abs(seen - seen.mean()).ravel(), advantages.ravel())[0, 1] > 0.999


def test_the_trace_of_a_continuous_action_is_at_least_ten_steps():
    env = Counter()
    env.action_space = BOX
    learner = learner_for("PPO", trp.Policy(BOX, BOX, units=4))
    watch(learner, update=False)
    learner.fit(env, 24, verbose=0, seed=0)
    assert learner.gae_lambda == pytest.approx(0.9)


def test_standardized_counts_only_real_steps():
    values, mask = np.float32([[1, 3, 100], [8, 100, 100]]), np.array([[1, 1, 0], [1, 0, 0]], bool)
    found = learner_for("PPO", tiny(None)).standardized(values, mask)
    assert_close(found[mask], (values[mask] - 4) / values[mask].std())
