"""Files that a release wrote open in every later one, and behave as they did.

`python tests/stored/test_stored_files.py vN` writes the folder of a new format version. A folder is never
written again: if a test here fails, the code needs a migration.
"""

import functools
import json
import shutil
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

import tfrnnpolicy as trp
from tfrnnpolicy.presets import CORES, LEARNERS

HERE = Path(__file__).resolve().parent
VERSIONS = sorted(path.name for path in HERE.glob("v*"))
TASKS = {
    "lists": functools.partial(trp.envs.Dispatch, 4, length=3),
    "continuous": functools.partial(trp.envs.RecallCue, length=3, continuous=True),
}
_HISTORY = {"previous_action": True, "previous_reward": True}
# core: (task, options)
POLICIES = {
    "lstm": ("lists", {"pointer": "jobs"}),
    "gru": ("continuous", {"shared_memory": False, **_HISTORY}),
    "transformer": ("lists", {"num_layers": 1, "memory": 2, "set_pooling": "attention"}),
    "linear": ("continuous", {}),
    "none": ("continuous", {}),
}
_REPLAY = {"warmup_steps": 0, "updates_per_step": 1 / 64, "replay_capacity": 256, "checkpoint_replay": True}
# With these, every release makes the same update. Each version's expected numbers are from its own release.
_PLAIN_SAC = {"behavior_weight": 0, "discount": 0.97, "learning_rate_schedule": "constant"}
_ON_ENV = {"env_steps": 128, "num_envs": 2, "sequence_length": 3, "burn_in": 0}
# learner: (core, settings, arguments of `fit`)
RUNS = {
    "ppo": ("linear", {"update_epochs": 1}, _ON_ENV),
    "bc": ("transformer", {}, {}),
    "marwil": ("none", {"gae_lambda": 1}, {}),
    "sac": ("gru", _REPLAY | _PLAIN_SAC, _ON_ENV),
    "r2d2": ("lstm", _REPLAY, _ON_ENV),
}


def new_policy(core, seed):
    task, options = POLICIES[core]
    return CORES[core].from_env(TASKS[task], units=4, seed=seed, **options)


def batch_of(folder, task):
    dataset = trp.Episodes.load(folder / f"{task}.npz").to_dataset(batch_size=3, shuffle=False)
    return next(iter(dataset))


def contents(episodes):
    return {
        "spaces": [repr(episodes.observation_space), repr(episodes.action_space)],
        "numbers": [*episodes.lengths, *episodes.returns, *episodes.terminated],
    }


def outputs(policy, folder, core):
    batch = batch_of(folder, POLICIES[core][0])
    names = ["mask", *["action_mask"] * policy.masked_actions, *_HISTORY.keys() & POLICIES[core][1].keys()]
    out = policy.unroll(batch["observations"], **{name: batch[name] for name in names})
    return np.stack([out.value, out.distribution.log_prob(batch["actions"])])[:, batch["mask"].numpy()]


def fitted(name, folder, checkpoint_dir, seed):
    """Trains, or resumes a finished run. Then one update shows the optimiser, targets and statistics too."""
    core, settings, sizes = RUNS[name]
    task = POLICIES[core][0]
    learner = LEARNERS[name](new_policy(core, seed), learning_rate=0.05, **settings)
    learner.compile(learner.optimizer, run_eagerly=True)
    source = TASKS[task] if sizes else trp.Episodes.load(folder / f"{task}.npz")
    history = learner.fit(source, **sizes, epochs=1, checkpoint_dir=checkpoint_dir, verbose=0, seed=0)
    batch = batch_of(folder, task)
    batch |= dict.fromkeys(("log_prob", "advantages", "value_targets"), batch["rewards"] - 1)
    losses = [*history.history["loss"], learner.train_on_batch(batch)["loss"]]
    stored = len(learner._replay) if "checkpoint_replay" in settings else 0
    return learner, [*losses, stored, *outputs(learner.policy, folder, core).ravel()]


def expected(version, key):
    return json.loads((HERE / version / "expected.json").read_text())[key]


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("version", VERSIONS)
def test_episodes(version, task):
    assert contents(trp.Episodes.load(HERE / version / f"{task}.npz")) == expected(version, task)


@pytest.mark.parametrize("core", POLICIES)
@pytest.mark.parametrize("version", VERSIONS)
def test_a_policy(version, core):
    policy = keras.saving.load_model(HERE / version / f"{core}.keras")
    np.testing.assert_allclose(outputs(policy, HERE / version, core), expected(version, core), 1e-4, 1e-5)


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("version", VERSIONS)
def test_a_checkpoint(version, name, tmp_path):
    copy = shutil.copytree(HERE / version / name, tmp_path / name)
    # Another seed, so that whatever is not loaded shows.
    found = fitted(name, HERE / version, copy, seed=1)[1]
    np.testing.assert_allclose(found, expected(version, name), 1e-3, 1e-3)


def test_every_released_version_is_kept():
    assert VERSIONS[:3] == ["v1", "v2", "v3"]


def write(folder):
    folder.mkdir()
    found = {}
    for task, env in TASKS.items():
        episodes = trp.record(trp.Policy.from_env(env, seed=0), env, 3, seed=0, greedy=False)
        episodes.save(folder / f"{task}.npz")
        found[task] = contents(episodes)
    for name, (core, *_) in RUNS.items():
        learner, found[name] = fitted(name, folder, folder / name, seed=0)
        learner.policy.save(folder / f"{core}.keras")
        found[core] = outputs(learner.policy, folder, core)
    (folder / "expected.json").write_text(json.dumps(found, default=lambda value: value.tolist()) + "\n")


if __name__ == "__main__":
    write(HERE / sys.argv[1])
