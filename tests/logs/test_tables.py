import csv
import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces

from tfrnnpolicy.logs.episodes import Episodes

CLEAN = """\
episode,step,obs_0,obs_1,action,reward,terminated,truncated
2,0,0.25,-1.5,1,1.5,false,false
2,1,1250.5,0.125,0,-0.5,true,false
10,0,-0.75,3.25,1,0.5,false,false
10,1,0.5,4.75,0,2.25,false,true
"""
HEADER, *ROWS = CLEAN.splitlines()
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def load(tmp_path):
    def load(content, **options):
        path = tmp_path / "log.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return Episodes.load(path, **options)

    return load


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        *(CLEAN.replace(",", separator) for separator in ("\t", "|", " ", " , ")),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r", ",,\n", "\n\n,,,\n")),
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16")),
        SEMICOLONS,
        SEMICOLONS.replace("1250", "1.250"),
        CLEAN.replace("1250.5", '"1,250.5"'),
        CLEAN.upper(),
        CLEAN.replace("false", "0").replace("true", "1"),
        CLEAN.replace("-", "\u2212"),
        CLEAN.replace("episode,step,obs_0,obs_1", "Episode ID, Time Step ,Obs [0],Obs [1]"),
        CLEAN.replace("\n2,", "\nrun2,").replace("\n10,", "\nrun10,"),
        ("Caf\u00e9 run: reward and action, by step\n\n" + CLEAN).encode("cp1252"),
        "\n".join([HEADER, *ROWS[:2], "# restarted", HEADER, *ROWS[2:]]),
        "\n".join([HEADER, *(ROWS[i] for i in (3, 1, 2, 0))]),
        "\n".join(",".join(line.split(",")[::-1]) for line in CLEAN.splitlines()),
        "\n".join(line.partition(",")[2] for line in CLEAN.splitlines()),
    ],
    ids=lambda content: repr(content)[:40],
)
def test_a_table_reads_the_same_however_it_was_saved(load, content):
    episodes = load(content)
    assert episodes._steps["observations"].tolist() == [
        [0.25, -1.5],
        [1250.5, 0.125],
        [-0.75, 3.25],
        [0.5, 4.75],
    ]
    assert episodes._steps["actions"].tolist() == [1, 0, 1, 0]
    assert episodes.returns.tolist() == [1, 2.75]
    assert episodes.terminated.tolist() == [True, False]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (HEADER, "no rows"),
        ("\n".join(ROWS), "no header"),
        (CLEAN[:-12], "6 cells in row 5.*cut off"),
        (CLEAN.replace("reward", "profit"), "no reward column.*profit.*columns="),
        (CLEAN.replace("obs_1", "obs_2"), "skip or repeat"),
        (CLEAN.replace("step", "Reward"), "same name"),
        (CLEAN.replace("3.25", "NaN"), "nan at episode 10, row 4"),
        (CLEAN.replace("3.25", ""), "'obs_1' is empty at episode 10, row 4"),
        (CLEAN.replace("3.25", "n/a"), "'n/a' at episode 10, row 4"),
        (CLEAN.replace("3.25", '"3,25"'), "'3,25' at episode 10, row 4.*decimal mark"),
        (CLEAN.replace("2,1,", "2,0,"), "same step is logged at episode 2, row 2 and at episode 2, row 3"),
        ("episode,obs,action,reward,done\n0,1,1,1,1\n0,1,1,1,0", "same id goes on at episode 0, row 3"),
        ("obs;action;reward;done\n1;1;1,250;1", "'1,250' at episode 0, row 2.*decimals or thousands"),
        ("obs;action;reward;done\n0,5;1;1.250;1", "'1.250' at episode 0, row 2.*decimals or thousands"),
        ("obs,action,reward\n1,1,1", "where episodes end"),
        ('obs,action,reward,done\n"[1, 2",1,1,1', "row 2: expected a whole JSON array"),
    ],
)
def test_a_fault_is_named_with_its_file(load, content, message):
    with pytest.raises(ValueError, match=f"log.csv: .*{message}"):
        load(content)


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_columns_map_nested_observations(tmp_path, kind):
    table = {
        "X": [0.5, 1.5, 2.5],
        "y": [3.5, 4.5, 5.5],
        "jobs": [[[1.5, 2]], [], [[3, 4], [5, 6]]],
        "legal": [[1, 0, 1]] * 3,
        "choice": [0, 2, 0],
        "reward": [1, 2, 3],
        "done": [False, True, True],
    }
    path = tmp_path / "log"
    if kind == "parquet":
        pq.write_table(pa.table(table), path, row_group_size=1)
    else:
        text = io.StringIO()
        csv.writer(text).writerows([table, *zip(*table.values())])
        path.write_text(text.getvalue())
    columns = {"observation": {"pos": ["x", "y"], "jobs": "jobs"}, "action": "choice", "action_mask": "legal"}
    episodes = Episodes.load(path, columns=columns)
    observations = episodes._steps["observations"]
    assert observations["pos"].tolist() == [[0.5, 3.5], [1.5, 4.5], [2.5, 5.5]]
    assert observations["jobs"].lengths.tolist() == [1, 0, 2]
    assert observations["jobs"].values[2, :2].tolist() == [[3, 4], [5, 6]]
    assert episodes.masked and episodes.action_space == spaces.Discrete(3)
    with pytest.raises(ValueError, match="`columns` names 'z'"):
        Episodes.load(path, columns={**columns, "observation": ["x", "z"]})


