"""Rewrites the suite's tables and charts in docs/results.md from results/suite/."""

import re
from statistics import mean, median

import harness
from pages import DOCS, OURS, PEER, draw, fill, number, panels, table
from suite_tasks import CONTROL, GROUPS, MEMORY, PEER_SEEDS, PUBLISHED_GRU

CORES = {"lstm": ("LSTM", OURS), "transformer": ("Transformer", "#d9730d")}


def result_name(folder: str, group: str, task: str, seed: int) -> str:
    return f"{folder}/{group}/{'-'.join(re.findall('[a-z0-9]+', task.lower()))}/{seed}"


def runs(group: str, task: str, folder: str = "suite") -> list[dict]:
    files = (harness.RESULTS / result_name(folder, group, task, 0)).parent.glob("*.json")
    seeds = sorted(int(file.stem) for file in files)
    return [harness.load(result_name(folder, group, task, seed)) for seed in seeds]


def score(group: str, run: dict) -> float:
    """POPGym scores the best epoch's training episodes. Control tasks score the final greedy policy."""
    return run["best_epoch" if group.startswith("memory") else "return"]


def cell(group: str, task: str, digits: int | None = None) -> str:
    """The median in bold, and every seed's score."""
    scores = [score(group, run) for run in runs(group, task)]
    if not scores:
        return "not run"
    middle, *seeds = (f"{x:.{digits}f}" if digits else number(x) for x in (median(scores), *scores))
    return f"**{middle}** ({'; '.join(seeds)})" if len(seeds) > 1 else f"**{middle}**"


def cpu_seconds(group: str, task: str) -> str:
    found = runs(group, task)[:PEER_SEEDS]
    return number(median(run["cpu_seconds"] for run in found)) if found else ""


def thousands(steps: int) -> str:
    return f"{steps // 1000}k"


def control_table() -> str:
    rows = [
        [name, thousands(task.env_steps), task.published, *(cell(f"control-{core}", name) for core in CORES)]
        for name, task in CONTROL.items()
    ]
    return table("Task|Env steps|Published, tuned|LSTM|Transformer", rows)


def memory_table() -> str:
    groups = [f"memory-{core}" for core in CORES]
    rows = [
        [name, f"{PUBLISHED_GRU[name]:.3f}", *(cell(group, name, 3) for group in groups)] for name in MEMORY
    ]
    means = [mean(PUBLISHED_GRU.values())]
    for group in groups:
        found = [runs(group, name) for name in MEMORY]
        means.append(
            mean(median(score(group, run) for run in seeds) for seeds in found) if all(found) else None
        )
    rows.append(["**Mean**", *("" if value is None else f"**{value:.3f}**" for value in means)])
    return table("Easy task|Published GRU|LSTM|Transformer", rows)


def replay_table() -> str:
    rows = [
        [
            group.upper(),
            name,
            thousands(task.env_steps),
            task.published,
            cell(group, name),
            cpu_seconds(group, name),
        ]
        for group in ("sac", "r2d2")
        for name, task in GROUPS[group][2].items()
    ]
    return table("Learner|Task|Env steps|Published|Return|CPU seconds", rows)


def peer_table() -> str:
    rows = [
        [name, *(figure(group, name) for figure in (cell, cpu_seconds) for group in ("control-lstm", "sb3"))]
        for name in GROUPS["sb3"][2]
    ]
    return table("Task|Our return|sb3-contrib's return|Our CPU seconds|sb3-contrib's CPU seconds", rows)


def hints_table() -> str:
    outcomes = [
        (score(group, run) >= task.good, bool(run["hints"]))
        for group, (learner, _, tasks) in GROUPS.items()
        if learner != "sb3"
        for name, task in tasks.items()
        for run in runs(group, name)
    ]
    rows = [
        [label, outcomes.count((is_good, True)), outcomes.count((is_good, False))]
        for label, is_good in (("Poor", False), ("Good", True))
    ]
    return table("Runs|With a hint|Without", rows)


def chart(kind: str, tasks: list[str]) -> None:
    figure, each = panels([name.replace(", `", ",\n").replace("`", "") for name in tasks])
    for axes, name in zip(each, tasks):
        for core, (label, colour) in CORES.items():
            for run in runs(f"{kind}-{core}", name):
                draw(axes, run, color=colour, alpha=0.7, label=label)
        if kind == "memory":
            axes.axhline(
                PUBLISHED_GRU[name], color=PEER, linestyle="--", label="published GRU, after 15M steps"
            )
    lines = {line.get_label(): line for axes in each for line in axes.lines}
    figure.legend(lines.values(), lines, loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(DOCS / "images" / f"suite-{kind}.png")


def main() -> None:
    chart("control", list(CONTROL))
    chart("memory", list(MEMORY))
    fill("results.md", control_table, memory_table, replay_table, peer_table, hints_table)


if __name__ == "__main__":
    main()
