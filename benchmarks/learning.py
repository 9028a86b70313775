"""Trains every task and seed that results/learning/ lacks, so it can be stopped and run again.

Delete a result to have it measured anew, and with those of `logs-*` the policies in build/first-policies/.
Seeds 0 to 2 are for reporting; tune on others.
"""

import argparse
import concurrent.futures
import fnmatch
import os

import harness

CARTPOLE, REPEAT = "tfrnnpolicy/CartPoleNoVelocity-v0", "popgym-RepeatPreviousEasy-v0"
# preset: (the published figure, seeds)
PRESETS = {
    "cartpole": ("500 at 100k", 3),
    "pendulum": ("-218 at 100k", 3),
    "position-only-cartpole-easy": ("1.000 at 15M", 3),
    "repeat-previous-easy": ("1.000 at 15M", 3),
    "repeat-first-easy": ("1.000 at 15M", 3),
    "repeat-previous-medium": ("0.789 at 15M", 3),
    "repeat-previous-hard": ("0.75 (R2I)", 3),
    "count-recall-easy": ("0.509 at 15M", 1),
    "autoencode-easy": ("-0.283 at 15M", 1),
    "tmaze-100": ("1.0 at 2M", 3),
}
MAZE_SEEDS = {500: 3, 1500: 1}
STEPS_TO_GOAL = 204_800  # at most
# The tasks on which `overlap` is compared: (the env, the return to reach)
OVERLAPPED = {
    "CartPole": (CARTPOLE, 475),
    "RepeatPreviousEasy": (REPEAT, 0.9),
    "Dispatch": ("tfrnnpolicy/Dispatch-v0", 0.95),
}

# name: (seeds, a function of tasks.py, its arguments)
TASKS = {
    "default-cartpole-lstm": (3, "defaults", CARTPOLE, "lstm", 299_008),
    "default-cartpole-transformer": (3, "defaults", CARTPOLE, "transformer", 299_008),
    "default-repeat-previous-lstm": (3, "defaults", REPEAT, "lstm", 599_040),
    **{
        f"{mode}-{name}": (3, "steps_to_goal", env, goal, STEPS_TO_GOAL, mode)
        for name, (env, goal) in OVERLAPPED.items()
        for mode in ("plain", "overlap")
    },
    "default-repeat-previous-medium": (3, "by_default", "RepeatPreviousMedium", "transformer", 1_499_136),
    "minigrid-memory": (3, "minigrid"),
    "cloned-maze": (3, "cloned_maze", "gru"),
    "dispatch-lstm": (3, "dispatch", "lstm"),
    "dispatch-transformer": (3, "dispatch", "transformer"),
    "dispatch-none": (1, "dispatch", "none"),
    "expert-bc-cartpole": (3, "expert", "bc", "expert_cartpole.npz", "CartPole-v1"),
    "expert-bc-pendulum": (3, "expert", "bc", "expert_pendulum.npz", "Pendulum-v1"),
    "expert-iql-pendulum": (3, "expert", "iql", "expert_pendulum.npz", "Pendulum-v1"),
    "expert-sac-pendulum": (3, "expert", "sac", "expert_pendulum.npz", "Pendulum-v1"),
    "mixed-logs": (3, "mixed_logs"),
    "head-start": (3, "head_start"),
    "sac-pendulum": (3, "example", "pendulum_sac"),
    "r2d2-cartpole": (3, "example", "cartpole_r2d2"),
    **{f"preset-{name}": (seeds, "named", name) for name, (*_, seeds) in PRESETS.items()},
    **{f"control-{name}": (1, "control", name) for name in PRESETS},
    **{f"tmaze-{length}": (seeds, "maze", length) for length, seeds in MAZE_SEEDS.items()},
}

PLANTS = ("room", "pendulum", "cartpole", "tanks", "reactor")
# The same for the functions of offline.py.
ON_LOGS = {
    "obstacle": (3, "obstacle"),
    **{f"logs-{plant}": (3, "chosen", plant) for plant in PLANTS},
    **{f"logs-{plant}-d3rlpy": (1, "d3rlpy", plant) for plant in PLANTS},
    **{f"logs-{plant}-marwil": (1, "other", "marwil", plant) for plant in PLANTS},
    **{f"logs-{plant}-sac": (3, "other", "sac", plant) for plant in PLANTS},
}
# And for those of in_service.py.
IN_SERVICE = {
    "rate-limit": (3, "rate_limit"),
    "cost-limit": (3, "cost_limit"),
    **{f"retraining-{plant}": (3, "retraining", plant) for plant in PLANTS},
    **{f"fine-tuning-{plant}-ppo": (3, "fine_tuning", "ppo", plant) for plant in PLANTS},
    **{f"fine-tuning-{plant}-sac": (3, "fine_tuning", "sac", plant) for plant in PLANTS},
}
TASKS |= ON_LOGS | IN_SERVICE


def run(name: str, seed: int) -> None:
    script = "offline.py" if name in ON_LOGS else "in_service.py" if name in IN_SERVICE else "tasks.py"
    result = harness.in_process(script, *TASKS[name][1:], seed, env=harness.ONE_CORE)
    harness.save(f"learning/{name}/{seed}", result)
    print(f"{name}, seed {seed}: return {result['return']:.4g} in {result['seconds']:.0f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="tasks to run, such as 'dispatch-*'")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs at once, at one core each")
    options = parser.parse_args()
    names = [name for pattern in options.patterns for name in fnmatch.filter(TASKS, pattern)]
    if not names:
        parser.error(f"no task matches; they are {', '.join(TASKS)}")
    if "EXPERT_LOGS" not in os.environ and fnmatch.filter(names, "expert-*"):
        print("Skipping expert-*: set EXPERT_LOGS to Stable Baselines' stable_baselines/gail/dataset folder.")
        names = [name for name in names if not name.startswith("expert-")]
    missing = [
        (n, seed) for n in names for seed in range(TASKS[n][0]) if not harness.load(f"learning/{n}/{seed}")
    ]
    with concurrent.futures.ThreadPoolExecutor(options.jobs) as pool:
        for job in [pool.submit(run, *pair) for pair in missing]:
            job.result()


if __name__ == "__main__":
    main()
