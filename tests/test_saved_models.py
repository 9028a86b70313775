import json
from pathlib import Path

import pytest

import tfrnnpolicy as trp

FOLDER = Path(__file__).resolve().parents[1] / "saved_models"
RETURNS = json.loads((FOLDER / "returns.json").read_text())
BEST = {"cartpole_lstm": 500, "recall_transformer": 1, "dispatch_pointer": 1}


@pytest.mark.parametrize("name", BEST)
def test_a_ready_model_is_small_and_gets_its_stated_return(name):
    assert sum(path.stat().st_size for path in (FOLDER / name).rglob("*") if path.is_file()) < 1e6
    found = trp.evaluate(FOLDER / name, RETURNS[name]["env"], episodes=100, seed=10_000).mean_return
    assert found == pytest.approx(RETURNS[name]["mean_return"], rel=0.02)
    assert found >= 0.95 * BEST[name]
