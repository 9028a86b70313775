"""One set of episodes in every layout, with columns, files and rows shuffled."""

import json
import shutil

import h5py
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from tfrnnpolicy import Episodes


def make(lengths, rng):
    """Each has one more observation than steps. The odd ones are truncated."""
    return [
        {
            "obs": rng.normal(size=(length + 1, 2)).astype("f"),
            "act": rng.normal(size=(length, 1)).astype("f"),
            "rew": rng.normal(size=length).astype("f"),
            "terminal": number % 2 == 0,
        }
        for number, length in enumerate(lengths)
    ]


def rows_of(episodes, rng=None, names="episode step obs action reward terminated truncated next_obs"):
    rows = []
    for number, one in enumerate(episodes):
        for step, reward in enumerate(one["rew"].tolist()):
            last = step == len(one["rew"]) - 1
            seen, action, following = one["obs"][step], one["act"][step], one["obs"][step + 1]
            flags = last and one["terminal"], last and not one["terminal"]
            values = (number, step, seen.tolist(), action.tolist(), reward, *flags, following.tolist())
            rows.append({name: value for name, value in zip(names.split(), values) if name != "-"})
    if rng is None:
        return rows
    keys = rng.permutation(list(rows[0])).tolist()
    return [{key: rows[row][key] for key in keys} for row in rng.permutation(len(rows))]


def columns_of(rows):
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_hdf5(path, arrays, rng):
    with h5py.File(path, "w", track_order=True) as file:
        for name in rng.permutation(list(arrays)).tolist():
            file[name] = arrays[name]
    return path


def pandas_frame(episodes, rng, folder):
    return pd.DataFrame(rows_of(episodes, rng))


def polars_frame(episodes, rng, folder):
    return pl.DataFrame(rows_of(episodes, rng)).with_columns(pl.format("run{}", "episode").alias("episode"))


def own_table(episodes, rng, folder):
    table = Episodes.from_list(episodes).to_table()
    return table.take(rng.permutation(len(table)))


def own_list(episodes, rng, folder):
    return Episodes.from_list(Episodes.from_list(episodes).to_list())


def parquet_in_groups(episodes, rng, folder):
    pq.write_table(pa.Table.from_pylist(rows_of(episodes, rng)), folder / "log", row_group_size=3)
    return folder / "log"


def json_steps(episodes, rng, folder):
    return write_lines(folder / "log.jsonl", rows_of(episodes, rng))


def json_array(episodes, rng, folder):
    (folder / "log.json").write_text(json.dumps(rows_of(episodes, rng), indent=rng.choice([None, 1])))
    return folder / "log.json"


def json_episodes(episodes, rng, folder):
    lines = [{name: np.asarray(values).tolist() for name, values in one.items()} for one in episodes]
    return write_lines(folder / "log.jsonl", lines)


def frame_list(episodes, rng, folder):
    return Episodes.from_list(pd.DataFrame(rows_of([one], rng)) for one in episodes)


def envs_side_by_side(episodes, rng, folder):
    """Two envs play half the episodes each, and log in turns, with or without step numbers."""
    names = f"env {rng.choice(['step', '-'])} obs action reward terminated truncated next_obs"
    rows = [{**row, "env": int(2 * row["env"] >= len(episodes))} for row in rows_of(episodes, names=names)]
    frame = pd.DataFrame(rows)
    return frame.iloc[frame.groupby("env").cumcount().argsort(kind="stable")]


def csv_folder(episodes, rng, folder):
    for number, one in enumerate(episodes):
        frame = pd.DataFrame(rows_of([one], rng))
        for name in ("obs", "next_obs"):
            frame[[f"{name}_0", f"{name}_1"]] = frame.pop(name).tolist()
        frame[rng.permutation(frame.columns)].to_csv(folder / f"run{number}.csv", index=False)
    return folder


def padded_arrays(episodes, rng, folder):
    longest = max(len(one["rew"]) for one in episodes)

    def padded(name, extra=0):
        return np.array([np.resize(one[name], (longest + extra, *one[name].shape[1:])) for one in episodes])

    flags = np.array([one["terminal"] for one in episodes])
    lengths = [len(one["rew"]) for one in episodes]
    return Episodes.from_arrays(
        padded("obs", 1), padded("act"), padded("rew"), flags, ~flags, seq_lens=lengths
    )


