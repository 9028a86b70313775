"""Off-policy data: a few steps of every env into a replay, and then the updates that they have earned."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Protocol

import numpy as np
import psutil

from tfrnnpolicy._internal import checks, trees
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy.data.batch import Steps
from tfrnnpolicy.data.replay import Replay
from tfrnnpolicy.distributions import ActionDistribution
from tfrnnpolicy.envs.batch import EnvBatch
from tfrnnpolicy.network import frozen
from tfrnnpolicy.network.network import Network
from tfrnnpolicy.policy.adapting import all_steps, checked_store
from tfrnnpolicy.spaces import dense
from tfrnnpolicy.training.means import Logs
from tfrnnpolicy.training.sources.base import UPDATES_PER_CALL, Context, Cut, EnvOptions, Minibatches, State
from tfrnnpolicy.training.sources.envs import EnvSource
from tfrnnpolicy.training.updates import Outcome

_STEPS_PER_ROUND = 128
_DEFAULT_CUT = Cut(sequence_length=32, batch_size=32, burn_in=8)
# Keeps a sequence without error from never being drawn again. Errors are in the units of scaled rewards.
_LEAST_PRIORITY = 1e-4
# A step of every env, and the final inputs of any episodes that it truncated.
_Step = tuple[Steps, Steps | None]


class ReplayAlgorithm(Protocol):
    """What a replay source asks of a learner. `OffPolicyLearner` describes each."""

    lookahead: int
    stored_state: bool
    updates_per_step: float
    replay_capacity: int
    warmup_steps: int
    priority_exponent: float
    importance_exponent: float
    checkpoint_replay: bool
    noise_horizon: int
    overlap: bool

    def observe(self, steps: Mapping[str, Tree], real: np.ndarray) -> None: ...
    def exploration_inputs(self, num_envs: int, warming_up: bool) -> Steps: ...
    @staticmethod
    def explore(distribution: ActionDistribution, inputs: Mapping[str, Tensor]) -> Tree: ...


class ReplaySource(EnvSource):
    """Fills a replay and draws from it in turn.

    Attributes:
        replay: `held`, if that has steps in it; or else a new one.
    """

    def __init__(
        self,
        context: Context,
        algorithm: ReplayAlgorithm,
        held: Replay | None,
        envs: EnvBatch,
        epochs: int | None,
        cut: Cut,
        options: EnvOptions,
    ):
        net = context.policy.network
        self.algorithm = algorithm
        self.choose = algorithm.explore
        self.batch_size = checks.whole(
            "batch_size", _or(cut.batch_size, _DEFAULT_CUT.batch_size), "sequences"
        )
        self.prefill = None
        if options.prefill is not None:
            self.prefill = checked_store(net.interface, options.prefill, "`prefill`")
        self.replay = _replay_for(net, algorithm, held, envs.num_envs, cut)
        self.sequence_length = self.replay.sequence_length
        self._fresh_state = np.asarray(net.initial_state(1))[0] if algorithm.stored_state else None
        self._updates_owed = 0.0
        self._cache: frozen.FeatureCache | None = None
        super().__init__(context, envs, max(_STEPS_PER_ROUND // envs.num_envs, 1), epochs, options)

    def describe(self) -> str:
        return (
            f"{super().describe()}\nAfter {self.algorithm.warmup_steps:,} env steps, one update every "
            f"{1 / self.algorithm.updates_per_step:.4g}, on {self.batch_size} sequences of "
            f"{self.replay.sequence_length} steps with {self.replay.burn_in} of burn-in, from a replay of "
            f"{self.replay.capacity:,} steps."
        )

    def start(self, epoch: int, resumed: bool) -> int:
        first = super().start(epoch, resumed)
        if self.prefill is not None and not (resumed and len(self.replay)):
            self.replay.add_episodes(self.prefill)
            if not resumed:
                normalizer = self.context.policy.network.normalizer
                normalizer.adapt(all_steps(self.prefill), observations=normalizer.is_fresh, actions=False)
                for steps, real in all_steps(self.prefill):
                    self.algorithm.observe(steps, real)
        self.replay.begin(self.envs.num_envs)
        return first

    def rounds(self, epoch: int) -> Iterator[Iterable[Minibatches]]:
        net = self.context.policy.network
        self._cache = frozen.renewed(self._cache, net, self.context.mode, self.replay.capacity)
        return super().rounds(epoch)

    def get_state(self) -> State:
        kept = {"replay": self.replay.to_arrays()} if self.algorithm.checkpoint_replay else {}
        return super().get_state() | kept

    def set_state(self, state: State) -> None:
        super().set_state(state)
        if "replay" in state and not len(self.replay):
            self.replay.from_arrays(state["replay"])

    def _collect_and_learn(self, restarted: bool) -> Generator[Minibatches, None, tuple[Steps, Logs]]:
        algorithm, net = self.algorithm, self.context.policy.network
        if restarted:
            self.replay.begin(self.envs.num_envs)
        warming_up = self.replay.written < algorithm.warmup_steps
        at_random = warming_up and not self.context.policy.is_trained
        self.collector.extras = algorithm.exploration_inputs(self.envs.num_envs, at_random)
        self.collector.noise.horizon = algorithm.noise_horizon
        collected: list[_Step] = []
        if algorithm.overlap and self._updates_owed >= self._updates_at_once():
            # The updates that the round before has earned run beside this one's steps.
            self.collector.take_snapshot()
            yield from self._earned_updates(lambda: collected.extend(self._steps()))
        taken = self._store(collected or list(self._steps()))
        net.normalizer.update(taken, taken["mask"])
        algorithm.observe(taken, taken["mask"])
        steps = int(taken["mask"].sum())
        if not warming_up:
            self._updates_owed += steps * algorithm.updates_per_step
        if not algorithm.overlap or self._is_last_round(steps):
            yield from self._earned_updates(None)
        return {**taken, "episodes": self._take_episodes()}, {}

    def _updates_at_once(self) -> int:
        return int(np.clip(self.stride * self.algorithm.updates_per_step, 1, UPDATES_PER_CALL))

    def _earned_updates(self, meanwhile: Callable[[], None] | None) -> Iterator[Minibatches]:
        at_once = self._updates_at_once()
        while self._updates_owed >= at_once:
            self._updates_owed -= at_once
            yield dataclasses.replace(self._drawn(at_once), meanwhile=meanwhile)
            meanwhile = None

    def _steps(self) -> Iterator[_Step]:
        for record in self.collector.steps(self.length):
            truncated = record["truncated"]
            yield record, self.collector.envs.final_inputs(truncated) if truncated.any() else None

    def _store(self, steps: list[_Step]) -> Steps:
        for record, finals in steps:
            self.replay.add(
                record, finals, None if self._fresh_state is None else np.asarray(record["state"])
            )
        names = ("observations", "actions", "rewards", "terminated", "truncated", "mask")
        return trees.concatenate([{name: record[name] for name in names} for record, _ in steps])

    def _drawn(self, updates: int) -> Minibatches:
        replay, exponent = self.replay, self.algorithm.priority_exponent
        drawn = replay.sample(updates * self.batch_size, self.rng)
        windows = replay.batch(drawn, self._fresh_state, numbered=self._cache is not None)
        windows = frozen.with_features(windows, self._cache)
        rows = np.arange(len(drawn)).reshape(updates, -1)
        if not exponent:
            return Minibatches(windows, rows, replay.burn_in)
        weights = replay.priorities.weights(drawn[rows], self.algorithm.importance_exponent)
        windows["weights"] = np.broadcast_to(weights.reshape(-1, 1), windows["mask"].shape).copy()

        def set_priorities(outcome: Outcome) -> None:
            if outcome.priorities is None:
                raise ValueError(
                    f"`priority_exponent` is {exponent:g}, and the update gave no priorities. Set "
                    "`losses.priorities` in `compute_losses`, or `priority_exponent=0`."
                )
            errors = outcome.priorities[: outcome.updates].reshape(-1)
            replay.priorities.set(drawn[: len(errors)], (errors + _LEAST_PRIORITY) ** exponent)

        return Minibatches(windows, rows, replay.burn_in, set_priorities)


def _or(given: int | None, default: int | None) -> int | None:
    return default if given is None else given


def _replay_for(
    net: Network, algorithm: ReplayAlgorithm, held: Replay | None, num_envs: int, cut: Cut
) -> Replay:
    before = _DEFAULT_CUT if held is None else held
    sequence_length = checks.whole(
        "sequence_length", _or(cut.sequence_length, before.sequence_length), "time steps"
    )
    burn_in = checks.whole("burn_in", _or(cut.burn_in, before.burn_in), "time steps", 0)
    if held is not None and len(held):
        if (sequence_length, burn_in) != (held.sequence_length, held.burn_in):
            raise ValueError(
                f"The replay is already cut with `sequence_length` and `burn_in` "
                f"{held.sequence_length, held.burn_in}, got {sequence_length, burn_in}. Keep them, or make a "
                "new learner around the same policy."
            )
        return held
    capacity = algorithm.replay_capacity
    least = 2 * num_envs * (burn_in + sequence_length + algorithm.lookahead + 1)
    if capacity < least:
        raise ValueError(
            f"`replay_capacity` counts env steps: {capacity:,} cannot hold two sequences from each of "
            f"{num_envs} envs. Make it at least {least:,}, or lower `sequence_length` or `num_envs`."
        )
    example = _example_step(net)
    step_bytes = sum(array.nbytes for array in trees.flatten(example)) + 4
    if algorithm.stored_state:
        step_bytes += 4 * net.state_size / sequence_length
    _check_memory(capacity, step_bytes)
    return Replay(example, capacity, sequence_length, burn_in, algorithm.lookahead)


def _example_step(net: Network) -> Steps:
    interface = net.interface
    step = {
        "observations": dense.default_sample(interface.observation),
        "actions": dense.default_sample(interface.action),
        "rewards": np.zeros((), np.float32),
        "terminated": np.zeros((), bool),
        "truncated": np.zeros((), bool),
    }
    if interface.masked:
        step["action_mask"] = np.ones(interface.mask_size, bool)
    return trees.stack([step])


def _check_memory(capacity: int, step_bytes: float) -> None:
    free = psutil.virtual_memory().available
    if capacity * step_bytes > free or capacity >= 2**31:
        raise ValueError(
            f"`replay_capacity`={capacity:,} steps of {step_bytes:,.0f} bytes need "
            f"{capacity * step_bytes / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB are free. Lower it to at "
            f"most {int(min(0.8 * free / step_bytes, 2**31 - 1)):,}, or make observations smaller (uint8 "
            "images take a byte a value)."
        )
