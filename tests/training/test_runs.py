"""However a run stops, little is lost; and nothing passes from one run to another unasked."""

import functools
import os
import signal
import warnings

import keras
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from kit import Counter, batch_of, learner_for, logged, same, tiny, watch

import tfrnnpolicy as trp
from tfrnnpolicy.cli.run_folder import RunFolder
from tfrnnpolicy.training import checkpoint_file

EPISODES = logged([3, 2, 3, 1])


class Stopping(Counter):
    """After `steps` steps it raises, or interrupts the process `pid`."""

    def __init__(self, steps, pid=None):
        super().__init__()
        self.steps, self.pid = steps, pid

    def step(self, action):
        self.steps -= 1
        if self.steps == -1 and self.pid:
            os.kill(self.pid, signal.SIGINT)
        elif self.steps == -1:
            raise OSError("the simulator broke")
        return super().step(action)


@settings(max_examples=12, deadline=None, derandomize=True, phases=[Phase.generate])
@given(
    name=st.sampled_from(["PPO", "R2D2"]),
    overlap=st.booleans(),
    workers=st.sampled_from([None, 1]),
    by_signal=st.booleans(),
    rounds=st.floats(2, 3.9),
)
def test_a_stopped_run_loses_at_most_a_round(tmp_path_factory, name, overlap, workers, by_signal, rounds):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    folder, length = tmp_path_factory.mktemp("run"), 8 if name == "PPO" else 128
    options = {"num_envs": 1, "epochs": 1, "workers": workers, "checkpoint_dir": folder, "verbose": 0}
    options |= {"sequence_length": 4, "batch_size": 2, "burn_in": 0}

    def learner():
        return learner_for(name, tiny(None), "graph", overlap=overlap)

    stops = functools.partial(Stopping, int(rounds * length), os.getpid() if by_signal else None)
    with pytest.raises(KeyboardInterrupt if by_signal else OSError):
        learner().fit(stops, 6 * length, **options)
    assert (
        checkpoint_file.read(folder / checkpoint_file.FILE_NAME)["source"]["done"]
        >= (int(rounds) - 1) * length
    )
    resumed = learner()
    resumed.fit(functools.partial(Stopping, -1), 6 * length, **options)
    assert resumed.env_steps == 6 * length


@pytest.mark.parametrize("callbacks", [[], [keras.callbacks.SwapEMAWeights(swap_on_epoch=True)]])
def test_a_fit_without_updates_says_so_and_leaves_averaged_weights_alone(callbacks):
    learner = learner_for("R2D2", warmup_steps=1000)
    learner.compile(keras.optimizers.Adam(use_ema=True), run_eagerly=True)
    before = [weight.numpy() for weight in learner.trainable_weights]
    with pytest.warns(UserWarning, match="made no update.*`warmup_steps`"):
        learner.fit(Counter, 500, callbacks=callbacks, verbose=0)
    assert same(before, [weight.numpy() for weight in learner.trainable_weights])


def test_one_callback_keeps_each_policys_own_best():
    best = trp.EvaluateInEnv(Counter, 1)
    first, second = (learner_for("BC", tiny(seed=seed)) for seed in (0, 1))
    first.fit(EPISODES, epochs=1, callbacks=[best], verbose=0)
    best.best_return = 100
    second.fit(EPISODES, epochs=1, callbacks=[best], verbose=0)
    assert best.best_return == 8 and not same(first.policy.get_weights(), second.policy.get_weights())


def test_another_seed_or_env_is_not_resumed(tmp_path):
    def fit(env=Counter, seed=0, policy_seed=0):
        learner = learner_for("PPO", tiny(seed=policy_seed))
        learner.fit(env, 8, num_envs=1, seed=seed, checkpoint_dir=tmp_path, verbose=0)

    fit()
    with pytest.raises(ValueError, match="its `seed` is 0, and ours 1"):
        fit(seed=1)
    with pytest.raises(ValueError, match="its env class is Counter, and ours Stopping"):
        fit(functools.partial(Stopping, -1))
    with pytest.warns(UserWarning, match="has `seed=1`, and is given the weights"):
        fit(policy_seed=1)


def test_another_order_of_conditional_parts_is_not_resumed(tmp_path):
    space = spaces.Dict(a=spaces.Discrete(2), b=spaces.Discrete(2))
    actions = {"a": np.zeros(2, int), "b": np.ones(2, int)}
    episodes = trp.Episodes.from_arrays(np.ones((2, 1)), actions, np.ones(2), [0, 1], action_space=space)

    def fit(order):
        learner = learner_for("BC", tiny(None, episodes, action_head=trp.heads.Conditional(order)))
        learner.fit(episodes, epochs=1, checkpoint_dir=tmp_path, verbose=0)

    fit(["a", "b"])
    with pytest.raises(ValueError, match="another architecture"):
        fit(["b", "a"])


def test_an_earlier_call_on_other_episodes_is_not_resumed(tmp_path):
    def script(first):
        learner = learner_for("BC")
        for episodes in (first, EPISODES):
            learner.fit(episodes, epochs=1, checkpoint_dir=tmp_path, verbose=0)

    script(logged([2, 2]))
    script(logged([2, 2]))
    with pytest.raises(ValueError, match="other data: its log is 2 episodes"):
        script(logged([2, 2, 2]))


