"""The one loop in which a policy acts in envs."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Self, TypeAlias

import numpy as np

from tfrnnpolicy._internal import checks, files, lists, trees
from tfrnnpolicy._internal.compiled import Mode
from tfrnnpolicy._internal.seeds import sampling_generator
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy.data.batch import Arrays, Steps
from tfrnnpolicy.envs.checked import CheckedEnvs
from tfrnnpolicy.envs.opening import EnvLike, opened
from tfrnnpolicy.envs.waiting import WaitingEnvs
from tfrnnpolicy.export import runtime
from tfrnnpolicy.network import network
from tfrnnpolicy.network.network import Choose
from tfrnnpolicy.policy.policy import Policy, acting_of
from tfrnnpolicy.rollout.controllers import Controller, ControllerPlayer, is_controller
from tfrnnpolicy.rollout.noise import ActionNoise
from tfrnnpolicy.rollout.players import Decided, ExportPlayer, LivePlayer, Player
from tfrnnpolicy.rollout.storage import RolloutStorage
from tfrnnpolicy.spaces.interface import Interface
from tfrnnpolicy.spaces.spec import has_lists

PolicyLike: TypeAlias = Policy | files.PathLike | Controller


class Collector:
    """Plays a policy in N envs, and carries its memory and their episodes from one call to the next.

    Each call acts with the weights that the policy has at its first step. Use it in a `with` block, or
    `close` it.

    Args:
        policy: A policy, the path of an export, or a function from an observation to an action.
        env: A Gymnasium id, a function that makes an env, an env, a vector env or an `EnvBatch`. An
            env may be PettingZoo's, or a `Versus`.
        num_envs: How many envs to make from an id or a function; by default 1.
        workers: How many processes step those. By default this one does.
        seed: Seeds env `i` with `seed + i`, and the sampling.
        greedy: Whether to take the likeliest action instead of sampling.
        info_keys: Keys of `info` whose numbers are kept at the end of each episode.
        choose: In place of those two ways, a function of the distribution and the step's inputs, which
            include `noise` and `extras`.
        mode: "auto", "xla", "graph" or "eager".

    Attributes:
        envs: Its `batch` is the `EnvBatch`, and its `finished` lists the episodes that have ended.
        extras: More inputs `[N, ...]` for `choose`, such as an epsilon for each env.
        noise_horizon: The time steps over which a live policy's sampling stays correlated, as in `PPO`.
    """

    def __init__(
        self,
        policy: PolicyLike,
        env: EnvLike,
        *,
        num_envs: int | None = None,
        workers: int | None = None,
        seed: int | None = None,
        greedy: bool = False,
        info_keys: Sequence[str] = (),
        choose: Choose | None = None,
        mode: Mode = "auto",
    ):
        seed = checks.seed(seed)
        self.extras: Steps = {}
        self.noise_horizon = 1
        self._has_snapshot = False
        self._rng = sampling_generator(seed)
        self._noise = ActionNoise(self._rng)
        self._player: Player | ControllerPlayer
        if isinstance(policy, Policy):
            choose = choose or (network.greedy if greedy else network.sample)
            self._player = LivePlayer(acting_of(policy), choose, mode)
        elif isinstance(policy, str | os.PathLike) and choose is None:
            self._player = ExportPlayer(runtime.load(policy), greedy)
        elif not is_controller(policy) or choose is not None:
            raise TypeError(
                "`policy`: expected a Policy, the path of an export, or a function from an observation to an "
                f"action, got {policy!r:.80}. For a learner, pass its `.policy`."
            )
        with contextlib.ExitStack() as cleanup:
            batch = cleanup.enter_context(opened(env, num_envs, workers=workers))
            if callable(policy) and is_controller(policy):
                self._player = ControllerPlayer(policy, batch)
            checked = WaitingEnvs if batch.can_wait else CheckedEnvs
            self.envs = checked(batch, self._env_interface(), seed, checks.names("info_keys", info_keys))
            self._cleanup = cleanup.pop_all()
        self._state = self._player.initial_state(batch.num_envs)
        self._has_lists = has_lists(self._player.interface.observation)
        has_holes = batch.can_idle or batch.can_wait
        self._input_names = self._player.interface.input_names + (["mask"] if has_holes else [])

    def steps(self, count: int | None = None) -> Iterator[Steps]:
        """Acts `count` times in every env, or without end.

        Yields:
            Dense NumPy `[N, ...]`: the policy's inputs, `actions`, `log_prob`, `value`, `rewards`,
            `terminated`, `truncated` and `mask`, which is false where the step only reset its env. `state` is
            the memory before the step, as a tensor or an array. In a game there is a row for each agent, and
            a decision is yielded once its rewards are known: when its agent is to act again, or has left.
        """
        self.recover()
        if not self._has_snapshot:
            self._refresh()
        self._has_snapshot = False
        self._noise.horizon = checks.whole("noise_horizon", self.noise_horizon, "time steps")
        if self.envs.held:
            self._player.encode(self.envs.held)
        for _ in itertools.count() if count is None else range(count):
            state = self._state
            self._player.encode(self.envs.inputs)
            actions, log_prob, value, following = self._decide(self.envs.inputs, self._state, self._noise)
            record = self.envs.step(actions, log_prob=log_prob, value=value, state=state)
            self._state = following
            yield record

    def collect(self, length: int, states_at: Sequence[int] | None = None, *, packed: bool = False) -> Arrays:
        """A rollout `[N, length, ...]` of the fields of `steps`, which a learner takes as a batch.

        It also has `next_value`: the value of what each step led to, which is 0 after a terminal step. Its
        `state` is the memory before the rollout, `[N, S]`; or before each of `states_at`, `[N, len, S]`.
        With `packed`, lists are held by their real items, and `.padded()` gives each as `Padded`.
        """
        storage = RolloutStorage(checks.whole("length", length, "time steps"), has_lists=self._has_lists)
        times = [0] if states_at is None else states_at
        states, cut_short = {}, []
        for time, record in enumerate(self.steps(storage.length)):
            state = record.pop("state")
            if time in times:
                states[time] = np.asarray(state)
            storage.write(time, record)
            if np.count_nonzero(record["truncated"]):
                cut_short.append(self._cut_short(record["truncated"], time))
        rollout = storage.arrays()
        last_values = self._value(self.envs.inputs, self._state)
        # A row's next decision is held from the step after its last was completed, so holes need no care.
        following = np.concatenate([rollout["value"][:, 1:], last_values[:, None]], 1)
        if cut_short:
            finals = trees.concatenate(cut_short)
            following[finals["env"], finals["time"]] = self._final_values(finals)
        rollout["next_value"] = np.where(rollout["terminated"], np.float32(0), following)
        rollout["state"] = states[0] if states_at is None else np.stack([states[time] for time in times], 1)
        return rollout if packed else lists.padded(rollout)

    def take_snapshot(self) -> None:
        """Has the next `steps` or `collect` act with the present weights, even while those are updated."""
        self._refresh()
        self._has_snapshot = True

    def recover(self) -> bool:
        """Starts new episodes if something else has used the envs, as an evaluation may. True if it did."""
        disturbed = self.envs.batch.disturbed
        if disturbed:
            # With a new seed, or the envs would go on from the other user's, and repeat themselves.
            self.envs.restart(int(self._rng.integers(2**31 - self.envs.num_envs)))
        return disturbed

    def close(self) -> None:
        """Closes the envs that were made here."""
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _env_interface(self) -> Interface:
        """What is read from the envs."""
        return self._player.interface

    def _refresh(self) -> None:
        self._player.refresh(self.envs.num_envs)
        self.envs.batch.refresh()

    def _cut_short(self, truncated: np.ndarray, time: int) -> Steps:
        """The final inputs of the episodes that were just truncated, a row for each."""
        rows = np.flatnonzero(truncated)
        inputs = self.envs.final_inputs(truncated)
        # The state is still the ending episode's: it is reset only when the next step is consumed.
        kept = {name: inputs[name] for name in (*self._input_names, "mask")} | {
            "state": np.asarray(self._state)
        }
        return trees.take(kept, rows) | {"env": rows, "time": np.full(len(rows), time)}

    def _final_values(self, finals: Steps) -> np.ndarray:
        """The values of those rows, in as few acting calls as hold them."""
        count, size = len(finals["env"]), self.envs.num_envs
        values = []
        for start in range(0, count, size):
            inputs = trees.take(finals, np.minimum(start + np.arange(size), count - 1))
            values.append(self._value(inputs, self._player.as_state(inputs["state"])))
        return np.concatenate(values)[:count]

    def _value(self, inputs: Steps, state: Tensor) -> np.ndarray:
        self._player.encode(inputs)
        return self._decide(inputs, state, None)[2]

    def _decide(self, inputs: Steps, state: Tensor, noise: ActionNoise | None) -> Decided:
        given = {name: inputs[name] for name in self._input_names}
        given["state"] = state
        if "encoded" in inputs:
            given["encoded"] = inputs["encoded"]
        return self._player.decide(given | self.extras if self.extras else given, noise)
