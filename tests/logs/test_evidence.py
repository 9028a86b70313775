"""Cells mean what their writer meant, ends agree with all the evidence, and names travel with the data."""

import datetime
import json

import keras
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

import tfrnnpolicy as trp
from tfrnnpolicy import Episodes


@pytest.fixture
def load(tmp_path):
    def load(content, **options):
        (tmp_path / "log").write_text(content)
        return Episodes.load(tmp_path / "log", **options)

    return load


def field(episodes, name):
    return [np.ravel(one[name]).tolist() for one in episodes.to_list()]


def test_brackets_are_losses_and_tuples_stay_tuples(load):
    episodes = load('obs,action,reward,done\n"(1, 2)",0,(10.0),0\n"(3, 4)",1,"(1,000.5)",0\n"(5, 6)",1,2,1')
    assert field(episodes, "rewards") == [[-10, -1000.5, 2]]
    assert field(episodes, "observations") == [[1, 2, 3, 4, 5, 6]]


@pytest.mark.parametrize(("words", "numbers"), [("n f t", [1, 0, 2]), ("right down right", [1, 0, 1])])
def test_words_are_named_choices(load, words, numbers):
    episodes = load("obs,action,reward,done\n" + "".join(f"0.5,{word},1,1\n" for word in words.split()))
    assert np.ravel(field(episodes, "actions")).tolist() == numbers
    assert episodes.names == {"action": {"choices": sorted(set(words.split()))}}
    assert episodes.to_table()["action"].to_pylist() == words.split()


@pytest.mark.parametrize("values", [("20.0", "21.0"), ("20", "21"), ("0.0", "1.0")])
def test_a_set_point_is_a_quantity(load, values):
    episodes = load("obs.setpoint,action,reward,done\n{},0,1,0\n{},1,1,1".format(*values))
    assert isinstance(episodes.observation_space["setpoint"], spaces.Box)


def test_listed_words_stay_words_and_lookalikes_are_pointed_out(load):
    content = "obs,action,reward,done\n0.5,{},1,no\n1.5,{},1,yes\n".format
    for words in (["yes", "no"], ["stop", "1"]):
        assert field(load(content(*words), choices={"action": words}), "actions") == [[0, 1]]
    assert load(content("caf\u00e9", "cafe\u0301")).names["action"]["choices"] == ["caf\u00e9"]
    assert "differ only in case" in load(content("Left", "left")).summary()


def test_values_may_be_printed_by_numpy_or_torch(load):
    episodes = load(
        "obs,action,reward,done\n\"tensor([0.5, 1.], device='cuda:0')\",np.int64(1),tensor(-2.5),np.True_"
    )
    assert (field(episodes, "observations"), field(episodes, "rewards")) == ([[0.5, 1]], [[-2.5]])
    assert episodes.terminated.all()


def test_json_objects_can_be_opened_and_hide_no_text_among_numbers(load):
    def lines(*positions):
        steps = [
            {"arm": {"x": x, "grip": "open"}, "action": "1", "reward": "2.5", "done": 1} for x in positions
        ]
        return "\n".join(map(json.dumps, steps))

    episodes = load(lines(0.5, 1.5), columns={"observation": ["arm.x"]})
    assert (field(episodes, "observations"), episodes.returns.tolist()) == ([[0.5], [1.5]], [2.5, 2.5])
    episodes = load(
        lines(0.5), columns={"observation": "arm"}, choices={"observation/grip": ["shut", "open"]}
    )
    assert episodes.to_list()[0]["observations"]["grip"].tolist() == [1]
    with pytest.raises(ValueError, match="line 1, which holds 'n/a'"):
        load(lines("n/a", 1.5), columns={"observation": "arm"})
    with pytest.raises(ValueError, match="`observation/x` holds numbers that are written as text"):
        load(lines("0.5", "1.5"), columns={"observation": "arm"})


@pytest.mark.parametrize("other", [[1, 2], [1, "mixed"]])
def test_a_frame_prefers_its_column_of_times_to_its_index_and_has_no_twins(other):
    days = pd.date_range("2025", periods=2)
    frame = pd.DataFrame(steps(2, timestamp=days, other=other), index=days[::-1])
    assert field(Episodes.load(frame), "observations") == [[0.5, 1.5]]
    assert field(Episodes.load(frame.drop(columns="timestamp")), "observations") == [[1.5, 0.5]]
    with pytest.raises(ValueError, match=r"several columns named \['reward'\]"):
        Episodes.load(frame.rename(columns={"other": "reward"}))


