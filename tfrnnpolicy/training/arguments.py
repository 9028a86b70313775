"""Checks that the arguments of `fit` go with its source, and makes the sources for logs from them."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from tfrnnpolicy._internal import checks
from tfrnnpolicy.envs.opening import EnvLike
from tfrnnpolicy.logs.episodes import Episodes
from tfrnnpolicy.training.learner import LearnerBase
from tfrnnpolicy.training.minibatches import BatchSizes
from tfrnnpolicy.training.sources.base import Source
from tfrnnpolicy.training.sources.envs import EnvOptions
from tfrnnpolicy.training.sources.logged import Logged, LogSource, log_source

Data: TypeAlias = EnvLike | Episodes | tf.data.Dataset | Source


@dataclasses.dataclass(frozen=True)
class LogOptions:
    """The arguments of `fit` that apply only to logs."""

    steps_per_epoch: int | None
    validation_split: float | None
    validation_data: Episodes | tf.data.Dataset | None
    validation_freq: int | Collection[int] | None


@dataclasses.dataclass(frozen=True)
class Validation:
    """Held-out data, and the epochs after which to measure them: every so many, or these, counted from 1."""

    source: LogSource
    frequency: int | Collection[int]

    def is_due(self, epoch: int) -> bool:
        if isinstance(self.frequency, int):
            return (epoch + 1) % self.frequency == 0
        return epoch + 1 in self.frequency


def log_sources(
    learner: LearnerBase, data: Logged, epochs: int | None, sizes: BatchSizes, options: LogOptions
) -> tuple[LogSource, Validation | None]:
    """The source to train on, and any data to validate on."""
    held_out = options.validation_data
    if options.validation_split is not None:
        if held_out is not None or not isinstance(data, Episodes):
            raise ValueError("`validation_split` needs `Episodes`, and cannot go with `validation_data`.")
        data, held_out = data.split(checks.within("validation_split", options.validation_split, 0, 1))
    source = log_source(learner, data, sizes, "`source`")
    validation = None
    if held_out is not None:
        what = "`validation_data`"
        measured = log_source(learner, held_out, source.sizes_for(held_out), what)
        validation = Validation(finite(measured, what), _frequency(options.validation_freq))
    elif options.validation_freq is not None:
        raise ValueError("`validation_freq` needs `validation_data` or `validation_split`.")
    source.set_length(epochs, options.steps_per_epoch)
    return source, validation


def refuse(options: Mapping[str, object], kind: str) -> None:
    for name, value in options.items():
        if value is not None:
            raise ValueError(f"`{name}` does not apply to {kind}. Leave it out.")


def finite(source: LogSource, what: str) -> LogSource:
    if source.endless:
        raise ValueError(f"{what} never ends. Pass a part of it, with `dataset.take`.")
    return source


def _frequency(given: int | Collection[int] | None) -> int | Collection[int]:
    if isinstance(given, Collection):
        return {checks.whole("validation_freq", epoch, "epochs") for epoch in given}
    return 1 if given is None else checks.whole("validation_freq", given, "epochs")


def check_applicable(
    learner: type[LearnerBase],
    source: Data,
    epochs: int | None,
    sizes: BatchSizes,
    on_envs: EnvOptions,
    on_logs: LogOptions,
) -> None:
    """Refuses any argument that does not apply to this kind of source."""
    if isinstance(source, Source):
        refuse(
            {"epochs": epochs, **vars(sizes), **vars(on_envs), **vars(on_logs)},
            "a `Source`, which cuts and counts its data itself",
        )
    elif isinstance(source, Episodes | tf.data.Dataset):
        check_learns_from(learner, source, "logs")
        refuse(vars(on_envs), "training on logs, whose amount is set by `epochs`")
    else:
        check_learns_from(learner, source, "envs")
        refuse(vars(on_logs), "training on an env, whose amount is set by `env_steps`")


def check_learns_from(learner: type[LearnerBase], source: Data, kind: str) -> None:
    if isinstance(source, np.ndarray | Mapping | tf.Tensor | tf.RaggedTensor):
        raise TypeError(
            f"A learner takes an env, Episodes or a dataset, got {source!r:.80}. For padded arrays, use "
            "`policy.fit(x, y)` or `train_on_batch`; for flat ones, `Episodes.from_arrays`."
        )
    if kind not in learner.learns_from:
        remedy = (
            "Use BC, MARWIL, IQL, SAC or R2D2 for logs"
            if kind == "logs"
            else "Pass `Episodes`, or use PPO, SAC or R2D2"
        )
        raise TypeError(
            f"{learner.__name__} learns from {learner.learns_from[0]}, got {source!r:.80}. {remedy}."
        )
