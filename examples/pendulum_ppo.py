"""Continuous actions: PPO swings up a pendulum whose velocity is hidden."""

import tfrnnpolicy as trp

ENV = "tfrnnpolicy/PendulumNoVelocity-v0"


def main(env_steps: int = 297_600, seed: int = 0) -> float:
    policy = trp.LSTMPolicy.from_env(ENV, seed=seed)
    learner = trp.PPO(
        policy, discount=0.95, rollout_length=200, update_epochs=8, entropy_weight=0.02, learning_rate=1e-3
    )
    learner.fit(ENV, env_steps=env_steps, sequence_length=20, seed=seed)
    result = trp.evaluate(policy, ENV, seed=seed + 1000)
    print(result)
    return result.mean_return


if __name__ == "__main__":
    main()
