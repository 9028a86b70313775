"""One run of the suite: the program that a user would write, with every default."""

import time

import harness
import numpy as np
from suite_tasks import EPISODES, EVALUATION_SEED, GROUPS

import tfrnnpolicy as trp


def run(group: str, number: str, seed_text: str) -> dict:
    learner_name, core, tasks = GROUPS[group]
    task, seed = list(tasks.values())[int(number)], int(seed_text)
    start = time.process_time()
    policy = trp.presets.CORES[core].from_env(task.env, seed=seed, **task.policy_options)
    learner = trp.presets.LEARNERS[learner_name](policy, **task.learner_options)
    history = learner.fit(task.env, task.env_steps, seed=seed, verbose=0)
    cpu_seconds = time.process_time() - start
    played = trp.evaluate(policy, task.env, EPISODES, seed=EVALUATION_SEED + EPISODES * seed)
    curve = history.history["episode_return"]
    return {
        "return": played.mean_return,
        "best_epoch": float(np.nanmax(curve)),
        "cpu_seconds": round(cpu_seconds),
        "env_steps": history.history["env_steps"],
        "curve": curve,
        "hints": history.hints,
    }


if __name__ == "__main__":
    harness.serve({"run": run})
