"""`Episodes`: logged trajectories, checked and ready to learn from."""

from __future__ import annotations

import functools
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from tfrnnpolicy._internal import checks, files
from tfrnnpolicy._internal.files import PathLike
from tfrnnpolicy.data import readers
from tfrnnpolicy.data.assemble import Settings, assemble
from tfrnnpolicy.data.batch import Steps
from tfrnnpolicy.data.dataset import make_dataset
from tfrnnpolicy.data.log import Column, Log, counted, marked
from tfrnnpolicy.data.plan import Plan, make_plan
from tfrnnpolicy.data.readers import saved
from tfrnnpolicy.data.readers.names import check_columns
from tfrnnpolicy.data.readers.source import DEFAULT_MAX_BYTES, Request
from tfrnnpolicy.data.store import Store, join
from tfrnnpolicy.data.summary import summarize
from tfrnnpolicy.data.windows import Windows

_logger = logging.getLogger("tfrnnpolicy")


class Episodes:
    """One or more logged episodes. Make them with `load` or `from_arrays`.

    `len`, indexing and `+` work by episode, and give new `Episodes`.

    Attributes:
        notes: What was dropped, assumed or inferred on the way in, a sentence each.
    """

    def __init__(self, store: Store, notes: Iterable[str] = ()) -> None:
        self._store = store
        self.notes = tuple(notes)

    @classmethod
    def load(
        cls,
        path: PathLike,
        *,
        observation_space: spaces.Space[Any] | None = None,
        action_space: spaces.Space[Any] | None = None,
        columns: Mapping[str, Any] | None = None,
        time_limit: int | None = None,
        action_scale: str = "env",
        max_bytes: int = DEFAULT_MAX_BYTES,
    ) -> Episodes:
        """Reads a log, and reports what it dropped, assumed or inferred to the `tfrnnpolicy` logger.

        Args:
            path: A file written by `save`, an npz, HDF5, RLlib JSON lines, MATLAB, CSV, TSV or Parquet file,
                a Minari dataset, or a folder of those. The content decides which, not the name.
            observation_space: The env's. By default the one that the file states, or else it is inferred.
            action_space: Likewise. An inferred one holds only what was logged.
            columns: Where to find what has no usual name, such as `{"reward": "profit", "observation":
                {"pos": ["x", "y"], "jobs": "jobs"}}`. None for a role says that the log lacks it.
            time_limit: The env's limit in steps. Episodes of this length become truncated, and a log that
                marks no time limits is cut at it.
            action_scale: How continuous actions were logged: "env", as executed; "unit", from -1 to 1, before
                they were scaled to `action_space`; "unclipped", before they were clipped to it.
            max_bytes: A log that would unpack to more than this is refused.

        Raises:
            ValueError: For a damaged or inconsistent log, naming the file, episode and row.
        """
        settings = Settings(observation_space, action_space, time_limit, action_scale)
        request = Request(
            check_columns(columns), settings.time_limit, checks.whole("max_bytes", max_bytes, "bytes")
        )
        store, notes = assemble(readers.read(files.local_path(path), request), settings, str(path))
        episodes = cls(store, request.notes + notes)
        if episodes.notes:
            _logger.warning("Loaded %s:%s", path, "".join(f"\n  - {note}" for note in episodes.notes))
        return episodes

    def save(self, path: PathLike) -> None:
        """Writes one file that `load` reads back exactly. What was at `path` survives a failed write."""
        saved.write(self._store, path)

    @classmethod
    def from_arrays(
        cls,
        observations: Column,
        actions: Column,
        rewards: Column,
        terminated: Column,
        truncated: Column = None,
        *,
        next_observations: Column = None,
        action_mask: Column = None,
        observation_space: spaces.Space[Any] | None = None,
        action_space: spaces.Space[Any] | None = None,
        time_limit: int | None = None,
        action_scale: str = "env",
    ) -> Episodes:
        """Makes episodes from N steps in order. Arrays that need no conversion are shared, not copied.

        Args:
            observations: What each action was chosen on: an array `[N, ...]`, a dict or tuple of such arrays
                with `Padded` for lists, or a list of N members of the space.
            actions: `[N, ...]`, in the same forms.
            rewards: `[N]`, paid for each action.
            terminated: `[N]`, true on a step that reached a terminal state.
            truncated: `[N]`, true on a step after which the episode was cut short. Steps after the last flag
                are kept as a truncated episode.
            next_observations: `[N, ...]`, what each step led to. Only each episode's last is kept.
            action_mask: `[N, M]`, true where a choice was allowed. By default, the observations' key of that
                name, if they have one.
            observation_space: As in `load`, like the remaining arguments.
        """
        log = Log(
            observations,
            actions,
            rewards,
            terminated,
            truncated,
            action_mask=action_mask,
            next_observations=next_observations,
        )
        return cls(*assemble([log], Settings(observation_space, action_space, time_limit, action_scale)))

    @classmethod
    def concatenate(cls, parts: Iterable[Episodes]) -> Episodes:
        """All the episodes of `parts`, whose spaces may differ only in their bounds."""
        parts = list(parts)
        if not parts or not all(isinstance(part, Episodes) for part in parts):
            raise ValueError(f"`parts`: expected a list of one or more Episodes, got {parts!r:.80}.")
        store = join([store_of(part) for part in parts], [f"part {i}" for i in range(len(parts))])
        return cls(store, dict.fromkeys(note for part in parts for note in part.notes))

    @property
    def observation_space(self) -> spaces.Space[Any]:
        return self._store.observation_space

    @property
    def action_space(self) -> spaces.Space[Any]:
        return self._store.action_space

    @property
    def masked(self) -> bool:
        """Whether every step has an action mask."""
        return "action_mask" in self._steps

    @property
    def num_steps(self) -> int:
        """Steps in all episodes together."""
        return int(self._store.offsets[-1])

    @property
    def lengths(self) -> np.ndarray:
        """Steps in each episode, `[len(self)]`."""
        return self._store.lengths

    @functools.cached_property
    def returns(self) -> np.ndarray:
        """The undiscounted sum of each episode's rewards, `[len(self)]`."""
        returns = self._store.returns()
        returns.flags.writeable = False
        return returns

    @property
    def terminated(self) -> np.ndarray:
        """Whether each episode reached a terminal state, `[len(self)]`. The others were truncated."""
        return self._store.terminated

    @property
    def _steps(self) -> Steps:
        return self._store.steps

    def __len__(self) -> int:
        return len(self._store.offsets) - 1

    def __getitem__(self, index: int | slice | Sequence[int] | np.ndarray) -> Episodes:
        """The episodes at an index, a slice, a list of indices, or a boolean for each episode."""
        chosen = np.arange(len(self))[index].reshape(-1)
        if not len(chosen):
            raise ValueError(
                f"The index selects none of the {counted(len(self), 'episode')}: expected at least one."
            )
        return type(self)(self._store.select(chosen), self.notes)

    def __add__(self, other: Episodes) -> Episodes:
        return self.concatenate([self, other]) if isinstance(other, Episodes) else NotImplemented

    def split(self, validation_fraction: float, seed: int | None = 0) -> tuple[Episodes, Episodes]:
        """Training and validation episodes, drawn at random and kept in order, at least one of each."""
        fraction = checks.within("validation_fraction", validation_fraction, 0, 1)
        if fraction in (0, 1) or len(self) < 2:
            raise ValueError(
                f"Cannot hold out {fraction:g} of {counted(len(self), 'episode')}: a split is by episode, "
                "so it needs at least two episodes and a fraction above 0 and below 1."
            )
        count = min(max(round(fraction * len(self)), 1), len(self) - 1)
        held_out = marked(len(self), np.random.default_rng(seed).permutation(len(self))[:count])
        return self[~held_out], self[held_out]

    def plan(
        self, sequence_length: int | None = None, batch_size: int | None = None, burn_in: int = 0
    ) -> Plan:
        """What an epoch will do. Print it to see every count with its unit.

        Args:
            sequence_length: Time steps per sequence. By default episodes stay whole if the longest has up
                to 512 steps (1,024 if that pads at most 20%), and are otherwise cut every 128.
            batch_size: Sequences per update. By default about 2,048 step slots' worth, and at most 64.
            burn_in: Earlier time steps replayed before each sequence to warm up the memory.
        """
        return make_plan(self.lengths, sequence_length, batch_size, burn_in)

    def to_dataset(
        self,
        sequence_length: int | None = None,
        batch_size: int | None = None,
        burn_in: int = 0,
        *,
        lookahead: int = 0,
        shuffle: bool = True,
        seed: int | None = None,
    ) -> Any:
        """A `tf.data.Dataset` of one epoch's batches, as `plan` counts them.

        A batch is a dict of `[B, T, ...]` tensors, where T is `burn_in + sequence_length + lookahead`:
        `observations`, `actions`, `rewards`, `terminated`, `truncated`, `is_first`, `previous_action`,
        `previous_reward`, `action_mask` if the log has masks, `mask` (real slots), `loss_mask` (those to
        learn from), and `seq_lens`, `[B]`.

        Args:
            sequence_length: As in `plan`, like `batch_size` and `burn_in`.
            lookahead: Later observations added to each sequence to bootstrap from, the final one included.
            shuffle: Whether each pass takes the sequences in a new random order.
            seed: Makes those orders repeatable.
        """
        plan = self.plan(sequence_length, batch_size, burn_in)
        windows = Windows(self._store, plan.sequence_length, plan.burn_in, lookahead)
        return make_dataset(windows, plan.batch_size, shuffle, seed)

    def summary(self) -> str:
        """The table of counts, spaces and notes that `print` shows."""
        return summarize(self._store, self.notes)

    __str__ = summary

    def __repr__(self) -> str:
        return f"<Episodes: {counted(len(self), 'episode')}, {counted(self.num_steps, 'step')}>"


def store_of(episodes: Episodes) -> Store:
    """The arrays behind `episodes`, whose layout is no promise to users."""
    return episodes._store  # noqa: SLF001
