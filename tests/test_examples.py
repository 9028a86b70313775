"""Every example runs from start to end on a small budget."""

import math
import runpy
from pathlib import Path

import pytest

import tfrnnpolicy as trp

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
BUDGETS = {
    "bc_then_ppo": {"env_steps": 1024, "epochs": 1},
    "custom_train_step": {"episodes": 1000, "epochs": 8},
    "logs_to_export": {"episodes": 10, "epochs": 1},
    "sac_from_logs": {"episodes": 2, "epochs": 1},
}


@pytest.mark.parametrize("name", sorted(path.stem for path in EXAMPLES.glob("*.py")))
def test_example(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if name != "cartpole_lstm":
        # Compiling with XLA would take far longer than these few updates, and the demo covers that path.
        compile_, evaluate = trp.Learner._compile, trp.evaluate
        monkeypatch.setattr(trp.Learner, "_compile", lambda self, a, _, b: compile_(self, a, "graph", b))
        monkeypatch.setattr(trp, "evaluate", lambda *given, **_: evaluate(*given, episodes=20, seed=0))
    found = runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"](**BUDGETS.get(name, {"env_steps": 1280}))
    assert math.isfinite(found)
    if name == "custom_train_step":
        assert found == 1
    if name in ("cartpole_lstm", "logs_to_export"):
        assert [*tmp_path.rglob("learning_curve.png")] and [*tmp_path.rglob("saved_model.pb")]
