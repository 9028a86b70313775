"""Rewrites the tables and charts of docs/performance.md and docs/results.md from results/."""

import math
import re
from statistics import median

import harness
from learning import PRESETS, TASKS
from matplotlib.figure import Figure

DOCS = harness.HERE.parent / "docs"
OURS, PEER = "#1f6fb4", "#b0b0b0"

# task: (label, figure to show, target)
LEARNING = {
    "default-cartpole-lstm": ("CartPole without velocities; PPO, LSTM, 300k steps", "return", 475),
    "default-cartpole-transformer": ("The same with the Transformer", "return", 475),
    "default-repeat-previous-lstm": ("POPGym RepeatPreviousEasy; PPO, LSTM, 600k steps", "return", 0.9),
    "dispatch-lstm": ("Dispatch; PPO, LSTM with a pointer, 60k steps", "return", 0.95),
    "dispatch-lstm:16": ("The same policies on 16 jobs, trained on 8", "sixteen_jobs", 0.9),
    "dispatch-transformer": ("Dispatch with the Transformer", "return", 0.95),
    "dispatch-transformer:16": ("The same policies on 16 jobs", "sixteen_jobs", 0.9),
    "dispatch-none": ("Dispatch without memory (control)", "return", None),
    "expert-bc-cartpole": ("BC on `expert_cartpole.npz`", "return", 475),
    "expert-bc-pendulum": ("BC on `expert_pendulum.npz`", "return", -200),
    "expert-sac-pendulum": ("SAC on `expert_pendulum.npz` alone", "return", -250),
    "mixed-logs:bc": ("BC on mixed RecallCue logs (the best is 1)", "bc", None),
    "mixed-logs": ("MARWIL on the same logs", "return", None),
    "head-start:clone": ("A clone of half-right RecallCue logs", "clone", None),
    "head-start:lowest": ("Its lowest evaluation while PPO trains it on", "lowest", None),
    "head-start": ("Env steps for PPO to reach 0.95 from the clone", "from_clone", None),
    "head-start:scratch": ("Env steps for PPO to reach 0.95 from scratch", "from_scratch", None),
    "sac-pendulum": ("Pendulum without velocity; `pendulum_sac.py`, 30k steps", "return", -200),
    "r2d2-cartpole": ("CartPole without velocities; `cartpole_r2d2.py`, 150k steps", "return", 400),
}


