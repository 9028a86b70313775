"""What the learners' tests share: small learners, envs and logs."""

import functools

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from support import CORES

import tfrnnpolicy as trp
from tfrnnpolicy.training.metrics import RunningMeans
from tfrnnpolicy.training.sources.base import Outcome

_REPLAY = {"warmup_steps": 0, "replay_capacity": 4000, "updates_per_step": 1 / 128}
LEARNERS = {
    "PPO": functools.partial(trp.PPO, rollout_length=8, update_epochs=1),
    "BC": trp.BC,
    "MARWIL": trp.MARWIL,
    "IQL": trp.IQL,
    "SAC": functools.partial(trp.SAC, **_REPLAY),
    "R2D2": functools.partial(trp.R2D2, n_step=2, **_REPLAY),
}
ONLINE, OFFLINE = ["PPO", "SAC", "R2D2"], ["BC", "MARWIL", "IQL", "SAC", "R2D2"]
BOX, CHOICE = spaces.Box(-np.inf, np.inf, (1,)), spaces.Discrete(2)


def learner_for(name, policy=None, mode="eager", **settings):
    """A small learner. Running eagerly is cheapest for a few updates, and a graph for many."""
    learner = LEARNERS[name](tiny() if policy is None else policy, **settings)
    learner.compile(learner.optimizer, run_eagerly=mode == "eager", jit_compile=mode == "xla")
    return learner


def tiny(core="gru", env=None, **options):
    """A policy for `Counter` and `logged`, or for `env`. A `core` of None has no memory."""
    found = (BOX, CHOICE) if env is None else (env.observation_space, env.action_space)
    if core is None:
        return trp.Policy(*found, None, **{"units": 8, "seed": 0, **options})
    return CORES[core](*found, **options)


class Counter(gym.Env):
    """Observes 0, 1, ... and pays 2 a step. If `masked`, only `count % 2` is legal, and at the end none."""

    observation_space, action_space = BOX, CHOICE

    def __init__(self, length=4, ends=(True, False), masked=False):
        self.length, self.ends, self.masked = length, ends, masked

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.observe()

    def step(self, action):
        assert not self.masked or action == self.count % 2
        self.count += 1
        observation, info = self.observe()
        return observation, 2.0, *(self.ends if self.count == self.length else (False, False)), info

    def observe(self):
        allowed = (np.arange(2) == self.count % 2) & (self.count < self.length)
        return np.array([self.count], "float32"), {"action_mask": allowed} if self.masked else {}


def logged(lengths, *, truncated=False, masked=False):
    """Episodes whose observations number the steps; final observations add a half to the last."""
    rng, count = np.random.default_rng(0), sum(lengths)
    ends = np.isin(np.arange(count), np.cumsum(lengths) - 1)
    observations, actions = np.arange(count, dtype="float32")[:, None], rng.integers(2, size=count)
    allowed = (np.arange(2) == actions[:, None]) | (rng.random((count, 2)) < 0.7)
    return trp.Episodes.from_arrays(
        observations,
        actions,
        rng.normal(size=count),
        ends & (not truncated),
        ends & truncated,
        next_observations=observations + np.where(ends, 0.5, 1)[:, None] if truncated else None,
        action_mask=allowed if masked else None,
        observation_space=BOX,
        action_space=CHOICE,
    )


def batch_of(episodes, steps=None, **options):
    """All the sequences of a log as one NumPy batch, with PPO's fields too."""
    size = episodes.plan(steps, 1).sequences
    batch = next(episodes.to_dataset(steps, size, shuffle=False, **options).as_numpy_iterator())
    batch = {name: np.array(value) for name, value in batch.items()}
    rewards = batch["rewards"]
    return {**batch, "log_prob": 0 * rewards - 0.7, "advantages": rewards + 1, "value_targets": 2 * rewards}


def watch(learner, update=True, before=None):
    """Returns a list that receives the windows, the rows and some settings of each call that makes updates.

    `before` is called with the windows and the rows. The spy stays until the learner is compiled again.
    """
    calls, updater = [], updater_of(learner)
    run_updates, base_rate = updater.run_updates, learner.learning_rate or 1

    def spy(windows, rows, meanwhile=None):
        rate = learner.optimizer.learning_rate.numpy() / base_rate
        settings = {"rate": rate, "behavior_weight": getattr(learner, "cloning_weight", 0)}
        calls.append((windows, rows, settings))
        if before:
            before(windows, rows)
        if update:
            return run_updates(windows, rows, meanwhile)
        return Outcome(RunningMeans({"loss": 1.0}, 1), len(rows), np.ones(rows.shape))

    updater.run_updates = spy
    return calls


def updater_of(learner):
    """The tests' one way into a learner's compiled steps."""
    return learner._updater


def snapshot(learner):
    return [variable.numpy() for variable in (*learner.weights, *learner.optimizer.variables)]


def restore(learner, values):
    for variable, value in zip((*learner.weights, *learner.optimizer.variables), values, strict=True):
        variable.assign(value)


def same(first, second):
    return all(np.array_equal(a, b) for a, b in zip(first, second, strict=True))


def fix_outputs(net, logits, value):
    """Makes a network give these logits and this value, whatever it sees."""
    for head, bias in ((net.action_head, logits), (net.value_head, [value])):
        head.output_layer.kernel.assign(0 * head.output_layer.kernel)
        head.output_layer.bias.assign(np.array(bias, "float32"))
