"""A Transformer names, at the last of 16 steps, the cue that only its first observation showed."""

import gymnasium as gym

import tfrnnpolicy as trp


def make_env() -> gym.Env:
    return gym.make("tfrnnpolicy/RecallCue-v0", length=16, cues=4)


def main(env_steps: int = 60_000, seed: int = 0) -> float:
    policy = trp.TransformerPolicy.from_env(make_env, memory=16, seed=seed)
    trp.PPO(policy).fit(make_env, env_steps=env_steps, seed=seed)
    result = trp.evaluate(policy, make_env, seed=seed + 1000)
    print(f"{result} (the best is 1; without memory, 0.25)")
    return result.mean_return


if __name__ == "__main__":
    main()
