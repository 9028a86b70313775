"""Every row and reward is accounted for, a guess needs evidence, and advice works when it is followed."""

import ast
import re

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from kit import Counter, learner_for, same, tiny

import tfrnnpolicy as trp
from tfrnnpolicy import Episodes


@pytest.fixture
def load(tmp_path):
    def load(content, encoding="utf-8", **options):
        text = content if isinstance(content, str) else pd.DataFrame(content).to_csv(index=False)
        (tmp_path / "log.csv").write_text(text, encoding)
        return Episodes.load(tmp_path / "log.csv", **options)

    return load


def field(episodes, name):
    return np.concatenate([np.ravel(one[name]) for one in episodes.to_list()]).tolist()


def advised(text, option):
    """The value that a note or an error advises for an option."""
    return ast.literal_eval(re.search(rf"`{option}=([^`]+)`", str(text))[1])


def steps(count, **more):
    return {"obs": np.arange(count) + 0.5, "action": np.arange(count) % 2, "reward": np.ones(count), **more}


IDS = ["1_12", "11_2", "7", "07", "7.0", "1e1", "10", "a", "A"]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    ids=st.lists(st.sampled_from(IDS), min_size=1, max_size=4, unique=True),
    decoy=st.sampled_from(["T", "t", "step", "time", "date", "sequence_number"]),
    ends=st.sampled_from(["done", "terminated", "is_last", None]),
    suffix=st.sampled_from([".csv", ".parquet", ".jsonl"]),
    seed=st.integers(0, 1000),
)
def test_the_accounts_balance_whatever_the_names_and_ids(tmp_path_factory, ids, decoy, ends, suffix, seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(2, 7, len(ids))
    count, is_last = lengths.sum(), np.isin(np.arange(lengths.sum()), np.cumsum(lengths) - 1)
    frame = pd.DataFrame(steps(count, episode=np.repeat(ids, lengths)))
    frame["reward"] = rng.integers(2, size=count) * (rng.random() < 0.5) + is_last * rng.integers(2)
    frame[decoy] = rng.normal(20, 1, count).round(3)
    if ends:
        frame[ends] = is_last
    path = tmp_path_factory.mktemp("log") / f"log{suffix}"
    if suffix == ".jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        (frame.to_csv if suffix == ".csv" else frame.to_parquet)(path, index=False)
    episodes = Episodes.load(path)
    rows = [
        [*np.ravel(one["observations"]), *np.ravel(one.get("final_observation", []))]
        for one in episodes.to_list()
    ]
    assert sorted(rows) == [
        part.tolist() for part in np.split(frame["obs"].to_numpy(), np.cumsum(lengths)[:-1])
    ]
    dropped = re.search(r"dropped the (\d+) reward", " ".join(episodes.notes))
    lost = frame["reward"][is_last][frame["reward"][is_last] > 0] if dropped else np.zeros(0)
    assert episodes.returns.sum() + lost.sum() == frame["reward"].sum()
    assert len(lost) == int(dropped[1] if dropped else 0)


SYNTAX = '0,.;"[](){}:e-_#\n \0é'
CLEAN = {
    "log.csv": 'ep,t,obs,action,reward,done\n1,0,"[1.5, 2]",up,"1,000.5",0\n1,1,"[3, 4e1]",down,(2),True\n',
    "log.jsonl": '{"obs": {"a": [1.5, 2]}, "action": 1, "reward": 0.5, "done": false}\n' * 3,
}


@pytest.mark.parametrize("name", CLEAN)
@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 200), st.integers(0, 3), st.text(SYNTAX, max_size=3))))
def test_a_mutated_file_loads_or_is_refused_by_name(tmp_path_factory, name, edits):
    text, path = CLEAN[name], tmp_path_factory.getbasetemp() / name
    for start, length, new in edits[:3]:
        text = text[: start % len(text)] + new + text[start % len(text) + length :]
    path.write_text(text, "utf-8")
    try:
        assert np.isfinite(Episodes.load(path).returns).all()
    except ValueError as error:
        assert name in str(error)


def test_a_temperature_called_t_does_not_order_the_steps(load):
    table = steps(4, episode=[1] * 4, T=[20.9, 20.1, 20.5, 20.3])
    episodes = load(table, columns={"observation": "obs", "action": "action", "episode": "episode"})
    assert field(episodes, "observations") == [0.5, 1.5, 2.5, 3.5]
    assert field(load(table, columns=advised(episodes.notes[0], "columns")), "observations") == [
        1.5,
        3.5,
        2.5,
        0.5,
    ]