def rlds(episodes, rng, folder):
    def generate():
        for one in episodes:
            steps = np.arange(len(one["obs"]))
            is_last = steps == steps[-1]
            yield (
                one["obs"],
                np.append(one["act"], [[9]], 0),
                np.append(one["rew"], 9),
                steps == 0,
                is_last,
                is_last & one["terminal"],
            )

    names = ("observation", "action", "reward", "is_first", "is_last", "is_terminal")
    specs = (
        tf.TensorSpec([None, 2]),
        tf.TensorSpec([None, 1]),
        tf.TensorSpec([None]),
        *[tf.TensorSpec([None], tf.bool)] * 3,
    )
    dataset = tf.data.Dataset.from_generator(generate, output_signature=specs)
    return dataset.map(lambda *parts: {"steps": tf.data.Dataset.from_tensor_slices(dict(zip(names, parts)))})


def d3rlpy_1(episodes, rng, folder):
    arrays = columns_of(
        rows_of(episodes, names="- - observations actions rewards terminals episode_terminals -")
    )
    arrays["episode_terminals"] |= arrays["terminals"]
    arrays["terminals"][:-1] |= arrays["terminals"][1:] & ~arrays["episode_terminals"][:-1]
    return write_hdf5(folder / "log.h5", arrays, rng)


def d3rlpy_2(episodes, rng, folder):
    arrays = {"num_episodes": len(episodes), "version": "2.1"}
    for i, one in enumerate(episodes):
        arrays |= {f"observations_{i}": one["obs"][:-1], f"actions_{i}": one["act"]}
        arrays |= {f"rewards_{i}": one["rew"][:, None], f"terminated_{i}": one["terminal"]}
    return write_hdf5(folder / "log.h5", arrays, rng)


def robomimic(episodes, rng, folder):
    arrays = {"mask/train": [b"demo_0"]}
    for i, one in enumerate(episodes):
        demo = {"obs/state": one["obs"][:-1], "next_obs/state": one["obs"][1:], "states": one["obs"][1:] * 7}
        demo |= {
            "actions": one["act"],
            "rewards": one["rew"],
            "dones": np.full(len(one["rew"]), one["terminal"]),
        }
        arrays |= {f"data/demo_{i}/{name}": array for name, array in demo.items()}
    return write_hdf5(folder / "log.h5", arrays, rng)


def torchrl_arrays(episodes):
    names = (
        "collector/traj_ids - observation action next/reward next/terminated next/truncated next/observation"
    )
    arrays = columns_of(rows_of(episodes, names=names))
    arrays["next/done"] = arrays["next/terminated"] | arrays["next/truncated"]
    arrays |= {name: np.zeros_like(arrays["next/done"]) for name in ("done", "terminated", "truncated")}
    return arrays


def torchrl(episodes, rng, folder):
    return write_tensordict(folder, torchrl_arrays(episodes), {})


def torchrl_buffer(episodes, rng, folder):
    """A ring that is either not yet full, or has wrapped around."""
    arrays = torchrl_arrays(episodes)
    count = len(arrays["done"])
    spare, cursor = (3, count) if rng.random() < 0.5 else (0, int(rng.integers(count)))
    for name, array in arrays.items():
        arrays[name] = np.concatenate([np.roll(array, cursor, 0), np.zeros_like(array[[0] * spare])])
    for name, facts in (
        ("storage/storage_metadata", {"len": count}),
        ("writer/metadata", {"cursor": cursor}),
    ):
        (folder / name).parent.mkdir()
        (folder / f"{name}.json").write_text(json.dumps(facts))
    return write_tensordict(folder / "storage", arrays, {"shape": [count + spare]}).parent


def write_tensordict(folder, arrays, facts):
    described = {folder: facts}
    for name, array in arrays.items():
        path = folder / f"{name}.memmap"
        path.parent.mkdir(exist_ok=True)
        array.tofile(path)
        described.setdefault(path.parent, {})[path.stem] = {
            "shape": array.shape,
            "dtype": f"torch.{array.dtype}",
        }
    for parent, found in described.items():
        (parent / "meta.json").write_text(json.dumps(found))
    return folder


