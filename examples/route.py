"""Finding the way in a graph. Pointing at a node carries over to larger graphs."""

import functools

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import tfrnnpolicy as trp

HOPS = 3


class Route(gym.Env):
    """Each episode brings a new graph, a ring with shortcuts, and pays 1 for reaching the goal in 3 hops.

    No shorter way exists. A node shows only whether the walker is on it and whether it is the goal.
    """

    best_return = 1.0
    observation_space = spaces.Graph(spaces.Box(0, 1, (2,)), edge_space=None)

    def __init__(self, nodes=16):
        self.nodes = nodes
        self.action_space = spaces.Discrete(nodes)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        far = []
        while not len(far):
            far = self.draw_graph()
        self.here, self.steps = self.np_random.choice(far), 0
        return self.observe()

    def step(self, action):
        if not self.joined[self.here, action]:
            raise ValueError(f"Node {action} is no neighbour of node {self.here}.")
        self.here = action
        self.steps += 1
        observation, info = self.observe()
        return observation, float(self.here == self.goal), self.steps == HOPS, False, info

    def draw_graph(self):
        """Sets the edges and the goal, and returns the nodes that are exactly `HOPS` away from it."""
        ring, ends = (self.np_random.permutation(self.nodes) for _ in range(2))
        self.links = np.concatenate([np.column_stack([ring, np.roll(ring, 1)]), ends.reshape(-1, 2)])
        self.joined = np.zeros((self.nodes, self.nodes), bool)
        self.joined[*self.links.T] = True
        self.joined |= self.joined.T
        self.goal = ring[0]
        near = np.arange(self.nodes) == self.goal
        for _ in range(HOPS - 1):
            near |= self.joined @ near
        return np.flatnonzero(self.joined @ near & ~near)

    def observe(self):
        nodes = np.zeros((self.nodes, 2), np.float32)
        nodes[self.here, 0] = nodes[self.goal, 1] = 1
        return spaces.GraphInstance(nodes, None, self.links), {"action_mask": self.joined[self.here]}


def make_policy(seed: int, env=Route) -> trp.Policy:
    return trp.GRUPolicy.from_env(env, pointer="", units=32, seed=seed)


def main(env_steps: int = 30_000, seed: int = 0) -> float:
    policy = make_policy(seed)
    trp.PPO(policy).fit(Route, env_steps=env_steps, seed=seed)
    for nodes in (16, 32):
        result = trp.evaluate(policy, functools.partial(Route, nodes), seed=seed + 1000)
        print(f"{nodes} nodes: {result} (the best is {Route.best_return:g})")
    return result.mean_return


if __name__ == "__main__":
    main()
