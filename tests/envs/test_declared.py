"""What an env gives is what it declared, or the user is told; and every remedy works."""

import contextlib
import functools
import warnings

import gymnasium as gym
import numpy as np
import pettingzoo
import pytest
from games.inns import ParallelInn
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from kit import Counter, learner_for, tiny, watch
from pettingzoo.utils.conversions import turn_based_aec_to_parallel
from pettingzoo.utils.wrappers import MultiEpisodeEnv
from support import assert_close, perturbed

import tfrnnpolicy as trp


class Sloppy(Counter):
    """Gives these numbers, whatever its space says."""

    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, space, values):
        super().__init__(length=len(values) - 1)
        self.observation_space, self.values = space, values

    def observe(self):
        return np.full(self.observation_space.shape, self.values[self.count]), {}


DECLARED = st.one_of(
    st.builds(
        lambda dtype, shape: spaces.Box(0, 1, shape, dtype),
        st.sampled_from([np.uint8, np.int32, np.float16, np.float64]),
        st.sampled_from([(1,), (2, 2)]),
    ),
    st.sampled_from([spaces.Discrete(2), spaces.MultiBinary(2)]),
)


@settings(max_examples=8, deadline=None, derandomize=True, phases=[Phase.generate])
@given(DECLARED, st.lists(st.sampled_from([0, 1, 0.4, 0.6, -3.0, 300.0]), min_size=4, max_size=4))
def test_the_live_policy_the_replay_and_the_export_see_the_same_values(tmp_path_factory, space, values):
    make = functools.partial(Sloppy, space, values)
    policy = perturbed(tiny(None, make()))
    try:
        with warnings.catch_warnings(record=True) as told:
            warnings.simplefilter("always")
            (live,) = trp.record(policy, make, 1).to_list()
    except ValueError as error:
        assert "`observation`" in str(error)
        return
    seen = live["observations"].reshape(3, -1)[:, 0]
    assert np.allclose(seen, values[:3], atol=1e-3) or any("uint8" in str(one.message) for one in told)
    (served,) = trp.record(policy.export(tmp_path_factory.mktemp("export")), make, 1).to_list()
    assert_close(served["actions"], live["actions"])
    raw = np.array([[np.full(space.shape, value) for value in values[:3]]])
    assert_close(policy.unroll(raw).distribution.mode()[0], live["actions"])
    learner = learner_for("SAC", policy, updates_per_step=1 / 8)
    calls = watch(learner, update=False)
    learner.fit(make, 128, num_envs=1, sequence_length=2, burn_in=0, verbose=0)
    windows = calls[0][0]
    assert set(windows["observations"][windows["loss_mask"]].ravel().tolist()) == set(seen.tolist())


def test_fractions_in_a_uint8_box_are_rounded_with_a_warning():
    env = Sloppy(spaces.Box(0, 1, (1,), np.uint8), [0.4, 0.6, 0.4])
    with pytest.warns(UserWarning, match="dtype uint8"):
        assert trp.record(tiny(env=env), env, 1).to_list()[0]["observations"].tolist() == [[0], [1]]


def test_stacked_frames_with_channels_first_get_a_remedy_that_works():
    env = Sloppy(spaces.Box(0, 255, (12, 84, 84), np.uint8), [0, 0])
    with pytest.warns(UserWarning, match=r"ReshapeObservation\(env, \(12, 1, 84, 84\)\)"):
        tiny(None, env)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        policy = tiny(None, gym.wrappers.ReshapeObservation(env, (12, 1, 84, 84)), convolve_frames=True)
    assert next(weight for weight in policy.trainable_weights if len(weight.shape) == 4).shape[2] == 12


class SometimesSuccessful(Counter):
    def observe(self):
        succeeds = self.count == self.length and self.np_random.random() < 0.25
        return super().observe()[0], {"is_success": True} if succeeds else {}


def test_a_key_of_info_that_only_some_episodes_have_is_warned_of():
    with pytest.warns(UserWarning, match="'is_success', which only some episodes"):
        trp.evaluate(tiny(), SometimesSuccessful, 40, seed=0, info_keys=["is_success"])
    with pytest.warns(UserWarning, match="'is_success', which only some episodes"):
        learner_for("PPO").fit(SometimesSuccessful, 128, info_keys=["is_success"], seed=0, verbose=0)


class GloballyRandom(Counter):
    def observe(self):
        return np.random.normal(size=1).astype("float32"), {}


@pytest.mark.parametrize("workers", [None, 1])
def test_an_env_that_draws_from_the_global_generator_is_warned_of(workers):
    with pytest.warns(UserWarning, match="global generator of `np.random`"):
        trp.evaluate(tiny(), GloballyRandom, 2, seed=0, workers=workers)


