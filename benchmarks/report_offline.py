"""Rewrites the figures of learning from logs and of plants in service, from results/learning/."""

from itertools import pairwise
from statistics import median

from pages import fill, middle, number, table
from report_learning import runs
from scipy.stats import spearmanr

PLANTS = {
    "room": "Heated room",
    "pendulum": "Pendulum",
    "cartpole": "CartPole",
    "tanks": "Tanks",
    "reactor": "Reactor",
}


def by_seed(values: list[float]) -> str:
    if not values:
        return "not run"
    seeds = f" ({', '.join(map(number, values))})" if len(values) > 1 else ""
    return number(median(values)) + seeds


def offline_table() -> str:
    def row(label: str, suffix: str, key: str = "return") -> list[str]:
        return [label, *(by_seed([run[key] for run in runs(f"logs-{plant}{suffix}")]) for plant in PLANTS)]

    def logged(label: str, key: str) -> list[str]:
        return [label, *(number(middle(runs(f"logs-{plant}"), key)) for plant in PLANTS)]

    rows = [
        logged("The log's mean", "logged_mean"),
        logged("Its best controller", "logged"),
        row("BC on its best quarter", "", "best_quarter"),
        row("**IQL with `EvaluateOnLogs`**", ""),
        row("d3rlpy's IQL", "-d3rlpy"),
        row("MARWIL, halfway", "-marwil", "halfway"),
        row("MARWIL", "-marwil"),
        row("SAC, halfway", "-sac", "halfway"),
        row("SAC", "-sac"),
    ]
    return table("|".join(["Policy", *PLANTS.values()]), rows)


def offline_times() -> str:
    parts = [
        ("Fitting the models", "", "model_seconds"),
        ("IQL, with its estimates", "", "training_seconds"),
        ("d3rlpy's IQL", "-d3rlpy", "training_seconds"),
    ]

    def seconds(task: str, key: str) -> str:
        return f"{middle(runs(task), key):.0f}" if runs(task) else "not run"

    rows = [
        [label, *(seconds(f"logs-{plant}{suffix}", key) for plant in PLANTS)] for label, suffix, key in parts
    ]
    return table("|".join(["Seconds", *PLANTS.values()]), rows)


def rank_correlation(policies: list[dict], key: str) -> float:
    return spearmanr([one["true"] for one in policies], [one[key] for one in policies]).statistic


def lost_by_choosing(policies: list[dict]) -> float:
    truths = [one["true"] for one in policies]
    chosen = max(policies, key=lambda one: one["estimate"])
    return (max(truths) - chosen["true"]) / (max(truths) - min(truths))


def estimates_table() -> str:
    rows = []
    for plant, label in PLANTS.items():
        seeds = [run["policies"] for run in runs(f"logs-{plant}")]
        held = [one["holds"] for policies in seeds for one in policies if one["holds"] is not None]
        fitted_q = f"{rank_correlation(seeds[0], 'fitted_q'):.2f}" if "fitted_q" in seeds[0][0] else ""
        rows.append(
            [
                label,
                ", ".join(f"{rank_correlation(policies, 'estimate'):.2f}" for policies in seeds),
                ", ".join(f"{lost_by_choosing(policies):.0%}" for policies in seeds),
                f"{sum(held)} of {len(held)}",
                fitted_q,
            ]
        )
    header = "Log|Spearman, by seed|Lost by choosing|Finite intervals that hold the truth|Fitted Q's Spearman"
    return table(header, rows)


def worst_fall(run: dict, falls: list[float]) -> str:
    """The largest of `falls`, as a share of what the first policy gained over the log's mean."""
    return f"{max(0, *falls) / (run['start'] - run['logged_mean']):.0%}"


def retraining_table() -> str:
    rows = []
    for plant, label in PLANTS.items():
        for seed, run in enumerate(runs(f"retraining-{plant}")):
            truths = [run["start"], *(one["true"] for one in run["rounds"])]
            held = [one["holds"] for one in run["rounds"] if one["holds"] is not None]
            fall = worst_fall(run, [before - after for before, after in pairwise(truths)])
            rows.append([label, seed, *map(number, truths), fall, f"{sum(held)} of {len(held)}"])
    return table("Log|Seed|Start|Round 1|Round 2|Round 3|Worst fall|Finite intervals that hold", rows)


def fine_tuning_table() -> str:
    rows = []
    for plant, label in PLANTS.items():
        for seed, both in enumerate(zip(runs(f"fine-tuning-{plant}-ppo"), runs(f"fine-tuning-{plant}-sac"))):
            row = [label, seed, number(both[0]["logged_mean"]), number(both[0]["start"])]
            for run in both:
                fall = worst_fall(run, [run["start"] - greedy for greedy in run["greedy"]])
                row.append(f"{number(run['return'])}; {fall}; {number(min(run['training']))}")
            rows.append(row)
    return table("Plant|Seed|The log's mean|Start|PPO|SAC", rows)


def limits_table() -> str:
    rate, cost = runs("rate-limit"), runs("cost-limit")
    rows = [
        [label, by_seed([run["return"] for run in found]), f"{what} {by_seed([run[key] for run in found])}"]
        for label, found, what, key in (
            ("`max_action_change=2`", rate, "The export's largest move:", "largest_move"),
            ("`cost_limit=1`, and no penalty in the reward", cost, "Steps too hot in an episode:", "cost"),
        )
    ]
    return table("Option|Return: the median, and each seed's|What is limited", rows)


def unfamiliar_table() -> str:
    labels = {
        "none": "As they are",
        "dead": "The thermocouple reads 0",
        "units": "It reads Fahrenheit for Celsius",
        "swapped": "The two temperatures are swapped",
    }
    rows = [
        [label, ", ".join(f"{run['unfamiliar'][fault]:.2%}" for run in runs("rate-limit"))]
        for fault, label in labels.items()
    ]
    return table("Observations|Unfamiliar, by seed", rows)


def obstacle_line() -> str:
    mixture, normal = (by_seed([run[key] for run in runs("obstacle")]) for key in ("return", "normal"))
    return (
        f"Cloned from 200 such demonstrations, the share of safe arrivals is {mixture} with the\n"
        f"mixture, and {normal} without. Those are the median and seeds 0, 1 and 2, over 500 episodes each."
    )


if __name__ == "__main__":
    fill("results.md", offline_table, offline_times, estimates_table, obstacle_line)
    fill("results.md", retraining_table, fine_tuning_table, limits_table, unfamiliar_table)
