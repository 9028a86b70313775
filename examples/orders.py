"""An action of three parts over two lists: a verb, then a unit that can do it, then a foe in its reach."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import tfrnnpolicy as trp

VERBS, MOST, KINDS = 2, 4, 3


class Orders(gym.Env):
    """Each of 8 steps pays 1/8 for the verb that the signal shows, a veteran, and a foe of the same kind."""

    best_return = 1.0
    observation_space = spaces.Dict(
        signal=spaces.Discrete(VERBS),
        units=spaces.Sequence(spaces.Box(0, 1, (KINDS + 1,)), stack=True),  # the kind, and whether a veteran
        foes=spaces.Sequence(spaces.Box(0, 1, (KINDS,)), stack=True),
    )
    action_space = spaces.Dict(
        verb=spaces.Discrete(VERBS), unit=spaces.Discrete(MOST), target=spaces.Discrete(MOST)
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.deal(), {"action_mask": self.mask}

    def step(self, action):
        verb, unit, target = action["verb"], action["unit"], action["target"]
        if not (self.mask["unit"][verb, unit] and self.mask["target"][unit, target]):
            raise ValueError(f"{action} is illegal.")
        is_right = verb == self.signal and self.veteran[unit] and self.kinds[unit] == self.foe_kinds[target]
        self.steps += 1
        observation = self.deal()
        return observation, is_right / 8, self.steps == 8, False, {"action_mask": self.mask}

    def deal(self):
        """New lists and masks. Some veteran can do either verb, and every unit reaches a foe of its kind."""
        rng = self.np_random
        units, foes = rng.integers(2, MOST + 1, 2)
        self.signal, self.foe_kinds = rng.integers(VERBS), rng.integers(KINDS, size=foes)
        matches, able = rng.integers(foes, size=units), rng.integers(units)
        self.kinds, self.veteran = self.foe_kinds[matches], rng.random(units) < 0.3

        can_do, reaches = np.zeros((VERBS, MOST), bool), np.zeros((MOST, MOST), bool)
        can_do[:, :units] = rng.random((VERBS, units)) < 0.7
        reaches[:units, :foes] = rng.random((units, foes)) < 0.7
        self.veteran[able] = can_do[:, able] = reaches[np.arange(units), matches] = True
        self.mask = {"verb": np.ones(VERBS, bool), "unit": can_do, "target": reaches}

        one_hot = np.eye(KINDS, dtype=np.float32)
        own = np.column_stack([one_hot[self.kinds], self.veteran])
        return {"signal": self.signal, "units": own, "foes": one_hot[self.foe_kinds]}


def make_policy(seed: int) -> trp.Policy:
    head = trp.heads.Conditional(["verb", "unit", "target"], pointers={"unit": "units", "target": "foes"})
    return trp.GRUPolicy.from_env(Orders, action_head=head, units=32, seed=seed)


def main(env_steps: int = 30_000, seed: int = 0) -> float:
    policy = make_policy(seed)
    trp.PPO(policy).fit(Orders, env_steps=env_steps, seed=seed)
    result = trp.evaluate(policy, Orders, seed=seed + 1000)
    print(f"{result} (the best is {Orders.best_return:g})")
    return result.mean_return


if __name__ == "__main__":
    main()
