"""Where a log's episodes end, and whether each was terminated or truncated."""

from __future__ import annotations

import numpy as np

from tfrnnpolicy.data.log import Column, Log, Where, counted, marked


def flags(name: str, column: Column, where: Where = "row {}".format) -> np.ndarray:
    """A column of true and false, or of 1 and 0, `[N]` or `[N, 1]`, as booleans `[N]`."""
    array = np.asarray(column)
    if array.dtype.kind not in "biuf" or array.size != len(array):
        raise ValueError(
            f"`{name}` is {array.dtype} of shape {list(array.shape)}: expected one true or false for each step."
        )
    array = array.reshape(-1)
    if array.dtype != bool:
        bad = (array != 0) & (array != 1)
        if bad.any():
            row = int(bad.argmax())
            raise ValueError(f"`{name}` holds {array[row]} at {where(row)}: expected true or false, 1 or 0.")
    return array.astype(bool)


def find_ends(log: Log, count: int, time_limit: int | None) -> tuple[np.ndarray, np.ndarray]:
    """New arrays `terminated` and `truncated`, `[count]`, with one or both set on every episode's last step."""
    where = log.where or "row {}".format
    terminated, truncated = (
        np.zeros(count, bool) if column is None else flags(name, column, where)
        for name, column in (("terminated", log.terminated), ("truncated", log.truncated))
    )
    flagged = terminated | truncated
    ends = flagged.copy() if log.ends is None else flagged | log.ends
    ends[-1] = True
    if time_limit and log.ends is None and log.truncated is None:
        cuts = _cuts(np.flatnonzero(ends), time_limit)
        ends[cuts] = True
        if len(cuts):
            log.notes.append(
                f"Made {counted(len(cuts), 'cut')} where {time_limit} steps passed without an end."
            )
    last = np.flatnonzero(ends)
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
        log.notes.append(
            f"The log does not say why episodes ended: took {counted(int(at_limit.sum()), 'episode')} of "
            f"{time_limit or lengths.max()} steps as truncated by a time limit, and {terminated.sum():,} as "
            "terminated." + ("" if time_limit else " Pass `time_limit=` to state the limit.")
        )
    elif time_limit:
        relabelled = int(terminated[last[at_limit]].sum())
        terminated[last[at_limit]] = False
        if relabelled:
            log.notes.append(
                f"Relabelled {counted(relabelled, 'episode')} of {time_limit} steps as truncated."
            )
    elif log.truncated is None and (suspects := int((_shared_longest(lengths) & terminated[last]).sum())):
        log.notes.append(
            f"The log has one flag for all ends, read as terminated. If the {counted(suspects, 'episode')} of "
            f"{lengths.max()} steps hit a time limit, pass `time_limit={lengths.max()}`."
        )
    unfinished = last[~(terminated[last] | truncated[last] | at_limit)]
    if len(unfinished):
        log.notes.append(f"Kept {counted(len(unfinished), 'unfinished episode')} as truncated.")
    return terminated, truncated | marked(count, last[at_limit]) | marked(count, unfinished)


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
