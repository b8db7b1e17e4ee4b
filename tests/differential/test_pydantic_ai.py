"""A Pydantic AI agent behaves as it does under `agent.run`."""

import pytest

from tests.providers import Call, HttpError, Output, Think, Usage

AGENTS = "tests.differential.pydantic_ai_agents"
NAMES = [
    "shop",
    "judge",
    "native_judge",
    "counter",
    "splitter",
    "hooked",
    "failing_over",
    "second_opinion",
    "manager",
    "router",
    "forgetful",
    "inconstant",
]


def texts(record):
    return [outcome.text for outcome in record.outcomes]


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


def test_a_tools_retry_and_an_unknown_tool(compare):
    too_many, enough = (Call("add_to_cart", {"fruit": "fig", "count": count}) for count in (10, 1))
    record = compare("shop", ["Figs."], [too_many, Call("steal"), enough, "One fig."])
    assert record.outcomes[0].state == {"fig": 1}


def test_an_approval_and_a_denial(compare):
    turns = ["Pay.", {"approved": False}, {"approved": True}, "Thanks."]
    record = compare("shop", turns, [[Think("Hm."), Call("pay")], Call("pay"), "Paid.", "Bye."])
    assert (record.tools, texts(record)[2:]) == ([["pay", {}]], ["Paid.", "Bye."])


def test_a_message_that_a_tool_enqueues(compare):
    record = compare("shop", ["Hello."], [Call("remind"), "There is a sale."])
    assert "Mention the sale." in str(record.requests[1])


@pytest.mark.parametrize("name", ["judge", "native_judge"])
def test_a_validator_rejects_and_then_changes_a_structured_output(compare, name):
    record = compare(name, ["Rate it."], [Output({"score": -1}), Output({"score": 11})])
    assert (record.outcomes[0].output, texts(record)) == ({"score": 10}, [""])


def test_text_beside_a_rejected_output_is_withdrawn(compare):
    record = compare("judge", ["Rate it."], [["It is bad.", Output({"score": -1})], Output({"score": 1})])
    assert texts(record) == [""]


def test_a_validator_rejects_rewrites_and_runs_out_of_retries(compare):
    replies = [[Think("Hm."), "It is 41."], "It is 42.", ["PIN 12", "34."], "41", "41"]
    record = compare("counter", ["6 times 7?", "PIN?", "Again?"], replies)
    assert (texts(record), record.outcomes[2].status) == (["It is 42.", "PIN ****.", ""], "failed")


def test_a_function_of_the_text(compare):
    assert compare("splitter", ["Go."], ["a b"]).outcomes[0].output == ["a", "b"]


def test_hooks_skip_retry_mask_and_wrap(compare):
    replies = [Call("square", {"number": 2}), "Rude.", ["Card 41", "11."], "Bye."]
    record = compare("hooked", ["cached", "Go.", "Thanks."], replies)
    assert texts(record) == ["From the cache.", "[masked]", "Bye."]
    assert ["square", {"number": 4}] in record.tools


def test_a_fallback_after_an_error(compare):
    record = compare("failing_over", ["Hello."], [HttpError(400), "Claude here."])
    assert texts(record) == ["Claude here."]


def test_a_fallback_after_a_rejected_response(compare):
    record = compare("second_opinion", ["Well?"], [["Unsure.", Usage(10, 1)], ["Yes.", Usage(20, 2)]])
    assert (texts(record), record.outcomes[0].usage) == (["Yes."], (30, 3))


def test_a_sub_agent(compare):
    replies = [Call("hand_over", {"question": "3?"}), Call("square", {"number": 3}), "Private.", "It is 9."]
    assert texts(compare("manager", ["Square 3."], replies)) == ["It is 9."]


def test_an_output_function_hands_over_to_another_agent(compare):
    assert texts(compare("router", ["Square 3."], [Output({"question": "3?"}), "It is 9."])) == ["It is 9."]


def test_a_summary_by_another_agent(compare):
    record = compare("forgetful", list("abcd"), ["1", "2", "The summary.", "3", "4"])
    assert texts(record) == ["1", "2", "3", "4"]


def test_a_difference_is_found(compare):
    with pytest.raises(AssertionError, match=r'\+ +"content": "You are process'):
        compare("inconstant", ["Hello."], ["Hello."])
