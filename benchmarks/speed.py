"""Reruns the speed and memory figures and writes them to results/speed/. Run nothing else meanwhile.

Usage: python benchmarks/speed.py [PART ...], where the parts are the keys of PARTS; by default all.
"""

import importlib.metadata
import os
import platform
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import harness
from harness import in_process, waiting

ROUNDS, TURNS, FEW_TURNS = 3, 5, 3
ONE_THREAD = {"TF_NUM_INTRAOP_THREADS": "1"}
WITHOUT_ONEDNN = {"TF_ENABLE_ONEDNN_OPTS": "0"}
SHOWN_PEERS = ("sb3_contrib", "torch", "jax", "ray[rllib]", "popgym")
JAX_PROJECTIONS = ("inside", "hoisted")


def in_turns(*calls: tuple, turns: int = TURNS) -> dict:
    """Makes each `(name, process, words)` call in turn, round after round."""
    rounds = [{name: process(words) for name, process, words in calls} for _ in range(turns)]
    return {name: [found[name] for found in rounds] for name in rounds[0]}


def torch_calls(sb3: Callable[[str], dict], work: str) -> list[tuple]:
    """PyTorch takes turns on one thread and on two."""
    return [(f"torch{threads}", sb3, f"{work} {threads}") for threads in (1, 2)]


def throughput() -> dict:
    """For Python envs and for array envs, every contender's turns."""
    with waiting("ours.py") as ours, waiting("ours.py", env=ONE_THREAD) as one_thread:

        def own(name: str) -> list[tuple]:
            return [
                ("ours", ours, f"ppo {name}"),
                ("overlap", ours, f"ppo {name} overlap"),
                ("overlap_one_thread", one_thread, f"ppo {name} overlap"),
            ]

        with waiting("peers/sb3.py", "sb3") as sb3:
            others = [("transformer", ours, "ppo python transformer"), ("envs", ours, "envs_alone")]
            python = in_turns(*own("python"), *torch_calls(sb3, "ppo python"), *others)
        with waiting("peers/jax_ppo.py", "jax") as jax:
            tunings = [
                (f"jax{n}{place}", jax, f"ppo {n} {place}") for n in (1, 4) for place in JAX_PROJECTIONS
            ]
            return {"python": python, "arrays": in_turns(*own("arrays"), *tunings)}


def other_workloads() -> dict:
    with waiting("ours.py") as ours, waiting("peers/sb3.py", "sb3") as sb3:
        results = {
            name: in_turns(("ours", ours, f"ppo {name}"), *torch_calls(sb3, f"ppo {name}"), turns=FEW_TURNS)
            for name in ("lstm_256", "continuous", "frames", "breakout")
        }
        cloning = [("ours", ours, "cloning"), ("keras", ours, "keras_cloning"), *torch_calls(sb3, "cloning")]
        return results | {"cloning": in_turns(*cloning)}


def other_peers() -> dict:
    """RLlib and Sample Factory, apart from the rest since their processes are never quite idle."""
    results = {}
    with waiting("ours.py") as ours:
        with waiting("peers/rllib_ppo.py", "rllib") as rllib:
            results["rllib"] = in_turns(
                ("ours", ours, "ppo python"), ("rllib", rllib, "ppo"), turns=FEW_TURNS
            )
        for name in ("python", "arrays"):
            modes = [(mode, sample_factory, f"ppo {name} {mode}") for mode in ("serial", "async")]
            results[f"factory_{name}"] = in_turns(("ours", ours, f"ppo {name}"), *modes, turns=1)
    return results


def sample_factory(words: str) -> dict:
    return in_process("peers/factory_ppo.py", *words.split(), peer="factory")


def pixel_memory() -> dict:
    """The peak of a whole process that trains on frames."""
    ours = in_process("ours.py", "ppo", "frames")
    return {
        "ours": ours["peak_mb"],
        "sb3": in_process("peers/sb3.py", "ppo", "frames", 2, peer="sb3")["peak_mb"],
    }


def slow_envs() -> dict:
    with waiting("ours.py") as ours:
        return {
            kind: in_turns(*((n, ours, f"slow_envs {kind} {n}") for n in ("0", workers)), turns=FEW_TURNS)
            for kind, workers in (("computing", "2"), ("sleeping", "16"))
        }


def where_time_goes() -> dict:
    found = {name: in_process("ours.py", "where_time_goes", name) for name in ("python", "arrays")}
    return found | {"one_core": in_process("ours.py", "matmul_rate", env={"OPENBLAS_NUM_THREADS": "1"})}


def second_start() -> dict:
    """A first process fills an empty cache of compilations, and later ones use it."""
    with tempfile.TemporaryDirectory() as cache:
        first, *later = (in_process("ours.py", "first_update", cache) for _ in range(1 + FEW_TURNS))
    return {"first": first, "later": later}


def until_solved(goal: str, peer_seeds: int) -> dict:
    """Whole processes, a seed for each round. sb3-contrib is faster on one thread at this size."""
    results: dict = {"ours": [], "sb3": []}
    for seed in range(ROUNDS):
        results["ours"].append(in_process("ours.py", "until_solved", goal, seed))
        if seed < peer_seeds:
            results["sb3"].append(in_process("peers/sb3.py", "until_solved", goal, seed, 1, peer="sb3"))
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
        name, pinned, version = line.partition("==")
        if pinned and name in SHOWN_PEERS:
            versions[name] = version
    processor = model[1] if model else platform.processor()
    return {"processor": processor, "cores": os.cpu_count(), "python": platform.python_version(), **versions}


def scaling(name: str, env: dict | None = None):
    return lambda: in_process("scaling.py", name, env=env)


def acting_memory() -> dict:
    lists = {form: in_process("scaling.py", "acting_on_lists", form) for form in ("plain", "padded")}
    return {
        "batches": in_process("scaling.py", "acting_on_batches"),
        **lists,
        "padded_without_onednn": in_process("scaling.py", "acting_on_lists", "padded", env=WITHOUT_ONEDNN),
    }


PARTS = {
    "machine": machine,
    "throughput": throughput,
    "other_workloads": other_workloads,
    "other_peers": other_peers,
    "where_time_goes": where_time_goes,
    "sac_update": lambda: in_process("ours.py", "sac_update", env=harness.ONE_CORE),
    "pixel_memory": pixel_memory,
    "slow_envs": slow_envs,
    "sweep": lambda: in_process("ours.py", "sweep"),
    "second_start": second_start,
    "until_cartpole": lambda: until_solved("cartpole", ROUNDS),
    "until_hopper": lambda: until_solved("hopper", 1),
    # oneDNN's allocator keeps what an update frees, so the next one would seem to need nothing.
    **{name: scaling(name, WITHOUT_ONEDNN) for name in ("sequences", "items")},
    **{name: scaling(name) for name in ("masks", "long_run", "logs", "large_logs", "replay")},
    "acting_memory": acting_memory,
    "latency": lambda: in_process("latency.py"),
    "workers": lambda: in_process("workers.py"),
}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        print(f"Measuring {part}", flush=True)
        harness.save(f"speed/{part}", PARTS[part]())
