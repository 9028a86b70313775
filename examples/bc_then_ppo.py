"""Clone the logs of an operator who is right half the time, then go on training the same policy online."""

import gymnasium as gym
import numpy as np

import tfrnnpolicy as trp


def make_env() -> gym.Env:
    return gym.make("tfrnnpolicy/RecallCue-v0", length=20, cues=4)


def operator_logs(episodes: int, seed: int) -> trp.Episodes:
    """Stands in for your own logs. The operator remembers, but mostly misnames cues 2 and 3, and slips."""
    env, rng, rows = make_env(), np.random.default_rng(seed), []
    for _ in range(episodes):
        (seen, _), ended = env.reset(seed=int(rng.integers(2**31))), False
        habit = [0, 1, 3, 2][seen[:4].argmax()]
        while not ended:
            action = habit if rng.random() < 0.6 else rng.integers(4)
            following, reward, ended, _, _ = env.step(action)
            rows.append((seen, action, reward, ended))
            seen = following
    return trp.Episodes.from_arrays(*map(np.array, zip(*rows)))


def main(env_steps: int = 60_000, epochs: int = 15, seed: int = 0) -> float:
    logs = operator_logs(500, seed)
    policy = trp.LSTMPolicy.from_episodes(logs, seed=seed)
    trp.BC(policy).fit(logs, epochs=epochs, seed=seed, verbose=2)
    cloned = trp.evaluate(policy, make_env, seed=seed + 1000)
    # PPO sees that the policy is trained, and fits its value before it changes any action.
    trp.PPO(policy).fit(make_env, env_steps=env_steps, seed=seed)
    result = trp.evaluate(policy, make_env, seed=seed + 1000)
    print(f"Logs: {logs.returns.mean():.2f}\nCloned: {cloned}\nAfter PPO: {result}")
    return result.mean_return


if __name__ == "__main__":
    main()
