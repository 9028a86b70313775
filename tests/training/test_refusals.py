"""Bad input gets a clear error before any weight or statistic is harmed."""

import functools
import traceback

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from kit import BOX, ONLINE, Counter, batch_of, learner_for, logged, same, snapshot, tiny

import tfrnnpolicy as trp

EPISODES = logged([4, 2], masked=True)


@functools.cache
def shared(name):
    return learner_for(name, tiny(masked_actions=True))


def refuses(name, error, message, method, *arguments, **options):
    learner = shared(name)
    before = snapshot(learner)
    with pytest.raises(error, match=message) as caught:
        getattr(learner, method)(*arguments, **options)
    assert same(before, snapshot(learner))
    return caught.value


class Faulty(Counter):
    def __init__(self, fault):
        super().__init__(masked=True)
        self.fault = fault

    def step(self, action):
        result = dict(enumerate(super().step(action)))
        return tuple((result | self.fault() if self.count == 2 else result).values())


def with_fault(fault):
    return SyncVectorEnv([lambda: Faulty(dict), lambda: Faulty(fault)])


@pytest.mark.parametrize("name", ONLINE)
@pytest.mark.parametrize(
    "fault",
    [{0: np.array([np.nan], "float32")}, {1: np.nan}, {4: {"action_mask": np.zeros(2, bool)}}, {4: {}}],
)
def test_a_bad_step_names_its_env_and_step(name, fault):
    refuses(name, ValueError, "env 1, step 2", "fit", with_fault(lambda: fault), 100, verbose=0)


@pytest.mark.parametrize("name", ONLINE)
def test_an_envs_exception_keeps_its_type_and_traceback(name):
    def explode():
        raise ZeroDivisionError("mine")

    error = refuses(name, ZeroDivisionError, "mine", "fit", with_fault(explode), 100, verbose=0)
    assert traceback.extract_tb(error.__traceback__)[-1].name == "explode"


@pytest.mark.parametrize(
    ("name", "source", "options", "message"),
    [
        ("PPO", "CartPole-v1", {"env_steps": 9}, "does not fit the policy"),
        ("PPO", Counter, {"env_steps": 9}, "gives no mask"),
        ("PPO", Counter, {}, "`env_steps` counts"),
        ("PPO", Counter, {"env_steps": 9, "epochs": 5}, "each epoch needs one"),
        ("PPO", Counter, {"env_steps": 9, "batch_size": 64}, "counts sequences, not steps"),
        ("PPO", Counter, {"env_steps": 9, "sequence_length": 9}, "rollout_length=9"),
        ("PPO", Counter, {"env_steps": 9, "prefill": EPISODES}, "needs a replay"),
        ("PPO", Counter, {"env_steps": 9, "steps_per_epoch": 3}, "does not apply"),
        ("PPO", EPISODES, {}, "PPO learns from envs"),
        ("BC", Counter, {}, "BC learns from logs"),
        ("BC", EPISODES, {"env_steps": 9}, "does not apply"),
        ("BC", EPISODES, {"batch_size": 600}, "counts sequences.*only 2 exist"),
        ("BC", EPISODES, {"verbose": 3, "seed": 1}, "`verbose`"),
        ("BC", EPISODES, {"validation_split": 0.5, "validation_data": EPISODES}, "cannot go with"),
        ("BC", EPISODES, {"validation_data": logged([3])}, "`validation_data` holds no `action_mask`"),
        ("SAC", Counter, {"env_steps": 9, "prefill": "log.npz"}, "Episodes.load"),
    ],
)
def test_settings_that_cannot_be_meant(name, source, options, message):
    refuses(name, (ValueError, TypeError), message, "fit", source, **options)


def test_datasets_that_cannot_be_used():
    dataset = EPISODES.to_dataset()
    refuses("BC", ValueError, "never ends", "fit", dataset.repeat())
    refuses(
        "BC", ValueError, "`validation_data` never ends", "fit", dataset, validation_data=dataset.repeat()
    )
    refuses("BC", ValueError, "`batch_size` cannot be applied", "fit", dataset, batch_size=2)
    refuses("BC", ValueError, "gave no batch", "fit", dataset.take(0), verbose=0)
    refuses("BC", ValueError, "must be a dict", "fit", tf.data.Dataset.range(3))
    good = batch_of(EPISODES)
    both = {name: np.stack([value, value]) for name, value in good.items()}
    both["rewards"][1, 0, 2] = np.nan
    refuses("MARWIL", ValueError, "`rewards`.*row 0, step 2", "fit", tf.data.Dataset.from_tensor_slices(both))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *(({"seq_lens": n, "mask": None}, "`seq_lens`") for n in ([5, 2], [-1, 2], [2.5, 1], [4, 2, 1])),
        ({"observations": np.zeros((2, 4, 3))}, "shape"),
        ({"observations": np.full((2, 4, 1), np.nan)}, "row 0, step 0"),
        ({"rewards": np.zeros((2, 3))}, "`rewards`: expected the leading axes"),
        ({"actions": np.full((2, 4), 2)}, "row 0, step 0"),
        ({"actions": np.zeros((2, 4)), "action_mask": np.tile([0, 1], (2, 4, 1))}, "row 0, step 0"),
        ({"action_mask": np.zeros((2, 4, 2))}, "row 0, step 0"),
        ({"action_mask": None}, "uses `action_mask`"),
        ({"state": np.zeros((2, 3))}, "policy.initial_state"),
    ],
)
def test_a_bad_batch(change, message):
    refuses("MARWIL", ValueError, message, "train_on_batch", batch_of(EPISODES) | change)


def test_a_pointer_outside_its_list():
    policy = trp.Policy(spaces.Sequence(BOX), spaces.Discrete(4), units=8, pointer="")
    with pytest.raises(ValueError, match="row 0, step 1 of the batch points outside its list"):
        learner_for("BC", policy).train_on_batch({"observations": np.ones((1, 2, 2, 1)), "actions": [[1, 2]]})


def test_learners_that_cannot_work_are_refused_at_the_start():
    with pytest.raises(ValueError, match="R2D2 needs discrete actions.*PPO, or SAC"):
        trp.R2D2(trp.Policy(BOX, BOX, units=8))
    with pytest.raises(ValueError, match=r"need [\d,.]+ GB, and [\d,.]+ GB are free. Lower it"):
        trp.R2D2(tiny(None), replay_capacity=10**13).fit(Counter, 100)
    with pytest.raises(ValueError, match="cannot hold two sequences"):
        trp.R2D2(tiny(None), replay_capacity=100).fit(Counter, 100)
    with pytest.raises(TypeError, match="expected a tfrnnpolicy Policy"):
        trp.SAC(keras.Sequential())
    with pytest.raises(ValueError, match="`discount`"):
        trp.PPO(tiny(None), discount=1.5)


class Reciprocal(keras.layers.Layer):
    def call(self, observation):
        return 1 / observation


@pytest.mark.parametrize("name", ["BC", "R2D2"])
def test_a_gradient_that_is_not_finite_is_not_applied(name):
    learner = learner_for(name, tiny(None, encoder=Reciprocal(), activation="tanh"))
    before = learner.policy.get_weights()
    with pytest.raises(FloatingPointError, match="was not applied"):
        learner.train_on_batch(batch_of(logged([3])))
    assert same(before, learner.policy.get_weights())
