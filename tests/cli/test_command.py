"""The `tfrnnpolicy` command."""

import contextlib
import csv
import io
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image

import _tfrnnpolicy_main
import tfrnnpolicy as trp

pytestmark = pytest.mark.xdist_group("cli")

ENV = "tfrnnpolicy/RecallCue-v0"
TRAIN = f"train {ENV} --core none --num-envs 4 --policy-option units=4 --learner-option rollout_length=4"
OWN_ENVS = """
import os

import gymnasium as gym
import numpy as np
from tfrnnpolicy.envs import RecallCue

class Drawn(RecallCue):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}

    def __init__(self, render_mode=None, fails=None, **options):
        super().__init__(**options)
        self.render_mode, self.fails = render_mode, fails

    def render(self):
        return np.full((8, 12, 3), 32 * self._steps, np.uint8)

    def step(self, action):
        if self.fails:
            os.write(2, b"a native library's complaint\\n")
            raise {"bug": KeyError, "interrupt": KeyboardInterrupt}[self.fails]("from the env")
        return super().step(action)

if "Drawn-v0" not in gym.registry:
    gym.register("Drawn-v0", Drawn)
"""


def command(line):
    """The exit status, stdout and stderr."""
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        try:
            status = _tfrnnpolicy_main.main(shlex.split(line))
        except SystemExit as stop:
            status = stop.code
    return status, out.getvalue(), err.getvalue()


def result(line):
    status, out, err = command(f"{line} --json")
    assert status == 0, err
    return json.loads(out, parse_constant=pytest.fail)


def process(*arguments):
    env = {name: value for name, value in os.environ.items() if name != "TF_CPP_MIN_LOG_LEVEL"}
    env["PYTHONPATH"] = str(Path(_tfrnnpolicy_main.__file__).parent)
    return subprocess.run(
        [sys.executable, "-P", *arguments], env=env, capture_output=True, text=True, timeout=200
    )


def metrics(run):
    return list(csv.DictReader(Path(run, "metrics.csv").read_text().splitlines()))


@pytest.fixture(scope="module", autouse=True)
def workplace(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("cli"))
        patch.setattr(sys, "path", list(sys.path))
        patch.setenv("TF_CPP_MIN_LOG_LEVEL", "2")
        Path("own_envs.py").write_text(OWN_ENVS)
        Path("broken.keras").write_text("not a model")
        steps = np.arange(24)
        trp.Episodes.from_arrays(np.sin(steps)[:, None], steps % 2, np.ones(24), steps % 6 == 5).save(
            "log.npz"
        )
        yield


@pytest.fixture(scope="module")
def trained(workplace):
    return command(f"{TRAIN} --env-steps 32 --run run --json")


def test_train_fills_the_run_folder_and_keeps_progress_off_stdout(trained):
    status, out, err = trained
    assert status == 0, err
    assert "Epoch 2/2" in err
    found = json.loads(out)
    assert set(found["files"]) == {"settings", "metrics", "plot", "checkpoint", "policy", "export"}
    assert set(map(Path, found["files"].values())) == set(Path("run").iterdir())
    assert [float(row["env_steps"]) for row in metrics("run")] == [16, 32]
    assert float(metrics("run")[-1]["loss"]) == found["metrics"]["loss"]
    assert json.loads(Path("run/settings.json").read_text())["learner_options"] == {"rollout_length": 4}
    assert keras.saving.load_model("run/policy.keras").get_config()["units"] == 4


def test_a_run_resumes_with_a_larger_budget(trained):
    shutil.copytree("run", "longer")
    status, out, err = command(f"{TRAIN} --env-steps 64 --run longer")
    assert status == 0
    assert "Resuming from the checkpoint after epoch 2" in err
    assert "longer/export" in out
    assert metrics("longer")[:2] == metrics("run")
    assert [float(row["env_steps"]) for row in metrics("longer")] == [16, 32, 48, 64]


