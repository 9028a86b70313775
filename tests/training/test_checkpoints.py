"""A saved learner goes on exactly where it was, and no accident leaves a broken checkpoint."""

import json
import os
import signal
import time
import types

import keras
import numpy as np
import pytest
from kit import LEARNERS, Counter, batch_of, learner_for, logged, same, snapshot, tiny, watch

import tfrnnpolicy as trp
from tfrnnpolicy.training import checkpoint_file

EPISODES = logged([3, 2, 3, 1])


def interrupt(epoch):
    def hook(number, _):
        if number == epoch:
            raise KeyboardInterrupt

    return keras.callbacks.LambdaCallback(on_epoch_end=hook)


@pytest.mark.parametrize("name", LEARNERS)
@pytest.mark.slow
def test_two_updates_a_reload_and_two_more_equal_four(name, tmp_path):
    def two_updates(learner):
        return [learner.train_on_batch(batch) for batch in batches], snapshot(learner)

    # Continuous actions make SAC's updates depend on its random state.
    env = types.SimpleNamespace(
        observation_space=Counter.observation_space, action_space=Counter.observation_space
    )
    env = env if name == "SAC" else None
    batches = [batch_of(logged(lengths)) for lengths in ([2, 1], [1, 2])]
    batches = [{**batch, "actions": batch["actions"][..., None]} if env else batch for batch in batches]
    straight, fresh = (learner_for(name, tiny("gru", env, seed=seed)) for seed in (0, 1))
    two_updates(straight)
    straight.save(tmp_path / "learner.keras")
    straight.save_weights(tmp_path / "learner.weights.h5")
    fresh.load_weights(tmp_path / "learner.weights.h5")
    loaded = keras.saving.load_model(tmp_path / "learner.keras")
    assert same(snapshot(fresh), snapshot(straight))
    assert {**loaded.get_config(), "policy": None} == {**straight.get_config(), "policy": None}
    np.testing.assert_equal(two_updates(loaded), two_updates(straight))


@pytest.mark.parametrize("name", ["SAC", "R2D2"])
def test_critics_and_targets_of_a_loaded_learner_share_no_layer(name, tmp_path):
    policy = tiny("gru", encoder=keras.layers.Dense(3), shared_memory=False)
    learner = learner_for(name, policy)
    learner.save(tmp_path / "learner.keras")
    assert same(snapshot(keras.saving.load_model(tmp_path / "learner.keras")), snapshot(learner))


def test_a_lambda_encoder_is_copied_for_critics():
    learner = learner_for("R2D2", tiny(None, encoder=keras.layers.Lambda(lambda x: 2 * x)))
    assert np.isfinite(learner.train_on_batch(batch_of(logged([3])))["loss"])


@pytest.mark.parametrize("name", ["MARWIL", "R2D2"])
def test_an_interrupted_run_on_logs_ends_exactly_as_a_whole_one(name, tmp_path):
    def run(**options):
        learner = learner_for(name, tiny(None))
        history = learner.fit(EPISODES, epochs=3, batch_size=2, verbose=0, seed=0, **options)
        return snapshot(learner), history.history, history.epoch

    with pytest.raises(KeyboardInterrupt):
        run(checkpoint_dir=tmp_path, callbacks=[interrupt(1)])
    whole = run()
    np.testing.assert_equal(run(checkpoint_dir=tmp_path), whole)
    np.testing.assert_equal(run(checkpoint_dir=tmp_path, callbacks=[interrupt(2)]), whole)


def test_a_script_with_two_calls_and_two_optimisers_resumes(tmp_path):
    def script(folder, *callbacks):
        learner = learner_for("BC", tiny(None))
        first = learner.fit(EPISODES, epochs=2, checkpoint_dir=folder, verbose=0, seed=0).history
        learner.compile("sgd", run_eagerly=True)
        second = learner.fit(EPISODES, epochs=2, checkpoint_dir=folder, callbacks=callbacks, verbose=0)
        return snapshot(learner), first, second.history

    with pytest.raises(KeyboardInterrupt):
        script(tmp_path, interrupt(1))
    np.testing.assert_equal(script(tmp_path), script(None))


