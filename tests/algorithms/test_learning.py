"""Every learner and every core learns to remember. Each learner takes the spaces that it should."""

import functools
import itertools

import gymnasium as gym
import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from kit import LEARNERS, learner_for, same, tiny
from support import CORES

import tfrnnpolicy as trp
from tfrnnpolicy.envs import Dispatch, RecallCue

RECALL = functools.partial(RecallCue, length=3, masked=True)
_REPLAY = {"updates_per_step": 1 / 16, "warmup_steps": 128, "target_rate": 0.2, "discount": 0.5}
_ROLLOUTS = {"rollout_length": 6, "update_epochs": 3, "entropy_weight": 0.05, "discount": 0.9}
_SIZES = {"sequence_length": 3, "burn_in": 0, "batch_size": 32}
# The learner's settings, and those of `fit`. With faster rates or less training, success depends on the seed.
BUDGETS = {
    "PPO": ({**_ROLLOUTS, "learning_rate": 0.01}, {"env_steps": 15_000, "num_envs": 64, "batch_size": 64}),
    "BC": ({"learning_rate": 0.01}, {"epochs": 60}),
    "IQL": ({"learning_rate": 0.005}, {"epochs": 40}),
    "MARWIL": ({"beta": 2, "learning_rate": 0.005}, {"epochs": 24}),
    "SAC": ({**_REPLAY, "learning_rate": 0.01}, {"env_steps": 3000, **_SIZES}),
    "R2D2": ({**_REPLAY, "learning_rate": 0.002}, {"env_steps": 6000, **_SIZES}),
}


@functools.cache
def recall_logs(expert):
    """Random play, which MARWIL must improve on, or its successes alone, which BC can copy."""
    policy = tiny(None, RECALL(), masked_actions=True)
    episodes = trp.record(policy, RECALL, 400, seed=0, greedy=False)
    return episodes[episodes.returns > 0] if expert else episodes


def trained_return(name, core, mode="graph"):
    policy, (settings, sizes) = tiny(core, RECALL(), masked_actions=True, units=16), BUDGETS[name]
    source = RECALL if "env_steps" in sizes else recall_logs(name == "BC")
    learner_for(name, policy, mode, **settings).fit(source, **sizes, verbose=0, seed=0)
    return trp.evaluate(policy, RECALL, 200, seed=1).mean_return


# Every learner with the LSTM and with one other core, and PPO with all. test_padding.py updates every pair.
PAIRS = {(name, "lstm") for name in LEARNERS} | {("PPO", core) for core in CORES}
PAIRS |= set(zip(LEARNERS, itertools.cycle(core for core in CORES if core != "lstm")))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "core"), sorted(PAIRS))
def test_memory_beats_the_memoryless_ceiling(name, core):
    # The env raises on an illegal action. The LSTM takes the default path, through XLA.
    assert trained_return(name, core, "xla" if core == "lstm" else "graph") > 0.9


@pytest.mark.parametrize("name", ["PPO", "BC"])
@pytest.mark.slow
def test_without_memory_the_ceiling_holds(name):
    assert 0.38 < trained_return(name, None) < 0.62


@pytest.mark.slow
def test_sac_remembers_with_continuous_actions():
    env = functools.partial(RecallCue, length=3, continuous=True)
    learner = learner_for("SAC", tiny("gru", env(), units=16), "graph", learning_rate=0.01, **_REPLAY)
    learner.fit(env, 3000, **_SIZES, verbose=0, seed=0)
    assert trp.evaluate(learner.policy, env, 100, seed=1).mean_return > 0.9


class Everything(gym.Env):
    """Observes an image, a list, text and a critic's key. Its actions are nested and partly masked."""

    def __init__(self, continuous):
        self.observation_space = spaces.Dict(
            image=spaces.Box(0, 255, (5, 5, 3), np.uint8),
            parts=spaces.Tuple([spaces.Discrete(3, start=1), spaces.Sequence(spaces.Box(0, 1, (2,)))]),
            secret=spaces.Box(0, 1, (1,)),
            mission=spaces.Text(5),
        )
        more = {"force": spaces.Box(-2, 3, (2,))} if continuous else {}
        self.action_space = spaces.Dict(
            [
                ("pick", spaces.MultiDiscrete([2, 3], start=[1, 0])),
                *more.items(),
                ("flag", spaces.Discrete(2)),
            ]
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1000)))
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action in self.action_space and action["pick"][1] != 0 and action["flag"] == 1
        return self.observation_space.sample(), 1.0, *(self.np_random.random(2) < 0.15), {}

    def action_masks(self):
        return np.array([1, 1, 0, 1, 1, 0, 1])


def everything(name):
    env = functools.partial(Everything, continuous=name != "R2D2")
    options = {"ignore_keys": ["mission"], "critic_keys": ["secret"], "previous_action": True}
    return env, trp.GRUPolicy.from_env(env, units=8, seed=0, **options)


def pointer(_):
    return functools.partial(Dispatch, 6, length=3), tiny("gru", Dispatch(4), pointer="jobs")


@pytest.mark.parametrize("task", [everything, pointer])
@pytest.mark.parametrize("name", LEARNERS)
@pytest.mark.slow
def test_structured_spaces_train_from_envs_and_logs(name, task):
    env, policy = task(name)
    learner, before = learner_for(name, policy), policy.network.actor.get_weights()
    episodes = None if name == "PPO" else trp.record(policy, env, 3, seed=0, greedy=False, num_envs=1)
    sizes = {"sequence_length": 3, "burn_in": 1, "verbose": 0, "seed": 0}
    if name in ("BC", "MARWIL", "IQL"):
        history = learner.fit(episodes, epochs=1, **sizes)
    else:
        history = learner.fit(env, 128, num_envs=16, batch_size=48, prefill=episodes, **sizes)
    assert np.isfinite(history.history["loss"]).all()
    assert not same(before, policy.network.actor.get_weights())


class OnTheHost(keras.layers.Layer):
    def call(self, observation):
        return tf.ensure_shape(tf.numpy_function(np.tanh, [observation], tf.float32), observation.shape)


def test_a_layer_that_xla_cannot_compile_falls_back_to_a_graph(xla):
    learner = LEARNERS["PPO"](tiny(None, RecallCue(), encoder=OnTheHost()))
    with pytest.warns(UserWarning, match="without XLA"):
        history = learner.fit(RecallCue, 16, num_envs=2, batch_size=2, verbose=0, seed=0)
    assert np.isfinite(history.history["loss"]).all() and learner.optimizer.iterations.numpy() == 1
