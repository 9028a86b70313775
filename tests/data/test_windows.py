import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from tfrnnpolicy._internal import lists
from tfrnnpolicy.data.windows import Windows
from tfrnnpolicy.logs.episodes import Episodes


def numbered(lengths, finals=False):
    """Step i observes i, acts i and earns i + 1. What follows an episode's last step i is -i - 1."""
    steps = np.arange(sum(lengths))
    observations = steps[:, None].astype(np.float32)
    done = np.isin(steps, np.cumsum(lengths) - 1)
    following = -observations - 1 if finals else None
    return Episodes.from_arrays(
        observations,
        steps,
        steps + 1,
        done,
        next_observations=following,
        action_space=spaces.Discrete(len(steps) + 1),
    )


def with_lists():
    rows = [{"jobs": [[0.5, 1]] * size, "action_mask": [1, 0]} for size in (1, 2, 6, 0)]
    final = {"jobs": [[2, 3]] * 9, "action_mask": [0, 1]}
    return Episodes.from_arrays(rows, [0] * 4, [1] * 4, [0, 1, 0, 1], next_observations=[final] * 4)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=4),
    st.integers(1, 10),
    st.integers(0, 4),
    st.integers(0, 3),
    st.booleans(),
)
def test_windows_and_plan_match_a_plain_loop(lengths, length, burn_in, lookahead, finals):
    episodes = numbered(lengths, finals)
    windows = Windows(episodes._store, length, burn_in, lookahead)
    batch, row = windows.batch(np.arange(len(windows))), 0
    for end, size in zip(np.cumsum(lengths), lengths):
        start = end - size
        for first in range(start, end, length):
            stop = min(first + length, end)
            steps = range(max(first - burn_in, start), min(stop + lookahead, end + finals))
            real = {
                key: value[row, : len(steps)].tolist() for key, value in batch.items() if key != "seq_lens"
            }
            assert batch["seq_lens"][row] == len(steps) and all(real["mask"])
            assert real["observations"] == [[i if i < end else -end] for i in steps]
            assert real["loss_mask"] == [first <= i < stop for i in steps]
            assert real["is_first"] == [i == start for i in steps]
            assert real["rewards"] == [i + 1 if i < end else 0 for i in steps]
            assert real["terminated"] == [i == end - 1 for i in steps]
            assert real["previous_reward"] == [i if i > start else 0 for i in steps]
            assert real["previous_action"][1:] == list(steps[:-1])
            row += 1
    plan = episodes.plan(length, burn_in=burn_in)
    assert row == len(windows) == plan.sequences
    assert batch["actions"][batch["loss_mask"]].tolist() == list(range(plan.real_steps))
    mask = Windows(episodes._store, length, burn_in).batch(np.arange(row))["mask"]
    assert plan.padding_fraction == pytest.approx(1 - mask.mean())


def test_rows_have_any_shape_and_minus_one_is_padding():
    windows = Windows(numbered([3, 2], finals=True)._store, 2, lookahead=1)
    batch = windows.batch(np.array([[0, -1], [2, 1]]))
    assert batch["observations"].shape == (2, 2, 3, 1)
    assert batch["seq_lens"].tolist() == [[3, 0], [3, 2]]
    assert not batch["loss_mask"][0, 1].any()
    with pytest.raises(IndexError, match="from -1 to 2"):
        windows.batch(np.array([3]))


def test_a_final_observation_brings_its_own_list_and_mask():
    batch = lists.padded(Windows(with_lists()._store, 2, lookahead=1).batch(np.array([0])))
    jobs = batch["observations"]["jobs"]
    assert jobs.lengths.tolist() == [[1, 2, 9]] and jobs.values.shape == (1, 3, 16, 2)
    assert jobs.values[0, 2, :9].tolist() == [[2, 3]] * 9
    assert batch["action_mask"].tolist() == [[[True, False], [True, False], [False, True]]]


def test_an_unlogged_final_mask_allows_everything():
    seen = np.zeros((1, 1))
    episodes = Episodes.from_arrays(seen, [0], [0], [1], next_observations=seen, action_mask=[[1, 0]])
    assert Windows(episodes._store, 1, lookahead=1).batch(np.array(0))["action_mask"].tolist() == [
        [1, 0],
        [1, 1],
    ]


def test_batch_size_counts_sequences():
    episodes = Episodes.from_arrays(np.zeros((60_000, 1)), *np.zeros((3, 60_000)), time_limit=600)
    plan = episodes.plan(600, 10)
    assert (plan.sequences, plan.steps_per_epoch, plan.real_steps, plan.padding_fraction) == (
        100,
        10,
        60_000,
        0,
    )
    assert "10  updates per epoch" in str(plan)
    assert "the rest only pads" in str(episodes.plan(700))
    with pytest.raises(ValueError, match="counts sequences.*only 100 exist"):
        episodes.plan(600, 600)


@pytest.mark.parametrize(
    ("lengths", "expected"),
    [
        ([5] * 100, (5, 64)),
        ([512, 3], (512, 2)),
        ([600] * 9, (600, 3)),
        ([600] + [9] * 30, (128, 16)),
        ([1100], (128, 9)),
    ],
)
def test_default_plan(lengths, expected):
    plan = numbered(lengths).plan()
    assert (plan.sequence_length, plan.batch_size) == expected


@pytest.mark.parametrize(("name", "value"), [("sequence_length", 0), ("batch_size", 1.5), ("burn_in", -1)])
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(ValueError, match=f"`{name}` counts"):
        numbered([4, 4]).plan(**{name: value})


def test_a_dataset_uses_each_step_once_in_a_new_order_each_pass():
    def passes():
        dataset = numbered([60] * 10).to_dataset(20, 8, seed=0)
        assert len(dataset) == 4
        return [
            [batch["actions"][batch["loss_mask"]].numpy().tolist() for batch in dataset] for _ in range(2)
        ]

    first, second = passes()
    assert [len(steps) for steps in first] == [160, 160, 160, 120]
    assert sorted(np.concatenate(first)) == sorted(np.concatenate(second)) == list(range(600))
    assert first != second and passes() == [first, second]


def test_a_dataset_leaves_list_widths_free():
    dataset = with_lists().to_dataset(batch_size=1, shuffle=False)
    assert dataset.element_spec["observations"]["jobs"].values.shape.as_list() == [None, 2, None, 2]
    assert [batch["observations"]["jobs"].values.shape[2] for batch in dataset] == [4, 8]
