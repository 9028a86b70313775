"""A served policy says what is unfamiliar, records what it does, and changes version without a jump."""

import collections
import json
import warnings
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from kit import BOX, Counter, learner_for, tiny
from support import assert_close, perturbed

import tfrnnpolicy as trp

COLUMNS = {"observation": {"heat": ["Room", "Set point"], "mode": "Mode"}, "action": "Valve"}


def cost(step, following):
    return -abs(following["Room"] - step["Set point"])


def table(rows=400):
    rng = np.random.default_rng(0)
    numbers = {
        "Room": rng.normal(20, 1, rows),
        "Set point": rng.uniform(40, 45, rows),
        "Valve": rng.random(rows),
    }
    return numbers | {"Mode": rng.choice(["heat", "off"], rows).tolist(), "episode": np.arange(rows) // 20}


@pytest.fixture(scope="module")
def room(tmp_path_factory):
    episodes = trp.Episodes.load(table(), columns=COLUMNS, reward=cost)
    policy = perturbed(trp.GRUPolicy.from_episodes(episodes, units=8, seed=0))
    policy.adapt(episodes)
    return policy, policy.export(tmp_path_factory.mktemp("room"), "onnx", version=7), episodes


def test_a_dead_sensor_other_units_and_swapped_columns_are_unfamiliar(room):
    heat = np.float32([[20.5, 42], [0, 42], [68, 42], [42, 20.5]])
    for actor in map(trp.Actor, room[:2]):
        served = actor.act({"heat": heat, "mode": np.zeros(4, int)}, actor.initial_state(4))
        assert served.unfamiliar.tolist() == [False, True, True, True] and served.valid.all()
        with pytest.warns(UserWarning, match="'Room' is 68, and was from about"):
            actor({"heat": heat[2], "mode": 0})
    ends = json.loads(Path(room[1], "policy.json").read_text())["familiar"]["observation/heat"]
    assert ((heat < ends["low"]) | (heat > ends["high"])).any(1).tolist() == [False, True, True, True]


@pytest.mark.parametrize("name", ["PPO", "R2D2"])
def test_training_in_an_env_makes_its_observations_familiar(name):
    learner = learner_for(name)
    actor, seen = trp.Actor(learner.policy), np.float32([[0], [3], [3.5], [-1]])
    assert not actor.act(seen, actor.initial_state(4)).unfamiliar.any()
    learner.fit(Counter, 128, verbose=0)
    assert actor.act(seen, actor.initial_state(4)).unfamiliar.tolist() == [False, False, True, True]


def test_an_actor_gives_scores_and_its_version_and_takes_the_logs_columns(room):
    policy, path, _ = room
    actor, row = (
        trp.Actor(Path(path).parent),
        {"Set point": 41.0, "Mode": "off", "Room": 19.5, "Time": "08:00"},
    )
    expected = policy.act(
        {"heat": np.float32([[19.5, 41]]), "mode": [1]}, policy.initial_state(1), greedy=True
    )
    for batch in ([row], {name: [value] for name, value in row.items()}):
        action, _, _ = served = actor.act(batch, actor.initial_state(1))
        assert_close([action, served.log_prob, served.value], list(expected[:3]), 1e-4)
    assert_close(actor(row), expected.action[0])
    assert actor.version == 7 and trp.Actor(policy).version is None
    with pytest.raises(ValueError, match="lacks 'Room'"):
        actor({"Set point": 41.0, "Mode": "off"})


def test_a_record_loads_back_and_joins_the_first_log(room, tmp_path):
    _, path, first = room
    actor, columns, actions = trp.Actor(path, record=tmp_path), table(7), []
    rows = [{name: values[row] for name, values in columns.items()} for row in range(7)]
    for time, row in enumerate(rows[:3]):
        actions.append(actor(row, previous_reward=time, previous_action=[0.25] if time == 2 else None)[0])
    actor.reset(observation=rows[3], reward=3, terminated=True)
    for time, row in enumerate(rows[4:]):
        actor(row, previous_reward=time)
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes() + b'{"episode": "cut off by a cra')
    episodes = trp.Episodes.load(tmp_path)
    assert episodes.lengths.tolist() == [3, 3] and episodes.returns.tolist() == [6, 3]
    assert episodes.terminated.tolist() == [True, False]
    assert all(words in " ".join(episodes.notes) for words in ("version 7", "cut off", "last reward of 1"))
    played = episodes.to_list()[0]
    assert_close(played["actions"][:, 0], np.array([actions[0], 0.25, actions[2]]))
    assert_close(played["final_observation"]["heat"][0], columns["Room"][3])
    assert (first + episodes).names == first.names
    assert_close(
        trp.Episodes.load(tmp_path, reward=cost).returns[0],
        -abs(columns["Room"][1:3] - columns["Set point"][:2]).sum(),
    )


