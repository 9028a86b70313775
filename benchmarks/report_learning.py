"""Rewrites the tables and the charts of docs/results.md from results/learning/."""

import math
from statistics import mean, median

import harness
from learning import OVERLAPPED, PRESETS, STEPS_TO_GOAL, TASKS
from pages import DOCS, OURS, draw, fill, middle, number, panels, table

# task: (label, figure to show, the published figure)
HARDER = {
    "default-repeat-previous-medium": (
        "POPGym RepeatPreviousMedium; the default Transformer, 1.5M steps",
        "best_epoch",
        "0.789 at 15M",
    ),
    "preset-repeat-previous-hard": (
        "POPGym RepeatPreviousHard; a Transformer's [preset](#presets), 0.5M steps",
        "best_epoch",
        "0.191 at 15M; R2I 0.75",
    ),
    "minigrid-memory": ("MiniGrid MemoryS9; the default LSTM, 2M steps", "return", "0.88 at 2M"),
    "minigrid-memory:control": ("MiniGrid MemoryS9; no memory, 0.2M steps", "control", ""),
    **{
        f"tmaze-{length}": (
            f"Passive T-maze of length {length:,}; a GRU, {steps} steps",
            "return",
            "Length 1,500 at 10M",
        )
        for length, steps in ((500, "5M"), (1500, "10M"))
    },
    "cloned-maze": (
        "Passive T-maze of length 10,000; the default GRU, cloned by BC from lengths up to 100",
        "return",
        "ELMUR 1.0; RATE 0.72",
    ),
}
# task: (label, figure to show)
LEARNING = {
    "default-cartpole-lstm": ("CartPole without velocities; PPO, LSTM, 300k steps", "return"),
    "default-cartpole-transformer": ("CartPole without velocities; PPO, Transformer, 300k steps", "return"),
    "default-repeat-previous-lstm": ("POPGym RepeatPreviousEasy; PPO, LSTM, 600k steps", "return"),
    "dispatch-lstm": ("Dispatch; PPO, LSTM with a pointer, 60k steps", "return"),
    "dispatch-lstm:16": ("Dispatch with 16 jobs; the LSTM that was trained on 8", "sixteen_jobs"),
    "dispatch-transformer": ("Dispatch with the Transformer", "return"),
    "dispatch-transformer:16": (
        "Dispatch with 16 jobs; the Transformer that was trained on 8",
        "sixteen_jobs",
    ),
    "dispatch-none": ("Dispatch without memory (control)", "return"),
    "expert-bc-cartpole": ("BC on `expert_cartpole.npz`", "return"),
    "expert-bc-pendulum": ("BC on `expert_pendulum.npz`", "return"),
    "expert-iql-pendulum": ("IQL on `expert_pendulum.npz`", "return"),
    "expert-sac-pendulum": ("SAC on `expert_pendulum.npz` alone", "return"),
    "mixed-logs:bc": ("BC on mixed RecallCue logs (the best is 1)", "bc"),
    "mixed-logs": ("MARWIL on mixed RecallCue logs", "return"),
    "head-start:clone": ("A clone of half-right RecallCue logs", "clone"),
    "head-start:lowest": ("That clone's lowest evaluation while PPO fine-tunes it", "lowest"),
    "head-start": ("Env steps for PPO to reach 0.95 from the clone", "from_clone"),
    "head-start:scratch": ("Env steps for PPO to reach 0.95 from scratch", "from_scratch"),
    "sac-pendulum": ("Pendulum without velocity; `pendulum_sac.py`, 50k steps", "return"),
    "r2d2-cartpole": ("CartPole without velocities; `cartpole_r2d2.py`, 150k steps", "return"),
}


def runs(task: str) -> list[dict]:
    return [found for seed in range(TASKS[task][0]) if (found := harness.load(f"learning/{task}/{seed}"))]


def by_seed(found: list[dict], key: str) -> list[str]:
    """Two cells: the median, and each seed's figure."""
    return [f"**{number(middle(found, key))}**", ", ".join(number(run[key]) for run in found)]


def harder_table() -> str:
    rows = [
        [label, *by_seed(found, key), published]
        for name, (label, key, published) in HARDER.items()
        if (found := runs(name.partition(":")[0]))
    ]
    return table("Run|Median|Seeds|Published", rows)


def learning_table() -> str:
    rows = [
        [label, *by_seed(found, key)]
        for name, (label, key) in LEARNING.items()
        if (found := runs(name.partition(":")[0]))
    ]
    return table("Run|Median|Seeds", rows)


def presets_table() -> str:
    rows = []
    for name, (published, _) in PRESETS.items():
        found, (control,) = runs(f"preset-{name}"), runs(f"control-{name}")
        steps, best = number(found[0]["env_steps"][-1]), number(mean(run["best_epoch"] for run in found))
        rows.append(
            [f"`{name}`", published, steps, *by_seed(found, "return"), best, number(control["return"])]
        )
    return table("Preset|Published|Our env steps|Median|Seeds|Best epoch|No memory", rows)


def steps_to_goal(run: dict) -> float:
    return run["steps_to_goal"] or math.inf


def overlap_table() -> str:
    rows = []
    for name, (_, goal) in OVERLAPPED.items():
        both = [[steps_to_goal(run) for run in runs(f"{mode}-{name}")] for mode in ("plain", "overlap")]
        seeds = [
            "; ".join(number(steps) if steps < math.inf else "not reached" for steps in found)
            for found in both
        ]
        plain, overlapped = map(median, both)
        ratio = f"{overlapped / plain:.2f}" if overlapped < math.inf else f"over {STEPS_TO_GOAL / plain:.2f}"
        rows.append([name, goal, *seeds, f"**{ratio}**" if plain < math.inf else "unknown"])
    return table("Task|Return|Env steps by seed|With `overlap`|Ratio of the medians", rows)


def presets_chart() -> None:
    figure, each = panels(list(PRESETS))
    for axes, name in zip(each, PRESETS):
        for run in runs(f"preset-{name}"):
            draw(axes, run, color=OURS, alpha=0.7)
    figure.savefig(DOCS / "images" / "presets.png")


if __name__ == "__main__":
    presets_chart()
    fill("results.md", harder_table, learning_table, presets_table, overlap_table)
