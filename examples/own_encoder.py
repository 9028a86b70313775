"""Your own encoder and padding observation. It divides by a list's length, so zeros would break it."""

import gymnasium as gym
import keras
import tensorflow as tf

import tfrnnpolicy as trp

ENV = "tfrnnpolicy/Dispatch-v0"


@keras.saving.register_keras_serializable("example")
class MeanJob(keras.layers.Layer):
    """The mean of the jobs' features. It gets `Padded` lists of single steps, `[N, width, features]`."""

    def __init__(self, units: int = 16, **kwargs):
        super().__init__(**kwargs)
        self.dense = keras.layers.Dense(units, "relu")

    def build(self, jobs_shape):
        """The dense layer builds itself on its first call."""

    def call(self, jobs: trp.Padded):
        present = tf.sequence_mask(jobs.lengths, tf.shape(jobs.values)[1], tf.float32)
        total = tf.reduce_sum(self.dense(jobs.values) * tf.expand_dims(present, -1), axis=1)
        return total / tf.reduce_sum(present, axis=1, keepdims=True)


def main(env_steps: int = 60_000, seed: int = 0) -> float:
    env = gym.make(ENV)
    typical, _ = env.reset(seed=0)  # padded steps will hold this, so the encoder only ever sees valid input
    policy = trp.LSTMPolicy.from_env(
        env, encoder={"jobs": MeanJob()}, padding_observation=typical, pointer="jobs", seed=seed
    )
    trp.PPO(policy).fit(ENV, env_steps=env_steps, seed=seed)
    result = trp.evaluate(policy, ENV, seed=seed + 1000)
    print(f"{result} (the best is {env.unwrapped.best_return:g})")
    return result.mean_return


if __name__ == "__main__":
    main()
