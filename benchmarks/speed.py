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
from harness import in_process

ROUNDS = 3
# Large arrays go back to the system when freed, so that the peak shows what an update needs.
RETURN_MEMORY = {"MALLOC_MMAP_THRESHOLD_": "262144"}


def throughput() -> dict:
    """Ours and the peers in turns."""
    trainers = {
        "ours": ("ours.py", None),
        "sb3": ("peers/sb3.py", "sb3"),
        "rllib": ("peers/rllib_ppo.py", "rllib"),
    }
    rounds = [
        {name: in_process(script, "speeds", peer=peer) for name, (script, peer) in trainers.items()}
        for _ in range(ROUNDS)
    ]
    return {name: [found[name] for found in rounds] for name in trainers}


def until_solved() -> dict:
    """Whole processes, a seed for each round."""
    measured = harness.load("speed/throughput")
    threads = measured["sb3"][0]["lstm"]["threads"] if measured else 1
    results: dict = {"ours": [], "sb3": []}
    for seed in range(ROUNDS):
        results["ours"].append(in_process("ours.py", "until_solved", seed))
        results["sb3"].append(in_process("peers/sb3.py", "until_solved", seed, threads, peer="sb3"))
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


def scaling(name: str, env: dict | None = None):
    return lambda: in_process("scaling.py", name, env=env)


PARTS = {
    "machine": machine,
    "throughput": throughput,
    "where_time_goes": lambda: in_process("ours.py", "where_time_goes"),
    "until_solved": until_solved,
    **{name: scaling(name, RETURN_MEMORY) for name in ("sequences", "items")},
    **{name: scaling(name) for name in ("masks", "acting_memory", "long_run", "logs", "replay")},
    "latency": lambda: in_process("latency.py"),
    "workers": lambda: in_process("workers.py"),
}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        print(f"Measuring {part}", flush=True)
        harness.save(f"speed/{part}", PARTS[part]())
