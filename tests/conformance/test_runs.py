"""What an ordinary run gives."""

import json

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from tests.conformance.script import script
from tests.conformance.storage import TURNS, check_linear_growth
from tests.conformance.talk import (
    FAILED,
    NOT_RUN,
    SUCCEEDED,
    UNKNOWN,
    call,
    custom,
    last_prompt,
    lines,
    outcomes,
    reports,
    results,
    said,
)
from tests.harness import answer, decline
from tests.providers import PNG

needs = pytest.mark.needs
PICK = pb.ClientTool(
    name="pick",
    description="Lets the user pick a colour.",
    parameters_json='{"type": "object", "properties": {"hint": {"type": "string"}}}',
)


def test_text_streams_before_the_model_is_done(talk):
    stream = talk.start(script([["say", "one "], ["say", "två 🙂"], ["hang"]]))
    stream.until(lambda _: stream.text == "one två 🙂")
    assert [delta.text for delta in stream.of("text_delta")] == ["one ", "två 🙂"]
    assert talk.cancel().stopped


def test_an_answer_is_stored_once_and_reaches_the_next_prompt(talk):
    text = script([["say", "one "], ["say", "two"]])
    assert talk.run(text).text == "one two"
    assert [(message.role, message.text) for message in talk.messages()] == [
        (pb.ROLE_USER, text),
        (pb.ROLE_ASSISTANT, "one two"),
    ]
    assert talk.next_prompt() == [["user", text], ["assistant", "one two"], ["user", "next"]]


def test_sessions_that_run_at_once_stay_apart(new_talk):
    talks = [new_talk() for _ in range(8)]
    texts = [
        script([call("echo", text=talk.session, seconds=0.05)], [["say", talk.session]]) for talk in talks
    ]
    streams = [talk.start(text) for talk, text in zip(talks, texts, strict=True)]
    for talk, text, stream in zip(talks, texts, streams, strict=True):
        assert stream.finish().status == pb.RUN_STATUS_COMPLETED
        prompt = talk.next_prompt()
        assert (said(prompt, "user"), said(prompt)) == ([text, "next"], [talk.session])


@needs("reasoning")
def test_reasoning_is_a_message_of_its_own(talk):
    stream = talk.run(script([["think", "let me "], ["think", "see"], ["say", "yes"]]))
    assert [(delta.text, delta.reasoning) for delta in stream.of("text_delta")] == [
        ("let me ", True),
        ("see", True),
        ("yes", False),
    ]
    assert [(message.role, message.text) for message in talk.messages()[1:]] == [
        (pb.ROLE_REASONING, "let me see"),
        (pb.ROLE_ASSISTANT, "yes"),
    ]


@needs("files")
def test_a_file_reaches_the_model_in_this_turn_and_later_ones(talk):
    stream = talk.run("look", files=[pb.File(name="dot.png", media_type="image/png", data=PNG)])
    entry = ["file", "image/png", PNG.hex()]
    assert last_prompt(stream).count(entry) == 1
    assert talk.fork().next_prompt().count(entry) == 1
    assert talk.next_prompt().count(entry) == 1


def test_a_call_and_its_result_are_stored_in_order(talk, path):
    stream = talk.run(script([["say", "first"], call("note", path=path, line="a")], [["say", "then"]]))
    (made,), (result,) = stream.of("tool_call"), stream.of("tool_result")
    assert (made.name, json.loads(made.args_json)) == ("note", {"path": path, "line": "a"})
    assert (result.tool_call_id, result.outcome) == (made.tool_call_id, SUCCEEDED)
    assert "noted a" in result.result_json
    assert (lines(path), stream.run.usage.tool_calls) == (["a"], 1)
    assert [(message.role, message.text, len(message.tool_calls)) for message in talk.messages()[1:]] == [
        (pb.ROLE_ASSISTANT, "first", 1),
        (pb.ROLE_TOOL, "", 0),
        (pb.ROLE_ASSISTANT, "then", 0),
    ]
    assert [entry[0] for entry in talk.next_prompt()[1:-1]] == ["assistant", "call", "result", "assistant"]


def test_a_tool_that_raises_is_failed(talk):
    stream = talk.run(script([call("explode", text="boom")]), expect=None)
    assert outcomes(stream) == {"explode": FAILED}
    assert len(results(talk.next_prompt())) == 1


def test_a_call_over_the_budget_never_starts(talk, path):
    text = script(*([call("note", path=path, line=line)] for line in "abc"))
    stream = talk.run(text, pb.RUN_STATUS_CANCELLED, limits=api.Limits(max_tool_calls=2))
    assert (stream.run.stop.cause, lines(path)) == (pb.STOP_CAUSE_BUDGET, ["a", "b"])
    first, second, *_ = results(talk.next_prompt())
    assert "noted a" in first and "noted b" in second


