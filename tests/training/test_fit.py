"""What `fit` feeds to the updates, what it logs, and how it works with Keras' callbacks."""

import contextlib
import csv
import functools

import keras
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from kit import (
    OFFLINE,
    ONLINE,
    Counter,
    learner_for,
    logged,
    same,
    snapshot,
    tiny,
    updater_of,
    watch,
)
from support import CORES, assert_close, perturbed

import tfrnnpolicy as trp
from tfrnnpolicy.envs import RecallCue

MODES = ["NextStep", "SameStep", "Disabled"]


def two_counters(mode="NextStep", lengths=(3, 5), kind=SyncVectorEnv, **options):
    return kind([functools.partial(Counter, length, **options) for length in lengths], autoreset_mode=mode)


@pytest.mark.parametrize(("core", "burn_in"), [*((core, 0) for core in CORES), ("gru", 2), ("gru", 5)])
def test_every_rollout_is_fresh_and_replays_as_it_was_collected(core, burn_in):
    policy = perturbed(tiny(core, previous_action=True, previous_reward=True))
    learner = learner_for("PPO", policy, rollout_length=12, learning_rate=0.05)
    errors = []

    def check_first(windows, rows):
        # The mean of `r - 1 - log(r)` is about half the squared difference of the log-probabilities.
        errors.append(np.sqrt(2 * abs(updater_of(learner).run_test(windows, rows[0]).result()["kl"])))

    calls = watch(learner, before=check_first)
    env = two_counters(lengths=(3, 14))
    learner.fit(env, 40, sequence_length=4, burn_in=burn_in, batch_size=6, verbose=0, seed=0)
    assert len(errors) == 2 and max(errors) < 1e-5
    assert sum(windows["loss_mask"].sum() for windows, *_ in calls) == learner.env_steps == 41


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ONLINE)
def test_only_real_steps_are_counted_and_stored(name, mode):
    learner = learner_for(name, tiny(None, masked_actions=True), "graph")
    calls, env = watch(learner, update=False), two_counters(mode, (4, 4), ends=(False, True), masked=True)
    logs = learner.fit(env, 150, epochs=1, verbose=0, seed=0).history
    assert (logs["episode_return"], logs["episode_length"]) == ([8], [4])
    assert logs["env_steps"] == [learner.policy.network.normalizer.moments[0].count.numpy()]
    assert calls and logs["env_steps"][0] >= 150
    for windows, *_ in calls:
        seen = windows["observations"][..., 0]
        assert set(seen[windows["loss_mask"]]) == {0, 1, 2, 3}
        np.testing.assert_array_equal(windows["is_first"][windows["mask"]], seen[windows["mask"]] == 0)
        assert name == "PPO" or seen[windows["mask"]].max() == 4


@pytest.mark.parametrize("name", ["SAC", "R2D2"])
def test_a_final_observation_may_allow_no_action(name):
    learner = learner_for(name, tiny(None, masked_actions=True))
    env = functools.partial(Counter, ends=(False, True), masked=True)
    assert np.isfinite(learner.fit(env, 128, verbose=0, seed=0).history["loss"]).all()


def test_r2d2_stores_states_and_sets_priorities():
    policy = perturbed(tiny("user", normalize_observations=False))
    learner = learner_for("R2D2", policy, learning_rate=0)
    calls = watch(learner)
    learner.fit(lambda: Counter(8), 128, sequence_length=4, burn_in=1, verbose=0, seed=0)
    windows, after_three = calls[0][0], policy.unroll(np.arange(3.0).reshape(1, 3, 1)).state.numpy()
    late = windows["burn_in"]["mask"]
    assert 0 < late.sum() < len(late)
    assert_close(windows["state"], np.where(late, after_three, 0.25))
    assert len(set(learner._replay.priorities.values)) > 3


@pytest.mark.parametrize("name", ONLINE)
def test_one_seed_reproduces_a_run(name):
    def run(seed):
        learner = learner_for(name, tiny(None, RecallCue()))
        learner.fit(RecallCue, 128, num_envs=16, batch_size=16, verbose=0, seed=seed)
        return learner.policy.get_weights()

    first = run(0)
    assert same(first, run(0)) and not same(first, run(1))


