"""What every core must keep, eager and compiled: padding, splitting, resets and shapes."""

import functools

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from support import CORES, assert_close, perturbed

import tfrnnpolicy as trp

STEPS = 7
# A full row, one with holes, one with trailing padding, and one that is all padding.
MASK = np.array([[1] * 7, [0, 1, 1, 0, 0, 1, 1], [1, 1, 0, 0, 0, 0, 0], [0] * 7], bool)
FIRST = np.zeros_like(MASK)
FIRST[0, 5] = FIRST[1, 2] = True


@functools.cache
def build(core):
    options = {"masked_actions": True, "previous_action": True, "previous_reward": True}
    return perturbed(
        CORES[core](spaces.Box(-9, 9, (3,)), spaces.Discrete(3, start=1), activation="tanh", **options)
    )


@pytest.fixture(params=CORES)
def policy(request):
    return build(request.param)


def make_batch(policy, fill=0.0):
    rng = np.random.default_rng(0)
    steps = {
        "observations": rng.normal(size=(*MASK.shape, 3)),
        "previous_action": rng.integers(1, 4, MASK.shape),
        "previous_reward": rng.normal(size=MASK.shape),
        "action_mask": rng.random((*MASK.shape, 3)) < [2, 2, 0.5],
    }
    steps = {name: value.astype("float32") for name, value in steps.items()}
    state = policy.unroll(**steps).state.numpy()
    for value in steps.values():
        value[~MASK] = fill
    return {**steps, "mask": MASK, "is_first": FIRST | (~MASK & (fill != 0)), "state": state}


def part(batch, rows, steps):
    return {name: value[rows] if name == "state" else value[rows][:, steps] for name, value in batch.items()}


def outputs(policy, batch):
    result = policy.unroll(**batch)
    real = [result.distribution.log_prob(tf.ones_like(result.mask, tf.int32)), result.distribution.entropy()]
    return [tf.where(result.mask, x, 0.0) for x in (*real, result.value)], result.state


def differentiate(policy, batch):
    sources = [batch["observations"], *(weight.value for weight in policy.trainable_weights)]
    with tf.GradientTape() as tape:
        tape.watch(sources)
        per_step, state = outputs(policy, batch)
        loss = trp.masked_mean(sum(per_step), batch["mask"]) + tf.reduce_mean(state**2)
    return per_step, state, [tf.convert_to_tensor(gradient) for gradient in tape.gradient(loss, sources)]


def as_tensors(batch):
    return tf.nest.map_structure(tf.constant, batch)


@functools.cache
def reference(core):
    return differentiate(build(core), as_tensors(make_batch(build(core))))


