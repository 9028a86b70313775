"""Which arguments of `fit` go with which source."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import ClassVar, Protocol, TypeAlias

import numpy as np
import tensorflow as tf

from tfrnnpolicy._internal import checks
from tfrnnpolicy.data.episodes import Episodes
from tfrnnpolicy.envs.opening import EnvLike
from tfrnnpolicy.training.sources.base import Cut, EnvOptions, Source
from tfrnnpolicy.training.sources.logs import LogSource

Data: TypeAlias = EnvLike | Episodes | tf.data.Dataset | Source


class LearnsFrom(Protocol):
    learns_from: ClassVar[Sequence[str]]


@dataclasses.dataclass(frozen=True)
class LogOptions:
    """The arguments of `fit` that apply only to logs."""

    steps_per_epoch: int | None
    validation_split: float | None
    validation_data: Episodes | tf.data.Dataset | None
    validation_freq: int | Collection[int] | None


def refuse(options: Mapping[str, object], kind: str) -> None:
    for name, value in options.items():
        if value is not None:
            raise ValueError(f"`{name}` does not apply to {kind}. Leave it out.")


def finite(source: LogSource, what: str) -> LogSource:
    if source.endless:
        raise ValueError(f"{what} never ends. Pass a part of it, with `dataset.take`.")
    return source


def frequency(given: int | Collection[int] | None) -> int | Collection[int]:
    if isinstance(given, Collection):
        return {checks.whole("validation_freq", epoch, "epochs") for epoch in given}
    return 1 if given is None else checks.whole("validation_freq", given, "epochs")


def check_applicable(
    learner: type[LearnsFrom],
    source: Data,
    epochs: int | None,
    cut: Cut,
    on_envs: EnvOptions,
    on_logs: LogOptions,
) -> None:
    """Refuses any argument that does not apply to this kind of source."""
    if isinstance(source, Source):
        refuse(
            {"epochs": epochs, **vars(cut), **vars(on_envs), **vars(on_logs)},
            "a `Source`, which cuts and counts its data itself",
        )
    elif isinstance(source, Episodes | tf.data.Dataset):
        check_learns_from(learner, source, "logs")
        refuse(vars(on_envs), "training on logs, whose amount is set by `epochs`")
    else:
        check_learns_from(learner, source, "envs")
        refuse(vars(on_logs), "training on an env, whose amount is set by `env_steps`")


def check_learns_from(learner: type[LearnsFrom], source: Data, kind: str) -> None:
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
