"""Stock Keras on padded arrays: `compile`, `fit`, `evaluate` and `predict`, with no learner and no env."""

import keras
import numpy as np
from gymnasium import spaces

import tfrnnpolicy as trp


def demonstrations(count: int, seed: int) -> tuple[dict, np.ndarray]:
    """Sequences of 2 to 10 steps, in which every action is the sign of the very first observation."""
    rng = np.random.default_rng(seed)
    seq_lens = rng.integers(2, 11, count)
    observations = 50 + 10 * rng.choice([-1.0, 1.0], (count, 10, 1))
    actions = np.repeat(observations[:, :1, 0] > 50, 10, axis=1).astype(int)
    observations[np.arange(10) >= seq_lens[:, None]] = np.nan  # whatever fills the padding changes nothing
    return {"observations": observations, "seq_lens": seq_lens}, actions


def main(epochs: int = 10, seed: int = 0) -> float:
    keras.utils.set_random_seed(seed)
    policy = trp.Policy(
        spaces.Box(0, 100, (1,)), spaces.Discrete(2), core=keras.layers.LSTMCell(32), units=32
    )
    policy.compile(keras.optimizers.Adam(1e-2), metrics=["accuracy"])
    policy.fit(*demonstrations(1000, seed), epochs=epochs, validation_split=0.1)

    x, y = demonstrations(200, seed + 1)
    accuracy = policy.evaluate(x, y, return_dict=True)["accuracy"]
    steps = x["seq_lens"][0]
    print(f"Accuracy {accuracy:.3f}. Wanted {y[0, :steps]}, and got {policy.predict(x)[0, :steps]}.")
    return accuracy


if __name__ == "__main__":
    main()