def lerobot(episodes, rng, folder):
    rows = rows_of(
        episodes,
        rng,
        "episode_index frame_index observation.state action next.reward next.terminated next.truncated -",
    )
    features = {"observation.state": {"dtype": "float32", "shape": [2], "names": {"motors": ["x", "y"]}}}
    features["observation.images.top"] = {"dtype": "video", "shape": [8, 8, 3]}
    for path in (folder / "meta", folder / "data" / "chunk-000"):
        path.mkdir(parents=True)
    (folder / "meta" / "info.json").write_text(json.dumps({"features": features}))
    pq.write_table(pa.table({"task": ["push"]}), folder / "meta" / "tasks.parquet")
    for number in range(min(len(rows), 2)):
        pq.write_table(
            pa.Table.from_pylist(rows[number::2]), folder / "data/chunk-000" / f"file-{number}.parquet"
        )
    return folder


def imitation_folder(episodes, rng, folder):
    table = pa.Table.from_pylist(
        [
            {
                "obs": one["obs"].tolist(),
                "acts": one["act"].tolist(),
                "rews": one["rew"].tolist(),
                "terminal": one["terminal"],
            }
            for one in episodes
        ]
    )
    with pa.ipc.new_stream(folder / "data-00000-of-00001.arrow", table.schema) as stream:
        stream.write_table(table)
    (folder / "state.json").write_text("{}")
    return folder


RLLIB = "eps_id {} obs actions rewards terminateds truncateds new_obs"


def rllib_cut(episodes, rng, folder):
    rows = rows_of(episodes, names=RLLIB.format("t"))
    for number, start in enumerate(range(0, len(rows), 3)):
        batch = {
            name: [row[name] for row in rows[start : start + 3]] for name in rng.permutation(list(rows[0]))
        }
        write_lines(folder / f"output-{number}.json", [{"type": "SampleBatch", **batch}])
    return folder


def rllib_repeating(episodes, rng, folder):
    rows = rows_of(episodes, names=RLLIB.format("-"))
    ends = sorted({*rng.integers(1, len(rows) + 1, 2).tolist(), len(rows)})
    for number, end in zip(rng.permutation(len(ends)), ends):
        pq.write_table(pa.Table.from_pylist(rows[:end]), folder / f"run-{number}.parquet")
    return folder


WITHOUT_FINALS = [d3rlpy_1, d3rlpy_2, lerobot]
LAYOUTS = [pandas_frame, polars_frame, own_table, own_list, json_steps, csv_folder, padded_arrays, rlds]
LAYOUTS += [*WITHOUT_FINALS, robomimic, torchrl, imitation_folder, rllib_cut, rllib_repeating]
LAYOUTS += [parquet_in_groups, torchrl_buffer, json_array, json_episodes, frame_list, envs_side_by_side]


@pytest.mark.parametrize("write", LAYOUTS)
@settings(max_examples=8, deadline=None, derandomize=True)
@given(lengths=st.lists(st.integers(1, 4), min_size=1, max_size=12), seed=st.integers(0, 99))
def test_every_layout_loads_equal(tmp_path_factory, write, lengths, seed):
    rng, folder = np.random.default_rng(seed), tmp_path_factory.mktemp("layout")
    episodes = make(lengths, rng)
    written = write(episodes, rng, folder)
    loaded = written if isinstance(written, Episodes) else Episodes.load(written)
    assert loaded.terminated.tolist() == [one["terminal"] for one in episodes]
    for ours, theirs in zip(loaded.to_list(), episodes, strict=True):
        seen, final = (tf.nest.flatten(ours.get(name))[0] for name in ("observations", "final_observation"))
        np.testing.assert_equal(
            [seen, ours["actions"], ours["rewards"]], [theirs["obs"][:-1], theirs["act"], theirs["rew"]]
        )
        np.testing.assert_equal(final, None if write in WITHOUT_FINALS else theirs["obs"][-1])
    shutil.rmtree(folder)


def test_lerobot_keeps_its_names_and_names_its_cameras(tmp_path):
    rng = np.random.default_rng(0)
    episodes = Episodes.load(lerobot(make([3], rng), rng, tmp_path))
    assert episodes.names == {"observation/state": {"entries": ["x", "y"]}}
    assert "Left out the cameras observation.images.top." in episodes.notes


