"""Exports hold in their runtimes' default settings, at large sizes and with large numbers."""

import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from kit import Counter, tiny
from support import assert_close, perturbed

import tfrnnpolicy as trp


@pytest.mark.slow
def test_a_large_graph_gives_one_answer_on_onnx_runtimes_threads(tmp_path):
    space, rng = spaces.Graph(spaces.Box(-1, 1, (2,)), None), np.random.default_rng(0)
    policy = perturbed(trp.Policy(space, spaces.Box(-9, 9, (1,)), units=16, seed=0), 0.1)
    graph = spaces.GraphInstance(
        rng.uniform(-1, 1, (20, 2)).astype("f"), None, rng.integers(20, size=(10_000, 2))
    )
    path = policy.export(tmp_path, "onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 4
    session = onnxruntime.InferenceSession(f"{path}/policy.onnx", options)
    inputs = {"state": np.zeros((1, policy.network.state_size), "f"), "is_first": np.ones(1, bool)}
    for name, items in (("nodes", graph.nodes), ("edge_links", graph.edge_links.astype("int32"))):
        inputs |= {f"observation/{name}": items[None], f"observation/{name}/lengths": np.int32([len(items)])}
    answers = {session.run(["action"], inputs)[0].item() for _ in range(40)}
    assert len(answers) == 1
    assert_close(answers.pop(), trp.Actor(policy)(graph)[0], 1e-3)


def test_float16_weights_leave_large_observations_valid(tmp_path):
    class Large(Counter):
        observation_space = spaces.Box(0, 1e6, (1,))

        def observe(self):
            return np.float32([7e4 + 2e5 * self.count]), {}

    policy = perturbed(tiny("lstm", Large()))
    episodes = trp.record(policy, Large, 2)
    policy.adapt(episodes)
    actor = trp.Actor(policy.export(tmp_path, "litert", quantize="float16", episodes=episodes))
    served = actor.act(np.float32([[7e4], [9e5]]), actor.initial_state(2), strict=False)
    assert served.valid.all()
    assert_close(
        served.action, policy.act(np.float32([[7e4], [9e5]]), policy.initial_state(2), greedy=True).action
    )


@pytest.mark.parametrize(
    "bad", [None, {"x": None, "gear": 1}, {"x": [None], "gear": 1}, {"x": [1], "gear": None}]
)
def test_a_null_from_json_spoils_only_its_own_row(bad):
    space = spaces.Dict(x=spaces.Box(-5, 5, (1,)), gear=spaces.Discrete(2))
    actor = trp.Actor(perturbed(trp.GRUPolicy(space, spaces.Box(-1, 1, (1,)), units=8, seed=0)))
    good = [{"x": [0.5], "gear": 0}, {"x": [-2], "gear": 1}]
    served = actor.act([bad, good[0], bad, good[1]], actor.initial_state(4), strict=False)
    assert served.valid.tolist() == [False, True, False, True] and not served.state[::2].any()
    assert_close(served.action[1::2], actor.act(good, actor.initial_state(2)).action)
    assert actor.act([bad], actor.initial_state(1), strict=False).valid.tolist() == [False]
    with pytest.raises((ValueError, TypeError), match="observation"):
        actor.act([bad], actor.initial_state(1))
