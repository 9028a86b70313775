"""Runs the suite that guards the defaults, and reports it. It can be stopped and run again.

Without `--trial`, it measures the runs that results/suite/ lacks, and rewrites docs/results.md.
With `--trial NAME`, it measures the present code under build/, and fails if a task is clearly worse than in
results/suite/. Seeds 0 to 9 are for reporting, so a trial's start at 100. Results are kept by name: delete
those of results/suite/ that a change outdates, and give each trial a new name.
"""

import argparse
import collections
import concurrent.futures
import contextlib
import fnmatch
import os
import queue
import sys
from statistics import mean, median

import harness
import report_suite
from report_suite import result_name, runs, score
from suite_tasks import GROUPS, MEMORY, PEER, PEER_SEEDS

# A task is clearly worse if its median has lost this share of what training gained, and if the trial's
# seed is the lower one in this share of all pairs of a trial's and a recorded seed.
CLEAR_LOSS, MOST_PAIRS = 0.1, 2 / 3
POPGYM_LOSS = 0.02  # of the mean over its tasks

Job = tuple[str, str, int]  # group, task, seed


def measure(jobs: queue.SimpleQueue[Job], folder: str) -> None:
    """Takes jobs until none is left. A process serves many, which saves importing and compiling."""
    with contextlib.ExitStack() as processes, contextlib.suppress(queue.Empty):
        calls = {}
        while True:
            group, task, seed = jobs.get_nowait()
            learner, _, tasks = GROUPS[group]
            script, peer = ("peers/sb3_control.py", "sb3") if learner == "sb3" else ("suite_run.py", None)
            words = f"run {group} {list(tasks).index(task)} {seed}"
            if group == "control-lstm" and task in PEER and seed < PEER_SEEDS:  # Compiling must count.
                result = harness.in_process(script, *words.split(), env=harness.ONE_CORE)
            else:
                if script not in calls:
                    calls[script] = processes.enter_context(harness.waiting(script, peer, harness.ONE_CORE))
                result = calls[script](words)
            harness.save(result_name(folder, group, task, seed), result)
            print(f"{group}/{task}, seed {seed}: {score(group, result):.4g}", flush=True)


def is_clearly_worse(group: str, recorded: list[dict], trial: list[dict]) -> bool:
    before, now = ([score(group, run) for run in found] for found in (recorded, trial))
    start = median(next(value for value in run["curve"] if value is not None) for run in recorded)
    gain = abs(median(before) - start) or abs(start)
    lower_pairs = mean(new < old for new in now for old in before)
    return lower_pairs >= MOST_PAIRS and median(before) - median(now) > CLEAR_LOSS * gain


def compare(chosen: list[tuple[str, str]], folder: str) -> bool:
    """Prints each task's recorded and trial medians. Returns whether no task is clearly worse."""
    passed, losses = True, collections.defaultdict(list)
    for group, task in chosen:
        recorded, trial = runs(group, task), runs(group, task, folder)
        if not recorded:
            print(f"{group}/{task}: NOT RECORDED. Run it without --trial, on the code before the change.")
            passed = False
            continue
        is_worse = is_clearly_worse(group, recorded, trial)
        passed &= not is_worse
        before, now = (median(score(group, run) for run in found) for found in (recorded, trial))
        print(f"{group}/{task}: {before:.4g} -> {now:.4g}{', CLEARLY WORSE' if is_worse else ''}")
        losses[group].append(before - now)
    for group, found in losses.items():
        if group.startswith("memory") and len(found) == len(MEMORY) and mean(found) > POPGYM_LOSS:
            print(f"{group}: the mean has fallen by {mean(found):.3f}, CLEARLY WORSE")
            passed = False
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'control-lstm/*' or '*/Hopper'")
    parser.add_argument("--trial", help="a name for the present code, to compare it with the recorded runs")
    parser.add_argument("--seeds", type=int, default=sys.maxsize, help="the most seeds of each task")
    parser.add_argument("--first-seed", type=int, help="of a trial; by default 100")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs at once, at one core each")
    options = parser.parse_args()
    every = {f"{group}/{task}": (group, task) for group, (*_, tasks) in GROUPS.items() for task in tasks}
    if options.trial:  # The peer does not depend on our code.
        every = {name: pair for name, pair in every.items() if pair[0] != "sb3"}
    elif options.first_seed is not None:
        parser.error("--first-seed needs --trial")
    for pattern in options.patterns:
        if not fnmatch.filter(every, pattern):
            parser.error(f"no task matches {pattern!r}; they are {'; '.join(every)}")
    names = dict.fromkeys(name for pattern in options.patterns for name in fnmatch.filter(every, pattern))
    chosen = [every[name] for name in names]
    folder = f"../../build/suite/{options.trial}" if options.trial else "suite"

    first_seed = options.first_seed
    if first_seed is None:
        first_seed = 100 if options.trial else 0
    missing = [
        (group, task, seed)
        for group, task in chosen
        for seed in range(first_seed, first_seed + min(GROUPS[group][2][task].seeds, options.seeds))
        if not harness.load(result_name(folder, group, task, seed))
    ]
    jobs: queue.SimpleQueue[Job] = queue.SimpleQueue()
    for job in sorted(missing, key=lambda job: job[2]):  # so that every task soon has one seed
        jobs.put(job)
    with concurrent.futures.ThreadPoolExecutor(options.jobs) as pool:
        for worker in [pool.submit(measure, jobs, folder) for _ in range(options.jobs)]:
            worker.result()

    if not options.trial:
        report_suite.main()
    elif not compare(chosen, folder):
        sys.exit("A task is clearly worse or has no record, so the defaults must not change in this way.")


if __name__ == "__main__":
    main()
