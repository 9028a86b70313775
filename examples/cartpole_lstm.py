"""The demo: an LSTM balances CartPole without seeing velocities, is exported, and plays from the export."""

from pathlib import Path

import tfrnnpolicy as trp

ENV = "tfrnnpolicy/CartPoleNoVelocity-v0"


def main(env_steps: int = 200_000, folder: str = "runs/demo") -> float:
    policy = trp.LSTMPolicy.from_env(ENV, seed=0)
    policy.summary()
    history = trp.PPO(policy).fit(ENV, env_steps=env_steps, seed=0)

    curve = Path(folder) / "learning_curve.png"
    trp.plot_history(history, curve, title="CartPole without velocities: LSTM, PPO")
    exported = policy.export(Path(folder) / "saved_model")
    result = trp.evaluate(exported, ENV, episodes=20, seed=1)
    print(f"Learning curve: {curve}\nSavedModel: {exported}\nReloaded, it gets a {result} (the best is 500).")
    return result.mean_return


if __name__ == "__main__":
    main()