@pytest.mark.parametrize("counter", [[3, 0, 2, 1], [103, 100, 102, 101], [0.3, 0.0, 0.2, 0.1]])
def test_a_column_that_counts_orders_them_with_a_note(load, counter):
    episodes = load(steps(4, episode=[1] * 4, t=counter))
    assert field(episodes, "observations") == [1.5, 3.5, 2.5, 0.5] and "Sorted" in episodes.notes[0]


def test_distinct_texts_stay_distinct(load):
    episodes = load(steps(4, episode=["1_12", "1_12", "11_2", "11_2"], action=["rule1", "rule1.0"] * 2))
    assert episodes.lengths.tolist() == [2, 2] and field(episodes, "actions") == [0, 1, 0, 1]


def test_the_whole_file_decides_its_encoding(load):
    table = steps(7002, done=np.zeros(7002, int), action=["warten"] * 7000 + ["zählen", "zühlen"])
    assert load(table, "cp1252").names["action"]["choices"] == ["warten", "zählen", "zühlen"]


def test_rewards_in_last_rows_are_kept_or_named():
    def rlds(rewards):
        return [
            steps(3, reward=np.array(rewards), is_last=np.arange(3) == 2, is_terminal=np.arange(3) == 2)
        ] * 3

    assert Episodes.from_list(rlds([0, 0, 1])).returns.tolist() == [1, 1, 1]
    noted = Episodes.from_list(rlds([2, 0, 1]))
    assert noted.returns.tolist() == [2, 2, 2] and "dropped the 3 rewards" in noted.notes[0]
    followed = Episodes.from_list(rlds([2, 0, 1]), columns=advised(noted.notes[0], "columns"))
    assert followed.returns.tolist() == [3, 3, 3] and followed.terminated.all()


def test_a_reward_too_many_is_named():
    assert "one more row" in Episodes.from_list([steps(3, reward=np.ones(4), done=True)]).notes[0]


@pytest.mark.parametrize("flag", ["done", "terminal"])
def test_one_flag_means_the_same_stored_by_episode_as_flat(flag):
    parts = [steps(length, **{flag: np.arange(length) == length - 1}) for length in (5, 5, 3)]
    assert advised(Episodes.from_list(parts).notes[0], "time_limit") == 5
    assert Episodes.from_list(parts, time_limit=5).terminated.tolist() == [False, False, True]


def test_rllib_episodes_go_on_from_folder_to_folder(tmp_path):
    frame = pd.DataFrame(steps(12, eps_id=np.repeat(["x", "b", "m"], 4), terminateds=np.arange(12) % 4 == 3))
    for name, cuts in (("split", [(0, 6), (6, 12)]), ("repeated", [(0, 6), (0, 12)])):
        for number, (start, end) in enumerate(cuts, 1):
            (folder := tmp_path / name / "env" / f"run-000001-0000{number}").mkdir(parents=True)
            frame[start:end].to_parquet(folder / "0.parquet", index=False)
        assert Episodes.load(tmp_path / name).lengths.tolist() == [4, 4, 4]


def test_torchrl_padding_is_no_step():
    mask = np.arange(4) < np.array([[4], [2], [3]])
    done = (np.arange(4) == np.array([[3], [1], [2]]))[..., None]
    seen = np.arange(12.0).reshape(3, 4, 1) * mask[..., None]
    following = {"observation": (seen + 1) * mask[..., None], "reward": mask[..., None] * 1.0, "done": done}
    collector = {"mask": mask, "traj_ids": np.arange(3)[:, None] * mask}
    episodes = Episodes.load(
        {"observation": seen, "action": seen / 9, "next": following, "collector": collector}
    )
    assert episodes.lengths.tolist() == episodes.returns.tolist() == [4, 2, 3]


def test_numbered_cameras_are_two_images():
    frames = np.zeros((3, 32, 32, 3), np.uint8)
    parts = {
        "obs/camera_0": frames,
        "obs/camera_1": frames,
        "obs/joint_0": np.ones(3),
        "obs/joint_1": np.ones(3),
    }
    space = Episodes.load(
        {**parts, "action": [0, 1, 0], "reward": [1, 1, 1], "done": [0, 0, 1]}
    ).observation_space
    assert space["camera_0"] == space["camera_1"] == spaces.Box(0, 255, (32, 32, 3), np.uint8)
    assert space["joint"].shape == (2,)


