import json
import shutil

import gymnasium as gym
import minari
import numpy as np
import pytest
from gymnasium import spaces

from tfrnnpolicy._internal import trees
from tfrnnpolicy.logs.episodes import Episodes


class Mixed(gym.Env):
    """Episodes of 2 and then 3 steps, with most kinds of space that Minari stores."""

    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (32, 40, 3), np.uint8),
        grid=spaces.Box(0, 9, (2, 2), np.uint8),
        pair=spaces.Tuple([spaces.Discrete(4, start=1), spaces.Box(-np.inf, np.inf, (2, 3))]),
        mission=spaces.Text(5),
        seed=0,
    )
    action_space = spaces.Discrete(3)
    length = 1

    def reset(self, *, seed=None, options=None):
        self.time, self.length = 0, self.length + 1
        return self.observation_space.sample(), self.info()

    def step(self, action):
        self.time += 1
        over = self.time == self.length
        ends = over and self.length == 2, over and self.length == 3
        return self.observation_space.sample(), float(self.time), *ends, self.info()

    def info(self):
        return {"action_mask": np.eye(3, dtype=np.int8)[self.time % 3]}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
def test_a_dataset_that_minari_wrote(tmp_path, monkeypatch, data_format):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = minari.DataCollector(Mixed(), record_infos=True, data_format=data_format)
    for length in (2, 3):
        env.reset()
        for time in range(length):
            env.step(time)
    theirs = list(env.create_dataset("mixed-v0").iterate_episodes())

    episodes = Episodes.load(tmp_path / "mixed-v0")
    assert episodes.returns.tolist() == [3, 6] and episodes.terminated.tolist() == [True, False]
    assert (
        episodes._steps["actions"].tolist()
        == episodes._steps["action_mask"].argmax(1).tolist()
        == [0, 1, 0, 1, 2]
    )
    assert episodes._store.finals["action_mask"].argmax(1).tolist() == [2, 0]
    assert "Dropped `observation/mission`" in episodes.summary()
    for key in ("image", "grid", "pair"):
        assert episodes.observation_space[key] == Mixed.observation_space[key]
        for ours, rows in ((episodes._steps, slice(-1)), (episodes._store.finals, slice(-1, None))):
            expected = trees.concatenate([trees.take(episode.observations[key], rows) for episode in theirs])
            np.testing.assert_equal(ours["observations"][key], expected)

    with pytest.raises(ValueError, match="max_bytes"):
        Episodes.load(tmp_path / "mixed-v0", max_bytes=20_000)
    data = tmp_path / "mixed-v0" / "data"
    metadata = json.loads((data / "metadata.json").read_text())
    (data / "metadata.json").write_text(json.dumps({"env_spec": "{}", "data_format": data_format}))
    with pytest.raises(ValueError, match="states no spaces.*`observation_space=`"):
        Episodes.load(data)
    stated = Episodes.load(data, observation_space=Mixed.observation_space, action_space=Mixed.action_space)
    np.testing.assert_equal(stated.to_list(), episodes.to_list())

    (data / "metadata.json").write_text(json.dumps(metadata))
    if data_format == "hdf5":
        with open(data / "main_data.hdf5", "r+b") as stream:
            stream.truncate(5000)
    else:
        shutil.rmtree(data / "1")
    with pytest.raises(ValueError, match="mixed-v0.*cut off or damaged"):
        Episodes.load(tmp_path / "mixed-v0")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_masks_that_were_advice_in_a_dataset_without_spaces(tmp_path, monkeypatch, data_format):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = minari.DataCollector(gym.make("Taxi-v4", 6), record_infos=True, data_format=data_format)
    seen = [env.reset(seed=0)[0], *(env.step(action)[0] for action in range(6))]
    env.create_dataset("taxi-v0")
    path = tmp_path / "taxi-v0" / "data" / "metadata.json"
    metadata = json.loads(path.read_text())
    path.write_text(json.dumps({key: value for key, value in metadata.items() if "space" not in key}))

    with pytest.raises(ValueError, match="columns={'action_mask': None}"):
        Episodes.load(path.parent)
    episodes = Episodes.load(path.parent, columns={"action_mask": None})
    (episode,) = episodes.to_list()
    assert [*episode["observations"], episode["final_observation"]] == seen
    assert "states no spaces" in episodes.summary() and not episodes.terminated.any()
