"""What follows a first policy on a plant: limits, retraining on records, and going on in the env."""

import functools
import tempfile
import warnings

import harness
import keras
import numpy as np
import plants
from offline import EPISODES, FRESH, chosen, first_policy_file, holds, true_return

import tfrnnpolicy as trp

STEPS, MOST_CHANGE, ROUNDS = 299_008, 2, 3
FINE_TUNING_STEPS = {"ppo": 40_960, "sac": 10_240}
# Faults of the observation: a dead thermocouple, Fahrenheit for Celsius, and two columns swapped.
FAULTS = {
    "none": lambda seen: seen,
    "dead": lambda seen: seen * [0, 1, 1],
    "units": lambda seen: seen * [1.8, 1, 1] + [32, 0, 0],
    "swapped": lambda seen: seen[:, [1, 0, 2]],
}


def rate_limit(seed: int) -> dict:
    """PPO under `max_action_change`: the largest move of its export, and what that finds unfamiliar."""
    policy = trp.LSTMPolicy.from_env(plants.Reactor, max_action_change=MOST_CHANGE, seed=seed)
    trp.PPO(policy).fit(plants.Reactor, STEPS, seed=seed, verbose=0)
    with tempfile.TemporaryDirectory() as folder:
        path = policy.export(f"{folder}/export", "onnx")
        played = trp.record(path, plants.Reactor, EPISODES, seed=FRESH + EPISODES * seed, greedy=True)
        shares = unfamiliar_shares(trp.Actor(path), played)
    moves = [np.abs(np.diff(one["actions"].astype(float), axis=0)).max() for one in played.to_list()]
    return {"return": float(played.returns.mean()), "largest_move": float(max(moves)), "unfamiliar": shares}


def unfamiliar_shares(actor: trp.Actor, episodes: trp.Episodes) -> dict[str, float]:
    seen = np.concatenate([one["observations"] for one in episodes.to_list()])
    states = actor.initial_state(len(seen))
    return {name: float(actor.act(fault(seen), states).unfamiliar.mean()) for name, fault in FAULTS.items()}


def cost_limit(seed: int) -> dict:
    """PPO with no penalty in the reward, and a limit of one step an episode above the temperature limit."""
    make = functools.partial(plants.Reactor, penalty=0)
    policy = trp.LSTMPolicy.from_env(make, seed=seed)
    history = trp.PPO(policy, cost_limit=1).fit(make, STEPS, seed=seed, verbose=0).history
    env, actor, totals = make(), trp.Actor(policy), np.zeros((5 * EPISODES, 2))
    for number, total in enumerate(totals):
        seen, ended = env.reset(seed=FRESH + len(totals) * seed + number)[0], False
        actor.reset()
        while not ended:
            seen, reward, _, ended, info = env.step(actor(seen))
            total += reward, info["cost"]
    mean_return, cost = totals.mean(0).tolist()
    return {"return": mean_return, "cost": cost, "training_costs": history["episode_cost"]}


def first_policy(plant: str, seed: int) -> trp.Policy:
    if not first_policy_file(plant, seed).exists():
        chosen(plant, seed)
    return keras.saving.load_model(first_policy_file(plant, seed))


def retraining(plant: str, seed: int) -> dict:
    """Three times: serves for half as many episodes as the first log has, records them, and trains on."""
    (make, make_log), policy = plants.PLANTS[plant], first_policy(plant, seed)
    logs, start, rounds = make_log(seed), true_return(policy, plant, seed), []
    served, logged_mean = len(logs) // 2, float(logs.returns.mean())
    for number in range(1, 1 + ROUNDS):
        logs = logs + trp.record(policy, make, served, greedy=True, seed=1000 * number + 100_000 * (seed + 1))
        with warnings.catch_warnings(action="ignore"):
            trp.IQL(policy).fit(logs, callbacks=[trp.EvaluateOnLogs(logs, seed=seed)], seed=seed, verbose=0)
            found = trp.estimate_return(policy, logs, seed=seed)
        true = true_return(policy, plant, seed)
        rounds.append({"true": true, "estimate": found.mean_return, "holds": holds(found, true)})
    return {"return": rounds[-1]["true"], "start": start, "logged_mean": logged_mean, "rounds": rounds}


def fine_tuning(learner: str, plant: str, seed: int) -> dict:
    """Goes on in the env. Gives each epoch's greedy return, and that of its training episodes."""
    (make, make_log), policy = plants.PLANTS[plant], first_policy(plant, seed)
    logs, start, greedy = make_log(seed), true_return(policy, plant, seed), []
    judge = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: greedy.append(true_return(policy, plant, seed))
    )
    options = {"prefill": logs} if learner == "sac" else {}
    history = trp.presets.LEARNERS[learner](policy).fit(
        make, FINE_TUNING_STEPS[learner], epochs=10, callbacks=[judge], seed=seed, verbose=0, **options
    )
    return {
        "return": greedy[-1],
        "start": start,
        "logged_mean": float(logs.returns.mean()),
        "greedy": greedy,
        "training": [one for one in history.history["episode_return"] if not np.isnan(one)],
    }


if __name__ == "__main__":
    runs = (rate_limit, cost_limit, retraining, fine_tuning)
    harness.serve({run.__name__: lambda *words, run=run: run(*words[:-1], int(words[-1])) for run in runs})