def test_one_decision_a_row_can_be_learned_from(load):
    learner = learner_for("IQL")
    before = learner.policy.get_weights()
    assert learner.fit(load(steps(8), time_limit=1), epochs=1, verbose=0).history["loss"][0] != 0
    assert not same(before, learner.policy.get_weights())


def test_a_fit_without_any_target_says_so(load):
    with pytest.warns(UserWarning, match="no step with a target"):
        learner_for("IQL").fit(load(steps(8, truncated=np.ones(8, int))), epochs=1, verbose=0)


def test_a_time_limit_is_advised_only_if_it_holds_for_every_file(tmp_path):
    def notes(name, lengths):
        ends = np.isin(np.arange(sum(lengths)), np.cumsum(lengths) - 1)
        pd.DataFrame(steps(sum(lengths), done=ends)).to_csv(tmp_path / name, index=False)
        return " ".join(Episodes.load(tmp_path).notes)

    assert advised(notes("a.csv", [3, 3, 2]), "time_limit") == 3
    assert "time_limit" not in notes("b.csv", [5, 2])
    assert advised(notes("c.csv", [5]), "time_limit") == 5
    assert Episodes.load(tmp_path, time_limit=5).terminated.sum() == 4


def plant(change):
    readings = np.random.default_rng(0).normal(80, 7, 1440).round(2).astype(object)
    change(readings)
    return steps(1440, obs=readings, episode=np.arange(1440) // 480)


def test_fault_codes_frozen_sensors_and_long_outages_get_notes(load):
    assert not any("steps" in note and "obs" in note for note in load(plant(lambda _: None)).notes)
    coded = plant(lambda readings: readings.put([5, 600, 601], -9999))
    (note,) = (note for note in load(coded).notes if "-9999 at 3 steps" in note)
    mended = load(coded, missing_values=advised(note, "missing_values"), missing="previous")
    assert np.std(field(mended, "observations")) < 8 and mended.num_steps == 1440
    frozen = load(plant(lambda readings: readings.put(range(100, 190), 79.5)))
    assert any("stays at 79.5 for 90 steps from episode 0, row 102" in note for note in frozen.notes)
    empty = load(plant(lambda readings: readings.put(range(100, 191), "")), missing="previous")
    assert any("91 are in a row" in note for note in empty.notes)


@pytest.mark.parametrize("as_frame", [False, True])
def test_texts_that_stand_for_no_value_can_be_listed(load, as_frame):
    table = steps(5, obs=[1.5, "I/O Timeout", 2.5, "Bad Input", 3.5], episode=[1] * 5)
    load = (lambda table, **options: Episodes.load(pd.DataFrame(table), **options)) if as_frame else load
    with pytest.raises(ValueError) as refusal:
        load(table, missing="previous")
    episodes = load(table, missing="previous", missing_values=advised(refusal.value, "missing_values"))
    assert field(episodes, "observations") == [1.5, 1.5, 2.5, 2.5, 3.5]


def test_valves_in_whole_percent_are_continuous_and_choices_stay_choices():
    rng = np.random.default_rng(0)

    def space(actions):
        return Episodes.load(steps(300, action=actions), time_limit=100).action_space

    assert isinstance(space(np.minimum(rng.integers(120, size=(300, 2)), [93, 100])), spaces.Box)
    assert isinstance(space(40 + np.rint(30 * np.sin(np.arange(300) / 9)).astype(int)), spaces.Box)
    assert space(rng.integers(40, size=300)) == spaces.Discrete(40)


def test_the_long_format_is_shown_its_pivot(load):
    times = pd.date_range("2025-01-01", periods=3, freq="min").repeat(2)
    frame = pd.DataFrame({"Timestamp": times, "Tag": ["TI1", "FV2"] * 3, "Value": np.arange(6) + 0.5})
    columns = {"observation": "TI1", "action": "FV2", "reward": None}
    for read in (load, Episodes.load):
        with pytest.raises(
            ValueError, match=r"frame.pivot\(index='Timestamp', columns='Tag', values='Value'\)"
        ):
            read(frame, columns=columns)
    wide = frame.pivot(index="Timestamp", columns="Tag", values="Value")
    assert field(Episodes.load(wide, columns=columns), "actions") == [1.5, 3.5, 5.5]


def test_record_can_keep_the_keys_that_a_policy_ignores(tmp_path):
    class Privileged(Counter):
        observation_space = spaces.Dict(
            seen=Counter.observation_space, mass=spaces.Discrete(9), note=spaces.Text(2)
        )

        def observe(self):
            return {"seen": super().observe()[0], "mass": self.count + 1, "note": "a"}, {}

    policy = tiny(env=Privileged(), ignore_keys=["mass", "note"])
    assert list(trp.record(policy, Privileged, 1).observation_space) == ["seen"]
    for player in (policy, policy.export(tmp_path)):
        (episode,) = trp.record(player, Privileged, 1, all_keys=True).to_list()
        assert episode["observations"]["mass"].tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("final", [{"y": 1.0}, np.ones(1)])
def test_a_final_observation_with_other_keys_names_the_field(final):
    with pytest.raises(ValueError, match=r"episode 0.*`final_observation`.*expected the keys \['x'\]"):
        Episodes.from_list([steps(2, obs={"x": np.ones(2)}, final_observation=final)])


@pytest.mark.parametrize("missing", ["error", "previous", "drop"])
def test_a_policy_for_missing_values_keeps_the_final_observations(load, missing):
    text = "episode,obs,action,reward\n0,0.5,0,1\n0,1.5,1,1\n0,2.5,,\n"
    assert field(load(text, missing=missing), "final_observation") == [2.5]


def test_a_fault_code_is_no_final_observation():
    episode = steps(3, obs=np.array([1.5, 2.5, 3.5, -9999]))
    episodes = Episodes.from_list([episode], missing="drop", missing_values=[-9999])
    assert "final_observation" not in episodes.to_list()[0] and "1 final observation" in episodes.notes[0]


def test_rewards_that_follow_no_action_are_named(load):
    assert "the 1 reward" in load("obs,action,reward,is_last\n0.5,0,0,0\n1.5,1,0,0\n2.5,,1,1\n").notes[0]
    assert "the 2 rewards" in load(steps(4, episode=[1] * 4, done=[0, 1, 1, 1])).notes[0]


@pytest.mark.parametrize(
    "decoy",
    [
        [7, 0, 12, 3, 25, 18],
        [1] * 6,
        [20.1, 20.4, 20.9, 20.1, 20.5, 21.3],
        np.random.default_rng(0).integers(30, size=200),
    ],
)
@pytest.mark.parametrize("marks", ["episode", "done"])
def test_whole_or_recurring_readings_are_no_step_numbers(load, decoy, marks):
    count = len(decoy)
    episodes = load(
        steps(count, T=decoy, **{marks: np.arange(count) == count - 1 if marks == "done" else [1] * count})
    )
    assert (
        episodes.lengths.tolist() == [count]
        and field(episodes, "observations") == steps(count)["obs"].tolist()
    )


def test_cuts_and_joins_that_rest_on_a_name_are_noted(load, tmp_path):
    table = steps(6, T=[0, 1, 0, 0, 1, 0], done=[0] * 5 + [1])
    assert load(table, columns=advised(load(table).notes[0], "columns")).lengths.tolist() == [6]
    for name in "ab":
        (tmp_path / "folder").mkdir(exist_ok=True)
        frame = pd.DataFrame(steps(4, eps_id=[0, 0, 1, 1], reward=[ord(name)] * 4)).rename(
            columns={"reward": "rewards"}
        )
        frame.to_csv(tmp_path / "folder" / f"{name}.csv", index=False)
    assert "Made 2 joins" in " ".join(Episodes.load(tmp_path / "folder").notes)


def test_two_fault_codes_do_not_hide_each_other(load):
    table = plant(lambda readings: readings.put([5, 600, 900], [-9999, 9999, -8888]))
    table["action"] = np.where(np.arange(1440) == 7, -9999, 20.5)
    notes = [note for note in load(table).notes if "missing_values" in note]
    assert [advised(note, "missing_values") for note in notes] == [[-9999, -8888, 9999], [-9999]]


def test_choices_that_look_alike_are_not_merged(load):
    assert len(set(field(load(steps(4, action=[*"FfTt"]), time_limit=4), "actions"))) == 4
    table = steps(2, action=["1.0", "1"])
    assert field(load(table, choices={"action": ["1", "1.0"]}, time_limit=2), "actions") == [1, 0]
    with pytest.raises(ValueError, match="Save the file as UTF-8"):
        load(steps(2, action=["zählen", "zühlen"]), "cp850", time_limit=2)
