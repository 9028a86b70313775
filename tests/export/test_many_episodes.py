"""`Actor.act`, and states that are read, stored and put back."""

import json
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Discrete
from support import CORES, assert_close, perturbed

import tfrnnpolicy as trp
from tfrnnpolicy._internal import trees
from tfrnnpolicy._internal.compiled import Compiled


def columns(steps):
    """Steps of several episodes, as the observations and keywords of `act`."""
    return [step[0] for step in steps], {name: [step[1][name] for step in steps] for name in steps[0][1]}


@pytest.mark.parametrize("core", ["gru", "transformer", "user"])
def test_episodes_that_come_and_go_play_as_each_would_alone(cases, format, core):
    case, rng = cases(core), np.random.default_rng(0)
    server = trp.Actor(case.export(format))
    stored = dict.fromkeys(range(5), server.initial_state(1)[0].tobytes())
    alone = {client: trp.Actor(case.export("litert")) for client in stored}
    for _ in range(12):
        clients = rng.permutation(5)[: rng.integers(1, 6)]
        steps, restarts = case.members(rng, len(clients)), rng.random(len(clients)) < 0.2
        for _, extra in steps:
            extra.pop("previous_action", None)  # so it has to come from the state
        observations, keywords = columns(steps)
        states = [np.frombuffer(stored[client], "float32") for client in clients]
        served = server.act(observations, states, is_first=restarts, **keywords)
        for row, (client, (observation, extra)) in enumerate(zip(clients, steps)):
            if restarts[row]:
                alone[client].reset()
            assert_close(trees.take(served.action, row), alone[client](observation, **extra))
            assert_close(served.state[row], alone[client].state)
            stored[client] = served.state[row].tobytes()


def test_a_vector_env_is_served_as_the_policy_would_act():
    envs = gym.make_vec("Pendulum-v1", 3)
    policy = perturbed(CORES["lstm"](envs.single_observation_space, envs.single_action_space))
    actor, (observations, _) = trp.Actor(policy), envs.reset(seed=0)
    state, memory = actor.initial_state(3), policy.initial_state(3)
    for _ in range(5):
        action, state, _ = actor.act(observations, state)
        expected, _, _, memory = policy.act(observations, memory, greedy=True)
        assert action in envs.action_space
        assert_close(action, expected)
        observations, *_ = envs.step(action)


@pytest.mark.parametrize("core", ["gru", "transformer"])
def test_a_batch_that_is_filled_up_gives_each_row_its_own_result(cases, format, core):
    case = cases(core)
    observations, keywords = columns(case.members(np.random.default_rng(0), 11))
    for actor in (trp.Actor(case.export(format)), trp.Actor(case.policy)):
        state = actor.act(observations, actor.initial_state(11), **keywords).state
        served = actor.act(observations, state, **keywords)
        assert served.state.shape == state.shape and served.valid.shape == (11,)
        for rows in (slice(8), slice(8, 11)):  # sizes that are not filled up
            own = {name: column[rows] for name, column in keywords.items()}
            assert_close(
                trees.take(tuple(served), rows), tuple(actor.act(observations[rows], state[rows], **own))
            )


def test_a_policy_meets_few_batch_sizes_and_each_row_keeps_its_seed(monkeypatch):
    policy = perturbed(CORES["gru"](gym.spaces.Box(-1, 1, (2,)), gym.spaces.Box(-1, 1, (1,))))
    rng, met, run = np.random.default_rng(0), set(), Compiled.__call__
    observations, seeds = rng.uniform(-1, 1, (64, 2)), rng.integers(1000, size=(64, 2))
    whole = policy.act(observations, policy.initial_state(64), seed=seeds)

    def noting(step, inputs):
        met.add(len(inputs["is_first"]))
        return run(step, inputs)

    monkeypatch.setattr(Compiled, "__call__", noting)
    for rows in range(8, 65):
        part = policy.act(observations[:rows], policy.initial_state(rows), seed=seeds[:rows])
        assert_close(tuple(part), trees.take(tuple(whole), slice(rows)))
    assert met == {8, 10, 12, 14, 16, 20, 24, 28, 32, 40, 48, 56, 64}


