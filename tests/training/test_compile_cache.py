"""Compilations on disk save a second run its compiling, and a damaged cache changes nothing."""

import os
import subprocess
import sys

import pytest

import tfrnnpolicy as trp
from tfrnnpolicy._internal import compile_cache

SCRIPT = """
import sys, tensorflow as tf, tfrnnpolicy as trp
trp.cache_compilations(sys.argv[1])
unrelated = [tf.constant(number) for number in range(int(sys.argv[2]))]
policy = trp.Policy.from_env("CartPole-v1", units=8, seed=0)
trp.PPO(policy, rollout_length=8).fit("CartPole-v1", 256, seed=0, verbose=0)
print(sum(float(abs(weight).sum()) for weight in policy.get_weights()[-8:]))
"""

needs_support = pytest.mark.skipif(not compile_cache.IS_SUPPORTED, reason="needs TensorFlow 2.22")


@pytest.mark.slow
@needs_support
def test_a_second_run_compiles_nothing_and_a_damaged_cache_changes_nothing(tmp_path):
    def run(unrelated_work=0):
        env = {name: value for name, value in os.environ.items() if name != "TF_XLA_FLAGS"}
        command = [sys.executable, "-c", SCRIPT, tmp_path / "o'brien's \"cache\"", str(unrelated_work)]
        printed = subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout
        return printed, {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*.pb")}

    result, files = run()
    assert len(files) == 2 and run(unrelated_work=50) == (result, files)
    assert len(list(tmp_path.iterdir())) == 1
    cut, flipped = files
    cut.write_bytes(cut.read_bytes()[:1000])
    content = bytearray(flipped.read_bytes())
    content[len(content) // 2] ^= 0xFF
    flipped.write_bytes(content)
    damaged = {file: file.stat().st_mtime_ns for file in files}
    again, renewed = run()
    assert again == result and all(renewed[file] > damaged[file] for file in files)


@needs_support
def test_a_child_process_shares_the_folder_and_a_second_folder_is_warned_of(tmp_path, monkeypatch):
    monkeypatch.setenv("TF_XLA_FLAGS", "--tf_xla_auto_jit=0")
    monkeypatch.setattr(compile_cache.framework, "has_started", lambda: False)
    flags = []
    for _ in ("parent", "child"):
        monkeypatch.setattr(compile_cache, "_folder", None)
        trp.cache_compilations(tmp_path / 'a "b"')
        flags.append(os.environ["TF_XLA_FLAGS"])
    assert flags[0] == flags[1] and flags[0].startswith("--tf_xla_auto_jit=0 --")
    with pytest.warns(UserWarning, match="already kept in"):
        trp.cache_compilations(tmp_path / "other")


@needs_support
def test_asking_too_late_is_warned_of(tmp_path, monkeypatch):
    monkeypatch.setattr("tfrnnpolicy._internal.compile_cache._folder", None)
    trp.Policy.from_env("CartPole-v1", units=4)
    with pytest.warns(UserWarning, match="came too late"):
        trp.cache_compilations(tmp_path)


@needs_support
def test_a_disk_that_is_nearly_full_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setattr(compile_cache, "_folder", None)
    monkeypatch.setattr(compile_cache, "_LEAST_FREE_BYTES", 1 << 80)
    monkeypatch.setattr(compile_cache.framework, "has_started", lambda: False)
    with pytest.warns(UserWarning, match="less than 1 GB free"):
        trp.cache_compilations(tmp_path)
    assert str(tmp_path) not in os.environ.get("TF_XLA_FLAGS", "")


def test_an_older_tensorflow_is_warned_of_and_keeps_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(compile_cache, "IS_SUPPORTED", False)
    with pytest.warns(UserWarning, match="needs TensorFlow 2.22"):
        trp.cache_compilations(tmp_path)
    assert not list(tmp_path.iterdir())
