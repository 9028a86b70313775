"""Sim-to-real: one policy for pendulums of any mass and motor, from a sensor that shows only the angle.

The simulator draws new physics for each episode (domain randomisation), and knows things that the real
machine cannot measure. There are two ways to use such privileged inputs, and neither needs them in service:

1. An asymmetric critic sees them while the policy trains.
2. A teacher sees them, and is distilled into a recurrent student by DAgger (Ross et al. 2011).
"""

import functools

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import tfrnnpolicy as trp

EPISODE_STEPS = 200


class RandomPendulum(gym.Wrapper):
    """Draws a mass and a motor strength for each episode, unless `physics` fixes the two."""

    def __init__(self, physics: tuple[float, float] | None = None):
        super().__init__(gym.make("Pendulum-v1"))
        self.physics = physics
        self.observation_space = spaces.Dict(
            sensor=spaces.Box(-1, 1, (2,)), privileged=spaces.Box(-np.inf, np.inf, (3,))
        )

    def reset(self, *, seed=None, options=None):
        state, info = self.env.reset(seed=seed, options=options)
        self.mass, self.motor = self.physics or self.np_random.uniform([0.6, 0.7], [1.2, 1.0])
        self.unwrapped.m = self.mass
        return self.observe(state), info

    def step(self, action):
        state, *outcome = self.env.step(self.motor * action)
        return self.observe(state), *outcome

    def observe(self, state: np.ndarray) -> dict[str, np.ndarray]:
        return {"sensor": state[:2], "privileged": np.float32([state[2], self.mass, self.motor])}


def new_student(seed: int) -> trp.Policy:
    """Only critics see `critic_keys`, so an export of this policy takes the sensor alone."""
    return trp.LSTMPolicy.from_env(RandomPendulum, critic_keys=["privileged"], seed=seed)


def labelled_episodes(driver: trp.Policy, teacher: trp.Policy, seed: int, count: int = 64) -> trp.Episodes:
    """The states that `driver` visits, with the actions that `teacher` would take in them."""
    with trp.Collector(driver, RandomPendulum, num_envs=count, seed=seed, greedy=True) as collector:
        rollout = collector.collect(EPISODE_STEPS)
    labels = teacher.unroll(rollout["observations"]).distribution.mode().numpy()
    return trp.Episodes.from_arrays(
        rollout["observations"],
        labels,
        rollout["rewards"],
        seq_lens=[EPISODE_STEPS] * count,
        observation_space=teacher.observation_space,
        action_space=teacher.action_space,
    )


def distil(teacher: trp.Policy, rounds: int, epochs: int, seed: int) -> trp.Policy:
    student, logs = new_student(seed), []
    cloning = trp.BC(student)
    for number in range(rounds):
        # The teacher drives first. An untrained student hardly moves, so its episodes would teach only how to
        # start, and each round would take it just a little further.
        driver = student if logs else teacher
        logs.append(labelled_episodes(driver, teacher, seed=1000 * seed + 100 * number))
        cloning.fit(trp.Episodes.concatenate(logs), epochs=epochs, batch_size=8, seed=seed, verbose=0)
    return student


def main(env_steps: int = 200_000, rounds: int = 3, epochs: int = 30, seed: int = 0) -> float:
    asymmetric = new_student(seed)
    trp.PPO(asymmetric).fit(RandomPendulum, env_steps, seed=seed)

    teacher = trp.Policy.from_env(RandomPendulum, seed=seed)  # It sees everything, and needs no memory.
    trp.PPO(teacher).fit(RandomPendulum, env_steps, seed=seed)
    student = distil(teacher, rounds, epochs, seed)

    machine = functools.partial(RandomPendulum, physics=(1.1, 0.9))  # stands in for the real one
    for name, policy in {"Asymmetric critic": asymmetric, "Teacher": teacher, "Student": student}.items():
        result = trp.evaluate(policy, machine, seed=seed + 5000)
        print(f"{name}: {result}")
    print("The student is in", student.export("runs/sim_to_real"))
    return result.mean_return


if __name__ == "__main__":
    main()
