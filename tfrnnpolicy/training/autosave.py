"""When `fit` writes its checkpoint: after each epoch, on a timer, and when the run is stopped."""

from __future__ import annotations

import contextlib
import dataclasses
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

from tfrnnpolicy.training.checkpoints import Checkpoints
from tfrnnpolicy.training.sources.base import Minibatches, State

_DEFAULTS: dict[int, Callable[[int, FrameType | None], object] | signal.Handlers] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}


class Autosave:
    """Writes checkpoints only of a state that can be resumed, and holds signals back until there is one.

    Args:
        checkpoints: Where to write. With None, nothing is written and signals are left alone.
        snapshot: Gives the run's present state.
        seconds: The most time between checkpoints, give or take a round.
    """

    def __init__(self, checkpoints: Checkpoints | None, snapshot: Callable[[], State | None], seconds: float):
        self._checkpoints = checkpoints
        self._snapshot = snapshot
        self._seconds = seconds
        self._interrupts = _Interrupts()
        self._saved_at = time.monotonic()
        self._has_unsaved_work = False
        self._is_resumable = True
        self._before_callbacks: State | None = None

    @contextlib.contextmanager
    def on_any_exit(self) -> Iterator[None]:
        """Whatever ends the block early, what has been learned so far is written first."""
        with self._interrupts.caught() if self._checkpoints else contextlib.nullcontext():
            try:
                yield
            except BaseException as error:
                self._save_after(error)
                raise

    def begin_updates(self, minibatches: Minibatches) -> Minibatches:
        """From here to `end_round`, the weights are ahead of the run's counters. Gives what to update on."""
        self._interrupts.hold()
        self._is_resumable = False
        play = minibatches.meanwhile
        if play is None:
            return minibatches

        def meanwhile() -> None:
            try:
                play()
            except BaseException:
                # The envs failed, and not the updates beside them, which are waited for.
                self._is_resumable = self._has_unsaved_work = True
                raise

        return dataclasses.replace(minibatches, meanwhile=meanwhile)

    def end_round(self) -> None:
        self._is_resumable = self._has_unsaved_work = True
        self._interrupts.release()

    def save_if_due(self) -> None:
        if time.monotonic() - self._saved_at >= self._seconds:
            self._save()

    def begin_callbacks(self) -> None:
        """An epoch's callbacks may swap weights and write files, so they cannot be resumed halfway."""
        self._before_callbacks = self._snapshot()
        self._is_resumable = False

    @contextlib.contextmanager
    def closing_epoch(self) -> Iterator[None]:
        """Around the block that moves the run's position to the next epoch. It ends with a checkpoint."""
        self._interrupts.hold()
        yield
        self._is_resumable, self._before_callbacks = True, None
        self._save()
        self._interrupts.release()

    def _save(self) -> None:
        if self._checkpoints is not None:
            self._has_unsaved_work = False
            self._checkpoints.write(self._snapshot())
            self._saved_at = time.monotonic()

    def _save_after(self, error: BaseException) -> None:
        if self._checkpoints is None or not self._has_unsaved_work:
            return
        self._interrupts.hold()
        try:
            self._checkpoints.write(self._snapshot() if self._is_resumable else self._before_callbacks)
        except Exception as failure:  # the first error is the one to raise
            error.add_note(f"The last checkpoint could not be replaced: {failure!r}")


class _Terminated(BaseException):
    """SIGTERM, as an exception, so that there is time for a checkpoint."""


class _Interrupts:
    """Within `caught`, a signal is an exception. From `hold` to `release`, the first is deferred.

    A signal that the program handles itself is left alone.
    """

    def __init__(self) -> None:
        self._holding = False
        self._waiting: int | None = None

    @contextlib.contextmanager
    def caught(self) -> Iterator[None]:
        on_main_thread = threading.current_thread() is threading.main_thread()
        ours = [
            number
            for number, default in _DEFAULTS.items()
            if on_main_thread and signal.getsignal(number) == default
        ]
        for number in ours:
            signal.signal(number, self._handle)
        terminated = False
        try:
            yield
        except _Terminated:
            terminated = True
        finally:
            for number in ours:
                signal.signal(number, _DEFAULTS[number])
        if terminated:
            signal.raise_signal(signal.SIGTERM)
            raise SystemExit(128 + signal.SIGTERM)  # a container's first process outlives the signal

    def hold(self) -> None:
        self._holding = True

    def release(self) -> None:
        self._holding = False
        waiting, self._waiting = self._waiting, None
        if waiting is not None:
            self._handle(waiting, None)

    def _handle(self, number: int, _: FrameType | None) -> None:
        if self._holding and self._waiting is None:
            self._waiting = number
            return
        raise KeyboardInterrupt if number == signal.SIGINT else _Terminated
