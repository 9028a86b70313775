"""One log written in every format: round trips, damage and the size limit."""

import base64
import csv
import json
import pickle

import h5py
import lz4.frame
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from tfrnnpolicy._internal import trees
from tfrnnpolicy.logs.episodes import Episodes
from tfrnnpolicy.logs.formats import saved

quick = settings(max_examples=15, deadline=None, derandomize=True)


def make_log(lengths, seed=0, width=3):
    rng, count = np.random.default_rng(seed), sum(lengths)
    return {
        "observations": rng.normal(size=(count, width)).astype(np.float32),
        "actions": rng.normal(size=(count, 2)).astype(np.float32),
        "rewards": rng.normal(size=count).astype(np.float32),
        "terminated": np.isin(np.arange(count), np.cumsum(lengths) - 1),
        "next_observations": rng.normal(size=(count, width)).astype(np.float32),
    }


def pack(value, protocol=5):
    return base64.b64encode(lz4.frame.compress(pickle.dumps(value, protocol))).decode()


def write_npz(path, log):
    with open(path, "wb") as stream:
        np.savez_compressed(stream, **log)


def write_imitation(path, log):
    ends = np.flatnonzero(log["terminated"]) + 1
    obs = np.insert(log["observations"], ends, log["next_observations"][ends - 1], axis=0)
    arrays = {"obs": obs, "acts": log["actions"], "rews": log["rewards"], "infos": np.array([{}])}
    write_npz(path, {**arrays, "indices": ends[:-1], "terminal": ends > 0})


def write_d4rl(path, log):
    with h5py.File(path, "w") as file:
        for name, array in log.items():
            name, array = ("terminals", array[:, None]) if name == "terminated" else (name, array)
            file.create_dataset(name, data=array, compression="gzip")
        file["metadata/algorithm"] = "random"


def write_rllib(path, log):
    ids = 10**17 - (np.cumsum(log["terminated"]) - log["terminated"])
    plain = {"actions": log["actions"], "rewards": log["rewards"], "dones": log["terminated"], "eps_id": ids}
    with open(path, "w") as stream:
        for rows in np.array_split(np.arange(len(ids)), 2):
            packed = {
                "obs": pack(log["observations"][rows]),
                "new_obs": pack(log["next_observations"][rows], 4),
            }
            print(json.dumps({**packed, **{k: v[rows].tolist() for k, v in plain.items()}}), file=stream)


def cell(*values):
    array = np.empty(len(values), object)
    for i, value in enumerate(values):
        array[i] = value
    return array


def write_matlab(path, log):
    fields = [(name, object) for name in ("Observation", "Action", "Reward", "IsDone", "NextObservation")]
    rows = [(cell(o), cell(a), r, float(d), cell(n)) for o, a, r, d, n in zip(*log.values())]
    variables = {"episodeData": {"Experience": cell(np.array(rows, fields))}}
    scipy.io.savemat(path, variables, appendmat=False, do_compression=True, oned_as="column")


def write_csv(path, log):
    with open(path, "w", newline="") as stream:
        csv.writer(stream).writerows([log, *zip(*(array.tolist() for array in log.values()))])


def write_parquet(path, log):
    pq.write_table(pa.table({name: array.tolist() for name, array in log.items()}), path)


def write_saved(path, log):
    Episodes.from_arrays(**log).save(path)


BINARY = [write_npz, write_imitation, write_d4rl, write_matlab, write_parquet, write_saved]
WRITERS = [*BINARY, write_rllib, write_csv]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("formats") / "unnamed"


def assert_same(ours, theirs):
    assert (ours.observation_space, ours.action_space) == (theirs.observation_space, theirs.action_space)
    np.testing.assert_equal(ours.to_list(), theirs.to_list())


@pytest.mark.parametrize("write", WRITERS)
@quick
@given(lengths=st.lists(st.integers(1, 5), min_size=1, max_size=4), seed=st.integers(0, 99))
def test_round_trip(path, write, lengths, seed):
    log = make_log(lengths, seed)
    write(path, log)
    assert_same(Episodes.load(path), Episodes.from_arrays(**log))


@pytest.mark.parametrize("write", BINARY)
@quick
@given(kept=st.floats(0, 0.99))
def test_a_cut_off_file_is_refused(path, write, kept):
    write(path, make_log([3, 2]))
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(ValueError, match="unnamed"):
        Episodes.load(path)


# The HDF5 library has no checksums, and can crash on damage that no caller can see beforehand.
@pytest.mark.parametrize("write", [write for write in WRITERS if write is not write_d4rl])
@settings(quick, max_examples=40)
@given(place=st.integers(0, 999), flip=st.integers(1, 255), cut=st.booleans())
def test_damage_gives_an_error_that_names_the_file_or_valid_episodes(path, write, place, flip, cut):
    write(path, make_log([3, 2]))
    data = bytearray(path.read_bytes())
    place = place * len(data) // 1000
    data[place] ^= flip
    path.write_bytes(data[: place + 1] if cut else data)
    try:
        episodes = Episodes.load(path)
    except ValueError as error:
        assert "unnamed" in str(error)
    else:
        assert all(np.isfinite(array).all() for array in trees.flatten(episodes._steps))


@pytest.mark.parametrize("write", WRITERS)
def test_the_limit_is_on_the_unpacked_size(path, write):
    log = make_log([20], width=2000)
    log["observations"][:] = log["next_observations"][:] = 0
    write(path, log)
    assert write in (write_saved, write_csv) or path.stat().st_size < 100_000
    with pytest.raises(ValueError, match="would unpack to.*`max_bytes` is 100,000"):
        Episodes.load(path, max_bytes=100_000)


