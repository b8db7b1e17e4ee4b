"""A graph behaves as it does under `astream`, with a checkpointer in memory."""

import pytest

from tests.harness import NO, YES
from tests.providers import Call, Fail, Output, Think, Usage

AGENTS = "tests.differential.langgraph_agents"
NAMES = [
    *(
        "on_anthropic",
        "on_chat",
        "on_responses",
        "on_gemini",
        "masking",
        "validating",
        "falling_back",
        "limited",
    ),
    *("summarising", "selecting", "retrying", "judge", "delegating", "deciding", "consulting", "insisting"),
    "handing_over",
]


def texts(record):
    return [outcome.text for outcome in record.outcomes]


@pytest.mark.parametrize("provider", ["anthropic", "chat", "responses", "gemini"])
def test_tools_state_callbacks_and_approvals(compare, provider):
    todos = [{"content": "Pay", "status": "pending"}]
    replies = [
        [Think("Hm."), "Adding.", Call("add_figs", {"count": 2}), Call("write_todos", {"todos": todos})],
        ["May I?", Call("pay", {"amount": 3}), Usage(150, 5, cache_read=60)],
        [Call("pay", {"amount": 4})],
        ["Paid ", "once."],
        ["Goodbye."],
    ]
    record = compare(f"on_{provider}", ["Figs.", YES, NO, "Thanks."], replies, state={"figs": 1})
    assert texts(record) == ["Adding.\n\nMay I?", "", "Paid once.", "Goodbye."]
    assert record.outcomes[-1].state == {"figs": 3, "todos": todos}
    assert [args for name, args in record.tools if name == "pay"] == [{"amount": 3}]


def test_a_guardrail_masks_a_number_that_comes_in_two_chunks(compare):
    record = compare("masking", ["Card?", "Thanks."], [["It is 4111 1111 ", "1111 1111."], ["Bye."]])
    assert texts(record)[0] == "It is **** **** **** 1111."


def test_validators_discard_attempts(compare):
    replies = ["It is 40.", "It is 41.", "It is 42.", "It is 43.", "Sorry."]
    record = compare("validating", ["What is it?", "Sure?", "Well?"], replies)
    assert (texts(record), record.outcomes[1].status) == (["It is 42.", "", "Sorry."], "failed")


def test_a_fallback_takes_the_place_of_a_reply_that_broke(compare):
    record = compare("falling_back", ["Hi.", "Bye."], [["Hel", Fail(400)], ["Hello."], ["Bye."]])
    assert texts(record) == ["Hello.", "Bye."]


def test_middleware_ends_the_turn_with_a_message_of_its_own(compare):
    assert "limit" in texts(compare("limited", ["Pay."], [[Call("pay", {"amount": 1})]]))[0]


def test_a_summary_is_not_said(compare):
    record = compare("summarising", ["One.", "Two.", "Three."], ["1", "Summary.", "2", "Another.", "3"])
    assert texts(record) == ["1", "2", "3"]


def test_a_choice_of_tools_is_not_said(compare):
    assert texts(compare("selecting", ["Hi."], [Output({"tools": ["pay"]}), "Hello."])) == ["Hello."]


def test_middleware_retries_and_edits_calls(compare):
    record = compare("retrying", ["Go."], [[Call("flaky"), Call("pay", {"amount": 2})], "Done."])
    assert record.tools == [["flaky", {}], ["flaky", {}], ["pay", {"amount": 4}]]


def test_structured_output_after_an_invalid_attempt(compare):
    record = compare("judge", ["Rate it."], [Output({"score": "high"}), Output({"score": 9})])
    assert record.outcomes[0].output == {"score": 9}


def test_a_sub_agent_in_a_tool_asks_for_approval_and_is_not_heard(compare):
    replies = [
        [Call("ask_cashier", {"request": "Pay."})],
        ["Paying.", Call("pay", {"amount": 1})],
        "Paid.",
        "Done.",
    ]
    record = compare("delegating", ["Pay.", YES], replies)
    assert (texts(record), record.tools) == (["", "Done."], [["pay", {"amount": 1}]])


def test_private_model_calls_are_not_said(compare):
    record = compare(
        "deciding", ["Rate figs."], [Output({"score": 9}), [Think("Hm."), "figs"], "Figs are sweet."]
    )
    assert texts(record) == ["I give it 9.\n\nFigs are sweet."]


def test_of_an_agent_that_a_node_invokes_only_what_the_node_returns_is_said(compare):
    record = compare("consulting", ["Pay.", YES], [["Paying.", Call("pay", {"amount": 1})], "Paid."])
    assert texts(record) == ["", "Paid."]


def test_a_nodes_retry_discards_its_first_attempt(compare):
    record = compare("insisting", ["What is it?", "Sure?"], ["It is 41.", "It is 42.", "It is 42."])
    assert texts(record) == ["It is 42.", "It is 42."]


def test_a_hand_over_repeats_nothing(compare):
    record = compare(
        "handing_over", ["Hi.", "Pay."], ["Hello.", ["One moment.", Call("hand_over")], "Cashier here."]
    )
    assert texts(record) == ["Hello.", "One moment.\n\nCashier here."]
