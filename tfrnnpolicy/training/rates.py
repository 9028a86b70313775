"""The learning rate as a setting, and the shapes that it can follow over a call to `fit`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import tensorflow as tf

from tfrnnpolicy.training import optimizers
from tfrnnpolicy.training.settings import Number, Setting

SCHEDULES = {
    "constant": lambda done: 1.0,
    "linear": lambda done: 1.0 - done,
    "cosine": lambda done: 0.5 + 0.5 * math.cos(math.pi * done),
}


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
