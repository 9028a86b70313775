"""Training never ends worse than it began: baselines, the starting weights, fine-tuning and verdicts."""

import functools
import re

import gymnasium as gym
import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from kit import BOX, Counter, learner_for, logged, same, tiny
from support import assert_close, perturbed

import tfrnnpolicy as trp
from tfrnnpolicy.algorithms import improvement
from tfrnnpolicy.offline import dynamics, estimate


class Dial(Counter):
    """Pays the action."""

    action_space = spaces.Box(0, 10, (1,))

    def __init__(self, offset=0):
        super().__init__(5)
        self.offset = offset

    def observe(self):
        return np.float32([self.count + self.offset]), {}

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(action[0]), *rest


class Ramp:
    """A controller with state: 1, 2, 3 and so on in each episode."""

    resets = 0

    def reset(self):
        self.resets += 1
        self.level = 0

    def __call__(self, observation):
        self.level += 1
        return self.level


@pytest.fixture(scope="module")
def dial_log():
    rng = np.random.default_rng(0)
    return trp.record(lambda _: rng.uniform(0, 6, 1), Dial, 120)


@pytest.mark.parametrize("num_envs", [None, 3])
def test_a_function_plays_each_episode_from_its_reset(num_envs):
    ramp = Ramp()
    assert trp.evaluate(ramp, Dial, 6, num_envs=num_envs).returns.tolist() == [15] * 6
    assert ramp.resets == (2 if num_envs else 6)
    assert trp.record(Ramp(), Dial, 1).to_list()[0]["actions"][:, 0].tolist() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(("action", "words"), [(11, "holds 11"), (np.nan, "holds nan"), ([1, 2], "shape")])
def test_a_functions_bad_action_is_named(action, words):
    with pytest.raises(ValueError, match=f"function given as `policy`.*{words}"):
        trp.evaluate(lambda _: action, Dial, 1)


@pytest.mark.slow
def test_the_models_judge_a_function_and_are_fitted_once(monkeypatch, capsys):
    # The log covers the whole dial, so that the best policy stays within the data.
    rng = np.random.default_rng(0)
    log = trp.record(lambda _: rng.uniform(0, 10, 1), Dial, 120)
    monkeypatch.setattr(dynamics, "_UPDATES", 600)
    assert abs(trp.estimate_return(Ramp(), log).mean_return - 15) < 0.5
    monkeypatch.setattr(dynamics, "_fit_model", None)
    trp.LearnedEnv(log[:])
    learner = trp.IQL(tiny(None, Dial()))
    history = learner.fit(log, epochs=4, steps_per_epoch=80, callbacks=[trp.EvaluateOnLogs(log)], seed=0)
    assert history.verdict.startswith("Better than the log")
    printed = capsys.readouterr().out
    assert "estimated_return" in printed and f"Verdict: {history.verdict}" in printed


@pytest.mark.filterwarnings("ignore:The policy leaves the data")
@pytest.mark.parametrize("start_outside", [0, 0.6])
@pytest.mark.parametrize(
    ("gains", "is_kept"), [([9, 9, 9, -9], True), ([0] * 4, True), ([2, 3, 2, 3], False)]
)
def test_trained_weights_give_way_only_to_a_gain_that_the_models_agree_on(
    gains, is_kept, start_outside, monkeypatch
):
    def judge(policy, *_):
        is_start = same(policy.get_weights(), start)
        means = np.full(4, 10.0) + (0 if is_start else np.array(gains))
        return estimate._Judged(estimate.Estimate(means.mean(), 9, 11, 5, is_start * start_outside), means)

    monkeypatch.setattr(estimate, "_judge", judge)
    monkeypatch.setattr(estimate, "_env_for", lambda *_: None)
    learner, episodes = learner_for("BC"), logged([3, 3])
    learner.fit(episodes, epochs=1, verbose=0)
    start = learner.policy.get_weights()
    verdict = learner.fit(episodes, epochs=2, callbacks=[trp.EvaluateOnLogs(episodes)], verbose=0).verdict
    assert same(learner.policy.get_weights(), start) == is_kept == ("starting weights" in verdict)


