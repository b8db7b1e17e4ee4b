"""An agent or a workflow of Agent Framework behaves as it does under its own `run`."""

import pytest

from tests.providers import Call, HttpError, Output, Think, Usage

AGENTS = "tests.differential.agent_framework_agents"
NAMES = [
    *("shop", "one_by_one", "plain", "judge", "masking", "masking_client", "guarded", "retrying"),
    *("falling_back", "looping", "delegating", "private", "summarising", "summarising_prompts"),
    *("sequence", "group_chat", "reviewed"),
]
YES, NO = {"approved": True}, {"approved": False}
# The middleware of these agents reads whole responses.
without_streaming = pytest.mark.parametrize("stream", [False], ids=["messages"])


def texts(record):
    return [outcome.text for outcome in record.outcomes]


def look_up(word):
    return Call("look_up", {"word": word})


def test_parallel_tools_state_and_approvals(compare):
    calls = [Call("add_to_cart", {"fruit": fruit, "count": 2}) for fruit in ("fig", "pear")]
    replies = [
        [Think("Two kinds."), "Adding.", *calls, Usage(100, 20, cache_write=60)],
        [Think("Now pay."), Call("pay", {"amount": 9}), Usage(150, 5, cache_read=60)],
        [Call("pay", {"amount": 5})],
        ["It is ", "paid."],
        ["Goodbye."],
    ]
    record = compare("shop", ["Figs and pears.", NO, YES, "Thanks."], replies, state={"cart_fig": 1})
    assert texts(record) == ["Adding.", "", "It is paid.", "Goodbye."]
    assert (record.outcomes[0].state, len(record.tools)) == ({"cart_fig": 3, "cart_pear": 2}, 3)


def test_approval_middleware(compare):
    replies = [
        ["Paying.", Call("pay", {"amount": 1}), look_up("a"), Call("pay", {"amount": 2})],
        ["Done."],
        ["Bye."],
    ]
    record = compare("one_by_one", ["Pay.", YES, NO, "Thanks."], replies)
    assert record.tools == [["look_up", {"word": "a"}], ["pay", {"amount": 1}]]


def test_calls_that_fail(compare):
    replies = [[look_up("error"), Call("unknown"), Call("look_up", {"wrong": 1})], ["Sorry."], ["Bye."]]
    assert texts(compare("plain", ["Go.", "Thanks."], replies)) == ["Sorry.", "Bye."]


def test_structured_output(compare):
    assert compare("judge", ["Rate it."], [Output({"score": 9})]).outcomes[0].output == {"score": 9}


@without_streaming
@pytest.mark.parametrize("name", ["masking", "masking_client"])
def test_chat_middleware_that_masks_each_step(compare, name):
    replies = [["Card 4111", " 1111?", look_up("a")], ["Card 4111", " 1111."], [look_up("stop")], ["Bye."]]
    assert texts(compare(name, ["Go.", "Stop."], replies))[0] == "Card ****?\n\nCard ****."


def test_agent_middleware_that_rewrites_and_refuses(compare):
    record = compare("guarded", ["One.", "Two.", "Three."], [["fi", "ne"], ["again"], ["forbidden"]])
    assert texts(record) == ["FINE", "AGAIN", ""]


@without_streaming
@pytest.mark.parametrize("name", ["retrying", "falling_back", "looping"])
def test_a_discarded_attempt_is_counted_and_not_said(compare, name):
    replies = [["It is 41.", Usage(10, 1)], ["It is 42.", Usage(20, 2)], ["Bye."]]
    first, _ = compare(name, ["Ask.", "Thanks."], replies).outcomes
    assert (first.text, first.usage) == ("It is 42.", (30, 3))


@without_streaming
def test_a_fallback_to_another_model(compare):
    record = compare("falling_back", ["Ask."], [HttpError(404), ["Here."]])
    assert [request["body"]["model"] for request in record.requests] == ["gpt-4.1", "gpt-4o"]


def test_a_sub_agents_reply_is_a_result_and_not_speech(compare):
    replies = [[Call("clerk", {"task": "Look."})], [look_up("a")], ["Inner."], ["Outer."]]
    assert texts(compare("delegating", ["Go."], replies)) == ["Outer."]


def test_a_context_providers_private_call(compare):
    replies = [[look_up("a")], ["figs"], ["One."], ["pears"], ["Two."]]
    assert texts(compare("private", ["A.", "B."], replies)) == ["One.", "Two."]


@pytest.mark.parametrize("name", ["summarising", "summarising_prompts"])
def test_summaries(compare, name):
    def reply(request):
        return [f"Reply to {request.text}" if len(request.text) < 5 else "A summary."]

    record = compare(name, ["A.", "B.", "C.", "D."], reply)
    assert texts(record) == [f"Reply to {letter}." for letter in "ABCD"]
    assert "A summary." in str(record.requests[-1]) + str(record.requests[-2])


def test_a_sequence_of_agents_over_two_turns(compare):
    replies = [[look_up("a")], ["Draft."], ["Final."], ["Second draft."], ["Second final."]]
    assert texts(compare("sequence", ["Write.", "Again."], replies)) == ["Final.", "Second final."]


def test_a_group_chat_with_an_agent_in_the_chair(compare):
    def choice(speaker):
        ending = None if speaker else "Agreed."
        return Output(
            {"terminate": not speaker, "reason": "so", "next_speaker": speaker, "final_message": ending}
        )

    replies = [choice("first"), ["Tea."], choice("second"), ["Yes."], choice(None)]
    assert texts(compare("group_chat", ["Decide."], replies)) == ["Agreed."]


def test_a_functional_workflow_that_asks(compare):
    record = compare(
        "reviewed", ["Figs.", {"note": "Good."}, "Pears."], [[look_up("a")], ["Draft."], ["Other."]]
    )
    assert texts(record) == ["", "Draft. Good.", ""]
