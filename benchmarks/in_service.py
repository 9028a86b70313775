"""What follows a first policy on a plant: limits, retraining on records, and going on in the env."""

import functools
import sys
import tempfile
import warnings

import harness
import keras
import numpy as np
import plants
from offline import EPISODES, FRESH, true_return

import tfrnnpolicy as trp

STEPS, MOST_CHANGE, ROUNDS = 299_008, 2, 3
FINE_TUNING_STEPS = {trp.PPO: 40_960, trp.SAC: 10_240}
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


def in_service(plant: str, seed: int) -> dict:
    """Learns from the log. Goes on from that policy in the env, and also by retraining on its records."""
    logs = plants.PLANTS[plant][1](seed)
    policy = trp.LSTMPolicy.from_episodes(logs, seed=seed)
    first = from_logs(policy, plant, logs, seed)
    tuned = {kind.__name__: fine_tuned(kind, policy, plant, logs, seed) for kind in FINE_TUNING_STEPS}
    rounds = [first, *retrained(policy, plant, logs, seed)]
    return {
        "return": rounds[-1]["true"],
        "logged_mean": float(logs.returns.mean()),
        "rounds": rounds,
        **tuned,
    }


def from_logs(policy: trp.Policy, plant: str, logs: trp.Episodes, seed: int) -> dict:
    """Trains the policy, and gives its true and its estimated return."""
    with warnings.catch_warnings(action="ignore"):
        trp.IQL(policy).fit(logs, callbacks=[trp.EvaluateOnLogs(logs, seed=seed)], seed=seed, verbose=0)
        found = trp.estimate_return(policy, logs, seed=seed)
    true = true_return(policy, plant, seed)
    holds = bool(found.low <= true <= found.high) if np.isfinite(found.low) else None
    print(f"{plant}, seed {seed}: true return {true:.4g}; {found}", file=sys.stderr, flush=True)
    return {"true": true, "estimate": found.mean_return, "holds": holds}


def retrained(policy: trp.Policy, plant: str, logs: trp.Episodes, seed: int) -> list[dict]:
    """Three times: serves for half as many episodes as the first log has, records them, and trains on."""
    make, served, rounds = plants.PLANTS[plant][0], len(logs) // 2, []
    for number in range(1, 1 + ROUNDS):
        logs = logs + trp.record(policy, make, served, greedy=True, seed=1000 * number + 100_000 * (seed + 1))
        rounds.append(from_logs(policy, plant, logs, seed))
    return rounds


def fine_tuned(kind: type[trp.Learner], first: trp.Policy, plant: str, logs: trp.Episodes, seed: int) -> dict:
    """Goes on in the env from a copy of `first`. Gives each epoch's greedy and training return."""
    with tempfile.TemporaryDirectory() as folder:
        first.save(f"{folder}/policy.keras")
        policy = keras.saving.load_model(f"{folder}/policy.keras")
    greedy = []
    judge = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: greedy.append(true_return(policy, plant, seed))
    )
    make, options = plants.PLANTS[plant][0], {"prefill": logs} if kind is trp.SAC else {}
    history = kind(policy).fit(
        make, FINE_TUNING_STEPS[kind], epochs=10, callbacks=[judge], seed=seed, verbose=0, **options
    )
    return {
        "greedy": greedy,
        "training": [one for one in history.history["episode_return"] if not np.isnan(one)],
    }


if __name__ == "__main__":
    runs = (rate_limit, cost_limit, in_service)
    harness.serve({run.__name__: lambda *words, run=run: run(*words[:-1], int(words[-1])) for run in runs})
