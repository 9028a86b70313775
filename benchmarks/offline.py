"""The runs that learn from the logs of plants.py. Only the final scores use the true env."""

import json
import tempfile
import time
import warnings
from pathlib import Path

import gymnasium as gym
import harness
import keras
import numpy as np
import plants

import tfrnnpolicy as trp
from tfrnnpolicy.offline.estimate import Estimate

EPISODES, FRESH, FRAMES = 100, 10_000, 8


def true_return(policy: trp.Policy, plant: str, seed: int) -> float:
    env, first = plants.PLANTS[plant][0], FRESH + EPISODES * seed
    return trp.evaluate(policy, env, EPISODES, num_envs=EPISODES, seed=first, verbose=0).mean_return


def holds(found: Estimate, true: float) -> bool | None:
    """Whether the estimate's interval holds the true return; None if it is infinite."""
    return bool(found.low <= true <= found.high) if np.isfinite(found.low) else None


def first_policy_file(plant: str, seed: int) -> Path:
    """Where `chosen` leaves its policy, from which the runs of in_service.py go on."""
    return harness.HERE.parent / "build" / "first-policies" / f"{plant}-{seed}.keras"


def trained(kind: type[trp.Learner], logs: trp.Episodes, seed: int, **options: object) -> trp.Policy:
    policy = trp.LSTMPolicy.from_episodes(logs, seed=seed)
    kind(policy).fit(logs, seed=seed, verbose=0, **options)
    return policy


class FittedQ(trp.OffPolicyLearner):
    """Fitted Q evaluation of a policy's greedy actions: the other way to judge it by logs."""

    reads_previous_action = cuts_long_episodes = True
    default_updates = 600

    def __init__(self, policy: trp.Policy):
        super().__init__(policy, discount=0.97, target_rate=0.2, learning_rate=2e-3, scale_rewards=True)
        self.critic = trp.Critic(policy, sees_actions=True)
        self.target = trp.Critic(policy, sees_actions=True)
        self.add_target(self.target, self.critic)

    def compute_losses(self, batch: trp.Batch, outputs: trp.Unrolled) -> trp.Losses:
        value = self.target.values(self.target.features(batch), outputs.distribution.mode()).q
        scaled = {**batch, "rewards": batch["rewards"] * self.reward_scale}
        targets = trp.returns.n_step_returns(scaled, value, self.discount, 1)
        q = self.critic.values(self.critic.features(batch), batch["actions"]).q
        error = trp.losses.squared_error(q, targets)
        return trp.Losses().add("error", error, variables=self.critic.trainable_variables).add("q", value, 0)


def chosen(plant: str, seed: int) -> dict:
    """IQL with `EvaluateOnLogs`, BC on the best quarter, and the estimates of policies from bad to good."""
    logs, judged = plants.PLANTS[plant][1](seed), []
    start = time.process_time()
    env = trp.LearnedEnv(logs, seed=seed)
    model_seconds = time.process_time() - start

    def judge(policy: trp.Policy) -> float:
        with warnings.catch_warnings(action="ignore"):
            found = trp.estimate_return(policy, env)
        true = true_return(policy, plant, seed)
        judged.append({"true": true, "estimate": found.mean_return, "outside": found.outside_data})
        judged[-1]["holds"] = holds(found, true)
        if (plant, seed) == ("room", 0):
            judged[-1]["fitted_q"] = FittedQ(policy).fit(logs, seed=seed, verbose=0).history["q"][-1]
        return true

    policy, snapshots = trp.LSTMPolicy.from_episodes(logs, seed=seed), []

    def keep(epoch: int, _: dict) -> None:
        if epoch in (0, 2, 5, 10, 20):
            snapshots.append(policy.get_weights())

    callbacks = [trp.EvaluateOnLogs(env), keras.callbacks.LambdaCallback(on_epoch_begin=keep)]
    start = time.process_time()
    trp.IQL(policy).fit(logs, callbacks=callbacks, seed=seed, verbose=0)
    results = {"training_seconds": time.process_time() - start, "model_seconds": model_seconds}
    results["return"] = judge(policy)
    first_policy_file(plant, seed).parent.mkdir(parents=True, exist_ok=True)
    policy.save(first_policy_file(plant, seed))
    for weights in snapshots:
        policy.set_weights(weights)
        judge(policy)
    worst, _, _, best = np.array_split(np.argsort(logs.returns), 4)
    judge(trained(trp.BC, logs[worst], seed, epochs=30))
    results["best_quarter"] = judge(trained(trp.BC, logs[best], seed))
    results["logged"] = max(float(logs.returns[skill::4].mean()) for skill in range(4))
    return results | {"logged_mean": float(logs.returns.mean()), "policies": judged}


