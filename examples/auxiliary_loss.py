"""PPO with a loss of your own beside its usual ones: the policy's features must also predict the reward."""

import keras

import tfrnnpolicy as trp

ENV = "tfrnnpolicy/RecallCue-v0"


@keras.saving.register_keras_serializable("example")
class PredictingPPO(trp.PPO):
    def __init__(self, policy: trp.Policy, **options):
        super().__init__(policy, **options)
        self.guess = keras.layers.Dense(1)  # trained, saved and checkpointed like any Keras attribute

    def compute_losses(self, batch: trp.Batch, outputs: trp.Unrolled) -> trp.Losses:
        error = (self.guess(outputs.features)[..., 0] - batch["rewards"]) ** 2
        return super().compute_losses(batch, outputs).add("reward_error", error, weight=0.1)


def main(env_steps: int = 30_000, seed: int = 0) -> float:
    keras.utils.set_random_seed(seed)  # for `guess`
    policy = trp.GRUPolicy.from_env(ENV, units=32, seed=seed)
    learner = PredictingPPO(policy, rollout_length=12, entropy_weight=0.02, learning_rate=3e-3)
    errors = learner.fit(ENV, env_steps, epochs=5, seed=seed).history["reward_error"]
    result = trp.evaluate(policy, ENV, seed=seed + 1000)
    print(f"The error in the reward went from {errors[0]:.3f} to {errors[-1]:.3f}. Greedy play: {result}")
    return result.mean_return


if __name__ == "__main__":
    main()
