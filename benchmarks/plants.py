"""Tasks for learning from logs: envs, and logs of them by controllers from bad to fair."""

import collections
import functools
from collections.abc import Callable

import gymnasium as gym
import numpy as np

import tfrnnpolicy as trp


class Tanks(gym.Env):
    """A pump with a dead band fills a hidden tank, which drains into the one whose level is to be held."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gym.spaces.Box(0, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.upper, self.lower, self.goal = self.np_random.uniform(0.2, 1.5, 3)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        inflow = 0.22 * max(float(action[0]) - 0.15, 0) ** 1.5
        between, outflow = 0.1 * np.sqrt([self.upper, self.lower])
        self.upper = max(self.upper + inflow - between, 0)
        self.lower = max(self.lower + between - outflow + self.np_random.normal(0, 0.003), 0)
        reward = -abs(self.lower - self.goal)
        self.steps += 1
        if self.steps % 75 == 0:
            self.goal = self.np_random.uniform(0.2, 1.5)
        return self.observe(), reward, False, self.steps == 150, {}

    def observe(self):
        return np.float32([self.np_random.normal(self.lower, 0.003), self.goal])


class Reactor(gym.Env):
    """An exothermic reactor with a feed valve, and a coolant valve that acts three steps late.

    It shows its temperature, the cooling water's and the production, and hides its concentration, its jacket
    and how fouled that is. It produces more when it is hot. `info["cost"]` is 1 above the temperature limit.
    """

    LIMIT = 90.0
    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,))
    action_space = gym.spaces.Box(0, 100, (2,))

    def __init__(self, penalty: float = 0.5):
        self.penalty = penalty

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        starts = self.np_random.uniform([60, 0.5, 12, 0.85], [72, 1.5, 24, 1.15])
        self.heat, self.concentration, self.water, self.conductance = starts
        self.jacket, self.production, self.steps = self.heat - 5, 0.2, 0
        self.pipe = collections.deque([30.0] * 3)
        return self.observe(), {}

    def step(self, action):
        feed, coolant = np.clip(np.asarray(action, float), 0, 100)
        self.pipe.append(coolant)
        cooling = 0.14 * (self.pipe.popleft() / 100) ** 1.5 * (self.jacket - self.water)
        self.production = min(0.15 * np.exp((self.heat - 75) / 22), 0.8) * self.concentration
        self.concentration += 0.014 * feed - self.production - 0.06 * self.concentration
        to_jacket = 0.12 * self.conductance * (self.heat - self.jacket)
        warming = 4.2 * self.production - to_jacket - 0.004 * (self.heat - 25)
        self.heat = min(self.heat + self.np_random.normal(warming, 0.15), 130)
        self.jacket += to_jacket - cooling
        self.water += self.np_random.normal(0, 0.05)
        self.steps += 1
        heat, _, production = seen = self.observe()
        reward = production - 0.003 * coolant - self.penalty * np.clip(heat - self.LIMIT, 0, 10)
        return seen, float(reward), False, self.steps == 120, {"cost": float(self.heat > self.LIMIT)}

    def observe(self):
        return np.float32(self.np_random.normal([self.heat, self.water, self.production], [0.4, 0.1, 0.03]))


class Obstacle(gym.Env):
    """Steer sideways past a disc of radius 0.45, and arrive within 0.2 of the middle to be paid 1."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.side = 0, self.np_random.normal(0, 0.03)
        return np.float32([-1, self.side]), {}

    def step(self, action):
        self.steps += 1
        self.side += self.np_random.normal(0.15 * float(action[0]), 0.005)
        ahead, arrived = self.steps / 10 - 1, self.steps == 20
        ended = arrived or ahead**2 + self.side**2 < 0.45**2
        return np.float32([ahead, self.side]), float(arrived and abs(self.side) < 0.2), bool(ended), False, {}


# Each maps a skill from 0 to 3, an env and a generator to an action. They may look inside the env.


