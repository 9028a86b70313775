"""Sorting the rows of a table into episodes, by episode ids and step numbers."""

from __future__ import annotations

import numpy as np

from tfrnnpolicy.data.log import Column, Where, counted
from tfrnnpolicy.data.readers.source import natural_key


def step_numbers(name: str, column: Column, where: Where) -> np.ndarray:
    """A column that orders the steps of an episode, `[N]`."""
    steps = np.asarray(column)
    if steps.dtype.kind not in "biuf" or steps.size != len(steps):
        raise ValueError(
            f"`{name}` begins with {steps[0]!r:.40}: expected a number in each row, without quotes. "
            "Pass `columns={'step': None}` to ignore the column."
        )
    steps = steps.reshape(-1)
    if not np.isfinite(steps).all():
        row = int(np.isfinite(steps).argmin())
        raise ValueError(f"`{name}` holds {steps[row]} at {where(row)}: expected the step's number.")
    return steps if steps.dtype.kind in "if" else steps.astype(np.int64)


def episode_keys(ids: np.ndarray, agents: np.ndarray | None, sort_ids: bool) -> np.ndarray:
    """A number for each row that is equal within a trajectory, and sorts the trajectories."""
    if ids.dtype.kind == "f" and np.isnan(ids).any():
        raise ValueError(
            f"The episode id is nan at row {np.isnan(ids).argmax()}: expected one for every step."
        )
    if sort_ids and agents is None and ids.dtype.kind in "biuf":
        return ids
    labels, first_rows, keys = np.unique(ids, return_index=True, return_inverse=True)
    order = sorted(
        range(len(labels)), key=lambda i: natural_key(str(labels[i])) if sort_ids else [first_rows[i]]
    )
    keys = np.argsort(order)[keys]
    if agents is None:
        return keys
    agent_labels, agent_keys = np.unique(agents, return_inverse=True)
    return keys * len(agent_labels) + agent_keys.reshape(len(keys))


def by_episode(
    keys: np.ndarray, steps: np.ndarray | None, over: np.ndarray, where: Where, notes: list[str]
) -> tuple[np.ndarray | None, np.ndarray]:
    """The rows to keep, in order (None for all, as they are), and which of those end an episode.

    Args:
        keys: `[N]`, from `episode_keys`.
        steps: `[N]`, the order within an episode. Without it, the file's order holds.
        over: `[N]`, true where a flag says that the episode is over.
        where: Names a row of the file.
        notes: Receives what was dropped or looks amiss.
    """
    same = keys[1:] == keys[:-1]
    order = None
    if (keys[1:] < keys[:-1]).any() or (steps is not None and (same & (steps[1:] < steps[:-1])).any()):
        order = np.lexsort((keys,) if steps is None else (steps, keys))
        keys, over, steps = keys[order], over[order], None if steps is None else steps[order]
        same = keys[1:] == keys[:-1]

    def sorted_where(row: int) -> str:
        return where(row if order is None else int(order[row]))

    if steps is not None:
        _check_steps(np.diff(steps), same, sorted_where, notes)
    follows_end = same & over[:-1]
    resumed = follows_end & ~over[1:]
    if resumed.any():
        row = int(resumed.argmax())
        raise ValueError(
            f"A flag ends {sorted_where(row)}, and the same id goes on at {sorted_where(row + 1)}. "
            "If rows are out of order, add a step column. If ids are reused, pass "
            "`columns={'episode': None}`."
        )
    if not follows_end.any():
        return order, np.append(~same, True)
    notes.append(f"Dropped {counted(int(follows_end.sum()), 'row')} logged after an episode had ended.")
    kept = np.flatnonzero(np.append(True, ~follows_end))
    return kept if order is None else order[kept], np.append(keys[kept][1:] != keys[kept][:-1], True)


def by_restart(steps: np.ndarray, where: Where) -> np.ndarray | None:
    """Without ids, an episode ends where the step number starts again. None if it counts all along."""
    restarts = steps[1:] <= steps[:-1]
    disordered = restarts & (steps[1:] != steps.min())
    if disordered.any():
        row = int(disordered.argmax())
        raise ValueError(
            f"The step number goes from {steps[row]} to {steps[row + 1]} at {where(row + 1)}: "
            f"expected it to rise or start again at {steps.min()}. Rows out of order need an episode column."
        )
    return np.append(restarts, False) if restarts.any() else None


def _check_steps(strides: np.ndarray, same: np.ndarray, where: Where, notes: list[str]) -> None:
    repeated = same & (strides == 0)
    if repeated.any():
        row = int(repeated.argmax())
        raise ValueError(
            f"The same step is logged at {where(row)} and at {where(row + 1)}: expected it once. Remove the "
            "copy, or give each trajectory its own episode id."
        )
    gaps = same & (strides > 1)
    # Where most strides are not 1, the column is a clock or counts the steps of several envs.
    if gaps.any() and (same & (strides == 1)).sum() >= gaps.sum():
        notes.append(
            f"Step numbers have {counted(int(gaps.sum()), 'gap')}, the first before "
            f"{where(int(gaps.argmax()) + 1)}. The steps on either side were taken as consecutive."
        )
