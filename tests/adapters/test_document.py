"""A document's changes rebuild it exactly."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st

from runcontrol_server.agent.document import _diff, _patch

# Few values, so that neighbours have much in common, and some that `==` cannot tell apart.
VALUES = st.recursive(
    st.sampled_from([None, 0, 1, 1.0, True, False, "", "a"]),
    lambda inner: (
        st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(["a", "members", "keep"]), inner)
    ),
    max_leaves=8,
)


def text(value):
    return json.dumps(value, sort_keys=True)


@settings(deadline=None)
@given(st.lists(VALUES, min_size=2, max_size=5))
def test_changes_give_each_value_and_leave_the_first_as_it_was(values):
    first, own = text(values[0]), {}
    current = values[0]
    for value in values[1:]:
        if change := _diff(current, value):
            current = _patch(current, json.loads(json.dumps(change)), own)
        assert text(current) == text(value)
    assert text(values[0]) == first
