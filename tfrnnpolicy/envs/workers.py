"""Groups of envs in worker processes. `AsyncVectorEnv` would need a process for each env."""

from __future__ import annotations

import contextlib
import functools
import itertools
import multiprocessing
import os
import pickle
import signal
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import cloudpickle
import gymnasium as gym
import numpy as np

from tfrnnpolicy.envs.raw import Description, Extras, RawEnvs, RawStep
from tfrnnpolicy.envs.worker_process import MakeEnvs, dumps, serve

# When envs are closed in the middle of a step, as after Ctrl-C: how long that step is waited for.
_GRACE_SECONDS = 5.0
# The least time that a worker gets to import its libraries and make its envs.
_START_SECONDS = 120.0
# Where `warnings` notes what it has shown, so that all workers' equal warnings appear once.
_SHOWN_WARNINGS: dict[Any, Any] = {}


class Workers(RawEnvs):
    """Shares `count` envs out among processes, in runs of neighbouring rows.

    Args:
        make: Makes the envs that have these numbers. It is called in each worker.
        count: Envs in all.
        workers: Processes.
        timeout: The seconds that a worker may take over one request.
    """

    def __init__(self, make: Callable[[range], RawEnvs], count: int, workers: int, timeout: float):
        shares = [range(share[0], share[-1] + 1) for share in np.array_split(np.arange(count), workers)]
        self._workers: list[_Worker] = []
        try:
            for number, share in enumerate(shares):
                self._workers.append(_Worker(number, share, functools.partial(make, share), timeout))
            for worker in self._workers:
                worker.open()
            descriptions: list[Description] = [worker.receive() for worker in self._workers]
        except BaseException:
            self.close()
            raise
        for worker, found in zip(self._workers, descriptions):
            worker.env_name = found.env_id or found.env_class
        self.description = Description.joined(descriptions)
        self._first_rows = [0, *itertools.accumulate(found.rows for found in descriptions)]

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
        return joined._replace(costs=[cost for step in steps for cost in step.costs])

    def call(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        return [result for results in self._ask("call", name, args, kwargs) for result in results]

    def set_attr(self, name: str, value: Any) -> None:
        self._ask("set_attr", name, value)

    def close(self) -> None:
        workers, self._workers = self._workers, []
        with contextlib.ExitStack() as cleanup:  # Each worker is stopped, whatever another raises.
            for worker in workers:
                cleanup.callback(worker.stop)
                with contextlib.suppress(ChildProcessError):
                    worker.send("close")

    def _ask(self, method: str, *arguments: Any) -> list[Any]:
        for worker in self._workers:
            worker.send(method, *arguments)
        return [worker.receive() for worker in self._workers]


class _Worker:
    """The parent's end of one process, which steps the envs numbered `envs`."""

    env_name: str | None = None

    def __init__(self, number: int, envs: range, make: MakeEnvs, timeout: float):
        self.number = number
        self._envs = envs
        self._make = make
        self._timeout = timeout
        self._is_forked = multiprocessing.get_start_method() == "fork"
        self._unanswered: list[str] = []  # the methods of those requests
        self._has_answered = False
        self._pipe, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.Process(
            target=serve, args=(theirs, make if self._is_forked else None), name=f"envs-{number}", daemon=True
        )
        self._process.start()
        theirs.close()

    def open(self) -> None:
        """Asks for the envs to be made. The answer is their `Description`."""
        seed = int(np.random.randint(2**31))  # from the generator that the envs would use in this process
        if self._is_forked:
            self.send("open", seed, b"", {})
        else:
            self.send("open", seed, cloudpickle.dumps(self._make), _registered_specs())

    def send(self, method: str, *arguments: Any) -> None:
        try:
            request = dumps((method, arguments))
        except (TypeError, pickle.PicklingError) as error:
            raise TypeError(
                f"The arguments of `{method}` cannot be sent to a worker process: {error}. Make that value "
                "inside the env, or leave `workers` out."
            ) from error
        try:
            self._pipe.send_bytes(request)
        except OSError:
            self._raise_death()
        self._unanswered.append(method)

    def receive(self) -> Any:
        """The answer to the last request. Earlier ones are left from a call that another worker failed."""
        while self._unanswered:
            answer = self._read(self._timeout if self._has_answered else max(self._timeout, _START_SECONDS))
        result, failure, shown = pickle.loads(answer)
        for message, category, file, line in shown:
            warnings.warn_explicit(message, category, file, line, registry=_SHOWN_WARNINGS)
        if failure is not None:
            raise failure.exception() from RuntimeError(f"In worker {self.number}:\n{failure.traceback}")
        return result

    def stop(self) -> None:
        """Waits for the answer to "close", and ends the process and any that its envs have left running."""
        try:
            with contextlib.suppress(ChildProcessError, TimeoutError):
                while len(self._unanswered) > 1:
                    self._read(min(_GRACE_SECONDS, self._timeout))
            if self._unanswered == ["close"]:
                self.receive()
        finally:
            self._kill()
            self._pipe.close()

    def _read(self, seconds: float) -> bytes:
        try:
            answer = self._pipe.recv_bytes() if self._answers_within(seconds) else None
        except (EOFError, OSError):
            self._raise_death()
        if answer is None:
            self._raise_timeout()
        self._has_answered = True
        del self._unanswered[0]
        return answer

    def _answers_within(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not self._pipe.poll(min(seconds, 1.0)):
            # A process that the env started may hold the pipe open, so its end would not be noticed.
            if not self._process.is_alive() and not self._pipe.poll():
                raise EOFError
            if time.monotonic() >= deadline:
                return False
        return True

    def _kill(self) -> None:
        self._unanswered.clear()
        if os.name == "posix" and self._process.pid:
            with contextlib.suppress(OSError):  # The group may be gone, or not made yet.
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join()

    def _name(self) -> str:
        envs = self._envs
        numbers = f"env {envs[0]}" if len(envs) == 1 else f"envs {envs[0]} to {envs[-1]}"
        return f"Worker {self.number}, with {numbers}" + (f" of {self.env_name}," if self.env_name else ",")

    def _raise_timeout(self) -> NoReturn:
        method = self._unanswered[0]
        self._kill()
        raise TimeoutError(
            f"{self._name()} has not finished `{method}` after `worker_timeout`={self._timeout:g} seconds. "
            "If the env is only slow, pass a larger `worker_timeout` to `fit` or `trp.envs.open_envs`. To "
            "see where it hangs, leave `workers` out and press Ctrl-C."
        )

    def _raise_death(self) -> NoReturn:
        self._process.join(1.0)
        code = self._process.exitcode
        self._kill()
        how = (
            f"was killed by {signal.Signals(-code).name}" if code and code < 0 else f"exited with code {code}"
        )
        cause = (
            "An env may have crashed, or the machine run out of memory. To see a crash in this process, "
            "leave `workers` out."
        )
        if code == 1 and not (self._is_forked or self._has_answered):
            cause = (
                f"With the start method {multiprocessing.get_start_method()!r}, each worker imports your "
                'script again. Put the code that trains under `if __name__ == "__main__":`.'
            )
        raise ChildProcessError(f"{self._name()} {how}. {cause}") from None


def _registered_specs() -> dict[str, bytes]:
    """Gymnasium's registry, pickled by id. A spawned worker lacks the ids registered at run time."""
    specs = {}
    for name, spec in gym.registry.items():
        with contextlib.suppress(TypeError, pickle.PicklingError):  # Such an id stays unknown there.
            specs[name] = cloudpickle.dumps(spec)
    return specs