@needs("usage")
def test_usage_adds_up_over_a_run_and_starts_again_in_the_next(talk):
    text = script([call("echo", text="a", seconds=0), ["usage", 10, 2]], [["say", "b"], ["usage", 30, 5]])
    for _ in range(2):
        usage = talk.run(text).run.usage
        assert (usage.input_tokens, usage.output_tokens) == (40, 7)


@needs("usage")
def test_the_token_budget_stops_a_run_between_model_calls(talk, path):
    text = script([call("note", path=path, line="a"), ["usage", 90, 20]], [["hang"]])
    stream = talk.run(text, pb.RUN_STATUS_CANCELLED, limits=api.Limits(max_tokens=100))
    assert stream.run.stop.cause == pb.STOP_CAUSE_BUDGET
    talk.next_prompt()


@needs("sub_agents", "usage")
def test_a_sub_agents_calls_and_usage_count(talk, path):
    inner = script([call("note", path=path, line="a"), ["usage", 5, 1]], [["say", "inner"], ["usage", 7, 2]])
    stream = talk.run(script([call("helper", request=inner), ["usage", 100, 10]], [["say", "outer"]]))
    assert outcomes(stream) == {"helper": SUCCEEDED, "note": SUCCEEDED}
    assert (stream.run.usage.input_tokens, stream.run.usage.output_tokens) == (112, 13)
    (result,) = results(talk.next_prompt())
    assert "inner" in result


@needs("sub_agents")
def test_cancel_reaches_a_sub_agents_tool(talk, path):
    stream = talk.start(script([call("helper", request=script([call("hang", path=path)]))]))
    stream.until(custom("hanging"))
    assert talk.cancel().run.stop.method == pb.STOP_METHOD_COOPERATIVE
    stream.finish()
    assert outcomes(stream) == {"helper": UNKNOWN, "hang": UNKNOWN}
    assert len(results(talk.next_prompt())) == 1


@needs("structured_output")
def test_structured_output_is_the_runs_output(talk):
    for score in 1, 2:
        verdict = {"answer": "yes", "score": score}
        stream = talk.run(script([["output", verdict]]), agent="typed")
        assert json.loads(stream.run.output_json) == verdict
        last_prompt(stream)


@needs("state")
def test_state_goes_both_ways_between_the_caller_and_the_agent(talk):
    stream = talk.run(script([call("recall", key="plan")]), state_json='{"plan": "free"}')
    assert "found free" in results(last_prompt(stream))[-1]
    talk.run(script([call("remember", key="plan", value="pro")]))
    assert talk.state()["plan"] == "pro"
    assert "found pro" in results(last_prompt(talk.run(script([call("recall", key="plan")]))))[-1]


@needs("client_tools")
def test_the_caller_runs_a_client_tool(talk, path):
    text = script([call("pick", hint="warm"), call("note", path=path, line="a")], [["say", "done"]])
    stream = talk.run(text, pb.RUN_STATUS_INPUT_REQUIRED, tools=[PICK])
    assert "pick" in reports(stream)[0]["tools"]
    (interrupt,) = stream.run.interrupts
    assert (interrupt.reason, interrupt.tool_call.name) == ("runcontrol:client_tool", "pick")
    assert json.loads(interrupt.tool_call.args_json) == {"hint": "warm"}
    stream = talk.run(resume=[answer(interrupt, {"colour": "crimson"})], tools=[PICK])
    assert (stream.text, lines(path)) == ("done", ["a"])
    for prompt in last_prompt(stream), talk.next_prompt():
        picked, noted = results(prompt)
        assert "crimson" in picked and "noted a" in noted
    assert "pick" not in reports(talk.run("without"))[0]["tools"]


@needs("client_tools")
def test_a_cancelled_client_tool_gets_a_result(talk):
    first, second = talk.ask(script([call("pick", hint="a"), call("pick", hint="b")]), tools=[PICK])
    stream = talk.run(resume=[answer(first, "crimson"), decline(second)], tools=[PICK])
    assert sorted(result.outcome for result in stream.of("tool_result")) == [SUCCEEDED, NOT_RUN]
    assert sorted("crimson" in result for result in results(talk.next_prompt())) == [False, True]


@pytest.mark.timeout(180 + TURNS)
def test_ten_times_the_turns_take_at_most_twelve_times_the_bytes(talk, server):
    check_linear_growth(talk, server)
    assert len(said(talk.next_prompt(), "user")) == TURNS + 1
