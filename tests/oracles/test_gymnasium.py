"""Whatever wraps an env, our episodes and returns are Gymnasium's own."""

import functools
import warnings

import gymnasium as gym
import keras
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from kit import BOX, CHOICE, Counter, learner_for, tiny, updater_of, watch
from support import GYMNASIUM_1_4, assert_close

import tfrnnpolicy as trp
from tfrnnpolicy.envs import EnvBatch, Timestep

vector = wrappers.vector
INNER = {
    "time limit": functools.partial(wrappers.TimeLimit, max_episode_steps=12),
    "clipped reward": functools.partial(wrappers.ClipReward, min_reward=-0.5, max_reward=0.5),
    "normalised reward": wrappers.NormalizeReward,
    "normalised observation": wrappers.NormalizeObservation,
    "delay": functools.partial(wrappers.DelayObservation, delay=1),
    "sticky action": functools.partial(wrappers.StickyAction, repeat_action_probability=0.3),
}
OUTER = {
    "shifted reward": functools.partial(vector.TransformReward, func=lambda reward: reward - 2),
    "clipped reward": functools.partial(vector.ClipReward, min_reward=0.25, max_reward=0.75),
    "normalised reward": vector.NormalizeReward,
    "flipped action": functools.partial(vector.TransformAction, func=lambda action: 1 - action),
    "flat observation": vector.FlattenObservation,
}


@functools.cache
def pole_policy():
    return tiny(None, gym.make("CartPole-v1"))


class KeepsOptions(VectorWrapper):
    """Gymnasium's vector envs take `reset_mask` out of the options before its statistics look for it."""

    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=seed, options=options and dict(options))


class Witness(VectorWrapper):
    """Keeps Gymnasium's statistics of each env's episodes."""

    def __init__(self, env):
        super().__init__(vector.RecordEpisodeStatistics(KeepsOptions(env)))
        self.episodes = [[] for _ in range(env.num_envs)]

    def step(self, actions):
        *rest, info = self.env.step(actions)
        for row in np.flatnonzero(info.get("_episode", [])):
            self.episodes[row].append((info["episode"]["r"][row], info["episode"]["l"][row]))
        return *rest, info


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("mode", AutoresetMode)
@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.sampled_from(list(INNER)), unique=True),
    st.lists(st.sampled_from(list(OUTER)), unique=True),
    st.booleans(),
)
def test_episodes_equal_gymnasiums_statistics(mode, inner, outer, as_list):
    if mode == AutoresetMode.SAME_STEP and not GYMNASIUM_1_4:
        pytest.skip("before 1.4, Gymnasium's statistics lose the first step of later episodes in this mode")
    assume(mode != AutoresetMode.SAME_STEP or "flat observation" not in outer)  # Gymnasium refuses it

    def single():
        return functools.reduce(lambda env, name: INNER[name](env), inner, gym.make("CartPole-v1"))

    def play(how):
        envs = SyncVectorEnv([single] * 2, autoreset_mode=mode)
        witness = Witness(functools.reduce(lambda env, name: OUTER[name](env), outer, envs))
        played = how(
            pole_policy(), vector.DictInfoToList(witness) if as_list else witness, 6, seed=0, greedy=False
        )
        expected = np.array([episode for episodes in witness.episodes for episode in episodes[:3]])
        assert_close([played.returns, played.lengths], list(expected.T))

    play(trp.evaluate)
    play(trp.record)


class Halving(gym.Env):
    """Writes into its action, and reuses one buffer for the observations of all its instances."""

    observation_space, action_space = BOX, spaces.Box(-1, 1, (1,))
    buffer = np.zeros(1, "float32")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.own = self.np_random.normal()
        return self.observe(), {}

    def step(self, action):
        action *= 0.5
        return self.observe(), 0.0, False, False, {}

    def observe(self):
        self.buffer[0] = self.own
        return self.buffer


class OwnBuffer(Halving):
    def __init__(self):
        self.buffer = np.zeros(1, "float32")


