"""Games with PettingZoo's API whose guests come, wait and go at random, and which keep their own books."""

import dataclasses

import numpy as np
from gymnasium import spaces


@dataclasses.dataclass
class Stay:
    """One agent's episode. A reward goes to its last action, or else to its first."""

    agent: str
    game: int
    observations: list = dataclasses.field(default_factory=list)
    masks: list = dataclasses.field(default_factory=list)
    actions: list = dataclasses.field(default_factory=list)
    rewards: list = dataclasses.field(default_factory=list)
    total: float = 0.0
    end: str | None = None
    final: np.ndarray | None = None


class Inn:
    """Every observation is different. An illegal action, or one out of turn, fails an assertion."""

    possible_agents = ("ann", "bob", "cy")
    state_space = spaces.Box(0, np.inf, (1,))

    def __init__(self, books=None):
        self.stays, self.games = [], 0
        if books is not None:
            books.append(self.stays)

    def observation_space(self, agent):
        return spaces.Box(-np.inf, np.inf, (2,))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def state(self):
        return np.float32([self.moves])

    def close(self):
        pass

    def open(self, seed):
        if seed is not None or not self.games:
            self.rng = np.random.default_rng(seed)
            self.stays.clear()
        self.games += 1
        self.moves, self.guests, self.views = 0, {}, {}
        self.agents = []
        for agent in self.possible_agents[:2]:
            self.join(agent)

    def join(self, agent):
        self.guests[agent] = Stay(agent, self.games)
        self.stays.append(self.guests[agent])
        self.agents.append(agent)

    def show(self, agent):
        mask = np.int8(np.arange(3) != self.rng.integers(3))
        self.views[agent] = (
            self.rng.normal(size=2).astype("float32"),
            {"action_mask": mask, "moves": self.moves},
        )
        return self.views[agent]

    def play(self, actions, may_vanish):
        """Returns the rewards, and how each episode that ends does so."""
        for agent, action in actions.items():
            stay, (observation, info) = self.guests[agent], self.views.pop(agent)
            assert info["action_mask"][action] and stay.end is None
            stay.observations.append(observation)
            stay.masks.append(info["action_mask"])
            stay.actions.append(int(action))
            stay.rewards.append(0.0 if stay.rewards else stay.total)
        self.moves += 1
        ends = {}
        for agent in self.agents:
            if self.moves >= 9 or self.rng.random() < 0.12:
                ends[agent] = self.rng.choice(
                    ["terminated", "truncated", "vanished"][: 2 + (agent in may_vanish)]
                )
        for agent in self.possible_agents:
            if agent not in self.agents and len(ends) < len(self.agents) and self.rng.random() < 0.3:
                self.join(agent)
        rewards = {
            agent: int(self.rng.integers(-3, 4)) for agent in self.agents if ends.get(agent) != "vanished"
        }
        for agent, reward in rewards.items():
            self.guests[agent].total += reward
            if self.guests[agent].rewards:
                self.guests[agent].rewards[-1] += reward
        for agent, end in ends.items():
            self.guests[agent].end = "truncated" if end == "truncated" else "terminated"
            if end == "vanished":
                self.agents.remove(agent)
            else:
                self.guests[agent].final = self.show(agent)[0]
        return rewards, {agent: end for agent, end in ends.items() if end != "vanished"}


class ParallelInn(Inn):
    def reset(self, seed=None, options=None):
        self.open(seed)
        return self.observe(self.agents, [])

    def step(self, actions):
        assert set(actions) == set(self.agents)
        rewards, ends = self.play(actions, may_vanish=self.agents[:])
        self.agents = [agent for agent in self.agents if agent not in ends]
        observations, infos = self.observe(self.agents, ends)
        flags = ({agent: ends.get(agent) == end for agent in rewards} for end in ("terminated", "truncated"))
        return observations, rewards, *flags, infos

    def observe(self, staying, leaving):
        views = {agent: self.show(agent) for agent in staying} | {
            agent: self.views[agent] for agent in leaving
        }
        return tuple({agent: view[part] for agent, view in views.items()} for part in (0, 1))


class TurnInn(Inn):
    def agent_iter(self):
        while self.agents:
            yield self.agent_selection

    def reset(self, seed=None, options=None):
        self.open(seed)
        self.owed, self.ends = {}, {}
        self.select()

    def last(self, observe=True):
        agent = self.agent_selection
        observation, info = self.views[agent]
        end = self.ends.get(agent)
        return observation, self.owed.get(agent, 0), end == "terminated", end == "truncated", info

    def step(self, action):
        agent = self.agent_selection
        self.owed.pop(agent, None)
        if self.ends.pop(agent, None):
            assert action is None
            self.agents.remove(agent)
        else:
            rewards, self.ends = self.play({agent: action}, may_vanish=[agent])
            self.owed = {guest: self.owed.get(guest, 0) + reward for guest, reward in rewards.items()}
        self.select()

    def select(self):
        if self.ends:
            self.agent_selection = next(iter(self.ends))
        elif self.agents:
            self.agent_selection = self.agents[self.rng.integers(len(self.agents))]
            self.show(self.agent_selection)
