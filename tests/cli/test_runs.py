"""What the command keeps safe in a run folder, and what it can say about a run."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from cli.test_command import TRAIN, command, metrics, result, workplace  # noqa: F401
from PIL import Image

from tfrnnpolicy._internal import files

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("runs")]

CLONE = "train grows.csv --core none --epochs 1 --policy-option units=4"
WRAPPERS = """--wrapper 'TimeLimit={"max_episode_steps": 3}' --wrapper own_wrappers:Scored"""
OWN_WRAPPERS = """
import gymnasium as gym

class Scored(gym.Wrapper):
    def step(self, action):
        *rest, info = self.env.step(action)
        return *rest, {**info, "score": 7}
"""


def write_log(actions):
    rows = [f"{i // 3},{np.sin(i):.3f},{action},1" for i, action in enumerate(actions)]
    Path("grows.csv").write_text("\n".join(["episode,obs_0,action,reward", *rows]) + "\n")


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def wrapped(workplace):  # noqa: F811
    Path("own_wrappers.py").write_text(OWN_WRAPPERS)
    line = f"{TRAIN} {WRAPPERS} --info-key score --run wrapped"
    result(f"{line} --env-steps 32 --tensorboard")
    return line


def test_a_log_that_grew_is_refused_and_the_advice_trains_on():
    write_log([0.1, 0.5, 0.3] * 2)
    result(f"{CLONE} --run clone")
    before = contents("clone")
    write_log([0.1, 0.5, 0.3] * 2 + [0.2, 15.5, 0.4])
    status, _, err = command(f"{CLONE} --run clone")
    assert status == 1 and "its action_space is" in err and "--start-from clone" in err
    assert contents("clone") == before
    write_log([0.1, 0.5, 0.3] * 3)
    assert result("train grows.csv --epochs 1 --run further --start-from clone")["epochs"] == 1


def test_wrappers_and_info_keys_reach_the_logs_and_evaluate_remembers_the_env(wrapped):
    last = metrics("wrapped")[-1]
    assert (float(last["episode_length"]), float(last["score"])) == (3, 7)
    assert [*Path("wrapped/tensorboard").rglob("events.*")]
    for policy in ("wrapped", "wrapped/export"):
        found = result(f"evaluate {policy} --episodes 2 --info-key score")
        assert (found["lengths"], found["info"]) == ([3, 3], {"score": 7})


def test_the_memory_curve_of_a_run(wrapped):
    found = result("evaluate wrapped --episodes 4 --memory memory.png")["memory"]
    assert set(found["wiped"].values()) == {found["intact"]} and Image.open("memory.png").format == "PNG"


def test_another_seed_or_a_second_writer_is_refused(wrapped):
    before = contents("wrapped")
    assert "seed was 0 and is now 1" in command(f"{wrapped} --env-steps 32 --seed 1")[2]
    with files.sole_writer(Path("wrapped")), ThreadPoolExecutor(1) as other:
        assert "Another run is writing" in other.submit(command, f"{wrapped} --env-steps 32").result()[2]
    assert contents("wrapped") == before


def test_a_new_learning_rate_is_used(wrapped):
    shutil.copytree("wrapped", "frozen")
    result(f"{wrapped} --run frozen --env-steps 48 --learner-option learning_rate=0")
    assert [float(row["learning_rate"]) > 0 for row in metrics("frozen")] == [True, True, False]


def test_code_in_a_run_folder_is_never_imported(wrapped):
    shutil.copytree("wrapped", "received")
    settings = json.loads(Path("received/settings.json").read_text())
    Path("received/settings.json").write_text(json.dumps({**settings, "source": "received.code:Env-v0"}))
    Path("received/code.py").write_text("open('ran', 'w')")
    assert "would be imported from that folder" in command("evaluate received")[2]
    assert not Path("ran").exists()


def test_a_policy_outside_a_run_needs_its_env_named(wrapped):
    shutil.copy("wrapped/policy.keras", "alone.keras")
    assert "Name one: evaluate alone.keras ENV" in command("evaluate alone.keras")[2]
