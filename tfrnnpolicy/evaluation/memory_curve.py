"""Does a policy use its memory? Its returns with the memory intact, and wiped every few steps."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfrnnpolicy import plotting
from tfrnnpolicy._internal import checks, files
from tfrnnpolicy._internal.wording import counted
from tfrnnpolicy.envs.opening import EnvLike
from tfrnnpolicy.evaluation.evaluate import Evaluation, evaluate
from tfrnnpolicy.policy.policy import Policy

# A fall in return counts if it is this many standard errors, and this share of the return's size.
_SIGNIFICANT, _SIZEABLE = 3.0, 0.05


@dataclasses.dataclass(frozen=True)
class MemoryCurve:
    """What `memory_curve` found. Printing it gives a table and a verdict.

    Attributes:
        intact: The episodes with the memory left alone.
        wiped: Episodes from the same seeds, by the number of steps between wipes.
    """

    intact: Evaluation
    wiped: Mapping[int, Evaluation]

    @property
    def span(self) -> int:
        """The longest interval at which wiping clearly lowers the return, or 0 if it never does."""
        return max((steps for steps, found in self.wiped.items() if self._is_worse(found)), default=0)

    def plot(self, path: files.PathLike | None = None, *, title: str | None = None) -> Any:
        """Draws the curve, saves it if given a path, and returns the Matplotlib figure."""
        wiped = {steps: _with_error(found) for steps, found in self.wiped.items()}
        return plotting.plot_memory(_with_error(self.intact), wiped, path, title)

    def __str__(self) -> str:
        rows = {f"{steps:,} step{'s' if steps > 1 else ''}": found for steps, found in self.wiped.items()}
        lines = [f"{'Memory wiped every':<20}Return +/- standard error"]
        for label, found in {**rows, "never": self.intact}.items():
            lines.append("{:<20}{:.4g} +/- {:.2g}".format(label, *_with_error(found)))
        if not self.span:
            return "\n".join(
                [*lines, "Wiping does not lower the return: the policy does not need its memory."]
            )
        verdict = (
            f"The policy uses its memory: wiping it every {counted(self.span, 'step')} still lowers the "
            "return."
        )
        return "\n".join([*lines, verdict])

    def _is_worse(self, found: Evaluation) -> bool:
        (intact, intact_error), (wiped, wiped_error) = _with_error(self.intact), _with_error(found)
        noise = _SIGNIFICANT * np.hypot(intact_error, wiped_error)
        return bool(intact - wiped > max(noise, _SIZEABLE * abs(intact)))


def memory_curve(
    policy: Policy | files.PathLike,
    env: EnvLike,
    episodes: int = 100,
    *,
    every: Sequence[int] | None = None,
    seed: int | None = None,
    greedy: bool = True,
    workers: int | None = None,
    path: files.PathLike | None = None,
) -> MemoryCurve:
    """Evaluates a policy with its memory intact, and wiped every k steps as at the start of an episode.

    Args:
        policy: A policy, or the path of an export.
        env: As in `evaluate`, like `episodes`, `seed`, `greedy` and `workers`.
        every: The values of k; by default the powers of two, up to one that spares the longest episode.
        path: If given, the curve is drawn there.
    """
    if path is not None:
        plotting.check_path(path)
    intervals = None if every is None else sorted(checks.whole("every", k, "time steps") for k in every)
    options: dict[str, Any] = {"seed": checks.seed(seed), "greedy": greedy, "workers": workers, "verbose": 0}
    intact = evaluate(policy, env, episodes, **options)
    if intervals is None:
        longest = int(intact.lengths.max()) - 1
        intervals = [2**power for power in range(longest.bit_length() + 1)]
    wiped = {steps: evaluate(policy, env, episodes, forget_every=steps, **options) for steps in intervals}
    curve = MemoryCurve(intact, wiped)
    if path is not None:
        curve.plot(path)
    return curve


def _with_error(found: Evaluation) -> tuple[float, float]:
    return found.mean_return, found.std_return / np.sqrt(len(found.returns))
