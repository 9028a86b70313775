"""Keras' ladder on a learner: settings, a loss of your own, `train_step`, metrics and sources."""

import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf
from kit import (
    LEARNERS,
    OFFLINE,
    Counter,
    batch_of,
    fix_outputs,
    learner_for,
    logged,
    same,
    snapshot,
    tiny,
    updater_of,
)
from support import assert_close, perturbed

import tfrnnpolicy as trp

EPISODES = logged([4, 1, 3])


def in_graph(learner, optimizer=None, **options):
    learner.compile(optimizer, jit_compile=False, **options)
    return learner


@keras.saving.register_keras_serializable("tests")
class Guessing(trp.Learner):
    """Predicts rewards with a layer of its own."""

    batch_fields = ("rewards",)
    guess_weight = trp.Setting.number(0)

    def __init__(self, policy, offset=0.0):
        super().__init__(policy, learning_rate=0.05)
        self.guess_weight = 1.0
        self.offset = offset
        self.guess = keras.layers.Dense(1, kernel_initializer="zeros")

    def compute_losses(self, batch, outputs):
        error = self.guess(outputs.features)[..., 0] + self.offset - batch["rewards"]
        return trp.Losses().add("error", error**2, self.guess_weight).add("reward", batch.rewards, 0)


def test_terms_are_masked_means_and_weight_0_only_logs():
    rewards = EPISODES._steps["rewards"]
    learner = Guessing(tiny(), offset=1.0)
    learner.guess_weight = 3
    error = np.square(1 - rewards).mean()
    logs = learner.evaluate(EPISODES)
    del logs["action_accuracy"]
    assert_close(logs, {"error": error, "reward": rewards.mean(), "loss": 3 * error})


def test_a_users_learner_is_trained_saved_and_resumed(tmp_path):
    def run(epochs, **options):
        learner = Guessing(tiny(None), offset=0.5)
        learner.learning_rate_schedule = "constant"
        learner.fit(EPISODES, epochs=epochs, verbose=0, seed=0, **options)
        return learner

    run(1, checkpoint_dir=tmp_path)
    whole = run(3)
    assert whole.guess.kernel.numpy().any() and same(
        snapshot(run(3, checkpoint_dir=tmp_path)), snapshot(whole)
    )
    whole.guess_weight = 7
    whole.save(tmp_path / "learner.keras")
    loaded = keras.saving.load_model(tmp_path / "learner.keras")
    assert same(snapshot(loaded), snapshot(whole))
    assert (loaded.offset, loaded.guess_weight, loaded.learning_rate_schedule) == (0.5, 7, "constant")


def test_settings_and_attributes_take_effect_when_set():
    learner, batch = in_graph(Guessing(tiny(None))), batch_of(EPISODES)
    first = learner.test_on_batch(batch)
    compiled, learner.guess_weight = updater_of(learner).compiled_updates, 2
    assert learner.test_on_batch(batch)["loss"] == pytest.approx(2 * first["loss"])
    assert updater_of(learner).compiled_updates is compiled
    learner.offset = 5.0
    assert learner.test_on_batch(batch)["error"] > first["error"] + 10
    learner.learning_rate, before = 0, learner.get_weights()[2:]
    learner.train_on_batch(batch)
    assert same(before[1:], learner.get_weights()[3:])


@pytest.mark.parametrize("name", LEARNERS)
def test_every_argument_is_a_checked_attribute(name):
    learner = getattr(trp, name)(tiny(None))
    chosen = {
        "PPO": {"learning_rate": 0.005, "discount": 0.999, "gae_lambda": 0.9, "value_weight": 1},
        "SAC": {"learning_rate": 0.0015, "warmup_steps": 1000, "discount": 0.95, "target_rate": 0.05},
        "IQL": {"learning_rate": 0.004},
    }.get(name, {})
    for argument in list(inspect.signature(type(learner)).parameters.values())[1:-1]:
        assert getattr(learner, argument.name) == pytest.approx(chosen.get(argument.name, argument.default))
        with pytest.raises(ValueError, match=f"`{argument.name}`"):
            setattr(learner, argument.name, "wrong")


def test_what_the_replay_depends_on_cannot_change():
    with pytest.raises(AttributeError, match="Make a new learner.*n_step=3"):
        learner_for("R2D2", tiny(None)).n_step = 3


def test_ppo_follows_changes_that_a_callback_makes():
    def change(epoch, _):
        learner.rollout_length, learner.entropy_weight, learner.update_epochs = 4, 5.0, 3

    learner = learner_for("PPO", tiny(None), "graph", target_kl=None, barrier_weight=0)
    logs = learner.fit(
        Counter(), 16, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=change)], verbose=0
    ).history
    bonus = np.add(logs["policy_loss"], logs["value_loss"]) - logs["loss"]
    assert bonus / logs["entropy"] == pytest.approx([0, 5], abs=1e-4)
    assert learner.optimizer.iterations.numpy() == 1 + 2 * 3


