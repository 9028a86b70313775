"""Kills real runs at random moments, and checks that they end as an unbroken run does.

Usage: python benchmarks/kills.py [KILLS]. A script and the `train` command are each killed KILLS times,
which takes several minutes for the default of 20.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import harness
import keras
import numpy as np

import tfrnnpolicy as trp

Launch = Callable[[Path, Path], list[str]]

SCRIPT = """
import sys
import keras
import tfrnnpolicy as trp

log, run = sys.argv[1:]
keras.utils.set_random_seed(0)
episodes = trp.Episodes.load(log)
learner = trp.BC(trp.GRUPolicy.from_episodes(episodes, units=8))
learner.compile(keras.optimizers.Adam(0.05, use_ema=True), jit_compile=False)
callbacks = [
    keras.callbacks.EarlyStopping(patience=9, restore_best_weights=True),
    keras.callbacks.ModelCheckpoint(f"{run}/best.keras", save_best_only=True),
    keras.callbacks.CSVLogger(f"{run}/metrics.csv"),
]
learner.fit(
    episodes, epochs=4, batch_size=4, validation_split=0.2, callbacks=callbacks,
    checkpoint_dir=run, checkpoint_seconds=0.1, verbose=0,
)
learner.policy.save(f"{run}/policy.keras")
learner.policy.export(f"{run}/export")
"""


def script(log: Path, run: Path) -> list[str]:
    return [sys.executable, "-c", SCRIPT, str(log), str(run)]


def command(log: Path, run: Path) -> list[str]:
    options = (
        "--core gru --epochs 4 --batch-size 4 --policy-option units=8 --fit-option checkpoint_seconds=0.1"
    )
    return [
        str(Path(sys.executable).with_name("tfrnnpolicy")),
        "train",
        str(log),
        f"--run={run}",
        *options.split(),
    ]


def outcome(run: Path) -> list:
    """What a user keeps of a run: its weights, its metrics and what its export does."""
    files = sorted(run.glob("[!.]*.keras"))
    weights = [keras.saving.load_model(file).get_weights() for file in files]
    actor = trp.Actor(run / "export")
    return [weights, (run / "metrics.csv").read_text(), [actor([value, 0.5]) for value in range(-3, 4)]]


def survives(launch: Launch, folder: Path, kills: int, per_run: int) -> dict:
    """Each run is killed `per_run` times, at any moment of a whole run, and then finished."""
    log, rng = folder / "log.npz", np.random.default_rng(0)
    steps = np.arange(5_000)
    trp.Episodes.from_arrays(
        rng.normal(size=(len(steps), 2)), rng.normal(size=(len(steps), 1)), steps * 0.0, steps % 10 == 9
    ).save(log)

    def run(name: str, seconds: float | None = None) -> bool:
        """Whether it ended by itself. After `seconds` it gets SIGKILL."""
        try:
            env = os.environ | harness.QUIET
            done = subprocess.run(launch(log, folder / name), capture_output=True, timeout=seconds, env=env)
        except subprocess.TimeoutExpired:
            return False
        if done.returncode:
            raise RuntimeError(done.stderr.decode()[-3000:])
        return True

    start = time.perf_counter()
    run("unbroken")
    whole, expected = time.perf_counter() - start, outcome(folder / "unbroken")
    moments, runs = [], 0
    while len(moments) < kills:
        runs += 1
        for seconds in rng.uniform(0, whole, min(per_run, kills - len(moments))):
            if run(str(runs), seconds):
                break
            moments.append(seconds)
        else:
            run(str(runs))
        np.testing.assert_equal(outcome(folder / str(runs)), expected)
        print(f"{launch.__name__}: {len(moments)} kills in {runs} runs, each ending as unbroken", flush=True)
    return {"whole_seconds": whole, "runs": runs, "killed_after": moments}


def measure(launch: Launch, kills: int) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        return survives(launch, Path(folder), kills, per_run=10)


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 20
    with ThreadPoolExecutor(2) as pool:
        jobs = {launch.__name__: pool.submit(measure, launch, count) for launch in (script, command)}
    print(harness.rounded({name: job.result() for name, job in jobs.items()}))
