"""Memory, action masks and a varying list at once. Pointing at a job carries over to longer lists."""

import functools

import gymnasium as gym

import tfrnnpolicy as trp

ENV = "tfrnnpolicy/Dispatch-v0"


def main(env_steps: int = 60_000, seed: int = 0) -> float:
    policy = trp.LSTMPolicy.from_env(ENV, pointer="jobs", seed=seed)
    policy.summary()
    trp.PPO(policy).fit(ENV, env_steps=env_steps, seed=seed)
    for jobs in (8, 16):
        result = trp.evaluate(policy, functools.partial(gym.make, ENV, max_jobs=jobs), seed=seed + 1000)
        print(f"Up to {jobs} jobs: {result} (the best is {gym.make(ENV).unwrapped.best_return:g})")
    return result.mean_return


if __name__ == "__main__":
    main()
