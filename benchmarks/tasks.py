"""The learning runs. Each maps a seed to its figures; `return` is greedy, over 100 fresh episodes."""

import contextlib
import dataclasses
import functools
import importlib
import io
import os
import sys
from pathlib import Path

import gymnasium as gym
import harness
import numpy as np

import tfrnnpolicy as trp
from tfrnnpolicy.presets import Preset

DISPATCH = "tfrnnpolicy/Dispatch-v0"
# Far from the seeds that training gives its envs by chance or tuning has used.
FRESH = 10_000


def score(policy: trp.Policy, env: object, seed: int) -> float:
    return trp.evaluate(policy, env, episodes=100, seed=FRESH + 100 * seed).mean_return


def trained(preset: Preset, seed: int, **others: object) -> dict:
    """A preset's result and curve. `others` are more envs to score the policy on."""
    policy, history = preset.train(seed=seed, verbose=0)
    logs = history.history
    scores = {name: score(policy, env, seed) for name, env in {"return": preset.env, **others}.items()}
    curve = {"env_steps": logs["env_steps"], "curve": logs["episode_return"]}
    return {**scores, "best_epoch": float(np.nanmax(logs["episode_return"])), **curve}


def named(name: str, seed: int) -> dict:
    return trained(trp.presets.get(name), seed)


def control(name: str, seed: int) -> dict:
    """The preset's learner without a memory or a previous action, on a short budget."""
    preset = trp.presets.get(name)
    short = {**preset.fit_options, "env_steps": min(preset.fit_options["env_steps"], 100_000)}
    return trained(dataclasses.replace(preset, core="none", policy_options={}, fit_options=short), seed)


