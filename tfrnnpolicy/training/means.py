"""Logs that are means over steps."""

from __future__ import annotations

import dataclasses

Logs = dict[str, float]


@dataclasses.dataclass
class RunningMeans:
    """Sums over real steps, and their number, so that a logged mean weighs every step alike."""

    sums: Logs = dataclasses.field(default_factory=dict)
    steps: float = 0.0

    def add(self, other: RunningMeans) -> None:
        for name, value in other.sums.items():
            self.sums[name] = self.sums.get(name, 0.0) + value
        self.steps += other.steps

    def result(self) -> Logs:
        return {name: value / max(self.steps, 1) for name, value in self.sums.items()}