@pytest.mark.parametrize(
    "schedule", [lambda done: 1 + 8 * done, keras.optimizers.schedules.PolynomialDecay(1, 4, 9)]
)
def test_a_setting_follows_a_schedule(schedule, tmp_path):
    learner = in_graph(Guessing(tiny(None)))
    learner.guess_weight = learner.learning_rate = schedule
    logs = learner.fit(EPISODES, epochs=4, verbose=0).history
    assert np.divide(logs["loss"], logs["error"]) == pytest.approx([1, 3, 5, 7]) == logs["learning_rate"]
    if inspect.isfunction(schedule):
        with pytest.warns(UserWarning, match="present value is saved"):
            learner.save(tmp_path / "learner.keras")
    else:
        learner.save(tmp_path / "learner.keras")
        assert keras.saving.load_model(tmp_path / "learner.keras").guess_weight == 9


class Counting(trp.BC):
    def __init__(self, policy):
        super().__init__(policy)
        self.calls = self.add_weight((), "zeros", trainable=False)
        self.rows = keras.metrics.Sum(name="rows")

    def train_step(self, batch):
        self.calls.assign_add(1)
        self.rows.update_state(tf.cast(tf.reduce_any(batch["mask"], 1), tf.float32))
        return {**super().train_step(batch), "answer": 42, "rows": self.rows.result()}

    def test_step(self, batch):
        return {**super().test_step(batch), "answer": 43}


def test_overridden_steps_run_for_each_update_within_one_call():
    learner = Counting(tiny(None))
    logs = learner.fit(logged([2] * 11), epochs=2, batch_size=1, validation_data=EPISODES, verbose=0).history
    assert learner.calls.numpy() == learner.optimizer.iterations.numpy() == 22
    assert (logs["answer"], logs["val_answer"], logs["rows"]) == ([42] * 2, [43] * 2, [11] * 2)


class FromScratch(trp.Learner):
    def train_step(self, batch):
        with tf.GradientTape() as tape:
            outputs = self.policy.unroll(
                batch["observations"], mask=batch["mask"], is_first=batch["is_first"]
            )
            loss = trp.masked_mean(-outputs.distribution.log_prob(batch["actions"]), batch["loss_mask"])
        variables = self.policy.network.actor_variables
        self.optimizer.apply(tape.gradient(loss, variables), variables)
        return {"loss": loss}


def test_a_train_step_written_from_scratch_equals_cloning():
    learners = [in_graph(kind(tiny(), max_gradient_norm=None)) for kind in (FromScratch, trp.BC)]
    for learner in learners:
        learner.fit(EPISODES, epochs=3, batch_size=2, verbose=0, seed=0)
    assert_close(*(learner.policy.get_weights() for learner in learners), 1e-4)


def test_metrics_leave_padding_out(tmp_path):
    policy = tiny(None)
    fix_outputs(policy.network, [0, 1], 0)
    learner = trp.BC(policy, learning_rate=0)
    learner.compile(metrics=["accuracy", keras.metrics.SparseCategoricalCrossentropy(name="nats")])
    logs = learner.fit(EPISODES, epochs=2, batch_size=2, validation_data=logged([5]), verbose=0).history
    assert logs["accuracy"] == pytest.approx([EPISODES._steps["actions"].mean()] * 2)
    assert logs["val_accuracy"] == pytest.approx([logged([5])._steps["actions"].mean()] * 2)
    assert logs["nats"] == pytest.approx(logs["loss"], 1e-5)
    learner.save(tmp_path / "learner.keras")
    assert "accuracy" in keras.saving.load_model(tmp_path / "learner.keras").evaluate(EPISODES)


@pytest.mark.parametrize("name", LEARNERS)
def test_evaluate_gives_the_logs_of_fit_and_changes_nothing(name):
    learner = learner_for(name, perturbed(tiny(None)), learning_rate=0)
    fitted = learner.fit(*((EPISODES,) if name in OFFLINE else (Counter(), 8)), epochs=1, verbose=0).history
    before = snapshot(learner)
    played = learner.evaluate(Counter, 3, seed=0)
    assert (played["episode_return"], played["episodes"]) == (8, 3) and np.isfinite(played["loss"])
    if name in ("BC", "R2D2"):
        measured = learner.evaluate(EPISODES)
        del measured["action_accuracy"]  # only validation reports it
        assert_close(measured, {key: fitted[key][0] for key in measured})
    assert same(before, snapshot(learner))


