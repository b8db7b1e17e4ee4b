"""A Pydantic AI agent's tool calls and interrupts."""

import json

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from tests.conformance.script import script
from tests.conformance.talk import (
    FAILED,
    SUCCEEDED,
    call,
    has,
    last_prompt,
    lines,
    outcomes,
    results,
    until_all,
)
from tests.harness import NO, YES, answer
from tests.providers import Call, Incomplete


def test_a_wrapped_agent_with_an_output_validator_can_pause(talk_to, path):
    talk = talk_to("validated")
    stream = talk.run(resume=[answer(*talk.ask(script([call("guarded", path=path, line="a")])), YES)])
    assert (stream.text, stream.run.output_json, lines(path)) == ("OK", '"OK"', ["a"])


@pytest.mark.parametrize("streaming", [api.STREAMING_TOKENS, api.STREAMING_MESSAGES])
def test_a_tool_asks_for_approval_itself_and_emits_an_event(talk_to, path, streaming):
    talk = talk_to("dynamic")
    (interrupt,) = talk.ask(script([call("pay", path=path, amount=1), call("pay", path=path, amount=99)]))
    assert (json.loads(interrupt.metadata_json), lines(path)) == ({"why": "large"}, ["1"])
    stream = talk.run(resume=[answer(interrupt, YES)], streaming=streaming)
    assert [(event.name, event.value_json) for event in stream.of("custom")] == [("progress", '{"done":99}')]
    assert (results(talk.next_prompt()), lines(path)) == (['"noted 1"', '"noted 99"'], ["1", "99"])


def test_the_model_is_told_why_a_call_was_denied(talk_to, path):
    talk = talk_to("on_chat")
    (interrupt,) = talk.ask(script([call("guarded", path=path, line="a")]))
    stream = talk.run(resume=[answer(interrupt, {**NO, "reason": "over budget"})])
    assert "over budget" in results(last_prompt(stream))[0]


def test_calls_with_the_same_id_are_each_asked_about(talk_to, player, path):
    talk = talk_to("on_chat")
    a, b, c = (Call("guarded", {"path": path, "line": line}, "call_0") for line in "abc")
    with player.script([[a, b], [c], "Done."]):
        first, second = talk.ask("Write.")
        (third,) = talk.ask("", resume=[answer(first, NO), answer(second, YES)])
        talk.run(resume=[answer(third, YES)])
    assert (lines(path), results(talk.next_prompt())[1:]) == (["b", "c"], ['"guarded b"', '"guarded c"'])


@pytest.mark.parametrize("provider", ["anthropic", "chat", "responses"])
def test_a_call_whose_arguments_were_cut_short_is_not_offered_for_approval(talk_to, player, provider):
    talk = talk_to(f"on_{provider}")
    with player.script([[Call("guarded", '{"path": "a", "line": "pay 10'), Incomplete()], "Sorry."]):
        stream = talk.run("Write.", expect=None)
    assert (list(stream.run.interrupts), stream.of("tool_call")) == ([], [])
    talk.next_prompt()


def test_the_caller_gives_the_result_of_a_deferred_call(talk_to):
    talk = talk_to("dynamic")
    talk.run(resume=[answer(*talk.ask(script([call("later")])), "at last")])
    assert results(talk.next_prompt()) == ['"at last"']


def test_a_client_tool_cannot_take_the_name_of_the_agents_own(talk_to):
    stream = talk_to("dynamic").run("hi", pb.RUN_STATUS_FAILED, tools=[pb.ClientTool(name="pay")])
    assert stream.run.failure.message == "The client tool 'pay' has the name of another tool"


def test_a_retry_is_a_failed_call_that_the_model_reads(talk_to):
    stream = talk_to("dynamic").run(script([call("picky")]))
    assert outcomes(stream) == {"picky": FAILED}
    assert "Try another way." in stream.of("tool_result")[0].result_json
    assert "Try another way." in results(last_prompt(stream))[0]


def test_an_output_function_is_a_call(talk_to, path):
    talk = talk_to("finishing")
    stream = talk.run(script([call("final_result_picky")], [call("final_result_note", path=path, line="a")]))
    assert (outcomes(stream)["final_result_picky"], stream.run.output_json) == (FAILED, '"noted a"')
    until_all(talk.start(script([call("final_result_hang", path=path)])), has("hanging"))
    talk.cancel()
    assert "may or may not" in results(talk.next_prompt())[-1]
    assert len(talk.rewind(before_run_id=stream.run_id).effects) == 3


@pytest.mark.parametrize("tool", ["delegate", "delegate_and_ignore"])
def test_a_sub_agents_approval_that_nobody_would_see_fails_the_run(talk_to, path, tool):
    talk = talk_to("delegating")
    inner = script([call("guarded", path=path, line="a")])
    failure = talk.run(script([call(tool, request=inner)]), pb.RUN_STATUS_FAILED).run.failure
    assert f"The agent inside the tool {tool!r} needs an approval" in failure.message
    assert (len(results(talk.next_prompt())), lines(path)) == (1, [])


def test_a_tool_passes_its_sub_agents_approval_on(talk_to, path):
    talk = talk_to("delegating")
    (interrupt,) = talk.ask(
        script([call("delegate_and_ask", request=script([call("guarded", path=path, line="a")]))])
    )
    assert lines(path) == []
    stream = talk.run(resume=[answer(interrupt, YES)])
    assert (outcomes(stream), lines(path)) == ({"delegate_and_ask": SUCCEEDED, "guarded": SUCCEEDED}, ["a"])