def test_sync_and_async_envs_train_alike():
    def run(kind):
        learner = learner_for("PPO", tiny(None))
        with contextlib.closing(two_counters(kind=kind)) as env:
            learner.fit(env, 20, verbose=0, seed=0)
        return snapshot(learner)

    assert same(run(SyncVectorEnv), run(AsyncVectorEnv))


def test_a_second_call_goes_on_with_the_same_replay():
    learner = learner_for("SAC", tiny(None), "graph", warmup_steps=128, updates_per_step=1 / 32)
    calls, stops_at_nan = watch(learner, update=False), keras.callbacks.TerminateOnNaN()
    learner.fit(Counter, 256, sequence_length=4, callbacks=[stops_at_nan], verbose=0, seed=0)
    assert sum(len(rows) for _, rows, _ in calls) == 4
    assert learner.fit(Counter, 128, verbose=0).history["env_steps"] == [384] == [len(learner._replay)]
    assert sum(len(rows) for _, rows, _ in calls) == 8
    with pytest.raises(ValueError, match="already cut"):
        learner.fit(Counter, 128, sequence_length=5)


@pytest.mark.parametrize(
    ("env_steps", "is_trained", "warmup"),
    [(5_000, False, 1_000), (30_000, False, 3_000), (500_000, False, 10_000), (30_000, True, 1_000)],
)
def test_sac_warms_up_for_a_tenth_of_a_new_policys_run(env_steps, is_trained, warmup):
    policy = tiny(None)
    if is_trained:
        policy.mark_trained()
    learner = trp.SAC(policy)
    assert learner.warmup_steps == 1_000
    calls = watch(learner, update=False)
    stop = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: setattr(learner, "stop_training", bool(calls))
    )
    learner.fit(Counter, env_steps, callbacks=[stop], verbose=0, seed=0)
    assert warmup < learner.env_steps <= warmup + 3 * 128


@pytest.mark.parametrize(("given", "expected"), [(None, [0.004, 0.0015]), (0.004, [0.004, 0.004])])
def test_sacs_default_rate_follows_the_source(given, expected, tmp_path):
    learner = learner_for("SAC", tiny(None), learning_rate=given, learning_rate_schedule="constant")
    on_logs = learner.fit(logged([4, 3]), epochs=1, verbose=0, seed=0).history["learning_rate"]
    learner.save(tmp_path / "sac.keras")
    learner = keras.saving.load_model(tmp_path / "sac.keras")
    again = learner.fit(logged([4, 3]), epochs=1, verbose=0, seed=0).history["learning_rate"]
    assert again == on_logs
    in_envs = learner.fit(Counter, 128, sequence_length=4, verbose=0, seed=0).history["learning_rate"]
    assert [*on_logs, *in_envs] == pytest.approx(expected)


@keras.saving.register_keras_serializable("tests")
class SACWithBonus(trp.SAC):
    def __init__(self, policy, bonus):
        super().__init__(policy)
        self.bonus = bonus


def test_a_subclass_of_sac_keeps_its_arguments_and_the_default_rate(tmp_path):
    SACWithBonus(tiny(None), 0.1).save(tmp_path / "sac.keras")
    loaded = keras.saving.load_model(tmp_path / "sac.keras")
    assert loaded.bonus == 0.1
    assert loaded.learning_rate * loaded.learning_rate_factor(0) == pytest.approx(0.004)


def test_prefill_counts_towards_the_warm_up():
    learner = learner_for("R2D2", tiny(None), "graph", warmup_steps=200)
    calls = watch(learner, update=False)
    learner.fit(Counter, 128, prefill=logged([50] * 4), verbose=0, seed=0)
    assert len(learner._replay) == 328 and calls[0][0]["observations"].max() > 4
    assert calls[0][2]["behavior_weight"] == 0