def test_ctrl_c_leaves_a_usable_policy_and_the_run_resumes(tmp_path, capsys):
    class Interrupted(Counter):
        steps = 0  # of all instances, so that only the first run is interrupted

        def step(self, action):
            Interrupted.steps += 1
            if Interrupted.steps == 12:
                raise KeyboardInterrupt
            return super().step(action)

    first, second = (learner_for("PPO", tiny(None)) for _ in range(2))
    with pytest.raises(KeyboardInterrupt):
        first.fit(Interrupted(), 24, checkpoint_dir=tmp_path, verbose=0, seed=0)
    assert trp.evaluate(first.policy, Counter, 1).mean_return == 8
    calls = watch(second)
    history = second.fit(Interrupted(), 24, checkpoint_dir=tmp_path, verbose=2, seed=0)
    assert "Resuming from the checkpoint after epoch 1" in capsys.readouterr().out
    assert history.history["env_steps"] == [8, 16, 24] and second.optimizer.iterations.numpy() == 3
    assert [controls["rate"] for *_, controls in calls] == pytest.approx([2 / 3, 1 / 3])


@pytest.mark.parametrize(("kept", "stored"), [(True, 9 + 384), (False, 128)])
def test_a_checkpoint_may_hold_the_replay(kept, stored, tmp_path):
    def script(*callbacks):
        learner = learner_for("R2D2", tiny(), "graph", checkpoint_replay=kept)
        watch(learner, update=False)
        options = {"checkpoint_dir": tmp_path, "verbose": 0}
        learner.fit(lambda: Counter(9), 128, sequence_length=4, burn_in=1, prefill=EPISODES, **options)
        return learner, learner.fit(lambda: Counter(9), 256, callbacks=callbacks, **options)

    with pytest.raises(KeyboardInterrupt):
        script(interrupt(0))
    learner, history = script()
    assert history.history["env_steps"] == [256, 384]
    assert (len(learner._replay), learner._replay.sequence_length) == (stored, 4)


@pytest.fixture
def saved(tmp_path):
    learner = learner_for("BC", tiny(None))
    learner.fit(EPISODES, epochs=1, checkpoint_dir=tmp_path, verbose=0)
    return learner, tmp_path / "checkpoint.npz"


def refused(learner, path, message):
    before, content = snapshot(learner), path.read_bytes()
    with pytest.raises(ValueError, match=f"Cannot resume from .*checkpoint.npz.*{message}"):
        learner.fit(EPISODES, epochs=2, checkpoint_dir=path.parent, verbose=0, seed=5)
    assert same(before, snapshot(learner)) and path.read_bytes() == content


def test_a_checkpoint_of_another_model_is_refused(saved):
    _, path = saved
    refused(learner_for("BC", tiny(None, units=4)), path, "another architecture")
    refused(learner_for("BC", tiny("gru")), path, "its core is")
    other = learner_for("MARWIL", tiny(None))
    other.fit(EPISODES, epochs=1, verbose=0)
    refused(other, path, "its learner is BC")
    other = learner_for("BC", tiny(None))
    other.compile("sgd")
    refused(other, path, "its optimizer is Adam")


def test_a_layer_may_gain_an_option_but_not_change_one(tmp_path, monkeypatch):
    def learner(**options):
        return learner_for("BC", tiny(None, encoder=keras.layers.ReLU(**options)))

    learner().fit(EPISODES, epochs=1, checkpoint_dir=tmp_path, verbose=0)
    refused(learner(max_value=6.0), tmp_path / "checkpoint.npz", '{"max_value": null}.*{"max_value": 6.0}')

    config = keras.layers.ReLU.get_config
    monkeypatch.setattr(keras.layers.ReLU, "get_config", lambda layer: {**config(layer), "added": 1})
    begun = []
    note = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: begun.append(epoch))
    learner().fit(EPISODES, epochs=2, checkpoint_dir=tmp_path, callbacks=[note], verbose=0)
    assert begun == [1]