def test_train_clones_a_log_and_needs_no_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    status, out, err = command("train log.npz --core none --epochs 2 --quiet --json")
    found = json.loads(out)
    assert (status, found["run"], found["epochs"]) == (0, "runs/log-bc-none", 2)
    assert "plot" not in found["files"]
    assert "the `plot` extra" in err
    assert "Epoch" not in err
    assert trp.Actor(found["files"]["export"])(np.zeros(1)) in (0, 1)


def test_a_preset_gives_the_env_and_settings_that_flags_leave_open(monkeypatch):
    preset = trp.presets.Preset(ENV, "none", "ppo", {"units": 4}, {"rollout_length": 2}, {"env_steps": 999})
    monkeypatch.setitem(trp.presets._PRESETS, "tiny", preset)
    found = result("train --preset tiny --run tiny --env-steps 8 --num-envs 4 --env-option cues=3")
    assert found["metrics"]["env_steps"] == 8
    assert found["metrics"]["episode_return"] is None  # no episode has ended, and JSON has no NaN
    assert result(f"inspect {found['run']}")["action_space"] == "Discrete(3)"


def test_a_run_its_policy_and_its_export_score_as_in_the_api(trained):
    expected = trp.evaluate("run/export", ENV, 12, seed=3).returns.tolist()
    for path in ("run", "run/policy.keras", "run/export"):
        assert result(f"evaluate {path} {ENV} --episodes 12 --seed 3")["returns"] == expected
    sampled = trp.evaluate("run/export", ENV, 12, seed=3, greedy=False).returns.tolist()
    assert (
        result(f"evaluate run/export {ENV} --episodes 12 --seed 3 --sample")["returns"] == sampled != expected
    )


def test_an_animation_shows_each_step_of_an_env_from_the_working_folder(trained):
    result("evaluate run/export own_envs:Drawn-v0 --episodes 1 --env-option length=4 --animation episode.gif")
    with Image.open("episode.gif") as image:
        assert (image.n_frames, image.size, image.info["duration"]) == (5, (12, 8), 200)


def test_a_quantised_export_is_checked_on_the_runs_env_or_on_a_log(trained):
    line = "export run small --format litert --quantize float16"
    found = result(f"{line} --episodes 3 --env-option length=4")["quantization"]
    assert (found["weights"], found["episodes"], found["steps"]) == ("float16", 3, 12)
    trp.record("run/export", ENV, 2, seed=0).save("played.npz")
    assert result(f"{line} --check-on played.npz")["quantization"]["episodes"] == 2
    assert "leave out `--episodes`" in command(f"{line} --check-on played.npz --episodes 1")[2]


def test_export_and_inspect(trained):
    assert result("export run served --version 3")["path"] == str(Path("served/3"))
    export, policy = result("inspect served"), result("inspect run/policy.keras")
    assert (export["kind"], policy["kind"]) == ("export", "policy")
    assert export["action_space"] == policy["action_space"] == "Discrete(2)"
    assert "input   observation  float32 [B, 3]" in command("inspect run/export")[1]
    assert f"{policy['trainable_weights']:,} weights" in command("inspect run")[1]


def test_flags_say_how_to_read_a_log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = ["10:00;20.5;1;off;-10", "10:05;;2;heat;10", "10:10;22.5;3;off;10", "10:30;24.5;4;off;10"]
    Path("plant.txt").write_text("\n".join(f"13.01.2025 {row}" for row in rows))
    Path("plant_costs.py").write_text("def reward(step, following): return following['Room'] - step['Out']")
    line = "inspect plant.txt --header time,Room,Out,Mode,Push --time-format '%d.%m.%Y %H:%M' --max-gap 1800"
    line += " --column observation/heat=Room --column observation/heat=Out --column observation/mode=Mode"
    line += " --column action=Push --choices action=-10,0,10 --reward plant_costs:reward --time-limit 2"
    assert "In this command, write --missing" in command(line)[2]
    facts = result(f"{line} --missing previous")
    assert (facts["episodes"], facts["mean_return"]) == (2, (19.5 + 20.5 + 21.5) / 2)
    assert facts["action_space"] == "Discrete(3)" and "(2,), float32), 'mode'" in facts["observation_space"]
    assert "--column reward=NAME" in command(f"{line} --reward Out")[2]
    assert command(f"{line} --column observation=Out")[0] == 2


