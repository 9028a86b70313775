"""The replay gives the windows of `Windows`, in proportion to their priorities, however it has wrapped."""

import numpy as np
import pytest
from kit import logged

from tfrnnpolicy._internal import trees
from tfrnnpolicy.data.priorities import Priorities
from tfrnnpolicy.data.replay import Replay
from tfrnnpolicy.data.windows import Windows


def replay_for(episodes, capacity, *cut):
    return Replay(trees.take(episodes._steps, [0]), capacity, *cut)


def play(replay, *logs):
    """Adds each log as the steps of one env. The state before a step is its observation plus 100."""
    replay.begin(len(logs))
    for time in range(max(log.num_steps for log in logs)):
        record = trees.stack([trees.take(log._steps, min(time, log.num_steps - 1)) for log in logs])
        record["mask"] = np.array([time < log.num_steps for log in logs])
        for flag in ("terminated", "truncated"):
            record[flag] &= record["mask"]
        replay.add(record, {"observations": record["observations"] + 0.5}, record["observations"] + 100)
        yield time


@pytest.mark.parametrize("prefilled", [False, True])
@pytest.mark.parametrize("truncated", [False, True])
@pytest.mark.parametrize("cut", [(4, 0, 1), (4, 4, 2), (2, 5, 3), (1, 1, 1), (3, 2, 4)])
def test_windows_equal_those_cut_from_a_log(cut, truncated, prefilled):
    episodes = logged([1, 2, 9, 4], truncated=truncated)
    replay, windows = replay_for(episodes, 64, *cut), Windows(episodes._store, *cut)
    replay.add_episodes(episodes._store) if prefilled else list(play(replay, episodes))
    found, expected = (source.batch(np.arange(len(windows))) for source in (replay, windows))
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        real = ... if name in ("mask", "loss_mask", "seq_lens") else expected["mask"]
        real = real & ~expected["is_first"] if name == "previous_action" else real
        np.testing.assert_array_equal(found[name][real], array[real], name)
    assert found["loss_mask"].any(1).all()
    assert found["observations"][found["loss_mask"]].ravel().tolist() == list(range(16))


def test_no_window_crosses_episodes_or_envs_after_wrapping():
    rng = np.random.default_rng(0)
    logs = [logged(rng.integers(1, 14, 25).tolist(), truncated=bool(env % 2)) for env in range(3)]
    replay = replay_for(logs[0], 61, 4, 3, 1)
    for _ in play(replay, *logs):
        batch = replay.batch(replay.sample(16, rng), np.array([-1.0]))
        seen, real = batch["observations"][..., 0], batch["mask"]
        assert set(np.diff(seen)[real[:, 1:]]) <= {1, 0.5}
        assert not batch["is_first"][:, 1:].any() and not batch["terminated"][:, :-1][real[:, 1:]].any()
        assert batch["loss_mask"].any(1).all() and not (seen[batch["loss_mask"]] % 1).any()
        np.testing.assert_array_equal(
            batch["state"][:, 0], np.where(batch["is_first"][:, 0], -1, seen[:, 0] + 100)
        )
    assert replay.written > 5 * len(replay) and len(replay._by_age) < 61


def test_sampling_follows_priorities():
    rng, priorities = np.random.default_rng(0), Priorities()
    values = rng.random(200) * (np.arange(200) % 7 > 0)
    priorities.set(np.arange(200), values)
    counts, expected = (
        np.bincount(priorities.sample(100_000, rng), minlength=200),
        1e5 * values / values.sum(),
    )
    assert (np.abs(counts - expected) <= 5 * np.sqrt(expected)).all()
    weights = values[1:4] ** -0.6
    np.testing.assert_allclose(priorities.weights(np.array([1, 2, 3]), 0.6), weights / weights.max(), 1e-6)


@pytest.mark.parametrize("length", [3, 4])
def test_a_window_drawn_while_it_filled_gets_its_priority_back(length):
    episodes = logged([length])
    replay = replay_for(episodes, 64, 4, 0, 1)
    for time in play(replay, episodes):
        if time == 0:
            replay.priorities.set(np.array([0]), 1e-4)
    assert replay.priorities.values[0] == 1


def test_a_wrapped_replay_survives_its_arrays():
    episodes = logged([9, 5, 12, 7], truncated=True)
    first, second = (replay_for(episodes, 20, 4, 2, 1) for _ in range(2))
    list(play(first, episodes))
    second.from_arrays(first.to_arrays())
    draws = [one.batch(one.sample(20, np.random.default_rng(0)), np.zeros(1)) for one in (first, second)]
    np.testing.assert_equal(*draws)
    with pytest.raises(ValueError, match="capacity, sequence length and burn-in"):
        replay_for(episodes, 20, 3, 2, 1).from_arrays(first.to_arrays())


def test_a_prefill_that_does_not_fit_is_refused():
    episodes = logged([9, 5], truncated=True)
    with pytest.raises(ValueError, match="room for 16 steps.*`replay_capacity` is 15"):
        replay_for(episodes, 15, 4, 0, 1).add_episodes(episodes._store)
