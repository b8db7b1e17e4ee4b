"""Handoffs, and agents inside agents."""

import json

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from tests.adapters.openai_agents.helpers import (
    authors,
    failure,
    in_each_mode,
)
from tests.conformance.script import script
from tests.conformance.talk import (
    SUCCEEDED,
    call,
    last_prompt,
    lines,
    outcomes,
    results,
)
from tests.harness import NO, YES, answer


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


@pytest.mark.parametrize("helper", ["clerk", "streamer", "chained", "conversing"])
@in_each_mode
def test_an_agent_that_is_a_tool_goes_on_from_its_own_approvals(desk, path, helper, streaming):
    steps = (
        [call("note", path=path, line="before")],
        *([call("guarded", path=path, line=line)] for line in "ab"),
    )
    (interrupt,) = desk.ask(script([call(helper, request=script(*steps, [["say", "inner"]]))]))
    if helper == "clerk":
        (interrupt,) = desk.ask("", resume=[answer(interrupt, YES)])
    assert interrupt.tool_call.author == helper
    edit = {**YES, "editedArgs": {"path": path, "line": "edited"}}
    (second,) = desk.ask("", resume=[answer(interrupt, edit)], streaming=streaming)
    stream = desk.run(resume=[answer(second, NO)], streaming=streaming)
    assert (authors(stream), lines(path)) == (["desk"], ["before", "edited"])
    assert results(desk.next_prompt()) == ['"inner"']


def test_an_agent_that_a_tool_runs_cannot_ask_unless_the_tool_answers(desk, path):
    request = script([call("guarded", path=path, line="a")])
    message = failure(desk, script([call("delegate", request=request, approves=False)])).message
    assert ("'guarded' needs approval" in message, lines(path)) == (True, [])
    desk.run(script([call("delegate", request=request, approves=True)]))
    assert lines(path) == ["a"]


def test_the_example_hands_off_and_asks(talk_to):
    talk = talk_to("example")
    (interrupt,) = talk.ask("refund order 17")
    assert (interrupt.tool_call.name, interrupt.tool_call.author) == ("refund", "billing")
    assert "Refunded order 17" in talk.run(resume=[answer(interrupt, YES)]).text
