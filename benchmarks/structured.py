"""Conditional actions and graphs: what the two examples learn, and what a graph's edges cost.

python benchmarks/structured.py [learning] [edges]
"""

import functools
import gc
import runpy
import statistics
import sys
import time

import gymnasium as gym
import harness
import numpy as np
import tensorflow as tf

import tfrnnpolicy as trp

SEEDS = (0, 1, 2)
EPISODES = 500
ORDERS, ROUTE = (
    runpy.run_path(str(harness.HERE.parent / "examples" / f"{n}.py")) for n in ("orders", "route")
)


def nodes_as_a_set(nodes: int = 16) -> gym.Env:
    """The control: the same nodes and masks without the edges, so that the policy has a set encoder."""
    env = ROUTE["Route"](nodes)
    space = gym.spaces.Sequence(env.observation_space.node_space, stack=True)
    return gym.wrappers.TransformObservation(env, lambda graph: graph.nodes, space)


# For each run: its policy by seed, its env, its env steps, and the larger envs that it is judged in too.
RUNS = {
    "orders": (ORDERS["make_policy"], ORDERS["Orders"], 30_000, {}),
    "route": (
        ROUTE["make_policy"],
        ROUTE["Route"],
        20_000,
        {"32_nodes": functools.partial(ROUTE["Route"], 32)},
    ),
    "route_as_a_set": (
        functools.partial(ROUTE["make_policy"], env=nodes_as_a_set),
        nodes_as_a_set,
        20_000,
        {},
    ),
}


def learn(name: str, seed: int) -> dict:
    """Mean returns: of sampling from the untrained policy, and of the trained one's greedy play."""
    make_policy, env, env_steps, larger = RUNS[name]
    play = functools.partial(trp.evaluate, episodes=EPISODES, seed=10_000 + seed, num_envs=16)
    policy = make_policy(seed)
    result = {"untrained": play(policy, env, greedy=False).mean_return}
    start = time.process_time()
    trp.PPO(policy).fit(env, env_steps=env_steps, seed=seed, verbose=0)
    result["cpu_seconds"] = time.process_time() - start
    result |= {key: play(policy, one).mean_return for key, one in {"trained": env, **larger}.items()}
    print(name, seed, harness.rounded(result), flush=True)
    return {"seed": seed, "env_steps": env_steps, **result}


def learning() -> dict:
    return {name: [learn(name, seed) for seed in SEEDS] for name in RUNS}


def graphs(nodes: int, edges: int, shape: tuple[int, int] = (2, 4)) -> dict:
    """A batch of random graphs, in arrays that are exactly as wide as they need to be."""
    rng = np.random.default_rng(0)
    arrays = {
        "nodes": rng.normal(size=(*shape, nodes, 4)).astype("float32"),
        "edges": rng.normal(size=(*shape, edges, 4)).astype("float32"),
        "edge_links": rng.integers(nodes, size=(*shape, edges, 2), dtype="int32"),
    }
    return {key: trp.Padded(tf.constant(x), tf.fill(shape, x.shape[2])) for key, x in arrays.items()}


def edges() -> dict:
    """CPU time and TensorFlow's peak memory for the outputs and gradients of a default graph policy."""
    features = gym.spaces.Box(-9, 9, (4,))
    policy = trp.GRUPolicy(gym.spaces.Graph(features, features), gym.spaces.Discrete(2), pointer="", seed=0)

    @tf.function(autograph=False, reduce_retracing=True)
    def gradients(observations: dict) -> list:
        with tf.GradientTape() as tape:
            outputs = policy.unroll(observations)
            loss = tf.reduce_sum(outputs.value + outputs.distribution.entropy())
        return tape.gradient(loss, policy.trainable_variables)

    sizes = {"base": (200, 1000), "more_edges": (200, 10_000), "more_of_both": (2000, 10_000)}
    batches = {name: graphs(*size) for name, size in sizes.items()}
    seconds: dict[str, list] = {name: [] for name in sizes}
    peaks = {}
    for _ in range(6):  # in turns, since a shared machine's speed drifts
        for name, batch in batches.items():
            gc.collect()
            tf.config.experimental.reset_memory_stats("CPU:0")
            held, start = tf.config.experimental.get_memory_info("CPU:0")["current"], time.process_time()
            gradients(batch)
            seconds[name].append(time.process_time() - start)
            peaks[name] = tf.config.experimental.get_memory_info("CPU:0")["peak"] - held
    result = {
        name: {
            "nodes": n,
            "edges": m,
            "ms": 1e3 * statistics.median(seconds[name][1:]),
            "mb": peaks[name] / 1e6,
        }
        for name, (n, m) in sizes.items()
    }
    print(harness.rounded(result))
    return result


if __name__ == "__main__":
    for part in sys.argv[1:] or ["learning", "edges"]:
        harness.save(f"structured_{part}", {"learning": learning, "edges": edges}[part]())
