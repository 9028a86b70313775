"""R2D2 balances CartPole without seeing velocities."""

import tfrnnpolicy as trp

ENV = "tfrnnpolicy/CartPoleNoVelocity-v0"


def main(env_steps: int = 150_000, seed: int = 0) -> float:
    policy = trp.LSTMPolicy.from_env(ENV, seed=seed)
    trp.R2D2(policy).fit(ENV, env_steps=env_steps, sequence_length=16, burn_in=4, seed=seed)
    result = trp.evaluate(policy, ENV, seed=seed + 1000)
    print(result)
    return result.mean_return


if __name__ == "__main__":
    main()
