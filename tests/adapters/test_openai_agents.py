"""What the conformance suite does not cover of the OpenAI Agents SDK."""

import json
import os
import re
import signal
from dataclasses import make_dataclass
from pathlib import Path

import psutil
import pytest

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.adapters.openai_agents.state import ContextType
from runcontrol_server.agent import AgentError
from runcontrol_server.testing import Server
from tests.adapters.responses_server import HANG, check_keeps_an_image, function_call, message
from tests.conformance.script import script
from tests.conformance.talk import (
    FAILED,
    NOT_RUN,
    SUCCEEDED,
    Talk,
    call,
    custom,
    last_prompt,
    lines,
    outcomes,
    results,
    said,
)
from tests.harness import NO, ROOT, YES, Api, answer, eventually, refused

AGENTS = Path(__file__).with_name("openai_agents_agents.py")


@pytest.fixture(scope="module")
def talk_to(provider):
    names = "desk direct connected real forced travel airline configured"
    targets = [f"{AGENTS}:{name}" for name in names.split()]
    env = {**provider.env, "OPENAI_AGENTS_DISABLE_TRACING": "1"}
    with Server(*targets, f"example={ROOT}/examples/openai_support.py:agent", env=env) as server:
        yield lambda agent: Talk(Api(server.address, agent))


@pytest.fixture
def desk(talk_to):
    return talk_to("desk")


def authors(stream):
    return [it.author for it in stream.of("text_delta") if it.author]


def test_cancel_closes_the_real_clients_stream(talk_to, provider):
    talk = talk_to("real")
    provider.will_reply(HANG, [message("hello")])
    talk.start("first").until("text_delta")
    assert talk.cancel().run.stop.method == pb.STOP_METHOD_COOPERATIVE
    assert provider.closed.wait(30)
    usage = talk.run("second").run.usage
    assert [it["content"] for it in provider.requests[-1]["input"]] == ["first", "half", "second"]
    assert usage.cost_usd == pytest.approx(0.0035)


def test_a_resumed_step_keeps_its_order_and_shows_the_edit(talk_to, provider, path):
    talk = talk_to("real")
    reasoning = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "opaque"}
    calls = [function_call("guarded", path=path, line="a"), function_call("note", path=path, line="free")]
    provider.will_reply([reasoning, *calls], [message("done")])
    (interrupt,) = talk.ask("go")
    talk.run(resume=[answer(interrupt, {**YES, "editedArgs": {"path": path, "line": "b"}})])
    _, thought, gated, free, *outputs = provider.requests[-1]["input"]
    assert (thought, json.loads(gated["arguments"])["line"], free["name"]) == (reasoning, "b", "note")
    assert [it["output"] for it in outputs] == ["noted free", "guarded b"]


def test_a_finished_tools_image_is_still_an_image_after_a_cancel(talk_to, provider, path):
    check_keeps_an_image(talk_to("real"), provider, path)


def test_an_attribute_of_the_context_is_refused_rather_than_lost(desk):
    assert outcomes(desk.run(script([call("seat")]))) == {"seat": FAILED}


def test_a_dataclass_contexts_plain_fields_last_until_rewound_and_no_caller_sets_them(talk_to):
    talk = talk_to("travel")

    def book(day, **fields):
        request = script([call("booker", request=script([call("book", day=day)]))])
        asked = talk.run(request, pb.RUN_STATUS_INPUT_REQUIRED, user_id="ada", **fields)
        booked = talk.run(resume=[answer(*asked.run.interrupts, YES)])
        return asked.run_id, json.loads(booked.of("tool_result")[0].result_json)

    book(1)
    assert talk.state() == {}
    second, result = book(2, state_json='{"user_id": "eve", "days": []}')
    assert result == "ada [1, 2] False"
    talk.rewind(before_run_id=second)
    assert book(3)[1] == "ada [1, 3] False"


def test_a_pydantic_context_keeps_what_finished_before_a_cancel(talk_to, provider, path):
    talk = talk_to("airline")
    calls = [function_call("rename", name="Bo"), function_call("hang", path=path)]
    provider.will_reply([function_call("transfer_to_seating")], calls, [message("done")])
    stream = talk.start("hi")
    stream.until("tool_result")
    stream.until("tool_result")
    talk.cancel()
    talk.run("again")
    assert [it["instructions"] for it in provider.requests[-2:]] == ["Ada on 7", "Bo on 7"]


@pytest.mark.parametrize("kind", [psutil.Process, make_dataclass("Needy", [("account", int)])])
def test_a_context_that_cannot_be_built_is_refused_at_the_start(kind):
    with pytest.raises(AgentError, match=r"host\(agent, context="):
        ContextType(kind)


