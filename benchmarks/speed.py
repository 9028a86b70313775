"""Reruns the speed and memory figures and writes them to results/speed/. Run nothing else meanwhile.

Usage: python benchmarks/speed.py [PART ...], where the parts are the keys of PARTS; by default all.
"""

import importlib.metadata
import os
import platform
import re
import sys
from pathlib import Path

import harness
from harness import in_process, waiting

ROUNDS, TURNS = 3, 9


def in_turns(*calls: tuple) -> dict:
    """Makes each `(name, process, words)` call in turn, round after round."""
    rounds = [{name: process(words) for name, process, words in calls} for _ in range(TURNS)]
    return {name: [found[name] for found in rounds] for name in rounds[0]}


def throughput() -> dict:
    """For each comparison, every contender's turns. PyTorch takes turns on one thread and on two."""
    results = {}
    with waiting("ours.py") as ours:
        with waiting("peers/sb3.py", "sb3") as sb3:

            def beside_torch(work: str, *others: tuple) -> dict:
                return in_turns(
                    ("ours", ours, work), *others, *((f"torch{n}", sb3, f"{work} {n}") for n in (1, 2))
                )

            others = ("transformer", ours, "ppo transformer"), ("envs", ours, "envs_alone")
            results["lstm"] = beside_torch("ppo lstm", *others)
            results |= {name: beside_torch(f"ppo {name}") for name in ("lstm_256", "continuous")}
            results["cloning"] = beside_torch("cloning", ("keras", ours, "keras_cloning"))
        # Apart from the rest, since Ray's own processes are never quite idle.
        with waiting("peers/rllib_ppo.py", "rllib") as rllib:
            results["rllib"] = in_turns(("ours", ours, "ppo lstm"), ("rllib", rllib, "ppo"))
    return results


def until_solved() -> dict:
    """Whole processes, a seed for each round. sb3-contrib is faster on one thread at this size."""
    results: dict = {"ours": [], "sb3": []}
    for seed in range(ROUNDS):
        results["ours"].append(in_process("ours.py", "until_solved", seed))
        results["sb3"].append(in_process("peers/sb3.py", "until_solved", seed, 1, peer="sb3"))
    return results


def machine() -> dict:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    versions = {
        name: importlib.metadata.version(name) for name in ("tensorflow", "keras", "gymnasium", "numpy")
    }
    for line in (
        line for path in (harness.HERE / "peers").glob("*.txt") for line in path.read_text().split()
    ):
        versions.setdefault(*line.split("=="))
    processor = model[1] if model else platform.processor()
    return {"processor": processor, "cores": os.cpu_count(), "python": platform.python_version(), **versions}


def scaling(name: str):
    return lambda: in_process("scaling.py", name)


PARTS = {
    "machine": machine,
    "throughput": throughput,
    "where_time_goes": lambda: in_process("ours.py", "where_time_goes"),
    "until_solved": until_solved,
    **{
        name: scaling(name)
        for name in ("sequences", "items", "masks", "acting_memory", "long_run", "logs", "replay")
    },
    "latency": lambda: in_process("latency.py"),
    "workers": lambda: in_process("workers.py"),
}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        print(f"Measuring {part}", flush=True)
        harness.save(f"speed/{part}", PARTS[part]())