def test_large_whole_actions_are_quantities():
    actions = np.random.default_rng(0).integers(10**6, size=64)
    assert isinstance(
        Episodes.from_arrays(np.zeros((64, 1)), actions, actions, actions > 0).action_space, spaces.Box
    )


def test_values_can_stand_for_choices():
    arrays = (np.zeros((3, 1)), [10.0, -10.0, 10.0], [0] * 3, [0, 0, 1])
    with pytest.raises(ValueError, match="`choices=`"):
        Episodes.from_arrays(*arrays, action_space=spaces.Discrete(2))
    episodes = Episodes.from_arrays(*arrays, action_space=spaces.Discrete(2), choices={"action": [-10, 10]})
    assert field(episodes, "actions") == [[1, 0, 1]]
    with pytest.raises(ValueError, match="holds -10.0 at row 1"):
        Episodes.from_arrays(*arrays, choices={"action": [0, 10]})


HEADER, ROWS = "episode,obs,action,reward,done\n", "0,0.5,0,1,0\n0,1.5,1,2,1\n"


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (HEADER + ROWS + "#1,9.5,0,-100,1\n", {}),
        (HEADER + ROWS.replace("0,0.5", "#7,0.5").replace("0,1.5", "#7,1.5"), {}),
        (HEADER + "-,m/s,,EUR,\n" + ROWS, {}),
        (HEADER + "#1,9.5,0,-100,1\n-,m/s,,EUR,\n" + ROWS, {}),
        (HEADER + ROWS + "Total,,,3,\n", {}),
        (ROWS, {"header": HEADER.strip().split(",")}),
        (
            HEADER + ROWS.replace("0.5", "[np.float32(0.5)]").replace("1.5", '"array([1.5], dtype=float32)"'),
            {},
        ),
        (HEADER + "0,,0,7,0\n" + ROWS, {"missing": "previous"}),
        (HEADER + "0,n/a,0,7,0\n" + ROWS, {"missing": "drop"}),
        (HEADER + ROWS + "0,2.5,,,\n", {}),
    ],
)
def test_what_surrounds_the_steps_changes_nothing(load, content, options):
    episodes = load(content, **options)
    assert (field(episodes, "observations"), field(episodes, "rewards")) == ([[0.5, 1.5]], [[1, 2]])
    assert episodes.terminated.tolist() == [True]


def test_a_missing_cell_follows_the_stated_policy(load):
    content = HEADER + "0,0.5,0,1,0\n0,,1,2,0\n0,2.5,1,4,1\n1,,0,8,0\n1,4.5,0,16,1\n"
    with pytest.raises(ValueError, match="empty at episode 0, row 3.*missing='previous'"):
        load(content)
    assert field(load(content, missing="previous"), "observations") == [[0.5, 0.5, 2.5], [4.5]]
    dropped = load(content, missing="drop")
    assert field(dropped, "rewards") == [[1], [4], [16]] and dropped.terminated.tolist() == [
        False,
        True,
        True,
    ]


def steps(count, **columns):
    return {
        "obs": np.arange(count) + 0.5,
        "action": np.arange(count) % 2,
        "reward": np.ones(count),
        **columns,
    }


@pytest.mark.parametrize(
    ("columns", "lengths"),
    [
        (steps(8, terminals=[0] * 7 + [1], episode_terminals=[0, 0, 1, 0, 0, 1, 0, 1]), [3, 3, 2]),
        (steps(7, is_first=[1, 0, 0, 0, 1, 0, 0], is_last=[0, 0, 0, 1, 0, 0, 1]), [3, 2]),
        (steps(5, next_obs=[1.5, 9, 3.5, 4.5, 9]), [2, 3]),
        (steps(5, next_obs=[1.5, 9, 3.5, 4.5, 9], done=[0, 0, 0, 0, 1]), [2, 3]),
        (steps(5, done=[0, 0, 0, 0, 1], step=[0, 1, 0, 1, 2]), [2, 3]),
        (steps(5, time=[0, 0.1, 0, 0.1, 0.2]), [2, 3]),
        (steps(5, done=[0, 1, 0, 0, 1], time=[9, 8, 9, 8, 7]), [2, 3]),
    ],
)
def test_ends_follow_all_the_evidence(columns, lengths):
    assert Episodes.load(columns).lengths.tolist() == lengths
    assert Episodes.load(columns, time_limit=3).lengths.tolist() == lengths
    assert field(Episodes.load(columns), "observations")[0][:2] == [0.5, 1.5]


