"""Rewrites the tables and the chart of docs/results.md from results/speed/."""

import functools
import textwrap
from statistics import median

import harness
from matplotlib.figure import Figure
from pages import DOCS, OURS, PEER, fill, middle, number, table
from workload import GOALS

TORCH = ("torch1", "torch2")
JAX = tuple(f"jax{unroll}{place}" for unroll in (1, 4) for place in ("inside", "hoisted"))
FACTORY = ("serial", "async")
# label, the comparison, our contender, the peer's name and contenders
SPEEDS = [
    ("Python envs", "python", "ours", "sb3-contrib", TORCH),
    ("Python envs", "rllib", "ours", "RLlib", ("rllib",)),
    ("Python envs", "factory_python", "ours", "Sample Factory", FACTORY),
    ("Python envs", "python", "ours", "the envs alone", ("envs",)),
    ("Python envs, `overlap`", "python", "overlap", "sb3-contrib", TORCH),
    ("Python envs, `overlap`, one thread", "python", "overlap_one_thread", "sb3-contrib", TORCH),
    ("Python envs, LSTM of 256", "lstm_256", "ours", "sb3-contrib", TORCH),
    ("Python envs, continuous actions", "continuous", "ours", "sb3-contrib", TORCH),
    ("Python envs, Transformer", "python", "transformer", "sb3-contrib's LSTM", TORCH),
    ("Array envs", "arrays", "ours", "whole-loop JAX", JAX),
    ("Array envs", "factory_arrays", "ours", "Sample Factory", FACTORY),
    ("Array envs, `overlap`", "arrays", "overlap", "whole-loop JAX", JAX),
    ("Array envs, `overlap`, one thread", "arrays", "overlap_one_thread", "whole-loop JAX", JAX),
    ("Frames", "frames", "ours", "sb3-contrib", TORCH),
    ("Breakout", "breakout", "ours", "sb3-contrib", TORCH),
    ("BC", "cloning", "ours", "`keras.layers.LSTM`", ("keras",)),
    ("BC", "cloning", "ours", "PyTorch's fused LSTM", TORCH),
]
# For each workload that the chart shows: its comparison, and each peer's name, comparison and contenders.
CHARTS = {
    "Python envs": (
        "python",
        [
            ("Sample Factory", "factory_python", FACTORY),
            ("sb3-contrib", "python", TORCH),
            ("RLlib", "rllib", ("rllib",)),
        ],
    ),
    "Array envs": (
        "arrays",
        [("whole-loop JAX", "arrays", JAX), ("Sample Factory", "factory_arrays", FACTORY)],
    ),
    "Frames": ("frames", [("sb3-contrib", "frames", TORCH)]),
}


@functools.cache
def comparisons() -> dict:
    parts = (harness.load(f"speed/{part}") for part in ("throughput", "other_workloads", "other_peers"))
    return {name: turns for part in parts for name, turns in part.items()}


def rates(comparison: str, *contenders: str) -> list[float]:
    """Steps a second in each turn, of the contender whose median is best."""
    found = comparisons()[comparison]
    return max(([turn["steps_per_second"] for turn in found[name]] for name in contenders), key=median)


def speed_table() -> str:
    rows = []
    for label, comparison, us, peer, them in SPEEDS:
        ours, theirs = rates(comparison, us), rates(comparison, *them)
        ratio, each = median(ours) / median(theirs), [a / b for a, b in zip(ours, theirs)]
        ratios = [f"**{ratio:.2f}**", f"{min(each):.2f} to {max(each):.2f}" if len(each) > 1 else "one turn"]
        rows.append([label, number(median(ours)), peer, number(median(theirs)), *ratios])
    return table("Work|Our steps a second|Against|Its steps a second|Ratio|By turn", rows)


def start_table() -> str:
    found = comparisons()

    def first(comparison: str, contender: str) -> str:
        return f"{found[comparison][contender][0]['first_rollout_seconds']:.1f}"

    shown = {"Python envs": "python", "Continuous actions": "continuous", "Frames": "frames"}
    rows = [[label, first(work, "ours"), first(work, TORCH[0])] for label, work in shown.items()]
    return table("Work|Ours, seconds|sb3-contrib, seconds", rows)


