"""Groups of envs in worker processes. `AsyncVectorEnv` would need a process for each env."""

from __future__ import annotations

import contextlib
import functools
import itertools
import multiprocessing
import os
import pickle
import random
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import numpy as np
from gymnasium.vector.utils import CloudpickleWrapper

from tfrnnpolicy.envs.raw import Description, Extras, RawEnvs, RawStep

# How long a worker may take to close its envs.
_CLOSING_SECONDS = 5.0


class Workers(RawEnvs):
    """Shares `count` envs out among processes, in runs of neighbouring rows.

    Args:
        make: Makes a group of so many envs. It is called in each worker.
        count: Envs in all.
        workers: Processes.
    """

    def __init__(self, make: Callable[[int], RawEnvs], count: int, workers: int):
        shares = [len(share) for share in np.array_split(np.arange(count), workers)]
        self._workers: list[_Worker] = []
        try:
            for number, share in enumerate(shares):
                self._workers.append(_Worker(number, functools.partial(make, share)))
            descriptions: list[Description] = self._ask("describe")
        except BaseException:
            self.close()
            raise
        self._first_rows = [0, *itertools.accumulate(found.rows for found in descriptions)]
        agents = tuple(agent for found in descriptions for agent in found.agents)
        self.description = descriptions[0]._replace(rows=self._first_rows[-1], agents=agents)

    def reset(self, seed: int | None, extras: Extras) -> RawStep:
        for worker, first in zip(self._workers, self._first_rows):
            worker.send("reset", None if seed is None else seed + first, extras)
        return self.receive()

    def send(self, actions: Sequence[Any]) -> None:
        for worker, (first, end) in zip(self._workers, itertools.pairwise(self._first_rows)):
            worker.send("step", actions[first:end])

    def receive(self) -> RawStep:
        steps = [RawStep(*worker.receive()) for worker in self._workers]
        joined = RawStep(
            [], [], [], [], [], [], next(filter(None, (step.mask_source for step in steps)), None)
        )
        has_masks = any(step.masks for step in steps)
        for step, first in zip(steps, self._first_rows):
            joined.observations.extend(step.observations)
            joined.rewards.extend(step.rewards)
            if has_masks:
                joined.masks.extend(step.masks or [None] * len(step.observations))
            joined.ended.extend(one._replace(row=first + one.row) for one in step.ended)
            joined.turns.extend(step.turns)
            joined.game_over.extend(step.game_over)
        return joined

    def call(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        return [result for results in self._ask("call", name, args, kwargs) for result in results]

    def set_attr(self, name: str, value: Any) -> None:
        self._ask("set_attr", name, value)

    def close(self) -> None:
        for worker in self._workers:
            with contextlib.suppress(OSError):
                worker.pipe.send(("close", ()))
        for worker in self._workers:
            worker.stop()

    def _ask(self, method: str, *arguments: Any) -> list[Any]:
        for worker in self._workers:
            worker.send(method, *arguments)
        return [worker.receive() for worker in self._workers]


class _Worker:
    """The parent's end of one process."""

    def __init__(self, number: int, make: Callable[[], RawEnvs]):
        self.number = number
        self.pipe, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.Process(
            target=_serve, args=(CloudpickleWrapper(make), theirs), name=f"envs-{number}", daemon=True
        )
        self.process.start()
        theirs.close()
        self._unread = 0

    def send(self, method: str, *arguments: Any) -> None:
        try:
            self.pipe.send_bytes(pickle.dumps((method, arguments)))
        except OSError:
            self._raise_death()
        self._unread += 1

    def receive(self) -> Any:
        """The answer to the last request.

        Earlier ones are left over from a call that another worker failed.
        """
        while self._unread:
            try:
                # A process that the env started may hold the pipe open, so its end would not be noticed.
                while not self.pipe.poll(1.0):
                    if not self.process.is_alive() and not self.pipe.poll():
                        raise EOFError
                answer = self.pipe.recv_bytes()
            except (EOFError, OSError):
                self._raise_death()
            self._unread -= 1
        error, result = pickle.loads(answer)
        if error is not None:
            raise error from RuntimeError(f"In worker {self.number}:\n{result}")
        return result

    def stop(self) -> None:
        self.process.join(_CLOSING_SECONDS)
        self.process.kill()
        self.process.join()
        self.pipe.close()

    def _raise_death(self) -> NoReturn:
        self.process.join(1.0)
        code = self.process.exitcode
        how = (
            f"was killed by {signal.Signals(-code).name}" if code and code < 0 else f"exited with code {code}"
        )
        raise ChildProcessError(
            f"Worker {self.number} {how}. An env may have crashed, or the machine run out of memory. To see "
            "a crash in this process, leave `workers` out."
        ) from None


def _serve(make: Callable[[], RawEnvs], pipe: Connection) -> None:
    """A worker's life: it answers each request with `(None, result)` or `(exception, traceback)`."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    if multiprocessing.get_start_method() == "fork" and "tensorflow" in sys.modules:
        from tfrnnpolicy._internal import framework  # only here, since envs work without TensorFlow

        framework.forbid_ops(
            "An env used TensorFlow in a forked worker, where that would hang. Leave `workers` out, or call "
            "`multiprocessing.set_start_method('spawn')` first."
        )
    group = None
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            method, arguments = pipe.recv()
            if method == "close":
                break
            try:
                group = group or make()
                answer = pickle.dumps((None, _answer(group, method, arguments)))
            except Exception as error:
                answer = pickle.dumps((_portable(error), traceback.format_exc()))
            pipe.send_bytes(answer)
    if group is not None:
        group.close()


def _answer(group: RawEnvs, method: str, arguments: Sequence[Any]) -> Any:
    if method == "describe":
        return group.description
    if method == "step":
        group.send(*arguments)
        return tuple(group.receive())
    if method == "reset":
        # Forked workers start with equal global generators, and envs that use those would all be alike.
        seed, _ = arguments
        random.seed(seed)
        np.random.seed(None if seed is None else seed % 2**32)
    return getattr(group, method)(*arguments)


def _portable(error: Exception) -> Exception:
    """The error itself, unless it would not survive the pipe."""
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")


def _exit_with_parent() -> None:
    """Even if the parent is killed outright, and even in the middle of an env's step."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