def other(learner: str, plant: str, seed: int) -> dict:
    """Another learner's defaults, halfway and at the end."""
    logs, returns = plants.PLANTS[plant][1](seed), []

    class Halfway(keras.callbacks.Callback):
        def on_epoch_end(self, epoch: int, logs: dict | None = None) -> None:
            if epoch + 1 in (self.params["epochs"] // 2, self.params["epochs"]):
                returns.append(true_return(self.model.policy, plant, seed))

    trained(trp.presets.LEARNERS[learner], logs, seed, callbacks=[Halfway()])
    return {"halfway": returns[0], "return": returns[1]}


def stacked(observations: np.ndarray) -> np.ndarray:
    """Each of an episode's observations `[T, F]` with those before it, `[T, FRAMES * F]`."""
    rows = np.arange(len(observations))[:, None] - np.arange(FRAMES)[::-1]
    return observations[rows.clip(0)].reshape(len(observations), -1)


def d3rlpy(plant: str, seed: int) -> dict:
    """Its IQL has only continuous actions, so a choice of two is the sign of one."""
    make, log = plants.PLANTS[plant]
    space, episodes = make().action_space, log(seed).to_list()
    is_choice = isinstance(space, gym.spaces.Discrete)
    low, high = (0, 1) if is_choice else (space.low, space.high)

    def joined(name: str) -> np.ndarray:
        return np.concatenate([episode[name] for episode in episodes])

    arrays = {
        "observations": np.concatenate([stacked(e["observations"])[: len(e["rewards"])] for e in episodes]),
        "actions": np.float32(2 * (joined("actions") - low) / (high - low) - 1).reshape(-1, 1),
        "rewards": joined("rewards"),
        "terminals": joined("terminated"),
        "timeouts": joined("truncated") & ~joined("terminated"),
    }
    envs = [gym.wrappers.FrameStackObservation(make(), FRAMES) for _ in range(EPISODES)]
    seen = {env: env.reset(seed=FRESH + EPISODES * seed + number)[0] for number, env in enumerate(envs)}
    total = 0.0
    with tempfile.TemporaryDirectory() as folder, harness.waiting("peers/d3rlpy_iql.py", "d3rlpy") as peer:
        np.savez(f"{folder}/log.npz", **arrays)
        result = peer(f"fit {folder}/log.npz {seed}")
        while seen:
            words = json.dumps([frames.ravel().tolist() for frames in seen.values()], separators=",:")
            for env, action in zip(list(seen), np.float32(peer(f"act {words}")["actions"])):
                action = int(action[0] > 0) if is_choice else low + (action + 1) / 2 * (high - low)
                seen[env], reward, terminated, truncated, _ = env.step(action)
                total += float(reward)
                if terminated or truncated:
                    del seen[env]
    return result | {"return": total / EPISODES}


def obstacle(seed: int) -> dict:
    """BC on demonstrations that pass on either side, with a mixture and with one normal distribution."""
    logs, results = plants.logged(plants.Obstacle, plants.swerve, 200, seed), {}
    for name, head in (("return", trp.heads.Mixture()), ("normal", None)):
        policy = trp.LSTMPolicy.from_episodes(logs, action_head=head, seed=seed)
        trp.BC(policy).fit(logs, seed=seed, verbose=0)
        results[name] = trp.evaluate(policy, plants.Obstacle, 500, seed=FRESH, verbose=0).mean_return
    return results


if __name__ == "__main__":
    runs = (chosen, other, d3rlpy, obstacle)
    harness.serve({run.__name__: lambda *words, run=run: run(*words[:-1], int(words[-1])) for run in runs})