def maze(cells: str, seed: int) -> dict:
    """PPO and a GRU on a long T-maze, for 10,000 episodes or 10M steps. An episode is one rollout."""
    length, env = int(cells), f"TMaze{cells}-v0"
    gym.register(env, trp.envs.TMaze, kwargs={"length": length})
    # An episode must get through every cell without a slip, so exploration thins out with the length.
    exploring = {"entropy_weight": 0, "barrier_weight": 0.25 / length}
    rollouts = min(10_000, 10_000_000 // (length + 1)) // 16
    settings = Preset(
        env,
        "gru",
        # About half of the units then outlast the corridor. The previous action shows the critic a slip.
        policy_options={"units": 32, "horizon": 100 * length, "previous_action": True},
        learner_options={"rollout_length": length + 1, "update_epochs": 2, **exploring},
        fit_options={"env_steps": rollouts * 16 * (length + 1), "num_envs": 16, "batch_size": 2},
    )
    return trained(settings, seed)


def defaults(env: str, core: str, env_steps: str, seed: int) -> dict:
    return trained(Preset(env, core, fit_options={"env_steps": int(env_steps)}), seed)


def by_default(task: str, core: str, env_steps: str, seed: int) -> dict:
    """A POPGym task with every default, and the previous action as an input."""
    options = {"policy_options": {"previous_action": True}, "fit_options": {"env_steps": int(env_steps)}}
    return trained(Preset(f"popgym-{task}-v0", core, **options), seed)


def cloned_maze(core: str, seed: int) -> dict:
    """BC on T-mazes of lengths up to 100, and its share of right turns at 10,000."""
    rng, episodes = np.random.default_rng(seed), []
    for number, length in enumerate(rng.integers(1, 101, 512).tolist()):
        env, steps, ended = trp.envs.TMaze(length), [], False
        seen = first = env.reset(seed=512 * seed + number)[0]
        while not ended:
            action = 0 if not seen[0] else 1 if first[1] > 0 else 3
            following, reward, ended, _, _ = env.step(action)
            steps.append((seen, action, reward, ended))
            seen = following
        episodes.append(dict(zip(("obs", "action", "reward", "done"), map(np.array, zip(*steps)))))
    logs = trp.Episodes.from_list(episodes, action_space=env.action_space)
    policy = trp.presets.CORES[core].from_episodes(logs, normalize_observations=False, seed=seed)
    trp.BC(policy).fit(logs, seed=seed, verbose=0)
    scores = {
        n: trp.evaluate(policy, functools.partial(trp.envs.TMaze, n), 100, num_envs=100, seed=FRESH)
        for n in (100, 10_000)
    }
    return {"return": scores[10_000].mean_return, "at_100": scores[100].mean_return}


def dispatch(core: str, seed: int) -> dict:
    preset = Preset(DISPATCH, core, policy_options={"pointer": "jobs"}, fit_options={"env_steps": 60_000})
    return trained(preset, seed, sixteen_jobs=functools.partial(gym.make, DISPATCH, max_jobs=16))


def steps_to_goal(env: str, goal: str, env_steps: str, mode: str, seed: int) -> dict:
    """Env steps until the default PPO's greedy episodes reach a return, with `mode` "overlap" or "plain"."""
    policy = trp.LSTMPolicy.from_env(env, pointer="jobs" if env == DISPATCH else None, seed=seed)
    test, steps = trp.EvaluateInEnv(env, 20, stop_at=float(goal), seed=FRESH), int(env_steps)
    learner = trp.PPO(policy, overlap=mode == "overlap")
    history = learner.fit(env, steps, epochs=steps // 4096, callbacks=[test], seed=seed, verbose=0).history
    reached = history["env_steps"][-1] if test.best_return >= float(goal) else float("nan")
    return {"return": test.best_return, "steps_to_goal": reached}


def example_module(name: str):
    sys.path.insert(0, str(harness.HERE.parent / "examples"))
    return importlib.import_module(name)


def example(name: str, seed: int) -> dict:
    with contextlib.redirect_stdout(io.StringIO()):
        return {"return": example_module(name).main(seed=seed)}


def minigrid(seed: int) -> dict:
    """The example's policy, and its memoryless control, which does better when it samples."""
    script = example_module("minigrid_memory")
    with contextlib.redirect_stdout(io.StringIO()):
        policy, control = script.train(2_000_000, seed)
    without = trp.evaluate(control, script.Memory, seed=FRESH + 100 * seed, greedy=False)
    return {"return": score(policy, script.Memory, seed), "control": without.mean_return}


def expert(learner: str, file: str, env: str, seed: int) -> dict:
    """Default settings on one of Stable Baselines' expert logs."""
    logs = trp.Episodes.load(Path(os.environ["EXPERT_LOGS"]) / file)
    policy = trp.LSTMPolicy.from_episodes(logs, seed=seed)
    trp.presets.LEARNERS[learner](policy).fit(logs, seed=seed, verbose=0)
    return {"return": score(policy, env, seed)}


def mixed_logs(seed: int) -> dict:
    """BC and MARWIL on RecallCue logs: a fifth are right, the rest of a random player with a favourite."""
    make = functools.partial(gym.make, "tfrnnpolicy/RecallCue-v0", cues=4)
    env, rng, rows = make(), np.random.default_rng(seed), []
    for episode in range(1500):
        (seen, _), ended = env.reset(seed=1500 * seed + episode), False
        cue = int(seen[:4].argmax())
        while not ended:
            # With even odds the mixture's likeliest action would be the right one, and BC would be perfect.
            action = cue if episode % 5 == 0 else rng.choice(4, p=[0.55, 0.15, 0.15, 0.15])
            following, reward, ended, _, _ = env.step(action)
            rows.append((seen, action, reward, ended))
            seen = following
    logs, results = trp.Episodes.from_arrays(*map(np.array, zip(*rows))), {}
    for name, learner in (("bc", trp.BC), ("return", trp.MARWIL)):
        policy = trp.LSTMPolicy.from_episodes(logs, seed=seed)
        learner(policy).fit(logs, epochs=20, seed=seed, verbose=0)
        results[name] = score(policy, make, seed)
    return results


def head_start(seed: int) -> dict:
    """PPO from a clone of half-right logs, and from scratch: env steps until greedy episodes average 0.95."""
    script = example_module("bc_then_ppo")
    env, logs = script.make_env, script.operator_logs(500, seed)
    cloned = trp.LSTMPolicy.from_episodes(logs, seed=seed)
    trp.BC(cloned).fit(logs, epochs=15, seed=seed, verbose=0)
    results = {"clone": trp.evaluate(cloned, env, 60, seed=0).mean_return}
    for name, policy in (("from_clone", cloned), ("from_scratch", trp.LSTMPolicy.from_env(env, seed=seed))):
        test = trp.EvaluateInEnv(env, 60, stop_at=0.95)
        history = trp.PPO(policy).fit(env, 204_800, epochs=50, callbacks=[test], seed=seed, verbose=0).history
        results[name] = history["env_steps"][-1] if test.best_return >= 0.95 else float("nan")
        results[f"{name}_curve"] = history["eval_return"]
    return {**results, "lowest": min(results["from_clone_curve"]), "return": score(cloned, env, seed)}


if __name__ == "__main__":
    runs = (
        named,
        control,
        maze,
        cloned_maze,
        defaults,
        by_default,
        dispatch,
        steps_to_goal,
        example,
        minigrid,
        expert,
        mixed_logs,
        head_start,
    )
    harness.serve({run.__name__: lambda *words, run=run: run(*words[:-1], int(words[-1])) for run in runs})
