"""A real signal at any moment loses at most a round, and the resumed run ends as a whole one does."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from kit import Counter, learner_for, logged, same, snapshot, tiny

import tfrnnpolicy as trp

EPISODES = logged([3] * 24)  # An epoch has three rounds of eight updates.


class Signalled(trp.BC):
    """Sends its own process a signal in the middle of the updates of one round."""

    def __init__(self, policy, number=None, at_round=None):
        super().__init__(policy)
        self.plan = iter([None] * at_round + [number] if number else [])

    def prepare_batch(self, arrays, rng):
        if number := next(self.plan, None):
            os.kill(os.getpid(), number)
        return arrays


def train(folder, *signal_at, **options):
    learner = Signalled(tiny(None), *signal_at)
    learner.compile(jit_compile=False)
    fit = {"epochs": 2, "batch_size": 1, "verbose": 0, "seed": 0}
    history = learner.fit(EPISODES, checkpoint_dir=folder, **fit, **options)
    return snapshot(learner), history.history


def updates_left(folder):
    """Resumes, and returns the result and how many rounds that took."""
    rounds = []
    counter = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: rounds.append(1))
    return train(folder, callbacks=[counter]), len(rounds)


def test_ctrl_c_waits_for_the_round_and_keeps_it(tmp_path):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, signal.SIGINT, 4)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    resumed, rounds = updates_left(tmp_path)
    assert rounds == 1
    np.testing.assert_equal(resumed, train(None))


def test_a_programs_own_handler_is_left_alone(tmp_path):
    received = []
    before = signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    try:
        _, history = train(tmp_path, signal.SIGTERM, 1)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert received == [signal.SIGTERM] and len(history["loss"]) == 2


@pytest.mark.parametrize(("seconds", "distinct"), [(0, 4), (3600, 1)])
def test_checkpoints_within_an_epoch_follow_the_timer(seconds, distinct, tmp_path):
    path, seen = tmp_path / "checkpoint.npz", set()
    note = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda *_, **__: seen.add(path.read_bytes() if path.exists() else None)
    )
    learner = learner_for("PPO", tiny(None))
    learner.fit(
        Counter(),
        32,
        epochs=1,
        checkpoint_dir=tmp_path,
        checkpoint_seconds=seconds,
        callbacks=[note],
        verbose=0,
    )
    assert len(seen) == distinct
    fresh = learner_for("PPO", tiny(None, seed=1))
    fresh.load_checkpoint(tmp_path)
    assert same(fresh.get_weights(), learner.get_weights())


@pytest.mark.slow
@pytest.mark.parametrize(("number", "rounds_left"), [(signal.SIGTERM, 1), (signal.SIGKILL, 2)])
def test_a_process_that_is_killed_resumes(number, rounds_left, tmp_path):
    script = f"from {__name__} import train; train({str(tmp_path)!r}, {int(number)}, 4, checkpoint_seconds=0)"
    here = Path(__file__).parent
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(here), str(here.parent), *sys.path])}
    ended = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, check=False)
    assert ended.returncode == -number, ended.stderr.decode()
    resumed, rounds = updates_left(tmp_path)
    assert rounds == rounds_left
    np.testing.assert_equal(resumed, train(None))


def train_with_workers(folder, last_round=None):
    def signal_the_group(*_, **__):
        if learner.env_steps == last_round:
            os.killpg(0, signal.SIGTERM)

    learner = learner_for("PPO", tiny(None), overlap=True)
    callbacks = [keras.callbacks.LambdaCallback(on_train_batch_begin=signal_the_group)]
    options = {"epochs": 1, "num_envs": 2, "workers": 2, "verbose": 0, "seed": 0}
    learner.fit(Counter, 160, checkpoint_dir=folder, callbacks=callbacks, **options)


@pytest.mark.slow
def test_a_signal_to_the_whole_group_keeps_a_run_with_overlap_and_workers(tmp_path):
    script = f"from {__name__} import train_with_workers; train_with_workers({str(tmp_path)!r}, 64)"
    here = Path(__file__).parent
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(here), str(here.parent), *sys.path])}
    command = [sys.executable, "-c", script]
    ended = subprocess.run(command, env=environment, capture_output=True, check=False, start_new_session=True)
    assert ended.returncode == -signal.SIGTERM, ended.stderr.decode()
    resumed = learner_for("PPO", tiny(None))
    resumed.load_checkpoint(tmp_path)
    assert resumed.env_steps in (64, 80)
