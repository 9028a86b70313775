"""Runs the programs of the manual and the examples, on small budgets."""

import re
import runpy
from pathlib import Path

import tfrnnpolicy as trp

ROOT = Path(__file__).resolve().parents[1]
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


def code_of(page_text):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page_text, re.DOTALL | re.MULTILINE))


def run_page(program, folder, monkeypatch):
    """Gives the program's global names."""
    monkeypatch.chdir(folder)
    # Learning from logs takes minutes by default.
    monkeypatch.setattr("tfrnnpolicy.offline.dynamics._UPDATES", 8)
    monkeypatch.setattr("tfrnnpolicy.IQL.default_updates", 30)
    (folder / "page.py").write_text(program)
    return runpy.run_path("page.py")


def run_example(path, folder, monkeypatch):
    """Gives what the example's `main` returns."""
    monkeypatch.chdir(folder)
    if path.stem != "cartpole_lstm":
        evaluate = trp.evaluate
        monkeypatch.setattr(trp, "evaluate", lambda *given, **_: evaluate(*given, episodes=40, seed=0))
    main = runpy.run_path(str(path), run_name=path.stem)["main"]
    return main(**BUDGETS.get(path.stem, {"env_steps": 1280}))
