"""An agent of the OpenAI Agents SDK behaves as it does under `Runner.run` and `Runner.run_streamed`."""

import pytest

from tests.harness import NO, YES
from tests.providers import Call, HttpError, Incomplete, Output, Think, Usage

AGENTS = "tests.differential.openai_agents_agents"
NAMES = [
    "shop",
    "chat_shop",
    "forced",
    "judge",
    "guarded",
    "masked",
    "retrying",
    "falling_back",
    "manager",
    "trimmed",
    "doubter",
]

FIG = Call("add_to_cart", {"fruit": "fig", "count": 2})
PAY = Call("pay", {"amount": 3})


def test_parallel_tools_errors_hooks_and_state_over_two_turns(compare):
    replies = [[Think("hm"), "Adding.", FIG, Call("broken")], [Think("so"), "It is ", "in."], "Goodbye."]
    record = compare("shop", ["Figs.", "Thanks."], replies, state={"fig": 1})
    assert (record.outcomes[0].text, record.outcomes[0].state) == ("Adding.\n\nIt is in.", {"fig": 3})


@pytest.mark.parametrize("stream", [False], ids=["messages"])
def test_chat_completions(compare):
    """In a stream they differ, since only the hosted agent asks for usage."""
    record = compare("chat_shop", ["Figs.", YES, "Thanks."], [[Think("hm"), FIG, PAY], "Paid.", "Goodbye."])
    assert record.outcomes[1].text == "Paid."


@pytest.mark.parametrize("answer", [YES, NO], ids=["approved", "denied"])
def test_an_approval_calls_no_hook_twice(compare, answer):
    record = compare("shop", ["Buy.", answer, "Thanks."], [[Think("hm"), FIG, PAY], "Done.", "Goodbye."])
    assert (["pay", {"amount": 3}] in record.tools) == answer["approved"]


def test_a_forced_tool_whose_result_is_the_answer(compare):
    record = compare("forced", ["Figs.", "More."], [FIG, FIG])
    assert [outcome.text for outcome in record.outcomes] == ["2 in the cart", "4 in the cart"]


def test_structured_output_and_an_answer_that_does_not_fit(compare):
    record = compare("judge", ["Rate it.", "Again."], [Output({"score": 9}), Output({"score": "high"})])
    assert [(outcome.output, outcome.status) for outcome in record.outcomes] == [
        ({"score": 9}, "completed"),
        (None, "failed"),
    ]


def test_guardrails_of_each_kind_and_their_private_model_calls(compare):
    passes, refuses = Output({"score": 1}), Output({"score": 0})
    calls = [Call("weigh", {"fruit": fruit}) for fruit in ("fig", "durian")]
    replies = [passes, calls, "Weighed.", refuses, passes, ["How ", "rude."]]
    record = compare("guarded", ["Weigh.", "Do my homework.", "Insult me."], replies)
    assert [outcome.text for outcome in record.outcomes] == ["Weighed.", "", ""]


def test_a_hook_that_rewrites_the_reply(compare):
    record = compare("masked", ["Card?", "Again?"], [["It is 4111 ", "1111."], "No."])
    assert record.outcomes[0].text == "It is ****."


def test_a_retry(compare):
    assert compare("retrying", ["Hi."], [HttpError(500), "Hello."]).outcomes[0].text == "Hello."


def test_a_fallback(compare):
    record = compare("falling_back", ["Hi."], [HttpError(404), "Hello."])
    assert (record.outcomes[0].text, len(record.requests)) == ("Hello.", 2)


def test_an_incomplete_response(compare):
    record = compare("shop", ["Hi."], [[Think("hm"), Incomplete(), Usage(7, 3)]])
    assert (record.outcomes[0].status, record.outcomes[0].usage) == ("failed", (7, 3))


def test_the_bound_on_model_calls(compare):
    record = compare("shop", ["Figs."], lambda request: FIG)
    assert (record.outcomes[0].status, len(record.requests)) == ("failed", 10)


def test_an_agent_as_a_tool_that_asks_for_approval(compare):
    replies = [Call("ask_shop", {"input": "Buy figs."}), [FIG, PAY], "Bought.", "The shop has them."]
    record = compare("manager", ["Figs.", YES], replies)
    assert (record.outcomes[1].text, record.outcomes[1].state) == ("The shop has them.", {"fig": 2})


@pytest.mark.parametrize("target", ["shop", "fresh", "briefed"])
def test_a_handoff_with_the_whole_history_a_filtered_one_or_a_summary(compare, target):
    replies = [FIG, [Think("hm"), Call(f"transfer_to_{target}")], PAY, "Paid.", "Goodbye."]
    record = compare("manager", ["Figs.", YES, "Thanks."], replies)
    assert record.requests[-1]["body"]["instructions"] == "The cart has {'fig': 2}."


def test_a_tool_that_runs_a_clone_of_its_own_agent(compare):
    record = compare("doubter", ["Sure?"], [Call("second_opinion"), FIG, "No.", "Not sure."])
    assert (record.requests[1]["body"]["instructions"], record.outcomes[0].text) == ("Doubt.", "Not sure.")


def test_an_input_filter_and_the_runs_hooks(compare):
    record = compare("trimmed", ["Buy.", YES, "Thanks."], [PAY, "Paid.", "Goodbye."])
    assert [len(request["body"]["input"]) for request in record.requests] == [1, 2, 2]