def test_host_supplies_a_context_and_a_config_which_holds_through_a_pause(talk_to, provider, path):
    talk = talk_to("configured")
    provider.will_reply([function_call("guarded", path=path, line="a")], [message("done")])
    asked = talk.run("go", pb.RUN_STATUS_INPUT_REQUIRED, user_id="ada")
    resumed = talk.run(resume=[answer(*asked.run.interrupts, YES)])
    assert (resumed.text, lines(path), talk.state()) == ("done", ["a"], {})
    assert [len(it.of("custom")) for it in (asked, resumed)] == [1, 0]
    assert {(it["model"], it["instructions"]) for it in provider.requests[-2:]} == {("gpt-4o", "ADA ON NONE")}


@pytest.mark.parametrize("approved", [True, False])
def test_a_shell_call_waits_for_approval(talk_to, provider, approved):
    talk = talk_to("real")
    shell = {"type": "shell_call", "id": "sh", "call_id": "sh", "status": "completed"}
    provider.will_reply([{**shell, "action": {"commands": ["ls"]}}], [message("done")])
    (interrupt,) = talk.ask("go")
    edit = answer(interrupt, {**YES, "editedArgs": {}})
    assert refused(talk.start, resume=[edit]).reason == "RESUME_PAYLOAD_INVALID"
    stream = talk.run(resume=[answer(interrupt, {"approved": approved})])
    assert [it.outcome for it in stream.of("tool_result")] == [SUCCEEDED if approved else NOT_RUN]
    *_, output = provider.requests[-1]["input"]
    assert (output["type"], "ran ls" in json.dumps(output)) == ("shell_call_output", approved)


def test_the_providers_own_tools_are_approved_and_stored(talk_to, provider):
    talk = talk_to("real")
    wiki = {"name": "ask", "arguments": "{}", "server_label": "wiki"}
    search = {"type": "web_search_call", "id": "ws", "status": "completed", "action": {"type": "search"}}
    provider.will_reply(
        [search, {"type": "mcp_approval_request", "id": "ar", **wiki}],
        [
            {"type": "mcp_call", "id": "mc", "approval_request_id": "ar", "output": "42", **wiki},
            message("42"),
        ],
    )
    stream = talk.run("go", pb.RUN_STATUS_INPUT_REQUIRED)
    assert outcomes(stream) == {"web_search": SUCCEEDED}
    assert outcomes(talk.run(resume=[answer(*stream.run.interrupts, YES)])) == {"ask": SUCCEEDED}
    approval = {"type": "mcp_approval_response", "approval_request_id": "ar", "approve": True}
    assert provider.requests[-1]["input"][-1] == approval


def test_a_forced_call_that_is_denied_is_not_forced_again(talk_to, provider, path):
    talk = talk_to("forced")
    provider.will_reply([function_call("guarded", path=path, line="a")], [message("fine")])
    talk.run(resume=[answer(*talk.ask("go"), NO)])
    assert [it.get("tool_choice") for it in provider.requests[-2:]] == ["required", None]


def test_a_handoff_lasts_until_it_is_rewound(desk):
    stream = desk.run(script([["say", "wait"], call("transfer_to_clerk")], [["say", "hello"]]))
    assert (authors(stream), outcomes(stream)) == (["desk", "clerk"], {"transfer_to_clerk": SUCCEEDED})
    assert authors(desk.fork().run("again")) == ["clerk"]
    assert "polite" in desk.run("rude", pb.RUN_STATUS_FAILED).run.failure.message
    desk.rewind(before_run_id=stream.run_id)
    assert authors(desk.run("again")) == ["desk"]


def test_what_a_handoff_filters_out_stays_out(talk_to):
    desk = talk_to("desk")
    desk.run(script([call("echo", text="private", seconds=0)]))
    # With its call filtered out, the vault's model makes the call again, which fails.
    stream = desk.run(script([call("transfer_to_vault")]), expect=None)
    assert results(last_prompt(stream)) == []
    later = desk.run("next")
    assert authors(later) == ["vault"]
    assert "echoed private" not in json.dumps(last_prompt(later))


def test_a_handoff_beside_a_gated_call_happens_on_resume(desk, path):
    (interrupt,) = desk.ask(script([call("guarded", path=path, line="a"), call("transfer_to_clerk")]))
    stream = desk.run(resume=[answer(interrupt, YES)])
    assert (authors(stream), len(results(desk.next_prompt())), lines(path)) == (["clerk"], 2, ["a"])


