"""Fixed data: `Episodes` by their plan, or a user's dataset of batches."""

from __future__ import annotations

import abc
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from tfrnnpolicy._internal import checks, trees
from tfrnnpolicy._internal.storable import all_or_nothing
from tfrnnpolicy.data.batch import BURN_IN_STEPS
from tfrnnpolicy.data.windows import Windows
from tfrnnpolicy.encoders.normalizer import RealSteps
from tfrnnpolicy.logs.episodes import Episodes
from tfrnnpolicy.network import frozen
from tfrnnpolicy.network.inputs import for_statistics
from tfrnnpolicy.policy.adapting import all_steps, checked_store, warn_of_fast_actions
from tfrnnpolicy.training.learner import LearnerBase, generator_for, internals_of
from tfrnnpolicy.training.minibatches import BatchSizes, shuffled_rows
from tfrnnpolicy.training.sources.base import UPDATES_PER_CALL, Minibatches, Source, State

Logged: TypeAlias = Episodes | tf.data.Dataset

# A small log is not passed over more often than this for each default update, or it would be memorised.
_MOST_DEFAULT_PASSES = 100 / 1500
# Batches of images are large, and gain nothing from sharing a call.
_BYTES_PER_CALL = 1 << 25
# For a learner that cuts long episodes.
_LONGEST_WHOLE, _SHORT_LENGTH, _SHORT_BURN_IN, _SHORT_BATCH = 64, 32, 8, 32


