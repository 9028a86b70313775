"""A search over PPO's settings with Optuna, checked against the defaults on new seeds. Needs `optuna`."""

import keras
import optuna

import tfrnnpolicy as trp

ENV = "tfrnnpolicy/PendulumNoVelocity-v0"


def train(settings: dict[str, float], env_steps: int, seed: int) -> tuple[float, keras.callbacks.History]:
    """One run's greedy return, and its history. Runs that differ only in numbers share one compilation."""
    policy = trp.LSTMPolicy.from_env(ENV, seed=seed)
    history = trp.PPO(policy, **settings).fit(ENV, env_steps, seed=seed, verbose=0)
    return trp.evaluate(policy, ENV, episodes=40, seed=10_000).mean_return, history


def main(env_steps: int = 100_000, trials: int = 12, seeds: int = 3) -> float:
    def objective(trial: optuna.Trial) -> float:
        trial.suggest_float("learning_rate", 1e-3, 2e-2, log=True)
        trial.suggest_float("discount", 0.9, 0.995)
        return train(trial.params, env_steps, seed=100 + trial.number)[0]

    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))
    study.optimize(objective, n_trials=trials)
    print("Best settings:", study.best_params)

    # The best trial was partly lucky, so its settings are judged on seeds that the search did not use.
    groups = {}
    for label, settings in {"defaults": {}, "best of the search": study.best_params}.items():
        returns, groups[label] = zip(*(train(settings, env_steps, seed) for seed in range(seeds)))
        print(f"{label}: greedy returns {[round(value) for value in returns]}")
    trp.plot_history(groups, "runs/optuna_search.png", title=ENV)
    return sum(returns) / seeds


if __name__ == "__main__":
    main()
