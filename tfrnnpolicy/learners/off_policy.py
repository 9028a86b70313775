"""What SAC and R2D2 share: a replay that is filled and drawn from in turn, and target networks."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tfrnnpolicy import checks, network
from tfrnnpolicy.data.replay import Replay
from tfrnnpolicy.learners.base import Learner
from tfrnnpolicy.learners.offline import check_episodes
from tfrnnpolicy.learners.online import OnlineRun
from tfrnnpolicy.learners.updater import UPDATES_PER_CALL, Tally
from tfrnnpolicy.network import Choose
from tfrnnpolicy.policy import Policy
from tfrnnpolicy.rollout.collector import Collector
from tfrnnpolicy.spaces import dense, trees
from tfrnnpolicy.tensors import Tensor

_STEPS_PER_ITERATION = 128


class OffPolicy(Learner):
    """A learner with a sequence replay. See `SAC` for the settings."""

    _fields = ("rewards", "terminated")
    _learns_from = ("envs", "logs")
    _choose: Choose = staticmethod(network.sample)
    _stores_states = False

    def __init__(self, policy: Policy, name: str | None, **settings: Any):
        for key, unit, least in (("replay_capacity", "env steps", 1), ("warmup_steps", "env steps", 0)):
            settings[key] = checks.whole(key, settings[key], unit, least)
        for key in ("discount", "target_rate", "priority_exponent", "importance_exponent"):
            settings[key] = checks.within(key, settings[key], 0, 1)
        checks.within("updates_per_step", settings["updates_per_step"], 1e-9)
        if settings["behavior_weight"] is not None:
            checks.within("behavior_weight", settings["behavior_weight"], 0)
        super().__init__(policy, name, **settings)
        if self._cluster.replicas > 1:
            raise ValueError(
                f"{type(self).__name__} trains on one replica, and this strategy has "
                f"{self._cluster.replicas}. Make it outside `strategy.scope()`, or use PPO, BC or MARWIL."
            )
        self._replay: Replay | None = None

    def _target_pairs(self) -> list[tuple[Any, Any]]:
        """Each target variable with the one that it follows."""
        raise NotImplementedError

    def _exploration(self, num_envs: int, warming_up: bool) -> dict[str, np.ndarray]:
        """More inputs for `_choose`, `[N]` each."""
        return {}

    def _start_targets(self) -> None:
        for target, source in self._target_pairs():
            target.assign(source)

    def _survey(self, steps: Mapping[str, Any], real: np.ndarray, normalize: bool) -> None:
        super()._survey(steps, real, normalize)
        if not self.optimizer.iterations.numpy():
            self._start_targets()  # or a target's normaliser would take hundreds of updates to catch up

    def _after_update(self, means: Mapping[str, Tensor], healthy: Tensor) -> None:
        for target, source in self._target_pairs():
            if target.dtype == "float32":
                target.assign_add(self._settings["target_rate"] * (source - target))

    def _controls(self, online: bool = False) -> dict[str, float]:
        weight = self._settings["behavior_weight"]
        return {"behavior_weight": float(not online) if weight is None else weight}

    def _online(self, run: OnlineRun) -> _Replaying:
        return _Replaying(self, run, **run.sizes)


class _Replaying:
    """One iteration: a few steps of every env into the replay, then the updates that they have earned."""

    def __init__(
        self, learner: OffPolicy, run: OnlineRun, sequence_length: Any, batch_size: Any, burn_in: Any
    ):
        self.learner, self.num_envs, self.prefill = learner, run.backend.num_envs, run.prefill
        self.length = max(_STEPS_PER_ITERATION // self.num_envs, 1)
        self.choose, self.owed = learner._choose, 0.0
        self.batch_size = checks.whole("batch_size", 32 if batch_size is None else batch_size, "sequences")
        if self.prefill is not None:
            check_episodes(learner, self.prefill, "`prefill`")
        held = learner._replay
        cut = (32, 8) if held is None else (held.sequence_length, held.burn_in)
        sequence_length = cut[0] if sequence_length is None else sequence_length
        asked = (
            checks.whole("sequence_length", sequence_length, "time steps"),
            checks.whole("burn_in", cut[1] if burn_in is None else burn_in, "time steps", 0),
        )
        if held is None or not len(held):
            held = learner._replay = self._new_replay(*asked)
        elif asked != cut:
            raise ValueError(
                f"The replay is already cut with `sequence_length` and `burn_in` {cut}, got {asked}. "
                "Keep them, or make a new learner around the same policy."
            )
        self.replay = held
        self.fresh_state = learner.policy.initial_state(1).numpy()[0] if learner._stores_states else None

    def describe(self) -> str:
        settings, replay = self.learner._settings, self.replay
        return (
            f"After {settings['warmup_steps']:,} env steps, one update every "
            f"{1 / settings['updates_per_step']:.4g}, on {self.batch_size} sequences of "
            f"{replay.sequence_length} steps with {replay.burn_in} of burn-in, from a replay of "
            f"{replay.capacity:,} steps."
        )

    def begin(self, resumed: bool) -> None:
        if self.prefill is not None and not (resumed and len(self.replay)):
            self.replay.add_episodes(self.prefill)
            normalizer = self.learner.policy._network.normalizer
            self.learner._survey(
                self.prefill._steps, np.broadcast_to(True, self.prefill.num_steps), normalizer.is_fresh
            )
        self.replay.begin(self.num_envs)

    def iterate(self, collector: Collector, rate: float, tally: Tally) -> int:
        learner, replay, records = self.learner, self.replay, []
        warming_up = replay.written < learner._settings["warmup_steps"]
        collector.extras = learner._exploration(self.num_envs, warming_up and not learner.policy._is_trained)
        for _ in range(self.length):
            state = collector.state.numpy() if learner._stores_states else None
            record = collector.step()
            cut = record["truncated"]
            replay.add(record, collector.envs.final_inputs(cut) if cut.any() else None, state)
            records.append({name: record[name] for name in ("observations", "rewards", "mask")})
        steps = trees.concatenate(records)
        taken = int(steps["mask"].sum())
        self.owed += 0 if warming_up else taken * learner._settings["updates_per_step"]
        earned = self.length * self.num_envs * learner._settings["updates_per_step"]
        at_once = int(np.clip(earned, 1, UPDATES_PER_CALL))
        while self.owed >= at_once:
            self.owed -= at_once
            tally.add(self.learn(at_once, collector.rng, rate))
        learner.policy._network.normalizer.update(steps, steps["mask"])
        return taken

    def learn(self, updates: int, rng: np.random.Generator, rate: float) -> np.ndarray:
        learner, replay, settings = self.learner, self.replay, self.learner._settings
        drawn = replay.sample(updates * self.batch_size, rng)
        windows = replay.batch(drawn, self.fresh_state)
        if settings["priority_exponent"]:
            weights = replay.priorities.weights(drawn.reshape(updates, -1), settings["importance_exponent"])
            windows["weights"] = np.broadcast_to(weights.reshape(-1, 1), windows["mask"].shape).copy()
        rows = np.arange(len(drawn)).reshape(updates, -1)
        sums, errors = learner._learn(
            windows, rows, rng, replay.burn_in, rate=rate, **learner._controls(online=True)
        )
        if settings["priority_exponent"]:
            replay.priorities.set(drawn, (errors.reshape(-1) + 1e-4) ** settings["priority_exponent"])
        return sums

    def _new_replay(self, sequence_length: int, burn_in: int) -> Replay:
        learner, interface = self.learner, self.learner.policy._interface
        capacity, lookahead = learner._settings["replay_capacity"], learner._lookahead
        step = {
            "observations": dense.default_sample(interface.observation),
            "actions": dense.default_sample(interface.action),
        }
        step |= {
            "rewards": np.zeros((), np.float32),
            "terminated": np.zeros((), bool),
            "truncated": np.zeros((), bool),
        }
        step |= {"action_mask": np.ones(interface.mask_size, bool)} if interface.masked else {}
        example = trees.rebucket(trees.stack([step]), 1)
        least = 2 * self.num_envs * (burn_in + sequence_length + lookahead + 1)
        if capacity < least:
            raise ValueError(
                f"`replay_capacity` counts env steps: {capacity:,} cannot hold two sequences from each of "
                f"{self.num_envs} envs. Make it at least {least:,}, or lower `sequence_length` or `num_envs`."
            )
        states = learner._stores_states * 4 * learner.policy._network.state_size / sequence_length
        per_step, free = sum(array.nbytes for array in trees.flatten(example)) + 4 + states, _free_memory()
        if capacity * per_step > free or capacity >= 2**31:
            raise ValueError(
                f"`replay_capacity`={capacity:,} steps of {per_step:,.0f} bytes need "
                f"{capacity * per_step / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB are free. Lower it to at "
                f"most {int(min(0.8 * free / per_step, 2**31 - 1)):,}, or make observations smaller (uint8 "
                "images take a byte a value)."
            )
        return Replay(example, capacity, sequence_length, burn_in, lookahead)


def _free_memory() -> float:
    """Bytes that this process could still take, as far as the system tells."""
    limits = [float("inf")]
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    info, container = Path("/proc/meminfo"), Path("/sys/fs/cgroup/memory.max")
    if info.exists():
        limits += [
            1024 * int(line.split()[1]) for line in info.read_text().splitlines() if "MemAvailable" in line
        ]
    if container.exists() and container.read_text().strip().isdigit():
        limits.append(int(container.read_text()))
    return min(limits)
