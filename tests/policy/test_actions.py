"""Action spaces and their masks, through a policy."""

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from support import CORES, assert_close, perturbed

import tfrnnpolicy as trp

BOX = spaces.Box(-1, 1, (1,))


def even(action_space, **options):
    """A policy whose logits are all equal on an observation of zeros."""
    return trp.Policy(BOX, action_space, units=4, masked_actions=True, **options)


def draws(policy, mask, count=200):
    return policy.act(np.zeros((count, 1)), policy.initial_state(count), action_mask=[mask] * count, seed=0)


@pytest.mark.parametrize("dtype", [bool, np.int8, np.float32])
def test_masks_of_any_dtype(dtype):
    policy, mask = even(spaces.Discrete(4, start=-1)), np.array([[[1, 0, 1, 0]]], dtype)
    in_graph = tf.function(
        lambda mask: policy.unroll([[[0.0]]], action_mask=mask).distribution, autograph=False
    )
    for distribution in (policy.unroll([[[0.0]]], action_mask=mask).distribution, in_graph(mask)):
        assert distribution.probs_parameter().numpy().tolist() == [[[0.5, 0, 0.5, 0]]]
        assert_close(
            (distribution.entropy()[0, 0], distribution.log_prob([[1]])[0, 0]), (0.693147, -0.693147)
        )


def test_multi_discrete_masks():
    policy = even(spaces.MultiDiscrete([2, 4]))
    for mask in ([1, 0, 0, 1, 1, 0], (np.array([1, 0]), np.array([0, 1, 1, 0]))):
        assert set(map(tuple, draws(policy, mask).action)) == {(0, 1), (0, 2)}
    entropy = policy.unroll([[[0.0]]], action_mask=[[[1, 0, 0, 1, 1, 0]]]).distribution.entropy()
    assert_close(entropy[0, 0], 0.693147)
    with pytest.raises(ValueError, match=r"2 \+ 4"):
        draws(policy, [1] * 8)
    with pytest.raises(ValueError, match="allows no action"):
        draws(policy, [0, 0, 1, 1, 1, 1])


def test_masks_of_nested_actions():
    policy = even(spaces.Dict(push=BOX, switch=spaces.MultiBinary(2), gear=spaces.Discrete(3)))
    parts = {"gear": np.array([0, 0, 1]), "switch": np.array([0, 1, 1, 1])}
    flat = np.concatenate([parts[key] for key in policy.action_space if key in parts])
    for mask in (flat, parts):
        action = draws(policy, mask).action
        assert set(action["gear"]) == {2} and set(map(tuple, action["switch"])) == {(1, 0), (1, 1)}
    act = tf.function(
        lambda mask: policy.act([[0.0]], policy.initial_state(1), action_mask=mask, greedy=True),
        autograph=False,
    )
    assert act({key: tf.constant(mask[None]) for key, mask in parts.items()}).action["gear"] == 2


def test_a_mask_cannot_be_forgotten_or_empty():
    policy, steps = even(spaces.Discrete(3)), np.zeros((2, 2, 1))
    state, mask = policy.initial_state(2), np.array([[[1, 0, 0]] * 2, [[0, 1, 0], [0, 0, 0]]])
    for call in (lambda: policy.unroll(steps), lambda: policy.act(steps[:, 0], state)):
        with pytest.raises(ValueError, match="uses `action_mask`"):
            call()
    with pytest.raises(ValueError, match="no action at row 1, step 1"):
        policy.unroll(steps, action_mask=mask)
    with pytest.raises(ValueError, match="no action at row 1"):
        policy.act(steps[:, 1], state, action_mask=mask[:, 1])
    with pytest.raises(ValueError, match="missing from one row"):
        policy.act(steps[:, 1], state, action_mask=[[1, 0, 0], None])
    with pytest.raises(ValueError, match="takes none"):
        trp.Policy(BOX, spaces.Discrete(3)).unroll(steps, action_mask=mask)
    assert np.isfinite(policy.unroll(steps, [2, 1], action_mask=mask).distribution.entropy()).all()


def test_a_mask_in_the_observation_is_never_normalised():
    space = spaces.Dict(x=BOX, action_mask=spaces.Box(0, 1, (2,)))
    policy = trp.Policy(space, spaces.Discrete(2))
    assert policy.masked_actions and policy.network.normalizer.boxes[0].name in ["observation/x"]
    steps = [[{"x": [0.0], "action_mask": [0.0, 1.0]}]]
    assert policy.unroll(steps).distribution.probs_parameter().numpy().tolist() == [[[0, 1]]]
    assert not trp.Policy(space, spaces.Discrete(2), ignore_keys=["action_mask"]).masked_actions


def test_from_env_finds_masks():
    found = {"Taxi-v4": True, "tfrnnpolicy/Dispatch-v0": True, "CartPole-v1": False}
    assert {name: trp.GRUPolicy.from_env(name, units=4).masked_actions for name in found} == found
    policy = trp.Policy.from_env(gym.make_vec("Taxi-v4", 2))
    assert policy.masked_actions and policy.action_space == spaces.Discrete(6)


def test_box_actions_stay_inside_and_score_as_they_were_sampled():
    low = np.array([[-2, 0.1, -np.inf], [-np.inf, 3, 1000]])
    high = np.array([[2, 0.3, np.inf], [-5, 3, np.inf]])
    space = spaces.Box(low, high, dtype=np.float64)
    policy = perturbed(CORES["gru"](BOX, space), scale=0.1)
    bias = policy.network.action_head.output_layer.bias
    bias.assign(5 * np.eye(6)[0])  # the first entry lands near its bound, and often on it
    observations = np.linspace(-5, 5, 300)[:, None]
    for greedy in (False, True):
        decision = policy.act(observations, policy.initial_state(300), greedy=greedy, seed=0)
        assert all(action in space for action in decision.action)
        assert greedy or 0 < (decision.action[:, 0, 0] == 2).mean() < 1
        distribution = policy.unroll(observations[:, None]).distribution
        assert_close(distribution.log_prob(decision.action[:, None])[:, 0], decision.log_prob, 1e-3)


def test_seeds_of_act():
    policy = trp.Policy(BOX, spaces.Discrete(1000), units=4)

    def act(seed, rows=3):
        return policy.act(np.zeros((rows, 1)), policy.initial_state(rows), seed=seed).action

    assert act(1).tolist() == act(1).tolist() != act(2).tolist()
    assert act(None).tolist() != act(None).tolist() and len(set(act(1))) == 3
    assert act([[1, 2]], rows=1)[0] == act([[0, 0], [5, 5], [1, 2]])[2]
    assert tf.function(act, autograph=False)(1).numpy().tolist() == act(1).tolist()
    for bad in (1.5, -1, [1, 2], "a"):
        with pytest.raises(ValueError, match="`seed`"):
            act(bad)
