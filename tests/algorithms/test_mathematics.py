"""Targets and losses agree with plain NumPy."""

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from kit import BOX, Counter, batch_of, fix_outputs, learner_for, logged, tiny, watch
from support import assert_close, perturbed

import tfrnnpolicy as trp
from tfrnnpolicy import losses, returns
from tfrnnpolicy.distributions import Categorical


def test_advantages_are_the_weighted_sum_of_errors_within_an_episode():
    rng = np.random.default_rng(0)
    (rewards, values, following), ended = rng.normal(size=(3, 2, 9)), rng.random((2, 9)) < 0.3
    errors, expected = rewards + 0.9 * following - values, np.zeros((2, 9))
    for row, start in np.ndindex(2, 9):
        for time in range(start, 9):
            expected[row, start] += (0.9 * 0.8) ** (time - start) * errors[row, time]
            if ended[row, time]:
                break
    assert_close(returns.generalized_advantages(rewards, values, following, ended, 0.9, 0.8), expected)


def first_rollout(policy, env, **settings):
    learner = learner_for("PPO", policy, rollout_length=4, discount=0.9, scale_rewards=False, **settings)
    calls = watch(learner, update=False)
    learner.fit(env, 1, verbose=0, seed=0)
    return calls[0][0]


@pytest.mark.parametrize(("ends", "target"), [((False, True), 20), ((True, False), 2), ((True, True), 2)])
def test_ppo_bootstraps_only_a_truncated_episode(ends, target):
    policy = tiny(None)
    fix_outputs(policy.network, [0, 0], 20)
    assert first_rollout(policy, Counter(2, ends))["value_targets"][0, [1, 3]] == pytest.approx(target)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_the_final_value_uses_the_ending_episodes_memory(mode):
    policy = perturbed(tiny())
    final = policy.unroll(np.arange(4.0).reshape(1, 4, 1)).value.numpy()[0, 3]
    assert abs(final - policy.unroll([[[3.0]]]).value.numpy()[0, 0]) > 1e-3
    env = SyncVectorEnv([lambda: Counter(3, (False, True))], autoreset_mode=mode)
    assert first_rollout(policy, env)["value_targets"][0, 2] == pytest.approx(2 + 0.9 * final, abs=1e-5)


def test_ppo_standardises_advantages_over_real_steps():
    learner = learner_for("PPO", tiny(None), discount=0, scale_rewards=False)
    rewards = np.array([[1.0, 2, 3], [6, 0, 0]])
    rollout = dict.fromkeys(("value", "next_value"), 0 * rewards)
    rollout |= dict.fromkeys(("terminated", "truncated"), rewards < 0)
    found = learner.process_rollout({**rollout, "rewards": rewards, "mask": rewards > 0})["advantages"]
    assert_close(found[rewards > 0], (np.array([1, 2, 3, 6]) - 3) / np.std([1, 2, 3, 6]))


def test_ppo_losses():
    policy, batch = tiny(None), batch_of(logged([6, 3]))
    fix_outputs(policy.network, np.log([0.25, 0.75]), 0.5)
    real, batch["advantages"] = batch["mask"], batch["rewards"]
    ratio, gain = np.where(batch["actions"], 0.75, 0.25)[real] / np.exp(-0.7), batch["advantages"][real]
    expected = {
        "policy_loss": -np.minimum(ratio * gain, ratio.clip(0.8, 1.2) * gain).mean(),
        "value_loss": 0.5 * np.square(0.5 - batch["value_targets"][real]).mean(),
        "entropy": -0.25 * np.log(0.25) - 0.75 * np.log(0.75),
        "kl": (ratio - 1 - np.log(ratio)).mean(),
    }
    expected["clip_fraction"] = (np.abs(ratio - 1) > 0.2).mean()
    expected["barrier"] = -np.log([0.25, 0.75]).mean()
    expected["loss"] = expected["policy_loss"] + 0.5 * expected["value_loss"] - 0.1 * expected["entropy"]
    expected["loss"] -= 0.3 * np.log([0.25, 0.75]).mean()
    learner = learner_for("PPO", policy, clip=0.2, value_weight=0.5, entropy_weight=0.1, barrier_weight=0.3)
    assert_close(learner.test_on_batch(batch), expected)


