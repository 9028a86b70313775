"""SAC from 100 logged trajectories of 600 steps, 5 observations and 1 action. `fit` prints its plan.

SAC can go on in the env afterwards. If there will only ever be logs, IQL gains more: see docs/offline.md.
"""

import gymnasium as gym
import numpy as np

import tfrnnpolicy as trp


class Heater(gym.Env):
    """Hold a room at its set point through a radiator whose own heat is not measured."""

    # The room, the set point, the outside, and the sine and cosine of the hour.
    observation_space = gym.spaces.Box(-np.inf, np.inf, (5,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.room, self.goal, self.hour = self.np_random.uniform(-1, 1, 3) * [1, 1, np.pi]
        self.radiator, self.steps = 0.0, 0
        return self.observe(), {}

    def step(self, action):
        self.radiator += 0.2 * (2 * float(action[0]) - self.radiator)
        self.room += 0.1 * (self.radiator + 0.3 * (np.sin(self.hour) - self.room))
        self.hour, self.steps = self.hour + 0.02, self.steps + 1
        # Step 600 is a time limit, so it truncates: a terminal step would teach that the world ends there.
        return self.observe(), -abs(self.room - self.goal), False, self.steps == 600, {}

    def observe(self):
        return np.array(
            [self.room, self.goal, np.sin(self.hour), np.sin(2 * self.hour), np.cos(2 * self.hour)], "f"
        )


def thermostat_logs(episodes: int) -> trp.Episodes:
    """Stands in for your own logs: a noisy proportional controller."""
    env, rng, rows = Heater(), np.random.default_rng(0), []
    for episode in range(episodes):
        (seen, _), truncated = env.reset(seed=episode), False
        while not truncated:
            action = np.tanh(seen[1] - seen[0] + rng.normal(0, 0.5, 1))
            following, reward, terminated, truncated, _ = env.step(action)
            rows.append((seen, action, reward, terminated, truncated, following))
            seen = following
    *columns, following = map(np.array, zip(*rows))
    return trp.Episodes.from_arrays(*columns, next_observations=following, action_space=env.action_space)


def main(episodes: int = 100, epochs: int | None = None, seed: int = 0) -> float:
    logs = thermostat_logs(episodes)
    # Without `previous_action`, which a policy could learn to repeat instead of looking at the room.
    policy = trp.LSTMPolicy.from_episodes(logs, seed=seed)
    trp.SAC(policy).fit(logs, epochs=epochs, seed=seed)
    result = trp.evaluate(policy, Heater, episodes=20, seed=1000)
    print(f"The logs return {logs.returns.mean():.1f}. Trained on them: {result}")
    return result.mean_return


if __name__ == "__main__":
    main()
