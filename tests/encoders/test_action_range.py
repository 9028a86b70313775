"""`action_range` says where a new policy explores, and forbids nothing within the bounds."""

import keras
import numpy as np
import pytest
from gymnasium import spaces

import tfrnnpolicy as trp

SEEN, ORDERS = spaces.Box(-1, 1, (2,)), spaces.Box(0, 3000, (2,))
OBSERVATIONS = np.zeros((2000, 1, 2), "float32")


def distribution(policy):
    return policy.unroll(OBSERVATIONS).distribution


def test_a_new_policy_acts_as_if_the_range_were_its_bounds_but_can_leave_it():
    ranged = trp.Policy(SEEN, ORDERS, None, action_range=(0, [40, 100]), seed=0)
    np.testing.assert_allclose(distribution(ranged).mode()[0, 0], [20, 50], atol=1)
    samples = distribution(ranged).sample(seed=0).numpy()[:, 0]
    assert samples.min() >= 0 and (np.quantile(samples, 0.6, axis=0) < [40, 100]).all()
    assert (samples.max(0) > [40, 100]).all()
    assert np.isfinite(distribution(ranged).log_prob(np.full((2000, 1, 2), 500, "float32"))).all()


def test_a_dict_gives_ranges_by_key_and_is_saved(tmp_path):
    action = spaces.Dict(orders=ORDERS, price=spaces.Box(0, 10, (1,)), mode=spaces.Discrete(2))
    trp.Policy(SEEN, action, None, action_range={"orders": (0, 40)}, seed=0).save(tmp_path / "policy.keras")
    greedy = distribution(keras.saving.load_model(tmp_path / "policy.keras")).mode()
    np.testing.assert_allclose([greedy["orders"][0, 0, 0], greedy["price"][0, 0, 0]], [20, 5], atol=1)


@pytest.mark.parametrize(
    ("action", "given", "words"),
    [
        (ORDERS, (40, 0), "`low` below `high`"),
        (ORDERS, (-9, -1), "overlapping the bounds"),
        (ORDERS, (0, np.inf), "a finite number"),
        (ORDERS, (0, [1, 2, 3]), r"shape \(2,\)"),
        (ORDERS, 40, r"expected `\(low, high\)`"),
        (spaces.Dict(orders=ORDERS), {"order": (0, 40)}, r"\['orders'\]"),
        (spaces.Discrete(3), (0, 1), "needs a continuous action"),
    ],
)
def test_a_bad_range_is_refused(action, given, words):
    with pytest.raises(ValueError, match=words):
        trp.Policy(SEEN, action, None, action_range=given)