class LogSource(Source):
    """Passes over fixed data."""

    step: int = 0
    endless = False

    def __init__(self, learner: LearnerBase):
        self.learner = learner
        self.cluster = internals_of(learner).cluster
        self.fixed_steps = False

    def set_length(self, epochs: int | None, steps_per_epoch: int | None) -> None:
        """Says how long to train."""
        if steps_per_epoch is not None:
            self.steps = checks.whole("steps_per_epoch", steps_per_epoch, "updates")
            self.fixed_steps = True
        elif self.endless:
            raise ValueError(
                "The dataset never ends, so `steps_per_epoch` must say how many updates make an epoch."
            )
        updates = self.learner.default_updates
        default = min(-(-updates // self.steps), round(updates * _MOST_DEFAULT_PASSES)) if self.steps else 1
        self.epochs = default if epochs is None else checks.whole("epochs", epochs, "passes over the data")

    def describe(self) -> str:
        override = f"\n`steps_per_epoch` makes an epoch {self.steps} updates instead."
        return self._describe() + (override if self.fixed_steps else "")

    def start(self, epoch: int, resumed: bool) -> int:
        # Statistics are set before training and then left alone: they must not shift under a trained policy.
        if not resumed:
            with all_or_nothing(self.learner):
                self.learner.policy.prepare_for(self._real_steps())
                for steps, real in self._real_steps():
                    self.learner.observe(steps, real)
        return epoch

    def rounds(self, epoch: int) -> Iterator[Iterable[Minibatches]]:
        for minibatches in self._remaining():
            yield self._round(minibatches)
        if not self.step:
            raise ValueError(
                "The dataset gave no batch. A generator is used up after one pass; pass a function."
            )

    def end_epoch(self) -> None:
        self.step = 0

    def get_state(self) -> State:
        return {"step": self.step}

    def set_state(self, state: State) -> None:
        self.step = state.get("step", 0)

    @abc.abstractmethod
    def one_pass(self) -> Iterator[Minibatches]:
        """Every batch once, one at a time, for measuring."""

    @abc.abstractmethod
    def sizes_for(self, held_out: Logged) -> BatchSizes:
        """The sizes in which to cut validation data."""

    @abc.abstractmethod
    def _describe(self) -> str: ...

    @abc.abstractmethod
    def _real_steps(self) -> Iterator[RealSteps]: ...

    @abc.abstractmethod
    def _remaining(self) -> Iterator[Minibatches]: ...

    def _round(self, minibatches: Minibatches) -> Iterator[Minibatches]:
        yield minibatches
        self.step += 1 if minibatches.rows is None else len(minibatches.rows)


def log_source(learner: LearnerBase, data: Logged, sizes: BatchSizes, what: str) -> LogSource:
    """The source for `Episodes` or a dataset. `what` names them in an error."""
    if isinstance(data, Episodes):
        return EpisodeSource(learner, data, sizes, what)
    if not isinstance(data, tf.data.Dataset):
        raise TypeError(f"{what}: expected Episodes or a tf.data.Dataset of batches, got {data!r:.80}.")
    return DatasetSource(learner, data, sizes)


def user_minibatches(learner: LearnerBase, batch: Mapping[str, Any]) -> Minibatches:
    """One update on a user's batch. Gradients pass through all its steps, unless it names a burn-in."""
    windows = learner.check_batch(batch)
    return Minibatches(windows, burn_in=None if BURN_IN_STEPS in windows else 0)


class EpisodeSource(LogSource):
    """With several workers, each takes its own share of every batch."""

    def __init__(self, learner: LearnerBase, episodes: Episodes, sizes: BatchSizes, what: str):
        super().__init__(learner)
        self.store = checked_store(learner.policy.network.interface, episodes, what)
        if not self.cluster.agrees(len(episodes), episodes.num_steps):
            raise ValueError(
                f"Workers differ in {what}: this one has {episodes!r}. Give them all the same episodes, "
                "and each takes its own share."
            )
        if sizes == BatchSizes() and learner.cuts_long_episodes and episodes.lengths.max() > _LONGEST_WHOLE:
            sequences = episodes.plan(_SHORT_LENGTH, 1).sequences
            sizes = BatchSizes(_SHORT_LENGTH, min(_SHORT_BATCH, sequences), _SHORT_BURN_IN)
        self.plan = episodes.plan(sizes.sequence_length, sizes.batch_size, sizes.burn_in or 0)
        self.steps = self.plan.steps_per_epoch
        self.sequence_length = self.plan.sequence_length
        self.windows = Windows(self.store, self.plan.sequence_length, self.plan.burn_in, learner.lookahead)
        self._order_seed: int | None = None
        self._cache: frozen.FeatureCache | None = None

    def start(self, epoch: int, resumed: bool) -> int:
        warn_of_fast_actions(self.learner.policy.network.interface, self.store)
        return super().start(epoch, resumed)

    def end_epoch(self) -> None:
        super().end_epoch()
        self._order_seed = None

    def identity(self) -> dict[str, str]:
        size = f"{self.plan.episodes:,} episodes of {self.plan.real_steps:,} steps in all"
        return {"log": f"{size} (checksum {self.store.checksum():08x})"}

    def get_state(self) -> State:
        return {**super().get_state(), "order_seed": self._order_seed, "cut": self._sizes()}

    def set_state(self, state: State) -> None:
        if state.get("cut") == self._sizes():  # otherwise the place means nothing, and the epoch starts again
            super().set_state(state)
            self._order_seed = state["order_seed"]

    def one_pass(self) -> Iterator[Minibatches]:
        order = shuffled_rows(len(self.windows), self.plan.batch_size, 1, np.random.default_rng(0))
        return self._minibatches(order, 1)

    def sizes_for(self, held_out: Logged) -> BatchSizes:
        if not isinstance(held_out, Episodes):
            return BatchSizes()
        # They may be too few to fill a batch.
        size = min(self.plan.batch_size, held_out.plan(self.plan.sequence_length, 1).sequences)
        return BatchSizes(self.plan.sequence_length, size, self.plan.burn_in)

    def _sizes(self) -> list[int | None]:
        return [self.plan.sequence_length, self.plan.batch_size, self.steps]

    def _describe(self) -> str:
        return str(self.plan)

    def _real_steps(self) -> Iterator[RealSteps]:
        return all_steps(self.store)

    def _remaining(self) -> Iterator[Minibatches]:
        assert self.steps is not None
        if self._order_seed is None:
            self._order_seed = int(generator_for(self.learner).integers(2**63))
        rng = np.random.default_rng(self._order_seed)
        passes = -(-self.steps // self.plan.steps_per_epoch)
        order = shuffled_rows(len(self.windows), self.plan.batch_size, passes, rng)
        return self._minibatches(order[self.step : self.steps], min(UPDATES_PER_CALL, self.steps))

    def _minibatches(self, order: np.ndarray, most_at_once: int) -> Iterator[Minibatches]:
        """This worker's share of `order`, `[updates, B]`, in calls of one shape."""
        cluster, size = self.cluster, self.plan.batch_size
        order = np.pad(order, [(0, 0), (0, -size % cluster.workers)], constant_values=-1)
        order = order[:, cluster.rank :: cluster.workers]
        window_bytes = sum(array.nbytes for array in trees.flatten(self.windows.batch(np.array([0]))))
        at_once = max(min(most_at_once, _BYTES_PER_CALL // (size * window_bytes)), 1)
        filled = np.pad(order, [(0, -len(order) % at_once), (0, 0)], constant_values=-1)
        frames = self.plan.real_steps + self.plan.episodes
        self._cache = frozen.renewed(
            self._cache, self.learner.policy.network, internals_of(self.learner).mode, frames
        )
        for start in range(0, len(order), at_once):
            chosen = filled[start : start + at_once]
            rows = np.arange(chosen.size).reshape(chosen.shape)[: len(order) - start]
            windows = self.windows.batch(chosen.ravel(), numbered=self._cache is not None)
            yield Minibatches(frozen.with_features(windows, self._cache), rows, self.plan.burn_in)


class DatasetSource(LogSource):
    """One update for each of a user's ready batches."""

    def __init__(self, learner: LearnerBase, dataset: tf.data.Dataset, sizes: BatchSizes):
        super().__init__(learner)
        for name, value in dataclasses.asdict(sizes).items():
            if value is not None:
                raise ValueError(f"`{name}` cannot be applied to a dataset's ready batches. Leave it out.")
        if self.cluster.workers > 1:
            raise ValueError("With several workers, pass `Episodes`: a dataset cannot be shared out evenly.")
        self.dataset = dataset
        count = int(dataset.cardinality())
        self.steps = count if count > 0 else None
        self.endless = count == tf.data.INFINITE_CARDINALITY
        self._stream: Iterator[Any] | None = None

    def one_pass(self) -> Iterator[Minibatches]:
        return self._checked(self.dataset)

    def sizes_for(self, held_out: Logged) -> BatchSizes:
        return BatchSizes()

    def _describe(self) -> str:
        return f"{type(self.learner).__name__}: one update for each batch of the dataset."

    def _real_steps(self) -> Iterator[RealSteps]:
        for minibatches in self._checked(itertools.islice(self.dataset, self.steps)):
            yield for_statistics(minibatches.windows), minibatches.windows["loss_mask"]

    def _remaining(self) -> Iterator[Minibatches]:
        if not self.fixed_steps:
            return self._checked(itertools.islice(self.dataset, self.step, None))
        if self._stream is None:
            self._stream = iter(self.dataset.repeat())
        return self._checked(itertools.islice(self._stream, max((self.steps or 0) - self.step, 0)))

    def _checked(self, batches: Iterable[Any]) -> Iterator[Minibatches]:
        return (user_minibatches(self.learner, batch) for batch in batches)