def test_an_unused_flag_is_pointed_out_and_the_advice_works():
    columns = steps(4, done=[0, 0, 0, 1], game_over=[0, 1, 0, 1])
    assert "`columns={'episode_end': 'game_over'}`" in Episodes.load(columns).summary()
    assert Episodes.load(columns, columns={"episode_end": "game_over"}).lengths.tolist() == [2, 2]


def test_a_flag_inside_a_listed_episode_is_pointed_out():
    assert "inside an episode at 1 step" in Episodes.from_list([steps(4, done=[0, 1, 0, 1])]).summary()
    assert "inside" not in Episodes.from_list([steps(4, done=[0, 0, 1, 1])]).summary()


def test_shuffled_transitions_are_refused():
    with pytest.raises(ValueError, match="look shuffled"):
        Episodes.load(steps(5, next_obs=[9, 8, 7, 6, 5]))


def test_a_json_line_may_be_one_step(load):
    lines = [{"obs": [i, 0.5], "action": [0.3, -0.3], "reward": 1, "done": i == 2} for i in range(3)]
    episodes = load("\n".join(map(json.dumps, lines)))
    assert episodes.lengths.tolist() == [3] and episodes.action_space.shape == (2,)


def test_a_first_line_with_one_reward_does_not_decide_what_lines_are(load):
    one = {"obs": [0.5, 1.5], "action": [1], "reward": [1], "done": [True]}
    two = {"obs": [2.5, 3.5, 4.5], "action": [0, 1], "reward": [2, 4], "done": [False, True]}
    assert field(load(f"{json.dumps(one)}\n{json.dumps(two)}"), "observations") == [[0.5], [2.5, 3.5]]
    assert field(load(f"{json.dumps(one)}\n{json.dumps(one)}"), "observations") == [[0.5, 1.5]] * 2


def test_masks_that_were_only_advice_can_be_left_out():
    columns = steps(2, done=[0, 1], action_mask=[[1, 0], [1, 0]])
    with pytest.raises(ValueError, match="columns={'action_mask': None}"):
        Episodes.load(columns)
    assert not Episodes.load(columns, columns={"action_mask": None}).masked


def plant():
    """Eight rows, five minutes apart but for an outage after the fifth."""
    times = pd.Timestamp("2025-11-01") + pd.to_timedelta([0, 5, 10, 15, 20, 60, 65, 70], "min")
    room = [20.5, 21.5, np.nan, 23.5, 24.5, 25.5, 26.5, 27.5]
    return pd.DataFrame(
        {"Timestamp": times, "Room [°C]": room, "Mode": ["heat", "off"] * 4, "Valve": np.arange(8) + 0.5}
    )


PLANT = {
    "columns": {"observation": {"numbers": ["Room [°C]"], "mode": "Mode"}, "action": "Valve"},
    "reward": lambda step, following: following["Room [°C]"] - step["Valve"],
    "missing": "previous",
}


@pytest.mark.parametrize("form", ["frame", "index", "newest first", "days first", "day apart", "text"])
def test_a_time_series_is_sorted_filled_and_cut(load, form):
    frame = plant()
    if form == "newest first":
        episodes = load(frame.iloc[[7, 6, 5, 4, 3, 3, 2, 1, 0]].to_csv(index=False), **PLANT)
        assert "Dropped 1 repeated row" in episodes.summary()
    elif form == "days first":
        text = frame.to_csv(index=False, sep=";", decimal=",", date_format="%d.%m.%Y %H:%M")
        with pytest.raises(ValueError, match="time_format="):
            load(text, **PLANT)
        episodes = load(text, time_format="%d.%m.%Y %H:%M", **PLANT)
    elif form == "day apart":
        times = frame.pop("Timestamp").dt
        text = frame.assign(Date=times.date, Time=times.time)[::-1].to_csv()
        with pytest.raises(ValueError, match=r"\['Date', 'Time'\]"):
            load(text, **PLANT)
        episodes = load(text, **{**PLANT, "columns": {**PLANT["columns"], "time": ["Date", "Time"]}})
    elif form == "text":
        episodes = Episodes.load(frame.astype(object).fillna("No Data")[::-1], **PLANT)
    else:
        episodes = Episodes.load(
            frame.set_index("Timestamp").rename_axis(None) if form == "index" else frame, **PLANT
        )
    assert field(episodes, "rewards") == [[21, 20, 21, 21], [21, 21]] and not episodes.terminated.any()
    assert [one["final_observation"]["numbers"].item() for one in episodes.to_list()] == [24.5, 27.5]
    assert episodes.names["observation/mode"] == {"choices": ["heat", "off"]}