@pytest.mark.parametrize(
    ("batch_size", "sizes", "words"), [(3, [3, 3], "on 3 sequences"), (4, [4, 2], "on up to 4 sequences")]
)
def test_the_plan_of_a_round_is_printed_and_is_what_happens(batch_size, sizes, words, capsys):
    learner = trp.PPO(tiny(None), rollout_length=4, update_epochs=3)
    calls = watch(learner, update=False)
    learner.fit(Counter, 24, num_envs=6, batch_size=batch_size, verbose=2, seed=0)
    assert f"3 passes of 2 updates, {words} of 4 steps." in capsys.readouterr().out
    batches = [windows["loss_mask"][row[row >= 0]] for windows, rows, _ in calls for row in rows]
    assert [batch.any(1).sum() for batch in batches] == sizes * 3


@pytest.mark.parametrize("name", OFFLINE)
def test_the_plan_is_printed_and_is_what_happens(name, capsys):
    learner, episodes = learner_for(name, tiny(None)), logged([60] * 10)
    calls = watch(learner, update=False)
    learner.fit(episodes, epochs=1, sequence_length=20, batch_size=8, burn_in=3, verbose=2)
    assert capsys.readouterr().out.startswith(str(episodes.plan(20, 8, 3)))
    batches = [windows["loss_mask"][row] for windows, rows, _ in calls for row in rows]
    assert [batch.any(1).sum() for batch in batches] == [8, 8, 8, 6]
    used = np.concatenate([windows["observations"][windows["loss_mask"]] for windows, *_ in calls])
    assert sorted(used.ravel()) == list(range(600))
    for source in (episodes, episodes.to_dataset()):
        calls.clear()
        learner.fit(source, epochs=2, steps_per_epoch=11, verbose=0)
        assert sum(len(rows) for _, rows, _ in calls) == 22


def test_validation_is_by_episode_and_changes_nothing():
    episodes, (first, second) = logged([3, 4, 2, 5]), (learner_for("BC") for _ in range(2))
    train, held_out = episodes.split(0.25)
    logs = first.fit(episodes, epochs=1, validation_split=0.25, verbose=0, seed=0).history
    second.fit(train, epochs=1, verbose=0, seed=0)
    assert same(snapshot(first), snapshot(second))
    assert logs["val_loss"] == pytest.approx(
        [second.test_on_batch(next(iter(held_out.to_dataset())))["loss"]]
    )


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [("constant", [1, 1, 1]), ("linear", [1, 2 / 3, 1 / 3]), ("cosine", [1, 0.75, 0.25])],
)
def test_schedules_span_the_call(schedule, factors):
    for name, arguments in {
        "BC": {"source": logged([3])},
        "PPO": {"source": Counter(), "env_steps": 24},
    }.items():
        learner = learner_for(name, tiny(None), learning_rate_schedule=schedule)
        calls = watch(learner, update=False)
        learner.fit(**arguments, epochs=3, verbose=0)
        assert [controls["rate"] for *_, controls in calls] == pytest.approx(factors)


def test_the_schedule_multiplies_the_rate_that_callbacks_set():
    learner = learner_for("BC", tiny(None), learning_rate_schedule="linear", max_gradient_norm=1e-3)
    learner.compile(keras.optimizers.SGD(9.0), jit_compile=False)
    weights = []

    def note(*_):
        weights.append(np.concatenate([w.numpy().ravel() for w in learner.policy.trainable_weights]))

    callbacks = [
        keras.callbacks.LearningRateScheduler(lambda epoch, _: [1.0, 4.0][epoch]),
        keras.callbacks.LambdaCallback(on_train_begin=note, on_epoch_end=note),
    ]
    logs = learner.fit(logged([3]), epochs=2, callbacks=callbacks, verbose=0).history
    assert logs["learning_rate"] == [1, 4]
    assert np.linalg.norm(np.diff(weights, axis=0), axis=1) == pytest.approx([1e-3, 2e-3], 1e-2)


def test_ppo_stops_a_rollouts_updates_when_the_kl_is_too_large():
    learner = learner_for("PPO", tiny(None), update_epochs=6, target_kl=1e-9)
    learner.fit(Counter(), 8, verbose=0, seed=0)
    assert learner.optimizer.iterations.numpy() == 2


