"""Where a log's episodes end, and whether each was terminated or truncated."""

from __future__ import annotations

import numpy as np

from tfrnnpolicy.data.log import Column, Log, Where, counted, equal_rows, marked, take_rows

_ROWS_AT_ONCE = 1024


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
    if log.cuts is not None:
        ends |= log.cuts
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
    if log.cuts is not None:
        truncated |= log.cuts & ~terminated
    if log.terminated is None and log.truncated is None and log.ends is not None:
        if not time_limit:
            at_limit = _shared_longest(lengths)
        terminated[last] = log.ends[last] & ~at_limit & ~truncated[last]
        limited = f" and {at_limit.sum():,} of {lengths.max()} steps as truncated" if at_limit.any() else ""
        advice = "" if time_limit else " Pass `time_limit=` to state the env's limit."
        ended = counted(int(terminated.sum()), "episode")
        log.notes.append(
            f"The log does not say why episodes ended: took {ended} as terminated{limited}.{advice}"
        )
    elif log.terminated is not None and log.truncated is not None:
        at_limit &= ~terminated[last]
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


def cut_at_jumps(log: Log, count: int, time_limit: int | None) -> None:
    """Checks the ends against `next_observations`: within an episode, each is the next step's observation."""
    inside = np.flatnonzero(~mark_ends(log, count, None))
    follows = [
        equal_rows(take_rows(log.next_observations, rows), take_rows(log.observations, rows + 1))
        for rows in np.split(inside, range(_ROWS_AT_ONCE, len(inside), _ROWS_AT_ONCE))
    ]
    jumps = inside[~np.concatenate(follows)]
    if not len(jumps):
        return
    found = (
        f"The next observation is not that of the next row at {counted(len(jumps), 'step')}, the first at "
        f"{(log.where or 'row {}'.format)(int(jumps[0]))}."
    )
    if log.has_ids:
        log.notes.append(f"{found} Steps may be missing there.")
    elif 2 * len(jumps) <= len(inside):
        ends = marked(count, jumps) | (False if log.ends is None else log.ends)
        if time_limit and log.ends is None and log.truncated is None:
            last = np.flatnonzero(ends | mark_ends(log, count, None))
            ends[_cuts(last, time_limit)] = True
        log.ends = ends
        log.notes.append(f"{found} Episodes were cut there.")
    elif log.terminated is None and log.truncated is None and log.ends is None and not time_limit:
        raise ValueError(
            f"{found} That is most of them, so the rows look shuffled, and a memory needs them in order. Add "
            "episode and step columns; or if they are in order, pass `columns={'next_observation': None, "
            "'episode': None}`."
        )
    else:
        log.notes.append(f"{found} That is most of them, so check that the rows are in order.")


def are_next_starts(finals: Column, observations: Column, last: np.ndarray) -> bool:
    """A self-resetting env logs the next episode's start. If starts can repeat, a match proves nothing."""
    if not (isinstance(finals, np.ndarray) and isinstance(observations, np.ndarray)) or len(last) < 3:
        return False
    starts = observations[last[:-1] + 1]
    if starts.dtype.kind != "f" or not np.array_equal(finals[:-1], starts):
        return False
    return bool((starts != np.rint(starts)).any()) and len(np.unique(starts, axis=0)) == len(starts)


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