@pytest.mark.parametrize("env", [Halving, SyncVectorEnv([OwnBuffer] * 2, copy=False)], ids=["list", "vector"])
def test_nothing_that_an_env_touches_is_kept(env):
    learner = learner_for("PPO", tiny(None, Halving(), previous_action=True), learning_rate=0)
    calls = watch(learner)
    assert learner.fit(env, 16, num_envs=2, verbose=0, seed=0).history["kl"] == pytest.approx([0], abs=1e-9)
    seen = calls[0][0]["observations"][..., 0]
    assert (seen == seen[:, :1]).all() and seen[0, 0] != seen[1, 0]


class OneSimulator(Counter):
    closed = False

    def step(self, action):
        assert not self.closed
        return super().step(action)

    def close(self):
        self.closed = True


@pytest.mark.parametrize("form", ["env", "function", "vector"])
@pytest.mark.parametrize("name", ["PPO", "R2D2"])
@pytest.mark.slow
def test_one_env_serves_both_training_and_evaluation(name, form):
    simulator = OneSimulator(7)
    env = {"env": simulator, "function": lambda: simulator, "vector": SyncVectorEnv([lambda: simulator])}[
        form
    ]
    learner = learner_for(name, tiny(None), **({"rollout_length": 10} if name == "PPO" else {}))
    calls, steps = watch(learner, update=False), 40 if name == "PPO" else 448
    callback = trp.EvaluateInEnv(env, 1)
    logs = learner.fit(env, steps, epochs=4, num_envs=1, callbacks=[callback], verbose=0, seed=0).history
    assert logs["episode_length"] == [7] * 4 and logs["eval_return"] == [14] * 4
    for windows, *_ in calls:
        seen = windows["observations"][..., 0]
        follows = windows["mask"][:, 1:] & windows["mask"][:, :-1] & ~windows["is_first"][:, 1:]
        assert (np.diff(seen)[follows] == 1).all()


class Unnamed(VectorEnv):
    """Resets within the last of its four steps, and does not say so."""

    num_envs, observation_space, action_space = 2, BOX, CHOICE

    def __init__(self, pay=1.0, gives_final=False):
        self.pay, self.gives_final, self.metadata = pay, gives_final, {}

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return np.zeros((2, 1), "float32"), {}

    def step(self, actions):
        self.count = (self.count + 1) % 4
        ended = np.full(2, not self.count)
        info = {"final_obs": np.full((2, 1), 4.0)} if self.gives_final and not self.count else {}
        return np.full((2, 1), self.count, "float32"), np.full(2, self.pay), ended, np.zeros(2, bool), info


def test_a_vector_env_that_names_no_mode_is_asked_for_it():
    with pytest.raises(ValueError, match="names no autoreset mode.*'SameStep'"):
        trp.evaluate(tiny(None), Unnamed(), 6)
    with pytest.warns(UserWarning, match="names no autoreset mode.*'SameStep'"):
        trp.evaluate(tiny(None), Unnamed(pay=0.0), 6)
    named = Unnamed()
    named.metadata = {**named.metadata, "autoreset_mode": "SameStep"}
    for env in (named, Unnamed(gives_final=True)):
        assert trp.record(tiny(None), env, 6).lengths.tolist() == [4] * 6


class MaskedOutside(VectorWrapper):
    """Hides the infos, and gives the masks by a method of the vector env itself."""

    def reset(self, **options):
        observations, self.info = self.env.reset(**options)
        return observations, {}

    def step(self, actions):
        *rest, self.info = self.env.step(actions)
        return *rest, {}

    def action_masks(self):
        return self.info["action_mask"]


@pytest.mark.parametrize("wrap", [vector.DictInfoToList, MaskedOutside])
def test_masks_are_found_behind_vector_wrappers(wrap):
    env = wrap(gym.make_vec("Taxi-v4", 2, max_episode_steps=9))
    policy = trp.Policy.from_env(env, units=4, seed=0)
    episodes = trp.record(policy, env, 4, greedy=False, seed=0)
    assert policy.masked_actions and episodes.returns.tolist() == [-9] * 4  # an illegal pick-up costs 10