def test_episodes_that_move_between_servers_are_recorded_whole(tmp_path):
    policy = perturbed(tiny(masked_actions=True))
    servers = [trp.Actor(policy, record=tmp_path) for _ in range(2)]
    states = trp.Actor(policy).initial_state(2)
    for time in range(4):
        seen = np.float32([[time], [np.nan if time == 1 else 10 + time]])
        allowed = np.array([[True, False], [False, True]])
        states = servers[time % 2].act(seen, states, action_mask=allowed, strict=False).state
    played = sorted(trp.Episodes.load(tmp_path).to_list(), key=lambda one: one["observations"][0, 0])
    assert [one["observations"][:, 0].tolist() for one in played] == [[0, 1, 2, 3], [10], [12, 13]]
    assert [one["actions"].tolist() for one in played] == [[0] * 4, [1], [1, 1]]


def test_a_new_version_whose_memory_is_warmed_goes_on_without_a_jump():
    policy = perturbed(trp.GRUPolicy(BOX, spaces.Box(-9, 9, (1,)), units=8, seed=0))
    old, warmed, cold = (trp.Actor(policy) for _ in range(3))
    recent = collections.deque(maxlen=50)
    for observation in np.ones((80, 1), "float32"):
        recent.append(observation)
        last = old(observation)
    for observation in recent:
        warmed(observation)
    assert abs(warmed(observation) - last) < 0.01 * abs(cold(observation) - last)


def test_a_version_with_other_spaces_is_warned_of(tmp_path):
    tiny(None).export(tmp_path, version=1)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        tiny(None, seed=1).export(tmp_path, version=2)
    with pytest.warns(UserWarning, match="in its action_space"):
        trp.Policy(BOX, spaces.Discrete(3), units=4).export(tmp_path, version=3)


def test_every_choices_probability_comes_on_request(format, tmp_path):
    space = spaces.Dict(
        gear=spaces.MultiDiscrete([2, 3]), push=spaces.Box(-1, 1, (1,)), lamp=spaces.Discrete(2)
    )
    policy = perturbed(trp.Policy(BOX, space, units=8, masked_actions=True, seed=0))
    actor, allowed = trp.Actor(policy.export(tmp_path, format, probabilities=True)), np.arange(7) != 3
    found = actor.act([[0.5]], actor.initial_state(1), action_mask=[allowed]).probabilities[0]
    parts = policy.unroll([[[0.5]]], action_mask=allowed[None, None]).distribution.parts
    gear, lamp = (np.asarray(parts[key].probs_parameter())[0, 0] for key in ("gear", "lamp"))
    assert_close(found, np.concatenate([gear[0, :2], gear[1], lamp]))
    assert found[3] == 0


def test_a_record_with_bad_rows_loads_with_each_reward_at_its_own_step(tmp_path):
    policy = perturbed(trp.Policy(BOX, spaces.Box(-2, 2, (1,)), units=4, max_action_change=0.1, seed=0))
    actor = trp.Actor(policy, record=tmp_path)
    state, actions = actor.initial_state(2), []
    for time, seen in enumerate([0, 1, None, 3, 4, 5]):
        given = {
            "previous_reward": [10 * time] * 2,
            "previous_action": [[2.01], [None] if time == 4 else [-1]],
        }
        ends = {"is_first": [time == 5] * 2, "terminated": [True, False]}
        action, state, _ = actor.act([[seen], [100 + time]], state, strict=False, **given, **ends)
        actions.append(action[:, 0])
    assert actions[2][0] == actions[1][0] and actions[4][1] == actions[3][1]  # a bad row stays put
    episodes = trp.Episodes.load(tmp_path)
    found = {one["observations"][0, 0]: one["rewards"].tolist() for one in episodes.to_list()}
    assert found == {0: [10, 20], 3: [40, 50], 5: [0], 100: [10, 20, 30, 40], 105: [0]}
    assert episodes.terminated.sum() == 1 and episodes.to_list()[0]["actions"].tolist() == [[2], [2]]