def test_an_env_keeps_the_starting_weights_if_training_only_harms(dial_log):
    policy = tiny(None, Dial())
    policy.network.action_head.output_layer.bias.assign([3.0])
    history = learner_for("BC", policy).fit(
        dial_log, epochs=2, callbacks=[trp.EvaluateInEnv(Dial, 2)], verbose=0
    )
    assert trp.evaluate(policy, Dial, 1).mean_return > max(history.history["eval_return"])
    assert history.verdict.startswith("Better than the log")


@pytest.mark.filterwarnings("ignore:The policy leaves the data")
@pytest.mark.parametrize(
    ("low", "outside", "words"), [(6, 0.1, "Better"), (4, 0.1, "Not better"), (6, 0.3, "Unchecked")]
)
def test_the_verdict_of_the_models(low, outside, words, monkeypatch):
    judged = estimate._Judged(estimate.Estimate(10, low, 11, 5, outside), np.full(4, 10.0))
    monkeypatch.setattr(estimate, "_judge", lambda *_: judged)
    monkeypatch.setattr(estimate, "_env_for", lambda *_: None)
    log = logged([3, 3])
    history = learner_for("BC").fit(log, epochs=1, callbacks=[trp.EvaluateOnLogs(log)], verbose=0)
    assert history.verdict.startswith(words)


@pytest.mark.parametrize(
    ("reward", "lengths", "terminates", "episodes", "words"),
    [
        (1, [5, 5], [False, False], 2, "Better"),
        (9, [5, 5], [False, False], 2, "Not better"),
        (1, [2, 3], [True, True], 2, "Better"),
        (9, [9, 9], [False, False], 2, "Not better"),  # The policy fails before the log's time limit.
        (1, [3, 3], [False, False], 2, "Unchecked.*same time limit"),
        (1, [2, 3], [True, False], 2, "Unchecked.*same time limit"),
        (1, [5, 5], [False, False], 1, "Unchecked.*one episode"),
    ],
)
def test_the_verdict_of_an_env_in_which_the_policy_earns_25(reward, lengths, terminates, episodes, words):
    steps, last = sum(lengths), np.cumsum(lengths) - 1
    terminated, truncated = np.zeros((2, steps), bool)
    terminated[last], truncated[last] = terminates, np.logical_not(terminates)
    ones = np.ones((steps, 1))
    log = trp.Episodes.from_arrays(
        ones, ones, np.full(steps, reward), terminated, truncated, action_space=Dial.action_space
    )
    learner = learner_for("BC", tiny(None, Dial()), learning_rate=0)
    verdict = learner.fit(log, epochs=1, callbacks=[trp.EvaluateInEnv(Dial, episodes)], verbose=0).verdict
    assert re.match(words, verdict)


def test_an_env_that_cuts_episodes_shorter_than_the_logs_is_no_judge(dial_log):
    judge = trp.EvaluateInEnv(gym.wrappers.TimeLimit(Dial(), 2), 2)
    verdict = (
        learner_for("BC", tiny(None, Dial())).fit(dial_log, epochs=1, callbacks=[judge], verbose=0).verdict
    )
    assert "episodes of 2 steps, and the log's have 5" in verdict


def test_a_resumed_script_with_two_calls_keeps_ppos_rate(tmp_path):
    def script():
        learner = learner_for("PPO", tiny(None))
        for _ in range(2):
            learner.fit(Counter, 16, num_envs=2, checkpoint_dir=tmp_path, seed=0, verbose=0)
        return learner.learning_rate

    assert script() == script() == 0.005


def test_demonstrations_without_rewards_are_no_baseline():
    log = trp.Episodes.from_arrays(
        np.zeros((4, 1)), np.ones((4, 1)), np.zeros(4), [0, 0, 0, 1], action_space=Dial.action_space
    )
    learner = learner_for("BC", tiny(None, Dial()))
    verdict = learner.fit(log, epochs=1, callbacks=[trp.EvaluateInEnv(Dial, 1)], verbose=0).verdict
    assert verdict.startswith("Unchecked") and "no rewards" in verdict


def test_a_fit_on_logs_that_nothing_judged_says_how_to_check_it():
    verdict = learner_for("BC").fit(logged([3]), epochs=1, verbose=0).verdict
    assert verdict.startswith("Unchecked") and "EvaluateOnLogs" in verdict


