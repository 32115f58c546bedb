import pytest
from msgspec import UNSET

from durafold_projections.history.changes import as_data, changes

LOOP = []
LOOP.append(LOOP)


@pytest.mark.parametrize(
    ("before", "after", "wanted"),
    [
        ({"a": {"b": 1}}, {"a": {"b": 2}}, [("a.b", 1, 2)]),
        ({"a.b": 1}, {}, [('["a.b"]', 1, UNSET)]),
        ([1, 2, 3], [2, 3], [("[0]", 1, UNSET)]),
        ([1, 3], [1, 2, 3], [("[1]", UNSET, 2)]),
        ({"a": None}, {"a": {"b": 1}}, [("a", None, {"b": 1})]),
        ({3, 1, 2}, {2, 3, 1}, []),
    ],
)
def test_a_change_is_named_by_its_path(before, after, wanted):
    assert [(it.field, it.before, it.after) for it in changes(before, after)] == wanted


@pytest.mark.parametrize(
    ("value", "data"),
    [
        ({1: 2j}, {"1": "2j"}),
        ({("a", 1): [2]}, {"('a', 1)": [2]}),
        ("\udcff", r"'\udcff'"),
        (LOOP, "[[[[[[[...]]]]]]]"),
    ],
    ids=["object", "tuple as key", "surrogate", "loop"],
)
def test_a_value_that_json_cannot_hold_is_still_shown(value, data):
    assert as_data(value) == data
