"""The options of `host`, and an OpenAI agent's context."""

import json
from dataclasses import make_dataclass

import psutil
import pytest

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.adapters.openai_agents.state import ContextType
from runcontrol_server.agent import AgentError
from tests.adapters.openai_agents.helpers import (
    failure,
    in_each_mode,
)
from tests.conformance.script import script
from tests.conformance.talk import (
    FAILED,
    call,
    lines,
    outcomes,
)
from tests.harness import YES, answer
from tests.providers import Call


def test_the_sdks_bound_holds_unless_the_operator_lifts_it(talk_to):
    text = script(*[[call("echo", text="a", seconds=0)]] * 11)
    stream = talk_to("on_responses").run(text, pb.RUN_STATUS_FAILED)
    assert (stream.run.failure.code, len(stream.of("tool_call"))) == ("LIMIT_EXCEEDED", 10)
    assert "host(agent, max_turns=" in stream.run.failure.message
    assert talk_to("unbounded").run(text).text == "ok"


@in_each_mode
def test_the_bound_is_on_a_turn_however_often_it_pauses(talk_to, path, streaming):
    talk, gated = talk_to("bounded"), [call("guarded", path=path, line="a")]
    talk.run(resume=[answer(*talk.ask(script(gated)), YES)], streaming=streaming)
    (second,) = talk.ask("", resume=[answer(*talk.ask(script(gated, gated)), YES)], streaming=streaming)
    assert failure(talk, "", resume=[answer(second, YES)], streaming=streaming).code == "LIMIT_EXCEEDED"
    assert lines(path) == ["a"] * 3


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


def test_a_pydantic_context_keeps_what_finished_before_a_cancel(talk_to, player, path):
    talk = talk_to("airline")
    calls = [Call("rename", {"name": "Bo"}), Call("hang", {"path": path})]
    with player.script([Call("transfer_to_seating"), calls, "done"]) as model:
        stream = talk.start("hi")
        stream.until("tool_result")
        stream.until("tool_result")
        talk.cancel()
        talk.run("again")
    assert [request.system for request in model.requests[1:]] == ["Ada on 7", "Bo on 7"]


@pytest.mark.parametrize("kind", [psutil.Process, make_dataclass("Needy", [("account", int)])])
def test_a_context_that_cannot_be_built_is_refused_at_the_start(kind):
    with pytest.raises(AgentError, match=r"host\(agent, context="):
        ContextType(kind)


def test_host_supplies_a_context_and_a_config_which_holds_through_a_pause(talk_to, player, path):
    talk = talk_to("configured")
    with player.script([Call("guarded", {"path": path, "line": "a"}), "done"]) as model:
        asked = talk.run("go", pb.RUN_STATUS_INPUT_REQUIRED, user_id="ada")
        resumed = talk.run(resume=[answer(*asked.run.interrupts, YES)])
    assert (resumed.text, lines(path), talk.state()) == ("done", ["a"], {})
    assert [len(stream.of("custom")) for stream in (asked, resumed)] == [1, 0]
    assert {(request.model, request.system) for request in model.requests} == {("gpt-4o", "ADA ON NONE")}


def test_a_runs_settings_choose_its_config_whose_guardrails_hold_the_reply(talk_to, player):
    with player.script([["a ", "secret"]]) as model:
        stream = talk_to("chosen").run("go", pb.RUN_STATUS_FAILED, settings_json='{"model": "gpt-4o-mini"}')
    assert (model.requests[0].model, stream.of("text_delta")) == ("gpt-4o-mini", [])
