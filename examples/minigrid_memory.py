"""MiniGrid's memory task: find the cue, and walk to the object that matches it. Needs the `tasks` extra.

It is set up as in the published runs: a view of 3 x 3 cells, three actions, and 99 layouts.
"""

import gymnasium as gym
import minigrid  # noqa: F401  (registers the envs)
import numpy as np

import tfrnnpolicy as trp


class Memory(gym.Wrapper):
    """Shows the kind of object in each cell. Those are names and not brightnesses, so they are choices."""

    def __init__(self):
        super().__init__(gym.make("MiniGrid-MemoryS9-v0", agent_view_size=3, max_episode_steps=96))
        self.observation_space = gym.spaces.MultiDiscrete(np.full((3, 3), 11))
        self.action_space = gym.spaces.Discrete(3)
        self.layouts = np.random.default_rng()

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.layouts = np.random.default_rng(seed)
        observation, info = self.env.reset(seed=int(self.layouts.integers(99)))
        return observation["image"][..., 0], info

    def step(self, action):
        observation, *rest = self.env.step(action)
        return observation["image"][..., 0], *rest


def train(env_steps: int, seed: int) -> tuple[trp.Policy, trp.Policy]:
    """A policy with memory, and a control without, which levels off much sooner."""
    policy = trp.LSTMPolicy.from_env(Memory, previous_action=True, seed=seed)
    trp.PPO(policy).fit(Memory, env_steps=env_steps, seed=seed)
    control = trp.Policy.from_env(Memory, seed=seed)
    trp.PPO(control).fit(Memory, env_steps=env_steps // 10, seed=seed, verbose=0)
    return policy, control


def main(env_steps: int = 2_000_000, seed: int = 0) -> float:
    policy, control = train(env_steps, seed)
    result = trp.evaluate(policy, Memory, seed=seed + 1000)
    print(f"With memory: {result}")
    print(f"Without:     {trp.evaluate(control, Memory, seed=seed + 1000, greedy=False)}")
    return result.mean_return


if __name__ == "__main__":
    main()
