"""What a release stored around a policy in service opens in every later one: limits, ranges and records.

`python tests/stored/test_stored_service.py vN` adds `vN/service`. Format version 3 is the first to have it.
"""

import json
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from gymnasium import spaces

import tfrnnpolicy as trp

HERE = Path(__file__).resolve().parent
FOLDERS = [path / "service" for path in sorted(HERE.glob("v*")) if path.name not in ("v1", "v2")]
FORMATS = ["tf_saved_model", "litert", "onnx"]
STEPS, MAX_CHANGE = 12, 0.5
COLUMNS = {"observation": ["Room", "Set point"], "action": "Valve"}
# The last reading lies far outside the log.
READINGS = [{"Room": room, "Set point": 21} for room in (19.5, 20.5, 22, 500)]

pytestmark = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.parent.name)


def log():
    room, set_point, valve, reward = np.random.default_rng(0).uniform(-1, 1, (4, STEPS))
    table = {"Room": 20 + 3 * room, "Set point": 21 + set_point, "Valve": 50 + 0.2 * valve, "reward": reward}
    table["done"] = np.arange(STEPS) % 4 == 3
    return trp.Episodes.load(table, columns=COLUMNS, action_space=spaces.Box(0, 100, (1,)))


def decisions(policy):
    """For each reading: the action after the valve stood at 10, and whether the reading is unfamiliar."""
    actor, rows = trp.Actor(policy), len(READINGS)
    state = actor.act(READINGS, actor.initial_state(rows)).state
    served = actor.act(READINGS, state, previous_action=[[10]] * rows)
    return np.column_stack([served.action, served.unfamiliar])


def expected(folder, key):
    return json.loads((folder / "expected.json").read_text())[key]


def test_a_learner_keeps_its_policys_limit_names_and_ranges(folder):
    found = decisions(keras.saving.load_model(folder / "IQL.keras").policy)
    np.testing.assert_allclose(found, expected(folder, "decisions"), 1e-4)
    assert np.abs(found[:, 0] - 10).max() <= MAX_CHANGE + 1e-4
    assert found[:, 1].tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize("format", FORMATS)
def test_an_export_keeps_them_too(folder, format):
    np.testing.assert_allclose(decisions(folder / format), expected(folder, "decisions"), 1e-4)


def test_an_actors_record(folder):
    (episode,) = trp.Episodes.load(folder / "record").to_list()
    assert episode["observations"].tolist() == [list(reading.values()) for reading in READINGS[:3]]
    np.testing.assert_allclose(episode["actions"], expected(folder, "recorded actions"), 1e-6)


def write(folder):
    folder.mkdir()
    learner = trp.IQL(trp.GRUPolicy.from_episodes(log(), units=4, max_action_change=MAX_CHANGE, seed=0))
    learner.fit(log(), epochs=2, verbose=0, seed=0)
    learner.save(folder / "IQL.keras")
    for format in FORMATS:
        learner.policy.export(folder / format, format)
    actor = trp.Actor(folder / "onnx", record=folder / "record")
    actions = [actor(reading) for reading in READINGS[:3]]
    actor.reset(observation=READINGS[0], terminated=True)
    found = {"decisions": decisions(learner.policy), "recorded actions": np.array(actions)}
    (folder / "expected.json").write_text(json.dumps(found, default=np.ndarray.tolist) + "\n")


if __name__ == "__main__":
    write(HERE / sys.argv[1] / "service")
