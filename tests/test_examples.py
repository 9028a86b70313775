"""Every example runs from start to end on a small budget."""

import math
import re
import runpy
from pathlib import Path

import pytest

import tfrnnpolicy as trp

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
BUDGETS = {
    "bc_then_ppo": {"env_steps": 1024, "epochs": 1},
    "a2c": {},
    "auxiliary_loss": {},
    "keras_fit": {},
    "own_head": {},
    "optuna_search": {"env_steps": 2048, "trials": 1, "seeds": 1},
    "sim_to_real": {"env_steps": 2048, "rounds": 2, "epochs": 1},
    "custom_train_step": {"episodes": 1000, "epochs": 8},
    "logs_to_export": {"episodes": 10, "epochs": 1},
    "sac_from_logs": {"episodes": 2, "epochs": 1},
}

LEARNING = ["a2c", "auxiliary_loss", "custom_train_step", "keras_fit", "own_head"]


@pytest.mark.parametrize("name", LEARNING)
def test_an_extension_is_short_and_uses_public_names(name):
    code = (EXAMPLES / f"{name}.py").read_text()
    assert len(code.splitlines()) < 60 and "from tfrnnpolicy" not in code and not re.search(r"\._[a-z]", code)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.stem for path in EXAMPLES.glob("*.py")))
def test_example(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if name != "cartpole_lstm":
        evaluate = trp.evaluate
        monkeypatch.setattr(trp, "evaluate", lambda *given, **_: evaluate(*given, episodes=40, seed=0))
    found = runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name=name)["main"](
        **BUDGETS.get(name, {"env_steps": 1280})
    )
    assert math.isfinite(found)
    if name in LEARNING:
        assert found >= 0.95  # of 1, on tasks where a policy without memory gets about half
    if name in ("cartpole_lstm", "logs_to_export"):
        assert [*tmp_path.rglob("learning_curve.png")] and [*tmp_path.rglob("saved_model.pb")]
