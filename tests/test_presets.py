"""Every preset is made of arguments that exist, and trains."""

import dataclasses

import pytest

import tfrnnpolicy as trp


@pytest.mark.parametrize("name", trp.presets.names())
def test_a_preset_builds_and_its_budget_is_whole_rollouts(name):
    preset = trp.presets.get(name)
    learner = preset.build(seed=0)
    rollout = learner.get_config()["rollout_length"] * preset.fit_options.get("num_envs", 16)
    assert preset.fit_options["env_steps"] % rollout == 0


def test_a_varied_preset_trains_with_the_callers_options():
    preset = dataclasses.replace(trp.presets.get("repeat-previous-easy"), core="none")
    policy, history = preset.train(seed=0, env_steps=102, num_envs=2, verbose=0)
    assert policy.core is None and history.history["env_steps"] == [102]


def test_changing_a_preset_leaves_the_named_one_as_it_was():
    trp.presets.get("cartpole").fit_options["env_steps"] = 1
    assert trp.presets.get("cartpole").fit_options["env_steps"] == 98_304
    with pytest.raises(ValueError, match="cartpole"):
        trp.presets.get("cart-pole")
