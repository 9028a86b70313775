"""An env behaves in a worker as it does at home, nothing hangs, and nothing outlives its parent."""

import contextlib
import functools
import multiprocessing
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from kit import BOX, CHOICE, Counter, learner_for, same, tiny

import tfrnnpolicy as trp
from tfrnnpolicy.envs import open_envs
from tfrnnpolicy.export import forked


def envs(*args, **options):
    return contextlib.closing(open_envs(*args, **options))


def is_gone(pid):
    with contextlib.suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
        psutil.Process(pid).wait(0.1)
    for _ in range(100):
        if not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
            return True
        time.sleep(0.1)
    return False


class FaultError(Exception):
    def __init__(self, code):
        super().__init__(f"fault code {code}")
        self.code = code


class TwoArgumentsError(OSError):
    def __init__(self, valve, *, reason):
        super().__init__(f"{valve}: {reason}")


class Doing(Counter):
    def do(self, deed):
        return deed(self)


def raising(error):
    def deed(_):
        raise error()

    return deed


DEEDS = [
    raising(lambda: FaultError(7)),
    raising(lambda: TwoArgumentsError("feed", reason="stuck")),
    raising(lambda: KeyError("gone")),
    raising(lambda: SystemExit(3)),
    lambda env: setattr(env, "length", env.length + 1),
    lambda env: env.length,
    lambda env: np.arange(100_000).sum(),
    lambda env: subprocess.run([sys.executable, "-c", "print(1)"], capture_output=True, check=True).stdout,
    lambda env: list(ThreadPoolExecutor(2).map(abs, [-1, -2])),
]


@settings(max_examples=8, deadline=None, derandomize=True, phases=[Phase.generate])
@given(st.lists(st.sampled_from(DEEDS), min_size=3, max_size=6))
def test_whatever_an_env_does_gives_the_same_in_a_worker(deeds):
    def outcomes(workers):
        with envs(Doing, 2, workers=workers) as batch:
            for deed in deeds:
                try:
                    yield batch.call("do", deed)
                except (Exception, SystemExit) as error:
                    yield type(error), str(error), vars(error)

    assert list(outcomes(2)) == list(outcomes(None))
    assert not multiprocessing.active_children()


def test_constructors_draw_different_numbers():
    class Heavy(Counter):
        def __init__(self):
            super().__init__()
            self.mass = np.random.uniform()

    with envs(Heavy, 4, workers=4) as batch:
        assert len(set(batch.call("mass"))) == 4


@pytest.mark.parametrize("workers", [None, 2])
def test_a_list_of_functions_makes_an_env_from_each(workers):
    with envs([functools.partial(Counter, port) for port in (5, 6, 7, 8)], workers=workers) as batch:
        assert batch.call("length") == [5, 6, 7, 8]


def test_an_env_may_start_a_process_which_ends_with_it():
    class Simulated(Counter):
        def __init__(self):
            super().__init__()
            simulator = multiprocessing.Process(target=time.sleep, args=(600,))
            simulator.start()
            self.pid = simulator.pid

    with envs(Simulated, 2, workers=1) as batch:
        pids = batch.call("pid")
        assert all(map(psutil.pid_exists, pids))
    assert all(map(is_gone, pids))


@pytest.mark.slow
def test_every_env_is_closed_however_long_that_takes(tmp_path):
    class Slow(Counter):
        def close(self):
            time.sleep(1)
            (tmp_path / str(id(self))).touch()

    open_envs(Slow, 8, workers=1).close()
    assert len(list(tmp_path.iterdir())) == 8


def test_an_env_that_hangs_with_the_gil_is_named_and_ended():
    class Stuck(Counter):
        def step(self, action):
            return sum(range(10**15))

    with pytest.raises(TimeoutError, match="env 0 of Stuck, has not finished `step`"):
        learner_for("PPO").fit(Stuck, 8, num_envs=1, workers=1, worker_timeout=1, verbose=0)
    assert not multiprocessing.active_children()


def test_a_timeout_without_workers_is_warned_of():
    with pytest.warns(UserWarning, match="`worker_timeout` has no effect"):
        learner_for("PPO").fit(Counter, 8, num_envs=1, worker_timeout=1, verbose=0)


def test_a_lambda_can_be_set_as_an_attribute():
    with envs(Counter, 2, workers=2) as batch:
        batch.set_attr("length", lambda x: 2 * x)
        assert batch.call("length", 4) == [8, 8]


SPAWNING = """
import multiprocessing, gymnasium as gym
from tfrnnpolicy.envs import open_envs
def main():
    multiprocessing.set_start_method("spawn", force=True)
    gym.register("Late-v0", "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=7)
    envs = open_envs("Late-v0", 2, workers=1)
    print(envs.time_limit)
    envs.close()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("guard", "words"), [('if __name__ == "__main__": ', "7"), ("", "Put the code that")]
)
def test_spawned_workers_know_late_ids_and_name_a_missing_guard(guard, words, tmp_path):
    (tmp_path / "script.py").write_text(f"{SPAWNING}{guard}main()")
    done = subprocess.run(
        [sys.executable, tmp_path / "script.py"], capture_output=True, text=True, check=False
    )
    assert words in (done.stdout if guard else done.stderr.splitlines()[-1])


@pytest.mark.slow
def test_a_saved_model_in_a_forked_process_answers_or_names_the_formats_that_do(tmp_path, monkeypatch):
    monkeypatch.setattr(forked, "PATIENCE", 3)
    path = trp.LSTMPolicy(BOX, CHOICE, seed=0).export(tmp_path)
    actor, rows = trp.Actor(path), np.linspace(-9, 9, 1000, dtype="float32")[:, None]
    expected = actor.act(rows, actor.initial_state(1000)).action
    for deed in (lambda _: actor, lambda _: trp.Actor(path)):

        class Serving(Counter):
            def serve(self, deed=deed):
                return deed(self).act(rows, actor.initial_state(1000)).action

        with envs(Serving, 1, workers=1, worker_timeout=60) as batch:
            try:
                assert np.array_equal(batch.call("serve")[0], expected)
            except RuntimeError as error:
                assert "'onnx' or 'litert'" in str(error)


@pytest.mark.parametrize("core", ["lstm", "transformer", "linear"])
def test_a_seed_gives_the_same_weights_in_threads_at_once(core):
    expected = tiny(core).get_weights()
    with ThreadPoolExecutor(4) as pool:
        assert all(same(policy.get_weights(), expected) for policy in pool.map(tiny, [core] * 4))
