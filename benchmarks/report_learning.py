"""Rewrites the tables and the chart of docs/results.md and docs/cores.md from results/learning/."""

import math
from statistics import mean

import harness
from learning import COMPARED, CORES, LONGER_MAZES, OVERLAPPED, PRESETS, TASKS
from matplotlib.figure import Figure
from pages import DOCS, OURS, fill, middle, number, table

# task: (label, figure to show)
LEARNING = {
    "default-cartpole-lstm": ("CartPole without velocities; PPO, LSTM, 300k steps", "return"),
    "default-cartpole-transformer": ("The same with the Transformer", "return"),
    "default-repeat-previous-lstm": ("POPGym RepeatPreviousEasy; PPO, LSTM, 600k steps", "return"),
    "dispatch-lstm": ("Dispatch; PPO, LSTM with a pointer, 60k steps", "return"),
    "dispatch-lstm:16": ("The same policies on 16 jobs, trained on 8", "sixteen_jobs"),
    "dispatch-transformer": ("Dispatch with the Transformer", "return"),
    "dispatch-transformer:16": ("The same policies on 16 jobs", "sixteen_jobs"),
    "dispatch-none": ("Dispatch without memory (control)", "return"),
    "expert-bc-cartpole": ("BC on `expert_cartpole.npz`", "return"),
    "expert-bc-pendulum": ("BC on `expert_pendulum.npz`", "return"),
    "expert-sac-pendulum": ("SAC on `expert_pendulum.npz` alone", "return"),
    "mixed-logs:bc": ("BC on mixed RecallCue logs (the best is 1)", "bc"),
    "mixed-logs": ("MARWIL on the same logs", "return"),
    "head-start:clone": ("A clone of half-right RecallCue logs", "clone"),
    "head-start:lowest": ("Its lowest evaluation while PPO trains it on", "lowest"),
    "head-start": ("Env steps for PPO to reach 0.95 from the clone", "from_clone"),
    "head-start:scratch": ("Env steps for PPO to reach 0.95 from scratch", "from_scratch"),
    "sac-pendulum": ("Pendulum without velocity; `pendulum_sac.py`, 50k steps", "return"),
    "r2d2-cartpole": ("CartPole without velocities; `cartpole_r2d2.py`, 150k steps", "return"),
}


def runs(task: str) -> list[dict]:
    return [found for seed in range(TASKS[task][0]) if (found := harness.load(f"learning/{task}/{seed}"))]


def learning_table() -> str:
    rows = []
    for name, (label, key) in LEARNING.items():
        if found := runs(name.partition(":")[0]):
            seeds = ", ".join(number(run[key]) for run in found)
            seconds = "" if ":" in name else number(middle(found, "seconds"))
            rows.append(
                [
                    label,
                    f"**{number(middle(found, key))}**",
                    seeds,
                    seconds,
                ]
            )
    return table("Run|Median|Seeds|Seconds", rows)


def presets_table() -> str:
    rows = []
    for name, (published, _) in PRESETS.items():
        found, (control,) = runs(f"preset-{name}"), runs(f"control-{name}")
        final, seeds = middle(found, "return"), ", ".join(number(run["return"]) for run in found)
        best = number(mean(run["best_epoch"] for run in found))
        ours = [
            number(found[0]["env_steps"][-1]),
            f"**{number(final)}**",
            seeds,
            best,
        ]
        others = [number(control["return"]), number(middle(found, "seconds"))]
        rows.append([f"`{name}`", published, *ours, *others])
    return table("Preset|Published|Our env steps|Median|Seeds|Best epoch|No memory|Seconds", rows)


def mazes_table() -> str:
    rows = []
    for length in LONGER_MAZES:
        found = runs(f"tmaze-{length}")
        returns = [
            f"**{number(middle(found, 'return'))}**",
            ", ".join(number(run["return"]) for run in found),
        ]
        rows.append([length, number(found[0]["env_steps"][-1]), *returns, number(middle(found, "seconds"))])
    return table("Length|Env steps|Median|Seeds|Seconds", rows)


def overlap_table() -> str:
    rows = []
    for name, (_, goal) in OVERLAPPED.items():
        both = [runs(f"{mode}-{name}") for mode in ("plain", "overlap")]
        seeds = [", ".join(number(run["steps_to_goal"]) for run in found) for found in both]
        plain, overlapped = (middle(found, "steps_to_goal") for found in both)
        rows.append([name, goal, *seeds, f"**{overlapped / plain:.2f}**"])
    return table("Task|Return|Env steps by seed|With `overlap`|Ratio of the medians", rows)


def cores_table() -> str:
    def cell(name: str, core: str) -> str:
        (run,) = runs(f"core-{name}-{core}")
        return f"{number(run['return'])} ({run['seconds']:.0f} s)"

    rows = [
        [f"`{name}`", needs, number(steps), *(cell(name, core) for core in CORES)]
        for name, (needs, steps) in COMPARED.items()
    ]
    return table("Preset|What it takes|Env steps|LSTM|GRU|Transformer|Linear", rows)


def learning_chart() -> None:
    curves = {
        task: found
        for task in TASKS
        if task.startswith(("preset", "default")) and (found := runs(task)) and "curve" in found[0]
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


if __name__ == "__main__":
    learning_chart()
    fill("results.md", learning_table, presets_table, mazes_table, overlap_table)
    fill("cores.md", cores_table)
