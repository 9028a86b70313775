"""The sequence replay: a ring of steps, and the windows over them that training draws from."""

from __future__ import annotations

import collections
from typing import Any

import numpy as np
import psutil

from tfrnnpolicy._internal import lists, trees
from tfrnnpolicy.data.batch import SEEN, Arrays, Steps, gather_with_history
from tfrnnpolicy.data.priorities import Priorities
from tfrnnpolicy.data.store import Store
from tfrnnpolicy.spaces import dense
from tfrnnpolicy.spaces.interface import Interface

_WINDOW = np.dtype([("first", "i8"), ("previous", "i8"), ("burn_in", "i4")])


class Replay:
    """Stores each step once, and samples the same windows that `Windows` cuts from logged episodes.

    Steps of all envs share one ring, in order of arrival, and are known by their serial number. Each links
    to the next step of its own episode, so a window cannot run into another episode, however the ring has
    wrapped. A truncated episode's final observation takes one more slot.

    Args:
        example: One step's fields, `[1, ...]`: observations, actions, rewards, both flags and any mask.
        capacity: In env steps.
        sequence_length: The loss steps of a window.
        burn_in: The earlier steps that it starts with.
        lookahead: The later observations that it ends with.
    """

    def __init__(self, example: Steps, capacity: int, sequence_length: int, burn_in: int, lookahead: int):
        self.capacity, self.written = capacity, 0
        self.sequence_length, self.burn_in, self.lookahead = sequence_length, burn_in, lookahead
        self.steps = lists.zeros(lists.packed(example), capacity)
        # The slot of each step's successor. `capacity` stands for none, and leads to itself.
        self.following = np.full(capacity + 1, capacity, np.int32)
        self.windows, self.priorities = np.zeros(0, _WINDOW), Priorities()
        self.states: dict[int, np.ndarray] = {}
        self._by_age: collections.deque[int] = collections.deque()
        self.begin(0)

    def __len__(self) -> int:
        """The steps held."""
        return min(self.written, self.capacity)

    def begin(self, num_envs: int) -> None:
        """Prepares for `add` from envs that are all about to start an episode."""
        self._last, self._age = np.full(num_envs, -1), np.zeros(num_envs, np.int64)
        self._filling = np.zeros(num_envs, np.int64)  # each env's newest window
        # For each env, the starts of burn-ins whose windows are still to come, by step of the episode.
        self._marks: list[dict[int, Any]] = [{} for _ in range(num_envs)]

    def add(self, record: Steps, finals: Steps | None = None, state: np.ndarray | None = None) -> None:
        """Stores one step of every env.

        Args:
            record: Fields `[N, ...]`, with `mask`, true in the rows that are real.
            finals: The inputs that followed, `[N, ...]`; needed if any row was truncated.
            state: The policy's state before the step, `[N, S]`, if windows should start from stored states.
        """
        rows = np.flatnonzero(record["mask"])
        previous, age = self._last[rows], self._age[rows]
        serials = self._write({name: trees.take(record[name], rows) for name in self.steps}, previous)
        self._last[rows], self._age[rows] = serials, age + 1
        for index in np.flatnonzero((age == 0) | ((age + self.burn_in) % self.sequence_length == 0)):
            stored = state[rows[index]].copy() if state is not None and age[index] else None
            self._marks[rows[index]][age[index]] = (serials[index], previous[index], stored)
        for index in np.flatnonzero(age % self.sequence_length == 0):
            marks, start = self._marks[rows[index]], max(age[index] - self.burn_in, 0)
            first, before, stored = marks.pop(start) if start else marks[0]
            self._filling[rows[index]] = self._open(first, before, age[index] - start, stored)
        cut = np.flatnonzero(record["truncated"])
        if len(cut) and finals is not None:
            self._write_finals(
                trees.take({name: finals[name] for name in self._seen()}, cut), self._last[cut]
            )
        ended = record["terminated"] | record["truncated"]
        # A window can be drawn while it fills, and the priority found then says nothing of its later steps.
        full = record["mask"] & (ended | (self._age % self.sequence_length == 0))
        if full.any():
            self.priorities.set(self._filling[full], self.priorities.highest)
        self._last[ended], self._age[ended] = -1, 0

    def add_episodes(self, store: Store) -> None:
        """Stores logged episodes. Their windows start from a fresh state."""
        final_rows = np.cumsum(store.has_final) - 1
        needed = store.num_steps + int((store.has_final & ~store.terminated).sum())
        if needed > self.capacity:
            raise ValueError(
                f"`prefill` needs room for {needed:,} steps, and `replay_capacity` is {self.capacity:,}. "
                "Raise the capacity, or pass a slice of the episodes."
            )
        for number, (start, end) in enumerate(zip(store.starts, store.starts + store.lengths)):
            previous = np.append(-1, self.written + np.arange(end - start - 1))
            serials = self._write(
                trees.take({n: store.steps[n] for n in self.steps}, slice(start, end)), previous
            )
            for age in range(0, end - start, self.sequence_length):
                first = max(age - self.burn_in, 0)
                self._open(serials[first], previous[first], age - first, None)
            if store.has_final[number] and store.steps["truncated"][end - 1]:
                final = trees.take({name: store.finals[name] for name in self._seen()}, [final_rows[number]])
                self._write_finals(final, serials[-1:])

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draws `count` windows, each in proportion to its priority, and returns their numbers."""
        rows = self.priorities.sample(count, rng)
        while (stale := self._overwritten(rows)).any():
            self.priorities.set(rows[stale], 0.0)
            rows[stale] = self.priorities.sample(int(stale.sum()), rng)
        return rows

    def batch(
        self, rows: np.ndarray, fresh_state: np.ndarray | None = None, *, numbered: bool = False
    ) -> Arrays:
        """The windows numbered `rows`, `[B, T, ...]`; given `fresh_state`, `[S]`, with their `state`.

        If `numbered`, the field `frames` has each step's serial number.
        """
        windows = self.windows[rows]
        index = np.empty((self.burn_in + self.sequence_length + self.lookahead, len(rows)), np.int32)
        index[0] = windows["first"] % self.capacity
        for time in range(1, len(index)):
            self.following.take(index[time - 1], out=index[time], mode="clip")
        index = np.ascontiguousarray(index.T)
        before = np.where(windows["previous"] < 0, -1, windows["previous"] % self.capacity)
        previous = np.concatenate([before[:, None], index[:, :-1]], 1)
        offset = np.arange(index.shape[1]) - windows["burn_in"][:, None]
        mask = (index < self.capacity) & (offset < self.sequence_length + self.lookahead)
        final = (previous >= 0) & self.steps["truncated"].take(previous, mode="clip")
        learned = (offset >= 0) & (offset < self.sequence_length) & ~final
        batch = gather_with_history(self.steps, index, previous, mask, learned)
        if numbered:
            batch["frames"] = self.written - 1 - (self.written - 1 - index.astype(np.int64)) % self.capacity
        if fresh_state is not None:
            batch["state"] = np.stack([self.states.get(row, fresh_state) for row in rows.tolist()])
        return batch

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Everything needed to go on sampling, for a checkpoint."""
        held = lists.to_stored(trees.take(self.steps, slice(len(self))))
        arrays = {f"packed/{i}": array for i, array in enumerate(trees.flatten(held))}
        arrays |= {"following": self.following[: len(self)], "windows": self.windows}
        arrays |= {
            "priorities": self.priorities.values[: len(self._by_age)],
            "by_age": np.array(self._by_age, int),
        }
        arrays |= {
            "state_rows": np.array(list(self.states), int),
            "states": np.array(list(self.states.values())),
        }
        return arrays | {"sizes": np.array([self.written, self.capacity, self.sequence_length, self.burn_in])}

    def from_arrays(self, arrays: dict[str, np.ndarray]) -> None:
        """The inverse of `to_arrays`, on an empty replay of the same sizes."""
        written, *sizes = arrays["sizes"].tolist()
        if sizes != [self.capacity, self.sequence_length, self.burn_in]:
            raise ValueError(
                f"its replay has the capacity, sequence length and burn-in {sizes}, and this run "
                f"{[self.capacity, self.sequence_length, self.burn_in]}"
            )
        like, count = lists.to_stored(self.steps), len(arrays["following"])
        form = "packed" if "packed/0" in arrays else "steps"  # version 1 padded its lists
        stored = trees.unflatten(like, [arrays[f"{form}/{i}"] for i in range(len(trees.flatten(like)))])
        self._write(lists.from_stored(stored) if form == "packed" else stored, np.full(count, -1))
        self.written, self.following[:count] = written, arrays["following"]
        self.windows, self._by_age = arrays["windows"], collections.deque(arrays["by_age"].tolist())
        self.priorities.set(np.arange(len(arrays["priorities"])), arrays["priorities"])
        self.states = dict(zip(arrays["state_rows"].tolist(), arrays["states"]))

    def _seen(self) -> list[str]:
        return [name for name in self.steps if name in SEEN]

    def _write(self, steps: Steps, previous: np.ndarray) -> np.ndarray:
        serials = self.written + np.arange(len(previous))
        slots = serials % self.capacity
        if "action_mask" in self.steps:
            steps = {**steps, "action_mask": self._widened(steps["action_mask"])}
        trees.map_tree(lambda held, values: held.__setitem__(slots, values), self.steps, steps)
        self.written += len(serials)
        self.following[slots] = self.capacity
        linked = previous >= max(self.written - self.capacity, 0)
        self.following[previous[linked] % self.capacity] = slots[linked]
        return serials

    def _widened(self, masks: np.ndarray) -> np.ndarray:
        """Gives the held masks and these one width. A pointer's are as wide as the longest list so far."""
        held = self.steps["action_mask"]
        if masks.shape[1] > held.shape[1]:
            held = self.steps["action_mask"] = trees.grow(held, (self.capacity, masks.shape[1]))
        return masks if masks.shape[1] == held.shape[1] else trees.grow(masks, (len(masks), held.shape[1]))

    def _write_finals(self, seen: Steps, last: np.ndarray) -> None:
        blank = lists.zeros(self.steps, len(last))
        self._write(
            {**blank, "actions": trees.take(self.steps["actions"], last % self.capacity), **seen}, last
        )

    def _overwritten(self, rows: Any) -> Any:
        windows = self.windows[rows]
        oldest_needed = np.where(windows["previous"] < 0, windows["first"], windows["previous"])
        return oldest_needed < self.written - self.capacity

    def _open(self, first: int, previous: int, burn_in: int, state: np.ndarray | None) -> int:
        reusable = self._by_age and self._overwritten(self._by_age[0])
        row = self._by_age.popleft() if reusable else len(self._by_age)
        if row == len(self.windows):
            self.windows = trees.grow(self.windows, (max(2 * row, 64),))
        self.windows[row] = (first, previous, burn_in)
        self._by_age.append(row)
        self.states.pop(row, None)
        if state is not None:
            self.states[row] = state
        self.priorities.set(np.array([row]), self.priorities.highest)
        return row


def new_replay(
    interface: Interface, capacity: int, sequence_length: int, burn_in: int, lookahead: int, state_size: int
) -> Replay:
    """An empty replay for a policy's steps, if it fits in memory. `state_size` is stored per sequence."""
    example = _example_step(interface)
    step_bytes = sum(array.nbytes for array in trees.flatten(example)) + 4
    _check_memory(capacity, step_bytes + 4 * state_size / sequence_length)
    return Replay(example, capacity, sequence_length, burn_in, lookahead)


def _example_step(interface: Interface) -> Steps:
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
