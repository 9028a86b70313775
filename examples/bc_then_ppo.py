"""Clone a mediocre policy's logs, then go on training the same policy online."""

import tfrnnpolicy as trp

ENV = "tfrnnpolicy/CartPoleNoVelocity-v0"


def mediocre_logs(env_steps: int, seed: int) -> trp.Episodes:
    """Stands in for your own logs: the play of a policy whose training was cut short."""
    teacher = trp.LSTMPolicy.from_env(ENV, seed=seed)
    trp.PPO(teacher).fit(ENV, env_steps=env_steps, seed=seed, verbose=0)
    return trp.record(teacher, ENV, episodes=100, greedy=False, seed=seed)


def main(env_steps: int = 100_000, teacher_steps: int = 30_000, epochs: int = 30, seed: int = 0) -> float:
    logs = mediocre_logs(teacher_steps, seed + 1)
    policy = trp.LSTMPolicy.from_episodes(logs, seed=seed)
    trp.BC(policy).fit(logs, epochs=epochs, sequence_length=64, burn_in=8, seed=seed, verbose=2)
    cloned = trp.evaluate(policy, ENV, seed=seed + 1000)
    # PPO sees that the policy is trained, and fits its value before it changes any action.
    trp.PPO(policy).fit(ENV, env_steps=env_steps, seed=seed)
    result = trp.evaluate(policy, ENV, seed=seed + 1000)
    print(f"Logs: {logs.returns.mean():.0f}\nCloned: {cloned}\nAfter PPO: {result}")
    return result.mean_return


if __name__ == "__main__":
    main()
