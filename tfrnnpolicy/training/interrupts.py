"""Ctrl-C and SIGTERM, kept away from the moments at which a run's state is half changed."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

_DEFAULTS: dict[int, Callable[[int, FrameType | None], object] | signal.Handlers] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}


class _Terminated(BaseException):
    """SIGTERM, as an exception, so that there is time for a checkpoint."""


class Interrupts:
    """Within `caught`, a signal is an exception. Between `hold` and `release` it waits, once.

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