def test_a_state_goes_on_in_another_actor(cases):
    case = cases("gru")
    steps = [(step[0], step[1]["previous_reward"]) for step in case.members(np.random.default_rng(0), 8)]
    first, second = trp.Actor(case.export("onnx")), trp.Actor(case.export("litert"))
    assert not first.state.any()
    for observation, reward in steps[:4]:
        first(observation, previous_reward=reward)
    state = np.array(json.loads(json.dumps(first.state.tolist())), "float32")
    second.state = state
    state[:] = 0  # the actor has its own copy
    for observation, reward in steps[4:]:
        assert_close(second(observation, previous_reward=reward), first(observation, previous_reward=reward))


def test_a_batch_samples_as_single_calls_do():
    policy = perturbed(CORES["gru"](Discrete(4), Discrete(5, start=-2), previous_action=True))
    single, batched = trp.Actor(policy, greedy=False, seed=0), trp.Actor(policy, greedy=False, seed=0)
    state = batched.initial_state(1)
    for observation in [0, 1, 2, 3] * 3:
        action, state, _ = batched.act([observation], state)
        assert action[0] == single(observation)
    assert_close(state[0], single.state)


def test_a_bad_row_is_named_or_flagged(cases, format):
    actor = trp.Actor(cases("lstm").export(format))
    state = actor.act(np.ones((3, 2)), actor.initial_state(3)).state
    state[2] = 0
    bad = [[1, 2], [np.nan, 0], [np.inf, 0]]
    with pytest.raises(ValueError, match="`observation` holds nan at row 1"):
        actor.act(bad, state)
    served, good = actor.act(bad, state, strict=False), actor.act([[1, 2]] * 3, state)
    assert served.valid.tolist() == [True, False, False]
    assert_close(served.state, np.stack([good.state[0], state[1], state[2]]), 0)


def test_a_state_from_other_weights_is_refused(cases, tmp_path):
    case = cases("lstm")
    newer = CORES["lstm"](case.policy.observation_space, case.policy.action_space)
    old, new = trp.Actor(case.export("tf_saved_model")), trp.Actor(newer.export(tmp_path / "export"))
    old([1, 1])
    states = [new.initial_state(1)[0], old.state]
    with pytest.raises(ValueError, match="`state` of row 1 was made by other weights"):
        new.act(np.ones((2, 2)), states)
    with pytest.raises(ValueError, match="other weights"):
        new.state = old.state
    assert new.act(np.ones((2, 2)), states, strict=False).valid.tolist() == [True, False]
    assert new.act(np.ones((2, 2)), states, is_first=[False, True]).valid.all()


@pytest.mark.parametrize(
    ("state", "keywords", "message"),
    [
        (np.zeros((2, 16)), {}, r"`state`: expected numbers of shape \[episodes, 17\].*\[2, 16\]"),
        (np.zeros(17), {}, "`state`: expected"),
        (np.zeros((0, 17)), {}, "at least one row"),
        ([b"stored", b"bytes"], {}, "frombuffer"),
        (np.zeros((1, 17)), {}, "`state` has 1 rows: expected one for each of the 2"),
        (np.zeros((2, 17)), {"is_first": [True]}, "`is_first` has 1 rows"),
        (np.full((2, 17), np.nan), {}, "`state` of row 0 holds NaN"),
        (np.zeros((2, 17)), {"action_mask": np.ones((2, 2))}, "takes none"),
    ],
)
def test_bad_arguments_are_named(cases, state, keywords, message):
    with pytest.raises(ValueError, match=message):
        trp.Actor(cases("lstm").export("litert")).act(np.ones((2, 2)), state, **keywords)


def test_the_previous_reward_is_needed_after_the_first_step(cases):
    case = cases("gru")
    actor, (observations, _) = (
        trp.Actor(case.export("onnx")),
        columns(case.members(np.random.default_rng(0), 2)),
    )
    state = actor.act(observations, actor.initial_state(2)).state
    with pytest.raises(ValueError, match="uses `previous_reward`"):
        actor.act(observations, state, is_first=[True, False])


def test_threads_can_share_an_actor(cases, format):
    actor, rng = trp.Actor(cases("lstm").export(format)), np.random.default_rng(0)
    batches = [rng.normal(size=(rows, 2)) for rows in rng.integers(1, 200, 200)]

    def serve(observations):
        return actor.act(observations, actor.initial_state(len(observations))).state

    with ThreadPoolExecutor(4) as pool:
        assert all(map(np.array_equal, pool.map(serve, batches), map(serve, batches)))
