"""`max_action_change` holds wherever a policy acts, and `cost_limit` keeps a cost down."""

import functools

import gymnasium as gym
import keras
import numpy as np
import pytest
from gymnasium import spaces
from kit import BOX, Counter, learner_for, tiny, watch
from scipy import stats
from support import assert_close, perturbed

import tfrnnpolicy as trp

LIMITS = [2, 0.5]


class Valves(Counter):
    action_space = spaces.Box(0, 100, (2,))

    def observe(self):
        return self.np_random.normal(size=1).astype("float32") * 3, {}


def limited(**options):
    return perturbed(tiny(env=Valves(), max_action_change=LIMITS, **options), 0.5)


def largest_changes(episodes):
    return np.max(
        [np.abs(np.diff(one["actions"].astype(float), axis=0)).max(0) for one in episodes.to_list()], 0
    )


@pytest.mark.parametrize("head", [None, trp.heads.Mixture])
def test_no_action_moves_further_live_sampled_or_reloaded(head, tmp_path):
    limited(action_head=head and head(2)).save(tmp_path / "policy.keras")
    policy = keras.saving.load_model(tmp_path / "policy.keras")
    for greedy in (True, False):
        episodes = trp.record(policy, functools.partial(Valves, 30), 4, greedy=greedy, seed=0)
        assert (largest_changes(episodes) <= LIMITS).all()
        assert_close(largest_changes(episodes), np.array(LIMITS), 1e-3)
    assert np.ptp([one["actions"][0] for one in episodes.to_list()], axis=0).max() > 5  # first steps are free


@pytest.mark.parametrize(
    ("format", "size"), [("tf_saved_model", None), ("onnx", None), ("litert", None), ("litert", 1)]
)
@pytest.mark.slow
def test_nor_does_one_of_an_export(format, size, tmp_path):
    path = limited().export(tmp_path, format, batch_size=size)
    assert (largest_changes(trp.record(path, functools.partial(Valves, 50), 2, seed=0)) <= LIMITS).all()
    actor = trp.Actor(path)
    state = actor.act([[0.0]], actor.initial_state(1)).state
    after_override = actor.act([[0.0], [np.nan]], [state[0]] * 2, previous_action=[[7, 93]] * 2, strict=False)
    assert (np.abs(after_override.action - [7, 93]) <= LIMITS).all()


def test_an_action_at_the_limit_scores_the_mass_of_the_targets_beyond_it():
    policy = perturbed(trp.Policy(BOX, BOX, units=4, max_action_change=0.3, seed=0))
    found = policy.unroll(np.ones((4, 1, 1)), previous_action=np.full((4, 1, 1), 0.1)).distribution
    targets = stats.norm(found.loc[0, 0, 0], found.scale[0, 0, 0])
    expected = [targets.logcdf(-0.2), targets.logpdf(0.2), targets.logsf(0.4), targets.logpdf(1.5)]
    assert_close(
        found.log_prob(np.float32([-0.2, 0.2, 0.4, 1.5])[:, None, None])[:, 0], np.array(expected), 1e-4
    )


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_training_keeps_the_limit(name):
    learner = learner_for(name, limited(), **({"learning_rate": 0} if name == "PPO" else {}))
    calls = watch(learner)
    history = learner.fit(Valves, 128, seed=0, verbose=0).history
    windows = calls[0][0]
    goes_on = windows["loss_mask"] & ~windows["is_first"]
    assert (np.abs(windows["actions"] - windows["previous_action"])[goes_on] <= LIMITS).all()
    assert np.isfinite(history["loss"]).all() and history.get("kl", [0])[0] < 1e-8


def test_logged_actions_that_break_the_limit_are_counted_and_learned_as_targets():
    actions = np.float32([[10, 10], [60, 10], [60, 10], [60, 10]])
    episodes = trp.Episodes.from_arrays(
        np.zeros((4, 1)), actions, np.ones(4), [0, 0, 0, 1], action_space=Valves.action_space
    )
    with pytest.warns(UserWarning, match="25.0% of the logged actions"):
        losses = learner_for("BC", limited()).fit(episodes, epochs=3, verbose=0).history["loss"]
    assert losses[-1] < losses[0] < np.inf


@pytest.mark.parametrize(
    ("space", "limit", "words"),
    [(spaces.Discrete(2), 1, "needs a continuous"), (BOX, 0, "positive number"), (BOX, [1, 2], "of shape")],
)
def test_a_limit_that_means_nothing_is_refused(space, limit, words):
    with pytest.raises(ValueError, match=words):
        trp.Policy(BOX, space, max_action_change=limit)


class Tempting(Counter):
    """Action 1 pays 1 and costs 1."""

    def __init__(self):
        super().__init__(10)

    def step(self, action):
        observation, _, *flags, _ = super().step(action)
        return observation, float(action), *flags, {"cost": 1.0} if action else {}


@pytest.mark.parametrize("kind", ["plain", "workers", "NextStep", "SameStep"])
def test_the_logged_cost_is_the_envs(kind):
    env = (
        Tempting
        if kind in ("plain", "workers")
        else gym.vector.SyncVectorEnv([Tempting] * 16, autoreset_mode=kind)
    )
    learner = learner_for("PPO", tiny(None), cost_limit=1)
    history = learner.fit(env, 512, epochs=1, workers=int(kind == "workers"), seed=0, verbose=0).history
    assert history["episode_cost"] == history["episode_return"] and 3 < history["episode_cost"][0] < 7


def test_a_limit_without_costs_is_warned_of():
    with pytest.warns(UserWarning, match="no step's `info` has had the key 'cost'"):
        learner_for("PPO", cost_limit=1).fit(Counter, 8, num_envs=1, verbose=0)


@pytest.mark.slow
def test_a_cost_stays_near_its_limit_where_more_would_pay():
    learner = trp.PPO(tiny(None), cost_limit=3, rollout_length=20)
    costs = learner.fit(Tempting, 48_000, seed=0, verbose=0).history["episode_cost"]
    assert 2.4 < np.mean(costs[-8:]) < 3.6


def test_the_best_return_may_not_undo_a_cost_limit_and_a_broken_one_gets_a_hint():
    learner = learner_for("PPO", tiny(None), cost_limit=1, learning_rate=0)
    with pytest.raises(ValueError, match="restore_best=False"):
        learner.fit(Tempting, 512, callbacks=[trp.EvaluateInEnv(Tempting)], verbose=0)
    (hint,) = learner.fit(Tempting, 512, seed=0, verbose=0).hints
    assert "`cost_limit` is 1" in hint
