"""Self-play on PettingZoo's tic-tac-toe, against a pool of the policy's earlier weights."""

import functools

import pettingzoo

import tfrnnpolicy as trp

make_game = functools.partial(pettingzoo.make, "aec", "classic/tictactoe-v3")


def main(env_steps: int = 150_000, seed: int = 0) -> float:
    policy = trp.Policy.from_env(make_game, units=128, seed=seed)  # the board shows everything
    # Strong exploration keeps the policy meeting the positions that only a poor player gets into.
    learner = trp.PPO(policy, rollout_length=64, entropy_weight=0.2)
    learner.fit(trp.Versus(make_game, trp.Snapshots(policy)), env_steps, num_envs=32, seed=seed)
    result = trp.evaluate(policy, trp.Versus(make_game, "random"), episodes=1000, seed=seed + 1000)
    print(f"Against a random player: {result}")
    return result.mean_return


if __name__ == "__main__":
    main()
