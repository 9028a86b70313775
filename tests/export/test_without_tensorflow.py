"""`Actor` in a process that can import only NumPy, Gymnasium and one runtime."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import assert_close

from tfrnnpolicy._internal import trees


def live_actions(case, steps):
    state, actions = case.policy.initial_state(1), []
    for index, step in enumerate(steps):
        inputs = case.batch([step]) | {"is_first": np.array([index == 0])}
        action, _, _, state = case.act(inputs, state, greedy=True)
        actions.append(trees.take(action, 0))
    return actions


@pytest.mark.parametrize(
    ("format", "runtime", "other", "remedy"),
    [
        ("onnx", "onnxruntime", "litert", "pip install ai-edge-litert"),
        ("litert", "ai_edge_litert", "onnx", "pip install onnxruntime"),
    ],
)
def test_exports_run_and_everything_else_says_what_it_needs(cases, tmp_path, format, runtime, other, remedy):
    steps = {name: cases(name).members(np.random.default_rng(0), 20) for name in ("gru", "transformer")}
    jobs = {name: (cases(name).export(format), played) for name, played in steps.items()}
    others = {name: cases("gru").export(name) for name in ("tf_saved_model", other)}
    file = tmp_path / "jobs.pickle"
    file.write_bytes(pickle.dumps((jobs, others)))
    subprocess.run([sys.executable, Path(__file__).with_name("light_client.py"), file, runtime], check=True)
    played, errors = pickle.loads(file.read_bytes())

    for name, (actions, batch) in played.items():
        expected = live_actions(cases(name), steps[name])
        assert_close(actions, expected)
        assert_close(batch, trees.stack([expected[0]] * 2))
    assert {name for name, error in errors.items() if error is None} == {
        "Actor",
        "EnvBatch",
        "Padded",
        "envs",
    }
    assert errors["PPO"].startswith("ImportError: `tfrnnpolicy.PPO` needs TensorFlow")
    assert errors["cores"].startswith("ImportError: `tfrnnpolicy.cores` needs TensorFlow")
    assert "'tf_saved_model' needs TensorFlow" in errors["tf_saved_model"]
    assert remedy in errors[other]
    assert errors["nothing"].startswith("AttributeError")
