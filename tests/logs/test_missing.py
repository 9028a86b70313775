"""Missing values: wherever an error advises `missing=`, following it gives the right data."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tfrnnpolicy import Episodes
from tfrnnpolicy._internal import trees


def as_lines(columns, path):
    rows = [dict(zip(columns, row)) for row in zip(*columns.values())]
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def as_csv(columns, path):
    pd.DataFrame({**columns, "obs": list(map(json.dumps, columns["obs"]))}).to_csv(path, index=False)
    return path


FORMS = [as_lines, as_csv, lambda columns, _: columns, lambda columns, _: pa.table(columns)]
entries = st.sampled_from([None, 0.5, 1.5, 2.5, 3.5])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("is_dict", [False, True])
@settings(max_examples=10, deadline=None, derandomize=True)
@given(rows=st.lists(st.tuples(st.integers(0, 1), entries, entries), min_size=1, max_size=8))
def test_entries_are_filled_one_by_one_as_pandas_does(tmp_path_factory, form, is_dict, rows):
    rows = [*rows, (2, 4.5, 5.5)]
    seen = [{"a": a, "b": b} if is_dict else [a, b] for _, a, b in rows]
    columns = {"episode": [row[0] for row in rows], "obs": seen, "action": [0] * len(rows)}
    source = form({**columns, "reward": [1] * len(rows)}, tmp_path_factory.getbasetemp() / "missing")
    frame = pd.DataFrame(rows, dtype=float).sort_values(0, kind="stable")
    for missing, expected in (("previous", frame.groupby(0).ffill()), ("drop", frame[[1, 2]])):
        episodes = Episodes.load(source, missing=missing).to_list()
        found = np.concatenate([np.hstack(trees.flatten(one["observations"])) for one in episodes])
        assert found.tolist() == expected.dropna().to_numpy().tolist()


def steps(**columns):
    return {"obs": [0.5, 1.5, 2.5], "action": [0, 1, 0], "reward": [1, 2, 4], "done": [0, 0, 1], **columns}


@pytest.mark.parametrize(
    ("columns", "name", "expected"),
    [
        (steps(action=["good", "n/a", "bad"]), "actions", [1, 1, 0]),
        (steps(obs=[0.5, "Bad", "2.5"]), "observations", [[0.5], [0.5], [2.5]]),
        (steps(action_mask=[[1, 1], None, [1, 0]]), "action_mask", [[1, 1], [1, 1], [1, 0]]),
        (steps(done=[None, None, "yes"]), "terminated", [False, False, True]),
    ],
)
def test_the_advice_of_a_missing_value_works(columns, name, expected):
    frame = pd.DataFrame(columns)
    with pytest.raises(ValueError, match="row [01].*missing='previous'"):
        Episodes.load(frame)
    assert Episodes.load(frame, missing="previous").to_list()[0][name].tolist() == expected


def test_a_list_with_a_missing_item_is_a_missing_cell():
    table = pa.table(steps(obs=[[0.5], [1.5, None], [2.5, 3.5, 4.5]]))
    assert Episodes.load(table, missing="previous").to_list()[0]["observations"].lengths.tolist() == [1, 1, 3]


@pytest.mark.parametrize("name", ["episode", "step", "env", "timestamp"])
def test_a_row_without_a_place_is_not_advised_to_be_filled(name):
    with pytest.raises(ValueError, match=f"'{name}' is empty at row 1: .*remove the row") as caught:
        Episodes.load(pa.table(steps(**{name: [0, None, 2]})), max_gap=9 if name == "timestamp" else None)
    assert "missing=" not in str(caught.value)