def solved_table() -> str:
    rows = []
    for goal, task in (("cartpole", "CartPole without velocities"), ("hopper", "Hopper")):
        found, wanted = harness.load(f"speed/until_{goal}"), GOALS[goal].mean_return
        for name, trainer in (("ours", "tfrnnpolicy"), ("sb3", "sb3-contrib")):
            runs = found[name]
            seconds = [
                number(run["seconds"])
                + ("" if run["best_return"] >= wanted else f" (stopped at {number(run['best_return'])})")
                for run in runs
            ]
            steps = [number(run["env_steps"]) for run in runs]
            rows.append([f"{task}, {number(wanted)}", trainer, "; ".join(seconds), "; ".join(steps)])
    return table("Task and return|Trainer|Seconds by seed|Env steps by seed", rows)


def time_table() -> str:
    found = harness.load("speed/where_time_goes")
    labels = {
        "updates": "Updates",
        "envs": "Stepping the envs",
        "acting": "Choosing actions",
        "other": "Checks, storage, advantages and statistics",
    }
    works = found["python"], found["arrays"]
    rows = [[label, *(number(work[key]) for work in works)] for key, label in labels.items()]
    ours, most = found["arrays"]["update_gflops"], found["one_core"]["gflops"]
    return (
        table("Milliseconds in a rollout|Python envs|Array envs", rows)
        + f"\n\nThe updates on array envs do {ours:.0f} GFLOPS, which is {ours / most:.0%} of what "
        "NumPy reaches with large matrices on one core."
    )


def sac_line() -> str:
    found = harness.load("speed/sac_update")
    return (
        f"SAC on HalfCheetah makes {found['steps_per_second']:.0f} env steps a second on one core. An update "
        f"takes {found['update_ms']:.1f} ms, and the updates take\n{found['update_share']:.0%} of the time."
    )


def pixel_memory_line() -> str:
    found = harness.load("speed/pixel_memory")
    ours, theirs = (f"{found[name]:,.0f} MB" for name in ("ours", "sb3"))
    return f"A whole process on Frames peaks at {ours}, and sb3-contrib's at {theirs}."


def slow_envs_table() -> str:
    found, rows = harness.load("speed/slow_envs"), []
    for kind, label in (("computing", "Computes for 1 ms"), ("sleeping", "Sleeps for 5 ms")):
        (_, alone), (workers, shared) = found[kind].items()
        before, after = (middle(turns, "steps_per_second") for turns in (alone, shared))
        rows.append([label, number(before), workers, number(after), f"**{after / before:.2f}**"])
    return table("Each env step|Steps a second in one process|`workers`|Steps a second with them|Ratio", rows)


def sweep_line() -> str:
    found = harness.load("speed/sweep")
    return (
        f"In a sweep of 200 one-rollout trials, the first takes {found['first']:.1f} s. The later ones take "
        f"{found['median']:.2f} s as a median,\nand {found['longest']:.2f} s at most. The process holds "
        f"{found['mb'][0]:,.0f} MB after 10 trials and {found['mb'][-1]:,.0f} MB after 200."
    )


def second_start_line() -> str:
    found = harness.load("speed/second_start")
    first, later = found["first"]["cpu_seconds"], middle(found["later"], "cpu_seconds")
    return (
        f"With `cache_compilations` and every default, a first process takes {first:.1f} CPU seconds from "
        f"the end of its imports\nto the end of its first updates. A later process takes {later:.1f}."
    )


def scaling_table() -> str:
    sequences = harness.load("speed/sequences")
    cores = {"lstm": "LSTM", "gru": "GRU", "transformer": "Transformer", "linear": "Linear recurrence"}
    costs = {f"{label}, sequences of 128 and 1,280 steps": sequences[core] for core, label in cores.items()}
    costs["Lists of 25 and 250 items"] = harness.load("speed/items")["pooling"]
    rows = [
        [
            label,
            *(
                f"{number(small[key])} and {number(large[key])} (**{large[key] / small[key]:.1f}**)"
                for key in ("ms", "mb")
            ),
        ]
        for label, (small, large) in costs.items()
    ]
    return table("One update|Milliseconds (ratio)|MB (ratio)", rows)


def acting_table() -> str:
    found = harness.load("speed/acting_memory")
    cases = {
        "batches": "1 to 1,000 vectors",
        "plain": "1 to 32 lists of up to 200 items",
        "padded": "Those lists as `Padded`, of every width up to 200",
        "padded_without_onednn": "`Padded` lists of every width up to 200, without oneDNN",
    }
    rows = [[label, *(f"{found[name]['mb'][at]:,.0f}" for at in (1, -1))] for name, label in cases.items()]
    return table("Each call to `act` takes|MB gained in 2,000 calls|In 6,000", rows)


