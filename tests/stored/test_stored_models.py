"""Saved learners, weights, exports and run folders of a release open in every later one, with their outputs.

The policies here are those whose rules differ between format versions.
`python tests/stored/test_stored_models.py vN` adds `vN/models`, after `test_stored_files.py` has made `vN`.
"""

import csv
import dataclasses
import functools
import json
import shutil
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from gymnasium import spaces

import _tfrnnpolicy_main
import tfrnnpolicy as trp

HERE = Path(__file__).resolve().parent
VERSIONS = sorted(path.name for path in HERE.glob("v*"))
FORMATS = ["tf_saved_model", "litert", "onnx"]
STEPS = 12
FREE, CHOICE = spaces.Box(-np.inf, np.inf, (2,)), spaces.Discrete(3)
TRAIN = ["train", "tfrnnpolicy/RecallCue-v0", "--core", "gru", "--policy-option", "units=4", "--quiet"]

pytestmark = pytest.mark.filterwarnings("ignore:.*flattened:UserWarning")


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=(STEPS, *shape)).astype("float32")


def frozen_encoder():
    encoder = keras.layers.Dense(3, kernel_initializer=keras.initializers.RandomNormal(0, 1), trainable=False)
    return {"encoder": encoder, "shared_memory": False}


CHOICES = np.arange(STEPS) % 3
SLASHED = spaces.Dict([("a/b", FREE), ("a", spaces.Dict(b=FREE))])
# name: (observation space, observations, action space, actions, a function that gives the policy's options)
POLICIES = {
    "grey": (
        spaces.Box(0, 255, (16, 16), np.uint8),
        (128 + 30 * noise(16, 16)).astype("uint8"),
        CHOICE,
        CHOICES,
        dict,
    ),
    "constant": (FREE, noise(2) * [1e-6, 0] + [0, 20], CHOICE, CHOICES, dict),
    "half_bounded": (FREE, noise(2), spaces.Box(5, np.inf, (1,)), 1000 + 50 * noise(1, seed=1), dict),
    "wide": (FREE, noise(2), spaces.Box(-99, 99, (1,)), noise(1, seed=1), lambda: {"previous_action": True}),
    "untrained": (spaces.Box(0, 100, (2,)), 8 + 2 * noise(2), CHOICE, CHOICES, dict),
    "slashed": (SLASHED, {"a/b": noise(2), "a": {"b": 9 + noise(2, seed=1)}}, CHOICE, CHOICES, dict),
    "frozen": (FREE, noise(2), CHOICE, CHOICES, frozen_encoder),
}
# learner: the policy that it trains
LEARNERS = {"PPO": "constant", "BC": "wide", "MARWIL": "half_bounded", "SAC": "constant", "R2D2": "constant"}


@functools.cache
def episodes(name):
    observation_space, observations, action_space, actions, _ = POLICIES[name]
    ends = np.arange(STEPS) % 4 == 3
    return trp.Episodes.from_arrays(
        observations,
        actions,
        40 * noise(seed=2),
        ends,
        observation_space=observation_space,
        action_space=action_space,
    )


def new_policy(name, seed):
    keras.utils.set_random_seed(seed)
    return trp.GRUPolicy.from_episodes(episodes(name), units=4, seed=seed, **POLICIES[name][-1]())


def eager(learner):
    learner.compile(learner.optimizer, run_eagerly=True)
    return learner


def new_learner(name, seed):
    # Weights do not hold settings, and these defaults have moved since version 1.
    settings = {"MARWIL": {"gae_lambda": 1}, "SAC": {"discount": 0.97}}.get(name, {})
    return eager(getattr(trp, name)(new_policy(LEARNERS[name], seed), learning_rate=0.05, **settings))


def batch_of(name):
    batch = next(episodes(name).to_dataset(batch_size=3, shuffle=False).as_numpy_iterator())
    if name == "constant":
        batch["observations"] = batch["observations"] - np.float32([0, 1e-4])
    return batch | dict.fromkeys(("log_prob", "advantages", "value_targets"), batch["rewards"] / 40 - 1)


def outputs(policy, name):
    batch = batch_of(name)
    history = {"previous_action": batch["previous_action"]} if name == "wide" else {}
    out = policy.unroll(batch["observations"], is_first=batch["is_first"], **history)
    parts = [out.value, out.distribution.log_prob(batch["actions"]), out.distribution.mode()]
    return np.concatenate([np.ravel(part) for part in parts])


def after_an_update(learner, name):
    """One update shows the optimiser and the counters too."""
    before = outputs(learner.policy, LEARNERS[name])
    learner.train_on_batch(batch_of(LEARNERS[name]))
    return [*before, learner.optimizer.iterations.numpy()]


def loss_of(learner, name):
    if name == "SAC":  # Without cloning, every release has the same loss.
        learner.behavior_weight = 0
    return learner.test_on_batch(batch_of(LEARNERS[name]))["loss"]


def played(path):
    actor = trp.Actor(path)
    return np.ravel([actor(observation) for observation in POLICIES["half_bounded"][1]])


def assert_as_stored(found, version, key):
    stored = json.loads((HERE / version / "models" / "expected.json").read_text())[key]
    np.testing.assert_allclose(found, stored, 1e-4, 1e-5)


