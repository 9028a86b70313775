"""A rollout is the same whether its steps are stacked at the end or written in place."""

import numpy as np
import pytest

from tfrnnpolicy.rollout import storage


@pytest.mark.parametrize("most_stacked", [0, 2**22])
def test_steps_lie_along_the_second_axis_in_the_widest_dtype(most_stacked, monkeypatch):
    monkeypatch.setattr(storage, "_MOST_STACKED", most_stacked)
    pixels = [np.uint8([[1, 2], [3, 4]]), np.float32([[0.5, 6], [7, 8]]), np.uint8([[9, 10], [11, 12]])]
    held = storage.RolloutStorage(3, has_lists=False)
    for time, seen in enumerate(pixels):
        held.write(time, {"observations": {"pixels": seen}, "mask": np.array([True, time == 1])})
    found = held.arrays()
    np.testing.assert_array_equal(found["observations"]["pixels"], np.stack(pixels, 1), strict=True)
    np.testing.assert_array_equal(found["mask"], [[True] * 3, [False, True, False]], strict=True)