def test_inspect_gives_a_log_with_its_plan():
    found = result("inspect log.npz --sequence-length 4 --batch-size 3")
    assert (found["episodes"], found["plan"]["sequences"], found["plan"]["steps_per_epoch"]) == (4, 8, 3)
    assert str(trp.Episodes.load("log.npz").plan()) in command("inspect log.npz")[1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train", "Give an env id, a log, or --preset"),
        ("train NoSuchEnv-v0", "NoSuchEnv"),
        ("train no_such_module:Env-v0", "no_such_module"),
        ("train missing.csv", "missing.csv"),
        ("train --preset nothing", "`--preset`: expected one of"),
        (f"train {ENV} --core rnn", "`--core`: expected one of 'lstm'"),
        (f"train {ENV} --learner bc", "learns from a log"),
        (f"train {ENV} --policy-option unit=3", "units; got 'unit'"),
        (f"train {ENV} --fit-option verbose=0", "got 'verbose'"),
        (f"train {ENV} --load-option time_limit=3", "does not apply to an env"),
        (f"{TRAIN} --batch-size 99", "`batch_size` counts sequences"),
        (f"{TRAIN} --run run --seed 1", "seed was 0 and is now 1"),
        (f"{TRAIN} --run .", "is not a run folder"),
        ("evaluate run/export CartPole-v1", "observation"),
        (f"evaluate nowhere {ENV}", "nowhere"),
        (f"evaluate run/export {ENV} --animation a.gif", "cannot be drawn"),
        (f"evaluate run/export {ENV} --animation a.mp4", "ends in .gif"),
        ("inspect broken.keras", "broken.keras: it is damaged"),
        ("export run/export elsewhere", "is not a policy"),
        ("export run elsewhere --format tflite", "'litert'"),
        ("export run elsewhere --quantize int8", "needs the format 'litert'"),
        (f"export run elsewhere --check-on {ENV}", "are for `--quantize`"),
    ],
)
def test_a_mistake_gives_one_message_and_writes_nothing(trained, line, message):
    before = set(Path().rglob("*"))
    status, out, err = command(line)
    assert (status, out) == (1, "")
    assert err.startswith(f"tfrnnpolicy {line.split()[0]}: error: ")
    assert message in err
    assert set(Path().rglob("*")) == before


def test_traceback_lets_the_error_through():
    with pytest.raises(FileNotFoundError):
        command("inspect missing.keras --traceback")


def test_an_interrupt_ends_without_a_traceback(trained):
    assert command("evaluate run/export own_envs:Drawn-v0 --env-option fails=interrupt") == (
        130,
        "",
        "\nInterrupted.\n",
    )


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("3e-4", 3e-4),
        ("[8, 8]", [8, 8]),
        ("False", False),
        ("null", None),
        ("tanh", "tanh"),
        ("exit(1)", "exit(1)"),
    ],
)
def test_values_are_json_or_text(text, value):
    assert _tfrnnpolicy_main._option(f"name={text}") == ("name", value)


@pytest.mark.parametrize("option", ["units", "head_units=[8,"])
def test_a_malformed_option_is_a_usage_error(option):
    status, _, err = command(f"train {ENV} --policy-option {option}")
    assert status == 2
    assert "argument --policy-option" in err


def test_help_names_every_choice_without_loading_a_library():
    done = process("-X", "importtime", "-m", "_tfrnnpolicy_main", "train", "--help")
    assert done.returncode == 0
    assert all(name in done.stdout for name in (*trp.presets.CORES, *trp.presets.LEARNERS))
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"tensorflow", "numpy", "tfrnnpolicy"}


@pytest.mark.slow
def test_start_up_is_silent_and_later_errors_are_not(trained):
    done = process(
        "-m", "_tfrnnpolicy_main", "evaluate", "run", "own_envs:Drawn-v0", "--env-option", "fails=bug"
    )
    assert done.returncode == 1
    assert done.stderr.startswith("a native library's complaint\nTraceback")
    assert "own_envs.py" in done.stderr
