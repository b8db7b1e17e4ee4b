"""A Pydantic AI agent behaves as it does under `agent.run`."""

import pytest

from tests.providers import Call, Output, Think, Usage

AGENTS = "tests.differential.pydantic_ai_agents"
NAMES = ["shop", "judge", "inconstant"]


@pytest.fixture
def stream():
    """Only this is compared, since the adapter makes the model stream for whole messages too."""
    return True


def test_parallel_tools_and_state_over_two_turns(compare):
    calls = [Call("add_to_cart", {"fruit": fruit, "count": 2}) for fruit in ("fig", "pear")]
    replies = [
        [Think("Two kinds."), *calls, Usage(100, 20, cache_write=60)],
        ["They are ", "in.", Usage(150, 5, cache_read=60)],
        ["Goodbye.", Usage(170, 2)],
    ]
    record = compare("shop", ["Figs and pears.", "Thanks."], replies, state={"fig": 1})
    first, _ = record.outcomes
    assert (first.text, first.state, first.usage) == ("They are in.", {"fig": 3, "pear": 2}, (250, 25))
    assert (len(record.requests), len(record.tools)) == (3, 2)


def test_structured_output_after_an_invalid_attempt(compare):
    record = compare("judge", ["Rate it."], [Output({"score": "high"}), Output({"score": 9})])
    assert (record.outcomes[0].output, len(record.requests)) == ({"score": 9}, 2)


def test_a_difference_is_found(compare):
    with pytest.raises(AssertionError, match=r'\+ +"content": "You are process'):
        compare("inconstant", ["Hello."], ["Hello."])
