"""Continuous actions: PPO swings up a pendulum whose velocity is hidden."""

import tfrnnpolicy as trp

ENV = "tfrnnpolicy/PendulumNoVelocity-v0"


def main(env_steps: int = 300_000, seed: int = 0) -> float:
    policy = trp.LSTMPolicy.from_env(ENV, seed=seed)
    trp.PPO(policy).fit(ENV, env_steps=env_steps, seed=seed)
    result = trp.evaluate(policy, ENV, seed=seed + 1000)
    print(result)
    return result.mean_return


if __name__ == "__main__":
    main()
