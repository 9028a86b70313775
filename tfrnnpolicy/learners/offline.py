"""Training on logs: `Episodes` by their plan, or a user's dataset of batches."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from tfrnnpolicy import checks
from tfrnnpolicy.data.episodes import Episodes
from tfrnnpolicy.data.steps import Batch
from tfrnnpolicy.data.windows import Windows
from tfrnnpolicy.learners.batches import check_actions, shuffled_rows
from tfrnnpolicy.learners.checkpoints import Position
from tfrnnpolicy.learners.loop import Logs
from tfrnnpolicy.learners.updater import UPDATES_PER_CALL, Tally
from tfrnnpolicy.spaces import trees
from tfrnnpolicy.storable import all_or_nothing

if TYPE_CHECKING:
    from tfrnnpolicy.learners.base import Learner

# Without `epochs`, a log is passed over until about this many updates are made.
_DEFAULT_UPDATES, _MOST_DEFAULT_EPOCHS = 1500, 100
# Batches of images are large, and gain nothing from sharing a call.
_BYTES_PER_CALL = 1 << 25


class OfflineRun:
    """Passes over fixed data. With several workers, each takes its own share of every batch."""

    replay, done = None, 0

    def __init__(
        self,
        learner: Learner,
        source: Any,
        epochs: int | None,
        sizes: dict[str, Any],
        steps_per_epoch: Any,
        validation_split: Any,
        validation_data: Any,
    ):
        self.learner = learner
        if validation_split is not None:
            if validation_data is not None or not isinstance(source, Episodes):
                raise ValueError("`validation_split` needs `Episodes`, and cannot go with `validation_data`.")
            share = checks.within("validation_split", validation_split, 0, 1)
            source, validation_data = source.split(share)
        self.data = _feed(learner, source, sizes, "`source`")
        self.held_out = None
        if validation_data is not None:
            self.held_out = _feed(
                learner, validation_data, self.data.sizes_for(validation_data), "`validation_data`"
            )
            if self.held_out.endless:
                raise ValueError("`validation_data` never ends. Pass a part of it, with `dataset.take`.")
        self.fixed = steps_per_epoch is not None
        self.steps = (
            checks.whole("steps_per_epoch", steps_per_epoch, "updates") if self.fixed else self.data.steps
        )
        if self.steps is None and self.data.endless:
            raise ValueError(
                "The dataset never ends, so `steps_per_epoch` must say how many updates make an epoch."
            )
        default = min(-(-_DEFAULT_UPDATES // self.steps), _MOST_DEFAULT_EPOCHS) if self.steps else 1
        self.epochs = default if epochs is None else checks.whole("epochs", epochs, "passes over the data")

    def describe(self) -> str:
        override = f"\n`steps_per_epoch` makes an epoch {self.steps} updates instead." if self.fixed else ""
        return self.data.describe() + override

    def start(self, position: Position) -> int:
        # Statistics are set before training and then left alone: they must not shift under a trained policy.
        normalize = self.learner.policy._network.normalizer.is_fresh
        if position.epoch == 0:
            with all_or_nothing(self.learner.non_trainable_weights):
                for steps, real in self.data.survey(self.steps):
                    self.learner._survey(steps, real, normalize)
        return position.epoch

    def epoch(self, index: int) -> Iterator[tuple[int, Logs]]:
        learner, tally, count = self.learner, Tally(), 0
        rng, controls = learner._rng(), learner._controls()
        for windows, rows in self.data.batches(rng, self.steps if self.fixed else None, UPDATES_PER_CALL):
            rate = learner._rate((index + count / (self.steps or np.inf)) / self.epochs)
            tally.add(learner._learn(windows, rows, rng, self.data.burn_in, rate=rate, **controls)[0])
            count += len(rows)
            yield count, tally.means(learner._logged)
        if not count:
            raise ValueError(
                "The dataset gave no batch. A generator is used up after one pass; pass a function."
            )

    def validate(self) -> Logs:
        if self.held_out is None:
            return {}
        tally = Tally()
        for windows, _ in self.held_out.batches(np.random.default_rng(0), None, 1):
            tally.add(self.learner._measure(windows, self.held_out.burn_in))
        tally.sums = self.learner._cluster.total(tally.sums)
        return {f"val_{name}": mean for name, mean in tally.means(self.learner._logged).items()}

    def close(self) -> None:
        """Nothing is open."""


def _feed(learner: Learner, source: Any, sizes: dict[str, Any], what: str) -> _EpisodeFeed | _DatasetFeed:
    if isinstance(source, Episodes):
        return _EpisodeFeed(learner, source, sizes, what)
    if not isinstance(source, tf.data.Dataset):
        raise TypeError(f"{what}: expected Episodes or a tf.data.Dataset of batches, got {source!r:.80}.")
    return _DatasetFeed(learner, source, sizes)


def check_episodes(learner: Learner, episodes: Any, what: str) -> None:
    """Refuses episodes that the learner's policy cannot learn from."""
    if not isinstance(episodes, Episodes):
        raise TypeError(f"{what}: expected Episodes, got {episodes!r:.80}. Load a log with `Episodes.load`.")
    interface = learner.policy._interface
    interface.check_fits(episodes.observation_space, episodes.action_space, what, acts=False)
    if interface.masked and not episodes.masked:
        raise ValueError(
            f"The policy's actions are masked, but {what} holds no `action_mask`. Log the masks too."
        )

    def where(row: int) -> str:
        episode = np.searchsorted(episodes._store.offsets, row, side="right") - 1
        return f"episode {episode}, step {row - episodes._store.offsets[episode]} of {what}"

    check_actions(interface, episodes._steps, np.broadcast_to(True, episodes.num_steps), where)


