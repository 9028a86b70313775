"""What one epoch over logged episodes will do, counted before it starts."""

from __future__ import annotations

import dataclasses

import numpy as np

from tfrnnpolicy._internal import checks
from tfrnnpolicy._internal.wording import counted

# Episodes stay whole up to the first length, and up to the second if that pads little.
WHOLE_LENGTH, WHOLE_LENGTH_IF_EVEN, LITTLE_PADDING = 512, 1024, 0.2
WINDOW_LENGTH = 128
SLOTS_PER_UPDATE, MAX_BATCH_SIZE = 2048, 64


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """The counts of one epoch. Printing it gives a table with units.

    Attributes:
        sequence_length: Time steps that a sequence learns from.
        batch_size: Sequences in one update; an epoch's last update takes those that remain.
        burn_in: Earlier time steps that each sequence replays first, without learning from them.
        sequences: Sequences in one epoch.
        real_steps: Logged steps, each of which an epoch learns from once.
        padding_fraction: The share of the `sequences * (burn_in + sequence_length)` slots that hold no step.
        episodes: Logged episodes.
        longest: Steps in the longest of them.
    """

    sequence_length: int
    batch_size: int
    burn_in: int
    sequences: int
    real_steps: int
    padding_fraction: float
    episodes: int
    longest: int

    @property
    def steps_per_epoch(self) -> int:
        """Updates in one epoch."""
        return -(-self.sequences // self.batch_size)

    def __repr__(self) -> str:
        width, remainder = self.burn_in + self.sequence_length, self.sequences % self.batch_size
        whole = self.sequence_length >= self.longest
        cut = "whole episodes" if whole else "longer episodes are cut"
        if self.sequence_length > self.longest:
            cut += f"; the longest has {self.longest:,}, so the rest only pads"
        burn_in = "only padding, since episodes are whole" if whole else "replayed first, not learned from"
        rows = [
            ("sequence_length", self.sequence_length, f"time steps per sequence ({cut})"),
            ("burn_in", self.burn_in, "time steps" + (f" ({burn_in})" if self.burn_in else "")),
            ("batch_size", self.batch_size, f"sequences per update ({self.batch_size * width:,} step slots)"),
            ("sequences", self.sequences, "sequences per epoch"),
            (
                "steps_per_epoch",
                self.steps_per_epoch,
                "updates per epoch"
                + (f" (the last has {counted(remainder, 'sequence')})" if remainder else ""),
            ),
            ("real_steps", self.real_steps, "logged steps, each learned from once per epoch"),
        ]
        lines = [f"  {name:<16}{value:>11,}  {unit}" for name, value, unit in rows]
        padding = f"  {'padding':<16}{self.padding_fraction:>11.1%}  of all step slots"
        return "\n".join([f"One epoch over {counted(self.episodes, 'episode')}", *lines, padding])


def make_plan(lengths: np.ndarray, sequence_length: int | None, batch_size: int | None, burn_in: int) -> Plan:
    """The plan for episodes of these lengths, with a default for each setting that is None."""
    longest, real_steps = int(lengths.max()), int(lengths.sum())
    burn_in = checks.whole("burn_in", burn_in, "time steps", minimum=0)
    if sequence_length is None:
        even = real_steps >= (1 - LITTLE_PADDING) * longest * len(lengths)
        sequence_length = (
            longest if longest <= (WHOLE_LENGTH_IF_EVEN if even else WHOLE_LENGTH) else WINDOW_LENGTH
        )
    sequence_length = checks.whole("sequence_length", sequence_length, "time steps")
    windows = -(-lengths // sequence_length)
    sequences, width = int(windows.sum()), burn_in + sequence_length
    if batch_size is None:
        batch_size = min(max(round(SLOTS_PER_UPDATE / width), 1), MAX_BATCH_SIZE, sequences)
    batch_size = checks.whole("batch_size", batch_size, "sequences")
    if batch_size > sequences:
        raise ValueError(
            f"`batch_size` counts sequences, not time steps: got {batch_size}, and only {sequences} exist "
            f"({counted(len(lengths), 'episode')} at `sequence_length` {sequence_length}). Pass at most "
            f"{sequences}, or shorten `sequence_length` to make more."
        )
    # An episode's k-th window has k * sequence_length earlier steps to burn in with.
    burned = np.cumsum(np.minimum(np.arange(windows.max()) * sequence_length, burn_in))[windows - 1].sum()
    padding = 1 - (real_steps + int(burned)) / (sequences * width)
    return Plan(sequence_length, batch_size, burn_in, sequences, real_steps, padding, len(lengths), longest)