def test_a_time_series_is_split_by_time_and_cut_at_a_time_limit():
    whole = Episodes.load(plant(), max_gap=datetime.timedelta(hours=1), **PLANT)
    train, validation = whole.split(0.3)
    assert (whole.lengths.tolist(), field(validation, "actions")) == ([7], [[5.5, 6.5]])
    assert train.to_list()[0]["final_observation"]["numbers"].item() == 25.5 and not train.terminated.any()
    assert field(whole, "truncated") == [[False] * 6 + [True]]
    days = Episodes.load(plant(), time_limit=3, **PLANT)
    assert days.lengths.tolist() == [3, 1, 2] and days._store.has_final.all()


def test_a_folder_of_months_is_in_order_of_time(tmp_path):
    plant()[:5].to_csv(tmp_path / "jan.csv")
    plant()[5:].to_parquet(tmp_path / "feb.parquet")
    assert field(Episodes.load(tmp_path, **PLANT).split(0.2)[1], "actions") == [[6.5]]


def test_a_reward_function_takes_two_arguments():
    with pytest.raises(TypeError, match="`reward`: expected a function of two"):
        Episodes.load(plant(), **{**PLANT, "reward": lambda step: step["Valve"]})


def test_entries_keep_their_names_under_a_key_that_they_contain():
    columns = {"observation": {"temp": ["room_temp", "outside_temp"]}}
    episodes = Episodes.load(steps(1, room_temp=[1.5], outside_temp=[2.5], done=[1]), columns=columns)
    assert episodes.names == {"observation/temp": {"entries": ["room_temp", "outside_temp"]}}


def test_two_rows_of_one_time_must_agree():
    frame = plant()
    frame.loc[1, "Timestamp"] = frame.loc[0, "Timestamp"]
    with pytest.raises(ValueError, match="same time is logged at .*row 0 and at .*row 1"):
        Episodes.load(frame, **PLANT)


JANUARY = "obs_room,obs_outside,action,reward,done\n20.5,1.5,up,1,1\n"
FEBRUARY = "obs_outside,obs_room,action,reward,done\n2.5,21.5,down,1,1\n"


def test_files_and_sums_are_joined_by_name(tmp_path):
    for name, text in (("1.csv", JANUARY), ("2.csv", FEBRUARY)):
        (tmp_path / name).write_text(text)
    for joined in (
        Episodes.load(tmp_path),
        Episodes.load(tmp_path / "1.csv") + Episodes.load(tmp_path / "2.csv"),
    ):
        assert field(joined, "observations") == [[20.5, 1.5], [21.5, 2.5]]
        assert joined.to_table()["action"].to_pylist() == ["up", "down"]
    (tmp_path / "2.csv").write_text(FEBRUARY.replace("outside", "cellar"))
    with pytest.raises(ValueError, match="2.csv: .*obs_cellar.*expected the same names"):
        Episodes.load(tmp_path)


def test_names_reach_the_policy_its_files_and_its_export(load, tmp_path):
    episodes = load(JANUARY + "21.5,2.5,down,1,1\n")
    policy = trp.Policy.from_episodes(episodes, units=4)
    policy.adapt(load(FEBRUARY))
    assert policy.network.normalizer.moments[0].mean.numpy().tolist() == [21.5, 2.5]
    other = load(FEBRUARY.replace("outside", "cellar"))
    with pytest.raises(ValueError, match="in the policy.*with_names"):
        trp.BC(policy).fit(other)
    policy.adapt(other.with_names({}))

    episodes.save(tmp_path / "log.npz")
    policy.save(tmp_path / "policy.keras")
    policy.export(tmp_path / "export")
    names = {"observation": {"entries": ["obs_room", "obs_outside"]}, "action": {"choices": ["down", "up"]}}
    assert (
        Episodes.load(tmp_path / "log.npz").names
        == keras.saving.load_model(tmp_path / "policy.keras").names
        == names
    )
    assert json.loads((tmp_path / "export" / "policy.json").read_text())["interface"]["names"] == names
