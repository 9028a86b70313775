"""Recurrent SAC swings up a pendulum whose velocity is hidden, in far fewer env steps than PPO."""

import tfrnnpolicy as trp

ENV = "tfrnnpolicy/PendulumNoVelocity-v0"


def main(env_steps: int = 49_920, seed: int = 0) -> float:
    policy = trp.LSTMPolicy.from_env(ENV, previous_action=True, seed=seed)
    learner = trp.SAC(policy, learning_rate_schedule="linear")
    learner.fit(ENV, env_steps=env_steps, sequence_length=32, burn_in=0, batch_size=16, seed=seed)
    result = trp.evaluate(policy, ENV, seed=seed + 1000)
    print(result)
    return result.mean_return


if __name__ == "__main__":
    main()
