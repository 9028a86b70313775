"""Conditional actions and graphs: what the two examples learn, and what a graph's edges cost.

python benchmarks/structured.py [learning] [edge_time] [edge_memory]
"""

import functools
import runpy
import sys
import time

import gymnasium as gym
import harness
import numpy as np
import scaling
import tensorflow as tf

import tfrnnpolicy as trp

SEEDS = (0, 1, 2)
EPISODES = 500
# Nodes and edges, in pairs. Widths are rounded up to powers of two, so ten times the edges take 8 times the
# slots in the first pair and 16 times in the second.
SIZES = ((200, 800), (200, 8000), (200, 1000), (200, 10_000))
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
        30_000,
        {"32_nodes": functools.partial(ROUTE["Route"], 32)},
    ),
    "route_as_a_set": (
        functools.partial(ROUTE["make_policy"], env=nodes_as_a_set),
        nodes_as_a_set,
        30_000,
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


def cloning_case(nodes: int, edges: int) -> tuple[trp.Policy, dict]:
    """A default policy that points at nodes, and a batch of 2 sequences of 4 random graphs."""
    rng, steps = np.random.default_rng(0), (2, 4)
    features = gym.spaces.Box(-9, 9, (4,))
    arrays = {
        "nodes": rng.normal(size=(*steps, nodes, 4)),
        "edges": rng.normal(size=(*steps, edges, 4)),
        "edge_links": rng.integers(nodes, size=(*steps, edges, 2)),
    }
    graphs = {key: trp.Padded(values, np.full(steps, values.shape[2])) for key, values in arrays.items()}
    policy = trp.GRUPolicy(gym.spaces.Graph(features, features), gym.spaces.Discrete(nodes), pointer="")
    return policy, {"observations": graphs, "actions": np.ones(steps, int)}


def edge_time() -> dict:
    """The CPU time of a compiled BC update."""
    costs = scaling.update_costs([cloning_case(*size) for size in SIZES], time.process_time)
    return {"updates": [{"nodes": n, "edges": m, "ms": cost["ms"]} for (n, m), cost in zip(SIZES, costs)]}


def edge_memory() -> dict:
    """The peak of TensorFlow's allocator in such an update. Without XLA, whose buffers it does not count."""
    learner, found = trp.BC(cloning_case(*SIZES[0])[0]), []
    learner.compile(learner.optimizer, jit_compile=False)
    for nodes, edges in SIZES:
        batch = cloning_case(nodes, edges)[1]
        learner.train_on_batch(batch)
        tf.config.experimental.reset_memory_stats("CPU:0")
        before = tf.config.experimental.get_memory_info("CPU:0")["current"]
        learner.train_on_batch(batch)
        peak = tf.config.experimental.get_memory_info("CPU:0")["peak"]
        found.append({"nodes": nodes, "edges": edges, "mb": (peak - before) / 2**20})
    return {"updates": found}


PARTS = {part.__name__: part for part in (learning, edge_time, edge_memory)}

if __name__ == "__main__":
    for name in sys.argv[1:] or PARTS:
        result = PARTS[name]()
        print(name, harness.rounded(result))
        harness.save(f"structured_{name}", result)