def with_mask_key():
    space = spaces.Dict(obs=BOX, mask=spaces.MultiBinary(2))
    counter = Counter(masked=True)
    return wrappers.TransformObservation(
        counter, lambda seen: {"obs": seen, "mask": counter.observe()[1]["action_mask"].astype("int8")}, space
    )


def test_a_mask_under_another_key_is_pointed_out_and_can_be_named(tmp_path):
    space = with_mask_key().observation_space
    with pytest.warns(UserWarning, match="Pass `mask_key='mask'`"):
        trp.Policy(space, CHOICE, units=4)
    policy = trp.Policy(space, CHOICE, units=4, mask_key="mask", seed=0)
    learner_for("PPO", policy).fit(with_mask_key, 16, num_envs=2, verbose=0)  # the env asserts legal actions
    recorded = trp.record(policy, SyncVectorEnv([with_mask_key] * 2), 2, greedy=False)
    steps = recorded._steps
    unmasked = trp.Episodes.from_arrays(
        *(steps[name] for name in ("observations", "actions", "rewards", "terminated")),
        observation_space=space,
    )
    for episodes in (recorded, unmasked):
        assert learner_for("BC", policy).evaluate(episodes)["loss"] == 0  # only one action is ever legal
    policy.save(tmp_path / "policy.keras")
    for player in (keras.saving.load_model(tmp_path / "policy.keras"), policy.export(tmp_path / "export")):
        assert trp.Actor(player)({"obs": [0.0], "mask": [0, 1]}) == 1


def test_a_vector_env_whose_spaces_are_not_batched():
    env = SyncVectorEnv([lambda: gym.make("FrozenLake-v1")] * 3)
    env.observation_space, env.action_space = env.single_observation_space, env.single_action_space
    env.reset = lambda **_: (np.zeros(3, "int32"), {})
    env.step = lambda actions: (
        np.int32(actions),
        np.ones(3, "float32"),
        np.ones(3, bool),
        np.zeros(3, bool),
        {},
    )
    assert trp.evaluate(trp.Policy.from_env(env, units=4), env, 3).returns.tolist() == [1, 1, 1]


def test_a_reward_of_shape_one_is_a_number():
    env = wrappers.TransformReward(Counter(), lambda reward: np.array([reward]))
    assert trp.evaluate(tiny(None), env, 2).returns.tolist() == [8, 8]


class OldReset(Counter):
    def reset(self, **options):
        return super().reset(**options)[0]


class OldStep(Counter):
    def step(self, action):
        observation, reward, done, _, info = super().step(action)
        return observation, reward, done, info


@pytest.mark.parametrize(
    ("env", "api"), [(OldReset, "observation, info = "), (OldStep, "terminated, truncated, info = ")]
)
def test_an_env_of_the_old_api_is_told_the_new_one(env, api):
    with pytest.raises(TypeError, match=f"Gymnasium's API is `.*{api}"):
        trp.evaluate(tiny(None), env, 1)


def test_an_env_that_never_ends():
    logs = learner_for("PPO", tiny(None)).fit(Counter(-1), 16, verbose=0).history
    assert logs["reward_per_step"] == [2, 2] and logs["episodes"] == [0, 0]
    assert trp.plot_history(logs).axes[0].get_ylabel() == "reward per step"
    with (
        warnings.catch_warnings(),
        pytest.raises(UserWarning, match="not ended after 5,000 steps.*TimeLimit"),
    ):
        warnings.simplefilter("error", UserWarning)
        trp.evaluate(tiny(None), Counter(-1), 1)


class Whole(Counter):
    action_space = spaces.Box(-2, 2, (3,), np.int32)

    def step(self, action):
        assert action in self.action_space
        return super().step(action)


def test_an_integer_box_gets_whole_actions_within_its_bounds():
    policy = tiny(None, Whole())
    learner_for("PPO", policy).fit(SyncVectorEnv([Whole] * 2), 16, verbose=0, seed=0)
    episodes = trp.record(policy, Whole, 20, greedy=False, seed=0)
    assert set(episodes._steps["actions"].ravel()) == {-2, -1, 0, 1, 2}
    assert np.isfinite(learner_for("BC", policy).evaluate(episodes)["loss"])
    with pytest.raises(ValueError, match="at most 4,096 whole values.*TransformAction"):
        trp.Policy(BOX, spaces.Box(0, 10**6, (1,), np.int64))