def test_dotted_names_and_printed_arrays(load):
    episodes = load("obs.cell,obs.pos_0,obs.pos_1,obs.scan,action,reward,done\n3,0.5,1,[ 1.  -2.5],0,1,1")
    observations = {key: value.tolist() for key, value in episodes._steps["observations"].items()}
    assert observations == {"cell": [3], "pos": [[0.5, 1]], "scan": [[1, -2.5]]}


def test_a_blank_next_observation_stays_unknown(load):
    episodes = load("obs,action,reward,done,next_obs\n0.5,0,1,1,\n1.5,0,1,0,\n2.5,0,1,1,3.5")
    assert episodes._store.has_final.tolist() == [False, True]
    assert episodes._store.finals["observations"].tolist() == [[3.5]]


def test_the_next_episodes_start_is_not_a_final_observation(load):
    episodes = load("obs,action,reward,done,next_obs\n0.5,0,1,1,1.5\n1.5,0,1,1,2.5\n2.5,0,1,1,3.5")
    assert not episodes._store.has_final.any()


def test_each_load_reports_what_it_dropped_and_assumed(load, caplog):
    episodes = load(
        "episode,t,obs,action,done,who\n0,0,1,1,0,a\n0,2,1,1,1,a\n0,3,1,1,1,a", columns={"reward": None}
    )
    assert episodes.lengths.tolist() == [2]
    for note in ("no rewards", "Ignored 1 column: who", "1 gap", "Dropped 1 row"):
        assert note in caplog.text and note in episodes.summary()


def test_a_folder_shares_its_inferred_spaces(tmp_path):
    for number, action in ((10, 3), (2, 1)):
        (tmp_path / f"run{number}.csv").write_text(
            f"episode,obs,action,reward,done\n0,0.5,{action},{number},1"
        )
    (tmp_path / "README").write_text("Two runs.")
    episodes = Episodes.load(tmp_path)
    assert episodes.returns.tolist() == [2, 10] and episodes.action_space == spaces.Discrete(4)
    assert "README" in episodes.notes[0]
    with pytest.raises(ValueError, match="run10.csv: `action` holds 3 at episode 0, row 2"):
        Episodes.load(tmp_path, action_space=spaces.Discrete(2))


def test_a_parquet_null_is_named_with_its_row(tmp_path):
    table = {"obs": [[0.5, 1], [1, None]], "action": [0, 1], "reward": np.ones(2), "episode": ["a", "b"]}
    pq.write_table(pa.table(table), tmp_path / "log", row_group_size=1)
    with pytest.raises(ValueError, match="'obs' is empty at episode b, row 1"):
        Episodes.load(tmp_path / "log")
