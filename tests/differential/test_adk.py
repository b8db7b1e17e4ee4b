"""An ADK agent behaves as it does under ADK's own runner."""

from tests.providers import Call, Fail, HttpError, Output, Think, Usage

AGENTS = "tests.differential.adk_agents"
NAMES = [
    *("on_claude", "stateful", "guarded", "plugged", "judge", "fallback"),
    *("rescue", "team", "refine", "graph", "compacting"),
]
FIG = Call("add", {"fruit": "fig"})


def texts(record):
    return [outcome.text for outcome in record.outcomes]


def test_parallel_tools_reasoning_and_approvals(compare):
    pay = Call("pay", {"dollars": 5})
    replies = [
        [Think("Two kinds."), FIG, Call("add", {"fruit": "pear"}), Usage(100, 20, cache_write=60)],
        [Think("Now pay."), "Paying.", pay],
        ["Paid."],
        [pay],
        ["Not paid."],
    ]
    turns = ["Figs and pears.", {"approved": True}, "Again.", {"approved": False}]
    record = compare("on_claude", turns, replies, state={"fig": 1})
    assert (texts(record), len(record.tools)) == (["Paying.", "Paid.", "", "Not paid."], 3)


def test_the_session_service_shows_only_committed_state(compare):
    record = compare("stateful", ["Hello.", "Again."], ["One.", "Two."])
    assert ["callback", {"live": 1, "stored": {}, "events": 1}] in record.tools


def test_guardrails_and_their_private_model_calls(compare):
    replies = ["safe", Call("add", {"fruit": "FIG"}), "safe", ["Your code is 12", "34."], "unsafe"]
    record = compare("guarded", ["A fig.", "A bomb."], replies)
    assert texts(record) == ["Your code is ****.\n\nAnything else?", "I cannot help.\n\nAnything else?"]


def test_plugins_rewrite_the_message_and_retry_a_tool(compare):
    record = compare(
        "plugged", ["A fig.", "Thanks."], [Call("add", {"fruit": "stone"}), FIG, "Done.", "Bye."]
    )
    assert record.outcomes[-1].state == {"fig": 1}


def test_structured_output(compare):
    assert compare("judge", ["Rate it."], [Output({"score": 9})]).outcomes[0].output == {"score": 9}


def test_an_output_that_its_schema_refuses_is_never_sent(sides):
    (outcome,) = sides.compare("judge", ["Rate it."], [Output({"score": "high"})], stream=False).outcomes
    assert (outcome.status, outcome.text) == ("failed", "")


def test_a_fallback_model_and_an_error_callback(compare):
    replies = [HttpError(503), ["From Claude.", Usage(7, 3)], ["Half", Fail(400), Usage(0, 0)]]
    record = compare("fallback", ["One.", "Two."], replies)
    assert (texts(record), record.outcomes[0].usage) == (["From Claude.", "Try later."], (7, 3))


def test_a_custom_agent_turns_to_another_after_a_failure(compare):
    record = compare("rescue", ["Go."], [["Half", Fail(400), Usage(0, 0)], "Whole."])
    assert (texts(record), record.outcomes[0].state) == (["Whole."], {"by": "second"})


def test_an_agent_as_a_tool_and_a_transfer(compare):
    transfer = Call("transfer_to_agent", {"agent_name": "expert"})
    replies = [Call("clerk", {"request": "A fig."}), FIG, "Private.", transfer, "Here.", "Still here."]
    assert texts(compare("team", ["Go.", "Who?"], replies)) == ["Here.", "Still here."]


def test_a_sequence_with_a_loop(compare):
    assert texts(compare("refine", ["Write."], ["Draft.", "Weak.", Call("exit_loop")])) == ["Draft.\n\nWeak."]


def test_a_workflow(compare):
    record = compare("graph", ["Go.", "Again."], [FIG, "Three short words.", "Two more."])
    assert [outcome.output for outcome in record.outcomes] == [{"words": 3}, {"words": 2}]


def test_summarisation(compare):
    record = compare("compacting", ["One.", "Two.", "Three."], ["1", "2", "They counted.", "3"])
    assert texts(record) == ["1", "2", "3"]
    assert "They counted." in str(record.requests[-1])
