"""A head with a distribution of your own, trained, saved and exported: coin flips for a Discrete(2)."""

import keras
import tensorflow as tf

import tfrnnpolicy as trp

ENV = "tfrnnpolicy/RecallCue-v0"


class Bernoulli(trp.distributions.ActionDistribution):
    def __init__(self, logit: tf.Tensor):
        super().__init__(tf.int32, {"logit": logit})
        self.logit = logit  # [B, T]

    def layout(self):
        return tf.unstack(tf.shape(self.logit)), []  # the batch's axes, and the action's own

    def score(self, value):
        return -tf.nn.softplus(tf.where(value == 1, -self.logit, self.logit))

    def from_noise(self, noise):
        return tf.cast(noise[..., 0] < tf.sigmoid(self.logit), tf.int32)

    def mode(self):
        return tf.cast(self.logit > 0, tf.int32)

    def entropy(self):
        return tf.nn.softplus(self.logit) - self.logit * tf.sigmoid(self.logit)


@keras.saving.register_keras_serializable("example")
class CoinHead(trp.heads.Head):
    def create(self, spec: trp.heads.HeadSpec):
        self.logit = keras.Sequential([*spec.hidden_layers(), keras.layers.Dense(1, None, False, "zeros")])

    def distribution(self, features: trp.heads.Features, action_mask: tf.Tensor):
        return Bernoulli(self.logit(features.values)[..., 0])


def main(env_steps: int = 30_000, seed: int = 0) -> float:
    policy = trp.GRUPolicy.from_env(ENV, units=32, action_head=CoinHead(), seed=seed)
    learner = trp.PPO(policy, rollout_length=12, entropy_weight=0.02, learning_rate=3e-3)
    learner.fit(ENV, env_steps, epochs=5, seed=seed)
    policy.save("runs/own_head/policy.keras")
    exported = keras.saving.load_model("runs/own_head/policy.keras").export("runs/own_head/export")
    result = trp.evaluate(exported, ENV, seed=seed + 1000)
    print(f"Saved, reloaded and exported, it gets a {result} (the best is 1)")
    return result.mean_return


if __name__ == "__main__":
    main()
