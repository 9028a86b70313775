"""sb3-contrib and plain PyTorch on the workloads. Runs in `.peers/sb3`."""

import functools
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import harness
import torch
import workload as w
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.callbacks import ConvertCallback, EvalCallback, StopTrainingOnRewardThreshold
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize


@functools.cache
def learner(name: str, threads: str) -> RecurrentPPO:
    """One for each number of threads, so that each has learned for as long as ours."""
    work = w.WORKLOADS[name]
    network = {
        "lstm_hidden_size": work.units,
        "shared_lstm": True,
        "enable_critic_lstm": False,
        "net_arch": [64],
    }
    sizes = {"n_steps": work.rollout, "batch_size": work.minibatch, "n_epochs": work.passes}
    kind = "CnnLstmPolicy" if work.pixels else "MlpLstmPolicy"
    return RecurrentPPO(kind, make_vec_env(work.env, work.envs), policy_kwargs=network, seed=0, **sizes)


def ppo(name: str, threads: str) -> dict:
    torch.set_num_threads(int(threads))
    start, marks, work = time.perf_counter(), [], w.WORKLOADS[name]
    model = learner(name, threads)
    # It has nothing to compile, so after the first turn every rollout counts.
    for rollout in range(2):
        if rollout or not model.num_timesteps:
            model.learn(work.envs * work.rollout, reset_num_timesteps=False)
        marks.append(time.perf_counter())
    return w.throughput(work, start, marks)


@functools.cache
def cloner():
    """PyTorch's fused LSTM, with the same head."""
    size, _, features, actions = w.CLONING
    lstm = torch.nn.LSTM(features, 64, batch_first=True)
    head = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, actions))
    optimizer = torch.optim.Adam([*lstm.parameters(), *head.parameters()])
    observations, targets = map(torch.from_numpy, w.cloning_data())

    def run() -> None:
        for rows in torch.randperm(len(targets)).split(size):
            logits = head(lstm(observations[rows])[0])
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets[rows].flatten()).backward()
            optimizer.step()

    run()
    return run


def cloning(threads: str) -> dict:
    torch.set_num_threads(int(threads))
    return w.cloning_rate(cloner())


# RL Baselines3 Zoo's settings for CartPoleNoVel-v1 and Hopper-v3: the number of envs, and the learner's.
NETWORK = {"ortho_init": False, "activation_fn": torch.nn.ReLU}
TUNED_ENVS = {"cartpole": 8, "hopper": 1}
TUNED = {
    "cartpole": {
        "n_steps": 32,
        "batch_size": 256,
        "n_epochs": 20,
        "gamma": 0.98,
        "gae_lambda": 0.8,
        "learning_rate": lambda left: 1e-3 * left,
        "clip_range": lambda left: 0.2 * left,
        "policy_kwargs": {**NETWORK, "lstm_hidden_size": 64, "net_arch": [64]},
    },
    "hopper": {
        "n_steps": 512,
        "batch_size": 32,
        "n_epochs": 5,
        "gamma": 0.999,
        "gae_lambda": 0.99,
        "learning_rate": 9.80828e-05,
        "ent_coef": 0.00229519,
        "vf_coef": 0.835671,
        "max_grad_norm": 0.7,
        "policy_kwargs": {**NETWORK, "log_std_init": -2, "net_arch": [256, 256]},
    },
}
TUNED_STEPS = {"cartpole": 100_000, "hopper": 1_000_000}


def until_solved(name: str, seed: str, threads: str) -> dict:
    """The tuned settings, stopped by the shared test or when the time is up."""
    torch.set_num_threads(int(threads))
    goal, envs, deadline = w.GOALS[name], TUNED_ENVS[name], time.perf_counter() + w.MOST_SECONDS
    env = VecNormalize(make_vec_env(goal.env, envs, seed=int(seed)), gamma=TUNED[name]["gamma"])
    trial = VecNormalize(make_vec_env(goal.env, goal.episodes, seed=1000), False, norm_reward=False)
    model = RecurrentPPO("MlpLstmPolicy", env, seed=int(seed), **TUNED[name])
    stop = StopTrainingOnRewardThreshold(goal.mean_return)
    test = EvalCallback(trial, stop, n_eval_episodes=goal.episodes, eval_freq=goal.every // envs, verbose=0)
    in_time = ConvertCallback(lambda *_: time.perf_counter() < deadline)
    model.learn(TUNED_STEPS[name], callback=[test, in_time])
    return {"env_steps": model.num_timesteps, "best_return": float(test.best_mean_reward)}


if __name__ == "__main__":
    harness.serve({"ppo": ppo, "cloning": cloning, "until_solved": until_solved})
