"""Self-play and memory on PettingZoo's own games, and what an opposing policy costs.

Run `python benchmarks/games.py [tictactoe] [pursuit] [speed]`; by default all three. Each part's result goes
to `results/games_<part>.json`. Each learning part makes six runs of about a minute; `speed` takes one or two.
"""

import functools
import json
import statistics
import sys
import time

import gymnasium as gym
import harness
import keras
import numpy as np
import pettingzoo
from pettingzoo.utils import BaseWrapper

import tfrnnpolicy as trp

SEEDS = (0, 1, 2)  # settings were chosen on others
# Four pursuers search the default map for evaders that stand still, and see only the cells next to them.
PURSUIT = {
    "n_pursuers": 4,
    "obs_range": 3,
    "max_cycles": 40,
    "freeze_evaders": True,
    "center_box_size": (0, 0),
    "surround": False,
    "n_catch": 1,
    "shared_reward": False,
    "catch_reward": 1,
    "tag_reward": 0,
    "urgency_reward": 0,
}
SPEED_ROUNDS, SPEED_STEPS = 3, 4096


class Refereed(BaseWrapper):
    """Tic-tac-toe that counts the moves onto a square that is taken."""

    illegal_moves = 0

    def __init__(self):
        super().__init__(pettingzoo.make("aec", "classic/tictactoe-v3"))
        self.squares = set()

    def reset(self, seed=None, options=None):
        self.squares.clear()
        super().reset(seed, options)

    def step(self, action):
        Refereed.illegal_moves += action is not None and action in self.squares
        self.squares.add(action)
        super().step(action)


def self_play(way: str, seed: int) -> dict:
    began, Refereed.illegal_moves = time.process_time(), 0
    policy = trp.Policy.from_env(Refereed, units=128, seed=seed)
    env = Refereed if way == "shared" else trp.Versus(Refereed, trp.Snapshots(policy))
    learner = trp.PPO(policy, rollout_length=64, entropy_weight=0.2)
    learner.fit(env, 200_000 if way == "shared" else 150_000, num_envs=32, seed=seed, verbose=0)
    seconds = time.process_time() - began
    found = trp.evaluate(policy, Refereed, 4000, opponent="random", seed=seed + 1000)
    shares = {
        f"{agent} {name}": getattr(part, name) / len(part.returns)
        for agent, part in found.by_agent.items()
        for name in ("wins", "losses")
    }
    return {**shares, "illegal_moves": Refereed.illegal_moves, "cpu_seconds": seconds}


def search(core: str, seed: int) -> dict:
    began = time.process_time()
    make = functools.partial(pettingzoo.make, "parallel", "sisl/pursuit-v6", **PURSUIT)
    policy = (trp.LSTMPolicy if core == "lstm" else trp.Policy).from_env(make, seed=seed)
    trp.PPO(policy, rollout_length=40).fit(make, 80_000, num_envs=8, seed=seed, verbose=0)
    seconds = time.process_time() - began
    returns = {
        name: trp.evaluate(policy, make, 160, seed=seed + 1000, greedy=greedy).mean_return
        for name, greedy in (("greedy", True), ("sampling", False))
    }
    return {**returns, "cpu_seconds": seconds}


def over_seeds(run, variants: list[str]) -> dict:
    result = {}
    for variant in variants:
        runs = []
        for seed in SEEDS:
            runs.append(run(variant, seed))
            print(variant, seed, runs[-1], file=sys.stderr, flush=True)
        median = {name: statistics.median(one[name] for one in runs) for name in runs[0]}
        result[variant] = {"median": median, "runs": runs}
    return result


def scripted(observation, action_mask):
    return 0 if action_mask is None else int(np.argmax(action_mask))


class Solo(gym.Env):
    """A two-player game as a single-agent env, with the scripted opponent inside it."""

    def __init__(self, make):
        self.game = make()
        self.agent = self.game.possible_agents[0]
        self.observation_space = self.game.observation_space(self.agent)
        self.action_space = self.game.action_space(self.agent)

    def reset(self, *, seed=None, options=None):
        self.game.reset(seed=seed)
        return self.own_turn()[0], {}

    def step(self, action):
        self.game.step(action)
        return self.own_turn()

    def own_turn(self):
        while self.game.agent_selection != self.agent:
            seen, _, terminated, truncated, _ = self.game.last()
            mask = seen["action_mask"] if isinstance(seen, dict) else None
            self.game.step(None if terminated or truncated else scripted(seen, mask))
        return self.game.last()


class Stopwatch(keras.callbacks.Callback):
    """Env steps for each second of CPU time, from the end of the first epoch, which compiles."""

    def on_epoch_end(self, epoch, logs):
        now = np.array([logs["env_steps"], time.process_time()])
        if not epoch:
            self.start = now
        else:
            steps, seconds = now - self.start
            self.rate = steps / seconds


def speed_on(game: str) -> dict:
    """PPO's and the LSTM's defaults. The set-ups take turns, and each figure is a median over the rounds."""
    make = functools.partial(pettingzoo.make, "aec", game)
    policy = trp.LSTMPolicy.from_env(make, seed=0)
    learner = trp.PPO(
        policy, learning_rate=1e-7, target_kl=None
    )  # so that every set-up meets the same policy
    envs = {
        "scripted_inside": functools.partial(Solo, make),
        "scripted": trp.Versus(make, scripted),
        "snapshots": trp.Versus(make, trp.Snapshots(policy, every=2048)),
    }
    rates = {name: [] for name in envs}
    for seed in range(SPEED_ROUNDS):
        for name, env in envs.items():
            watch = Stopwatch()
            learner.fit(env, 2048 + SPEED_STEPS, epochs=3, callbacks=[watch], seed=seed, verbose=0)
            rates[name].append(watch.rate)
    shares = {
        f"share_of_{name}": statistics.median(np.divide(rates["snapshots"], rates[name]).tolist())
        for name in ("scripted", "scripted_inside")
    }
    return {name: statistics.median(found) for name, found in rates.items()} | shares


PARTS = {
    "tictactoe": lambda: over_seeds(self_play, ["shared", "snapshots"]),
    "pursuit": lambda: over_seeds(search, ["lstm", "none"]),
    "speed": lambda: {game: speed_on(game) for game in ("classic/tictactoe-v3", "classic/rps-v2")},
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(PARTS):
        sys.exit(f"Expected some of {', '.join(PARTS)}; got {', '.join(unknown)}.")
    for part in sys.argv[1:] or PARTS:
        result = PARTS[part]()
        harness.save(f"games_{part}", result)
        print(part, json.dumps(harness.rounded(result)))
