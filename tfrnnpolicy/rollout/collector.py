"""The one loop in which a policy acts in envs."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

from tfrnnpolicy._internal import checks, files, trees
from tfrnnpolicy._internal.compiled import Mode
from tfrnnpolicy._internal.seeds import sampling_generator
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy._internal.trees import Tree
from tfrnnpolicy.data.batch import Arrays, Steps
from tfrnnpolicy.envs.checked import CheckedEnvs
from tfrnnpolicy.envs.opening import EnvLike, opened
from tfrnnpolicy.export import runtime
from tfrnnpolicy.network import network
from tfrnnpolicy.network.network import Choose
from tfrnnpolicy.policy.policy import Policy, acting_of

# The actions, their log-probabilities and the values, all NumPy `[N, ...]`, and the next state.
_Decided = tuple[Tree, np.ndarray, np.ndarray, Tensor]


class Collector:
    """Plays a policy in N envs, and carries its memory and their episodes from one call to the next.

    Each call acts with the weights that the policy has when it begins. Use it in a `with` block, or `close`
    it.

    Args:
        policy: A policy, or the path of an export.
        env: A Gymnasium id, a function that makes an env, an env, a vector env or an `EnvBatch`.
        num_envs: How many envs to make from an id or a function; by default 1.
        seed: Seeds env `i` with `seed + i`, and the sampling.
        greedy: Whether to take the likeliest action instead of sampling.
        info_keys: Keys of `info` whose numbers are kept at the end of each episode.
        choose: In place of those two ways, a function of the distribution and the step's inputs, which
            include `noise` and `extras`.
        mode: "auto", "xla", "graph" or "eager".

    Attributes:
        envs: Its `batch` is the `EnvBatch`, and its `finished` lists the episodes that have ended.
        extras: More inputs `[N, ...]` for `choose`, such as an epsilon for each env.
    """

    def __init__(
        self,
        policy: Policy | files.PathLike,
        env: EnvLike,
        *,
        num_envs: int | None = None,
        seed: int | None = None,
        greedy: bool = False,
        info_keys: Sequence[str] = (),
        choose: Choose | None = None,
        mode: Mode = "auto",
    ):
        seed = checks.seed(seed)
        self.extras: Steps = {}
        self._rng = sampling_generator(seed)
        self._player: _LivePlayer | _ExportPlayer
        if isinstance(policy, Policy):
            self._player = _LivePlayer(policy, choose or (network.greedy if greedy else network.sample), mode)
        elif isinstance(policy, str | os.PathLike) and choose is None:
            self._player = _ExportPlayer(runtime.load(policy), greedy)
        else:
            raise TypeError(f"`policy`: expected a Policy or the path of an export, got {policy!r:.80}.")
        with contextlib.ExitStack() as cleanup:
            batch = cleanup.enter_context(opened(env, num_envs))
            self.envs = CheckedEnvs(batch, self._player.interface, seed, checks.names("info_keys", info_keys))
            self._cleanup = cleanup.pop_all()
        self._state = self._player.initial_state(batch.num_envs)
        self._input_names = self._player.interface.input_names + (["mask"] if batch.can_idle else [])

    def steps(self, count: int | None = None) -> Iterator[Steps]:
        """Acts `count` times in every env, or without end.

        Yields:
            Dense NumPy `[N, ...]`: the policy's inputs, `actions`, `log_prob`, `value`, `rewards`,
            `terminated`, `truncated` and `mask`, which is false where the step only reset its env. `state` is
            the memory before the step, as a tensor.
        """
        self.recover()
        self._player.refresh(self.envs.num_envs)
        for _ in itertools.count() if count is None else range(count):
            state = self._state
            actions, log_prob, value, following = self._decide(self.envs.inputs, self._rng)
            record = self.envs.step(actions)
            self._state = following
            record["log_prob"] = log_prob
            record["value"] = value
            record["state"] = state
            yield record

    def collect(self, length: int, states_at: Sequence[int] | None = None) -> Arrays:
        """A rollout `[N, length, ...]` of the fields of `steps`, which a learner takes as a batch.

        It also has `next_value`: the value of what each step led to, which is 0 after a terminal step. Its
        `state` is the memory before the rollout, `[N, S]`; or before each of `states_at`, `[N, len, S]`.
        """
        records, states, final_values = [], {}, {}
        times = [0] if states_at is None else states_at
        for time, record in enumerate(self.steps(checks.whole("length", length, "time steps"))):
            state = record.pop("state")
            if time in times:
                states[time] = np.asarray(state)
            records.append(record)
            if np.count_nonzero(record["truncated"]):
                # The state is still the ending episode's: it is reset only when the next step is consumed.
                final_values[time] = self._value(self.envs.final_inputs(record["truncated"]))
        rollout = trees.stack(records, axis=1)
        following = np.concatenate([rollout["value"][:, 1:], self._value(self.envs.inputs)[:, None]], 1)
        for time, values in final_values.items():
            following[:, time] = np.where(rollout["truncated"][:, time], values, following[:, time])
        rollout["next_value"] = np.where(rollout["terminated"], np.float32(0), following)
        rollout["state"] = states[0] if states_at is None else np.stack([states[time] for time in times], 1)
        return rollout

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

    def _value(self, inputs: Steps) -> np.ndarray:
        """The value, `[N]`, of seeing `inputs` next with the present memory, which stays as it is."""
        return self._decide(inputs, None)[2]

    def _decide(self, inputs: Steps, rng: np.random.Generator | None) -> _Decided:
        given = {name: inputs[name] for name in self._input_names}
        given["state"] = self._state
        return self._player.decide(given | self.extras if self.extras else given, rng)


class _LivePlayer:
    def __init__(self, policy: Policy, choose: Choose, mode: Mode):
        self.interface = policy.network.interface
        self.initial_state = policy.initial_state
        self.acting = acting_of(policy)
        self.choose = choose
        self.mode = mode

    def refresh(self, rows: int) -> None:
        self.step = self.acting.for_rollouts(self.choose, self.mode, rows)
        self.no_noise = np.full((rows, self.acting.net.noise_size), 0.5, np.float32)

    def decide(self, inputs: Steps, rng: np.random.Generator | None) -> _Decided:
        inputs["noise"] = self.no_noise if rng is None else rng.random(self.no_noise.shape, np.float32)
        actions, log_prob, value, state = self.step(inputs)
        return trees.map_tree(lambda tensor: tensor.numpy(), actions), log_prob.numpy(), value.numpy(), state


class _ExportPlayer:
    def __init__(self, runner: runtime.Runner, greedy: bool):
        self.interface = runner.interface
        self.runner = runner
        self.greedy = greedy

    def initial_state(self, rows: int) -> np.ndarray:
        return np.zeros((rows, self.runner.state_size), np.float32)

    def refresh(self, rows: int) -> None:
        """An export never changes."""

    def decide(self, inputs: Steps, rng: np.random.Generator | None) -> _Decided:
        rows = len(inputs["state"])
        if rng is not None and not self.greedy:
            inputs["seed"] = rng.integers(2**31, size=(rows, 2), dtype=np.int32)
        outputs = self.runner.run(inputs)
        failed = ~outputs["valid"] & inputs.get("mask", True)
        if rng is not None and failed.any():
            raise ValueError(
                f"The export gives NaN or infinity in env {failed.argmax()}, for an observation that is "
                "itself finite. Look for huge values in it."
            )
        value = outputs.get("value", np.full(rows, np.nan, np.float32))
        return outputs["action"], outputs["log_prob"], value, outputs["next_state"]