@pytest.mark.parametrize(
    ("shape", "named"),
    [
        ((84, 84), "84 x 84, 1 channel"),
        ((4, 64, 48, 3), "64 x 48, 12 channel"),
        ((2, 3, 32, 40), "32 x 40, 6 channel"),
    ],
)
def test_grey_and_stacked_frames_can_have_a_cnn(shape, named, tmp_path):
    space, lines = spaces.Box(0, 255, shape, np.uint8, seed=0), []
    with pytest.warns(UserWarning, match="flattened.*`convolve_frames=True`"):
        trp.Policy(space, CHOICE, units=4)
    policy = trp.Policy(space, CHOICE, units=4, convolve_frames=True)
    policy.summary(print_fn=lines.append)
    frames = np.stack([space.sample(), space.sample()])
    policy.adapt(frames)
    assert f"observation: {named}" in lines[0] and policy.count_params() < 50_000
    policy.save(tmp_path / "policy.keras")
    assert_close(
        keras.saving.load_model(tmp_path / "policy.keras")(frames[None]).value, policy(frames[None]).value
    )


class Coins(EnvBatch):
    """A user's own batch: one-step episodes that pay for naming the side shown, in one reused array."""

    num_envs, observation_space, action_space = 8, BOX, CHOICE

    def __init__(self):
        self.sides = np.zeros((8, 1))

    def reset(self, seed):
        self.rng = np.random.default_rng(seed)
        return self.show(np.zeros(8), False)

    def send(self, actions):
        self.paid = actions == self.sides[:, 0]

    def receive(self):
        return self.show(self.paid, True)

    def show(self, rewards, ended):
        self.sides[:] = self.rng.integers(2, size=(8, 1))
        yes, no = np.ones(8, bool), np.zeros(8, bool)
        return Timestep(
            self.sides, yes, yes, rewards, yes & ended, no, final_observations=self.sides if ended else None
        )


def test_sampling_does_not_share_its_random_numbers_with_an_env_seeded_alike():
    policy = trp.Policy.from_env(Coins(), units=8, seed=0)
    assert trp.evaluate(policy, Coins(), 400, seed=1, greedy=False).mean_return == pytest.approx(0.5, abs=0.1)


def test_a_users_own_env_batch_trains():
    policy = trp.Policy.from_env(Coins(), units=8, seed=0)
    learner_for("PPO", policy, "graph", learning_rate=0.03).fit(Coins(), 1280, verbose=0, seed=0)
    assert trp.evaluate(policy, Coins(), 40, seed=1).mean_return == 1


def test_the_collector_gives_rollouts_that_go_on_from_each_other():
    policy = tiny("gru")
    with trp.Collector(policy, lambda: Counter(5), num_envs=2, seed=0) as collector:
        first, second = collector.collect(3), collector.collect(4)
        assert [(one.env, one.total_reward, one.length) for one in collector.envs.finished] == [
            (0, 10, 5),
            (1, 10, 5),
        ]
    assert second["observations"][0, :, 0].tolist() == [3, 4, 0, 1]
    for rollout in (first, second):
        outputs = policy.unroll(rollout["observations"], is_first=rollout["is_first"], state=rollout["state"])
        assert_close(
            [outputs.value, outputs.distribution.log_prob(rollout["actions"])],
            [rollout["value"], rollout["log_prob"]],
        )


@pytest.mark.slow
def test_breakout_trains_with_default_settings():
    gym.register_envs(pytest.importorskip("ale_py"))
    env = gym.make_vec("ALE/Breakout-v5", 2)
    learner = trp.PPO(trp.LSTMPolicy.from_env(env, seed=0), rollout_length=8)
    assert np.isfinite(learner.fit(env, 32, verbose=0, seed=0).history["loss"]).all()
    assert updater_of(learner).compiled_updates.mode == "graph"
