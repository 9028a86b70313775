"""Running TensorFlow in a forked process, where a call may wait for ever for threads that are gone."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Argument = TypeVar("Argument")
Result = TypeVar("Result")

PATIENCE = 20.0  # seconds
_has_lost_threads = False


def watched(function: Callable[[Argument], Result]) -> Callable[[Argument], Result]:
    """The function, made to raise if it hangs after a fork. Small steps need no thread, and still work."""

    def call(argument: Argument) -> Result:
        return _within_patience(function, argument) if _has_lost_threads else function(argument)

    return call


def _within_patience(function: Callable[[Argument], Result], argument: Argument) -> Result:
    result: Future[Result] = Future()

    def run() -> None:
        try:
            result.set_result(function(argument))
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()  # a pool's thread would be waited for at exit
    try:
        return result.result(PATIENCE)
    except TimeoutError:
        raise RuntimeError(
            f"TensorFlow has not answered in {PATIENCE:g} s. This process was forked from one that had used "
            "TensorFlow, whose threads do not survive a fork. Export the policy as 'onnx' or 'litert', which "
            "do work here, or start the process with 'spawn'."
        ) from None


def _note_fork() -> None:
    global _has_lost_threads
    _has_lost_threads = "tensorflow" in sys.modules


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
