"""Quantised LiteRT exports, and the check of their decisions."""

import json
from pathlib import Path

import keras
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from support import CORES, assert_close, perturbed

import tfrnnpolicy as trp


def size(folder):
    return Path(folder, "policy.tflite").stat().st_size


def checked(folder):
    return json.loads(Path(folder, "policy.json").read_text())["quantization"]


@pytest.mark.slow
def test_float16_halves_the_weights_and_keeps_the_return(tmp_path):
    policy = perturbed(trp.LSTMPolicy.from_env("Pendulum-v1", previous_action=True, seed=0), scale=0.05)
    episodes = trp.record(policy, "Pendulum-v1", 2, seed=0)
    folder = policy.export(tmp_path / "export", "litert", quantize="float16", episodes=episodes)
    saved = size(policy.export(tmp_path / "plain", "litert")) - size(folder)
    assert saved > 0.9 * 2 * policy.count_params()
    assert checked(folder) == {"weights": "float16", "episodes": 2, "steps": 400, "changed_steps": 0}
    assert_close(trp.evaluate(folder, "Pendulum-v1", 2, seed=0).returns, episodes.returns, 1e-2)


def fragile(action_space):
    """A policy that sees entry 0 through a weight that int8 keeps, and entry 1 through one that it loses."""
    kernel = np.zeros((64, 32), "float32")
    kernel[0], kernel[1] = 1, 0.002
    layer = keras.layers.Dense(32, use_bias=False, kernel_initializer=keras.initializers.Constant(kernel))
    options = {"units": 8, "encoder": layer, "activation": "tanh", "seed": 0}
    policy = perturbed(trp.Policy(Box(-1000, 1000, (64,)), action_space, **options), scale=0.5)
    layer.kernel.assign(kernel)
    for weight in policy.trainable_weights:
        if weight.name == "bias":
            weight.assign(0 * weight)  # so that the input's sign decides
    return policy


def log(policy, rare_steps):
    """Episodes of different lengths, in which only `rare_steps` of 1,000 steps use entry 1."""
    rng, observations = np.random.default_rng(0), np.zeros((1000, 64), "float32")
    observations[:, 0] = rng.choice([-1, 1], 1000)
    observations[1000 - rare_steps :, :2] = [[0, 500], [0, -500]][:rare_steps] or np.zeros((0, 2))
    policy.action_space.seed(0)
    actions = np.array([policy.action_space.sample() for _ in range(1000)])
    ends = (rng.random(1000) < 0.1) | (np.arange(1000) == 999)
    spaces = {"observation_space": policy.observation_space, "action_space": policy.action_space}
    return trp.Episodes.from_arrays(observations, actions, np.zeros(1000), ends, **spaces)


@pytest.mark.parametrize("action_space", [Discrete(2), Box(-1, 1, (1,))], ids=["discrete", "continuous"])
def test_one_clearly_changed_decision_in_a_thousand_is_refused(tmp_path, action_space):
    policy = fragile(action_space)
    folder = policy.export(tmp_path / "export", "litert", quantize="int8", episodes=log(policy, 0))
    assert (checked(folder)["steps"], checked(folder)["changed_steps"]) == (1000, 0)
    before = Path(folder, "policy.json").read_bytes()
    with pytest.raises(
        ValueError, match=r"[12] of the 1,000 actions .* changed, [12] of them clearly.*float16"
    ):
        policy.export(folder, "litert", quantize="int8", episodes=log(policy, 2))
    assert Path(folder, "policy.json").read_bytes() == before
    # The oracle: the export that passed on the other episodes does tell these two steps apart no more.
    rare = 500 * np.eye(64, dtype="float32")[[1, 1]] * [[1], [-1]]
    live, quantized = (np.ravel([*map(trp.Actor(source), rare)]) for source in (policy, folder))
    assert abs(live[0] - live[1]) > 0.1 and quantized[0] == quantized[1]


def test_many_near_ties_that_tip_are_refused(tmp_path):
    policy = fragile(Discrete(2))
    observations = np.zeros((100, 64), "float32")
    observations[:, 1] = [0.1, -0.1] * 50
    spaces = {"observation_space": policy.observation_space, "action_space": policy.action_space}
    episodes = trp.Episodes.from_arrays(
        observations, np.zeros(100, int), np.zeros(100), time_limit=10, **spaces
    )
    with pytest.raises(ValueError, match="50 of the 100 actions .* changed, 0 of them clearly"):
        policy.export(tmp_path / "export", "litert", quantize="int8", episodes=episodes)


@pytest.mark.slow
def test_masks_lists_and_a_pointer_are_replayed(tmp_path):
    env = "tfrnnpolicy/Dispatch-v0"
    policy = perturbed(trp.GRUPolicy.from_env(env, pointer="jobs", units=16, previous_reward=True, seed=0))
    episodes = trp.record(policy, env, 10, seed=0)
    folder = policy.export(tmp_path / "export", "litert", quantize="float16", episodes=episodes)
    assert checked(folder)["steps"] == episodes.num_steps


def test_options_that_would_do_nothing_are_refused(tmp_path):
    policy = CORES["lstm"](Box(-1, 1, (1,)), Discrete(2))
    episodes = trp.Episodes.from_arrays(np.zeros((2, 1)), [0, 1], [0, 0], [False, True])
    other = trp.Episodes.from_arrays(np.zeros((2, 3)), [0, 1], [0, 0], [False, True])
    for format, options, message in [
        ("litert", {"quantize": "int8"}, "needs `episodes`"),
        ("litert", {"episodes": episodes}, "Pass `quantize`"),
        ("litert", {"quantize": True, "episodes": episodes}, "'float16', 'int8'"),
        ("onnx", {"quantize": "int8", "episodes": episodes}, "needs the format 'litert'"),
        ("litert", {"quantize": "int8", "episodes": other}, "`episodes` does not fit"),
        ("litert", {"quantize": "int8", "episodes": episodes}, "would change nothing"),
    ]:
        with pytest.raises(ValueError, match=message):
            policy.export(tmp_path / "export", format, **options)
    assert not list(tmp_path.iterdir())