class _EpisodeFeed:
    endless = False

    def __init__(self, learner: Learner, episodes: Episodes, sizes: dict[str, Any], what: str):
        check_episodes(learner, episodes, what)
        self.cluster, self.episodes = learner._cluster, episodes
        if not self.cluster.agrees(len(episodes), episodes.num_steps):
            raise ValueError(
                f"Workers differ in {what}: this one has {episodes!r}. Give them all the same episodes, "
                "and each takes its own share."
            )
        self.plan = episodes.plan(sizes["sequence_length"], sizes["batch_size"], sizes["burn_in"] or 0)
        self.steps, self.burn_in = self.plan.steps_per_epoch, self.plan.burn_in
        self.windows = Windows(episodes, self.plan.sequence_length, self.burn_in, learner._lookahead)

    def describe(self) -> str:
        return str(self.plan)

    def sizes_for(self, other: Any) -> dict[str, Any]:
        """The same cut for held-out episodes, which may be too few to fill a batch."""
        if not isinstance(other, Episodes):
            return {}
        size = min(self.plan.batch_size, other.plan(self.plan.sequence_length, 1).sequences)
        return {"sequence_length": self.plan.sequence_length, "batch_size": size, "burn_in": self.burn_in}

    def survey(self, _: int | None) -> Iterator[tuple[Any, np.ndarray]]:
        yield self.episodes._steps, np.broadcast_to(True, self.episodes.num_steps)

    def batches(
        self, rng: np.random.Generator, updates: int | None, at_once: int
    ) -> Iterator[tuple[Batch, np.ndarray]]:
        """One shuffled pass, or as many as `updates` need: windows, and rows for up to `at_once` updates."""
        size, workers, count = self.plan.batch_size, self.cluster.workers, len(self.windows)
        passes = 1 if updates is None else -(-updates // self.steps)
        order = shuffled_rows(count, size, passes, rng)[:updates]
        order = np.pad(order, [(0, 0), (0, -size % workers)], constant_values=-1)
        order = order[:, self.cluster.rank :: workers]
        size_in_bytes = size * sum(array.nbytes for array in trees.flatten(self.windows.batch(np.array([0]))))
        at_once = max(min(at_once, len(order), _BYTES_PER_CALL // size_in_bytes), 1)
        filled = np.pad(order, [(0, -len(order) % at_once), (0, 0)], constant_values=-1)
        for start in range(0, len(order), at_once):
            rows = filled[start : start + at_once]
            yield (
                self.windows.batch(rows.ravel()),
                np.arange(rows.size).reshape(rows.shape)[: len(order) - start],
            )


class _DatasetFeed:
    burn_in = None

    def __init__(self, learner: Learner, dataset: Any, sizes: dict[str, Any]):
        for name, value in sizes.items():
            if value is not None:
                raise ValueError(f"`{name}` cannot be applied to a dataset's ready batches. Leave it out.")
        if learner._cluster.workers > 1:
            raise ValueError("With several workers, pass `Episodes`: a dataset cannot be shared out evenly.")
        self.learner, self.dataset, count = learner, dataset, int(dataset.cardinality())
        self.steps, self.endless = count if count > 0 else None, count == tf.data.INFINITE_CARDINALITY
        self._stream: Iterator[Any] | None = None

    def describe(self) -> str:
        return f"{type(self.learner).__name__}: one update for each batch of the dataset."

    def sizes_for(self, other: Any) -> dict[str, Any]:
        return dict.fromkeys(("sequence_length", "batch_size", "burn_in"))

    def survey(self, limit: int | None) -> Iterator[tuple[Any, np.ndarray]]:
        for batch in map(self.learner._own_batch, itertools.islice(self.dataset, limit)):
            paid = batch["previous_reward"] if "previous_reward" in batch else np.zeros(batch["mask"].shape)
            yield {"rewards": np.where(batch["is_first"], 0, paid), **batch}, batch["loss_mask"]

    def batches(self, _: Any, updates: int | None, __: int) -> Iterator[tuple[Batch, np.ndarray]]:
        if updates is not None and self._stream is None:
            self._stream = iter(self.dataset.repeat())
        for batch in self.dataset if self._stream is None else itertools.islice(self._stream, updates):
            windows = self.learner._own_batch(batch)
            yield windows, np.arange(len(windows["mask"]))[None]