def test_short_calls_of_fit_that_never_end_an_episode_are_warned_of():
    learner, make = learner_for("PPO"), functools.partial(Counter, 200)
    learner.fit(make, 16, num_envs=2, verbose=0)
    with pytest.warns(UserWarning, match="No episode ended in this call"):
        learner.fit(make, 16, num_envs=2, verbose=0)


class Unlike(ParallelInn):
    """One guest sees other things than the rest."""

    def observation_space(self, agent):
        return spaces.Discrete(2) if agent == "cy" else super().observation_space(agent)

    def _changed(self, observations):
        return {agent: 1 if agent == "cy" else seen for agent, seen in observations.items()}

    def reset(self, *args, **options):
        observations, infos = super().reset(*args, **options)
        return self._changed(observations), infos

    def step(self, actions):
        observations, *rest = super().step(actions)
        return self._changed(observations), *rest


def test_only_the_learners_seats_need_equal_spaces():
    versus = trp.Versus(Unlike, "random", seats=["ann"])
    found = trp.evaluate(trp.Policy.from_env(versus, units=8), versus, 6, seed=0)
    assert found.agents.tolist() == ["ann"] * 6
    with pytest.raises(ValueError, match="different observation spaces"):
        trp.Policy.from_env(Unlike)


def test_a_nan_reward_of_the_opponent_names_the_agent():
    class Broken(ParallelInn):
        def step(self, actions):
            observations, rewards, *rest = super().step(actions)
            return observations, {name: np.nan if name == "cy" else x for name, x in rewards.items()}, *rest

    versus = trp.Versus(Broken, "random", seats=["ann"])
    with pytest.raises(ValueError, match="nan for the agent 'cy'"):
        trp.evaluate(trp.Policy.from_env(versus, units=8), versus, 10, seed=0)


@pytest.mark.parametrize(
    ("game", "wrap", "words"),
    [
        ("tictactoe-v3", lambda env: MultiEpisodeEnv(env, 5), "without that wrapper"),
        ("rps-v2", turn_based_aec_to_parallel, "Pass the turn-based env itself"),
    ],
)
def test_wrappers_that_garble_a_game_are_refused(game, wrap, words):
    with pytest.raises(ValueError, match=words):
        trp.Policy.from_env(lambda: wrap(pettingzoo.make("aec", f"classic/{game}")))


def test_vector_envs_that_share_their_metadata_keep_their_own_autoreset_mode():
    first, second = (
        SyncVectorEnv([functools.partial(Counter, 10)], autoreset_mode=mode)
        for mode in (AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP)
    )
    first.metadata = second.metadata
    assert [trp.evaluate(tiny(), env, 3).lengths.tolist() for env in (first, second)] == [[10] * 3] * 2


def test_info_may_have_keys_that_are_no_text():
    class Counting(Counter):
        def observe(self):
            return super().observe()[0], {"counts": {0: 1}}

    env = SyncVectorEnv([Counting] * 2, autoreset_mode=AutoresetMode.SAME_STEP)
    assert trp.evaluate(tiny(), env, 4).returns.tolist() == [8] * 4


def test_a_mask_that_allows_nothing_names_a_wrapper_that_mends_it():
    class DeadEnd(Counter):
        def observe(self):
            return super().observe()[0], {"action_mask": np.array([0, self.count < 3], np.int8)}

    policy = tiny(masked_actions=True)
    with pytest.raises(ValueError, match="UnmaskDeadEnds"):
        trp.evaluate(policy, DeadEnd, 1)
    (episode,) = trp.record(policy, lambda: trp.envs.UnmaskDeadEnds(DeadEnd()), 1).to_list()
    assert episode["action_mask"].tolist() == [[False, True]] * 3 + [[True, True]]


class WithoutSeed(Counter):
    def reset(self):
        return super().reset()


class WithCost(Counter):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward, 0.5, *rest


class TwoObjectives(Counter):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, np.array([reward, 1.0]), *rest


class VecEnv:
    def env_method(self): ...


@pytest.mark.parametrize(
    ("env", "words"),
    [
        (WithoutSeed, r"def reset\(self, \*, seed=None, options=None\)"),
        (WithCost, "If the third value is a cost"),
        (TwoObjectives, "TransformReward"),
        (VecEnv(), "pass the list of functions"),
    ],
)
def test_another_api_gets_its_own_remedy(env, words):
    with pytest.raises((TypeError, ValueError), match=words):
        trp.evaluate(tiny(), env, 1)


def test_the_remedy_for_a_vector_reward_works():
    env = gym.wrappers.TransformReward(TwoObjectives(), lambda reward: float(np.dot(reward, [1, 3])))
    with contextlib.closing(env):
        assert trp.evaluate(tiny(), env, 1).returns.tolist() == [20]
