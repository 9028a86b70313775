"""The statistics by which learners scale their rewards, and choose their horizon."""

from __future__ import annotations

import math

import keras
import numpy as np

from tfrnnpolicy._internal import tensors
from tfrnnpolicy._internal.versions import AddedState
from tfrnnpolicy.data.batch import Arrays
from tfrnnpolicy.encoders.seen_ranges import Greatest
from tfrnnpolicy.encoders.statistics import Total

# The means follow about this many rollouts. An earlier policy's rewards may be of quite another size.
_ROLLOUTS_REMEMBERED = 10
_NO_LENGTH = 2.0**40  # Weights must be finite.


class RewardStatistics(AddedState):
    """Moving averages over the real steps of recent rollouts. Each weight holds a count, and then its means.

    Attributes:
        centers: 1 if the learner's critic learns centered values.
        lengths: The time steps of the shortest finished episode, and of the longest one, finished or not.
        cost_price: What a unit of cost is worth in rewards at first, and the logarithm of its change since.
    """

    since_version = 3

    def __init__(self) -> None:
        super().__init__()
        self.centers = self.add_state(0)
        self.cost_price = self.add_state(np.zeros(2))
        self.episode_ends = self.add_state(np.zeros(2), dtype="float64")
        self.lengths = self.add_state([_NO_LENGTH, 0])
        self.rewards = self.add_state(np.zeros(4), dtype="float64")
        self.returns = self.add_state(np.zeros(3), dtype="float64")

    @property
    def episode_length(self) -> float:
        """Time steps for each episode that ended; infinite if none has."""
        end_rate = float(tensors.read(self.episode_ends)[1])
        return 1 / end_rate if end_rate else math.inf

    @property
    def length_range(self) -> tuple[float, float]:
        """Time steps of the shortest and the longest episode; infinite if none has ended."""
        shortest, longest = tensors.read(self.lengths).tolist()
        return (shortest, longest) if shortest < _NO_LENGTH else (math.inf, math.inf)

    def count_episodes(self, ended: np.ndarray, total: Total) -> None:
        """Takes in a flag for each real step, `[steps]`, that is true where an episode ended."""
        _update_means(self.episode_ends, [ended], total)

    def count_lengths(self, lengths: np.ndarray, ended: np.ndarray, greatest: Greatest) -> None:
        """Takes in how long each real step's episode has lasted, `[steps]`, and where episodes ended."""
        shortest, longest = tensors.read(self.lengths).tolist()
        extremes = [-lengths[ended].astype(float).min(initial=shortest), lengths.max(initial=int(longest))]
        found = np.abs(greatest(np.array(extremes)))
        if found.tolist() != [shortest, longest]:
            self.lengths.assign(found.astype(np.float32))

    def centered(self, rollout: Arrays, discount: float, total: Total) -> tuple[np.ndarray, float]:
        """The rewards `[N, T]` with a mean of 0, and the root mean square of the original rewards.

        Subtracting the mean from every step would change what is best: an early end would then cost nothing.
        Instead one constant is subtracted from every value, which leaves each advantage as it is. A step that
        goes on gives up `1 - discount` of that constant, and a terminal step gives up all of it.
        """
        real, rewards = rollout["mask"], rollout["rewards"].astype(np.float64)
        terminated = rollout["terminated"]
        samples = [rewards[real], np.square(rewards[real]), terminated[real]]
        mean, mean_square, termination_rate = _update_means(self.rewards, samples, total)
        shares, mean_share = 1 - discount * ~terminated, 1 - discount * (1 - termination_rate)
        offsets = mean * shares / mean_share if mean_share else mean
        return np.where(real, rewards - offsets, 0.0), math.sqrt(mean_square)

    def return_deviation(self, returns: np.ndarray, total: Total) -> float:
        """Takes in the discounted returns of the real steps, `[steps]`, and gives their recent deviation."""
        mean, mean_square = _update_means(self.returns, [returns, np.square(returns)], total)
        return math.sqrt(max(mean_square - mean**2, 0.0))


def _update_means(state: keras.Variable, samples: list[np.ndarray], total: Total) -> list[float]:
    """Moves each mean in `state` towards that of its samples, `[steps]`, over all workers."""
    steps, *sums = total([len(samples[0]), *(values.sum() for values in samples)])
    rollouts, *means = tensors.read(state)
    if steps:
        rate = 1 / min(rollouts + 1, _ROLLOUTS_REMEMBERED)
        means = [mean + rate * (summed / steps - mean) for mean, summed in zip(means, sums)]
        state.value.assign(np.array([rollouts + 1, *means]), read_value=False)
    return [float(mean) for mean in means]


class RewardScale(AddedState):
    """One over the root mean square of the rewards that were not 0, so that rare rewards of 1 stay 1."""

    since_version = 2

    def __init__(self) -> None:
        super().__init__()
        self.adapts = self.add_state(1, in_older_files=0)
        self.totals = self.add_state([0, 0], dtype="float64")  # their count, and the sum of their squares
        self.factor = self.add_state(1)

    def update(self, rewards: np.ndarray) -> None:
        paid = rewards[rewards != 0].astype(np.float64)
        if len(paid) and tensors.read(self.adapts):
            count, squares = totals = tensors.read(self.totals) + [len(paid), np.square(paid).sum()]
            self.totals.value.assign(totals, read_value=False)
            self.factor.value.assign(np.float32(np.sqrt(count / squares)), read_value=False)
