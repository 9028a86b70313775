"""A log's steps in order, with what it shows of their episodes' ends. No value is converted yet."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import Any

import numpy as np
from gymnasium import spaces

from tfrnnpolicy.logs.columns import Column, Where
from tfrnnpolicy.spaces.names import Names
from tfrnnpolicy.spaces.spec import MaskShapes


@dataclasses.dataclass(frozen=True)
class EndMarks:
    """What a source shows of where episodes end: columns `[N]`, or None for those that it lacks.

    Attributes:
        terminated: True on steps that reached a terminal state.
        truncated: True on steps after which the episode was cut short.
        last_steps: True on last steps that the source shows by other means, such as episode ids.
        gaps: True on steps after which something is missing, so that their episode is truncated.
        has_ids: Whether `last_steps` are certain, so that no other evidence may cut an episode.
        has_one_flag: Whether `truncated` only marks the ends that the source's one flag leaves out.
    """

    terminated: Column = None
    truncated: Column = None
    last_steps: np.ndarray | None = None
    gaps: np.ndarray | None = None
    has_ids: bool = False
    has_one_flag: bool = False


@dataclasses.dataclass(frozen=True)
class Finals:
    """The final observations of those K episodes whose final observation is known.

    Attributes:
        steps: `[K]`, the last step of each of those episodes.
        observations: `[K, ...]`, what those steps led to.
        action_mask: `[K, ...]`, the masks that came with the observations; or None.
    """

    steps: np.ndarray
    observations: Column
    action_mask: Column = None


@dataclasses.dataclass(frozen=True)
class Declared:
    """What a source says of its spaces.

    Attributes:
        names: Of entries and choices.
        mask_shapes: Of the tables in a flat `action_mask`.
        categorical: The parts of the observation that are columns of their own, whose text names choices.
        zero_based: Whether discrete actions count from 0, as they do everywhere but in MATLAB.
    """

    observation_space: spaces.Space[Any] | None = None
    action_space: spaces.Space[Any] | None = None
    names: Names = dataclasses.field(default_factory=dict)
    mask_shapes: MaskShapes = dataclasses.field(default_factory=dict)
    categorical: Collection[str] = ()
    zero_based: bool = True


@dataclasses.dataclass(frozen=True)
class Log:
    """N steps, one episode after another. A field is None where the source does not have it.

    Attributes:
        next_observations: One for every step. A source that has only final ones gives `finals`.
        start_time: If the steps are one process in order of time, when that began. Its episodes are then
            only pieces of the process.
        from_table: Whether the options of `Episodes.load` for tables apply.
        source: The file's name, for messages.
        where: Names a step in the source's own terms, if those are not plain indices.
        notes: What was dropped, assumed or inferred. Each stage of the pipeline appends to it.
    """

    observations: Column
    actions: Column
    rewards: Column
    marks: EndMarks
    action_mask: Column = None
    next_observations: Column = None
    finals: Finals | None = None
    declared: Declared = dataclasses.field(default_factory=Declared)
    start_time: float | None = None
    from_table: bool = False
    source: str = ""
    where: Where | None = None
    notes: list[str] = dataclasses.field(default_factory=list)

    @property
    def is_timed(self) -> bool:
        return self.start_time is not None

    def locate(self, step: int) -> str:
        """How a user finds a step in the source."""
        return self.where(step) if self.where else f"row {step}"

    def per_step(self) -> dict[str, Column]:
        """The columns that have a row for each step, by the names of `Episodes.from_arrays`."""
        return {
            "observations": self.observations,
            "actions": self.actions,
            "rewards": self.rewards,
            "terminated": self.marks.terminated,
            "truncated": self.marks.truncated,
            "action_mask": self.action_mask,
            "next_observations": self.next_observations,
        }