def test_the_barrier_pulls_on_a_hopeless_choice_and_never_on_a_forbidden_one():
    logits = tf.constant([[[0.0, -200.0, 5.0]]])
    with tf.GradientTape() as tape:
        tape.watch(logits)
        barrier = losses.log_barrier(Categorical(logits, [[[True, True, False]]]))
    assert_close(barrier, np.array([[100.0]]))
    assert_close(tape.gradient(barrier, logits), np.array([[[0.5, -0.5, 0]]]))


@pytest.mark.parametrize("steps", [1, 3, None])
def test_n_step_returns_stop_at_episode_ends(steps):
    # A terminated episode, a truncated one with its final observation, an unfinished one, and padding.
    batch = {"is_first": [0, 3, 8], "terminated": [2], "mask": range(11)}
    batch = {name: np.isin(np.arange(12), slots)[None] for name, slots in batch.items()}
    rewards, values = np.random.default_rng(0).normal(size=(2, 12)).astype("float32")

    def expected(time, left):
        if time in (7, 10) or not left:
            return values[time]
        return rewards[time] + (0 if time == 2 else 0.9 * expected(time + 1, left - 1))

    batch = {name: tf.constant(value) for name, value in {**batch, "rewards": rewards[None]}.items()}
    if steps is None:
        found = returns.discounted_returns(batch, tf.constant(values[None]), 0.9)
    else:
        found = returns.n_step_returns(batch, values[None], 0.9, steps)
    assert_close(found[0, :11], np.array([expected(time, steps or 99) for time in range(11)]))
    counted = returns.has_target({**batch, "loss_mask": batch["mask"]})
    assert np.flatnonzero(~counted[0]).tolist() == [7, 10, 11]


def test_rescaling_and_its_inverse():
    values = np.array([-1e6, -30, -1e-4, 0, 1e-6, 0.5, 1e3, 1e6])
    expected = np.sign(values) * (np.sqrt(np.abs(values) + 1) - 1) + 1e-3 * values
    np.testing.assert_allclose(returns.squash(values.astype("float32")), expected, rtol=1e-5)
    np.testing.assert_allclose(returns.unsquash(expected.astype("float32")), values, rtol=1e-5)


def test_priorities_mix_the_maximum_and_mean_of_counted_steps():
    errors = tf.constant([[1, -3, np.nan], [np.nan] * 3])
    assert_close(losses.sequence_priorities(errors, ~tf.math.is_nan(errors), 0.9), np.array([2.9, 0]))


def test_marwils_weight_is_bounded():
    weights = losses.advantage_weights(tf.constant([-1e30, 0.5, 1e30]), 2.0, 20.0)
    assert_close(weights, np.array([0, np.e, 20]))


@pytest.mark.parametrize("truncated", [False, True])
def test_marwil_weights_by_returns_and_bootstraps_truncated_episodes(truncated):
    policy, batch = tiny(None), batch_of(logged([3], truncated=truncated), lookahead=1)
    fix_outputs(policy.network, [0, 0], 2)
    found = learner_for("MARWIL", policy, discount=0.9, gae_lambda=1, beta=2, max_weight=1.5).test_on_batch(
        batch
    )
    paid = [*batch["rewards"][0, :3], 2.0 * truncated]
    advantages = np.array([np.polyval(paid[time:][::-1], 0.9) for time in range(3)]) - 2
    assert found["value_loss"] == pytest.approx(0.5 * np.square(advantages).mean(), 1e-5)
    assert found["policy_loss"] == pytest.approx(np.exp(2 * advantages).clip(0, 1.5).mean() * np.log(2), 1e-4)


def one_step(action, allowed):
    """A step that pays 1, and the observation after it."""
    return {
        "observations": np.zeros((1, 2, 1)),
        "actions": [[action, action]],
        "rewards": [[1.0, 0.0]],
        "terminated": [[False, False]],
        "loss_mask": [[True, False]],
        "action_mask": [allowed],
    }


def three_choices():
    return trp.Policy(BOX, spaces.Discrete(3), units=8, masked_actions=True, seed=0)


