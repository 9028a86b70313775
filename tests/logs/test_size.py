"""Memory follows the real data."""

import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from kit import learner_for, tiny, watch

import tfrnnpolicy as trp
from tfrnnpolicy._internal import lists, trees
from tfrnnpolicy.spaces import dense
from tfrnnpolicy.spaces.spec import observation_spec
from tfrnnpolicy.training import minibatches

NESTED = spaces.Sequence(spaces.Dict(a=spaces.Discrete(9), b=spaces.Sequence(spaces.Discrete(9))))
lists_of_lists = st.lists(st.lists(st.integers(0, 8), max_size=3), max_size=3)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 3), lists_of_lists), max_size=20))
def test_a_ring_of_packed_lists_holds_what_a_python_list_does(writes):
    spec, expected = observation_spec(NESTED), [()] * 4
    held = lists.zeros(lists.packed(dense.from_samples(spec, [()])), 4)
    for slot, inner in writes:
        before, view = list(expected), held[np.arange(4)]
        expected[slot] = tuple({"a": len(one), "b": tuple(one)} for one in inner)
        held[[slot]] = dense.from_samples(spec, [expected[slot]])
        assert dense.to_samples(spec, lists.from_stored(lists.to_stored(held)).padded()) == expected
        assert dense.to_samples(spec, view.padded()) == before


class Outlier(gym.Env):
    """Lists of 3 items, and once one of 2,000."""

    observation_space = spaces.Sequence(spaces.Box(0, 1, (2,)), stack=True)
    action_space = spaces.Discrete(2)
    steps = 0

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.ones((3, 2), "f"), {}

    def step(self, action):
        Outlier.steps += 1
        self.time += 1
        return np.ones((2000 if Outlier.steps == 18 else 3, 2), "f"), 1.0, self.time == 4, False, {}


def peak_bytes(work):
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_one_long_list_does_not_widen_a_log_or_its_file(tmp_path):
    rows = [np.ones((10_000 if step == 77 else 3, 2), "f") for step in range(5000)]
    ends = np.arange(5000) % 50 == 49
    episodes, peak = peak_bytes(lambda: trp.Episodes.from_arrays(rows, ends, ends, ends))
    episodes.save(tmp_path / "log")
    assert peak < 2e6 and (tmp_path / "log").stat().st_size < 3e5
    assert trp.Episodes.load(tmp_path / "log")[1].to_list()[0]["observations"].lengths[27] == 10_000


@pytest.mark.parametrize("name", ["BC", "PPO", "R2D2"])
def test_a_window_with_a_long_list_is_learned_from_by_itself(name, monkeypatch):
    monkeypatch.setattr(minibatches, "_HARMLESS_SLOTS", 10_000)
    monkeypatch.setattr(Outlier, "steps", 0)
    learner = learner_for(name, tiny(None, env=Outlier()))
    calls = watch(learner, update=False)
    if name == "BC":
        learner.fit(trp.record(learner.policy, Outlier, 32, num_envs=16), epochs=1, verbose=0)
    else:
        learner.fit(
            Outlier,
            128,
            num_envs=16,
            epochs=1,
            seed=0,
            verbose=0,
            **({"batch_size": 128} if name == "R2D2" else {}),
        )
    shapes = {windows["observations"].values.shape[::2] for windows, *_ in calls}
    assert (1, 2048) in shapes and all(width == 4 for count, width in shapes if count > 1)
    if name != "R2D2":
        assert sum(windows["loss_mask"][rows[rows >= 0]].sum() for windows, rows, _ in calls) == 128


def test_a_memory_map_is_split_measured_and_trained_on_without_a_copy(tmp_path):
    frames = np.lib.format.open_memmap(tmp_path / "frames.npy", "w+", np.uint8, (12_000, 64, 64, 1))
    frames[:] = (np.arange(12_000) // 100).astype(np.uint8)[:, None, None, None]
    ends = np.arange(12_000) % 100 == 99
    policy = tiny(
        None,
        env=type(
            "Env",
            (),
            {
                "observation_space": spaces.Box(0, 255, (64, 64, 1), np.uint8),
                "action_space": spaces.Discrete(2),
            },
        ),
    )

    def work():
        train, _ = trp.Episodes.from_arrays(frames, ends.astype(int), np.arange(12_000) // 100, ends).split(
            0.5
        )
        policy.adapt(train)
        return train

    train, peak = peak_bytes(work)
    assert peak < 0.45 * frames.nbytes and np.shares_memory(trees.flatten(train._store.steps)[0], frames)
    assert policy.network.normalizer.moments[0].mean.numpy().item() == pytest.approx(
        train.returns.mean() / 100
    )