@pytest.mark.parametrize("key", ["kl", "epoch", "eval_return"])
def test_a_key_of_info_cannot_replace_a_metric(key):
    with pytest.raises(ValueError, match=f"names '{key}', which `fit` logs itself"):
        learner_for("PPO").fit(Counter, 8, num_envs=1, info_keys=[key], verbose=0)
    with pytest.raises(ValueError, match="would replace `eval_return`"):
        trp.EvaluateInEnv(Counter, info_keys=["return"])


def test_a_key_like_a_formula_is_text_in_a_spreadsheet(tmp_path):
    RunFolder(tmp_path).write_metrics({"loss": [-1.0], "=1+1": [2.0]})
    assert (tmp_path / "metrics.csv").read_text() == "epoch,loss,'=1+1\n1,-1.0,2.0\n"


def test_an_attribute_that_keeps_causing_traces_is_named():
    class Counting(trp.PPO):
        rollouts = 0

        def process_rollout(self, rollout):
            self.rollouts += 1
            return super().process_rollout(rollout)

    learner = Counting(tiny(None), rollout_length=2, update_epochs=1)
    learner.compile(run_eagerly=True)
    with pytest.warns(UserWarning, match="`rollouts` keeps changing"):
        learner.fit(Counter, 10, num_envs=1, verbose=0)


def test_an_evaluation_may_have_more_workers_than_episodes():
    callback = trp.EvaluateInEnv(Counter, episodes=2, workers=3)
    assert learner_for("BC").fit(EPISODES, epochs=1, callbacks=[callback], verbose=0).history[
        "eval_return"
    ] == [8]


def test_sac_refuses_a_mixture_before_training():
    with pytest.raises(TypeError, match="which SAC needs. Leave `action_head` out"):
        trp.SAC(
            trp.Policy(Counter.observation_space, spaces.Box(-1, 1, (1,)), action_head=trp.heads.Mixture(2))
        )


def test_sac_measures_an_env_with_the_loss_that_it_trains_there():
    default, plain = (learner_for("SAC", behavior_weight=weight) for weight in (None, 0))
    plain.set_weights(default.get_weights())
    assert default.evaluate(Counter, 2, seed=0) == plain.evaluate(Counter, 2, seed=0)
    assert default.evaluate(EPISODES) != plain.evaluate(EPISODES)


def test_a_callback_cannot_set_a_scheduled_rate():
    learner = learner_for("BC", learning_rate=lambda progress: 1e-3)
    with pytest.raises(ValueError, match="ReduceLROnPlateau cannot set the learning rate"):
        learner.fit(EPISODES, callbacks=[keras.callbacks.ReduceLROnPlateau("loss")], verbose=0)


def test_terminate_on_nan_sees_a_nan_loss():
    class Broken(trp.BC):
        def compute_losses(self, batch, outputs):
            return super().compute_losses(batch, outputs).add("constant", np.nan * batch["rewards"])

    learner = Broken(tiny(None))
    learner.compile(run_eagerly=True)
    assert learner.fit(EPISODES, epochs=5, callbacks=[keras.callbacks.TerminateOnNaN()], verbose=0).epoch == [
        0
    ]


def test_restoring_the_best_weights_does_not_rewind_the_env_steps():
    stopping = keras.callbacks.EarlyStopping("episode_return", patience=2, restore_best_weights=True)
    learner = learner_for("PPO")
    history = learner.fit(Counter, 80, num_envs=1, callbacks=[stopping], verbose=0).history
    assert learner.env_steps == history["env_steps"][-1] == 24


def test_a_run_with_swapped_averages_resumes_exactly(tmp_path):
    def fit(folder, stop_at=None):
        def stop(epoch, _):
            if epoch == stop_at:
                raise KeyboardInterrupt

        learner = learner_for("BC")
        learner.compile(keras.optimizers.Adam(0.1, use_ema=True, ema_momentum=0.5), run_eagerly=True)
        callbacks = [
            keras.callbacks.LambdaCallback(on_epoch_begin=stop),
            keras.callbacks.SwapEMAWeights(True),
        ]
        learner.fit(
            EPISODES, epochs=4, seed=0, callbacks=callbacks, checkpoint_dir=tmp_path / folder, verbose=0
        )
        return learner.policy.get_weights()

    with pytest.raises(KeyboardInterrupt):
        fit("stopped", 2)
    for resumed, straight in zip(fit("stopped"), fit("straight")):
        np.testing.assert_allclose(resumed, straight, atol=1e-5)


def test_gradients_reach_the_steps_before_a_late_loss_mask_unless_they_are_burn_in():
    def warm_up_steps(batch):
        learner = learner_for("BC")
        calls = watch(learner)
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            learner.train_on_batch(batch)
        return calls[0][0]["burn_in"]["mask"].sum() if "burn_in" in calls[0][0] else 0

    late = batch_of(logged([4, 4]))
    late["loss_mask"] &= np.arange(4) == 3
    assert warm_up_steps(late) == 0
    assert warm_up_steps(batch_of(logged([4, 4]), 2, burn_in=2)) == 4


def test_progress_that_goes_to_a_file_has_no_control_codes(capsys):
    learner_for("PPO").fit(Counter, 128, num_envs=2, verbose=1)
    printed = capsys.readouterr().out
    assert "episode_return" in printed and not {*"\x1b\r\b"} & {*printed}
