import numpy as np
import pytest
from gymnasium import spaces

from tfrnnpolicy._internal.trees import Padded
from tfrnnpolicy.logs.episodes import Episodes


def arrays(**changes):
    """Episodes of 2, 1 and 3 steps: terminated, truncated and unfinished."""
    steps = np.arange(6)
    return {
        "observations": np.float32(steps[:, None] + [0, 0.5]),
        "actions": steps % 2,
        "rewards": steps + 1.0,
        "terminated": steps == 1,
        "truncated": steps == 2,
        **changes,
    }


def test_one_step_episodes_and_an_unfinished_tail_are_kept():
    episodes = Episodes.from_arrays(**arrays())
    assert (len(episodes), episodes.num_steps) == (3, 6)
    assert episodes.lengths.tolist() == [2, 1, 3]
    assert episodes.returns.tolist() == [3, 3, 15]
    assert episodes.terminated.tolist() == [True, False, False]
    assert episodes._steps["truncated"].nonzero()[0].tolist() == [2, 5]
    assert "Kept 1 unfinished episode as truncated." in str(episodes)
    assert "Inferred the action space Discrete(2)" in str(episodes)


def test_arrays_are_shared_and_never_changed():
    given = arrays()
    episodes = Episodes.from_arrays(**given, time_limit=3)
    assert np.shares_memory(episodes[1:]._steps["observations"], given["observations"])
    assert given["truncated"].nonzero()[0].tolist() == [2]


def test_time_limit_relabels_and_cuts_a_log_with_one_flag():
    episodes = Episodes.from_arrays(
        np.zeros((9, 1)), [0] * 9, [1] * 9, np.isin(range(9), [2, 8]), time_limit=4
    )
    assert episodes.lengths.tolist() == [3, 4, 2]
    assert episodes.terminated.tolist() == [True, False, True]


def test_a_log_with_both_flags_keeps_them_at_the_time_limit():
    episodes = Episodes.from_arrays(np.zeros((3, 1)), [0] * 3, [1] * 3, [0, 0, 1], [0, 0, 0], time_limit=3)
    assert episodes.terminated.tolist() == [True]


@pytest.mark.parametrize(
    ("actions", "space"),
    [
        (np.float32([[0], [1], [1], [0], [0], [1]]), spaces.Discrete(2)),
        ([-1, 0, 1, 1, 1, 1], spaces.Discrete(3, start=-1)),
        ([[0, 2], [1, 0]] * 3, spaces.MultiDiscrete([2, 3])),
        ([[True, False]] * 6, spaces.MultiBinary(2)),
        ([-0.5, 0.25] * 3, spaces.Box(-0.5, 0.25, (1,))),
        ([-2.0, 2.0] * 3, spaces.Box(-2, 2, (1,))),
        ([0.5] * 6, spaces.Box(0.4995, 0.5, (1,))),
        (
            [{"b": 1, "a": [0.5]}, {"b": 0, "a": [1.5]}] * 3,
            spaces.Dict(a=spaces.Box(0.5, 1.5), b=spaces.Discrete(2)),
        ),
    ],
)
def test_inferred_action_space(actions, space):
    assert Episodes.from_arrays(**arrays(actions=actions)).action_space == space


def test_nested_observations_are_inferred_with_their_mask_and_without_text():
    rows = [
        {"cell": i, "jobs": [{"due": 0.5}] * i, "mission": "go", "action_mask": [1, 1, 0]} for i in range(6)
    ]
    episodes = Episodes.from_arrays(**arrays(observations=rows))
    jobs = spaces.Sequence(spaces.Dict(due=spaces.Box(-np.inf, np.inf, ())), stack=True)
    assert episodes.observation_space == spaces.Dict(cell=spaces.Discrete(6), jobs=jobs)
    assert episodes.action_space == spaces.Discrete(3)
    assert episodes._steps["observations"]["jobs"].lengths.tolist() == [0, 1, 2, 3, 4, 5]
    assert episodes.masked and episodes._steps["action_mask"].tolist() == [[True, True, False]] * 6
    assert "Dropped `observation/mission`" in episodes.summary()


def test_dense_values_with_the_mask_given_apart():
    space = spaces.Dict(
        jobs=spaces.Sequence(spaces.Box(0, 1, (2,))),
        mission=spaces.Text(5),
        action_mask=spaces.MultiBinary(2),
    )
    dense = {"jobs": Padded(np.ones((6, 4, 2), np.float32), np.arange(6) % 5)}
    episodes = Episodes.from_arrays(
        **arrays(observations=dense),
        next_observations=dense,
        action_mask=np.ones((6, 2)),
        observation_space=space,
    )
    assert list(episodes.observation_space) == ["jobs", "action_mask"]
    assert list(episodes._steps["observations"]) == ["jobs"]
    assert episodes._store.finals["observations"]["jobs"].lengths.tolist() == [1, 2, 0]


