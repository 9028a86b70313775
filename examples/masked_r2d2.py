"""R2D2 on a memory task that raises on an illegal action: warm-up, exploration and targets obey masks."""

import gymnasium as gym

import tfrnnpolicy as trp


def make_env() -> gym.Env:
    return gym.make("tfrnnpolicy/RecallCue-v0", length=8, cues=4, masked=True)


def main(env_steps: int = 30_000, seed: int = 0) -> float:
    policy = trp.GRUPolicy.from_env(make_env, seed=seed)
    trp.R2D2(policy).fit(make_env, env_steps=env_steps, sequence_length=8, burn_in=0, seed=seed)
    result = trp.evaluate(policy, make_env, seed=seed + 1000)
    print(f"{result} (the best is 1; without memory, 0.25)")
    return result.mean_return


if __name__ == "__main__":
    main()
