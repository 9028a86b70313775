"""sb3-contrib and plain PyTorch on the workloads. Runs in `.peers/sb3`."""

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


def ppo(env: str, units: int, rollouts: int) -> dict:
    start, marks = time.perf_counter(), []
    network = {"lstm_hidden_size": units, "shared_lstm": True, "enable_critic_lstm": False, "net_arch": [64]}
    sizes = {"n_steps": w.ROLLOUT, "batch_size": w.MINIBATCH, "n_epochs": w.EPOCHS}
    model = RecurrentPPO("MlpLstmPolicy", make_vec_env(env, w.ENVS), policy_kwargs=network, seed=0, **sizes)
    for _ in range(1 + rollouts):
        model.learn(w.ENVS * w.ROLLOUT, reset_num_timesteps=False)
        marks.append(time.perf_counter())
    return w.throughput(start, marks)


def cloning(updates: int = 40) -> dict:
    """PyTorch's fused LSTM, with the same head."""
    size, _, features, actions = w.CLONING
    lstm = torch.nn.LSTM(features, 64, batch_first=True)
    head = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, actions))
    optimizer = torch.optim.Adam([*lstm.parameters(), *head.parameters()])
    observations, targets = map(torch.from_numpy, w.cloning_data(updates))

    def run() -> None:
        for rows in torch.randperm(len(targets)).split(size):
            logits = head(lstm(observations[rows])[0])
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets[rows].flatten()).backward()
            optimizer.step()

    return {"steps_per_second": w.cloning_rate(run, updates)}


def speeds() -> dict:
    """Each workload at the better of one and two threads."""
    best: dict = {}
    for threads in (1, 2):
        torch.set_num_threads(threads)
        found = {name: ppo(env, units, 2 if units > 64 else 4) for name, (env, units) in w.VARIANTS.items()}
        for name, result in {**found, "cloning": cloning()}.items():
            if result["steps_per_second"] > best.get(name, {}).get("steps_per_second", 0):
                best[name] = {**result, "threads": threads}
    return best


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
    harness.serve({"speeds": speeds, "until_solved": until_solved})
