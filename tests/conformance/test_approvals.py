"""An approved tool runs once, any other never, and every call gets one result."""

import json
import signal

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from tests.conformance.script import script
from tests.conformance.talk import (
    NOT_RUN,
    SUCCEEDED,
    UNKNOWN,
    Talk,
    call,
    last_prompt,
    lines,
    outcomes,
    results,
    said,
)
from tests.harness import NO, YES, Api, answer, decline, eventually, refused

pytestmark = pytest.mark.needs("approvals")


def gate(path, line="a"):
    return call("guarded", path=path, line=line)


def by_line(interrupts):
    return sorted(interrupts, key=lambda interrupt: json.loads(interrupt.tool_call.args_json)["line"])


def test_the_smallest_payload_that_the_schema_allows_approves(talk, path):
    text = script([["say", "may I?"], gate(path)], [["say", "done"]])
    (interrupt,) = talk.ask(text)
    assert (interrupt.reason, interrupt.tool_call.name, lines(path)) == ("tool_call", "guarded", [])
    assert json.loads(interrupt.tool_call.args_json) == {"path": path, "line": "a"}
    assert json.loads(interrupt.response_schema_json)["required"] == ["approved"]
    stream = talk.run(resume=[answer(interrupt, YES)])
    assert (stream.text, lines(path), outcomes(stream)) == ("done", ["a"], {"guarded": SUCCEEDED})
    assert stream.of("tool_call")[0].tool_call_id == interrupt.tool_call.tool_call_id
    prompt = talk.next_prompt()
    assert [entry[0] for entry in prompt] == ["user", "assistant", "call", "result", "assistant", "user"]
    assert "guarded a" in results(prompt)[0]
    assert [message.text for message in talk.messages() if message.text] == [
        text,
        "may I?",
        "done",
        "next",
        "ok",
    ]


def test_a_denied_tool_does_not_run_and_the_model_goes_on(talk, path):
    (interrupt,) = talk.ask(script([gate(path)], [["say", "fine"]]))
    stream = talk.run(resume=[answer(interrupt, NO)])
    assert (stream.text, [result.outcome for result in stream.of("tool_result")]) == ("fine", [NOT_RUN])
    assert len(results(last_prompt(stream))) == len(results(talk.next_prompt())) == 1
    assert lines(path) == []


@pytest.mark.needs("edits")
def test_edited_arguments_are_checked_and_then_used(talk, path):
    (interrupt,) = talk.ask(script([gate(path)]))
    wrong = answer(interrupt, {**YES, "editedArgs": {"path": path, "line": 5}})
    assert refused(talk.start, resume=[wrong]).reason == "RESUME_PAYLOAD_INVALID"
    stream = talk.run(resume=[answer(interrupt, {**YES, "editedArgs": {"path": path, "line": "edited"}})])
    assert json.loads(stream.of("tool_call")[0].args_json)["line"] == "edited"
    assert "guarded edited" in results(talk.next_prompt())[0]
    assert lines(path) == ["edited"]


@pytest.mark.parametrize(
    "refusal", [lambda interrupt: answer(interrupt, NO), decline], ids=["denied", "cancelled"]
)
def test_of_two_approvals_only_the_approved_one_runs(talk, path, refusal):
    first, second = by_line(talk.ask(script([gate(path, "a"), gate(path, "b")])))
    stream = talk.run(resume=[answer(first, YES), refusal(second)])
    assert {result.tool_call_id: result.outcome for result in stream.of("tool_result")} == {
        first.tool_call.tool_call_id: SUCCEEDED,
        second.tool_call.tool_call_id: NOT_RUN,
    }
    for prompt in last_prompt(stream), talk.next_prompt():
        assert sorted("guarded a" in result for result in results(prompt)) == [False, True]
    assert lines(path) == ["a"]


def test_a_gated_and_an_ungated_call_each_get_one_result(talk, path):
    (interrupt,) = talk.ask(script([gate(path, "gated"), call("note", path=path, line="free")]))
    stream = talk.run(resume=[answer(interrupt, YES)])
    for prompt in last_prompt(stream), talk.next_prompt():
        seen = results(prompt)
        assert len(seen) == 2 and "guarded gated" in "".join(seen) and "noted free" in "".join(seen)
    assert sorted(lines(path)) == ["free", "gated"]


