"""`Episodes`: logged trajectories, checked and ready to learn from."""

from __future__ import annotations

import copy
import dataclasses
import datetime
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from tfrnnpolicy._internal import lists
from tfrnnpolicy._internal.files import PathLike
from tfrnnpolicy._internal.wording import counted
from tfrnnpolicy.data.batch import Steps
from tfrnnpolicy.data.dataset import make_dataset
from tfrnnpolicy.data.plan import Plan, make_plan
from tfrnnpolicy.data.store import Store
from tfrnnpolicy.data.windows import Windows
from tfrnnpolicy.logs import splitting, unloading
from tfrnnpolicy.logs.build import build_store
from tfrnnpolicy.logs.columns import Column
from tfrnnpolicy.logs.formats import in_memory, saved
from tfrnnpolicy.logs.joining import joined_by_name
from tfrnnpolicy.logs.load import DataFrame, Loadable, load
from tfrnnpolicy.logs.load_options import DEFAULT_MAX_BYTES, LoadOptions, RewardFunction
from tfrnnpolicy.logs.log import EndMarks, Log
from tfrnnpolicy.logs.padded import unpadded
from tfrnnpolicy.logs.summary import summarize
from tfrnnpolicy.spaces.names import Choice, Names, PartNames, checked_names
from tfrnnpolicy.spaces.spec import action_spec, observation_spec


