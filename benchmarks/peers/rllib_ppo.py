"""RLlib's PPO on the reference workload, with no remote workers. Runs in `.peers/rllib`."""

import functools
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import harness
import ray
import workload as w
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

WORK = w.WORKLOADS["python"]


@functools.cache
def learner():
    ray.init(
        address="local",
        include_dashboard=False,
        num_cpus=1,
        _node_ip_address="127.0.0.1",
        log_to_driver=False,
    )
    model = DefaultModelConfig(
        fcnet_hiddens=[64],
        use_lstm=True,
        lstm_cell_size=64,
        max_seq_len=WORK.rollout,
        head_fcnet_hiddens=[64],
    )
    return (
        PPOConfig()
        .environment(w.DISCRETE)
        .env_runners(
            num_env_runners=0, num_envs_per_env_runner=WORK.envs, rollout_fragment_length=WORK.rollout
        )
        .training(
            train_batch_size_per_learner=WORK.envs * WORK.rollout,
            minibatch_size=WORK.minibatch,
            num_epochs=WORK.passes,
        )
        .rl_module(model_config=model)
        .build_algo()
    )


def ppo() -> dict:
    start, marks = time.perf_counter(), []
    for _ in range(1 + w.TURN_ROLLOUTS):
        learner().train()
        marks.append(time.perf_counter())
    return w.throughput(WORK, start, marks)


if __name__ == "__main__":
    harness.serve({"ppo": ppo})
    ray.shutdown()
