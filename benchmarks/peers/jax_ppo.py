"""A whole-loop JAX baseline: gymnax's CartPole, acting, GAE and all updates in one XLA program.

It has our network and our PPO loss, and runs in `.peers/jax`. Its arguments are what it is tuned over: the
steps unrolled in each time loop, and whether the LSTM's input projection is taken out of that loop.
"""

import functools
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import gymnax
import harness
import jax
import jax.numpy as jnp
import optax
import workload as w

WORK = w.WORKLOADS["arrays"]
ENV, ENV_OPTIONS = gymnax.make(WORK.env)
OPTIMIZER = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(1e-3))


def initial_weights(key):
    units = WORK.units
    shapes = {
        "input": (4, 4 * units),
        "recurrent": (units, 4 * units),
        "actor": (units, 64),
        "critic": (units, 64),
    }
    shapes |= {"logits": (64, 2), "value": (64, 1)}
    keys = jax.random.split(key, len(shapes))
    start = jax.nn.initializers.orthogonal()
    return {
        name: (start(key, shape), jnp.zeros(shape[1])) for key, (name, shape) in zip(keys, shapes.items())
    }


def dense(weights, name, values):
    return values @ weights[name][0] + weights[name][1]


def lstm(weights, state, projected, is_first):
    output, cell = (jnp.where(is_first[:, None], 0, part) for part in state)
    write, forget, candidate, read = jnp.split(projected + output @ weights["recurrent"][0], 4, -1)
    cell = jax.nn.sigmoid(forget) * cell + jax.nn.sigmoid(write) * jnp.tanh(candidate)
    return jax.nn.sigmoid(read) * jnp.tanh(cell), cell


def heads(weights, features):
    logits = dense(weights, "logits", jnp.tanh(dense(weights, "actor", features)))
    return jax.nn.log_softmax(logits), dense(weights, "value", jnp.tanh(dense(weights, "critic", features)))[
        ..., 0
    ]


def chosen(log_probs, actions):
    return jnp.sum(log_probs * jax.nn.one_hot(actions, 2), -1)


def loss(weights, state, batch, unroll, hoist):
    def step(state, inputs):
        seen, is_first = inputs
        state = lstm(weights, state, seen if hoist else dense(weights, "input", seen), is_first)
        return state, state[0]

    seen = dense(weights, "input", batch["observation"]) if hoist else batch["observation"]
    log_probs, values = heads(weights, jax.lax.scan(step, state, (seen, batch["is_first"]), unroll=unroll)[1])
    ratio, advantages = jnp.exp(chosen(log_probs, batch["action"]) - batch["log_prob"]), batch["advantage"]
    surrogate = jnp.minimum(ratio * advantages, jnp.clip(ratio, 0.8, 1.2) * advantages)
    entropy = -jnp.sum(jnp.exp(log_probs) * log_probs, -1)
    return jnp.mean(0.5 * (values - batch["target"]) ** 2 - surrogate - 0.003 * entropy)


def collect(weights, playing, key):
    def step(playing, key):
        envs, observation, is_first, state = playing
        state = lstm(weights, state, dense(weights, "input", observation), is_first)
        log_probs, value = heads(weights, state[0])
        action_key, env_key = jax.random.split(key)
        action = jax.random.categorical(action_key, log_probs)
        keys = jax.random.split(env_key, WORK.envs)
        following, envs, reward, *ends, _ = jax.vmap(ENV.step, (0, 0, 0, None))(
            keys, envs, action, ENV_OPTIONS
        )
        done = functools.reduce(jnp.logical_or, ends)
        record = {"observation": observation, "is_first": is_first, "action": action, "value": value}
        record |= {"log_prob": chosen(log_probs, action), "reward": 0.05 * reward, "done": done}
        return (envs, following, done, state), record

    playing, rollout = jax.lax.scan(step, playing, jax.random.split(key, WORK.rollout))
    _, observation, is_first, state = playing
    last = heads(weights, lstm(weights, state, dense(weights, "input", observation), is_first)[0])[1]

    def retreat(later, step):
        (advantage, value), goes_on = later, 0.99 * ~step["done"]
        advantage = step["reward"] + goes_on * (value + 0.9 * advantage) - step["value"]
        return (advantage, step["value"]), advantage

    advantages = jax.lax.scan(retreat, (jnp.zeros_like(last), last), rollout, reverse=True)[1]
    standardized = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    return playing, rollout | {"advantage": standardized, "target": advantages + rollout["value"]}


@functools.partial(jax.jit, static_argnums=(1, 2), donate_argnums=0)
def iterate(run, unroll, hoist):
    weights, moments, playing, key = run
    key, collect_key, order_key = jax.random.split(key, 3)
    start = playing[-1]
    playing, rollout = collect(weights, playing, collect_key)

    def update(learned, rows):
        weights, moments = learned
        batch = jax.tree.map(lambda array: array[:, rows], rollout)
        gradients = jax.grad(loss)(weights, tuple(part[rows] for part in start), batch, unroll, hoist)
        changes, moments = OPTIMIZER.update(gradients, moments)
        return (optax.apply_updates(weights, changes), moments), None

    orders = jax.vmap(lambda key: jax.random.permutation(key, WORK.envs))(
        jax.random.split(order_key, WORK.passes)
    )
    learned, _ = jax.lax.scan(update, (weights, moments), orders.reshape(-1, WORK.minibatch // WORK.rollout))
    return (*learned, playing, key), rollout["done"].mean()


RUNS = {}


def ppo(unroll: str, hoist: str) -> dict:
    start, marks = time.perf_counter(), []
    if (unroll, hoist) not in RUNS:
        key = jax.random.key(0)
        weights = initial_weights(key)
        observation, envs = jax.vmap(ENV.reset, (0, None))(jax.random.split(key, WORK.envs), ENV_OPTIONS)
        state = tuple(jnp.zeros((WORK.envs, WORK.units)) for _ in range(2))
        RUNS[unroll, hoist] = (
            weights,
            OPTIMIZER.init(weights),
            (envs, observation, jnp.ones(WORK.envs, bool), state),
            key,
        )
    for _ in range(1 + w.TURN_ROLLOUTS):
        RUNS[unroll, hoist], ends = iterate(RUNS[unroll, hoist], int(unroll), hoist == "hoisted")
        episode_length = 1 / float(ends)
        marks.append(time.perf_counter())
    return w.throughput(WORK, start, marks) | {"episode_length": episode_length}


if __name__ == "__main__":
    harness.serve({"ppo": ppo})
