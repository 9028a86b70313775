"""d3rlpy's IQL on arrays that offline.py wrote, with actions in [-1, 1]. Runs in `.peers/d3rlpy`."""

import json
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import d3rlpy
import harness
import numpy as np
import torch

UPDATES = 10_000
# Its defaults are for 500,000 updates. These learn sooner, and the discount is ours.
RATES = {"actor_learning_rate": 1e-3, "critic_learning_rate": 1e-3, "tau": 0.02, "gamma": 0.97}
torch.set_num_threads(1)
learners = []


def fit(path: str, seed: str) -> dict:
    d3rlpy.seed(int(seed))
    start = time.process_time()
    scalers = {
        "observation_scaler": d3rlpy.preprocessing.StandardObservationScaler(),
        "reward_scaler": d3rlpy.preprocessing.StandardRewardScaler(),
    }
    logs = d3rlpy.dataset.MDPDataset(**np.load(path), action_space=d3rlpy.ActionSpace.CONTINUOUS)
    if np.ptp(np.load(path)["rewards"]) == 0:
        del scalers["reward_scaler"]
    learners.append(d3rlpy.algos.IQLConfig(**RATES, **scalers).create())
    quiet = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
    learners[-1].fit(logs, UPDATES, UPDATES, **quiet)
    return {"training_seconds": time.process_time() - start}


def act(observations: str) -> dict:
    return {"actions": learners[-1].predict(np.float32(json.loads(observations))).tolist()}


if __name__ == "__main__":
    harness.serve({"fit": fit, "act": act})