def overheads_list() -> str:
    masks, logs, replay, long = (
        harness.load(f"speed/{name}") for name in ("masks", "logs", "replay", "long_run")
    )
    big, full = logs["ten_million"], replay["large"]
    lines = [
        f"Action masks make an env step take {masks['plain'] / masks['masked']:.2f} times as long.",
        f"Loading a log and one epoch of BC take {logs['million']['seconds']:.1f} s for 1M steps and "
        f"{big['seconds']:.1f} s for 10M. The larger log's arrays are {big['arrays_mb']:.0f} MB, and the "
        f"process grows by {big['mb']:.0f} MB. Making the batches is {big['input_share']:.0%} of the epoch.",
        f"Sampling a batch from the replay buffer takes {replay['small']['sampling_ms']:.2f} ms with 100k "
        f"steps stored and {full['sampling_ms']:.2f} ms with 1M, beside {full['update_ms']:.0f} ms for "
        f"R2D2's update. Those steps' arrays are {full['arrays_mb']:.0f} MB, and the buffer "
        f"{full['mb']:.0f} MB.",
        f"PPO holds {long['mb'][1]:,.0f} MB after 0.2M steps and {long['mb'][-1]:,.0f} MB after 2M. The "
        f"count of compiled functions is {long['traces'][0]} at the start and {long['traces'][1]} at the "
        "end.",
    ]
    return "\n".join(textwrap.fill(line, 118, initial_indent="- ", subsequent_indent="  ") for line in lines)


def latency_table() -> str:
    found = harness.load("speed/latency")
    labels = {
        "sb3_contrib": "sb3-contrib's `predict`",
        "litert": "LiteRT",
        "tf_saved_model": "SavedModel",
        "onnx": "ONNX",
        "live": "The live policy",
    }
    rows = [
        [
            label,
            number(found[name]["p50_us"]),
            number(found[name]["p99_us"]),
            f"**{found[name].get('speedup', 1):.1f}**",
        ]
        for name, label in labels.items()
    ]
    return table("One step through|p50, µs|p99, µs|Times faster", rows)


def workers_table() -> str:
    found = harness.load("speed/workers")
    rates = [number(found[f"{name}_steps_per_second"]) for name in ("one_worker", "two_workers")]
    return table(
        "One worker, steps a second|Two workers|Ratio",
        [[*rates, f"**{found['ratio']:.2f}**"]],
    )


def machine_line() -> str:
    found = harness.load("speed/machine")
    hardware = f"{found.pop('cores')} cores of an {found.pop('processor')}, no GPU"
    return (
        f"Measured on {hardware}, with "
        + ", ".join(f"{name} {version}" for name, version in found.items())
        + "."
    )


def speed_chart() -> None:
    figure = Figure(figsize=(10, 2.4), dpi=100, layout="constrained")
    for axes, (title, (work, peers)) in zip(figure.subplots(1, len(CHARTS)), CHARTS.items()):
        names = ["tfrnnpolicy", *(name for name, _, _ in peers)]
        # Peers are measured at different times, so only their ratios to our turns compare.
        shares = [median(rates(theirs, *them)) / median(rates(theirs, "ours")) for _, theirs, them in peers]
        values = [median(rates(work, "ours")) * share for share in (1, *shares)]
        bars = axes.barh(names, values, color=[OURS, *[PEER] * len(peers)])
        axes.bar_label(bars, [f"{value:,.0f}" for value in values], padding=3, fontsize=9)
        axes.set(title=title, xticks=[], xlim=(0, 1.35 * max(values)), ylim=(3.5, -0.5))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("env steps a second, PPO with an LSTM on two CPU cores", fontsize=10)
    figure.savefig(DOCS / "images" / "speed.png")


if __name__ == "__main__":
    speed_chart()
    tables = (speed_table, start_table, solved_table, time_table, slow_envs_table, scaling_table)
    lines = (machine_line, sac_line, pixel_memory_line, sweep_line, second_start_line, overheads_list)
    fill("results.md", *tables, *lines, acting_table, latency_table, workers_table)
