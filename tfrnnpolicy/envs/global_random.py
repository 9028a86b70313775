"""Noticing envs that use the process's global random generators, which no `seed` argument controls."""

from __future__ import annotations

import random
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np

from tfrnnpolicy._internal.wording import warn

_Result = TypeVar("_Result")
# Looking costs as much as twenty steps of a small env, so only the first calls are watched.
_CALLS_WATCHED = 32


class GlobalRandomWatch:
    """Warns once, if a call to some envs draws from a global generator or seeds it."""

    def __init__(self) -> None:
        self._calls_left = _CALLS_WATCHED

    def call(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        if not self._calls_left:
            return function(*arguments)
        self._calls_left -= 1
        before = _states()
        result = function(*arguments)
        changed = [name for name, state in _states().items() if state != before[name]]
        if changed:
            self._calls_left = 0
            warn(
                f"The env uses the global generator of `{changed[0]}`, which all its copies share. So `seed` "
                "cannot repeat a run, and seeding one env repeats the episodes of the others. Call "
                "`super().reset(seed=seed)` in the env's `reset`, and draw from `self.np_random`."
            )
        return result


def _states() -> dict[str, Hashable]:
    _, words, position, *rest = np.random.get_state()
    states: dict[str, Hashable] = {"np.random": (np.asarray(words).tobytes(), position, *rest)}
    # Keras draws from `random` too, and in a search it may be building another trial's model meanwhile.
    if threading.current_thread() is threading.main_thread():
        states["random"] = random.getstate()
    return states
