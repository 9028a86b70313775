"""Your own algorithm: a `keras.Model` whose `train_step` is written over `policy.unroll`."""

import keras
import numpy as np
import tensorflow as tf

import tfrnnpolicy as trp

ENV = "tfrnnpolicy/RecallCue-v0"


class RewardWeightedCloning(keras.Model):
    """Clones each logged episode in proportion to its return."""

    def __init__(self, policy: trp.Policy):
        super().__init__()
        self.policy, self.built = policy, True

    def train_step(self, batch: dict) -> dict:
        returns = tf.reduce_sum(tf.where(batch["mask"], batch["rewards"], 0.0), axis=1, keepdims=True)
        with tf.GradientTape() as tape:
            out = self.policy.unroll(batch["observations"], batch["seq_lens"], is_first=batch["is_first"])
            loss = trp.masked_mean(-returns * out.distribution.log_prob(batch["actions"]), out.mask)
        variables = self.policy.trainable_variables
        # The value head has no gradient.
        pairs = [pair for pair in zip(tape.gradient(loss, variables), variables) if pair[0] is not None]
        self.optimizer.apply_gradients(pairs)
        return {"weighted_loss": loss}


def main(episodes: int = 2000, epochs: int = 8) -> float:
    policy = trp.GRUPolicy.from_env(ENV, seed=0)
    logs = trp.record(policy, ENV, episodes=episodes, greedy=False, seed=0)  # an untrained policy guesses
    policy.adapt(logs)  # a learner would do this itself
    model = RewardWeightedCloning(policy)
    model.compile(optimizer=keras.optimizers.Adam(3e-3))
    model.fit(logs.to_dataset(batch_size=50, seed=0), epochs=epochs, shuffle=False)
    result = trp.evaluate(policy, ENV, seed=1)
    print(f"The logs return {np.mean(logs.returns):.2f}. Trained on them: {result}")
    return result.mean_return


if __name__ == "__main__":
    main()