def test_a_sequence_that_the_policy_copies_asks_for_no_lead():
    lead = tf.constant([[0.0, 0, 0, 99], [-1, 1, 3, 99]])
    found = improvement.shortfall(lead, tf.constant([[True, True, True, False]] * 2), 0.5)[:, :3]
    margin = 0.5 * np.std([-1, 1, 3])
    assert_close(found, np.array([[0, 0, 0], [margin + 1, 0, 0]]))


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_fine_tuning_starts_with_the_same_greedy_actions_and_explores_little(name, dial_log):
    policy = perturbed(tiny(None, Dial()))
    learner_for("BC", policy).fit(dial_log, epochs=1, verbose=0)
    seen = np.arange(5.0)[None, :, None]
    before = policy.unroll(seen).distribution
    learner = learner_for(name, policy)
    learner.fit(functools.partial(Dial, offset=7), 256, seed=0, verbose=0)
    after = policy.unroll(seen).distribution
    assert learner.optimizer.iterations.numpy() and np.array_equal(after.mode(), before.mode())
    assert float(after.scale[0, 0, 0]) == pytest.approx(0.2) and before.scale[0, 0, 0] > 0.3


@pytest.mark.parametrize("warmup_updates", [0, 2])
def test_sacs_actor_learns_once_its_critics_have_had_their_time(warmup_updates, capsys):
    policy = tiny(None, Dial())
    policy.mark_trained()
    before = policy.network.actor.get_weights()
    learner_for("SAC", policy, warmup_updates=warmup_updates).fit(Dial, 512, seed=0, verbose=2)
    assert not same(before, policy.network.actor.get_weights())
    assert ("starts gently" in capsys.readouterr().out) == bool(warmup_updates)


@pytest.mark.parametrize(
    ("settings", "clones_like"),
    [
        ({"warmup_updates": 0.5}, [1]),
        ({"warmup_updates": 0.02}, []),  # The gentle start ends within the run.
        ({"warmup_updates": 0}, [0]),
        ({"warmup_updates": 0.5, "temperature": 0.1}, [0]),
    ],
)
def test_sac_clones_discrete_choices_for_as_long_as_it_starts_gently(settings, clones_like):
    def actor_weights(behavior_weight):
        policy = perturbed(tiny(None))
        policy.mark_trained()
        learner = learner_for("SAC", policy, behavior_weight=behavior_weight, **settings)
        learner.fit(Counter, 512, seed=0, verbose=0)
        return [variable.numpy() for variable in policy.network.actor_variables]

    by_default = actor_weights(None)
    assert [weight for weight in (0, 1) if same(by_default, actor_weights(weight))] == clones_like


def test_ppo_takes_the_gentle_rate_for_a_policy_that_was_trained_after_the_learner_was_made():
    policy = tiny(None)
    by_default, given = trp.PPO(policy), trp.PPO(policy, learning_rate=0.005)
    policy.mark_trained()
    for learner in (by_default, given):
        learner.compile(run_eagerly=True)
        learner.evaluate(Counter, 1)
    assert (by_default.learning_rate, given.learning_rate) == (0.0005, 0.005)


def test_r2d2_says_that_it_does_not_start_gently(capsys):
    policy = tiny(None)
    policy.mark_trained()
    learner_for("R2D2", policy).fit(Counter, 16, seed=0, verbose=2)
    assert "up to 40% of its actions at random" in capsys.readouterr().out


def test_a_head_whose_noise_cannot_be_narrowed_is_warned_of():
    policy = tiny(None, Dial(), action_head=trp.heads.Mixture(2))
    policy.mark_trained()
    with pytest.warns(UserWarning, match="Mixture, computes its own deviations"):
        learner_for("PPO", policy).fit(Dial, 16, seed=0, verbose=0)


def test_an_input_that_begins_to_vary_stays_unheard_with_a_warning():
    policy = trp.Policy(BOX, spaces.Discrete(2), units=4)
    policy.compile(keras.optimizers.SGD(0.0), run_eagerly=True)
    policy.fit(np.zeros((2, 3, 1)), np.zeros((2, 3), int), verbose=0)
    with pytest.warns(UserWarning, match="never varied in earlier training"):
        learner_for("PPO", policy).fit(Counter, 16, num_envs=1, verbose=0)
    assert np.ptp(policy.unroll(np.arange(4.0)[None, :, None]).distribution.logits, axis=1).max() == 0
