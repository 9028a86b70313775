"""Judging a policy by logs: estimates against the true env, and agreement with the logged actions."""

import json
import math

import gymnasium as gym
import numpy as np
import pytest
from cli.test_command import command
from gymnasium import spaces
from kit import BOX, fix_outputs, learner_for, logged, tiny

import tfrnnpolicy as trp
from tfrnnpolicy.offline import dynamics

ACTION = spaces.Box(-np.inf, np.inf, (1,))


class Lagging(gym.Env):
    """A push moves the position one step late, and each step costs the distance from 0."""

    observation_space, action_space = BOX, ACTION

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.push, self.steps = self.np_random.uniform(-1, 1), 0.0, 0
        return np.float32([self.position]), {}

    def step(self, action):
        self.position, self.push = self.position + 0.2 * self.push, float(action[0])
        self.steps += 1
        return np.float32([self.position]), -abs(self.position), False, self.steps == 12, {}


def controller(gain, bias=0.0):
    """Pushes with `bias - gain * position`, give or take 1 when it samples."""
    policy = trp.Policy(BOX, ACTION, encoder_units=[], head_units=[], normalize_observations=False, seed=0)
    layer = policy.network.action_head.output_layer
    layer.set_weights([0 * layer.kernel - gain, np.float32([bias])])
    return policy


def lagging_log(count=150):
    return trp.record(controller(0.5), Lagging, count, seed=0, greedy=False)


@pytest.fixture
def quick_models(monkeypatch):
    monkeypatch.setattr(dynamics, "_UPDATES", 200)


@pytest.mark.slow
def test_estimates_rank_policies_as_the_env_does_and_doubt_one_outside_the_data(quick_models):
    env = trp.LearnedEnv(lagging_log(), members=2)
    policies = [controller(0, 0.6), controller(0), controller(0.5), controller(1.5)]
    truths = [trp.evaluate(policy, Lagging, 200, seed=0, verbose=0).mean_return for policy in policies]
    estimates = [trp.estimate_return(policy, env) for policy in policies]
    assert truths == sorted(truths)
    means = [found.mean_return for found in estimates]
    assert means == sorted(means) and means == pytest.approx(truths, rel=0.3)
    assert all(found.low < found.mean_return < found.high for found in estimates)
    assert estimates[0].logged_return == pytest.approx(lagging_log().returns.mean())
    with pytest.warns(UserWarning, match="leaves the data"):
        wild = trp.estimate_return(controller(0, 30), env)
    assert (wild.low, wild.high) == (-math.inf, math.inf) and "not to be trusted" in str(wild)

    # Cloning makes a good controller worse, and the callback gives it its starting weights back.
    policy, chooser = controller(1.5), trp.EvaluateOnLogs(env)
    learner = learner_for("BC", policy, "graph", learning_rate=0.05)
    history = learner.fit(lagging_log(), epochs=5, callbacks=[chooser], verbose=0, seed=0).history
    assert max(history["estimated_return"]) < chooser.best_return
    assert trp.estimate_return(policy, env).mean_return == pytest.approx(chooser.best_return)


@pytest.mark.slow
def test_the_command_keeps_the_best_policy_and_estimates_it(quick_models, tmp_path):
    log, run = tmp_path / "log.npz", tmp_path / "run"
    lagging_log(60).save(log)
    options = "--core none --epochs 3 --evaluate-on-logs --quiet"
    assert command(f"train {log} --run {run} {options}")[0] == 0
    best = np.genfromtxt(run / "metrics.csv", delimiter=",", names=True)["estimated_return"].max()
    assert json.loads(command(f"estimate {run} {log} --json")[1])["mean_return"] == pytest.approx(best, 1e-4)


def steps(count, actions, rewards):
    ends = np.arange(count) % 10 == 9
    return trp.Episodes.from_arrays(
        np.arange(count, dtype="float32")[:, None],
        actions * np.ones((count, 1)),
        rewards * np.ones(count),
        ends,
        action_space=ACTION,
    )


@pytest.mark.parametrize(
    ("log", "message"),
    [
        ((600, np.arange(600)[:, None], 0), "Every reward in the log is 0"),
        ((100, np.arange(100)[:, None], 1), "too small to judge a policy: it has 100 steps in 10 episodes"),
        ((600, 2, 1), "too narrow to judge a policy"),
    ],
)
def test_a_log_that_cannot_judge_gives_no_number(log, message):
    with pytest.raises(ValueError, match=message):
        trp.estimate_return(controller(0), steps(*log))


def test_validation_reports_agreement_in_the_actions_units():
    log = lagging_log(5)
    observations, actions = (
        np.stack([one[key] for one in log.to_list()]) for key in ("observations", "actions")
    )
    found = learner_for("BC", controller(2)).evaluate(log)
    assert found["action_error"] == pytest.approx(np.abs(actions + 2 * observations).mean(), 1e-5)

    policy, log = tiny(None), logged([7, 2, 4])
    fix_outputs(policy.network, [0, 1], 0)
    ones = np.concatenate([one["actions"] for one in log.to_list()]).mean()
    assert learner_for("BC", policy).evaluate(log)["action_accuracy"] == pytest.approx(ones)


def test_the_plot_shows_logged_and_greedy_actions(tmp_path):
    log = lagging_log(3)
    (axes,) = trp.plot_actions(controller(2), log, tmp_path / "actions.png", episode=1).axes
    episode = log.to_list()[1]
    np.testing.assert_allclose(axes.lines[0].get_ydata(), episode["actions"][:, 0])
    np.testing.assert_allclose(axes.lines[1].get_ydata(), -2 * episode["observations"][:, 0], 1e-5)
    assert (tmp_path / "actions.png").exists()


def test_a_policy_that_only_repeats_its_previous_action_is_warned_of():
    rng = np.random.default_rng(0)
    actions = np.cumsum(rng.random(800) < 0.05) % 2
    log = trp.Episodes.from_arrays(
        rng.normal(size=(800, 1)), actions, np.zeros(800), np.arange(800) % 40 == 39
    )
    policy = trp.Policy.from_episodes(log, previous_action=True, units=8, seed=0)
    with pytest.warns(UserWarning, match="little but repeat `previous_action`"):
        learner_for("BC", policy, "graph", learning_rate=0.05).fit(log, epochs=30, verbose=0, seed=0)


class Falling(Lagging):
    """Pays 1 a step, for 40 steps or until the position leaves [-1.2, 1.2]."""

    def step(self, action):
        observation = super().step(action)[0]
        return observation, 1.0, bool(abs(self.position) > 1.2), self.steps == 40, {}


@pytest.mark.slow
def test_episodes_end_where_the_logged_ones_did_and_not_by_chance(monkeypatch):
    monkeypatch.setattr(dynamics, "_UPDATES", 400)
    env = trp.LearnedEnv(trp.record(controller(0), Falling, 300, seed=0, greedy=False), members=2)
    assert trp.evaluate(controller(1), Falling, 50, seed=0, verbose=0).mean_return == 40
    assert trp.estimate_return(controller(1), env).mean_return > 36
    assert trp.estimate_return(controller(0, 1), env).mean_return < 12
