"""Taxi gives its action mask in `info`. `from_env` finds it there, and no illegal action is ever taken."""

import tfrnnpolicy as trp

ENV = "Taxi-v4"


def main(env_steps: int = 500_000, seed: int = 0) -> float:
    policy = trp.GRUPolicy.from_env(ENV, seed=seed)
    policy.summary()
    trp.PPO(policy, entropy_weight=0.01).fit(ENV, env_steps=env_steps, sequence_length=8, seed=seed)
    result = trp.evaluate(policy, ENV, seed=seed + 1000)
    print(f"{result} (perfect driving gets about 8)")
    return result.mean_return


if __name__ == "__main__":
    main()
