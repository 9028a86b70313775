"""MiniGrid's memory task: a small image, a direction, and an ignored text. Needs the `tasks` extra."""

import tfrnnpolicy as trp

ENV = "MiniGrid-MemoryS7-v0"


def main(env_steps: int = 300_000, seed: int = 0) -> float:
    policy = trp.LSTMPolicy.from_env(ENV, ignore_keys=["mission"], seed=seed)
    policy.summary()
    trp.PPO(policy, entropy_weight=0.02).fit(ENV, env_steps=env_steps, seed=seed)
    result = trp.evaluate(policy, ENV, seed=seed + 1000)
    print(f"{result} (guessing the side gets under 0.5)")
    return result.mean_return


if __name__ == "__main__":
    main()