class Touch:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


@pytest.mark.parametrize("kind", ["pickle", "npz", "rllib"])
def test_nothing_in_a_file_is_executed(path, tmp_path, kind):
    payload = Touch(tmp_path / "touched")
    if kind == "pickle":
        path.write_bytes(pickle.dumps(payload))
    elif kind == "npz":
        write_npz(path, {**make_log([1]), "observations": np.array([payload])})
    else:
        path.write_text(json.dumps({"obs": pack(payload), "actions": [0], "rewards": [0], "dones": [True]}))
    with pytest.raises(ValueError, match="could run any code|Refused.*open"):
        Episodes.load(path)
    assert not (tmp_path / "touched").exists()


def test_rllib_agents_and_packed_dicts(path):
    obs = pack({"pos": np.float32([[1], [2], [3], [4]])})
    batch = {
        "obs": obs,
        "actions": [0] * 4,
        "rewards": [1, 10] * 2,
        "eps_id": [7] * 4,
        "agent_index": [0, 1] * 2,
    }
    batch |= {"terminateds": [0, 0, 1, 0], "truncateds": [0, 0, 0, 1]}
    path.write_text(json.dumps({"type": "MultiAgentBatch", "policy_batches": {"main": batch}}))
    episodes = Episodes.load(path)
    assert episodes._steps["observations"]["pos"][:, 0].tolist() == [1, 3, 2, 4]
    assert episodes.returns.tolist() == [2, 20] and episodes.terminated.tolist() == [True, False]
    path.write_text(json.dumps({**batch, "rewards": [1]}))
    with pytest.raises(ValueError, match="In line 1: `rewards` has 1 rows and `actions` has 4"):
        Episodes.load(path)


def test_rllib_parquet_has_a_packed_array_in_each_cell(path):
    obs = [pack(np.float32([i, 0.5])) for i in range(3)]
    table = {"eps_id": ["f3", "a1", "f3"], "obs": obs, "actions": [0, 1, 0], "rewards": [1, 2, 4]}
    pq.write_table(pa.table({**table, "terminateds": [False, True, True]}), path)
    assert Episodes.load(path)._steps["observations"].tolist() == [[0, 0.5], [2, 0.5], [1, 0.5]]


@pytest.mark.parametrize(
    "text", ['[\n{"gamma": 0.9},\n{"gamma": 1}\n]', '{\n "gamma": 0.9\n}', '{"gamma": 0.9}']
)
def test_other_json_is_told_apart(path, text):
    path.write_text(text)
    with pytest.raises(ValueError, match="not JSON lines"):
        Episodes.load(path)


def test_matlab_batches_channels_and_step_limits(path):
    batched = {
        "Observation": cell(np.arange(12.0).reshape(2, 2, 3), np.ones((1, 2, 3))),
        "Action": cell(np.array([[[1.0, 2, 3], [3, 2, 1]]])),
        "Reward": np.array([[[1.0, 2, 3], [4, 5, 6]]]),
        "IsDone": np.array([[[0.0, 0, 1], [0, 0, 2]]]),
    }
    scipy.io.savemat(path, {"batch": batched}, appendmat=False)
    episodes = Episodes.load(path)
    assert episodes.returns.tolist() == [6, 15] and episodes.terminated.tolist() == [True, False]
    assert episodes._steps["observations"][0].tolist() == [[i, i + 6] for i in range(6)]
    assert episodes.action_space == spaces.Discrete(3, start=1)


def test_matlab_v73_is_told_how_to_save(path):
    path.write_bytes(b"MATLAB 7.3 MAT-file".ljust(512) + b"\x89HDF")
    with pytest.raises(ValueError, match="'-v7'"):
        Episodes.load(path)


def test_saving_keeps_nested_spaces_and_masks(path):
    inner = spaces.Sequence(
        spaces.Dict(a=spaces.Discrete(3, start=-1), b=spaces.Sequence(spaces.Box(0, 1, (2,))))
    )
    seen = spaces.Dict(
        {"z/z": inner, "pair": spaces.Tuple([spaces.MultiBinary(2), spaces.Box(0, 9, (2, 2), np.uint8)])},
        seed=0,
    )
    action = spaces.Dict([("b", spaces.MultiDiscrete([2, 3])), ("a", spaces.Box(-1, 1))], seed=0)
    observations = [seen.sample() for _ in range(5)]
    episodes = Episodes.from_arrays(
        observations[:-1],
        [action.sample() for _ in range(4)],
        [1, 2, 3, 4],
        [0, 1, 0, 0],
        next_observations=observations[1:],
        action_mask=np.ones((4, 5)),
        observation_space=seen,
        action_space=action,
    )
    episodes.save(path)
    assert_same(Episodes.load(path), episodes)
    assert Episodes.load(path).notes == ()


def test_a_newer_file_is_refused(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(saved, "FORMAT_VERSION", 3)
        write_saved(path, make_log([2]))
    with pytest.raises(ValueError, match="format version 3.*Upgrade"):
        Episodes.load(path)


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def fail(stream, **_):
        stream.write(b"half")
        raise OSError("disk full")

    write_saved(tmp_path / "log", make_log([2]))
    monkeypatch.setattr(np, "savez", fail)
    with pytest.raises(OSError, match="disk full"):
        write_saved(tmp_path / "log", make_log([5]))
    assert Episodes.load(tmp_path / "log").num_steps == 2
    assert [file.name for file in tmp_path.iterdir()] == ["log"]
