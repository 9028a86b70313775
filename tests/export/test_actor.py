"""`Actor` over a live policy and over each format."""

import json
import shutil

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from support import CORES, assert_close, perturbed

import tfrnnpolicy as trp
from tfrnnpolicy._internal import trees


@pytest.mark.slow
def test_every_kind_of_actor_plays_like_the_policy(case):
    sources = [case.policy, *map(case.export, ("tf_saved_model", "litert", "onnx"))]
    actors, state = [trp.Actor(source) for source in sources], case.policy.initial_state(1)
    for index, (observation, extra) in enumerate(case.members(np.random.default_rng(0), 24)):
        first = np.array([index % 10 == 0])
        action, _, _, state = case.act(
            case.batch([(observation, extra)]) | {"is_first": first}, state, greedy=True
        )
        if isinstance(observation, dict):
            observation = {key: part for key, part in observation.items() if key not in ("secret", "note")}
        for actor in actors:
            if first:
                actor.reset()
            found = actor(observation, **extra)
            assert found in actor.action_space
            assert_close(found, trees.take(action, 0))


def test_the_previous_action_is_by_default_its_own(cases):
    case = cases("gru")
    own, told, action = trp.Actor(case.export("litert")), trp.Actor(case.export("litert")), None
    for observation, _ in case.members(np.random.default_rng(0), 5):
        reward = None if action is None else 1.0
        action = told(observation, previous_action=action, previous_reward=reward)
        assert_close(own(observation, previous_reward=reward), action, 0)
    with pytest.raises(ValueError, match="uses `previous_reward`"):
        own(observation)


def test_sampling_follows_the_seed(cases):
    case = cases("user")

    def play(source, seed):
        actor = trp.Actor(source, greedy=False, seed=seed)
        return [actor(5, action_mask=[1, 0, 1, 1]) for _ in range(60)]

    folder = case.export("tf_saved_model")
    actions = play(folder, 0)
    assert set(actions) == {0, 2, 3}
    assert actions == play(case.policy, 0) != play(folder, 1)
    with pytest.raises(ValueError, match="'onnx' only acts greedily"):
        play(case.export("onnx"), 0)


def test_a_live_actor_follows_training():
    policy = CORES["gru"](Discrete(2), Box(-1, 1, (1,)))
    actor = trp.Actor(policy)
    before = actor(1)
    perturbed(policy)
    actor.reset()
    after = actor(1)
    assert abs(after - before) > 0.01
    assert_close(after, policy.act([1], policy.initial_state(1), greedy=True).action[0])


@pytest.mark.parametrize(
    ("core", "observation", "extra", "message"),
    [
        ("lstm", [0, np.nan], {}, "`observation` holds nan"),
        ("lstm", [0, 0, 0], {}, "`observation` has shape"),
        ("lstm", [0, 0], {"action_mask": [1, 1]}, "takes none"),
        ("user", 2000, {"action_mask": [1] * 4}, "holds 2000"),
        ("user", 1.5, {"action_mask": [1] * 4}, "not a whole number"),
        ("user", 1, {}, "uses `action_mask`"),
        ("user", 1, {"action_mask": [0] * 4}, "allows no action"),
        ("user", 1, {"action_mask": [1] * 3}, "`action_mask` has shape"),
        ("transformer", {"clock": [0], "jobs": ()}, {"action_mask": []}, "is empty"),
        ("transformer", {"clock": [0]}, {}, "the key 'jobs'"),
    ],
)
def test_bad_input_is_named_and_leaves_the_memory_alone(cases, format, core, observation, extra, message):
    case = cases(core)
    actor, ((good, keywords),) = trp.Actor(case.export(format)), case.members(np.random.default_rng(0), 1)
    actor(good, **keywords)
    state = actor.state
    with pytest.raises(ValueError, match=message):
        actor(observation, **extra)
    assert np.array_equal(actor.state, state)


def test_a_damaged_model_is_refused(cases, format, tmp_path):
    folder = shutil.copytree(cases("lstm").export(format), tmp_path / "export")
    model = max(filter(lambda path: path.is_file(), folder.iterdir()), key=lambda path: path.stat().st_size)
    assert trp.Actor(model)([0, 0]) in (0, 1)
    model.write_bytes(model.read_bytes()[:-10])
    with pytest.raises(ValueError, match=f"damaged: {model.name} does not match"):
        trp.Actor(folder)
    model.unlink()
    with pytest.raises(ValueError, match=f"damaged: {model.name} is missing"):
        trp.Actor(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "Upgrade tfrnnpolicy"),
        ({"kind": "other"}, "not a tfrnnpolicy export"),
        ({"format": "other"}, "damaged"),
        ({"interface": {}}, "damaged"),
        ({"state_size": 3}, "damaged"),
        (None, "not JSON"),
    ],
)
def test_a_newer_foreign_or_damaged_description_is_refused(cases, tmp_path, change, message):
    file = shutil.copytree(cases("lstm").export("litert"), tmp_path / "export") / "policy.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change) if change else file.read_text()[:50])
    with pytest.raises(ValueError, match=message):
        trp.Actor(file.parent)


def test_what_is_no_export_is_refused(tmp_path):
    (tmp_path / "policy.keras").touch()
    with pytest.raises(FileNotFoundError, match="no export at"):
        trp.Actor(tmp_path / "missing")
    with pytest.raises(ValueError, match="has no policy.json"):
        trp.Actor(tmp_path)
    with pytest.raises(ValueError, match="keras.saving.load_model"):
        trp.Actor(tmp_path / "policy.keras")
    with pytest.raises(TypeError, match="expected a Policy"):
        trp.Actor(None)