def swing_up(skill, env, rng):
    angle, speed = env.state
    angle = (angle + np.pi) % (2 * np.pi) - np.pi
    energy = speed**2 / 2 + 15 * (np.cos(angle) - 1)
    torque = -8 * angle - 2 * speed if abs(angle) < 0.5 else -np.sign(speed) * np.clip(energy, -2, 2)
    return np.float32(
        [rng.uniform(-2, 2) if rng.random() < (1, 0.8, 0.65, 0.5)[skill] else np.clip(torque, -2, 2)]
    )


def balance(skill, env, rng):
    right = np.dot(env.state, [0.05, 0.1, 1, 0.3]) > 0
    return int(rng.integers(2) if rng.random() < (1, 0.8, 0.65, 0.55)[skill] else right)


def pump(skill, env, rng):
    error = env.goal - env.lower
    wanted = (rng.random(), float(error > 0), 0.55 + 0.3 * error, 0.7 + 0.8 * error)[skill]
    return np.float32([np.clip(rng.normal(wanted, 0.15), 0, 1)])


def run_reactor(skill, env, rng):
    """A timid and a bold PI controller, an on-off controller, and an operator who looks every eight steps."""
    heat = rng.normal(env.heat, 0.4)
    if not env.steps:
        ranges = ([72, 30], [80, 50]) if skill == 0 else ([80, 55], [87, 85])
        env.goal, env.feed = rng.uniform(*ranges)
        env.integral = 0.0
    if skill < 2:
        env.integral = np.clip(env.integral + 0.12 * (heat - env.goal), -30, 40)
        coolant = 25 + 0.45 * env.feed + 3 * (heat - env.goal) + env.integral
        env.valves = rng.normal([env.feed - 4 * max(heat - 88, 0), coolant], 3)
    elif skill == 2:
        env.valves = [env.feed if heat < 88 else 10, 95 if heat > 78 else 15]
    elif env.steps % 8 == 0:
        env.valves = 5 * np.round(rng.normal([55 - 2 * (heat - 80), 55 + 2.5 * (heat - 80)], 16) / 5)
    return np.float32(np.clip(env.valves, 0, 100))


def swerve(side, env, rng):
    goal = 0.6 * (-1) ** side if 3 < env.steps < 13 else 0
    return np.float32([np.clip(rng.normal(np.clip((goal - env.side) * 16 / 3, -0.9, 0.9), 0.03), -1, 1)])


def logged(make: Callable[[], gym.Env], control: Callable, count: int, seed: int) -> trp.Episodes:
    """Episode `i` is played with the skill `i % 4`."""
    env, rng, episodes = make(), np.random.default_rng(seed), []
    for number in range(count):
        seen, steps, ended = [env.reset(seed=seed * count + number)[0]], [], False
        while not ended:
            action = control(number % 4, env.unwrapped, rng)
            observation, reward, terminated, truncated, _ = env.step(action)
            seen.append(observation)
            steps.append((action, reward, terminated, truncated))
            ended = terminated or truncated
        names = ("actions", "rewards", "terminated", "truncated")
        episodes.append({"observations": np.array(seen), **dict(zip(names, map(np.array, zip(*steps))))})
    return trp.Episodes.from_list(
        episodes, observation_space=env.observation_space, action_space=env.action_space
    )


def room_log(seed: int) -> trp.Episodes:
    """An episode for each day."""
    return trp.Episodes.load(
        trp.envs.HeatedRoom.history(seed=seed),
        columns={"observation": ["room", "set point", "outside"], "action": "valve"},
        reward=lambda step, following: -abs(following["room"] - step["set point"]) - 0.002 * step["valve"],
        missing="previous",
        time_limit=288,
    )


PENDULUM, CARTPOLE = (
    functools.partial(gym.make, f"tfrnnpolicy/{name}NoVelocity-v0") for name in ("Pendulum", "CartPole")
)
# name: (the env, its log by seed)
PLANTS = {
    "room": (trp.envs.HeatedRoom, room_log),
    "pendulum": (PENDULUM, functools.partial(logged, PENDULUM, swing_up, 200)),
    "cartpole": (CARTPOLE, functools.partial(logged, CARTPOLE, balance, 300)),
    "tanks": (Tanks, functools.partial(logged, Tanks, pump, 200)),
    "reactor": (Reactor, functools.partial(logged, Reactor, run_reactor, 160)),
}