def test_after_cloning_ppo_first_trains_only_the_value():
    policy, found = tiny(None), []
    learner_for("BC", policy).fit(logged([4]), epochs=1, verbose=0)

    def note(*_):
        found.append([part.get_weights() for part in (policy.network.actor, policy.network.value_head)])

    watcher = keras.callbacks.LambdaCallback(on_train_begin=note, on_epoch_end=note)
    learner_for("PPO", policy, warmup_rollouts=1).fit(Counter(), 16, callbacks=[watcher], verbose=0, seed=0)
    assert [list(map(same, found[i], found[i + 1])) for i in (0, 1)] == [[True, False], [False, False]]


@pytest.mark.parametrize("length", [4, 12])
def test_early_stopping_knows_that_a_higher_return_is_better(length):
    class Rising(Counter):
        steps = 0

        def step(self, action):
            self.steps += 1
            observation, _, *rest = super().step(action)
            return observation, float(min(self.steps, 24)), *rest

    learner, stopper = (
        learner_for("PPO", tiny(None)),
        keras.callbacks.EarlyStopping("episode_return", patience=2),
    )
    watch(learner, update=False)
    found = learner.fit(Rising(length), 160, callbacks=[stopper], verbose=0).history["episode_return"]
    assert np.isnan(found[0]) == (length == 12)
    assert stopper.best == found[-1] == 24 * length and len(found) < 10


def test_history_progress_bar_and_file_callbacks(tmp_path, capsys):
    learner = learner_for("PPO", tiny(None))
    callbacks = [
        keras.callbacks.ModelCheckpoint(str(tmp_path / "{epoch}.keras")),
        keras.callbacks.ModelCheckpoint(tmp_path / "best.keras", "episode_return", save_best_only=True),
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        keras.callbacks.TensorBoard(tmp_path / "board", histogram_freq=1, update_freq=1),
    ]
    history = learner.fit(Counter(12), 32, epochs=2, callbacks=callbacks, seed=0)
    assert history.epoch == [0, 1] and history.history["env_steps"] == [16, 32]
    printed = capsys.readouterr().out
    assert "Epoch 2/2" in printed and "2/2" in printed.split("Epoch 2/2")[1]
    assert "episode_return: 24" in printed and "s/round" in printed and "nan" not in printed
    with open(tmp_path / "log.csv") as stream:
        assert [float(row["loss"]) for row in csv.DictReader(stream)] == history.history["loss"]
    assert same(snapshot(keras.saving.load_model(tmp_path / "2.keras")), snapshot(learner))
    assert (tmp_path / "best.keras").exists()
    assert any(b"epoch_episode_return" in path.read_bytes() for path in tmp_path.glob("board/train/events*"))

    (axes,) = trp.plot_history(history, tmp_path / "curve.png", title="$5 a $").axes
    assert axes.lines[0].get_xydata().tolist() == [[16, 24], [32, 24]]
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")


def test_labelled_groups_are_drawn_as_medians_under_their_own_labels():
    runs = [{"env_steps": [1, 2], "episode_return": [0, top]} for top in (1, 2, 9)]
    (axes,) = trp.plot_history({"_rate $1$": runs, "one": runs[2]}).axes
    assert [line.get_ydata().tolist() for line in axes.lines] == [[0, 2], [0, 9]]
    first, second = (text.get_text() for text in axes.get_legend().get_texts())
    assert first.startswith("_rate $1$") and second == "one"
    with pytest.raises(ValueError, match=r"`history\['none'\]` is an empty list"):
        trp.plot_history({"some": runs, "none": []})


def test_plots_of_logs():
    figure = trp.plot_history({"loss": [2, 1], "val_loss": [3, 2], "eval_return": [0, 1]})
    assert [len(axes.lines) for axes in figure.axes] == [1, 2]
    with pytest.raises(ValueError, match="neither a return nor a loss"):
        trp.plot_history({})


def test_a_short_last_call_makes_only_its_own_updates_and_no_new_trace():
    learner = trp.BC(tiny(None))
    learner.fit(logged([3] * 11), epochs=2, batch_size=1, verbose=0)
    assert learner.optimizer.iterations.numpy() == 22
    assert len(updater_of(learner).compiled_updates.traces) == 1