def test_approvals_follow_one_another_in_a_turn(talk, path):
    (first,) = talk.ask(script([gate(path, "a")], [gate(path, "b")], [["say", "done"]]))
    (second,) = talk.ask("", resume=[answer(first, YES)])
    assert talk.run(resume=[answer(second, YES)]).text == "done"
    assert (len(results(talk.next_prompt())), lines(path)) == (2, ["a", "b"])


@pytest.mark.parametrize("ending", ["fail", "hang"])
def test_an_approved_result_outlives_the_model_call_after_it(talk, path, ending):
    (interrupt,) = talk.ask(script([gate(path)], [[ending]]))
    stream = talk.start(resume=[answer(interrupt, YES)])
    if ending == "hang":
        talk.until_model_hangs(stream)
        talk.cancel()
    assert stream.finish().status == (pb.RUN_STATUS_FAILED if ending == "fail" else pb.RUN_STATUS_CANCELLED)
    assert refused(talk.start, resume=[answer(interrupt, YES)]).reason == "INTERRUPT_ALREADY_ANSWERED"
    (result,) = results(talk.next_prompt())
    assert "guarded a" in result
    assert lines(path) == ["a"]


@pytest.mark.parametrize("how", ["Cancel", "resume", "new message"])
def test_a_declined_approval_is_closed_for_good(talk, path, how):
    talk.run("before")
    text = script([gate(path), call("echo", text="a", seconds=0)])
    (interrupt,) = talk.ask(text)
    if how == "Cancel":
        assert talk.cancel().stopped
    elif how == "resume":
        stream = talk.run(resume=[decline(interrupt)], expect=pb.RUN_STATUS_CANCELLED)
        assert stream.run.stop.cause == pb.STOP_CAUSE_DECLINED
    else:
        last_prompt(talk.run("never mind", on_busy=api.ON_BUSY_CANCEL))
    assert refused(talk.start, resume=[answer(interrupt, YES)]).reason == "INTERRUPT_ALREADY_ANSWERED"
    prompt = talk.next_prompt()
    assert said(prompt, "user")[:2] == ["before", text]
    assert any("declined" in result for result in results(prompt))
    assert lines(path) == []


def test_a_rewind_reopens_an_approval_under_a_new_id(talk, new_talk, path):
    (interrupt,) = talk.ask(script([gate(path)]))
    (reopened,) = talk.rewind(
        before_run_id=talk.run(resume=[answer(interrupt, YES)]).run_id
    ).reopened_interrupts
    assert refused(talk.start, resume=[answer(interrupt, YES)]).reason == "INTERRUPT_ALREADY_ANSWERED"
    talk.run(resume=[answer(reopened, NO)])
    control = new_talk()
    control.run(resume=[answer(*control.ask(script([gate(path)])), NO)])
    assert talk.next_prompt() == control.next_prompt()
    assert lines(path) == ["a"]


def test_a_fork_answers_its_own_copy_of_an_approval(talk, path):
    (interrupt,) = talk.ask(script([gate(path)]))
    fork = talk.fork()
    fork.run(resume=[answer(*fork.api.session(fork.session).open_interrupts, YES)])
    talk.run(resume=[answer(interrupt, NO)])
    assert "guarded a" in results(fork.next_prompt())[0]
    assert "guarded a" not in results(talk.next_prompt())[0]
    assert lines(path) == ["a"]


def test_a_restart_keeps_an_open_approval_and_closes_a_running_call(talk, new_talk, server, path):
    """One test, since a restart imports the framework again."""
    (interrupt,) = talk.ask(script([gate(path)], [["say", "done"]]))
    busy = new_talk()
    lost = busy.start(script([call("hang", path=f"{path}.pid")]))
    # The tool's first step is all that is waited for, so its call must have been durable by then.
    eventually(lambda: lines(f"{path}.pid"))
    server.stop(signal.SIGKILL)
    server.start()
    again = Api(server.address, "agent")
    talk, busy = Talk(again, talk.player, talk.session), Talk(again, talk.player, busy.session)

    assert list(again.session(talk.session).open_interrupts) == [interrupt]
    assert talk.run(resume=[answer(interrupt, YES)]).text == "done"
    assert "guarded a" in results(talk.next_prompt())[0]
    assert lines(path) == ["a"]

    replay = again.watch(busy.session, lost.run_id)
    assert (replay.finish().failure.code, outcomes(replay)) == ("SERVER_LOST", {"hang": UNKNOWN})
    assert len(results(busy.next_prompt())) == len(lines(f"{path}.pid")) == 1
    again.channel.close()
