"""Scoring and recording policies, alone and as a callback."""

import functools

import keras
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from kit import Counter, fix_outputs, learner_for, logged, tiny
from support import assert_close, perturbed

import tfrnnpolicy as trp
from tfrnnpolicy.envs import Dispatch


@pytest.fixture(scope="module")
def policy():
    return tiny(masked_actions=True)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_each_env_plays_its_quota(policy, mode):
    makers = [functools.partial(Counter, length, (False, True), masked=True) for length in (1, 3)]
    env = SyncVectorEnv(makers, autoreset_mode=mode)
    result = trp.evaluate(policy, env, 5)
    assert result.lengths.tolist() == [1, 1, 1, 3, 3] and result.returns.tolist() == [2, 2, 2, 6, 6]
    assert "return 3.6 (standard deviation 1.96) over 5 episodes" in str(result)
    episodes = trp.record(policy, env, 3, greedy=False)
    assert episodes._steps["observations"].ravel().tolist() == [0, 0, 0, 1, 2]
    assert episodes._store.finals["observations"].ravel().tolist() == [1, 1, 3]
    assert episodes.masked and not episodes.terminated.any()
    assert trp.evaluate(policy, env, 1).lengths.tolist() == [1]


def test_an_export_plays_as_its_policy_does(tmp_path):
    policy = perturbed(tiny("gru", Dispatch(4), pointer="jobs", previous_reward=True))
    path, env = policy.export(tmp_path / "policy"), functools.partial(Dispatch, 4)
    live, exported = (trp.evaluate(player, env, 7, seed=3) for player in (policy, path))
    assert live.std_return > 0 and live.returns.tolist() == exported.returns.tolist()
    recorded = trp.record(path, env, 7, seed=3)
    assert_close(recorded.returns, live.returns)
    assert trp.evaluate(path, env, 7, seed=3, greedy=False).returns.tolist() != live.returns.tolist()


def test_bad_arguments(policy):
    with pytest.raises(RuntimeError, match="env 0 has not ended after `max_episode_steps`=5"):
        trp.evaluate(policy, lambda: Counter(99, masked=True), 2, max_episode_steps=5)
    with pytest.raises(ValueError, match="gives no mask"):
        trp.evaluate(policy, Counter)
    with pytest.raises(ValueError, match="does not fit the policy"):
        trp.evaluate(policy, "CartPole-v1")
    with pytest.raises(TypeError, match="expected a Policy"):
        trp.evaluate(None, Counter)


class PaysForOne(Counter):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(action), *rest


def fit_evaluating(actions, callback, **options):
    """Trains a policy that is made to prefer `actions[epoch]`, and returns it with its scores."""
    learner = learner_for("BC", tiny(None))

    def prefer(epoch, _):
        fix_outputs(learner.policy.network, np.eye(2)[actions[epoch]], 0)

    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=prefer), callback]
    history = learner.fit(logged([3]), epochs=len(actions), callbacks=callbacks, verbose=0, **options)
    return learner.policy, history.history["eval_return"]


def test_evaluate_in_env_keeps_the_best_policy_across_a_resumed_run(tmp_path):
    for actions, expected in [([0, 1, 0], [0, 4, 0]), ([0, 1, 0, 0], [0, 4, 0, 0])]:
        callback = trp.EvaluateInEnv(PaysForOne, 1, filepath=tmp_path / "best.keras")
        policy, scores = fit_evaluating(actions, callback, checkpoint_dir=tmp_path)
        assert scores == expected and callback.best_return == 4
        assert trp.evaluate(policy, PaysForOne, 1).mean_return == 4


def test_evaluate_in_env_stops_at_its_goal():
    assert fit_evaluating([0, 1, 0], trp.EvaluateInEnv(PaysForOne, 1, stop_at=4))[1] == [0, 4]
