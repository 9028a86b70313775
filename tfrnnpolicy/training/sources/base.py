"""What a source of minibatches is."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tfrnnpolicy._internal.wording import counted
from tfrnnpolicy.data.batch import Arrays
from tfrnnpolicy.training.metrics import Metrics, RunningMeans

# Each call pays for Python and for fresh scratch memory, whose page faults can add half to an update.
UPDATES_PER_CALL = 8

# JSON, in which a NumPy array may stand for any value.
State = dict[str, Any]


class Outcome(NamedTuple):
    """What came of the updates of one call."""

    logs: RunningMeans
    updates: int  # fewer than were asked for, if the learner stopped early
    priorities: np.ndarray | None  # [updates, B], if the losses gave any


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
        return f"{type(self).__name__}: {counted(self.epochs, 'epoch')}."

    def start(self, epoch: int, resumed: bool) -> int:
        """Gets ready to train from `epoch`, and returns the first epoch that is still to do."""
        return epoch

    def progress(self, epoch: int) -> float:
        """The share of the whole call that is done, which schedules follow."""
        return (epoch + (self.step or 0) / (self.steps or np.inf)) / self.epochs

    def logs(self) -> Metrics:
        """The source's own metrics of the epoch so far."""
        return {}

    def end_epoch(self) -> None:  # noqa: B027
        """Forgets the place in the epoch."""

    def identity(self) -> dict[str, str]:
        """What the data are. A checkpoint of other data is not resumed."""
        return {}

    def get_state(self) -> State:
        """What a checkpoint must hold for `rounds` to go on where it is."""
        return {}

    def set_state(self, state: State) -> None:  # noqa: B027
        """Restores what `get_state` gave. It is called before `start`."""

    def close(self) -> None:  # noqa: B027
        """Frees what the source opened."""
