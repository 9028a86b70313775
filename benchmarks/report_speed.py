"""Rewrites the tables and the chart of docs/performance.md from results/speed/."""

from statistics import median

import harness
from matplotlib.figure import Figure
from pages import DOCS, OURS, PEER, fill, middle, number, table

TORCH = ("torch1", "torch2")
# label, the comparison, our contender, the peer's name and contenders
SPEEDS = [
    ("Reference workload", "lstm", "ours", "sb3-contrib", TORCH),
    ("LSTM 256", "lstm_256", "ours", "sb3-contrib", TORCH),
    ("Continuous actions", "continuous", "ours", "sb3-contrib", TORCH),
    ("Transformer", "lstm", "transformer", "sb3-contrib's LSTM", TORCH),
    ("Reference workload", "rllib", "ours", "RLlib", ("rllib",)),
    ("Reference workload", "lstm", "ours", "the envs alone", ("envs",)),
    ("BC", "cloning", "ours", "`keras.layers.LSTM`", ("keras",)),
    ("BC", "cloning", "ours", "PyTorch's fused LSTM", TORCH),
]


def rates(comparison: str, *contenders: str) -> list[float]:
    """Steps a second in each turn, of the contender whose median is best."""
    found = harness.load("speed/throughput")[comparison]
    return max(([turn["steps_per_second"] for turn in found[name]] for name in contenders), key=median)


def speed_table() -> str:
    rows = []
    for label, comparison, us, peer, them in SPEEDS:
        ours, theirs = rates(comparison, us), rates(comparison, *them)
        ratio, each = median(ours) / median(theirs), [a / b for a, b in zip(ours, theirs)]
        ratios = [f"**{ratio:.2f}**", f"{min(each):.2f} to {max(each):.2f}"]
        rows.append([label, number(median(ours)), peer, number(median(theirs)), *ratios])
    return table("Work|Our steps a second|Against|Its steps a second|Ratio|By turn", rows)


def start_table() -> str:
    found = harness.load("speed/throughput")

    def first(comparison: str, contender: str) -> str:
        return f"{found[comparison][contender][0]['first_rollout_seconds']:.1f}"

    rows = [[label, first(work, us), first(work, them[0])] for label, work, us, _, them in SPEEDS[:4]]
    return table("Work|Ours, seconds|sb3-contrib, seconds", rows)


def solved_table() -> str:
    found = harness.load("speed/until_solved")
    rows = [
        [label, f"**{number(middle(found[name], 'seconds'))}**"]
        + [
            ", ".join(number(run[key]) + ("" if run["solved"] else " (unsolved)") for run in found[name])
            for key in ("seconds", "env_steps")
        ]
        for name, label in (("ours", "tfrnnpolicy"), ("sb3", "sb3-contrib"))
    ]
    ratio = middle(found["sb3"], "seconds") / middle(found["ours"], "seconds")
    return (
        table("Trainer|Median seconds|Seconds by seed|Env steps by seed", rows)
        + f"\n\nThe ratio is **{ratio:.2f}**."
    )


def time_table() -> str:
    found = harness.load("speed/where_time_goes")
    labels = {
        "updates": "16 updates",
        "envs": "The envs' own `step` and `reset`",
        "acting": "128 acting calls",
        "other": "Checks, stacking, GAE, statistics",
    }
    total = sum(found[key] for key in labels)
    return table(
        "Part|Milliseconds a rollout|Share",
        [[label, number(found[key]), f"{found[key] / total:.0%}"] for key, label in labels.items()],
    )


def scaling_table() -> str:
    rows = []

    def add(label: str, before: float, after: float, unit: str) -> None:
        sizes = [f"{number(before)} {unit}", f"{number(after)} {unit}"]
        rows.append([label, *sizes, f"**{after / before:.2f}**"])

    costs = {
        f"{core}, sequences of 128 and 1,280": pair
        for core, pair in harness.load("speed/sequences").items()
        if core != "seconds"
    }
    for label, (small, large) in {
        **costs,
        "lists of 25 and 250 items": harness.load("speed/items")["pooling"],
    }.items():
        add(f"An update's time: {label}", small["ms"], large["ms"], "ms")
        add("Its memory", small["mb"], large["mb"], "MB")
    masks, logs, replay, long = (
        harness.load(f"speed/{name}") for name in ("masks", "logs", "replay", "long_run")
    )
    add("An env step, without and with action masks", 1e6 / masks["plain"], 1e6 / masks["masked"], "µs")
    add(
        "Loading and one BC epoch, 1M and 10M steps",
        logs["million"]["seconds"],
        logs["ten_million"]["seconds"],
        "s",
    )
    add(
        "The 10M steps' arrays, and the peak above idle",
        logs["ten_million"]["arrays_mb"],
        logs["ten_million"]["mb"],
        "MB",
    )
    add("A BC step, and its input pipeline", 100, 100 * logs["ten_million"]["input_share"], "%")
    add(
        "Replay sampling, 100k and 1M steps stored",
        replay["small"]["sampling_ms"],
        replay["large"]["sampling_ms"],
        "ms",
    )
    add(
        "An R2D2 update, and its sampling at 1M",
        replay["large"]["update_ms"],
        replay["large"]["sampling_ms"],
        "ms",
    )
    add(
        "1M steps' arrays, and the replay's memory", replay["large"]["arrays_mb"], replay["large"]["mb"], "MB"
    )
    acting = harness.load("speed/acting_memory")["mb"]
    add("Memory after 2,000 and 6,000 `act` calls of changing sizes", acting[1], acting[-1], "MB")
    add("Memory after 0.2M and 2M steps of PPO", long["mb"][1], long["mb"][-1], "MB")
    add("Compiled functions after the first rollout and after 2M steps", *long["traces"], "")
    return table("Measured|First|Second|Ratio", rows)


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
    rows = SPEEDS[:4]
    figure = Figure(figsize=(7.5, 3), dpi=110, layout="constrained")
    axes = figure.subplots()
    for offset, name, color, values in (
        (-0.2, "tfrnnpolicy", OURS, [median(rates(row[1], row[2])) for row in rows]),
        (0.2, "sb3-contrib (always an LSTM)", PEER, [median(rates(row[1], *TORCH)) for row in rows]),
    ):
        bars = axes.barh(
            [index + offset for index in range(len(rows))], values, 0.38, color=color, label=name
        )
        axes.bar_label(bars, [f"{value:,.0f}" for value in values], padding=3, fontsize=9)
    axes.set_yticks(range(len(rows)), [row[0] for row in rows])
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_xlabel("env steps a second, PPO on two CPU cores")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside upper center", ncols=2)
    figure.savefig(DOCS / "images" / "speed.png")


if __name__ == "__main__":
    speed_chart()
    tables = (speed_table, start_table, solved_table, time_table, scaling_table, latency_table, workers_table)
    fill("performance.md", machine_line, *tables)