def test_a_checkpoint_of_other_data_is_refused_with_a_remedy_that_works(saved):
    (first, path), other_logs = saved, logged([4, 4])
    learner = learner_for("BC", tiny(None, seed=1))
    with pytest.raises(ValueError, match="is of other data.*learner.load_checkpoint"):
        learner.fit(other_logs, epochs=2, checkpoint_dir=path.parent, verbose=0)
    assert not same(learner.get_weights(), first.get_weights())
    learner.load_checkpoint(path.parent)
    assert same(learner.get_weights(), first.get_weights())
    history = learner.fit(other_logs, epochs=2, checkpoint_dir=path.parent / "next", verbose=0)
    assert history.epoch == [0, 1]
    with pytest.raises(FileNotFoundError, match="no checkpoint at"):
        learner.load_checkpoint(path.parent / "absent")


def test_a_damaged_foreign_or_newer_checkpoint_is_refused(saved):
    path, learner = saved[1], learner_for("BC", tiny(None, seed=1))
    content, arrays = path.read_bytes(), dict(np.load(path))
    last_array = content.rindex(b"\x93NUMPY") + 129
    for damaged in (b"", content[:-40], content[:last_array] + b"\xff" + content[last_array + 1 :]):
        path.write_bytes(damaged)
        refused(learner, path, "(damaged|CRC)")
    header = json.dumps({**json.loads(arrays["header"].tobytes()), "format_version": 99}).encode()
    for replaced, message in [
        ({"x": np.zeros(3)}, "not a tfrnnpolicy checkpoint"),
        (arrays | {"header": np.frombuffer(header, np.uint8)}, "format version 99"),
        (arrays | {"weights/2": np.array([print], object)}, "allow_pickle"),
    ]:
        np.savez(path, **replaced)
        refused(learner, path, message)


def test_weights_of_another_architecture_change_nothing(tmp_path):
    learner_for("MARWIL", tiny(None, head_units=[4])).save_weights(tmp_path / "other.weights.h5")
    learner = learner_for("MARWIL", tiny(None, seed=1))
    before = snapshot(learner)
    with pytest.raises(ValueError, match="could not be loaded"):
        learner.load_weights(tmp_path / "other.weights.h5")
    assert same(before, snapshot(learner))


def test_a_full_disk_keeps_the_last_checkpoint(saved):
    resource, (learner, path) = pytest.importorskip("resource"), saved
    content, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(content) // 2, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            learner.fit(EPISODES, epochs=1, checkpoint_dir=path.parent, verbose=0)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == content and os.listdir(path.parent) == [path.name]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_killing_the_writer_never_breaks_the_checkpoint(saved):
    (learner, path), rng = saved, np.random.default_rng(0)
    content, expected = checkpoint_file.read(path), snapshot(learner)
    for _ in range(20):
        replaced, child = path.stat().st_mtime_ns, os.fork()
        if not child:
            try:
                while True:
                    checkpoint_file.write(path, {**content, "epoch": 2})
            finally:
                os._exit(1)
        try:
            while path.stat().st_mtime_ns == replaced:
                assert os.waitpid(child, os.WNOHANG) == (0, 0)
            time.sleep(rng.uniform(0, 0.02))
        finally:
            os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        found = checkpoint_file.read(path)
        assert found["epoch"] == 2 and same([*found["weights"], *found["optimizer"]], expected)
    learner_for("BC", tiny(None)).fit(EPISODES, epochs=2, checkpoint_dir=path.parent, verbose=0)
    assert os.listdir(path.parent) == [path.name]
