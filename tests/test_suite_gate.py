"""The rule by which `benchmarks/suite.py` refuses a change of the defaults."""

import importlib
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("recorded", "trial", "is_worse"),
    [
        ([1400, 300, 1400], [310, 310, 310], True),
        ([500] * 10, [20] * 9 + [500], True),
        ([3200, 3100, 2000], [3300, 2100, 1900], False),
        ([500] * 3, [490] * 3, False),
    ],
)
def test_a_collapse_is_refused_and_noise_is_not(recorded, trial, is_worse, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    runs = ([{"return": score, "curve": [None, 20]} for score in scores] for scores in (recorded, trial))
    assert importlib.import_module("suite").is_clearly_worse("control-lstm", *runs) == is_worse