class Episodes:
    """One or more logged episodes. Make them with `load`, `from_list` or `from_arrays`.

    `len`, indexing and `+` work by episode, and give new `Episodes`. A selection copies no step.

    Attributes:
        notes: What was dropped, assumed or inferred on the way in, a sentence each.
    """

    def __init__(self, store: Store, notes: Iterable[str] = ()) -> None:
        self._store = store
        self.notes = tuple(notes)

    @classmethod
    def load(
        cls,
        path: Loadable,
        *,
        observation_space: spaces.Space[Any] | None = None,
        action_space: spaces.Space[Any] | None = None,
        columns: Mapping[str, Any] | None = None,
        choices: Mapping[str, Sequence[Choice]] | None = None,
        reward: RewardFunction | None = None,
        missing: str = "error",
        missing_values: Sequence[str | float] = (),
        max_gap: float | datetime.timedelta | None = None,
        time_format: str | None = None,
        header: Sequence[str] | None = None,
        time_limit: int | None = None,
        action_scale: str = "env",
        max_bytes: int = DEFAULT_MAX_BYTES,
    ) -> Episodes:
        """Reads a log, and reports what it dropped, assumed or inferred to the `tfrnnpolicy` logger.

        Args:
            path: A file or a folder, whose content decides how it is read; a pandas, Polars or Arrow table; a
                dict of columns; or a `tf.data.Dataset` of RLDS episodes.
            observation_space: The env's. By default the one that the file states, or else it is inferred.
            action_space: Likewise. An inferred one holds only what was logged.
            columns: Where to find what has no usual name, such as `{"reward": "profit", "observation":
                {"pos": ["x", "y"], "jobs": "jobs"}}`. None for a role says that the log lacks it.
            choices: The logged values that stand for 0, 1, ..., such as `{"action": [-10, 10]}` or
                `{"observation/mode": ["off", "heat"]}`. By default texts are numbered in sorted order.
            reward: Computes the rewards `[N]` from `(step, following)`, each a mapping from the columns'
                names to arrays `[N, ...]`. If it reads `following`, an episode's last row is only its final
                observation.
            missing: What an empty cell or NaN gets: an "error"; the "previous" value in its episode; or its
                row is left out and the episode cut there, with "drop".
            missing_values: Codes that also stand for no value, such as `[-9999, "I/O Timeout"]`.
            max_gap: Episodes are cut where more time than this passes, in seconds or the column's own units.
                By default a log with a fixed rate and no episode ids is cut wherever it lacks a row.
            time_format: As in `datetime.strptime`, for times that are not ISO 8601.
            header: The columns' names, for a text table that has none.
            time_limit: The env's limit in steps. A log with one end flag has its episodes of this length
                truncated, and one that marks no time limits is cut at it.
            action_scale: How continuous actions were logged: "env", as executed; "unit", from -1 to 1, before
                they were scaled to `action_space`; "unclipped", before they were clipped to it.
            max_bytes: A file or dataset that would unpack to more than this is refused.

        Raises:
            ValueError: For a damaged or inconsistent log, naming the file, episode and row.
        """
        options = LoadOptions.checked(
            observation_space=observation_space,
            action_space=action_space,
            columns=columns,
            choices=choices,
            reward=reward,
            missing=missing,
            missing_values=missing_values,
            max_gap=max_gap,
            time_format=time_format,
            header=header,
            time_limit=time_limit,
            action_scale=action_scale,
            max_bytes=max_bytes,
        )
        return cls(*load(path, options))

    @classmethod
    def from_list(cls, episodes: Iterable[Mapping[str, Column] | DataFrame], **options: Any) -> Episodes:
        """Makes episodes from a dict of arrays `[T, ...]` or a data frame for each, under the usual names.

        Observations may have one more row, which is the final one, and a flag may be a single value.
        `options` are those of `load`.
        """
        return cls.load(in_memory.episodes_table(episodes), **options)

    def save(self, path: PathLike) -> None:
        """Writes one file that `load` reads back exactly. What was at `path` survives a failed write."""
        saved.write(self._store, path)

    @classmethod
    def from_arrays(
        cls,
        observations: Column,
        actions: Column,
        rewards: Column,
        terminated: Column = None,
        truncated: Column = None,
        *,
        seq_lens: ArrayLike | None = None,
        choices: Mapping[str, Sequence[Choice]] | None = None,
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
            seq_lens: If given, all arrays are padded, `[episodes, T, ...]`, and this counts each row's real
                steps. Observations may then have `T + 1`, and flags may be `[episodes]`.
            next_observations: `[N, ...]`, what each step led to. Only each episode's last is kept.
            action_mask: `[N, M]`, true where a choice was allowed. By default, the observations' key of that
                name, if they have one.
            observation_space: As in `load`, like the remaining arguments.
        """
        log = Log(
            observations, actions, rewards, EndMarks(terminated, truncated), action_mask, next_observations
        )
        if seq_lens is not None:
            log = unpadded(log, seq_lens)
        elif terminated is None and truncated is None and next_observations is None and not time_limit:
            raise ValueError(
                "Nothing shows where episodes end. Pass `terminated`, `seq_lens` or `time_limit`."
            )
        options = LoadOptions.checked(
            observation_space=observation_space,
            action_space=action_space,
            choices=choices,
            time_limit=time_limit,
            action_scale=action_scale,
        )
        return cls(*build_store([log], options))

    @classmethod
    def concatenate(cls, parts: Iterable[Episodes]) -> Episodes:
        """All the episodes of `parts`, joined by name. Their spaces may differ only in their bounds."""
        parts = list(parts)
        if not parts or not all(isinstance(part, Episodes) for part in parts):
            raise ValueError(f"`parts`: expected a list of one or more Episodes, got {parts!r:.80}.")
        store = joined_by_name([store_of(part) for part in parts])
        return cls(store, dict.fromkeys(note for part in parts for note in part.notes))

    @property
    def observation_space(self) -> spaces.Space[Any]:
        return self._store.observation_space

    @property
    def action_space(self) -> spaces.Space[Any]:
        return self._store.action_space

    @property
    def names(self) -> Names:
        """The names of each part's `entries` and `choices`: `{"action": {"choices": ["down", "up"]}}`."""
        return copy.deepcopy(self._store.names)

    @property
    def masked(self) -> bool:
        """Whether every step has an action mask."""
        return "action_mask" in self._store.steps

    @property
    def num_steps(self) -> int:
        """Steps in all episodes together."""
        return self._store.num_steps

    @property
    def lengths(self) -> np.ndarray:
        """Steps in each episode, `[len(self)]`."""
        return self._store.lengths.copy()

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
        return lists.padded(self._store.in_order())

    def __len__(self) -> int:
        return len(self._store.lengths)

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

    def split(
        self, validation_fraction: float, seed: int | None = 0, *, by: str | None = None
    ) -> tuple[Episodes, Episodes]:
        """Training and validation episodes, at least one step of each. No step is copied.

        Args:
            validation_fraction: The share to hold out.
            seed: Of the draw.
            by: "episode" draws whole episodes, and keeps their order. "time" holds out the last steps, and is
                the default for a time series or a single episode.
        """
        training, validation = splitting.split(self._store, validation_fraction, seed, by)
        return type(self)(training, self.notes), type(self)(validation, self.notes)

    def with_names(self, names: Mapping[str, PartNames]) -> Episodes:
        """The same numbers under other `names`, such as a policy's. `{}` leaves them without."""
        specs = observation_spec(self.observation_space), action_spec(self.action_space)
        return type(self)(dataclasses.replace(self._store, names=checked_names(names, *specs)), self.notes)

    def to_list(self) -> list[dict[str, Any]]:
        """A dict of arrays `[T, ...]` for each episode, as `from_list` takes them.

        The keys are `observations`, `actions`, `rewards`, `terminated` and `truncated`, and where they are
        known `action_mask` and `final_observation`. Lists are `Padded`, and choices are numbers.
        """
        return [unloading.episode(self._store, index) for index in range(len(self))]

    def to_table(self) -> DataFrame:
        """A `pyarrow.Table` with a step in each row, which `load` reads back. It has `to_pandas()`."""
        return unloading.table(self._store)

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
        learn from), and `seq_lens`, `[B]`. With `burn_in`, `burn_in_steps`, `[B]`, counts the first steps
        that only warm up the memory.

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
