"""Training under `tf.distribute`. Strategies need a fresh TensorFlow, so they run in other processes."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_close
from training import cluster_worker as worker

import tfrnnpolicy as trp

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("distribute")]

# Seconds after which a process is taken to hang.
PATIENCE, PATIENCE_AFTER_ANOTHER_ENDS = 400, 90


class Outcome(NamedTuple):
    code: int
    output: str
    found: dict


def launch(job, folder, count):
    """Runs `count` workers on the loopback address to their end, and never leaves one behind."""
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        cluster = {"worker": [f"127.0.0.1:{one.getsockname()[1]}" for one in sockets]}
    processes, logs = [], [folder / f"{job}-{rank}.log" for rank in range(count)]
    with contextlib.ExitStack() as stack:
        for rank, log in enumerate(logs):
            config = {"cluster": cluster, "task": {"type": "worker", "index": rank}} if count > 1 else {}
            env = os.environ | {"TF_CONFIG": json.dumps(config), "no_grpc_proxy": "127.0.0.1"}
            env |= {"PYTHONPATH": str(Path(trp.__file__).parents[1]), "CUDA_VISIBLE_DEVICES": "-1"}
            command, output = (
                [sys.executable, worker.__file__, job, folder],
                stack.enter_context(log.open("w")),
            )
            processes.append(
                stack.enter_context(subprocess.Popen(command, env=env, stdout=output, stderr=output))
            )
            stack.callback(processes[-1].kill)
        processes[-1].wait(PATIENCE)
        processes[0].wait(PATIENCE_AFTER_ANOTHER_ENDS)
    outcomes = []
    for process, log in zip(processes, logs):
        assert log.with_suffix(".json").exists(), "\n".join(one.read_text()[-4000:] for one in logs)
        outcomes.append(
            Outcome(process.returncode, log.read_text(), json.loads(log.with_suffix(".json").read_text()))
        )
    return outcomes


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("workers")


@pytest.fixture(scope="module")
def alone():
    return worker.fixed_updates(tf.distribute.get_strategy())


@pytest.fixture(scope="module")
def mirrored(tmp_path_factory):
    return launch("mirrored", tmp_path_factory.mktemp("mirrored"), 1)


@pytest.fixture(scope="module")
def workers(folder):
    return launch("first", folder, 2)


@pytest.fixture(scope="module")
def restarted(workers, folder):
    return launch("restart", folder, 2)


@pytest.fixture(params=["mirrored", "workers"])
def outcomes(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("learner", ["ppo", "bc", "marwil"])
def test_updates_and_logs_equal_those_of_one_process_on_the_joined_batches(outcomes, alone, learner):
    expected = alone[learner]
    assert np.abs(expected["change"]).max() > 1e-3
    for outcome in outcomes:
        assert_close(outcome.found[learner], expected, 2e-6)
        assert outcome.found[learner] == outcomes[0].found[learner]


def test_sac_and_r2d2_refuse(outcomes):
    for name, message in zip(("SAC", "R2D2"), outcomes[0].found["refusals"], strict=True):
        assert f"{name} trains on one replica, and this strategy has 2" in message


def test_devices_keep_equal_copies_and_learn_as_one_device_does(mirrored):
    first, second, single = mirrored[0].found["copies"]
    assert first == second
    assert_close(np.array(first), np.array(single), 1e-4)


def test_a_policys_own_fit_learns_and_logs_on_two_replicas_as_on_one(mirrored):
    assert_close(*mirrored[0].found["stock_fit"])


def test_an_optimizer_from_outside_the_scope_is_refused(mirrored):
    assert "Make the optimiser under the same" in mirrored[0].found["foreign_optimizer"]


def test_workers_share_initial_weights_statistics_and_stops(workers):
    chief, other = (outcome.found["disagreements"] for outcome in workers)
    assert chief["weights"] == other["weights"]
    assert chief["history"] == other["history"]
    assert chief["history"]["env_steps"] == [48, 96]  # the second worker's callback stopped both
    assert 2 <= chief["updates"] < 2 * 4  # and `target_kl` cut the four passes short
    assert chief["count"] == 96
    assert chief["mean"][2] == pytest.approx(5 + 1 / 6)  # half saw 10 more; the flag is up on one step in six


def test_workers_with_unequal_work_all_refuse_instead_of_waiting(workers):
    for outcome in workers:
        assert "Workers differ in `num_envs`" in outcome.found["disagreements"]["unequal_envs"]
        assert "Workers differ in `source`" in outcome.found["disagreements"]["unequal_logs"]


def test_when_a_worker_is_killed_the_other_stops_with_an_error(workers):
    assert workers[1].code == -signal.SIGKILL
    assert workers[0].code != 0
    assert "ConnectionError: Worker 0 lost touch with the others" in workers[0].output


def test_a_restart_resumes_and_ends_with_identical_weights(restarted):
    chief, other = restarted
    assert chief.code == other.code == 0, chief.output + other.output
    assert chief.found == other.found
    assert chief.found["epochs"] == list(range(worker.LAST_EPOCH_BEFORE_KILL, worker.EPOCHS))
    assert chief.found["history"]["env_steps"] == [1920 * (epoch + 1) for epoch in range(worker.EPOCHS)]


def test_every_worker_returns_from_export_once_the_folder_is_there(restarted):
    assert all("saved_model.pb" in outcome.found["served"] for outcome in restarted)


def test_a_users_learner_trains_on_several_workers_and_checkpoints(workers, folder):
    chief, other = (outcome.found["own"] for outcome in workers)
    assert chief == other and chief["before"] != chief["after"] and chief["history"]["env_steps"] == [48, 96]
    assert (folder / "own/checkpoint.npz").exists()


def test_a_worker_that_hangs_stops_the_other_with_an_error(tmp_path):
    chief, _ = launch("hang", tmp_path, 2)
    assert chief.code != 0 and "`worker_timeout`" in chief.output and "15" in chief.output


def test_only_the_chief_prints_and_writes(restarted, folder):
    assert {path.name for path in (folder / "files-0").iterdir()} == {"log.csv", "policy.keras", "export"}
    assert not list((folder / "files-1").iterdir())
    assert "Resuming" in restarted[0].output
    assert "Epoch" not in restarted[1].output


def test_ppo_across_workers_learns_to_remember(restarted, folder):
    for policy in (keras.saving.load_model(folder / "files-0/policy.keras"), folder / "files-0/export"):
        assert trp.evaluate(policy, worker.ENV, seed=0).mean_return >= 0.95  # 0.5 without memory