def number(value: float | None) -> str:
    if value is None or math.isinf(value):
        return "never"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def table(header: str, rows: list) -> str:
    lines = [header.split("|"), ["---"] * (header.count("|") + 1), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def verdict(found: float, target: float | None, most: bool = False) -> str:
    if target is None:
        return ""
    met = found <= target if most else found >= target
    return f"{'at most ' if most else ''}{number(target)}" + ("" if met else ", **missed**")


def runs(task: str) -> list[dict]:
    return [found for seed in range(TASKS[task][0]) if (found := harness.load(f"learning/{task}/{seed}"))]


def middle(found: list[dict], key: str) -> float:
    return median(math.inf if run[key] is None else run[key] for run in found)


def learning_table() -> str:
    rows = []
    for name, (label, key, target) in LEARNING.items():
        if found := runs(name.partition(":")[0]):
            seeds = ", ".join(number(run[key]) for run in found)
            seconds = "" if ":" in name else number(middle(found, "seconds"))
            rows.append(
                [
                    label,
                    f"**{number(middle(found, key))}**",
                    seeds,
                    verdict(middle(found, key), target),
                    seconds,
                ]
            )
    return table("Run|Median|Seeds|Target|Seconds", rows)


def presets_table() -> str:
    rows = []
    for name, (published, target) in PRESETS.items():
        if found := runs(f"preset-{name}"):
            control = [number(run["return"]) for run in runs(f"control-{name}")]
            final, seeds = middle(found, "return"), ", ".join(number(run["return"]) for run in found)
            figures = [number(middle(found, key)) for key in ("best_epoch", "seconds")]
            steps = number(found[0]["env_steps"][-1])
            rows.append(
                [
                    f"`{name}`",
                    published,
                    steps,
                    f"**{number(final)}**",
                    seeds,
                    verdict(final, target),
                    *(control or [""]),
                    *figures,
                ]
            )
    return table("Preset|Published|Our env steps|Median|Seeds|Target|No memory|Best epoch|Seconds", rows)


def learning_chart() -> None:
    curves = {
        task: found
        for task in TASKS
        if not task.startswith("control") and (found := runs(task)) and "curve" in found[0]
    }
    rows = math.ceil(len(curves) / 3)
    figure = Figure(figsize=(10, 2.3 * rows + 0.3), dpi=100, layout="constrained")
    for index, (task, found) in enumerate(curves.items()):
        axes = figure.add_subplot(rows, 3, index + 1)
        for run in found:
            axes.plot([steps / 1e3 for steps in run["env_steps"]], run["curve"], color=OURS, alpha=0.7)
        axes.set_title(task, fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("thousands of env steps; a line for each seed", fontsize=10)
    figure.supylabel("return of training episodes", fontsize=10)
    figure.savefig(DOCS / "images" / "learning.png")


def rate(trainer: str, work: str, key: str = "steps_per_second") -> float:
    return median(found[work][key] for found in harness.load("speed/throughput")[trainer])


# label, our workload, the peer's name, trainer and workload, target ratio
SPEEDS = [
    ("Reference workload", "lstm", "sb3-contrib", "sb3", "lstm", 8),
    ("Reference workload", "lstm", "RLlib", "rllib", "lstm", None),
    ("Reference workload", "lstm", "the envs alone", "ours", "envs", None),
    ("LSTM 256", "lstm_256", "sb3-contrib", "sb3", "lstm_256", 3),
    ("Continuous actions", "continuous", "sb3-contrib", "sb3", "continuous", 6),
    ("Transformer", "transformer", "sb3-contrib's LSTM", "sb3", "lstm", 3),
    ("BC", "cloning", "`keras.layers.LSTM`", "ours", "keras_cloning", 1.5),
    ("BC", "cloning", "PyTorch's fused LSTM", "sb3", "cloning", 1),
]


def speed_table() -> str:
    rows = []
    for label, work, peer, trainer, theirs, target in SPEEDS:
        ours, other = rate("ours", work), rate(trainer, theirs)
        rows.append(
            [
                label,
                number(ours),
                peer,
                number(other),
                f"**{ours / other:.2f}**",
                verdict(ours / other, target),
            ]
        )
    return table("Work|Our steps a second|Against|Its steps a second|Ratio|Target", rows)


def start_table() -> str:
    rows = [
        [
            label,
            f"{rate('ours', work, 'first_rollout_seconds'):.1f}",
            f"{rate(trainer, theirs, 'first_rollout_seconds'):.1f} ({peer})",
        ]
        for label, work, peer, trainer, theirs, _ in SPEEDS
        if work != "cloning" and trainer != "ours"
    ]
    return table("Work|Ours, seconds|The peer, seconds", rows)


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
        + f"\n\nThe ratio is **{ratio:.2f}** (target {verdict(ratio, 5)})."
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

    def add(label: str, before: float, after: float, unit: str, most: float | None) -> None:
        rows.append(
            [
                label,
                f"{number(before)} {unit}",
                f"{number(after)} {unit}",
                f"**{after / before:.2f}**",
                verdict(after / before, most, True),
            ]
        )

    costs = {
        f"{core}, sequences of 128 and 1,280": pair
        for core, pair in harness.load("speed/sequences").items()
        if core != "seconds"
    }
    for label, (small, large) in {
        **costs,
        "lists of 25 and 250 items": harness.load("speed/items")["pooling"],
    }.items():
        add(f"An update's time: {label}", small["ms"], large["ms"], "ms", 12)
        add("Its memory", small["mb"], large["mb"], "MB", 12)
    masks, logs, replay, long = (
        harness.load(f"speed/{name}") for name in ("masks", "logs", "replay", "long_run")
    )
    add("An env step, without and with action masks", 1e6 / masks["plain"], 1e6 / masks["masked"], "µs", 1.11)
    add(
        "Loading and one BC epoch, 1M and 10M steps",
        logs["million"]["seconds"],
        logs["ten_million"]["seconds"],
        "s",
        12,
    )
    add(
        "The 10M steps' arrays, and the peak above idle",
        logs["ten_million"]["arrays_mb"],
        logs["ten_million"]["mb"],
        "MB",
        2,
    )
    add("A BC step, and its input pipeline", 100, 100 * logs["ten_million"]["input_share"], "%", 0.1)
    add(
        "Replay sampling, 100k and 1M steps stored",
        replay["small"]["sampling_ms"],
        replay["large"]["sampling_ms"],
        "ms",
        None,
    )
    add(
        "An R2D2 update, and its sampling at 1M",
        replay["large"]["update_ms"],
        replay["large"]["sampling_ms"],
        "ms",
        0.1,
    )
    add(
        "1M steps' arrays, and the replay's memory",
        replay["large"]["arrays_mb"],
        replay["large"]["mb"],
        "MB",
        1.3,
    )
    acting = harness.load("speed/acting_memory")["mb"]
    add("Memory after 2,000 and 6,000 `act` calls of changing sizes", acting[1], acting[-1], "MB", None)
    add("Memory after 0.2M and 2M steps of PPO", long["mb"][1], long["mb"][-1], "MB", None)
    add("Compiled functions after the first rollout and after 2M steps", *long["traces"], "", 1)
    return table("Measured|First|Second|Ratio|Target", rows)


def latency_table() -> str:
    found = harness.load("speed/latency")
    labels = {
        "sb3_contrib": ("sb3-contrib's `predict`", None),
        "litert": ("LiteRT", 10),
        "tf_saved_model": ("SavedModel", 1.5),
        "onnx": ("ONNX", None),
        "live": ("The live policy", None),
    }
    rows = [
        [
            label,
            number(found[name]["p50_us"]),
            number(found[name]["p99_us"]),
            f"**{(times := found[name].get('speedup', 1)):.1f}**",
            verdict(times, target),
        ]
        for name, (label, target) in labels.items()
    ]
    return table("One step through|p50, µs|p99, µs|Times faster|Target", rows)


def workers_table() -> str:
    found = harness.load("speed/workers")
    rates = [number(found[f"{name}_steps_per_second"]) for name in ("one_worker", "two_workers")]
    return table(
        "One worker, steps a second|Two workers|Ratio|Target",
        [[*rates, f"**{found['ratio']:.2f}**", verdict(found["ratio"], 1.6)]],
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
    rows = [row for row in SPEEDS if row[3] == "sb3" and row[1] != "cloning"]
    figure = Figure(figsize=(7.5, 3), dpi=110, layout="constrained")
    axes = figure.subplots()
    for offset, name, color, values in (
        (-0.2, "tfrnnpolicy", OURS, [rate("ours", row[1]) for row in rows]),
        (0.2, "sb3-contrib (always an LSTM)", PEER, [rate("sb3", row[4]) for row in rows]),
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


def fill(page: str) -> None:
    """Replaces what stands between `<!-- name -->` and `<!-- end -->` with the output of that function."""

    def replace(match: re.Match) -> str:
        return f"<!-- {match[1]} -->\n{globals()[match[1]]()}\n<!-- end -->"

    path = DOCS / page
    path.write_text(
        re.sub(r"<!-- (?!end)(\w+) -->.*?<!-- end -->", replace, path.read_text(), flags=re.DOTALL)
    )


if __name__ == "__main__":
    (DOCS / "images").mkdir(exist_ok=True)
    learning_chart()
    fill("results.md")
    speed_chart()
    fill("performance.md")
