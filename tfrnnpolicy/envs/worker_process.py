"""What runs inside a worker process, and how requests, results and errors cross its pipe."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import pickle
import random
import signal
import subprocess
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn

import cloudpickle
import gymnasium as gym
import numpy as np

from tfrnnpolicy.envs.global_random import GlobalRandomWatch
from tfrnnpolicy.envs.raw import RawEnvs

MakeEnvs = Callable[[], RawEnvs]


class Failure(NamedTuple):
    """An exception, in a form that survives the pipe.

    Attributes:
        pickled: The exception, if pickling keeps its class and its message; else None.
        class_name: The module and the name of its class.
        state: Its arguments and attributes, pickled; None if they cannot be.
    """

    pickled: bytes | None
    class_name: tuple[str, str]
    state: bytes | None
    message: str
    traceback: str

    @classmethod
    def of(cls, error: BaseException) -> Failure:
        pickled = state = None
        with contextlib.suppress(Exception):  # An exception can hold anything.
            state = dumps((error.args, vars(error)))
        with contextlib.suppress(Exception):
            # Unpickling calls the constructor with the finished message, which some classes format again.
            if str(pickle.loads(pickle.dumps(error))) == str(error):
                pickled = pickle.dumps(error)
        trace = "".join(traceback.format_exception(error))
        return cls(pickled, _name_of(type(error)), state, str(error), trace)

    def exception(self) -> BaseException:
        with contextlib.suppress(Exception):  # This process may lack a class that the worker has.
            if self.pickled is not None:
                return pickle.loads(self.pickled)
            kind = [kind for kind in _subclasses(BaseException) if _name_of(kind) == self.class_name][-1]
            error = kind.__new__(kind)
            error.args, attributes = pickle.loads(self.state) if self.state else ((self.message,), {})
            vars(error).update(attributes)
            return error
        return RuntimeError(f"{self.class_name[1]}: {self.message}")


def dumps(value: object) -> bytes:
    """Pickles a value. Lambdas and local classes need cloudpickle, which is slower."""
    try:
        return pickle.dumps(value)
    except (pickle.PicklingError, AttributeError):
        return cloudpickle.dumps(value)


def serve(pipe: Connection, inherited: MakeEnvs | None) -> NoReturn:
    """Answers each request `(method, arguments)` with `(result, failure, warnings)`, until "close".

    Args:
        pipe: To the parent.
        inherited: Makes the envs, in a forked worker. Any other worker is sent that with "open".
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    multiprocessing.current_process().daemon = False  # Envs may start processes of their own.
    if inherited is not None and "tensorflow" in sys.modules:
        from tfrnnpolicy._internal import framework  # Envs must import without TensorFlow.

        framework.forbid_ops(
            "An env used TensorFlow in a forked worker, where that would hang. Leave `workers` out, or call "
            "`multiprocessing.set_start_method('spawn')` first. If the env calls an `Actor`, give that an "
            "export in the format 'onnx' or 'litert'."
        )
    shown: list[tuple[str, type[Warning], str, int]] = []

    def keep(message: object, category: type[Warning], file: str, line: int, *_: Any, **__: Any) -> None:
        # The parent may not be able to import a category of the env's own.
        built_in = next(kind for kind in category.__mro__ if kind.__module__ == "builtins")
        shown.append((str(message), built_in, file, line))

    warnings.showwarning = keep  # type: ignore[assignment]
    server, method = _Server(inherited), ""
    with contextlib.suppress(EOFError, ConnectionError):
        with _dying_with_parent():
            while method != "close":
                request = pipe.recv_bytes()
                try:
                    method, arguments = pickle.loads(request)
                    answer = dumps((server.answer(method, arguments), None, shown))
                except (Exception, SystemExit) as error:
                    answer = dumps((None, Failure.of(error), shown))
                shown.clear()
                if method != "close":
                    pipe.send_bytes(answer)
        sys.stdout.flush()
        pipe.send_bytes(answer)
    os._exit(0)  # A normal exit would wait for any process that an env has left running.


class _Server:
    """A worker's envs."""

    envs: RawEnvs | None = None

    def __init__(self, inherited: MakeEnvs | None):
        self._inherited = inherited
        self._watch = GlobalRandomWatch()

    def answer(self, method: str, arguments: Sequence[Any]) -> Any:
        if method == "open":
            return self._open(*arguments).description
        if self.envs is None:
            return None
        if method == "step":
            self.envs.send(*arguments)
            return tuple(self._watch.call(self.envs.receive))
        if method == "reset" and arguments[0] is not None:
            _seed_globals(arguments[0])
            return self._watch.call(self.envs.reset, *arguments)
        return getattr(self.envs, method)(*arguments)

    def _open(self, seed: int, pickled_make: bytes, pickled_specs: dict[str, bytes]) -> RawEnvs:
        _seed_globals(seed)  # Forked workers begin with equal generators, so their envs would be alike.
        make = self._inherited or pickle.loads(pickled_make)
        try:
            self.envs = make()
        except gym.error.UnregisteredEnv:
            for name in pickled_specs.keys() - gym.registry.keys():
                gym.registry[name] = pickle.loads(pickled_specs[name])
            self.envs = make()
        return self.envs


def _seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)


@contextlib.contextmanager
def _dying_with_parent() -> Iterator[None]:
    """If the parent goes, even by SIGKILL, so do this process and those that its envs have started."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    if os.name != "posix":
        threading.Thread(target=lambda: (parent.join(), os._exit(1)), daemon=True).start()  # type: ignore[func-returns-value]
        yield
        return
    os.setpgid(0, 0)
    # A thread could not do this while an env holds the GIL. `kill 0` signals the whole process group.
    guard = subprocess.Popen(["/bin/sh", "-c", "read _; kill -9 0"], stdin=parent.sentinel)
    yield
    guard.kill()
    guard.wait()


def _name_of(kind: type) -> tuple[str, str]:
    return kind.__module__, kind.__qualname__


def _subclasses(kind: type[BaseException]) -> Iterator[type[BaseException]]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _subclasses(subclass)
