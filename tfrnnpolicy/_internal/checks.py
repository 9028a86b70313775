"""Checks of arguments and optional dependencies, so that every error is worded alike."""

from __future__ import annotations

import importlib
import importlib.util
import math
import numbers
import os
import random
import sys
import threading
from collections.abc import Collection
from types import ModuleType
from typing import Any

# What setup.cfg requires beside NumPy and Gymnasium, as it is imported.
_CORE_DEPENDENCIES = ("tensorflow", "keras", "tensorflow_probability", "charset_normalizer", "psutil")

# Held by whoever uses `random`'s global stream, which Keras' initialisers draw from.
GLOBAL_RANDOM_LOCK = threading.RLock()
if hasattr(os, "register_at_fork"):  # A child must not inherit it from a thread that it lacks.
    os.register_at_fork(
        before=GLOBAL_RANDOM_LOCK.acquire,
        after_in_parent=GLOBAL_RANDOM_LOCK.release,
        after_in_child=GLOBAL_RANDOM_LOCK.release,
    )


def whole(name: str, value: Any, unit: str, minimum: int = 1) -> int:
    """Returns `value` as an int, if it is a whole number of at least `minimum`."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and math.isfinite(value) and value == int(value) and value >= minimum):
        raise ValueError(
            f"`{name}` counts {unit}: expected a whole number of at least {minimum}, got {value!r}."
        )
    return int(value)


def within(name: str, value: Any, low: float, high: float = math.inf) -> float:
    """Returns `value` as a float, if it is a finite number from `low` to `high`, both included."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and math.isfinite(value) and low <= value <= high):
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"`{name}`: expected a number {bounds}, got {value!r}.")
    return float(value)


def one_of(name: str, value: Any, choices: Collection[Any]) -> Any:
    """Returns `value`, if it is among `choices`."""
    if value not in list(choices):
        raise ValueError(f"`{name}`: expected one of {', '.join(map(repr, choices))}, got {value!r}.")
    return value


def names(name: str, value: Any) -> tuple[str, ...]:
    """Returns a list of keys, or a single one, as a tuple."""
    listed = (value,) if isinstance(value, str) else value
    if not (isinstance(listed, Collection) and all(isinstance(key, str) for key in listed)):
        raise TypeError(f"`{name}`: expected a list of keys, got {value!r:.80}.")
    return tuple(listed)


def verbosity(verbose: Any) -> int:
    """Returns 0, 1 or 2. "auto" is 1 where a person is watching a terminal, and else 0."""
    return one_of("verbose", int(sys.stdout.isatty()) if verbose == "auto" else verbose, [0, 1, 2])


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Imports an optional dependency, or says which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs `{module.partition('.')[0]}`, which the `{extra}` extra installs: "
            f'run `pip install ".[{extra}]"` in the tfrnnpolicy checkout.'
        ) from error


def missing_dependencies() -> list[str]:
    """The core dependencies that are not installed, as on a server that only runs exports."""
    return [module for module in _CORE_DEPENDENCIES if importlib.util.find_spec(module) is None]


def require_full_install(purpose: str) -> None:
    """Refuses what an install without TensorFlow cannot do."""
    if missing := missing_dependencies():
        raise ImportError(
            f"{purpose} needs TensorFlow and the other dependencies of tfrnnpolicy, and this environment "
            f"lacks {', '.join(missing)}. Without them, `Actor` runs exports in the formats 'onnx' and "
            "'litert'. For everything else, run `pip install .` in the tfrnnpolicy checkout."
        )


def seed(value: Any) -> int:
    """Returns `value`, or for None a draw that `keras.utils.set_random_seed` makes repeatable."""
    if value is None:
        with GLOBAL_RANDOM_LOCK:
            return random.randrange(2**31)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not 0 <= int(value) < 2**63:
        raise ValueError(f"`seed`: expected a whole number from 0 to 2**63 - 1, or None, got {value!r}.")
    return int(value)