@pytest.mark.parametrize(("online", "target"), [([100, 2, 5], 3.5), ([100, 5, 2], 2.0)])
def test_r2d2_values_the_online_networks_best_allowed_action(online, target):
    learner = learner_for("R2D2", three_choices(), discount=0.5, rescale_values=False, behavior_weight=0)
    fix_outputs(learner.policy.network, online, 0)
    fix_outputs(learner.target_network, [100, 2, 5], 3.5)  # Q is 2 and 5 for the allowed actions
    found = learner.test_on_batch(one_step(0, [[1, 0, 0], [0, 1, 1]]))
    assert_close(
        found,
        {"q": 0.0, "action_accuracy": 1.0, "td_error": target, "behavior_loss": 0.0}
        | dict.fromkeys(("loss", "td_loss"), 0.5 * target**2),
    )


def test_r2d2_rescales_targets_and_penalises_unlogged_actions():
    learner = learner_for("R2D2", three_choices(), discount=0.5, behavior_weight=2)
    fix_outputs(learner.policy.network, [0, 0, 0], 0)
    fix_outputs(learner.target_network, [0, 0, 0], 3.015)  # 15, rescaled
    target = np.sqrt(9.5) - 1 + 0.0085
    found = learner.test_on_batch(one_step(0, [[1, 1, 0], [1, 1, 1]]))
    assert found["loss"] == pytest.approx(0.5 * target**2 + 2 * np.log(2), 1e-5)


def test_exploration_obeys_the_mask():
    part = Categorical(tf.constant([[9.0, 3, 1, 0]]), tf.constant([[False, True, True, False]]))
    assert_close(part.epsilon_greedy([0.2]).probs_parameter(), np.array([[0, 0.9, 0.1, 0]]))
    ladder = learner_for("R2D2", tiny(None), epsilon=0.5, epsilon_spread=2).exploration_inputs
    assert_close([ladder(3, False), ladder(3, True)], [np.array([0.5, 0.25, 0.125]), np.ones(3)])


def test_sac_targets_the_lower_soft_value_of_the_allowed_actions():
    learner = learner_for("SAC", three_choices(), discount=0.5, temperature=0.2, behavior_weight=0)
    fix_outputs(learner.policy.network, [50, 0, 0], 0)
    scores = [[1, 7, 7], [2, 7, 7], [100, 2, 5], [100, 6, 6]]
    for critic, bias in zip([*learner.q_networks, *learner.target_networks], scores):
        for layer, value in ((critic.scores.output_layer, bias), (critic.base.output_layer, [0])):
            layer.set_weights([0 * layer.kernel, np.array(value, "float32")])
    target = 1 + 0.5 * (3.5 + 0.2 * np.log(2))
    found = learner.test_on_batch(one_step(0, [[1, 0, 0], [0, 1, 1]]))
    assert found["critic_loss"] == pytest.approx(0.5 * ((1 - target) ** 2 + (2 - target) ** 2), 1e-5)
    assert found["actor_loss"] == pytest.approx(-1)


@pytest.mark.parametrize(("wanted", "rises"), [(5.0, True), (-5.0, False)])
def test_sac_tunes_its_temperature_towards_the_target_entropy(wanted, rises):
    learner = learner_for("SAC", tiny(None), temperature=0.2, target_entropy=wanted, behavior_weight=0)
    learner.train_on_batch(batch_of(logged([3])))
    change = np.exp(learner._log_temperature.numpy()) - 0.2
    assert change > 1e-5 if rises else change < -1e-5


@pytest.mark.parametrize("name", ["SAC", "R2D2"])
def test_targets_start_equal_and_follow_at_their_rate(name):
    learner = learner_for(name, target_rate=0.25)
    watch(learner, update=False)
    learner.fit(logged([3, 2]), epochs=1, verbose=0)
    learner.compile(learner.optimizer, run_eagerly=True)
    targets, sources = zip(*learner._targets.weights)
    before = [target.numpy() for target in targets]
    assert_close(before, sources, 0)
    learner.train_on_batch(batch_of(logged([3, 2])))
    assert_close(targets, [0.75 * old + 0.25 * new.numpy() for old, new in zip(before, sources)], 1e-6)