@pytest.mark.parametrize("helper", ["clerk", "streamer"])
def test_an_agent_that_is_a_tool_goes_on_from_its_own_approvals(desk, path, helper):
    steps = [call("note", path=path, line="before")], *([call("guarded", path=path, line=it)] for it in "ab")
    (interrupt,) = desk.ask(script([call(helper, request=script(*steps, [["say", "inner"]]))]))
    if helper == "clerk":
        (interrupt,) = desk.ask("", resume=[answer(interrupt, YES)])
    assert interrupt.tool_call.author == helper
    edit = {**YES, "editedArgs": {"path": path, "line": "edited"}}
    (second,) = desk.ask("", resume=[answer(interrupt, edit)])
    stream = desk.run(resume=[answer(second, NO)])
    assert (authors(stream), lines(path)) == ([helper, "desk"], ["before", "edited"])
    assert results(desk.next_prompt()) == ['"inner"']


def test_guardrails_keep_refused_text_out_of_the_history(desk):
    assert "polite" in desk.run("rude", pb.RUN_STATUS_FAILED).run.failure.message
    text = script([["say", "a secret"]])
    assert "discreet" in desk.run(text, pb.RUN_STATUS_FAILED).run.failure.message
    assert [it.text for it in desk.messages() if it.role == pb.ROLE_ASSISTANT] == [""]
    assert desk.next_prompt() == [["user", text], ["user", "next"]]


def test_an_answer_that_a_guardrail_raises_at_is_withdrawn(desk):
    desk.run(script([["say", "unchecked"]]), pb.RUN_STATUS_FAILED)
    assert said(desk.next_prompt()) == []


def test_a_message_that_a_blocking_guardrail_was_checking_never_reaches_the_model(desk):
    desk.start("hang").until(custom("hanging"))
    desk.cancel()
    assert desk.next_prompt() == [["user", "next"]]


def test_an_agent_in_a_guardrail_is_counted_and_not_shown(desk):
    stream = desk.run(script([["say", "judge me"], ["usage", 10, 1]]))
    assert (stream.text, stream.run.usage.input_tokens) == ("judge me", 17)


def test_handled_errors_and_timeouts_are_failed_and_the_agents_hooks_run(desk):
    stream = desk.run(script([call("breaks"), call("slow")]))
    assert outcomes(stream) == {"breaks": FAILED, "slow": FAILED}
    broke, timed_out = results(last_prompt(stream))
    assert "custom failure" in broke and "timed out" in timed_out
    assert sum(it.name == "own hook" for it in stream.of("custom")) == 2


def test_a_tool_guardrail_still_applies_to_an_approved_call(desk, path):
    (interrupt,) = desk.ask(script([call("barred", path=path, line="a")]))
    (result,) = desk.run(resume=[answer(interrupt, YES)]).of("tool_result")
    assert (result.outcome, result.result_json, lines(path)) == (NOT_RUN, '"not allowed"', [])


def test_a_tools_result_can_be_the_answer(talk_to, path):
    talk = talk_to("direct")
    (interrupt,) = talk.ask(script([call("guarded", path=path, line="a")]))
    assert talk.run(resume=[answer(interrupt, YES)]).text == "guarded a"
    assert results(talk.next_prompt()) == ['"guarded a"']


@pytest.mark.parametrize("media_type", ["text/plain", "application/json", "application/x-yaml"])
def test_text_files_and_data_reach_the_model_as_text(desk, media_type):
    file = pb.File(name="a.txt", media_type=media_type, data="inside".encode("utf-8-sig"))
    prompt = last_prompt(desk.run("read", files=[file], data_json='{"n":1}'))
    assert said(prompt, "user") == ['read\n\n{"n": 1}', "a.txt:\ninside"]


def test_runs_share_an_mcp_server_which_outlives_a_cancel_and_is_restarted(talk_to):
    def pid(talk):
        (result,) = talk.run(script([call("pid", seconds=0)])).of("tool_result")
        return int(re.search(r"pid (\d+)", result.result_json)[1])

    starter, other = talk_to("connected"), talk_to("connected")
    starter.start(script([call("pid", seconds=600)])).until("tool_call")
    first = pid(other)
    assert starter.cancel().run.stop.method == pb.STOP_METHOD_COOPERATIVE
    assert pid(other) == pid(starter) == first
    os.kill(first, signal.SIGKILL)
    eventually(lambda: not psutil.pid_exists(first))
    other.run("finds it gone", expect=None)
    assert pid(other) != first


def test_the_example_hands_off_and_asks(talk_to):
    talk = talk_to("example")
    (interrupt,) = talk.ask("refund order 17")
    assert (interrupt.tool_call.name, interrupt.tool_call.author) == ("refund", "billing")
    assert "Refunded order 17" in talk.run(resume=[answer(interrupt, YES)]).text


def test_cancel_kills_a_tools_child_process(desk):
    """It comes last, since it has the worker replaced."""
    child = int(desk.start(script([call("pipes")])).until(custom("child")).custom.value_json)
    desk.cancel()
    eventually(lambda: not psutil.pid_exists(child))