@pytest.mark.parametrize(
    ("scale", "executed"), [("unit", [0, 2, 4, 4, 4, 3]), ("unclipped", [0, 0, 1, 2, 4, 0.5])]
)
def test_action_scale(scale, executed):
    given = arrays(actions=[-1, 0, 1, 2, 9, 0.5], action_space=spaces.Box(0, 4), action_scale=scale)
    assert Episodes.from_arrays(**given)._steps["actions"][:, 0].tolist() == executed


def test_an_action_on_a_float64_bound_is_inside_it():
    space = spaces.Box(-0.1, 0.1, dtype=np.float64)
    actions = Episodes.from_arrays(**arrays(actions=[0.1, -0.1] * 3), action_space=space)._steps["actions"]
    assert all(space.contains(action) for action in actions)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": [1, 1, 1, np.nan, 1, 1]}, "`reward` holds nan at episode 2, row 3"),
        ({"observations": [[0.5]] * 2 + [[np.inf]] * 4}, "`observation` holds inf at episode 1, row 2"),
        ({"actions": [0.5, np.nan, 1, 1, 1, 1]}, "`action` holds nan at episode 0, row 1"),
        ({"rewards": np.ones(5)}, "`rewards` has 5 rows and `observations` has 6"),
        ({"terminated": [0, 0, 2, 0, 0, 0]}, "`terminated` holds 2 at row 2"),
        ({"action_space": spaces.Discrete(1)}, "`action` holds 1 at episode 0, row 1"),
        ({"action_space": spaces.Box(0, 0.5)}, "episode 0, row 1.*action_scale"),
        ({"action_mask": [[1, 1]] * 5 + [[1, 0]]}, "episode 2, row 5, which its own mask"),
        ({"action_mask": [[1, 1]] * 5 + [[0, 0]]}, "allows no action at episode 2, row 5"),
        ({"action_mask": [[1, 1]] * 5 + [[1]]}, "episode 2, row 5"),
        (
            {"observations": [[1, 2]] * 5 + [[1]], "observation_space": spaces.Box(0, 9, (2,))},
            "episode 2, row 5",
        ),
        ({"next_observations": np.full((6, 2), np.nan)}, "the end of episode 0"),
        ({"time_limit": 2}, "has 3 steps: expected at most `time_limit`"),
        ({"action_scale": "unit"}, "pass `action_space=`"),
        ({key: [] for key in arrays()}, "no steps"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        Episodes.from_arrays(**arrays(**changes))


def test_a_fault_far_into_a_long_log_has_its_own_row():
    count = 300_000
    rewards = np.where(np.arange(count) == 299_001, np.nan, 0)
    with pytest.raises(ValueError, match="episode 299, row 299001"):
        Episodes.from_arrays(np.zeros((count, 4)), np.zeros(count), rewards, np.arange(count) % 1000 == 999)


@pytest.mark.parametrize(
    "index", [1, -1, slice(1, None), slice(None, None, -1), [2, 0, 2], [True, False, True]]
)
def test_indexing_keeps_each_episode_with_its_final_observation(index):
    chosen = Episodes.from_arrays(**arrays(next_observations=np.arange(12.0).reshape(6, 2)))[index]
    assert chosen.returns.tolist() == np.atleast_1d(np.array([3, 3, 15])[index]).tolist()
    finals = chosen._store.finals["observations"][:, 0]
    assert finals.tolist() == np.atleast_1d(np.array([2, 4, 10])[index]).tolist()


def test_joining_widens_bounds_and_refuses_other_differences():
    low, high = (Episodes.from_arrays(**arrays(actions=np.linspace(a, a + 1, 6))) for a in (0, 2))
    assert (low + high).action_space == spaces.Box(0, 3)
    assert Episodes.concatenate([low, high[0]]).lengths.tolist() == [2, 1, 3, 2]
    plain = Episodes.from_arrays(**arrays())
    with pytest.raises(ValueError, match="same `action_space=`"):
        low + plain
    with pytest.raises(ValueError, match="action masks"):
        plain + Episodes.from_arrays(**arrays(action_mask=np.ones((6, 2))))


def test_split_is_by_episode_and_repeatable():
    episodes = Episodes.from_arrays(np.zeros((40, 1)), [0] * 40, np.arange(40), np.arange(40) % 2)
    train, validation = episodes.split(0.25, seed=1)
    assert (len(train), len(validation)) == (15, 5)
    assert sorted([*train.returns, *validation.returns]) == episodes.returns.tolist()
    assert episodes.split(0.25, seed=1)[1].returns.tolist() == validation.returns.tolist()
    assert len(episodes.split(0.001)[1]) == 1
    with pytest.raises(ValueError, match="at least two episodes"):
        episodes[0].split(0.5, by="episode")
