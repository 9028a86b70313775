"""From a CSV of logged steps to a SavedModel. The log leaves out the velocities that its controller saw."""

import csv
from pathlib import Path

import gymnasium as gym

import tfrnnpolicy as trp

ENV = "tfrnnpolicy/CartPoleNoVelocity-v0"


def write_log(path: Path, episodes: int) -> None:
    """Stands in for your own system: a hand-written controller that sometimes slips."""
    env = gym.make("CartPole-v1")
    with path.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["episode", "x", "angle", "push", "reward", "terminated", "truncated"])
        for episode in range(episodes):
            (state, _), ended = env.reset(seed=episode), False
            while not ended:
                x, velocity, angle, spin = state
                push = int(
                    0.3 * x + 0.6 * velocity + 10 * angle + 2 * spin + env.np_random.normal(0, 0.4) > 0
                )
                state, reward, terminated, truncated, _ = env.step(push)
                table.writerow([episode, x, angle, push, reward, terminated, truncated])
                ended = terminated or truncated


def main(episodes: int = 60, epochs: int = 40, folder: str = "runs/logs") -> float:
    log = Path(folder) / "controller.csv"
    log.parent.mkdir(parents=True, exist_ok=True)
    write_log(log, episodes)

    logs = trp.Episodes.load(log, columns={"observation": ["x", "angle"], "action": "push"})
    print(logs.summary())
    policy = trp.LSTMPolicy.from_episodes(logs, seed=0)
    callbacks = [trp.EvaluateInEnv(ENV)]
    history = trp.BC(policy).fit(
        logs, epochs=epochs, sequence_length=50, burn_in=10, validation_split=0.1, callbacks=callbacks, seed=0
    )
    trp.plot_history(history, log.with_name("learning_curve.png"), title="Cloning a controller")
    result = trp.evaluate(policy.export(log.with_name("saved_model")), ENV, episodes=20, seed=1000)
    print(f"The export gets a {result}")
    return result.mean_return


if __name__ == "__main__":
    main()
