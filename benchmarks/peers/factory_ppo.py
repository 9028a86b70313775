"""Sample Factory's APPO on the workloads "python" and "arrays". Runs in `.peers/factory`, once a process."""

import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import gymnasium as gym
import harness
import workload as w
from sample_factory.algo.runners.runner import AlgoObserver
from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
from sample_factory.envs.env_utils import register_env
from sample_factory.train import make_runner

SECONDS = 6


class Batched(gym.Env):
    """A native vector env, which Sample Factory takes as one env of many agents."""

    is_multiagent = True

    def __init__(self, work: w.Workload):
        self.envs = gym.make_vec(work.env, work.envs, vectorization_mode="custom")
        self.num_agents = work.envs
        self.observation_space = self.envs.single_observation_space
        self.action_space = self.envs.single_action_space

    def reset(self, **options):
        return self.envs.reset(**options)

    def step(self, actions):
        return self.envs.step(actions)


def make_env(name: str, *_: object, **__: object) -> gym.Env:
    work = w.WORKLOADS[name]
    return Batched(work) if work.native else gym.make(work.env)


class Clock(AlgoObserver):
    def __init__(self):
        self.marks = []

    def on_training_step(self, runner, training_iteration_since_resume):
        self.marks.append((time.perf_counter(), runner.env_steps.get(0, 0)))
        if len(self.marks) > 4 and self.marks[-1][0] - self.marks[1][0] > SECONDS:
            runner.cfg.train_for_env_steps = 0


def ppo(name: str, mode: str) -> dict:
    """`mode` is "serial", in one process, or "async", with its workers."""
    work, clock, serial = w.WORKLOADS[name], Clock(), mode == "serial"
    register_env(name, make_env)
    with tempfile.TemporaryDirectory() as folder:
        options = {
            "env": name,
            "train_dir": folder,
            "device": "cpu",
            "serial_mode": serial,
            "async_rl": not serial,
            "batched_sampling": True,
            "num_workers": 1,
            "worker_num_splits": 1,
            "num_envs_per_worker": 1 if work.native else work.envs,
            "rnn_type": "lstm",
            "rnn_size": work.units,
            "rollout": work.rollout,
            "recurrence": work.rollout,
            "batch_size": work.minibatch,
            "num_batches_per_epoch": work.envs * work.rollout // work.minibatch,
            "num_epochs": work.passes,
            "decoder_mlp_layers": 64,
            "decorrelate_envs_on_one_worker": False,
            "set_workers_cpu_affinity": False,
        }
        words = [*(f"--{key}={value}" for key, value in options.items()), "--encoder_mlp_layers"]
        _, runner = make_runner(parse_full_cfg(parse_sf_args(words)[0], words))
        runner.register_observer(clock)
        runner.init()
        runner.run()
    (start, first), (end, last) = clock.marks[1], clock.marks[-1]
    return {"steps_per_second": (last - first) / (end - start)}


if __name__ == "__main__":
    harness.serve({"ppo": ppo})