@pytest.mark.parametrize(
    "mode", ["eager", "graph with free axes", pytest.param("xla", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("core", CORES)
def test_padding_changes_no_output_or_gradient(core, mode):
    policy = build(core)
    run = functools.partial(differentiate, policy)
    if mode != "eager":
        free = {
            name: tf.TensorSpec([None, x.shape[1] if name == "state" else None, *x.shape[2:]], x.dtype)
            for name, x in make_batch(policy).items()
        }
        options = {"jit_compile": True} if mode == "xla" else {"input_signature": [free]}
        run = tf.function(lambda batch: differentiate(policy, batch), autograph=False, **options)
    for fill in (1e30, np.nan) if mode == "eager" else (0.0, 1e30, np.nan):
        assert_close(run(as_tensors(make_batch(policy, fill))), reference(core), 1e-4)
    if "free" in mode:
        for steps in (1, 3):
            smaller = as_tensors(part(make_batch(policy), [0, 1], slice(steps)))
            assert_close(run(smaller), differentiate(policy, smaller), 1e-4)
    to_inputs, *to_weights = reference(core)[2]
    assert not to_inputs.numpy()[~MASK].any() and to_inputs.numpy()[MASK].any(-1).all()
    assert all(gradient.numpy().any() for gradient in to_weights)


def test_each_row_equals_its_real_steps_run_alone(policy):
    batch = make_batch(policy, np.nan)
    per_step, state = outputs(policy, batch)
    for row in range(3):
        together = [x.numpy()[[row]][:, MASK[row]] for x in per_step], state[row : row + 1]
        assert_close(outputs(policy, part(batch, [row], MASK[row])), together)
    np.testing.assert_array_equal(state[3], batch["state"][3])


def test_splitting_anywhere_changes_nothing(policy):
    batch = make_batch(policy)
    whole = outputs(policy, batch)
    for cut in range(1, STEPS):
        head, state = outputs(policy, part(batch, slice(None), slice(cut)))
        tail, state = outputs(policy, {**part(batch, slice(None), slice(cut, None)), "state": state})
        assert_close(([tf.concat(halves, 1) for halves in zip(head, tail)], state), whole)


@pytest.mark.parametrize("mode", ["eager", "xla"])
def test_acting_is_unrolling(policy, mode):
    def act(step, state, seed):
        return policy.act(step.pop("observations"), state, seed=seed, **step)

    if mode == "xla":
        act = tf.function(
            lambda step, *rest, act=act: act(dict(step), *rest), jit_compile=True, autograph=False
        )
    batch = make_batch(policy, np.nan)
    whole = policy.unroll(**batch)
    state, decisions = batch.pop("state"), []
    for time in range(STEPS):
        *decision, state = act({name: x[:, time] for name, x in batch.items()}, state, tf.constant(time))
        decisions.append(decision)
    actions, log_probs, values = (np.stack(column, 1) for column in zip(*decisions))
    expected = whole.distribution.log_prob(actions)[MASK], whole.value[MASK], whole.state
    assert_close((log_probs[MASK], values[MASK], state), expected)
    assert np.take_along_axis(batch["action_mask"], actions[..., None] - 1, -1)[MASK].all()


def test_is_first_starts_afresh_and_history_matters_until_then(policy):
    batch = make_batch(policy)
    per_step, state = outputs(policy, batch)
    episode = part(batch, [0], slice(5, None))
    episode["previous_action"][0, 0] = episode["previous_reward"][0, 0] = np.nan
    fresh = outputs(policy, {**episode, "state": None})
    assert_close(fresh, ([x[:1, 5:] for x in per_step], state[:1]))

    batch["observations"][0, 3] += 1
    moved = np.abs(outputs(policy, batch)[0][2] - per_step[2]) > 1e-6
    assert np.argwhere(moved).tolist() == [[0, 3], [0, 4]]


def test_shapes(policy):
    result = policy.unroll(**make_batch(policy))
    distribution = result.distribution
    per_step = [distribution.log_prob(distribution.sample(seed=(0, 1))), distribution.entropy(), result.value]
    assert all(x.shape == MASK.shape for x in [*per_step, distribution.kl_divergence(distribution)])
    assert (distribution.batch_shape, result.state.shape) == (MASK.shape, policy.initial_state(4).shape)
    with pytest.raises(ValueError, match=r"\(4, 7, 1\).*\(4, 7\)"):
        distribution.log_prob(np.ones((*MASK.shape, 1), "int32"))


@pytest.mark.parametrize("core", CORES)
def test_statistics_and_scaling_live_inside_the_policy(core):
    plain, shifted = (
        perturbed(CORES[core](spaces.Box(-np.inf, np.inf, (2,)), spaces.Box(5, 7, (1,)), shared_memory=False))
        for _ in range(2)
    )
    observations, results = np.random.default_rng(0).normal(size=(*MASK.shape, 2)), []
    for policy, raw in ((plain, observations), (shifted, 50 * observations + 100)):
        raw = np.where(MASK[..., None], raw, np.nan)
        policy.network.normalizer.update({"observations": raw, "rewards": None}, MASK)
        before = policy.get_weights()
        result = policy.unroll(raw, mask=MASK, is_first=FIRST)
        assert_close(policy.get_weights(), before, 0)
        results.append([result.distribution.mode()[MASK], result.value[MASK], result.state])
    assert_close(*results, 1e-4)
    assert np.all(np.abs(results[0][0] - 6) <= 1)


def test_a_users_initial_state_is_used_everywhere():
    policy = CORES["user"](spaces.Box(-1, 1, (1,)), spaces.Discrete(2), shared_memory=False)
    initial, ones = policy.initial_state(1), np.ones((1, 2, 1))
    np.testing.assert_array_equal(initial, np.full((1, 16), 0.25))
    expected = policy.unroll(ones[:, :1], state=initial).state
    assert_close(policy.unroll(ones, is_first=[[False, True]]).state, expected)
    assert_close(policy.act(ones[:, 0], 0 * initial, is_first=[True]).state, expected)
    assert np.abs(policy.act(ones[:, 0], 0 * initial).state - expected).max() > 0.01
