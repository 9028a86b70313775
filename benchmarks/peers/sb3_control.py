"""sb3-contrib's RecurrentPPO, with its defaults, on a control task of the suite. Runs in `.peers/sb3`."""

import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import harness
import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from suite_tasks import EPISODES, EVALUATION_SEED, GROUPS


def run(group: str, number: str, seed_text: str) -> dict:
    task, seed = list(GROUPS[group][2].values())[int(number)], int(seed_text)
    torch.set_num_threads(1)
    start = time.process_time()
    model = RecurrentPPO("MlpLstmPolicy", task.env, seed=seed).learn(task.env_steps)
    cpu_seconds = time.process_time() - start
    envs = make_vec_env(task.env, EPISODES, seed=EVALUATION_SEED + EPISODES * seed)
    mean_return, _ = evaluate_policy(model, envs, EPISODES)
    return {"return": float(mean_return), "cpu_seconds": round(cpu_seconds)}


if __name__ == "__main__":
    harness.serve({"run": run})
