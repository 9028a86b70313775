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
from stable_baselines3.common.callbacks import EvalCallback, StopTrainingOnRewardThreshold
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


def until_solved(seed: str, threads: str) -> dict:
    """RL Baselines3 Zoo's settings for CartPoleNoVel-v1, stopped by the shared test."""
    torch.set_num_threads(int(threads))
    env = VecNormalize(make_vec_env(w.hidden_velocity_cartpole, 8, seed=int(seed)), gamma=0.98)
    trial = VecNormalize(
        make_vec_env(w.hidden_velocity_cartpole, w.EPISODES, seed=1000), False, norm_reward=False
    )
    network = {"ortho_init": False, "activation_fn": torch.nn.ReLU, "lstm_hidden_size": 64, "net_arch": [64]}
    model = RecurrentPPO(
        "MlpLstmPolicy",
        env,
        n_steps=32,
        batch_size=256,
        n_epochs=20,
        gamma=0.98,
        gae_lambda=0.8,
        learning_rate=lambda left: 1e-3 * left,
        clip_range=lambda left: 0.2 * left,
        policy_kwargs=network,
        seed=int(seed),
    )
    stop = StopTrainingOnRewardThreshold(w.GOAL)
    test = EvalCallback(trial, stop, n_eval_episodes=w.EPISODES, eval_freq=w.EVERY // 8, verbose=0)
    model.learn(100_000, callback=test)
    return {"env_steps": model.num_timesteps, "solved": bool(test.best_mean_reward >= w.GOAL)}


if __name__ == "__main__":
    harness.serve({"ppo": ppo, "cloning": cloning, "until_solved": until_solved})
