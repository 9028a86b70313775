"""IQL's losses against NumPy."""

import re

import numpy as np
import pytest
from gymnasium import spaces
from kit import BOX, fix_outputs, learner_for, logged, watch

import tfrnnpolicy as trp


def fix(layer, bias):
    layer.set_weights([0 * layer.kernel, np.array(bias, "float32")])


def test_its_losses():
    policy = trp.Policy(BOX, spaces.Discrete(3), units=8, masked_actions=True, seed=0)
    settings = {"expectile": 0.9, "beta": 0.5, "q_weight": 0, "discount": 0.5, "n_step": 1}
    learner = learner_for("IQL", policy, **settings)
    fix_outputs(policy.network, np.log([1, 3, 100]), 0)
    fix(learner.value_head.output_layer, [2])
    for critic, scores in ((learner.critic, [0, 1, 50]), (learner.target_critic, [1, 5, 50])):
        fix(critic.scores.output_layer, scores)
        fix(critic.base.output_layer, [0])
    found = learner.test_on_batch(
        {
            "observations": np.zeros((1, 2, 1)),
            "actions": [[0, 1]],
            "rewards": [[1.0, 4.0]],
            "terminated": [[False, True]],
            "action_mask": [[[1, 1, 0], [1, 1, 0]]],
        }
    )
    q_errors, advantages = np.array([0 - (1 + 0.5 * 2), 1 - 4]), np.array([1 - 2, 5 - 2])
    value_losses = np.where(advantages > 0, 0.9, 0.1) * advantages**2
    weights = np.exp(0.5 * (advantages - advantages.mean()) / advantages.std())
    assert found["critic_loss"] == pytest.approx(np.mean(q_errors**2 / 2 + value_losses), 1e-5)
    assert found["policy_loss"] == pytest.approx(np.average(-np.log([1 / 4, 3 / 4]), weights=weights), 1e-5)


def test_it_names_the_learners_for_envs():
    with pytest.raises((TypeError, ValueError), match="IQL.*logs"):
        trp.IQL(trp.Policy.from_env("CartPole-v1", units=4)).fit("CartPole-v1", 100)


@pytest.mark.parametrize(
    ("longest", "sizes", "shape"), [(64, {}, (0, 66)), (65, {}, (8, 34)), (65, {"batch_size": 1}, (0, 67))]
)
def test_long_episodes_are_cut_unless_a_size_is_given(longest, sizes, shape, capsys):
    learner = learner_for("IQL")
    calls = watch(learner, update=False)
    learner.fit(logged([longest, 3]), epochs=1, **sizes)
    assert calls[0][0]["mask"].shape[1] == shape[1]
    assert re.search(rf"burn_in +{shape[0]} ", capsys.readouterr().out)
