"""A learner's settings: checked attributes that take effect when set, and may follow a schedule."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from tfrnnpolicy._internal import checks
from tfrnnpolicy._internal.tensors import Tensor
from tfrnnpolicy._internal.wording import warn
from tfrnnpolicy.training import optimizers

KerasSchedule = keras.optimizers.schedules.LearningRateSchedule
# A number; a function of the share of `fit` that is done; or a Keras schedule of the updates made.
Number = float | Callable[[float], float]
# Gives back a setting's value, or raises an error that names the setting.
Check = Callable[[str, Any], Any]
# Computes a setting from the learner that declares it.
Rule = Callable[[Any], float]

# What multiplies the learning rate, by the share of `fit` that is done.
SCHEDULES = {
    "constant": lambda done: 1.0,
    "linear": lambda done: 1.0 - done,
    "cosine": lambda done: 0.5 + 0.5 * math.cos(math.pi * done),
}


class Setting:
    """Declares a setting in a learner's class body, as in `entropy_weight = Setting.number(0)`.

    It is saved with the learner, and checked whenever it is set.

    Args:
        check: Takes the name and a value, and returns the value or raises.
        is_number: Whether it may follow a schedule. Inside `compute_losses` it then reads as a scalar tensor,
            so that a change needs no new compilation. Changing any other setting compiles anew.
        fixed: Whether only the constructor may set it.
        automatic: A function of the learner. While the setting is set to None, it reads as that function's
            present value. Unless `is_number`, read such a setting only outside the graph.
    """

    def __init__(
        self, check: Check, *, is_number: bool = False, fixed: bool = False, automatic: Rule | None = None
    ):
        self.check = check
        self.is_number = is_number
        self.fixed = fixed
        self._automatic = automatic

    @classmethod
    def number(
        cls,
        low: float = -math.inf,
        high: float = math.inf,
        *,
        optional: bool = False,
        automatic: Rule | None = None,
    ) -> Self:
        """A number from `low` to `high`, a schedule of such, or None if `optional` or `automatic`."""

        def check(name: str, value: Any) -> float | None:
            return None if optional and value is None else checks.within(name, value, low, high)

        return cls(check, is_number=True, automatic=automatic)

    @classmethod
    def whole(cls, unit: str, minimum: int = 1, *, fixed: bool = False) -> Self:
        """A count of `unit`."""
        return cls(lambda name, value: checks.whole(name, value, unit, minimum), fixed=fixed)

    @classmethod
    def flag(cls, *, fixed: bool = False) -> Self:
        """True or False."""
        return cls(lambda name, value: bool(checks.one_of(name, value, [True, False, None])), fixed=fixed)

    @classmethod
    def choice(cls, choices: Collection[Any]) -> Self:
        """One of `choices`."""
        return cls(functools.partial(checks.one_of, choices=choices))

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, learner: Any, owner: type | None = None) -> Any:
        return self if learner is None else _values_of(learner).read(self.name)

    def __set__(self, learner: Any, value: Any) -> None:
        if value is None and self._automatic is not None:
            value = _Automatic(self._automatic, learner)
        _values_of(learner).write(self, value)


class LearningRate(Setting):
    """Reads and sets the optimiser's base rate."""

    def __get__(self, learner: Any, owner: type | None = None) -> Any:
        given = super().__get__(learner, owner)
        if learner is None or not learner.compiled or tf.is_tensor(given):
            return given
        present = optimizers.learning_rate(learner.optimizer)
        return given if np.float32(given) == present else present

    def __set__(self, learner: Any, value: Number) -> None:
        rates = optimizers.rate_variables(learner.optimizer) if learner.compiled else None
        if rates == []:
            raise AttributeError(
                "The optimiser's rate follows a Keras schedule of its own. To change it, `compile` a new one."
            )
        super().__set__(learner, value)
        for rate in rates or ():
            rate.assign(super().__get__(learner))


@dataclasses.dataclass(frozen=True)
class _Automatic:
    """The value of a setting that is left to the learner. Files store it as None."""

    rule: Rule
    learner: keras.Model


class SettingValues:
    """The settings of one learner, held where Keras does not track them.

    Attributes:
        given: Each setting's value or schedule.
        progress: The share of the present call to `fit` that is done.
    """

    def __init__(self, updates: Callable[[], int]):
        self.given: dict[str, Any] = {}
        self.progress = 0.0
        self._updates = updates
        self._declared: dict[str, Setting] = {}
        self._traced: Mapping[str, Tensor] = {}

    def read(self, name: str) -> Any:
        if name in self._traced:
            return self._traced[name]
        if name not in self.given:
            raise AttributeError(f"The setting `{name}` has no value. Set it in the learner's constructor.")
        value = self.given[name]
        if isinstance(value, _Automatic):
            return self._declared[name].check(name, value.rule(value.learner))
        if not self.is_scheduled(name):
            return value
        place = self._updates() if isinstance(value, KerasSchedule) else self.progress
        return self._declared[name].check(name, float(value(place)))

    def write(self, setting: Setting, value: Any) -> None:
        name = setting.name
        if setting.is_number and callable(value):
            setting.check(name, float(value(0)))
        elif not isinstance(value, _Automatic):
            value = setting.check(name, value)
        if setting.fixed and self.given.get(name, value) != value:
            raise AttributeError(
                f"`{name}` shapes what the learner stores, and cannot change. Make a new learner around the "
                f"same policy, with `{name}={value!r}`."
            )
        self._declared[name] = setting
        self.given[name] = value

    def is_scheduled(self, name: str) -> bool:
        return self._declared[name].is_number and callable(self.given[name])

    def is_automatic(self, name: str) -> bool:
        """Whether the setting is left to the learner."""
        return isinstance(self.given[name], _Automatic)

    def numbers(self) -> dict[str, float]:
        """The present values that a compiled function takes as inputs."""
        return {name: self.read(name) for name in self.given if self._is_input(name)}

    def constants(self) -> dict[str, Any]:
        """The values that a compiled function holds as they were when it was traced."""
        return {name: self._stored(name) for name in self.given if not self._is_input(name)}

    @contextlib.contextmanager
    def reading(self, tensors: Mapping[str, Tensor]) -> Iterator[None]:
        """During the block, `numbers` read as these tensors."""
        self._traced = tensors
        try:
            yield
        finally:
            self._traced = {}

    def config(self) -> dict[str, Any]:
        """All settings as JSON."""
        return {name: self._stored(name) for name in self.given}

    def _stored(self, name: str) -> Any:
        value = self.given[name]
        if self.is_automatic(name):
            return None
        if not self.is_scheduled(name):
            return value
        if isinstance(value, KerasSchedule) or value in keras.saving.get_custom_objects().values():
            return keras.saving.serialize_keras_object(value)
        warn(
            f"`{name}` follows a Python function, which a file cannot hold, so its present value is saved. "
            "Set it again after loading, or use one of `keras.optimizers.schedules`."
        )
        return self.read(name)

    def _is_input(self, name: str) -> bool:
        return self._declared[name].is_number and self.given[name] is not None


def _values_of(learner: Any) -> SettingValues:
    return vars(learner)["_internals"].settings
