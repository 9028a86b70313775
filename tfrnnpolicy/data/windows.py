"""Cutting episodes into the windows that a recurrent policy trains on."""

from __future__ import annotations

import numpy as np

from tfrnnpolicy._internal import checks, trees
from tfrnnpolicy.data.batch import Arrays, gather_with_history
from tfrnnpolicy.data.store import Store, offsets_of


class Windows:
    """Every episode cut at multiples of `sequence_length`, so that each step is learned from exactly once.

    A window has `burn_in + sequence_length + lookahead` slots and never spans two episodes. From the left it
    holds up to `burn_in` earlier steps, its loss steps, up to `lookahead` later observations, and padding.
    After an episode's last step comes its final observation, if the log has it. No action was taken there, so
    that slot has reward 0 and no flags, and its `actions` only repeat the last step's.
    """

    def __init__(self, store: Store, sequence_length: int, burn_in: int = 0, lookahead: int = 0) -> None:
        self.sequence_length = checks.whole("sequence_length", sequence_length, "time steps")
        self.burn_in = checks.whole("burn_in", burn_in, "time steps", minimum=0)
        self.lookahead = checks.whole("lookahead", lookahead, "time steps", minimum=0)
        self._store = store
        self._first_window = offsets_of(-(-store.lengths // self.sequence_length))
        self._first_frame = offsets_of(store.lengths + 1)
        self._final_row = np.cumsum(self._store.has_final) - 1

    def __len__(self) -> int:
        return int(self._first_window[-1])

    def batch(self, rows: np.ndarray, *, numbered: bool = False) -> Arrays:
        """The windows numbered `rows`, of any shape, as arrays `[*rows.shape, T, ...]`. -1 is all padding.

        Lists stay `Packed`. If `numbered`, the field `frames` has a number for each different observation.
        """
        rows = np.asarray(rows)
        if rows.dtype.kind not in "iu" or ((rows < -1) | (rows >= len(self))).any():
            raise IndexError(f"`rows`: expected integers from -1 to {len(self) - 1}, got {rows!r:.80}.")
        store, window = self._store, np.maximum(rows, 0).astype(np.int64)[..., None]
        episode = np.searchsorted(self._first_window, window, side="right") - 1
        start = store.starts[episode]
        end = start + store.lengths[episode]
        loss_start = start + (window - self._first_window[episode]) * self.sequence_length
        loss_end = np.minimum(loss_start + self.sequence_length, end)
        real_end = np.minimum(loss_end + self.lookahead, end + store.has_final[episode])

        slots = np.arange(self.burn_in + self.sequence_length + self.lookahead)
        step = np.maximum(loss_start - self.burn_in, start) + slots
        mask = step < np.where(rows[..., None] < 0, 0, real_end)
        loss_mask = (step >= loss_start) & (step < loss_end)
        previous = np.where(step > start, step - 1, -1)
        batch = gather_with_history(store.steps, np.minimum(step, end - 1), previous, mask, loss_mask)
        if self.lookahead:
            final = np.nonzero(mask & (step == end))
            self._put_finals(batch, final, np.broadcast_to(episode, step.shape)[final])
        frames = self._first_frame[episode] + step - start
        return {**batch, "frames": frames} if numbered else batch

    def _put_finals(self, batch: Arrays, slots: tuple[np.ndarray, ...], episodes: np.ndarray) -> None:
        for key, values in trees.take(self._store.finals, self._final_row[episodes]).items():
            trees.map_tree(lambda array, final: array.__setitem__(slots, final), batch[key], values)
        for key in ("rewards", "terminated", "truncated"):
            batch[key][slots] = 0
