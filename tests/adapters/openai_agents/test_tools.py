"""An OpenAI agent's tools and approvals."""

import json

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from tests.adapters.mcp_tests import McpTests
from tests.conformance.script import script
from tests.conformance.talk import (
    FAILED,
    NOT_RUN,
    SUCCEEDED,
    call,
    last_prompt,
    lines,
    outcomes,
    results,
)
from tests.harness import NO, YES, answer, refused
from tests.providers import Call


def prompt_items(stream):
    return json.loads(stream.of("custom")[-1].value_json)


@pytest.mark.parametrize("approved", [True, False])
def test_a_shell_call_waits_for_approval(talk_to, approved):
    talk = talk_to("equipped")
    shell = {"type": "shell_call", "id": "sh", "call_id": "sh", "status": "completed"}
    (interrupt,) = talk.ask(json.dumps([[{**shell, "action": {"commands": ["ls"]}}]]))
    edit = answer(interrupt, {**YES, "editedArgs": {}})
    assert refused(talk.start, resume=[edit]).reason == "RESUME_PAYLOAD_INVALID"
    stream = talk.run(resume=[answer(interrupt, {"approved": approved})])
    assert [result.outcome for result in stream.of("tool_result")] == [SUCCEEDED if approved else NOT_RUN]
    *_, output = prompt_items(stream)
    assert (output["type"], "ran ls" in json.dumps(output)) == ("shell_call_output", approved)


def test_the_providers_own_tools_are_approved_and_stored(talk_to):
    talk = talk_to("equipped")
    wiki = {"name": "ask", "arguments": "{}", "server_label": "wiki"}
    search = {"type": "web_search_call", "id": "ws", "status": "completed", "action": {"type": "search"}}
    replies = [
        [search, {"type": "mcp_approval_request", "id": "ar", **wiki}],
        [{"type": "mcp_call", "id": "mc", "approval_request_id": "ar", "output": "42", **wiki}],
    ]
    asked = talk.run(json.dumps(replies), pb.RUN_STATUS_INPUT_REQUIRED)
    resumed = talk.run(resume=[answer(*asked.run.interrupts, YES)])
    assert (outcomes(asked), outcomes(resumed)) == ({"web_search": SUCCEEDED}, {"ask": SUCCEEDED})
    assert {"type": "mcp_approval_response", "approval_request_id": "ar", "approve": True} in prompt_items(
        resumed
    )


def test_a_forced_call_that_is_denied_is_not_forced_again_and_the_model_is_told_why(talk_to, player, path):
    talk = talk_to("forced")
    with player.script([Call("guarded", {"path": path, "line": "a"}), "fine"]) as model:
        talk.run(resume=[answer(*talk.ask("go"), {**NO, "reason": "over budget"})])
    assert [request.must_call for request in model.requests] == [["guarded"], []]
    assert "over budget" in model.requests[1].entries[-1].value


def test_handled_errors_and_timeouts_are_failed_and_the_agents_hooks_run(desk):
    stream = desk.run(script([call("breaks"), call("slow")]))
    assert outcomes(stream) == {"breaks": FAILED, "slow": FAILED}
    broke, timed_out = results(last_prompt(stream))
    assert "custom failure" in broke and "timed out" in timed_out
    assert sum(event.name == "own hook" for event in stream.of("custom")) == 2


def test_a_tool_guardrail_still_applies_to_an_approved_call(desk, path):
    (interrupt,) = desk.ask(script([call("barred", path=path, line="a")]))
    (result,) = desk.run(resume=[answer(interrupt, YES)]).of("tool_result")
    assert (result.outcome, result.result_json, lines(path)) == (NOT_RUN, '"not allowed"', [])


def test_a_tools_result_can_be_the_answer(talk_to, path):
    talk = talk_to("direct")
    (interrupt,) = talk.ask(script([call("guarded", path=path, line="a")]))
    assert talk.run(resume=[answer(interrupt, YES)]).text == "guarded a"
    assert results(talk.next_prompt()) == ['"guarded a"']


def test_a_tool_whose_error_ends_the_run_is_failed_and_says_why(desk):
    stream = desk.run(script([call("fatal")]), pb.RUN_STATUS_FAILED)
    assert (outcomes(stream), stream.run.failure.message) == ({"fatal": FAILED}, "out of paper")


class TestMcp(McpTests):
    agent = "connected"

    def test_the_model_reads_an_error(self, talk_to):
        stream = talk_to(self.agent).run(script([call("refuse")]))
        assert "no such order" in results(last_prompt(stream))[0]
