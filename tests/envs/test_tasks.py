"""The bundled tasks follow Gymnasium's rules, and their stated returns are right."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from tfrnnpolicy.envs import Dispatch, HideObservations, RecallCue, TMaze

RIGHT, UP, LEFT, DOWN = range(4)


def returns(env, choose, episodes):
    """`choose(first observation, observation)` gives each action."""
    totals = np.zeros(episodes)
    env.reset(seed=0)
    for episode in range(episodes):
        first = observation = env.reset()[0]
        ended = False
        while not ended:
            observation, reward, ended, _, _ = env.step(choose(first, observation))
            assert observation in env.observation_space
            totals[episode] += reward
    return totals


def name_cue(first, observation):
    return int(first[:-1].argmax())


def give_sign(first, observation):
    return np.float32([first[1] - 0.5])


def turn(first, observation):
    return RIGHT if not observation[0] else UP if first[1] > 0 else DOWN


def pick_job(first, observation):
    jobs = observation["jobs"]
    return int((jobs[:, first["cue"].argmax()] * observation["action_mask"][: len(jobs)]).argmax())


class AllowedOnly(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """`check_env` samples actions without regard to masks; this takes the first allowed one instead."""

    def __init__(self, env):
        gym.utils.RecordConstructorArgs.__init__(self)
        gym.Wrapper.__init__(self, env)

    def step(self, action):
        return self.env.step(int(self.unwrapped._allowed.argmax()))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("CartPoleNoVelocity", {}),
        ("PendulumNoVelocity", {}),
        ("RecallCue", {}),
        ("RecallCue", {"masked": True}),
        ("RecallCue", {"continuous": True}),
        ("TMaze", {}),
        ("Dispatch", {}),
    ],
)
def test_gymnasium_accepts(name, options):
    env = gym.make(f"tfrnnpolicy/{name}-v0", **options)
    masked = name == "Dispatch" or "masked" in options
    check_env(AllowedOnly(env) if masked else env, skip_render_check=True)


@pytest.mark.parametrize(
    ("env", "oracle"),
    [
        (RecallCue(), name_cue),
        (RecallCue(length=3, cues=4, masked=True), name_cue),
        (RecallCue(continuous=True), give_sign),
        (TMaze(5), turn),
        (Dispatch(), pick_job),
        (Dispatch(max_jobs=16), pick_job),
    ],
)
def test_stated_returns(env, oracle):
    assert (returns(env, oracle, 50) == env.best_return).all()
    forgetful = returns(env, lambda first, observation: oracle(observation, observation), 1000)
    assert forgetful.mean() == pytest.approx(env.memoryless_return, abs=0.05)


@pytest.mark.parametrize(("name", "kept", "limit"), [("CartPole", [0, 2], 500), ("Pendulum", [0, 1], 200)])
def test_velocities_are_hidden(name, kept, limit):
    env, full = gym.make(f"tfrnnpolicy/{name}NoVelocity-v0", render_mode="rgb_array"), gym.make(f"{name}-v1")
    assert (env.render_mode, env.spec.max_episode_steps) == ("rgb_array", limit)
    np.testing.assert_array_equal(env.reset(seed=1)[0], full.reset(seed=1)[0][kept])
    action = np.ones(env.action_space.shape, env.action_space.dtype)[()]
    np.testing.assert_array_equal(env.step(action)[0], full.step(action)[0][kept])
    assert gym.make_vec(env.spec.id, 2).reset(seed=0)[0].shape == (2, 2)


def test_recall_shows_the_cue_once_and_flags_the_last_step():
    env = RecallCue(length=4)
    seen = np.array([env.reset(seed=0)[0]] + [env.step(0)[0] for _ in range(3)])
    assert seen[:, :2].sum(1).tolist() == [1, 0, 0, 0]
    assert seen[:, 2].tolist() == [0, 0, 0, 1]


def test_recall_forbids_only_decoys():
    env = RecallCue(masked=True)
    masks = np.array([env.reset(seed=seed)[1]["action_mask"] for seed in range(40)])
    assert masks[:, :2].all() and masks[:, 2:].any(0).all() and not masks[:, 2:].all(0).any()
    seed, action = np.argwhere(masks == 0)[0].tolist()
    env.reset(seed=seed)
    with pytest.raises(ValueError, match="illegal"):
        env.step(action)


def test_tmaze_walls_and_penalties():
    env = TMaze(4)
    env.reset(seed=0)
    steps = [env.step(action) for action in (RIGHT, UP, LEFT, LEFT, RIGHT)]
    assert [step[1] for step in steps] == [0, -0.25, -0.25, -0.25, 0]
    assert [step[2] for step in steps] == [False] * 4 + [True]
    assert not np.any([step[0] for step in steps])
    env.reset()
    assert [env.step(action)[0].tolist() for action in [RIGHT] * 4 + [DOWN]][-2:] == [[1, 0], [1, -1]]


def test_dispatch_varies_its_lists_and_refuses_illegal_jobs():
    env = Dispatch()
    starts = [env.reset(seed=seed)[0] for seed in range(60)]
    assert {len(start["jobs"]) for start in starts} == set(range(3, 9))
    assert not any(start["action_mask"][len(start["jobs"]) :].any() for start in starts)
    seed = next(i for i, start in enumerate(starts) if not start["action_mask"][: len(start["jobs"])].all())
    env.reset(seed=seed)
    with pytest.raises(ValueError, match="illegal"):
        env.step(starts[seed]["action_mask"].argmin())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: HideObservations(TMaze(), [2]), "`indices`"),
        (lambda: HideObservations(TMaze(), [0, 1]), "at least one"),
        (lambda: HideObservations(Dispatch(), [0]), "expected a Box"),
        (lambda: RecallCue(length=1), "`length`"),
        (lambda: RecallCue(cues=3, continuous=True), "`continuous`"),
        (lambda: TMaze(0), "`length`"),
        (lambda: Dispatch(max_jobs=2), "`max_jobs`"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()