@pytest.mark.parametrize("name", POLICIES)
@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.slow
def test_a_policy_keeps_its_rules(version, name, tmp_path):
    folder = HERE / version / "models"
    loaded, rebuilt = keras.saving.load_model(folder / f"{name}.keras"), new_policy(name, seed=1)
    rebuilt.load_weights(folder / f"{name}.weights.h5")
    rebuilt.save(tmp_path / "again.keras")
    for policy in (loaded, rebuilt, keras.saving.load_model(tmp_path / "again.keras")):
        assert_as_stored(outputs(policy, name), version, name)


@pytest.mark.parametrize("name", LEARNERS)
@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.slow
def test_a_learner(version, name):
    folder = HERE / version / "models"
    loaded, rebuilt = keras.saving.load_model(folder / f"{name}.keras"), new_learner(name, seed=1)
    rebuilt.load_weights(folder / f"{name}.weights.h5")
    for learner in (loaded, rebuilt):
        assert_as_stored(loss_of(learner, name), version, f"{name} loss")
        assert_as_stored(after_an_update(learner, name), version, name)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("version", VERSIONS)
def test_an_export(version, format):
    assert_as_stored(played(HERE / version / "models" / format), version, format)


def run_outputs(folder):
    return keras.saving.load_model(folder / "policy.keras").unroll(noise(3)[None]).value.numpy()


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.slow
def test_a_run_folder_opens_and_resumes(version, tmp_path):
    folder = shutil.copytree(HERE / version / "models" / "run", tmp_path / "run")
    assert_as_stored(run_outputs(folder), version, "run")
    assert _tfrnnpolicy_main.main([*TRAIN, "--run", str(folder), "--env-steps", "1024"]) == 0
    assert_as_stored(run_outputs(folder), version, "run")
    # A rollout is as long as it was by default when the run began.
    one_rollout_more = 2048 if version == "v1" else 4096
    assert _tfrnnpolicy_main.main([*TRAIN, "--run", str(folder), "--env-steps", str(one_rollout_more)]) == 0
    rows = csv.DictReader((folder / "metrics.csv").read_text().splitlines())
    assert [float(row["env_steps"]) for row in rows] == [one_rollout_more / 2, one_rollout_more]
    assert json.loads((folder / "settings.json").read_text())["format_version"] == int(version[1:])


@pytest.mark.slow
def test_a_first_release_run_resumes_when_its_defaults_are_spelled_out_as_presets_now_do(tmp_path):
    folder = shutil.copytree(HERE / "v1" / "models" / "run", tmp_path / "run")
    resume = [*TRAIN, "--run", str(folder), "--env-steps", "1024", "--learner-option"]
    assert _tfrnnpolicy_main.main([*resume, "discount=0.98"]) != 0
    assert _tfrnnpolicy_main.main([*resume, "discount=0.99"]) == 0


@pytest.mark.slow
def test_a_run_resumes_with_its_preset_as_that_was(tmp_path, monkeypatch):
    train = ["train", "--preset", "repeat-previous-hard", "--run", str(tmp_path), "--quiet", "--env-steps"]
    file, name = tmp_path / "settings.json", "repeat-previous-hard"
    as_it_was = dataclasses.replace(trp.presets.get(name), learner_options={"gae_lambda": 0.5})
    with monkeypatch.context() as patch:
        patch.setattr(trp.presets, "get", lambda _: as_it_was)
        assert _tfrnnpolicy_main.main([*train, "2048"]) == 0
    assert _tfrnnpolicy_main.main([*train, "4096"]) != 0
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 2}))
    assert _tfrnnpolicy_main.main([*train, "4096"]) == 0
    assert "value_weight" not in json.loads(file.read_text())["learner_options"]


def write(folder):
    folder.mkdir()
    found = {}
    for name in POLICIES:
        policy = new_policy(name, seed=0)
        if name != "untrained":
            eager(trp.BC(policy, learning_rate=0.05)).fit(episodes(name), epochs=2, verbose=0, seed=0)
        policy.save(folder / f"{name}.keras")
        policy.save_weights(folder / f"{name}.weights.h5")
        found[name] = outputs(policy, name)
    for name, task in LEARNERS.items():
        learner = new_learner(name, seed=0)
        trainer = eager(trp.BC(learner.policy)) if name == "PPO" else learner
        trainer.fit(episodes(task), epochs=2, verbose=0, seed=0)
        learner.train_on_batch(batch_of(task))
        learner.save(folder / f"{name}.keras")
        learner.save_weights(folder / f"{name}.weights.h5")
        found[f"{name} loss"] = loss_of(learner, name)
        found[name] = after_an_update(learner, name)
    for format in FORMATS:
        policy = keras.saving.load_model(folder / "half_bounded.keras")
        found[format] = played(policy.export(folder / format, format))
    assert _tfrnnpolicy_main.main([*TRAIN, "--run", str(folder / "run"), "--env-steps", "1024"]) == 0
    found["run"] = run_outputs(folder / "run")
    (folder / "expected.json").write_text(json.dumps(found, default=lambda value: value.tolist()) + "\n")


if __name__ == "__main__":
    write(HERE / sys.argv[1] / "models")
