"""What a source of minibatches is."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from tfrnnpolicy._internal.cluster import Cluster
from tfrnnpolicy._internal.compiled import Mode
from tfrnnpolicy.data.batch import Arrays
from tfrnnpolicy.data.episodes import Episodes
from tfrnnpolicy.policy.policy import Policy
from tfrnnpolicy.training.means import Logs
from tfrnnpolicy.training.updates import Outcome

# Each call pays for Python and for fresh scratch memory, whose page faults can add half to an update.
UPDATES_PER_CALL = 8

# JSON, in which a NumPy array may stand for any value.
State = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Minibatches:
    """The updates of one compiled call.

    Attributes:
        windows: Dense NumPy sequences `[W, T, ...]`, under the keys of `Batch`.
        rows: `[updates, B]`, the windows of each update, with -1 for none. By default one update takes all.
        burn_in: The most steps that come before a window's `loss_mask` begins, if that is known.
        report: Is told what came of the updates.
        meanwhile: Is called once, on `fit`'s own thread, while they run. It must not read the weights.
    """

    windows: Arrays
    rows: np.ndarray | None = None
    burn_in: int | None = None
    report: Callable[[Outcome], None] | None = None
    meanwhile: Callable[[], None] | None = None


class Source(abc.ABC):
    """The data of one call to `fit`, which takes a source of your own too. Only `rounds` must be defined.

    Attributes:
        epochs: How many there are.
        steps: The length of an epoch's progress bar, if known.
        step: The place on that bar, or None to count rounds.
        sequence_length: How many time steps gradients reach back, if known.
    """

    epochs: int = 1
    steps: int | None = None
    step: int | None = None
    sequence_length: int | None = None

    @abc.abstractmethod
    def rounds(self, epoch: int) -> Iterator[Iterable[Minibatches]]:
        """What is left of an epoch. Batch callbacks run, and checkpoints are written, between rounds.

        A round is read lazily: each of its items is trained on before the next is asked for.
        """

    def describe(self) -> str:
        """What will happen, with units."""
        return f"{type(self).__name__}: {self.epochs} epoch(s)."

    def start(self, epoch: int, resumed: bool) -> int:
        """Gets ready to train from `epoch`, and returns the first epoch that is still to do."""
        return epoch

    def progress(self, epoch: int) -> float:
        """The share of the whole call that is done, which schedules follow."""
        return (epoch + (self.step or 0) / (self.steps or np.inf)) / self.epochs

    def logs(self) -> Logs:
        """Its own numbers on the epoch so far."""
        return {}

    def end_epoch(self) -> None:  # noqa: B027
        """Forgets its place in the epoch."""

    def identity(self) -> dict[str, str]:
        """What the data are. A checkpoint of other data is not resumed."""
        return {}

    def get_state(self) -> State:
        """What a checkpoint must hold for `rounds` to go on where it is."""
        return {}

    def set_state(self, state: State) -> None:  # noqa: B027
        """Takes that back, before `start`."""

    def close(self) -> None:  # noqa: B027
        """Frees what it opened."""


@dataclasses.dataclass(frozen=True)
class Context:
    """What the built-in sources know of the learner that they feed.

    Attributes:
        name: Its class, for messages.
        rng: Gives a generator that follows from the seed, the counters and its own arguments.
        count_env_steps: Adds to the learner's total of env steps, and returns that.
    """

    name: str
    policy: Policy
    cluster: Cluster
    mode: Mode
    rng: Callable[..., np.random.Generator]
    count_env_steps: Callable[[int], int]


@dataclasses.dataclass(frozen=True)
class Cut:
    """How data are cut into batches, as `fit` was told; None for a default."""

    sequence_length: int | None = None
    batch_size: int | None = None
    burn_in: int | None = None


@dataclasses.dataclass(frozen=True)
class EnvOptions:
    """The arguments of `fit` that apply only to envs."""

    env_steps: int | None = None
    num_envs: int | None = None
    prefill: Episodes | None = None
    info_keys: Sequence[str] | None = None
    workers: int | None = None
