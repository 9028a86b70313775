"""Actions whose parts are chosen in turn, against an enumeration in NumPy."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from support import CORES, assert_close, perturbed

import tfrnnpolicy as trp
from tfrnnpolicy.heads import Conditional
from tfrnnpolicy.spaces import mask_tables, masks
from tfrnnpolicy.spaces.conditions import Conditions
from tfrnnpolicy.spaces.spec import action_spec

ITEMS = spaces.Sequence(spaces.Box(-9, 9, (2,)), stack=True)
SPACE = spaces.Dict(units=ITEMS, foes=ITEMS)
# In another order than they are chosen in, and with a start that is not 0.
ACTION = spaces.Dict(target=spaces.Discrete(4), verb=spaces.Discrete(2, start=5), unit=spaces.Discrete(3))
ORDER, LISTS = ["verb", "unit", "target"], {"unit": "units", "target": "foes"}
SHAPES = {"unit": [2, 3], "target": [2, 3, 4]}
TUPLES = list(itertools.product(range(2), range(3), range(4)))


def build(pointers=None, seed=0):
    head = Conditional(ORDER, pointers)
    options = {"masked_actions": True, "mask_shapes": SHAPES, "normalize_observations": False}
    return perturbed(CORES["gru"](SPACE, ACTION, action_head=head, **options), seed=seed)


@pytest.fixture(scope="module", params=[None, LISTS], ids=["numbers", "pointers"])
def policy(request):
    return build(request.param)


def situation():
    """One row of two steps. Forbidden choices leave later parts nothing, and one list is short."""
    rng = np.random.default_rng(0)
    steps = [{"units": rng.normal(size=(n, 2)), "foes": rng.normal(size=(m, 2))} for n, m in ((3, 4), (2, 3))]
    mask = {
        "verb": np.array([[[1, 1], [0, 1]]], bool),
        "unit": np.array([[[[1, 0, 1], [0, 1, 1]], [[0, 0, 0], [1, 1, 1]]]], bool),
        "target": np.arange(48).reshape(1, 2, 2, 3, 4) % 5 != 1,
    }
    mask["target"] &= mask["unit"][..., None]
    return [steps], mask


def as_action(verb, unit, target):
    """Numbers `[...]` as actions `[..., 1, 2]`."""
    parts = {"verb": np.add(verb, 5), "unit": np.array(unit), "target": np.array(target)}
    return {key: np.tile(part[..., None, None], (1, 2)) for key, part in parts.items()}


def enumerated(policy, steps, mask):
    """The probability of every tuple at each step, `[24, 1, 2]`, from the weights."""
    net, relu = policy.network, lambda x: np.maximum(x, 0)
    head = net.action_head

    def dense(layer, x):
        return x @ layer.kernel.numpy() + (layer.bias.numpy() if layer.use_bias else 0)

    features = policy.unroll(steps, action_mask=mask).features.numpy()[0].astype("float64")
    encoders = dict(zip(LISTS, net.actor.list_encoders))
    found = np.ones((len(TUPLES), 1, 2))
    for (row, choices), time in itertools.product(enumerate(TUPLES), range(2)):
        context, heard = relu(dense(head.hidden[0], features[time])), []
        for place, (name, layers) in enumerate(zip(ORDER, head.part_layers)):
            hidden = dense(layers.from_context, context)
            hidden = relu(hidden + (np.concatenate(heard) @ layers.from_earlier.numpy() if heard else 0))
            if name in encoders:
                told = relu(dense(encoders[name].hidden, steps[0][time][LISTS[name]]))
                shift, gain = np.split(hidden @ layers.to_query.numpy(), 2)
                logits = dense(layers.output_layer, relu(dense(layers.to_key, told) * (1 + gain) + shift))[
                    :, 0
                ]
            else:
                logits = dense(layers.output_layer, hidden)
                told = np.eye(len(logits))
            weights = np.exp(logits) * mask[name][(0, time, *choices[:place])][: len(logits)]
            if choices[place] >= len(logits) or not weights[choices[place]]:
                found[row, 0, time] = 0
                break
            found[row, 0, time] *= weights[choices[place]] / weights.sum()
            heard.append(told[choices[place]])
    return found


def logarithm(probs):
    return np.log(np.where(probs > 0, probs, 1))


def test_probabilities_entropy_and_kl_equal_an_enumeration(policy):
    steps, mask = situation()
    expected = enumerated(policy, steps, mask)
    assert (expected > 0).sum(0).min() > 3 and (expected == 0).sum(0).min() > 3
    distribution = policy.unroll(steps, action_mask=mask).distribution
    log_probs = distribution.log_prob(as_action(*zip(*TUPLES))).numpy()
    assert (log_probs[expected == 0] == -np.inf).all()
    assert_close(log_probs[expected > 0], np.log(expected[expected > 0]))
    assert_close(np.exp(log_probs).sum(0), np.ones((1, 2)))
    assert_close(distribution.entropy(), -(expected * logarithm(expected)).sum(0))

    other = build(policy.network.action_head.pointers, seed=1)
    kl = (expected * (logarithm(expected) - logarithm(enumerated(other, steps, mask)))).sum(0)
    assert_close(distribution.kl_divergence(other.unroll(steps, action_mask=mask).distribution), kl, 1e-4)

    drawn = {key: x.numpy() for key, x in distribution.sample(4000, seed=(0, 1)).items()}
    numbers = np.ravel_multi_index((drawn["verb"] - 5, drawn["unit"], drawn["target"]), (2, 3, 4))
    shares = (numbers == np.arange(24)[:, None, None, None]).mean(1)
    assert not shares[expected == 0].any() and np.abs(shares - expected).max() < 0.03


def test_the_entropy_along_actions_averages_to_the_whole(policy):
    steps, mask = situation()
    expected = enumerated(policy, steps, mask)
    distribution = policy.unroll(steps, action_mask=mask).distribution
    total = 0.0
    for probs, choices in zip(expected, TUPLES):
        if probs.any():
            parts = distribution.given(as_action(*choices))
            assert_close(parts.prob(as_action(*choices)), probs)
            total += probs * parts.entropy().numpy()
    assert_close(total, -(expected * logarithm(expected)).sum(0))


def test_the_entropy_of_many_combinations_is_estimated():
    action = spaces.Tuple([spaces.Discrete(9), spaces.Discrete(9), spaces.Discrete(5)])
    policy = perturbed(
        trp.Policy(spaces.Box(-1, 1), action, action_head=Conditional([1, 0, 2]), units=8, seed=0)
    )
    distribution = policy.unroll(np.linspace(-1, 1, 6).reshape(2, 3, 1)).distribution
    every = np.broadcast_to(np.indices((9, 9, 5)).reshape(3, -1, 1, 1), (3, 405, 2, 3))
    log_probs = distribution.log_prob(tuple(every)).numpy()
    np.testing.assert_allclose(distribution.entropy(), -(np.exp(log_probs) * log_probs).sum(0), rtol=0.05)


def test_a_distribution_leaves_a_tf_function_and_outlasts_an_update():
    policy, (steps, mask) = build(LISTS), situation()
    distribution = policy.unroll(steps, action_mask=mask).distribution
    action = distribution.sample(seed=(0, 0))
    expected = distribution.log_prob(action), distribution.entropy()
    unroll = tf.function(lambda mask: policy.unroll(steps, action_mask=mask).distribution, autograph=False)
    returned = unroll(tf.nest.map_structure(tf.constant, mask))
    perturbed(policy, seed=5)
    for one in (distribution, returned):
        assert_close((one.log_prob(action), one.entropy()), expected)
    assert_close(tf.function(lambda one: one.log_prob(action), autograph=False)(distribution), expected[0])
    with pytest.raises(ValueError, match=r"`action/unit` has shape \[3, 2\]: expected the table \[2, 3\]"):
        unroll(tf.nest.map_structure(tf.constant, {**mask, "unit": mask["unit"].swapaxes(2, 3)}))


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.data(), st.integers(0, 10**6))
def test_dead_ends_are_those_that_a_search_finds(data, seed):
    rng, sizes, mask_by = np.random.default_rng(seed), dict(zip("abcd", (2, 3, 2, 3))), {}
    for key in data.draw(st.permutations("abcd")):
        mask_by[key] = data.draw(st.permutations(list(mask_by)))[: data.draw(st.integers(0, 3))]
    space = spaces.Dict({key: spaces.Discrete(n) for key, n in sizes.items()})
    action = action_spec(space, mask_tables.shapes_by(action_spec(space), mask_by))
    tables = {key: rng.random([8, *(sizes[one] for one in (*by, key))]) < 0.8 for key, by in mask_by.items()}
    lengths = rng.integers(1, 4, 8)

    def is_stuck(row, chosen):
        if len(chosen) == 4:
            return False
        key = list(mask_by)[len(chosen)]
        allowed = tables[key][(row, *(chosen[one] for one in mask_by[key]))]
        legal = np.flatnonzero(allowed[: lengths[row]] if key == "b" else allowed)
        return not len(legal) or any(is_stuck(row, {**chosen, key: choice}) for choice in legal)

    conditions, flat = Conditions(action, mask_by), masks.dense_mask(action, tables, 1)
    found = conditions.dead_ends(flat.astype("float32"), {"b": lengths})
    stuck = np.concatenate(list(found.values()), 1).any(1)
    assert stuck.tolist() == [is_stuck(row, {}) for row in range(8)]
    first = conditions.first_allowed(flat)
    for key, by in mask_by.items():
        assert tables[key][(np.arange(8), *(first[one] for one in (*by, key)))][~stuck].all()


def test_a_legal_unit_without_a_legal_target_is_named(policy):
    steps, mask = situation()
    mask["unit"][0, 1, 1, 1] = True
    mask["target"][0, 1, 1, 1] = False
    message = "`action_mask` allows 'verb' 6 and 'unit' 1, and then no 'target'"
    with pytest.raises(ValueError, match=f"row 0, step 1, {message}"):
        policy.unroll(steps, action_mask=mask)
    policy.unroll(steps, [1], action_mask=mask)  # on padding it does not matter


@pytest.mark.parametrize(("count", "remedy"), [(0, "stands for none"), (5, "Widen the action")])
def test_a_list_must_fit_the_part_that_points_into_it(count, remedy):
    policy = trp.Policy(SPACE, ACTION, action_head=Conditional(ORDER, LISTS), units=4)
    with pytest.raises(ValueError, match=f"`action/target` points into has {count} items.*{remedy}"):
        policy.unroll([[{"units": np.ones((1, 2)), "foes": np.ones((count, 2))}]])


SQUARE = spaces.Dict(verb=spaces.Discrete(3), unit=spaces.Discrete(3), target=spaces.Discrete(4))


@pytest.mark.parametrize(
    ("head", "options", "message"),
    [
        ({"order": ["verb", "unit"]}, {}, "each key"),
        ({"order": [0]}, {"action_space": spaces.MultiDiscrete([2])}, "Dict or Tuple"),
        ({"pointers": "units"}, {}, "`pointers`: expected a dict"),
        ({"pointers": {"verb": "units"}}, {}, "`pointers` names 'verb'"),
        ({"pointers": {"unit": "allies"}}, {}, r"one of \['units', 'foes'\]"),
        ({"pointers": LISTS}, {"previous_action": True}, "`previous_action`"),
        ({"mask_by": {"unit": ["target"]}}, {}, r"`mask_by\['unit'\]`.*earlier"),
        ({"mask_by": {"goal": ["unit"]}}, {}, "`mask_by` names 'goal'"),
        ({"mask_by": {"target": ["unit"]}}, {"masked_actions": False}, "`mask_by` describes"),
        ({"mask_by": {"target": ["unit"]}}, {"mask_shapes": {"target": [2, 4]}}, r"expected \[3, 4\]"),
        ({}, {"mask_shapes": {"target": [3, 5]}}, r"expected \[3, 4\]"),
        ({}, {"mask_shapes": {"verb": [3, 2]}}, "fit none"),
        ({}, {"mask_shapes": {"target": [3, 4]}, "action_space": SQUARE}, "fit several.*mask_by"),
        ({}, {"mask_shapes": SHAPES, "action_head": None}, "only a conditional head"),
    ],
)
def test_bad_options(head, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        given = {"action_space": ACTION, "masked_actions": True}
        trp.Policy(SPACE, **given | {"action_head": Conditional(**{"order": ORDER, **head})} | options)


def test_a_table_that_the_policy_was_not_told_of_is_explained():
    steps, mask = situation()
    with pytest.raises(ValueError, match=r"`action/target` has shape \[2, 3, 4\].*Conditional"):
        trp.Policy(SPACE, ACTION, masked_actions=True, units=4).unroll(steps, action_mask=mask)
