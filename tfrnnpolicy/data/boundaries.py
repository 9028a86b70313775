"""Where a log's episodes end, and whether each was terminated or truncated."""

from __future__ import annotations

import numpy as np

from tfrnnpolicy.data.log import Column, Log, Where, counted, marked


def flags(name: str, column: Column, where: Where) -> np.ndarray:
    """A column of true and false, or of 1 and 0, `[N]` or `[N, 1]`, as booleans `[N]`."""
    array = np.asarray(column)
    if array.dtype.kind not in "biuf" or array.size != len(array):
        raise ValueError(
            f"`{name}` is {array.dtype} of shape {list(array.shape)}: expected true or false for each step."
        )
    array = array.reshape(-1)
    if array.dtype != bool:
        bad = (array != 0) & (array != 1)
        if bad.any():
            row = int(bad.argmax())
            raise ValueError(f"`{name}` holds {array[row]} at {where(row)}: expected true or false, 1 or 0.")
    return array.astype(bool)


def mark_ends(log: Log, count: int, time_limit: int | None) -> np.ndarray:
    """`[count]` booleans, true on every episode's last step."""
    ends = np.logical_or(*_both_flags(log, count))
    if log.ends is not None:
        ends |= log.ends
    ends[-1] = True
    if time_limit and log.ends is None and log.truncated is None:
        ends[_cuts(np.flatnonzero(ends), time_limit)] = True
    return ends


def label_ends(log: Log, count: int, time_limit: int | None) -> tuple[np.ndarray, np.ndarray]:
    """New arrays `terminated` and `truncated`, `[count]`, of which each last step has one or both."""
    where = log.where or "row {}".format
    terminated, truncated = _both_flags(log, count)
    last = np.flatnonzero(mark_ends(log, count, time_limit))
    lengths = np.diff(last, prepend=-1)
    if time_limit and lengths.max() > time_limit:
        longest = int(lengths.argmax())
        raise ValueError(
            f"The episode that ends at {where(int(last[longest]))} has {lengths[longest]} steps: expected at "
            f"most `time_limit`, {time_limit}. Pass the env's own limit, or none."
        )

    at_limit = lengths == (time_limit or 0)
    if log.terminated is None and log.truncated is None and log.ends is not None:
        if not time_limit:
            at_limit = _shared_longest(lengths)
        terminated[last] = log.ends[last] & ~at_limit
        limited = f" and {at_limit.sum():,} of {lengths.max()} steps as truncated" if at_limit.any() else ""
        advice = "" if time_limit else " Pass `time_limit=` to state the env's limit."
        ended = counted(int(terminated.sum()), "episode")
        log.notes.append(
            f"The log does not say why episodes ended: took {ended} as terminated{limited}.{advice}"
        )
    elif time_limit:
        relabelled = int((terminated | ~truncated)[last[at_limit]].sum())
        terminated[last[at_limit]] = False
        if relabelled:
            log.notes.append(f"Took {counted(relabelled, 'episode')} of {time_limit} steps as truncated.")
    elif log.truncated is None and (suspects := int((_shared_longest(lengths) & terminated[last]).sum())):
        log.notes.append(
            f"The log has one flag for all ends, read as terminated. If the {suspects:,} episodes of "
            f"{lengths.max()} steps hit a time limit, pass `time_limit={lengths.max()}`."
        )
    unfinished = last[~(terminated[last] | truncated[last] | at_limit)]
    if len(unfinished):
        log.notes.append(f"Kept {counted(len(unfinished), 'unfinished episode')} as truncated.")
    return terminated, truncated | marked(count, last[at_limit]) | marked(count, unfinished)


def _both_flags(log: Log, count: int) -> tuple[np.ndarray, np.ndarray]:
    terminated, truncated = (
        np.zeros(count, bool) if column is None else flags(name, column, log.where or "row {}".format)
        for name, column in (("terminated", log.terminated), ("truncated", log.truncated))
    )
    return terminated, truncated


def _shared_longest(lengths: np.ndarray) -> np.ndarray:
    """Several episodes of the same, greatest length are the sign of a time limit."""
    longest = lengths == lengths.max()
    return longest & (longest.sum() > 1)


def _cuts(last: np.ndarray, time_limit: int) -> np.ndarray:
    """The steps at which a time limit fell due between the flagged ends."""
    lengths = np.diff(last, prepend=-1)
    cuts = (lengths - 1) // time_limit
    nth = np.arange(cuts.sum()) - np.repeat(np.cumsum(cuts) - cuts, cuts) + 1
    return np.repeat(last - lengths, cuts) + nth * time_limit
