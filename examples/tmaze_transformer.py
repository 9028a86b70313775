"""A Transformer walks a corridor and turns the way that only its first observation showed."""

import gymnasium as gym

import tfrnnpolicy as trp


def make_env() -> gym.Env:
    return gym.make("tfrnnpolicy/TMaze-v0", length=15)


def main(env_steps: int = 100_000, seed: int = 0) -> float:
    policy = trp.TransformerPolicy.from_env(make_env, memory=16, seed=seed)
    trp.PPO(policy).fit(make_env, env_steps=env_steps, seed=seed)
    result = trp.evaluate(policy, make_env, seed=seed + 1000)
    print(f"{result} (the best is 1; without memory, 0.5)")
    return result.mean_return


if __name__ == "__main__":
    main()