def test_going_back_to_a_state_splices_no_histories(tmp_path):
    actor = trp.Actor(tiny(None), record=tmp_path)
    actor([0])
    saved = actor.state
    for seen in (1, 2, 3):
        actor([seen])
    actor.state = saved
    actor([-1])
    actor.reset(observation=[np.nan], terminated=True)
    played = trp.Episodes.load(tmp_path).to_list()
    assert [one["observations"][:, 0].tolist() for one in played] == [[0, -1], [1, 2, 3]]


def test_a_column_holds_a_choice_as_it_was_logged():
    columns = COLUMNS | {"reward": None}
    log = trp.Episodes.load(
        table() | {"Mode": [1, 2, 3, 2] * 100}, columns=columns, choices={"observation/mode": [1, 2, 3]}
    )
    actor = trp.Actor(perturbed(trp.Policy.from_episodes(log, units=4, seed=0)))
    for place, logged in enumerate([1, 2, 3]):
        assert_close(
            actor({"Room": 20, "Set point": 41, "Mode": logged}), actor({"heat": [20, 41], "mode": place})
        )


@pytest.mark.parametrize("stem", ["obs", "Observations", "states", "state_feature"])
def test_an_actor_takes_the_numbered_columns_that_the_loader_took(stem):
    readings = {f"{stem}0": [0.5, 1.5, 2.5], f"{stem}1": [3.5, 2.5, 0.5]}
    log = trp.Episodes.load(readings | {"action": [0.1, 0.7, 0.3], "reward": [0, 0, 1], "done": [0, 0, 1]})
    actor = trp.Actor(perturbed(trp.Policy.from_episodes(log, units=4, seed=0)))
    assert_close(actor({f"{stem}1": 3.5, f"{stem}0": 0.5}), actor([0.5, 3.5]))


def test_a_wrong_shape_is_named_without_a_batch_axis_and_the_advice_works():
    actor = trp.Actor(trp.Policy(spaces.Dict(height=spaces.Box(0, 9, (1,))), BOX, units=4))
    advice = r"`observation/height` has shape \[\]: expected \[1\].*np.reshape\(x, \(1,\)\)"
    with pytest.raises(ValueError, match=advice):
        actor({"height": 1.5})
    assert actor({"height": np.reshape(1.5, (1,))}) in BOX
    with pytest.raises(
        ValueError, match=r"has shape \[3, 2\]: expected \[2, 3\].*Pass a value of that shape"
    ):
        trp.Actor(trp.Policy(spaces.Box(0, 9, (2, 3)), BOX, units=4))(np.zeros((3, 2)))


def test_a_batch_is_told_that_a_new_state_is_not_limited():
    actor = trp.Actor(trp.Policy(BOX, BOX, units=4, max_action_change=0.1))
    with pytest.warns(UserWarning, match="starts an episode, whatever `is_first`.*does not limit"):
        actor.act([[0]], actor.initial_state(1), is_first=[False], previous_action=[[1]])


def test_a_summary_shows_the_bounds_of_actions():
    actions = spaces.Dict(force=spaces.Box(0, 1000, (2,)), tilt=spaces.Box(np.float32([-1, -2]), 3))
    lines = []
    trp.Policy(BOX, actions, units=4).summary(print_fn=lines.append)
    assert "action/force: 0 to 1000" in lines[0] and "action/tilt: [-1, -2] to 3" in lines[0]


def test_a_fault_in_a_later_log_is_warned_of_and_adapt_forgets_it():
    def log(*seen):
        return trp.Episodes.from_arrays(np.float32(seen)[:, None], [0, 1, 0], [0] * 3, [0, 0, 1])

    learner = learner_for("BC", tiny(None))
    learner.fit(log(0, 1, 2), epochs=1, verbose=0)
    with pytest.warns(UserWarning, match="reaches from -999 to 2"):
        learner.fit(log(0, -999, 2), epochs=1, verbose=0)
    learner.policy.adapt(log(0, 1, 2))
    actor = trp.Actor(learner.policy)
    assert actor.act([[-50]], actor.initial_state(1)).unfamiliar[0]