def test_the_members_of_a_d3rlpy_tuple_stay_apart():
    frames = np.arange(8, dtype=np.uint8).reshape(2, 2, 2)
    arrays = {"observations_0_1": frames, "observations_0_0": np.eye(2), "actions_0": [0, 1]}
    (episode,) = Episodes.load({**arrays, "rewards_0": [1, 2], "terminated_0": True}).to_list()
    np.testing.assert_equal(episode["observations"], (np.eye(2), frames))


def test_a_torchrl_rollout_of_several_envs_needs_no_ids():
    seen, done = np.arange(8.0).reshape(2, 4, 1), np.array([[0, 0, 0], [1, 0, 0]], bool)[..., None]
    later = {"observation": seen[:, 1:], "reward": seen[:, :3], "done": done}
    episodes = Episodes.load({"observation": seen[:, :3], "action": seen[:, :3] + 0.5, "next": later})
    assert (episodes.returns.tolist(), episodes.terminated.tolist()) == ([3, 4, 11], [False, True, False])


def test_a_list_keeps_the_final_observations_that_it_has_and_is_no_list_of_steps():
    first, second = make([2, 3], np.random.default_rng(0))
    episodes = Episodes.from_list([{**first, "obs": first["obs"][:-1]}, second]).to_list()
    np.testing.assert_equal([one.get("final_observation") for one in episodes], [None, second["obs"][-1]])
    with pytest.raises(ValueError, match="single value for 'reward'.*DataFrame"):
        Episodes.from_list([{"obs": [0.5, 1.5], "action": [0.3, -0.3], "reward": 1}] * 3)


def test_a_table_with_names_of_its_own_loads_back(tmp_path):
    table = {"step": [7.5, 8.5], "x": [0.5, 1.5], "Mode": ["on", "off"], "u": [2.5, 3.5], "reward": [1, 2]}
    columns = {"observation": {"v": ["x", "step"], "mode": "Mode"}, "action": "u", "episode": None}
    episodes = Episodes.load(table, columns=columns)
    pq.write_table(episodes.to_table(), tmp_path / "log")
    np.testing.assert_equal(Episodes.load(tmp_path / "log").to_list(), episodes.to_list())
    assert episodes.to_table()["step"].to_pylist() == [0, 1]


def test_one_hot_actions_are_choices_where_the_layout_or_the_space_says_so():
    steps = {"observation": np.eye(3), "action": np.eye(3, dtype=int)[[2, 0, 1]]}
    later = {"reward": np.ones(3), "done": np.arange(3) == 2, "observation": np.eye(3)[[1, 2, 0]]}
    for episodes in (
        Episodes.load({**steps, "next": later}),
        Episodes.from_list([{**steps, "reward": np.ones(3)}], action_space=spaces.Discrete(3)),
    ):
        assert episodes.to_list()[0]["actions"].tolist() == [2, 0, 1]


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
def test_packed_text_and_compressed_buffers_count_as_what_they_unpack_to(tmp_path, kind):
    text = json.dumps([0.0] * 500)
    table = pa.table({"obs": [text] * 400, "action": [0] * 400, "reward": [0] * 400, "done": [1] * 400})
    if kind == "parquet":
        pq.write_table(table, tmp_path / "log")
    else:
        with pa.ipc.new_file(
            tmp_path / "log", table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")
        ) as file:
            file.write_table(table)
    assert Episodes.load(tmp_path / "log").observation_space.shape == (500,)
    with pytest.raises(ValueError, match="`max_bytes` is 100,000"):
        Episodes.load(tmp_path / "log", max_bytes=100_000)


def test_an_unknown_layout_is_called_that_and_its_advice_works(tmp_path):
    table = {"x": [0.5, 1.5], "y": [2.5, 3.5], "u": [0, 1], "r": [1, 2], "run": [0, 0]}
    pd.DataFrame(table).to_csv(tmp_path / "log.csv", index=False)
    for source in (table, tmp_path / "log.csv"):
        with pytest.raises(ValueError, match="layout is unknown.*run.*columns="):
            Episodes.load(source)
        columns = {"observation": ["x", "y"], "action": "u", "reward": "r", "episode": "run"}
        assert Episodes.load(source, columns=columns).returns.tolist() == [3]
