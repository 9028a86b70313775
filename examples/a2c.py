"""Your own on-policy algorithm: advantage actor-critic (Mnih et al. 2016), with a memory."""

import keras

import tfrnnpolicy as trp

ENV = "tfrnnpolicy/RecallCue-v0"


@keras.saving.register_keras_serializable("example")
class A2C(trp.OnPolicyLearner):
    """One pass over each rollout, along the gradient of `log_prob * advantage`."""

    discount = trp.Setting.number(0, 1)
    entropy_weight = trp.Setting.number(0)

    def __init__(self, policy: trp.Policy, discount: float = 0.9, entropy_weight: float = 0.02, **options):
        super().__init__(policy, **options)
        self.discount = discount
        self.entropy_weight = entropy_weight

    def process_rollout(self, rollout: trp.Arrays) -> trp.Arrays:
        rewards = self.scaled_rewards(rollout, self.discount)
        ended = rollout["terminated"] | rollout["truncated"]
        advantages = trp.returns.generalized_advantages(
            rewards,
            rollout["value"],
            rollout["next_value"],
            ended,
            self.discount,
            trace=1.0,
            mask=rollout["mask"],
        )
        return {"advantages": advantages, "value_targets": advantages + rollout["value"]}

    def compute_losses(self, batch: trp.Batch, outputs: trp.Unrolled) -> trp.Losses:
        log_prob = outputs.distribution.log_prob(batch["actions"])
        return (
            trp.Losses()
            .add("policy_loss", -log_prob * batch["advantages"])
            .add("value_loss", trp.losses.squared_error(outputs.value, batch["value_targets"]), 0.5)
            .add("entropy", outputs.distribution.entropy(), -self.entropy_weight)
        )


def main(env_steps: int = 60_000, seed: int = 0) -> float:
    policy = trp.GRUPolicy.from_env(ENV, units=32, seed=seed)
    A2C(policy, rollout_length=12, learning_rate=3e-3).fit(ENV, env_steps, epochs=5, seed=seed)
    result = trp.evaluate(policy, ENV, seed=seed + 1000)
    print(f"{result} (the best is 1, and 0.5 without memory)")
    return result.mean_return


if __name__ == "__main__":
    main()
