"""The options of one call to `Episodes.load`, checked."""

from __future__ import annotations

import dataclasses
import datetime
import inspect
import math
import numbers
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from tfrnnpolicy._internal import checks
from tfrnnpolicy.logs.convert import ACTION_SCALES
from tfrnnpolicy.logs.roles import Selection, check_columns
from tfrnnpolicy.spaces.names import Choice

# From the columns `[N, ...]` of every step, and those of the step after each, to the rewards `[N]`.
RewardFunction = Callable[[Mapping[str, np.ndarray], Mapping[str, np.ndarray]], ArrayLike]

DEFAULT_MAX_BYTES = 8 * 2**30


@dataclasses.dataclass
class LoadOptions:
    """`Episodes.load` describes each option. One call may span many files.

    Attributes:
        reserved: The bytes unpacked so far.
    """

    observation_space: spaces.Space[Any] | None = None
    action_space: spaces.Space[Any] | None = None
    columns: Mapping[str, Selection] = dataclasses.field(default_factory=dict)
    choices: Mapping[str, Sequence[Choice]] = dataclasses.field(default_factory=dict)
    reward: RewardFunction | None = None
    missing: str = "error"
    missing_values: Sequence[str | float] = ()
    max_gap: float | None = None
    time_format: str | None = None
    header: Sequence[str] | None = None
    time_limit: int | None = None
    action_scale: str = "env"
    max_bytes: int = DEFAULT_MAX_BYTES
    reserved: int = 0

    @classmethod
    def checked(cls, **given: Any) -> LoadOptions:
        """From a user's arguments, in which None stands for an empty dict and a duration for its seconds."""
        given["columns"] = check_columns(given.get("columns"))
        given["choices"] = _checked_choices(given.get("choices"))
        given["max_gap"] = _in_seconds(given.get("max_gap"))
        return cls(**given)

    def __post_init__(self) -> None:
        for name in ("observation_space", "action_space"):
            if not isinstance(space := getattr(self, name), spaces.Space | None):
                raise TypeError(
                    f"`{name}`: expected a Gymnasium space, such as `env.{name}`, got {space!r:.60}."
                )
        if self.time_limit is not None:
            self.time_limit = checks.whole("time_limit", self.time_limit, "steps")
        checks.one_of("action_scale", self.action_scale, ACTION_SCALES)
        if self.action_scale != "env" and self.action_space is None:
            raise ValueError(
                f"`action_scale={self.action_scale!r}` needs the env's bounds: pass `action_space=`."
            )
        self.max_bytes = checks.whole("max_bytes", self.max_bytes, "bytes")
        checks.one_of("missing", self.missing, ("error", "previous", "drop"))
        self.missing_values = _checked_codes(self.missing_values)
        if self.missing_values and self.missing == "error":
            raise ValueError("`missing_values` need `missing='previous'` or `missing='drop'`. Pass one too.")
        if not (self.reward is None or _takes_two(self.reward)):
            raise TypeError(
                f"`reward`: expected a function of two arguments, (step, following), "
                f"got {self.reward!r:.60}. "
                "To name a column, pass `columns={'reward': name}`."
            )
        if self.reward is not None and self.columns.get("reward") is not None:
            raise ValueError("`reward` and `columns['reward']` were both given. Pass only one.")
        if self.max_gap is not None and self.max_gap != math.inf:
            checks.within("max_gap", self.max_gap, 0)
        if self.header is not None:
            self.header = checks.names("header", self.header)

    @property
    def drops_masks(self) -> bool:
        """Whether `columns` says that the log has no action masks."""
        return self.columns.get("action_mask", "") is None

    def reserve(self, size: int) -> None:
        """Counts `size` bytes that are about to be unpacked, and refuses them if they pass the limit."""
        self.reserved += size
        if self.reserved > self.max_bytes:
            raise ValueError(
                f"The log would unpack to at least {self.reserved:,} bytes, and `max_bytes` is "
                f"{self.max_bytes:,}. Raise `max_bytes` if you trust the file and have the memory."
            )

    def refuse_table_options(self, kind: str, *, takes_columns: bool = False) -> None:
        """For formats that say themselves what each array is."""
        given = [name for name in ("reward", "max_gap", "time_format") if getattr(self, name) is not None]
        if self.missing != "error":
            given.append("missing")
        roles = self.columns.keys() - ({"action_mask"} if self.drops_masks else set())
        if roles and not takes_columns:
            given.append("columns")
        if given:
            raise ValueError(
                f"`{given[0]}` does not apply to {kind}, whose layout is fixed. Leave it out, or load the "
                "log and then its `to_table()`."
            )


def _checked_choices(choices: Any) -> dict[str, list[Choice]]:
    if not isinstance(choices, Mapping | None):
        raise TypeError(f"`choices`: expected a dict such as {{'action': [-10, 10]}}, got {choices!r:.60}.")
    checked = {}
    for name, given in (choices or {}).items():
        listed = [getattr(x, "item", lambda x=x: x)() for x in given] if np.ndim(given) == 1 else []
        if not listed or len(set(listed)) < len(listed):
            raise ValueError(f"`choices[{name!r}]`: expected a list of different values, got {given!r:.60}.")
        checked[name] = listed
    return checked


def _checked_codes(codes: Any) -> list[str | float]:
    """`missing_values`, in which the text "-9999" is the number too."""
    listed = [codes] if isinstance(codes, str | numbers.Real) else codes
    if not isinstance(listed, Collection) or not all(isinstance(one, str | numbers.Real) for one in listed):
        raise TypeError(f"`missing_values`: expected a list such as [-9999, 'Bad Input'], got {codes!r:.60}.")
    checked: list[str | float] = []
    for code in listed:
        try:
            checked.append(float(code))
        except ValueError:
            checked.append(str(code).strip())
    return checked


def _takes_two(function: Any) -> bool:
    try:
        inspect.signature(function).bind(None, None)
    except TypeError:
        return False
    except ValueError:  # a built-in function need not state its arguments
        return True
    return True


def _in_seconds(duration: float | datetime.timedelta | None) -> float | None:
    """A duration as a number. Numbers stay as they are."""
    if isinstance(duration, datetime.timedelta | np.timedelta64):
        return float(np.timedelta64(duration, "us") / np.timedelta64(1, "s"))
    return duration
