"""Envs in worker processes give what they give in this one, and their failures are errors."""

import functools
import multiprocessing
import os
import signal
import subprocess
import sys

import gymnasium as gym
import numpy as np
import psutil
import pytest
import tensorflow as tf
from kit import Counter, learner_for, same, snapshot, tiny
from support import perturbed

import tfrnnpolicy as trp
from tfrnnpolicy._internal import trees
from tfrnnpolicy.envs import Dispatch, open_envs


class Failing(Counter):
    def __init__(self, how):
        super().__init__()
        self.how = how

    def step(self, action):
        if self.how == "raises":
            raise KeyError("the simulator broke")
        if self.how == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        return tf.ones(2) + 1


def test_rollouts_do_not_depend_on_the_number_of_workers():
    policy = perturbed(tiny(env=Dispatch(), pointer="jobs"))

    def rollout(workers):
        with trp.Collector(policy, Dispatch, num_envs=5, workers=workers, seed=3, mode="graph") as collector:
            return trees.flatten(collector.collect(30))

    alone = rollout(None)
    assert all(same(alone, rollout(workers)) for workers in (1, 2, 5))
    assert not multiprocessing.active_children()


@pytest.mark.slow
def test_training_and_evaluating_do_not_depend_on_it():
    def run(workers):
        learner = learner_for("PPO", tiny(env=gym.make("CartPole-v1")), "graph")
        learner.fit("CartPole-v1", 96, num_envs=4, workers=workers, seed=0, verbose=0)
        found = trp.evaluate(learner.policy, "CartPole-v1", 5, workers=workers, seed=0, greedy=False)
        return [*snapshot(learner), found.returns]

    assert same(run(0), run(3))


def test_methods_and_attributes_reach_every_env():
    envs = open_envs(Counter, 3, workers=2)
    envs.set_attr("length", 9)
    assert envs.call("length") == [9, 9, 9]
    envs.close()


def test_an_exception_arrives_with_its_traceback():
    with pytest.raises(KeyError, match="the simulator broke") as caught:
        trp.evaluate(tiny(), functools.partial(Failing, "raises"), 4, workers=2)
    assert "in step" in str(caught.value.__cause__) and __file__ in str(caught.value.__cause__)
    assert not multiprocessing.active_children()


@pytest.mark.parametrize(
    ("how", "error", "words"),
    [("dies", ChildProcessError, "killed by SIGKILL"), ("computes", RuntimeError, "TensorFlow in a forked")],
)
def test_what_would_hang_is_an_error(how, error, words):
    with pytest.raises(error, match=words):
        trp.evaluate(tiny(), functools.partial(Failing, how), 4, workers=2)
    assert not multiprocessing.active_children()


@pytest.mark.parametrize(("env", "words"), [(Counter(), "already 1 env"), (Counter, "only 2 envs")])
def test_workers_need_envs_to_share_out(env, words):
    with pytest.raises(ValueError, match=words):
        open_envs(env, default=2, workers=3)


@pytest.mark.slow
def test_no_worker_outlives_a_killed_parent():
    script = (
        "import time, tfrnnpolicy as trp\n"
        "envs = trp.envs.open_envs('CartPole-v1', 2, workers=2)\n"
        "print('ready', flush=True)\n"
        "time.sleep(600)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"ready\n"
        workers = psutil.Process(parent.pid).children()
        parent.kill()
        assert parent.stdout.read() == b""  # which returns once every worker has let go of the pipe
    assert len(workers) == 2


def test_a_native_vector_env_gives_what_its_own_statistics_say():
    env = gym.wrappers.vector.RecordEpisodeStatistics(gym.make_vec("CartPole-v1", 40), buffer_length=10_000)
    with trp.Collector(tiny(env=gym.make("CartPole-v1")), env, seed=0, mode="graph") as collector:
        rollout = collector.collect(60)
    assert sorted(episode.length for episode in collector.envs.finished) == sorted(env.length_queue)
    assert np.array_equal(rollout["rewards"], rollout["mask"])
