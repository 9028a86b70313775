"""Each hint is given for a run that shows its trouble, and a good run gets none."""

import math

import gymnasium as gym
import keras
import numpy as np
import pytest
from gymnasium import spaces
from kit import BOX, Counter, learner_for, tiny

import tfrnnpolicy as trp
from tfrnnpolicy.envs.checked import Finished
from tfrnnpolicy.training.hints import Run, hints
from tfrnnpolicy.training.play_record import PlayRecord

EPISODES_IN_AN_EPOCH = 20
SOLVED = [20, 200, 480, 300, 500, 490, 500, 500]
FLAT = [20] * 8
LEVELLED_OFF = [20, 150, 200, 200, 200, 200, 200, 200]
# A solved task shows these too, so they are named only as the causes of a poor return.
CAUSES = [
    ({"entropy": [0.69, 0.2] + [0.005] * 6}, "entropy collapsed early, to 0.005"),
    ({"explained_variance": [0.5, 0.5] + [0.04] * 6}, "`explained_variance` 0.04"),
    ({"stopped_early": [1, 1, 1, 1, 1, 1, 0, 0]}, "75% of the rollouts"),
]


@pytest.fixture(scope="module")
def policy():
    return tiny()


def hints_for(policy, returns, *, terminates=False, threshold=None, actions=None, reach=128, **logs):
    """Of a run whose episodes scatter around each epoch's return, and last as many steps as they return."""
    rng, play = np.random.default_rng(0), PlayRecord(True, threshold)
    real = np.ones(EPISODES_IN_AN_EPOCH, bool)
    for mean in returns:
        totals = mean + 0.05 * abs(mean) * rng.normal(size=len(real))
        steps = {"mask": real, "terminated": real & terminates, "truncated": real & (not terminates)}
        steps |= {"rewards": totals, "actions": np.zeros(len(real), int) if actions is None else actions}
        play.add(steps, [Finished(0, total, int(abs(total)), {}) for total in totals])
    history = {"loss": [1.0] * len(returns), "episode_return": returns, **logs}
    return hints(Run(history, policy, reach, abs(returns[-1]), play))


@pytest.mark.parametrize("threshold", [None, 475])
@pytest.mark.parametrize("logs", [{}, *(logs for logs, _ in CAUSES), {"reach": 4}])
def test_a_solved_run_gets_none(policy, logs, threshold):
    assert hints_for(policy, SOLVED, threshold=threshold, **logs) == []


def test_a_pole_that_no_longer_falls_had_something_to_learn(policy):
    play, real = PlayRecord(True), np.ones(100, bool)
    for length, falls in ((20, True), (200, False)):
        steps = {"mask": real, "terminated": real & falls, "truncated": real & (not falls)}
        steps |= {"rewards": np.ones(100), "actions": np.zeros(100, int)}
        play.add(steps, [Finished(0, length, length, {})] * 100)
    history = {"loss": [1.0] * 4, "episode_return": [20, 200, 200, 200]}
    assert hints(Run(history, policy, 128, 200, play)) == []


@pytest.mark.parametrize(
    ("is_new", "reward", "noise_horizon", "words"),
    [
        (True, 0, 1, "noise_horizon=30"),
        (True, 0, 30, "demonstrations"),
        (False, 0, 1, "paid 0"),
        (False, 1, 1, None),
    ],
)
def test_constant_rewards_in_an_episode_that_never_ends(policy, is_new, reward, noise_horizon, words):
    play, real = PlayRecord(is_new), np.ones(9, bool)
    play.add(
        {
            "mask": real,
            "terminated": ~real,
            "truncated": ~real,
            "rewards": 1.0 * reward * real,
            "actions": real,
        },
        [],
    )
    found = hints(Run({"loss": [1.0] * 4}, policy, 128, math.nan, play, noise_horizon=noise_horizon))
    assert [words in hint for hint in found] == ([True] if words else [])


def test_a_run_that_is_solved_only_in_its_last_epoch_gets_none(policy):
    assert hints_for(policy, [*LEVELLED_OFF, *[200] * 11, 500], terminates=True, threshold=475) == []


def test_a_flat_return(policy):
    (hint,) = hints_for(policy, FLAT)
    assert "did not clearly rise" in hint


