"""On-policy data: a rollout with the present weights, and then a few passes over it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Generator
from typing import NamedTuple, Protocol

import numpy as np

from tfrnnpolicy._internal import checks, trees
from tfrnnpolicy.data.batch import Arrays, Steps, gather
from tfrnnpolicy.envs.batch import EnvBatch
from tfrnnpolicy.envs.checked import Finished
from tfrnnpolicy.training.batches import shuffled_rows
from tfrnnpolicy.training.means import Logs
from tfrnnpolicy.training.sources.base import Context, Cut, EnvOptions, Minibatches
from tfrnnpolicy.training.sources.envs import EnvSource
from tfrnnpolicy.training.updates import Outcome

_STEPS_PER_UPDATE = 256


class RolloutAlgorithm(Protocol):
    """What a source of rollouts asks of a learner."""

    @property
    def rollout_length(self) -> int: ...
    @property
    def update_epochs(self) -> int: ...
    @property
    def overlap(self) -> bool: ...
    @property
    def noise_horizon(self) -> int: ...
    def observe(self, steps: Arrays, real: np.ndarray) -> None: ...
    def process_rollout(self, rollout: Arrays) -> Arrays: ...


class _Collected(NamedTuple):
    sequences: _Sequences
    rollout: Arrays
    episodes: list[Finished]


class RolloutSource(EnvSource):
    """Each sequence starts from the state that the policy had when it acted."""

    def __init__(
        self,
        context: Context,
        algorithm: RolloutAlgorithm,
        envs: EnvBatch,
        epochs: int | None,
        cut: Cut,
        options: EnvOptions,
    ):
        if options.prefill is not None:
            raise ValueError(
                f"`prefill` needs a replay, and {context.name} has none. Train with BC first, or use SAC or "
                "R2D2."
            )
        self.algorithm = algorithm
        self.cut = cut
        self._ahead: list[_Collected] = []  # the rollout that was collected during the last updates
        self.sequences = _Sequences(context.name, envs.num_envs, algorithm.rollout_length, cut)
        self.sequence_length = self.sequences.span
        super().__init__(context, envs, algorithm.rollout_length, epochs, options)

    def describe(self) -> str:
        sequences = self.sequences
        return (
            f"{super().describe()}\nEach is followed by {self.algorithm.update_epochs} pass(es) of "
            f"{-(-sequences.count // sequences.batch_size)} update(s), on {sequences.batch_size} sequences "
            f"of {sequences.span} steps{' from each worker' if self.context.cluster.workers > 1 else ''}."
        )

    def logs(self) -> Logs:
        logs = {**super().logs(), "stopped_early": self._ratio("stopped", "rollouts")}
        if "target" in self.sums:
            unexplained, spread = (self._variance(name) for name in ("error", "target"))
            logs["explained_variance"] = 1 - unexplained / spread if spread > 0 else math.nan
        return logs

    def minibatches(self) -> tuple[Arrays, Minibatches]:
        """The next rollout, and its updates."""
        sequences, rollout, self._episodes = self._ahead.pop() if self._ahead else self._collect()
        states = rollout.pop("state")
        self.algorithm.observe(rollout, rollout["mask"])
        rollout |= _checked_fields(self.algorithm.process_rollout(dict(rollout)), rollout["mask"].shape)
        windows = sequences.cut_from(rollout)
        windows["state"] = states.reshape(sequences.count, -1)
        rows = shuffled_rows(sequences.count, sequences.batch_size, self.algorithm.update_epochs, self.rng)

        def report(outcome: Outcome) -> None:
            self._stopped_early = outcome.updates < len(rows)

        return rollout, Minibatches(windows, rows, sequences.burn_in, report)

    def _collect(self) -> _Collected:
        if self.algorithm.rollout_length != self.sequences.length:
            self.sequences = _Sequences(
                self.context.name, self.envs.num_envs, self.algorithm.rollout_length, self.cut
            )
        self.collector.noise.horizon = self.algorithm.noise_horizon
        rollout = self.collector.collect(self.sequences.length, self.sequences.starts, packed=True)
        return _Collected(self.sequences, rollout, self._take_episodes())

    def _collect_and_learn(self, restarted: bool) -> Generator[Minibatches, None, tuple[Steps, Logs]]:
        rollout, minibatches = self.minibatches()
        real = rollout["mask"]
        if self.algorithm.overlap and not self._is_last_round(int(real.sum())):
            self.collector.take_snapshot()
            minibatches = dataclasses.replace(
                minibatches, meanwhile=lambda: self._ahead.append(self._collect())
            )
        yield minibatches
        # Only now, or the first update would not see what acting saw.
        self.context.policy.network.normalizer.update(rollout, real, self.context.cluster.total)
        sums = {"rollouts": 1.0, "stopped": float(self._stopped_early)}
        if "value_targets" in rollout:
            targets = rollout["value_targets"][real].astype(np.float64)
            for name, values in (("target", targets), ("error", targets - rollout["value"][real])):
                # Not `dot`, after which BLAS threads spin on the core that the updates need.
                sums |= {name: values.sum(), f"{name} squared": np.square(values).sum()}
        return {**rollout, "episodes": self._episodes}, sums

    def _variance(self, name: str) -> float:
        return self._ratio(f"{name} squared", "steps") - self._ratio(name, "steps") ** 2


class _Sequences:
    """Where a rollout of `length` steps from each env is cut."""

    def __init__(self, learner: str, num_envs: int, length: int, cut: Cut):
        self.length = length
        self.span = length
        if cut.sequence_length is not None:
            self.span = checks.whole("sequence_length", cut.sequence_length, "time steps")
        if self.span > length:
            raise ValueError(
                f"`sequence_length` is {self.span}, but sequences are cut from rollouts of {length} steps. "
                f"Pass `{learner}(policy, rollout_length={self.span})`."
            )
        self.burn_in = checks.whole("burn_in", cut.burn_in or 0, "time steps", 0)
        # Burn-in reaches back to the rollout's start at most, so the first update still sees a ratio of 1.
        loss_starts = np.arange(0, length, self.span)[:, None]
        starts = np.maximum(loss_starts - self.burn_in, 0)
        times = starts + np.arange(self.burn_in + self.span)
        inside = times < np.minimum(loss_starts + self.span, length)
        env_offsets = np.arange(num_envs)[:, None, None] * length
        self.starts: list[int] = starts[:, 0].tolist()
        self._index = (env_offsets + times * inside).reshape(-1, times.shape[1])
        self._inside = np.tile(inside, (num_envs, 1))
        self._learned = np.tile(times >= loss_starts, (num_envs, 1))
        self.count = len(self._index)
        self.batch_size = int(np.clip(_STEPS_PER_UPDATE // self.span, min(4, self.count), self.count))
        if cut.batch_size is not None:
            self.batch_size = checks.whole("batch_size", cut.batch_size, "sequences")
        if self.batch_size > self.count:
            fitting = min(max(self.batch_size // self.span, 1), self.count)
            raise ValueError(
                f"`batch_size` counts sequences, not steps: it is {self.batch_size}, and a rollout has only "
                f"{self.count} ({num_envs} envs x {length} steps, in sequences of {self.span}). For about "
                f"{self.batch_size} steps an update, pass `batch_size={fitting}`."
            )

    def cut_from(self, rollout: Arrays) -> Arrays:
        if not self.burn_in and self.length % self.span == 0:  # the steps already lie in that order
            windows = trees.map_tree(lambda array: array.reshape(-1, self.span, *array.shape[2:]), rollout)
            return {**windows, "loss_mask": windows["mask"]}
        flat = trees.map_tree(lambda array: array.reshape(-1, *array.shape[2:]), rollout)
        return gather(flat, self._index, self._inside & flat["mask"][self._index], self._learned)


def _checked_fields(fields: object, shape: tuple[int, ...]) -> Arrays:
    """What `process_rollout` gave, with its floats in float32."""
    if not isinstance(fields, dict):
        raise TypeError(f"`process_rollout` returned {fields!r:.80}: expected a dict of arrays [N, T, ...].")

    def checked(name: str, value: object) -> np.ndarray:
        array = np.asarray(value)
        if array.shape[:2] != shape:
            raise ValueError(
                f"`process_rollout` gave {name!r} of shape {list(array.shape)}: expected the rollout's "
                f"leading axes, {list(shape)}."
            )
        return array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array

    return {
        name: trees.map_tree(lambda part, name=name: checked(name, part), x) for name, x in fields.items()
    }