def test_initial_epoch_and_validation_freq():
    history = learner_for("BC", tiny(None), learning_rate=1, learning_rate_schedule="linear").fit(
        EPISODES, epochs=8, initial_epoch=2, validation_data=EPISODES, validation_freq=3, verbose=0
    )
    assert history.epoch == [2, 3, 4, 5, 6, 7] and len(history.history["val_loss"]) == 2
    assert history.history["learning_rate"] == pytest.approx(1 - np.arange(2, 8) / 8)
    logs = learner_for("PPO", tiny(None)).fit(Counter(), 32, epochs=4, initial_epoch=3, verbose=0).history
    assert logs["env_steps"] == [8]


class Repeating(trp.Source):
    epochs = 2

    def rounds(self, epoch):
        windows = batch_of(EPISODES)
        for _ in range(3):
            yield [trp.Minibatches(windows)]


def test_a_users_own_source():
    learner = learner_for("BC", tiny(None))
    assert len(learner.fit(Repeating(), verbose=2).history["loss"]) == 2
    assert learner.optimizer.iterations.numpy() == 6
    with pytest.raises(ValueError, match="`epochs` does not apply to a `Source`"):
        learner.fit(Repeating(), epochs=3)


class Noisy(trp.OffPolicyLearner):
    """Plain Q-learning with a field of its own, in public names."""

    def __init__(self, policy, **options):
        super().__init__(policy, **options)
        self.critic, self.lagging = trp.Critic(policy), trp.Critic(policy)
        self.add_target(self.lagging, self.critic)

    def prepare_batch(self, arrays, rng):
        return {**super().prepare_batch(arrays, rng), "doubled": 2 * arrays["rewards"]}

    def compute_losses(self, batch, outputs):
        q = self.critic.values(self.critic.features(batch), batch["actions"]).q
        return trp.Losses().add("error", trp.losses.squared_error(q, batch["doubled"])).add("q", q, 0)


def test_a_users_learner_with_a_replay():
    learner = Noisy(tiny(None), warmup_steps=0, learning_rate=0.05, target_rate=1, updates_per_step=0.125)
    logs = in_graph(learner).fit(Counter, 768, sequence_length=2, burn_in=0, verbose=0, seed=0).history
    assert logs["q"][-1] == pytest.approx(4, abs=0.2)
    assert_close(learner.lagging.weights, learner.critic.weights)


def losing(compute_losses):
    return in_graph(type("Mine", (trp.Learner,), {"compute_losses": compute_losses})(tiny(None)))


@pytest.mark.parametrize(
    ("compute_losses", "message"),
    [
        (
            lambda _, batch, out: trp.Losses().add("x", tf.reduce_mean(out.value)),
            r"'x' has shape \[\]: expected \[B, T\]",
        ),
        (
            lambda _, batch, out: trp.Losses().add("x", out.features),
            r"'x' has shape \[3, 4, 8\]: expected \[B, T\]",
        ),
        (
            lambda _, batch, out: trp.Losses().add("x", out.value[:, :1]),
            r"\[3, 1\]: expected \[B, T\] = \[3, 4\]",
        ),
        (
            lambda _, batch, out: trp.Losses().add("x", batch["reward"]),
            "no field 'reward': expected one of.*'rewards'",
        ),
        (lambda _, batch, out: out.value, "expected `Losses"),
        (lambda _, batch, out: trp.Losses().add("x", out.value, 0), "No trainable weight has a gradient"),
        (
            lambda _, batch, out: trp.Losses().add("x", out.value).add("x", out.value),
            "already have a term 'x'",
        ),
    ],
)
def test_a_wrong_loss_is_named_at_the_first_update(compute_losses, message):
    learner = losing(compute_losses)
    with pytest.raises((ValueError, TypeError, KeyError), match=message):
        learner.fit(EPISODES, epochs=1, verbose=0)


def test_what_a_learner_does_not_do_names_the_right_call():
    learner = learner_for("BC", tiny(None))
    for call in (learner, learner.predict, learner.predict_on_batch, learner.export):
        with pytest.raises(NotImplementedError, match=r"Use its `\.policy`"):
            call(np.zeros((1, 2, 1)))
    with pytest.raises(TypeError, match="does not take `loss`.*`compute_losses`"):
        learner.compile("adam", loss="mse")
    with pytest.raises(TypeError, match="overrides `compute_loss`.*`compute_losses"):
        type("Mine", (trp.BC,), {"compute_loss": lambda *_: 0.0})(tiny(None)).fit(EPISODES)
    with pytest.raises(TypeError, match=r"`policy.fit\(x, y\)`"):
        learner.fit(np.zeros((1, 2, 1)), np.zeros((1, 2)))
    lines = []
    learner.summary(print_fn=lambda line, **_: lines.append(line))
    assert learner.count_params() > learner.policy.count_params() and lines and '"BC"' in learner.to_json()
