"""Every example runs from start to end on a small budget."""

import math
import re

import pytest
from manual import ROOT, run_example

EXAMPLES = ROOT / "examples"
LEARNING = ["a2c", "auxiliary_loss", "custom_train_step", "keras_fit", "own_head"]


@pytest.mark.parametrize("name", LEARNING)
def test_an_extension_is_short_and_uses_public_names(name):
    code = (EXAMPLES / f"{name}.py").read_text()
    assert len(code.splitlines()) < 60 and "from tfrnnpolicy" not in code and not re.search(r"\._[a-z]", code)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.stem for path in EXAMPLES.glob("*.py")))
def test_example(name, tmp_path, monkeypatch):
    found = run_example(EXAMPLES / f"{name}.py", tmp_path, monkeypatch)
    assert math.isfinite(found)
    if name in LEARNING:
        assert found >= 0.95  # of 1, on tasks where a policy without memory gets about half
    if name in ("cartpole_lstm", "logs_to_export"):
        assert [*tmp_path.rglob("learning_curve.png")] and [*tmp_path.rglob("saved_model.pb")]