@pytest.mark.parametrize(("logs", "words"), [*CAUSES, ({"reach": 1}, "gradients reach back 1.")])
def test_a_possible_cause_follows_its_symptom(policy, logs, words):
    symptom, cause = hints_for(policy, FLAT, **logs)
    assert "did not clearly rise" in symptom and words in cause


def test_attention_that_is_too_short_is_a_possible_cause():
    short_sighted = trp.TransformerPolicy(BOX, spaces.Discrete(2), units=8, memory=4, num_layers=2, seed=0)
    assert "attention reaches back 6" in hints_for(short_sighted, [100] * 8)[1]


def test_a_plateau_is_named_if_its_episodes_terminate_or_the_env_asks_for_more(policy):
    assert hints_for(policy, LEVELLED_OFF) == []
    (hint,) = hints_for(policy, LEVELLED_OFF, terminates=True)
    assert "still end by termination" in hint
    (hint,) = hints_for(policy, LEVELLED_OFF, threshold=475)
    assert "far below the 475" in hint


def test_a_run_that_is_still_rising_has_no_plateau(policy):
    rising = [20, 50, 80, 110, 140, 170, 200, 230]
    assert hints_for(policy, rising, terminates=True, threshold=300) == []
    (hint,) = hints_for(policy, rising, terminates=True, threshold=1000)
    assert hint.endswith("Train for longer.")


def test_a_rise_that_is_nothing_beside_the_way_to_go_is_a_plateau(policy):
    (hint,) = hints_for(policy, [-16, -11, -8, -6, -4, -3, -2, -1], threshold=90)
    assert "too slowly" in hint and "noise_horizon" in hint


@pytest.mark.parametrize(("spread", "is_hinted"), [(20, True), ([20, 2000], True), (2000, False)])
def test_actions_that_fill_little_of_wide_bounds(spread, is_hinted):
    wide = trp.Policy(BOX, spaces.Box(0, 3000, (2,)), None, units=8, seed=0)
    actions = np.random.default_rng(0).uniform(0, spread, (EPISODES_IN_AN_EPOCH, 2))
    found = hints_for(wide, [-9e4, -3e4, -9e3, -5e3, -3e3, -2e3, -2e3, -2e3], actions=actions)
    assert ["action_range=" in hint for hint in found] == [True] * is_hinted


def test_a_slump_at_the_end(policy):
    (hint,) = hints_for(policy, [20, 480, 490, 500, 495, 498, 400, 150])
    assert "reached 500, and ended at 150" in hint


def test_greedy_play_that_is_far_worse(policy):
    (hint,) = hints_for(policy, SOLVED, eval_return=[100] * 8)
    assert "Greedy play returns 100" in hint


def test_noise_is_seldom_taken_for_a_slump(policy):
    flat = np.random.default_rng(0).normal(size=(200, 20))
    runs = [
        Run({"loss": row, "episode_return": row}, policy, 128, math.nan, PlayRecord(False)) for row in flat
    ]
    assert sum(len(hints(run)) for run in runs) <= 4


def test_fit_prints_and_keeps_them(capsys):
    def constant_reward():
        return gym.wrappers.TransformReward(Counter(2, (False, True)), lambda _: -1.0)

    history = learner_for("PPO", tiny(None)).fit(constant_reward, 128, num_envs=4, verbose=2, seed=0)
    (hint,) = history.hints
    assert "Every step paid -1" in hint and "`noise_horizon=30`" in hint
    assert f"Hint: {hint}" in capsys.readouterr().out


def test_a_resumed_run_is_judged_from_its_first_episodes(tmp_path):
    def fit(*callbacks):
        learner = learner_for("PPO", tiny(None), learning_rate=0)
        options = {"num_envs": 8, "epochs": 8, "checkpoint_dir": tmp_path, "verbose": 0, "seed": 0}
        return learner.fit(Counter, 512, callbacks=callbacks, **options)

    class CrashError(Exception):
        pass

    def crash(epoch, _):
        if epoch == 3:
            raise CrashError

    with pytest.raises(CrashError):
        fit(keras.callbacks.LambdaCallback(on_epoch_begin=crash))
    assert "did not clearly rise" in fit().hints[0]
